"""Changes that need no lease: an operator's, or the application's own."""

from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial

from relay.executions import checks, rows
from relay.executions.access import writing
from relay.executions.event_log import announce, lease_details
from relay.executions.model import State
from relay.executions.queries import Search
from relay.executions.rows import Row
from relay.schema.schema import add_part, has_part
from relay.sqlite.handle import Connection, Handle
from relay.sqlite.steps import Plan

_STEP_EXECUTIONS = 100

_IS_KNOWN = "SELECT 1 FROM relay_lanes WHERE lane = ?"

_SET_PAUSED = """
INSERT INTO relay_lanes (lane, paused) VALUES (?, ?)
ON CONFLICT DO UPDATE SET paused = excluded.paused, served_until_ms = max(served_until_ms, ?)
"""

_START_AFRESH = (
    "DELETE FROM relay_execution_data WHERE execution = ? AND kind IN ('result', 'step')",
    # They stay, so that a repeat of a `signal_id` is still known.
    "UPDATE relay_execution_data SET state = 'retired' WHERE execution = ? AND kind = 'signal'",
)


def cancel(conn: Connection, execution_id: str, reason: str | None = None) -> None:
    """End an execution that has not ended. Its worker, if any, loses the lease."""
    reason = None if reason is None else checks.prose(reason, "reason")
    with writing(conn, with_caller=True) as (db, now_ms):
        row = rows.load(db, execution_id)
        if row.is_terminal:
            raise rows.refusal(row, "only one that has not ended can be cancelled")
        stop(db, row, State.CANCELLED, now_ms, reason=reason)


def stop(db: Handle, row: Row, ending: State, now_ms: int, **details: object) -> None:
    """End an execution from outside, whatever it is doing."""
    columns = {"state": ending.value, "finished_at_ms": now_ms, "timer_at_ms": None, "blocked": 0}
    if row.state == State.RUNNING:
        columns["revoked_epoch"] = row.lease_epoch
        details |= lease_details(row)
    failure = {"last_failure": details["reason"]} if ending is State.FAILED else {}
    after = rows.update(db, row, now_ms, **columns, **failure)
    announce(db, after, f"completion.{ending}", now_ms, previous_state=row.state, **details)


def change_priority(conn: Connection, execution_id: str, priority: int) -> None:
    """Move a waiting execution up or down its lane. Higher goes first."""
    priority = checks.integer(priority, "priority")
    with writing(conn, with_caller=True) as (db, now_ms):
        row = rows.load(db, execution_id)
        if row.state != State.WAITING:
            raise rows.refusal(row, "only a waiting one can change its priority")
        after = rows.update(db, row, now_ms, priority=priority)
        details = {"priority": priority, "previous_priority": row.priority}
        announce(db, after, "operator.priority_changed", now_ms, **details)


def replay(conn: Connection, execution_id: str, *, deadline: datetime | None = None) -> None:
    """Run an execution that has ended once more, as a new attempt with all of its retries.

    Without a new `deadline` it keeps the old one, unless that has passed.
    """
    deadline_at_ms = checks.instant_ms(deadline, "deadline")
    with writing(conn, with_caller=True) as (db, now_ms):
        row = rows.load(db, execution_id)
        if not row.is_terminal:
            raise rows.refusal(row, "only one that has ended can be replayed, so cancel it first")
        if deadline is None and not row.is_overdue(now_ms):
            deadline_at_ms = row.deadline_at_ms
        [(place,)] = db.execute(f"SELECT {rows.LAST_PLACE}", row._asdict())
        columns = row.next_attempt(now_ms, now_ms)
        columns |= {"retries_used": 0, "deadline_at_ms": deadline_at_ms}
        columns |= dict.fromkeys(("finished_at_ms", "waitpoint", "resumed_by", "debounce_key"))
        # A trigger unblocks it if it is the first in its key's queue.
        after = rows.update(db, row, now_ms, **columns, place=place, blocked=place is not None)
        for sql in _START_AFRESH:
            db.execute(sql, (row.seq,))
        details = {"previous_state": row.state, "deadline_at_ms": deadline_at_ms}
        announce(db, after, "operator.replayed", now_ms, **details)


def delete(conn: Connection, execution_id: str) -> None:
    """Remove an execution that has ended. Its events stay in the outbox."""
    with writing(conn) as (db, now_ms):
        row = rows.load(db, execution_id)
        if not row.is_terminal:
            raise rows.refusal(row, "only one that has ended can be deleted, so cancel it first")
        if (row.held_until_ms or 0) > now_ms:
            raise rows.refusal(row, "its handler still runs and has its key, so try again later")
        db.execute("DELETE FROM relay_executions WHERE seq = ?", (row.seq,))


def set_paused(conn: Connection, lane: str, paused: bool) -> bool:
    """No claim finds anything in a paused lane. Returns whether the lane was known."""
    with writing(conn) as (db, now_ms):
        is_known = has_part(db, rows.PART) and bool(db.execute(_IS_KNOWN, (lane,)))
        if is_known or paused:
            add_part(db, rows.PART)
            db.execute(_SET_PAUSED, (lane, paused, now_ms))
    return is_known


def for_each(
    search: Search, seqs: Sequence[int], change: Callable[[Connection, str], None]
) -> Plan:
    """Change those that a search has found, in that order and in short steps."""

    def step(conn: Connection, group: Sequence[int]) -> int:
        with writing(conn) as (db, _):
            # A worker may have moved some on since they were found.
            found = [row for seq in group for row in search.rows(db, seq, seq)]
            for row in found:
                change(db, row.id)
        return len(found)

    for start in range(0, len(seqs), _STEP_EXECUTIONS):
        yield partial(step, group=seqs[start : start + _STEP_EXECUTIONS])
