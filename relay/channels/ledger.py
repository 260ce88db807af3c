"""Settling deliveries by the broker's events."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import apsw

from relay.channels.cursor import START, Cursor
from relay.channels.holds import RESENT
from relay.channels.model import Channel, Placed, Why
from relay.clock import now_ms


class Outcome(NamedTuple):
    channel: str
    status: str
    retry_times: int
    reason: str | None


#: What the broker said, of which sequence, and when by its own clock.
Event = tuple[Outcome, int, float]

# An ack also corrects what was concluded from silence. Any other event concerns only the copy that
# was sent last. The sequence of a message that was dropped before a loss may be another's by now.
_ACKABLE = f"""(status IN ('created', 'error') OR reason = '{Why.DROPPED}'
    AND (updated_at_ms > :began_at_ms OR coalesce(resend_seq, stream_seq) <= :survived_seq))"""
_AWAITED = "+status = 'created'"

_ORIGINAL = "INDEXED BY relay_deliveries_seq", "stream_seq {} AND channel = :channel"
_RESENT = (
    "INDEXED BY relay_deliveries_resent",
    f"channel = :channel AND resend_seq {{}} AND {RESENT}",
)

_SETTLE = """
UPDATE relay_deliveries {index}
SET status = :status, retry_times = :retry_times, reason = :reason, updated_at_ms = :now_ms
WHERE {copy} AND {state}
"""

_STRANGERS = """
SELECT count(*), coalesce(max(value), 0) FROM json_each(:seqs)
WHERE NOT EXISTS (SELECT 1 FROM relay_deliveries {} WHERE {})
  AND NOT EXISTS (SELECT 1 FROM relay_deliveries {} WHERE {})
"""

# With max(), SQLite takes the other columns from the row that has the maximum.
_LAST_OF_EACH_WRITE = """
SELECT max({}), {}, updated_at_ms, {} FROM relay_deliveries {index}
WHERE {copy} AND {state} GROUP BY updated_at_ms
"""
_COPY_COLUMNS = (
    ("stream_seq", "message_id", "outbox_id"),
    (
        "resend_seq",
        "(SELECT CAST(message_id AS TEXT) FROM relay_outbox WHERE id = resend_id)",
        "resend_id",
    ),
)

_LOAD = "SELECT events_created, events_seq, passed_seq FROM relay_channel_cursors WHERE stream = ?"

_PLACED = "SELECT placed_seq FROM relay_channel_cursors WHERE stream = ?"

_RECORD_PLACED = """
UPDATE main.relay_channel_cursors SET placed_seq = :seq
WHERE stream = :stream AND (placed_seq IS NULL OR placed_seq > :seq)
"""

# A delivery that may have missed an earlier event stays noted, so that the reader goes back for it.
_SAVE = """
UPDATE relay_channel_cursors
SET events_created = :created, events_seq = :events_seq, passed_seq = :passed_seq,
    placed_seq = iif(placed_seq <= :passed_before, placed_seq, NULL)
WHERE stream = :stream
"""


class _Statements(NamedTuple):
    #: The sequences that would change nothing.
    find_strangers: str
    #: Of the deliveries that the rest name, those that vouch for all.
    find_placed: str
    settle: str


def _statements(acked: bool) -> _Statements:
    states = (_ACKABLE, _ACKABLE) if acked else (f"{_AWAITED} AND resend_id IS NULL", _AWAITED)
    lookups, placed, updates = [], [], []
    for (index, copy), columns, state in zip(
        (_ORIGINAL, _RESENT), _COPY_COLUMNS, states, strict=True
    ):
        lookups += [index, f"{copy.format('= value')} AND {state}"]
        listed = copy.format("IN (SELECT value FROM json_each(:seqs))")
        placed.append(_LAST_OF_EACH_WRITE.format(*columns, index=index, copy=listed, state=state))
        updates.append(_SETTLE.format(index=index, copy=listed, state=state))
    return _Statements(_STRANGERS.format(*lookups), "UNION ALL".join(placed), ";".join(updates))


_FOR_ACKS, _FOR_OTHERS = _statements(acked=True), _statements(acked=False)


class Page:
    """Events, grouped so that one statement serves all those with the same outcome."""

    def __init__(
        self, events: Iterable[Event], channels: Iterable[Channel], replaced_ms: Mapping[str, float]
    ) -> None:
        """`replaced_ms` has the time at which another consumer took a channel's name."""
        known = {channel.name: channel for channel in channels}
        groups: dict[Outcome, list[int]] = defaultdict(list)
        self._passed_seq = 0
        for outcome, seq, at_ms in events:
            channel = known.get(outcome.channel)
            if (
                channel is None
                or (at_ms < channel.renumbered_ms and seq > channel.survived_seq)
                or at_ms >= replaced_ms.get(channel.name, at_ms + 1)
            ):
                self._passed_seq = max(self._passed_seq, seq)
            else:
                groups[outcome].append(seq)
        self._groups: list[tuple[_Statements, int, dict[str, Any]]] = [
            (
                _FOR_ACKS if outcome.status == "acked" else _FOR_OTHERS,
                len(seqs),
                {**vars(known[outcome.channel]), **outcome._asdict(), "seqs": json.dumps(seqs)},
            )
            for outcome, seqs in groups.items()
        ]

    def examine(self, conn: apsw.Connection, stream: str) -> tuple[bool, int, int | None]:
        """Whether any event is ours, the highest sequence of the others, and `placed_seq`."""
        # It only reads, so another database's events cost this one no write.
        has_ours, passed_seq = False, self._passed_seq
        for sql, size, values in self._groups:
            strangers, highest = conn.execute(sql.find_strangers, values).get
            has_ours = has_ours or strangers < size
            passed_seq = max(passed_seq, highest)
        return has_ours, passed_seq, placed_seq(conn, stream)

    def relies_on(self, conn: apsw.Connection, channels: Collection[str]) -> list[Placed]:
        """What the stream must hold, if these events are about those channels' deliveries."""
        return [
            Placed(*row)
            for sql, _, values in self._groups
            if values["channel"] in channels
            for row in conn.execute(sql.find_placed, values)
        ]

    def apply(self, conn: apsw.Connection) -> None:
        for sql, _, values in self._groups:
            conn.execute(sql.settle, {**values, "now_ms": now_ms()})


def load_cursor(conn: apsw.Connection, stream: str, events_created: str) -> Cursor:
    """The start, if the stream of events is no longer the one that was being read."""
    found = conn.execute(_LOAD, (stream,)).get
    return Cursor(*found[1:]) if found and found[0] == events_created else START


def save_cursor(
    conn: apsw.Connection, stream: str, events_created: str, before: Cursor, after: Cursor
) -> None:
    """Call it in the transaction that applies the events between the two cursors."""
    values: dict[str, Any] = {"stream": stream, "created": events_created, **after._asdict()}
    conn.execute(_SAVE, {**values, "passed_before": before.passed_seq})


def placed_seq(conn: apsw.Connection, stream: str) -> int | None:
    seq: int | None = conn.execute(_PLACED, (stream,)).get
    return seq


def record_placed(conn: apsw.Connection, stream: str, seq: int) -> None:
    conn.execute(_RECORD_PLACED, {"stream": stream, "seq": seq})
