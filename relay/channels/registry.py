"""The channels of a database: reading, adding and removing them.

A change that touches many deliveries is a step that the caller repeats, each time in a transaction
of its own, until it returns True.
"""

import json
from dataclasses import asdict, fields
from typing import Any

import apsw

from relay.channels import operations, sweeping
from relay.channels.deliveries import Filter
from relay.channels.model import UNSETTLED_STATUSES, Channel, Why
from relay.errors import NotFound
from relay.outbox.control import announce_change

_FIELDS = [field.name for field in fields(Channel)]

_ALL = f"SELECT {', '.join(_FIELDS)} FROM main.relay_channels ORDER BY name"

_SAVE = f"""
INSERT OR REPLACE INTO relay_channels ({", ".join(_FIELDS)}) VALUES (:{", :".join(_FIELDS)})
"""

_START_CURSOR = """
INSERT OR IGNORE INTO relay_channel_cursors (stream, events_created, events_seq) VALUES (?, ?, ?)
"""

_DELETE = """
DELETE FROM relay_channels WHERE name = ?;
DELETE FROM relay_channel_witnesses WHERE stream NOT IN (SELECT stream FROM relay_channels);
DELETE FROM relay_channel_cursors WHERE stream NOT IN (SELECT stream FROM relay_channels)
"""


def channels(conn: apsw.Connection) -> list[Channel]:
    return [_channel(*row) for row in conn.execute(_ALL).fetchall()]


def _channel(name: Any, stream: Any, patterns: Any, *rest: Any) -> Channel:
    max_deliver, ack_wait_ms, resends, *state = rest
    listed = tuple(json.loads(patterns))
    return Channel(name, stream, listed, max_deliver, ack_wait_ms, bool(resends), *state)


def find(conn: apsw.Connection, name: str) -> Channel | None:
    return next((channel for channel in channels(conn) if channel.name == name), None)


def require(conn: apsw.Connection, name: str) -> Channel:
    if channel := find(conn, name):
        return channel
    raise NotFound(f"there is no channel {name!r}; `relay channel list` names those there are")


def begin_step(conn: apsw.Connection, channel: Channel, events: tuple[str, int]) -> bool:
    """Track a consumer that is new to this database, from that place in the stream of events."""
    if not sweeping.void_step(conn, channel.name, 0, None):
        return False
    save(conn, channel)
    conn.execute(_START_CURSOR, (channel.stream, *events))
    announce_change(conn)
    return True


def renumber_step(conn: apsw.Connection, old: Channel, new: Channel, until_ms: int | None) -> bool:
    """Stop trusting the sequences above `new.survived_seq` that were noted by then."""
    if find(conn, old.name) != old:
        return True
    if done := sweeping.void_step(conn, new.name, new.survived_seq, until_ms):
        save(conn, new)
    return done


def remove_step(conn: apsw.Connection, name: str) -> bool:
    ids = Filter(UNSETTLED_STATUSES, channel=name).any_ids(conn, sweeping.STEP_ROWS)
    operations.close(conn, ids, why=Why.REMOVED)
    if len(ids) == sweeping.STEP_ROWS:
        return False
    conn.execute(_DELETE, (name,))
    conn.execute("DELETE FROM relay_channel_backlogs WHERE channel = ?", (name,))
    announce_change(conn)
    return True


def save(conn: apsw.Connection, channel: Channel) -> None:
    conn.execute(_SAVE, {**asdict(channel), "patterns": json.dumps(channel.patterns)})
