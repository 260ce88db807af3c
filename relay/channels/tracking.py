"""Where the ledger meets the outbox: a delivery is made as its row is marked published."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import apsw

from relay.broker.link import Link
from relay.broker.scan import stored_ids
from relay.channels import registry
from relay.channels.deliveries import sent_subject
from relay.channels.model import STEP_ROWS, UNSETTLED, Channel, Why
from relay.channels.subscription import Subscription
from relay.outbox.own import OwnTable
from relay.outbox.row import Ack
from relay.outbox.source import Source
from relay.outbox.subjects import REDO_PREFIX, matches
from relay.pipeline.feature import FastPathHook

_LOOKUP_STEP = 256

# A range says that a subject has a prefix, and spares each delivery a call of GLOB.
EXECUTION_ID = """
CASE WHEN o.subject > 'executions.' AND o.subject < 'executions/' AND o.key GLOB 'execution:*'
     THEN substr(o.key, 11)
     WHEN o.subject < 'frames/' AND o.subject > 'frames.' AND o.key GLOB 'frames:*'
     THEN substr(o.key, 8, length(rtrim(o.key, '0123456789')) - 8) END
"""

# A row that already has deliveries was sent again, after the broker had lost it.
_CREATE = f"""
WITH routes AS MATERIALIZED (
    SELECT value ->> 0 AS channel, value ->> 1 AS pattern, value ->> 2 AS first_seq,
           value ->> 3 AS began_at_ms
    FROM json_each(:routes)
)
INSERT INTO main.relay_deliveries (outbox_id, message_id, channel, pattern, execution_id,
    stream_seq, event_at_ms, created_at_ms, updated_at_ms, after_event)
SELECT o.id, CAST(o.message_id AS TEXT), r.channel, r.pattern, {EXECUTION_ID},
       o.stream_seq, CAST(o.created_at_ms AS INTEGER), :at_ms, :at_ms, :after_event
FROM json_each(:ids) AS sent CROSS JOIN main.relay_outbox AS o CROSS JOIN routes AS r
WHERE o.id = sent.value AND o.status = 'published' AND o.stream = :stream AND ({{is_due}})
ON CONFLICT (outbox_id, channel) DO UPDATE
SET status = 'created', retry_times = 0, reason = NULL, stream_seq = excluded.stream_seq,
    resend_id = NULL, resend_seq = NULL, updated_at_ms = :at_ms, resent_at_ms = :at_ms,
    after_event = :after_event, until_ms = NULL
WHERE {UNSETTLED} OR reason = '{Why.DROPPED}'
"""
_CREATE_FOR_NEW = _CREATE.format(
    is_due="o.stream_seq >= r.first_seq OR o.created_at_ms > r.began_at_ms"
)
# A row that the broker calls a duplicate may be the second with its id, and so no new message.
# Deliveries are made in about the order of their sequences, so its first is among the latest.
_CREATE_FOR_DUPLICATES = _CREATE.format(
    is_due=f"""o.stream_seq >= r.first_seq AND (r.channel, o.stream_seq, o.message_id) NOT IN (
    SELECT channel, stream_seq, message_id FROM main.relay_deliveries
    WHERE until_ms IS NULL AND stream_seq >= :lowest AND id > coalesce((
        SELECT id FROM main.relay_deliveries NOT INDEXED
        WHERE stream_seq < :lowest - {STEP_ROWS} AND channel IN (SELECT channel FROM routes)
        ORDER BY id DESC LIMIT 1), 0))"""
)

_PLACE_RESENDS = f"""
UPDATE main.relay_deliveries NOT INDEXED
SET status = 'created', reason = NULL, updated_at_ms = :at_ms, resent_at_ms = :at_ms,
    stream_seq = iif(until_ms, NULL, stream_seq), after_event = :after_event, until_ms = NULL,
    resend_seq = (SELECT o.stream_seq FROM main.relay_outbox AS o WHERE o.id = resend_id)
WHERE {UNSETTLED} AND id IN (
    SELECT d.id FROM json_each(:ids)
    CROSS JOIN main.relay_outbox AS o ON o.id = value
    CROSS JOIN main.relay_deliveries AS d ON d.id = o.resend_of
    WHERE d.resend_id = o.id AND o.status = 'published' AND o.stream = :stream)
"""

# It always changes the value, so that a search which began earlier cannot clear it.
_NOTE_UNTRACKED = """
UPDATE main.relay_channels SET untracked_id = min(coalesce(untracked_id - 1, :id), :id)
WHERE stream = :stream
"""

_UNTRACKED = """
SELECT o.id, {subject}, coalesce(o.identity, '') || o.message_id, o.stream_seq, o.batch_seq,
       o.published_at_ms
FROM relay_outbox AS o NOT INDEXED
WHERE o.id BETWEEN :id AND :last_id
  AND o.status = 'published' AND o.stream = :stream AND o.resend_of IS NULL
  AND coalesce(o.stream_seq, o.batch_seq) >= :first_seq AND o.published_at_ms >= :began_at_ms
  AND NOT EXISTS (SELECT 1 FROM relay_deliveries AS d WHERE d.outbox_id = o.id
                  AND d.channel = :name AND (d.stream_seq OR d.status <> 'created' OR d.resend_id))
