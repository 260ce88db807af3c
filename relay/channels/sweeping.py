"""Finding and ending the deliveries that no event will ever settle."""

import json
from collections.abc import Mapping
from typing import Any

import apsw

from relay.channels.holds import RESENT, UNSETTLED
from relay.channels.ledger import record_placed
from relay.channels.model import Channel, Why
from relay.clock import now_ms
from relay.outbox.view import IN_IDS, id_list

STEP_ROWS = 1000

_ORIGINALS = "relay_deliveries AS d INDEXED BY relay_deliveries_unsettled"
_CREATED = "d.channel = :channel AND d.status = 'created'"

_AWAITED_THROUGH = f"""
SELECT id, stream_seq FROM {_ORIGINALS}
WHERE {_CREATED} AND stream_seq <= :through AND resend_id IS NULL
UNION ALL
SELECT id, resend_seq FROM relay_deliveries AS d INDEXED BY relay_deliveries_resent
WHERE {_CREATED} AND resend_seq <= :through AND {RESENT}
LIMIT {STEP_ROWS}
"""

_NOT_RESENT = f"""
SELECT id, resend_seq FROM relay_deliveries AS d INDEXED BY relay_deliveries_resent
WHERE {_CREATED} AND resend_seq IS NULL AND {RESENT}
  AND NOT EXISTS (SELECT 1 FROM relay_outbox AS o WHERE o.id = resend_id AND o.status = 'pending')
LIMIT {STEP_ROWS}
"""

_END = """
UPDATE relay_deliveries SET status = :status, reason = :reason, updated_at_ms = :now_ms
FROM (SELECT value FROM json_each(:found))
WHERE id = value ->> 0 AND +status = 'created'
  AND iif(resend_id IS NULL, stream_seq, resend_seq) IS value ->> 1
"""

_VOID = f"""
UPDATE relay_deliveries
SET status = iif(resend_id IS NULL OR resend_seq > :survived, 'error', status),
    reason = coalesce(reason, iif(resend_id IS NULL OR resend_seq > :survived, :reason, NULL)),
    stream_seq = iif(stream_seq > :survived, NULL, stream_seq),
    resend_seq = iif(resend_seq > :survived, NULL, resend_seq),
    updated_at_ms = :now_ms
WHERE id IN (
    SELECT id FROM relay_deliveries INDEXED BY relay_deliveries_unsettled
    WHERE channel = :channel AND {UNSETTLED} AND status IN ('created', 'error')
      AND stream_seq > :survived AND updated_at_ms <= coalesce(:until_ms, updated_at_ms)
    UNION ALL
    SELECT id FROM relay_deliveries INDEXED BY relay_deliveries_resent
    WHERE channel = :channel AND {UNSETTLED} AND {RESENT}
      AND resend_seq > :survived AND updated_at_ms <= coalesce(:until_ms, updated_at_ms)
      AND coalesce(stream_seq, 0) <= :survived
    LIMIT {STEP_ROWS})
"""

# Without its sequence, a delivery is safe from the event even if that is read again.
_END_UNPROVEN = f"""
UPDATE relay_deliveries INDEXED BY relay_deliveries_seq
SET status = iif(resend_id IS NULL, 'error', status),
    reason = iif(resend_id IS NULL, :reason, reason), stream_seq = NULL, updated_at_ms = :now_ms
WHERE stream_seq {IN_IDS} AND channel = :channel AND +status IN ('created', 'error');

UPDATE relay_deliveries INDEXED BY relay_deliveries_resent
SET status = 'error', reason = :reason, resend_seq = NULL, updated_at_ms = :now_ms
WHERE channel = :channel AND resend_seq {IN_IDS} AND {RESENT} AND +status IN ('created', 'error')
"""

_FROM_BATCHES = f"""
SELECT d.message_id, d.id, o.batch_seq FROM {_ORIGINALS} CROSS JOIN relay_outbox AS o
WHERE {_CREATED} AND d.stream_seq IS NULL AND resend_id IS NULL
  AND o.id = outbox_id AND o.batch_seq IS NOT NULL
"""

_STILL_UNPLACED = "+status = 'created' AND +stream_seq IS NULL AND resend_id IS NULL"

_PLACE = f"""
UPDATE relay_deliveries SET stream_seq = value ->> 1 FROM (SELECT value FROM json_each(?))
WHERE id = value ->> 0 AND {_STILL_UNPLACED}
"""

_FORGET = f"DELETE FROM relay_deliveries WHERE id {IN_IDS} AND {_STILL_UNPLACED}"

#: Deliveries by id, each with the sequence of the copy that was sent last.
Found = list[tuple[int, Any]]


def awaited_through(conn: apsw.Connection, channel: str, through: int) -> Found:
    return list(conn.execute(_AWAITED_THROUGH, {"channel": channel, "through": through}))


def not_resent(conn: apsw.Connection, channel: str) -> Found:
    return list(conn.execute(_NOT_RESENT, {"channel": channel}))


def end(conn: apsw.Connection, found: Found, why: Why) -> None:
    """Only a dropped message is closed. One of unknown fate is an error, which can be redone."""
    status = "closed" if why is Why.DROPPED else "error"
    values: dict[str, Any] = {"status": status, "reason": why, "now_ms": now_ms()}
    conn.execute(_END, {**values, "found": json.dumps(found)})


def end_unproven(conn: apsw.Connection, channel: str, seqs: list[int]) -> None:
    values: dict[str, Any] = {"channel": channel, "reason": Why.UNPROVEN, "now_ms": now_ms()}
    conn.execute(_END_UNPROVEN, {**values, **id_list(seqs)})


def void_step(conn: apsw.Connection, channel: str, survived_seq: int, until_ms: int | None) -> bool:
    """Take away sequences that may now name other messages. Says whether that was all of them."""
    values: dict[str, Any] = {"channel": channel, "survived": survived_seq, "until_ms": until_ms}
    conn.execute(_VOID, {**values, "reason": Why.LOST, "now_ms": now_ms()})
    return conn.changes() < STEP_ROWS


def from_batches(conn: apsw.Connection, channel: str) -> list[tuple[str, int, int]]:
    """Those without a sequence, because a batch was in flight when the channel was added.

    Each has its message id, its own id, and the sequence at which its batch ended.
    """
    return list(conn.execute(_FROM_BATCHES, {"channel": channel}))


def place(conn: apsw.Connection, channel: Channel, seqs: Mapping[int, int | None]) -> None:
    """Give those their sequences. One with none was stored before the channel began."""
    placed = [(id_, seq) for id_, seq in seqs.items() if seq]
    conn.execute(_PLACE, (json.dumps(placed),))
    conn.execute(_FORGET, id_list([id_ for id_, seq in seqs.items() if not seq]))
    if placed:
        record_placed(conn, channel.stream, min(seq for _, seq in placed))
