"""Handing a worker the best execution that it can take."""

import json
import os
from collections.abc import Iterable
from functools import partial

from relay import clock
from relay.db.handle import Connection, Handle
from relay.executions import checks, needs, rows, timers
from relay.executions.access import reading, writing
from relay.executions.announce import announce, lease_details
from relay.executions.blocking import Waiter
from relay.executions.model import Lease
from relay.executions.rows import NO_TIMER, TIMER, transition
from relay.executions.waitpoints import resuming_signal

_RELEASE_ROWS = 1000

_DELAYED = """
FROM relay_executions INDEXED BY relay_executions_delayed
WHERE state = 'waiting' AND timer_at_ms IS NOT NULL AND lane = :lane
"""

_NEXT_DUE = f"SELECT min(timer_at_ms) {_DELAYED}"

# Those that are not due stay out of the index that claim walks, however many they are.
_RELEASE_DUE = f"""
UPDATE relay_executions SET {NO_TIMER}
WHERE seq IN (SELECT seq {_DELAYED} AND timer_at_ms <= :now_ms LIMIT {_RELEASE_ROWS})
"""

_FIRST_FROM = """
SELECT needs, priority, seq FROM relay_executions INDEXED BY relay_executions_ready
WHERE state = 'waiting' AND timer_at_ms IS NULL AND lane = ? AND needs >= ?
  AND (deadline_at_ms IS NULL OR deadline_at_ms > ?)
ORDER BY needs, priority DESC, seq LIMIT 1
"""

_ACQUIRE = transition(f"""
    state = 'running', lease_epoch = lease_epoch + 1, lease_id = :lease_id, worker = :worker,
    started_at_ms = coalesce(started_at_ms, :now_ms), {TIMER}
""")

_PAYLOAD = "SELECT payload FROM relay_execution_bodies WHERE execution = ?"


def claim(
    conn: Connection,
    lane: str,
    *,
    worker: str | None = None,
    capabilities: Iterable[str] | None = None,
    ttl: float = 30.0,
    timeout: float | None = 0.0,
) -> Lease | None:
    """Lease the due execution of highest priority, then the oldest, whose needs the worker meets.

    Returns None if there is none within `timeout` seconds; a `timeout` of None waits for ever.
    """
    claimant = Claimant(lane, worker, capabilities, ttl)
    with Waiter(conn, timeout) as waiter:
        while (lease := claimant.claim(conn)) is None:
            if not waiter.until(partial(claimant.seconds_to_next_chance, conn)):
                break
    return lease


class Claimant:
    """One worker's standing request."""

    def __init__(
        self, lane: str, worker: str | None, capabilities: Iterable[str] | None, ttl: float
    ) -> None:
        if worker is None:
            worker = f"{os.uname().nodename}:{os.getpid()}"
        self._lane = checks.token(lane, "lane")
        self._worker = checks.label(worker, "worker")
        self._offered = needs.checked(capabilities)
        self._ttl_ms = checks.ttl_ms(ttl)

    def claim(self, conn: Connection) -> Lease | None:
        # A backlog of timers is worked off in several short transactions rather than a long one.
        while True:
            with writing(conn) as (db, now_ms):
                swept = timers.is_sweep_due(db, now_ms)
                if swept:
                    timers.sweep(db, now_ms)
                if not self._release_due(db, now_ms):
                    continue
                if (seq := self._best(db, now_ms)) is not None:
                    return self._acquire(db, seq, now_ms)
                if not swept:
                    return None

    def seconds_to_next_chance(self, conn: Connection) -> float | None:
        """Zero if a claim is worth its write lock now. None if only a commit can change that."""
        with reading(conn) as db:
            now_ms = clock.now_ms()
            if self._best(db, now_ms) is not None:
                return 0.0
            times = (self._next_due_ms(db), timers.next_sweep_ms(db, now_ms))
        return min((max(0, at - now_ms) / 1000 for at in times if at is not None), default=None)

    def _next_due_ms(self, db: Handle) -> int | None:
        at_ms: int | None = db.execute(_NEXT_DUE, {"lane": self._lane})[0][0]
        return at_ms

    def _release_due(self, db: Handle, now_ms: int) -> bool:
        """Whether all that are due can now be claimed."""
        if self._has_due(db, now_ms):
            db.execute(_RELEASE_DUE, {"lane": self._lane, "now_ms": now_ms})
            return not self._has_due(db, now_ms)
        return True

    def _has_due(self, db: Handle, now_ms: int) -> bool:
        at_ms = self._next_due_ms(db)
        return at_ms is not None and at_ms <= now_ms

    def _best(self, db: Handle, now_ms: int) -> int | None:
        """Compare the head of each set of needs that the worker meets, and jump over the rest."""
        heads: list[tuple[int, int]] = []
        sought: str | None = ""
        while sought is not None:
            found = db.execute(_FIRST_FROM, (self._lane, sought, now_ms))
            if not found:
                break
            [(needed, priority, seq)] = found
            if needs.are_met(needed, self._offered):
                heads.append((-priority, seq))
            sought = needs.next_worth_seeking(needed, self._offered)
        return min(heads)[1] if heads else None

    def _acquire(self, db: Handle, seq: int, now_ms: int) -> Lease:
        [row] = rows.select(db, f"{rows.SELECT} WHERE seq = ?", (seq,))
        lease_id, expires_at_ms = os.urandom(16).hex(), now_ms + self._ttl_ms
        values = {"lease_id": lease_id, "worker": self._worker, "timer_at_ms": expires_at_ms}
        row = rows.change(db, _ACQUIRE, row, now_ms, **values)
        announce(db, row, "lease.acquired", now_ms, **lease_details(row))
        return Lease(
            id=lease_id,
            execution_id=row.id,
            attempt=row.attempt,
            epoch=row.lease_epoch,
            worker=self._worker,
            namespace=row.namespace,
            lane=row.lane,
            tags=json.loads(row.tags),
            ttl=self._ttl_ms / 1000,
            expires_at_ms=expires_at_ms,
            deadline_at_ms=row.deadline_at_ms,
            waitpoint=row.waitpoint,
            signal=resuming_signal(db, row),
            timed_out=row.waitpoint is not None and row.resumed_by is None,
            payload=db.execute(_PAYLOAD, (seq,))[0][0],
        )
