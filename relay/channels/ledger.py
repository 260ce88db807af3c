"""What becomes of deliveries: the broker's events settle them, and its silence ends them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import apsw
from msgspec import json

from relay.channels.deliveries import SENT_ID
from relay.channels.model import OPEN, OPEN_STATUSES, RESENT, STEP_ROWS, Event, Outcome, Why
from relay.clock import now_ms
from relay.outbox.view import END
from relay.sqlite.steps import Plan, until_done

_ANY_OPEN = "('created', 'error', 'closed')"
_STORED_AT_MS = "coalesce(d.resent_at_ms, d.created_at_ms)"
_ORIGINAL = "FROM relay_outbox AS o WHERE o.id = d.outbox_id"
_DIGEST = "relay_digest(coalesce(CAST(o.body AS BLOB), x''))"


class _Copy(NamedTuple):
    """A delivery has its original in the stream, and may have a resend there too."""

    seq: str
    #: The end of a FROM, and the start of a WHERE that its index serves.
    indexed: str
    is_latest: str
    #: The id that it was sent with, and the digest of its body.
    sent: str


_COPIES = (
    _Copy(
        "d.stream_seq",
        f"relay_deliveries AS d INDEXED BY relay_deliveries_open WHERE {OPEN}",
        "d.resend_id IS NULL",
        f"(SELECT {SENT_ID} {_ORIGINAL}), (SELECT {_DIGEST} {_ORIGINAL})",
    ),
    _Copy(
        "d.resend_seq",
        f"relay_deliveries AS d INDEXED BY relay_deliveries_resent WHERE {RESENT}",
        "1",
        "(SELECT coalesce(identity, '') || message_id FROM relay_outbox WHERE id = d.resend_id)"
        ", NULL",
    ),
)


def _of_both(select: str) -> str:
    return "\nUNION ALL\n".join(select.format(**copy._asdict()) for copy in _COPIES)


# :events has each event's position by its message's sequence, and :times has its time. Each event
# is looked up once for each status, so those that no delivery has are left out first.
_NAMED = f"""
FROM (
    SELECT value AS name FROM json_each('{json.encode(OPEN_STATUSES).decode()}')
    WHERE EXISTS (SELECT 1 FROM {{indexed}} AND d.status = value AND d.channel = :channel) LIMIT -1
) AS s CROSS JOIN json_each(:events) AS e CROSS JOIN {{indexed}} AND d.status = s.name
  AND d.channel = :channel AND {{seq}} = CAST(e.key AS INTEGER) AND e.value > d.after_event
  AND (d.until_ms IS NULL OR :times ->> ('$."' || e.key || '"') <= d.until_ms)
"""
# An ack of either copy counts, and corrects what was concluded from silence. Any other event
# concerns only the copy that was sent last.
_ACKED = f"SELECT d.id {_NAMED} AND (s.name <> 'closed' OR d.reason = '{Why.DROPPED}')"
_FAILED = f"SELECT d.id {_NAMED} AND s.name = 'created' AND {{is_latest}}"

_SETTLE = """
UPDATE relay_deliveries
SET status = :status, retry_times = :retry_times, reason = :reason, updated_at_ms = :now_ms
WHERE id IN ({})
"""
_SETTLE_ACKED, _SETTLE_FAILED = (_SETTLE.format(_of_both(each)) for each in (_ACKED, _FAILED))

# With max(), SQLite takes the other columns from the row that has the maximum.
_LAST_OF_EACH_WRITE = _of_both(f"""
SELECT last.seq, {{sent}}, {_STORED_AT_MS} FROM (
    SELECT max({{seq}}) AS seq, d.id {_NAMED}
    AND d.until_ms IS NULL GROUP BY {_STORED_AT_MS}
) AS last CROSS JOIN relay_deliveries AS d ON d.id = last.id
""")

# Each part is the end of one index, so that a long backlog costs no more than a short one.
_LATEST = _of_both(f"""
SELECT * FROM (
    SELECT {{seq}}, {{sent}}, {_STORED_AT_MS} FROM {{indexed}}
    AND d.status = :status AND d.channel = :channel AND {{seq}} <= :through
    AND d.until_ms IS NULL AND {_STORED_AT_MS} <= :stored_by_ms ORDER BY {{seq}} DESC LIMIT +:limit)
""")

_SEQS = """
SELECT (SELECT json_group_array(seq) FROM (SELECT {seq} AS seq <from> ORDER BY 1 LIMIT +:limit)),
       (SELECT {seq} <from> ORDER BY 1 DESC LIMIT 1)
""".replace(
    "<from>", "FROM {indexed} AND d.status = :status AND d.channel = :channel AND {seq} > 0"
)
_AWAITED_SEQS = _of_both(_SEQS)

_CREATED = "d.status = 'created' AND d.channel = :channel"
_FINISHED = _of_both(f"""
SELECT * FROM (
    SELECT d.id, {{seq}} FROM {{indexed}} AND {_CREATED} AND {{seq}} <= :through AND {{is_latest}}
    ORDER BY {{seq}} LIMIT +:limit)
""")
_NOT_RESENT = f"""
SELECT d.id, NULL FROM {_COPIES[1].indexed} AND {_CREATED} AND d.resend_seq IS NULL AND NOT EXISTS (
    SELECT 1 FROM relay_outbox AS o WHERE o.id = d.resend_id AND o.status = 'pending')
"""

_END = """
UPDATE relay_deliveries SET status = :status, reason = :reason, updated_at_ms = :now_ms
FROM (SELECT value FROM json_each(:found))
WHERE id = value ->> 0 AND +status = 'created'
  AND iif(resend_id IS NULL, stream_seq, resend_seq) IS value ->> 1