ORDER BY o.id LIMIT +:limit
"""
_PENDING = "SELECT count(*) FROM relay_outbox WHERE status = 'pending' AND id > ? AND id <= ?"
_GIVE_SEQ = "UPDATE relay_outbox SET stream_seq = ? WHERE id = ? AND stream_seq IS NULL"

#: Is told a transaction's lowest new sequence, and returns a position before any event of that.
Rewind = Callable[[apsw.Connection, int], int]


class Untracked(NamedTuple):
    """A row that was published before the relay knew of a channel."""

    id: int
    subject: str
    sent_id: str
    #: None if it went in a batch whose ack gave only the sequence of its end.
    seq: int | None
    batch_seq: int
    at_ms: int


@dataclass
class Tracking(FastPathHook):
    #: Gives the database's subscription to a stream.
    subscribe: Callable[[str], Subscription]

    def on_published(self, conn: apsw.Connection, source: Source, acks: list[Ack]) -> None:
        known = registry.channels(conn) if isinstance(source, OwnTable) else []
        for stream in {channel.stream for channel in known}:
            if ours := [ack for ack in acks if ack.stream == stream]:
                channels = tuple(channel for channel in known if channel.stream == stream)
                track(conn, channels, ours, self.subscribe(stream).rewind)


def track(
    conn: apsw.Connection, channels: tuple[Channel, ...], acks: list[Ack], rewind: Rewind
) -> None:
    """For one stream's acks. One statement serves all the rows that go to the same channels."""
    values: dict[str, Any] = {"stream": channels[0].stream, "at_ms": max(a.at_ms for a in acks)}
    if batched := [row.id for ack in acks if not ack.seqs for row in ack.rows]:
        conn.execute(_NOTE_UNTRACKED, values | {"id": min(batched)})
    if groups := _grouped(channels, acks):
        lowest = min(min(ack.seqs) for ack in acks if ack.seqs)
        values |= {"lowest": lowest, "after_event": rewind(conn, lowest)}
    # Duplicates come last, so that they find the deliveries of the rows that they repeat.
    for (is_duplicate, routes), ids in sorted(groups.items()):
        sql = _CREATE_FOR_DUPLICATES if is_duplicate else _CREATE_FOR_NEW
        sql = _PLACE_RESENDS if routes == REDO_PREFIX else sql
        conn.execute(sql, values | {"routes": routes, "ids": json.dumps(ids)})


def _grouped(known: tuple[Channel, ...], acks: list[Ack]) -> dict[tuple[bool, str], list[int]]:
    groups: dict[tuple[bool, str], list[int]] = defaultdict(list)
    repeated: set[int] = set()
    for ack in acks:
        rows = ack.rows if ack.seqs else []
        if ack.seqs and ack.duplicates:
            by_seq = dict(zip(reversed(ack.seqs), reversed(rows), strict=True))
            rows = [row for seq, row in reversed(by_seq.items()) if seq not in repeated]
            repeated.update(by_seq)
        routes = {subject: _routes(known, subject) for subject in {row.subject for row in rows}}
        for each in set(filter(None, routes.values())):
            ids = [row.id for row in rows if routes[row.subject] == each]
            groups[bool(ack.duplicates), each] += ids
    return groups


@lru_cache(maxsize=4096)
def _routes(known: tuple[Channel, ...], subject: str) -> str:
    """The channels that get the subject, as `_CREATE` takes them. Empty if none does."""
    if subject.startswith(REDO_PREFIX):
        return REDO_PREFIX
    found = [
        (channel.name, pattern, channel.first_seq, channel.began_at_ms)
        for channel in known
        for pattern in channel.patterns
        if matches(pattern, subject)
    ]
    return json.dumps(found) if found else ""


def last_sent_id(conn: apsw.Connection) -> int:
    """Every row beyond it is pending.

    No index leads to published rows, but that of the pending ones spares reading a backlog.
    """
    id_: int = conn.execute(OwnTable.top).get or 0
    while conn.execute(_PENDING, (id_ - STEP_ROWS, id_)).get == STEP_ROWS:
        id_ -= STEP_ROWS
    return id_


def untracked(
    conn: apsw.Connection, channel: Channel, from_id: int, last_id: int, limit: int = STEP_ROWS
) -> list[Untracked]:
    values = {**vars(channel), "id": from_id, "last_id": last_id, "limit": limit}
    rows = conn.execute(_UNTRACKED.format(subject=sent_subject(conn)), values)
    return [Untracked(*row) for row in rows]


async def placed(link: Link, channel: Channel, rows: Sequence[Untracked]) -> list[Untracked]:
    """Those that the channel gets, each with its sequence."""
    rows = [row for row in rows if _routes((channel,), row.subject)]
    wanted, seqs = {row.sent_id for row in rows if not row.seq}, dict[str, int]()
    top = max((row.batch_seq for row in rows if not row.seq), default=0)
    downward = range(top, max(1, channel.first_seq) - 1, -1)
    for at in range(0, len(downward), _LOOKUP_STEP):
        stored = await stored_ids(link, channel.stream, downward[at : at + _LOOKUP_STEP])
        seqs |= {message_id: seq for seq, message_id in stored.items() if message_id in wanted}
        if len(seqs) == len(wanted):
            break
    found = (row._replace(seq=row.seq or seqs.get(row.sent_id)) for row in rows)
    return [row for row in found if row.seq]


def track_late(
    conn: apsw.Connection, channel: Channel, rows: list[Untracked], rewind: Rewind
) -> None:
    conn.executemany(_GIVE_SEQ, [(row.seq, row.id) for row in rows])
    values: dict[str, Any] = {"stream": channel.stream, "at_ms": max(row.at_ms for row in rows)}
    values["after_event"] = rewind(conn, min(row.seq or 0 for row in rows))
    groups = defaultdict(list)
    for row in rows:
        groups[_routes((channel,), row.subject)].append(row.id)
    for routes, ids in groups.items():
        conn.execute(_CREATE_FOR_NEW, values | {"routes": routes, "ids": json.dumps(ids)})
