"""Suspending an execution at a named waitpoint, and the signals that resume it."""

import os
from typing import Any

from relay.executions import checks, rows
from relay.executions.access import writing
from relay.executions.event_log import announce
from relay.executions.leases import end_lease, holding
from relay.executions.model import Lease, Signal, State
from relay.executions.rows import Row
from relay.sqlite.handle import Connection, Handle

_OLDEST_KEPT = """
SELECT name FROM relay_execution_data INDEXED BY relay_execution_data_kept
WHERE execution = ? AND waitpoint = ? AND state = 'kept' ORDER BY seq LIMIT 1
"""

_SIGNALS = "WHERE execution = ? AND kind = 'signal'"

_USE = f"UPDATE relay_execution_data SET state = 'used' {_SIGNALS} AND name = ?"

_IS_KNOWN = f"SELECT 1 FROM relay_execution_data {_SIGNALS} AND name = ?"

_INSERT = """
INSERT INTO relay_execution_data (execution, kind, state, name, waitpoint, source, at_ms, body)
VALUES (?, 'signal', 'kept', ?, ?, ?, ?, ?)
"""

_USED = f"""
SELECT name, waitpoint, source, at_ms, body
FROM relay_execution_data {_SIGNALS} AND state = 'used' ORDER BY seq
"""


def suspend(
    conn: Connection, lease: Lease, waitpoint: str, *, timeout: float | None = None
) -> State:
    """Give up the lease until a signal reaches the waitpoint, or `timeout` seconds pass.

    Returns `suspended`, or `waiting` if a signal was there already.
    """
    waitpoint = checks.label(waitpoint, "waitpoint")
    timeout_ms = None if timeout is None else checks.duration_ms(timeout, "timeout")
    with holding(conn, lease, with_writes=True) as (db, row, now_ms):
        ends_ms = None if timeout_ms is None else now_ms + timeout_ms
        wait: dict[str, Any] = {"state": "suspended", "resumed_by": None, "timer_at_ms": ends_ms}
        if kept := db.execute(_OLDEST_KEPT, (row.seq, waitpoint)):
            wait = _end_wait(db, row, kept[0][0])
        at = {"waitpoint": waitpoint}
        details = at | {"timeout_at_ms": wait["timer_at_ms"], "signal_id": wait["resumed_by"]}
        return State(end_lease(db, row, now_ms, wait | at, "lifecycle.suspended", details).state)


def signal(
    conn: Connection,
    execution_id: str,
    waitpoint: str,
    payload: object = None,
    *,
    signal_id: str | None = None,
    source: str | None = None,
) -> bool:
    """Resume an execution that waits at the waitpoint, or keep the signal until it does.

    Returns false, and changes nothing, if the execution has had this `signal_id` before.
    """
    waitpoint = checks.label(waitpoint, "waitpoint")
    signal_id = os.urandom(16).hex() if signal_id is None else checks.label(signal_id, "signal_id")
    source = checks.optional(checks.label, source, "source")
    stored = checks.body(payload, "payload")
    with writing(conn, with_caller=True) as (db, now_ms):
        row = rows.load(db, execution_id)
        # Ahead of the state's check: a repeat is no error even once its signal has done its job.
        if db.execute(_IS_KNOWN, (row.seq, signal_id)):
            return False
        if row.is_terminal:
            raise rows.refusal(row, "it takes no signal until it is replayed")
        db.execute(_INSERT, (row.seq, signal_id, waitpoint, source, now_ms, stored))
        resumed = row.state == State.SUSPENDED and row.waitpoint == waitpoint
        if resumed:
            row = rows.update(db, row, now_ms, **_end_wait(db, row, signal_id))
        details = {"signal_id": signal_id, "waitpoint": waitpoint, "source": source}
        announce(db, row, "signal.delivered", now_ms, resumed=resumed, **details)
        return True


def _end_wait(db: Handle, row: Row, signal_id: str) -> dict[str, Any]:
    """Use the signal up, and return the columns to set."""
    db.execute(_USE, (row.seq, signal_id))
    return {"state": "waiting", "resumed_by": signal_id, "timer_at_ms": None}


def time_out(db: Handle, row: Row, now_ms: int) -> Row:
    row = rows.update(db, row, now_ms, state="waiting", resumed_by=None, timer_at_ms=None)
    announce(db, row, "lifecycle.timed_out", now_ms, waitpoint=row.waitpoint)
    return row


def used_signals(db: Handle, row: Row) -> tuple[Signal, ...]:
    """Those that have ended a wait since the execution was created or last replayed."""
    if row.waitpoint is None:
        return ()
    return tuple(Signal(*values) for values in db.execute(_USED, (row.seq,)))
