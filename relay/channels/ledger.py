"""Settling deliveries by the broker's events."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import apsw

from relay.channels.cursor import START, Cursor
from relay.channels.holds import RESENT
from relay.channels.model import Channel, Why
from relay.clock import now_ms


class Outcome(NamedTuple):
    channel: str
    status: str
    retry_times: int
    reason: str | None


#: What the broker said, of which sequence, and when by its own clock.
Event = tuple[Outcome, int, float]

# An ack also corrects what was concluded from silence. Any other event concerns only the copy that
# was sent last.
_ACKABLE = f"(status IN ('created', 'error') OR reason = '{Why.DROPPED}')"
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


def _statements(acked: bool) -> tuple[str, str]:
    """One that finds the sequences which would change nothing, and one that settles the rest."""
    states = (_ACKABLE, _ACKABLE) if acked else (f"{_AWAITED} AND resend_id IS NULL", _AWAITED)
    lookups, updates = [], []
    for (index, copy), state in zip((_ORIGINAL, _RESENT), states, strict=True):
        lookups += [index, f"{copy.format('= value')} AND {state}"]
        listed = copy.format("IN (SELECT value FROM json_each(:seqs))")
        updates.append(_SETTLE.format(index=index, copy=listed, state=state))
    return _STRANGERS.format(*lookups), ";".join(updates)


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
        self._groups: list[tuple[tuple[str, str], int, dict[str, Any]]] = [
            (
                _FOR_ACKS if outcome.status == "acked" else _FOR_OTHERS,
                len(seqs),
                {**outcome._asdict(), "seqs": json.dumps(seqs)},
            )
            for outcome, seqs in groups.items()
        ]

    def examine(self, conn: apsw.Connection, stream: str) -> tuple[bool, int, int | None]:
        """Whether any event is ours, the highest sequence of the others, and `placed_seq`."""
        # It only reads, so another database's events cost this one no write.
        has_ours, passed_seq = False, self._passed_seq
        for (find_strangers, _), size, values in self._groups:
            strangers, highest = conn.execute(find_strangers, values).get
            has_ours = has_ours or strangers < size
            passed_seq = max(passed_seq, highest)
        return has_ours, passed_seq, placed_seq(conn, stream)

    def apply(self, conn: apsw.Connection) -> None:
        for (_, settle), _, values in self._groups:
            conn.execute(settle, {**values, "now_ms": now_ms()})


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
