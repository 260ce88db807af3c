"""The channels of a database. A change that may touch many deliveries is a plan of short steps."""

import json
from dataclasses import asdict, fields, replace
from functools import partial
from typing import Any

import apsw

from relay.channels import ledger
from relay.channels.deliveries import Filter, count, sent_subject, settle
from relay.channels.model import STEP_ROWS, UNSETTLED_STATUSES, Channel, Spec, Why
from relay.errors import NotFound
from relay.outbox.control import announce_change
from relay.outbox.streams import POSITION
from relay.outbox.subjects import matches
from relay.schema.schema import add_part, has_part
from relay.sqlite.steps import Plan, until_done

_FIELDS = [field.name for field in fields(Channel)]

_ALL = f"SELECT {', '.join(_FIELDS)} FROM main.relay_channels ORDER BY name"

_SAVE = f"""
INSERT OR REPLACE INTO relay_channels ({", ".join(_FIELDS)}) VALUES (:{", :".join(_FIELDS)})
"""

_START_CURSOR = """
INSERT OR IGNORE INTO relay_channel_cursors (stream, events_created, events_seq, idle_seq)
VALUES (?1, ?2, ?3, ?3)
"""

_DELETE = """
DELETE FROM relay_channels WHERE name = ?;
DELETE FROM relay_channel_cursors WHERE stream NOT IN (SELECT stream FROM relay_channels)
"""

_FIRST_UNSENT_ID = """
SELECT coalesce((SELECT min(id) FROM relay_outbox WHERE status = 'pending'), max(id) + 1, 0)
FROM relay_outbox
"""

_LATEST_SEQ = f"""
SELECT max({POSITION}) FROM (
    SELECT stream_seq, batch_seq, stream FROM relay_outbox WHERE +status = 'published'
    ORDER BY id DESC LIMIT {STEP_ROWS})
WHERE stream = ?
"""

_AWAITED = """
SELECT d.id, {subject} FROM relay_deliveries AS d INDEXED BY relay_deliveries_open
CROSS JOIN relay_outbox AS o ON o.id = d.outbox_id
WHERE d.status = 'created' AND d.channel = ? AND d.resend_id IS NULL
"""


def channels(conn: apsw.Connection) -> list[Channel]:
    rows: list[Any] = conn.execute(_ALL).fetchall() if has_part(conn, "channels") else []
    return [
        Channel(name, stream, tuple(json.loads(patterns)), tries, wait_ms, bool(resends), *state)
        for name, stream, patterns, tries, wait_ms, resends, *state in rows
    ]


def unsettled(conn: apsw.Connection) -> dict[Channel, list[int]]:
    """How many of each channel's deliveries are `created`, and how many in `error`."""
    return {c: [count(conn, c.name, each) for each in UNSETTLED_STATUSES] for c in channels(conn)}


def find(conn: apsw.Connection, name: str) -> Channel | None:
    return next((channel for channel in channels(conn) if channel.name == name), None)


def no_such_channel(name: str) -> NotFound:
    return NotFound(f"there is no channel {name!r}; `relay channel list` names those there are")


def first_unsent_id(conn: apsw.Connection) -> int:
    return int(conn.execute(_FIRST_UNSENT_ID).get)


def add(conn: apsw.Connection, channel: Channel, events_created: str, events_seq: int = 0) -> None:
    """Begin to track a channel, from that place in the stream of events."""
    add_part(conn, "channels")
    if not find(conn, channel.name):
        _save(conn, channel)
        conn.execute(_START_CURSOR, (channel.stream, events_created, events_seq))


def change(
    conn: apsw.Connection, old: Channel, new: Channel, last_seq: int, made_ms: int = 0
) -> Plan:
    """Follow a consumer that was edited, or was made again at `made_ms` by the broker's clock."""
    is_remade, is_refiltered = new.consumer != old.consumer, new.patterns != old.patterns

    def replace_channel(conn: apsw.Connection) -> int:
        current = find(conn, old.name)
        if current is None or (current.settings, current.consumer) != (old.settings, old.consumer):
            return 0
        current = replace(current, **new.settings, consumer=new.consumer)
        if is_remade:
            current = replace(current, first_seq=last_seq + 1, began_at_ms=made_ms)
        if is_remade or is_refiltered:
            # Rows may have been marked under the old patterns since the broker was asked.
            marked_seq = conn.execute(_LATEST_SEQ, (new.stream,)).get if is_refiltered else 0
            current = replace(current, backlog_seq=max(last_seq, marked_seq or 0))
        _save(conn, current)
        return 0

    if is_remade:
        yield from ledger.void(old.name, Why.LOST, made_ms, stored_by_ms=made_ms)
    yield replace_channel
    ids = unwanted(conn, new) if is_refiltered else []
    for at in range(0, len(ids), STEP_ROWS):
        some = ids[at : at + STEP_ROWS]
        yield partial(settle, ids=some, statuses=["created"], to="closed", why=Why.UNWANTED)


def unwanted(conn: apsw.Connection, spec: Spec) -> list[int]:
    """The channel's `created` deliveries whose subjects it would not take."""
    if not has_part(conn, "channels"):
        return []
    awaited = conn.execute(_AWAITED.format(subject=sent_subject(conn)), (spec.name,))
    return [id_ for id_, subject in awaited if not any(matches(p, subject) for p in spec.patterns)]


def remove(conn: apsw.Connection, name: str) -> Plan:
    """Close the channel's unsettled deliveries, and take it out of the database."""

    def step(conn: apsw.Connection) -> bool:
        ids = Filter(UNSETTLED_STATUSES, channel=name).any_ids(conn, STEP_ROWS)
        settle(conn, ids, UNSETTLED_STATUSES, "closed", Why.REMOVED)
        if is_done := len(ids) < STEP_ROWS:
            conn.execute(_DELETE, (name,))
            announce_change(conn)
        return is_done

    return until_done(step) if find(conn, name) else ()


def _save(conn: apsw.Connection, channel: Channel) -> None:
    conn.execute(_SAVE, {**asdict(channel), "patterns": json.dumps(channel.patterns)})
    announce_change(conn)
