"""What time does to executions: leases lapse, waits time out and deadlines pass."""

import math
import time

from relay.executions import rows
from relay.executions.leases import end_attempt
from relay.executions.model import State
from relay.executions.operations import stop
from relay.executions.rows import Row
from relay.executions.waitpoints import time_out
from relay.sqlite.handle import Handle

#: The most executions that one sweep ends, which keeps the write lock short.
_SWEEP_ROWS = 100

#: A clock that is set back by less than this is not worth a write.
CLOCK_SLACK_MS = 1000

_TIMED = "INDEXED BY relay_executions_timed WHERE state <> 'waiting' AND timer_at_ms IS NOT NULL"

_WITH_DEADLINE = """
INDEXED BY relay_executions_deadline WHERE deadline_at_ms IS NOT NULL AND finished_at_ms IS NULL
"""

_SET_IN_THE_FUTURE = f"""
FROM relay_executions INDEXED BY relay_executions_timer_set
WHERE timer_set_at_ms > :now_ms + {CLOCK_SLACK_MS}
"""

_HELD = "INDEXED BY relay_executions_held WHERE held_until_ms IS NOT NULL AND state <> 'running'"

_NEXT = f"""
SELECT max(0, min(at_ms)) FROM (
    SELECT min(timer_at_ms) AS at_ms FROM relay_executions {_TIMED}
    UNION ALL SELECT min(deadline_at_ms) FROM relay_executions {_WITH_DEADLINE}
    UNION ALL SELECT min(held_until_ms) FROM relay_executions {_HELD}
    UNION ALL SELECT :now_ms WHERE EXISTS (SELECT 1 {_SET_IN_THE_FUTURE})
)
"""

_RUN_OUT = (
    f"{rows.SELECT} {_TIMED} AND timer_at_ms <= ? ORDER BY timer_at_ms LIMIT 1",
    f"{rows.SELECT} {_WITH_DEADLINE} AND deadline_at_ms <= ? ORDER BY deadline_at_ms LIMIT 1",
)

# Their workers have died, and the handlers with them.
_RELEASE_KEYS = f"""
UPDATE relay_executions SET held_until_ms = NULL
WHERE seq IN (SELECT seq FROM relay_executions {_HELD} AND held_until_ms <= ? LIMIT {_SWEEP_ROWS})
"""

# Otherwise a clock set back by an hour would add that hour to every lease, backoff and timeout.
_START_AGAIN = f"""
UPDATE relay_executions
SET timer_set_at_ms = :now_ms,
    timer_at_ms = CAST(timer_at_ms - (timer_set_at_ms - :now_ms) AS INTEGER),
    held_until_ms = CAST(held_until_ms - (timer_set_at_ms - :now_ms) AS INTEGER)
WHERE seq IN (SELECT seq {_SET_IN_THE_FUTURE} LIMIT {_SWEEP_ROWS})
"""


def next_sweep_ms(db: Handle, now_ms: int) -> float:
    """When a sweep next has something to do. This only reads."""
    [(at_ms,)] = db.execute(_NEXT, {"now_ms": now_ms})
    return math.inf if at_ms is None else int(at_ms)


def is_sweep_due(db: Handle, now_ms: int) -> bool:
    return next_sweep_ms(db, now_ms) <= now_ms


def sweep(db: Handle, now_ms: int, budget_s: float = math.inf) -> int:
    """End some of what has run out, in the open transaction. Returns how many that was."""
    stop_at_s = time.monotonic() + budget_s
    db.execute(_START_AGAIN, {"now_ms": now_ms})
    db.execute(_RELEASE_KEYS, (now_ms,))
    ended = 0
    for sql in _RUN_OUT:
        while ended < _SWEEP_ROWS and (found := rows.select(db, sql, (now_ms,))):
            _catch_up(db, found[0], now_ms)
            ended += 1
            if time.monotonic() >= stop_at_s:
                return ended
    return ended


def _catch_up(db: Handle, row: Row, now_ms: int) -> None:
    """Apply the timer and the deadline in the order in which they came."""
    at_ms = row.timer_at_ms
    if at_ms is not None and at_ms <= now_ms and not row.is_overdue(at_ms):
        if row.state == State.RUNNING:
            reason = f"the lease of worker {row.worker!r} expired"
            row = end_attempt(db, row, now_ms, reason, lapsed_at_ms=at_ms)
        elif row.state == State.SUSPENDED:
            row = time_out(db, row, now_ms)
    if row.is_overdue(now_ms) and not row.is_terminal:
        stop(db, row, State.EXPIRED, now_ms, deadline_at_ms=row.deadline_at_ms)