"""

_ABOVE = _of_both(f"""
SELECT d.id FROM {{indexed}} AND d.status IN {_ANY_OPEN} AND d.channel = :channel
AND {{seq}} > :above AND d.until_ms IS NULL AND {_STORED_AT_MS} <= :stored_by_ms
""")
# One whose resend is on its way loses only the original's sequence.
_AWAITS_RESEND = "(status = 'created' AND resend_id IS NOT NULL AND resend_seq IS NULL)"
_VOID = f"""
UPDATE relay_deliveries
SET status = iif(status = 'created' AND NOT {_AWAITS_RESEND}, 'error', status),
    reason = iif(status = 'created' AND NOT {_AWAITS_RESEND}, :reason, reason),
    stream_seq = iif({_AWAITS_RESEND}, NULL, stream_seq),
    until_ms = iif({_AWAITS_RESEND}, NULL, :until_ms), updated_at_ms = :now_ms
WHERE id IN (SELECT DISTINCT id FROM ({_ABOVE}) LIMIT {STEP_ROWS})
"""

_LOWER_AFTER_EVENT = f"""
UPDATE relay_deliveries SET after_event = :position WHERE id IN (
    SELECT id FROM {_COPIES[0].indexed} AND d.status IN {_ANY_OPEN} AND d.channel = :channel
    AND d.after_event > :position LIMIT {STEP_ROWS})
"""


class Stored(NamedTuple):
    """A message that the stream had at this sequence, no later than this time."""

    seq: int
    #: None for a resend whose row has been pruned.
    message_id: str | None
    #: Of an original's body.
    digest: str | None
    at_ms: int


#: Deliveries by id, each with the sequence of the copy that was sent last.
Found = list[tuple[int, Any]]


class Outcomes:
    """Events, grouped so that one statement serves all those with the same outcome."""

    def __init__(self, events: Iterable[Event]) -> None:
        groups: dict[Outcome, list[Event]] = defaultdict(list)
        for event in events:
            groups[event.outcome].append(event)
        self._groups = [
            outcome._asdict()
            | {"events": _as_json({event.seq: event.position for event in some})}
            | {"times": _as_json({event.seq: int(event.at_ms) for event in some})}
            for outcome, some in groups.items()
        ]

    def rely_on(self, conn: apsw.Connection) -> list[Stored]:
        """What the stream must hold, if these events are about the deliveries that they name.

        A store that goes back loses a run of the latest messages, so the last delivery of each
        write vouches for the others of that write.
        """
        rows = (row for each in self._groups for row in conn.execute(_LAST_OF_EACH_WRITE, each))
        return [Stored(*row) for row in rows]

    def apply(self, conn: apsw.Connection) -> None:
        for each in self._groups:
            sql = _SETTLE_ACKED if each["status"] == "acked" else _SETTLE_FAILED
            conn.execute(sql, {**each, "now_ms": now_ms()})


def awaited(conn: apsw.Connection, channel: str, status: str, most: int) -> Iterator[range]:
    """The lowest so many sequences of those deliveries, and one range around the rest."""
    values: dict[str, Any] = {"channel": channel, "status": status, "limit": most}
    for lowest, highest in list(conn.execute(_AWAITED_SEQS, values)):
        if seqs := json.decode(lowest):
            yield from (range(seq, seq + 1) for seq in seqs)
            yield range(seqs[-1], highest + 1)


def latest(
    conn: apsw.Connection, channels: Iterable[str], through: int, stored_by_ms: int, limit: int
) -> list[Stored]:
    """Of the open deliveries up to that sequence and time. The highest comes first."""
    values: dict[str, Any] = {"through": through, "stored_by_ms": stored_by_ms, "limit": limit}
    found = {
        Stored(*row)
        for channel in channels
        for status in OPEN_STATUSES
        for row in conn.execute(_LATEST, values | {"channel": channel, "status": status})
    }
    return sorted(found, key=lambda one: -one.seq)[:limit]


def finished(conn: apsw.Connection, channel: str, through: int, limit: int = STEP_ROWS) -> Found:
    """The first deliveries that still await an event, of those up to that sequence."""
    values: dict[str, Any] = {"channel": channel, "through": through, "limit": limit}
    return list(conn.execute(_FINISHED, values))


def not_resent(conn: apsw.Connection, channel: str) -> Found:
    return list(conn.execute(f"{_NOT_RESENT} LIMIT {STEP_ROWS}", {"channel": channel}))


def end(conn: apsw.Connection, found: Found, why: Why) -> None:
    """Only a dropped message is closed. One of unknown fate is an error, which can be redone."""
    status = "closed" if why is Why.DROPPED else "error"
    values: dict[str, Any] = {"status": status, "reason": why, "now_ms": now_ms()}
    conn.execute(_END, {**values, "found": _as_json(found)})


def void(channel: str, why: Why, until_ms: int, above: int = 0, stored_by_ms: int = END) -> Plan:
    """Sequences above that one may name other messages after `until_ms`, by the broker's clock."""
    values: dict[str, Any] = {"channel": channel, "reason": why, "until_ms": until_ms}
    return _repeated(_VOID, values | {"above": above, "stored_by_ms": stored_by_ms})


def renumber_events(channel: str, position: int) -> Plan:
    """The events after that position have been lost, and their numbers are given out again."""
    return _repeated(_LOWER_AFTER_EVENT, {"channel": channel, "position": position})


def _repeated(update: str, values: dict[str, Any]) -> Plan:
    def step(conn: apsw.Connection) -> bool:
        conn.execute(update, {**values, "now_ms": now_ms()})
        return conn.changes() < STEP_ROWS

    return until_done(step)


def _as_json(value: object) -> str:
    return json.encode(value).decode()
