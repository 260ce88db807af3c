"""One database while a worker has it open: what is due there, and what is to be written."""

import math
import os
import time
from collections import Counter, deque
from collections.abc import Callable, Container, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from relay import clock
from relay.errors import LeaseLost
from relay.executions import leases, rows
from relay.executions.access import reading, writing
from relay.executions.claiming import Claim
from relay.executions.model import Lease
from relay.executions.steps import Step, insert_step
from relay.executions.workers.attempts import Attempt, Ending, Outcome, settle
from relay.executions.workers.connections import BorrowedConnection, Connections
from relay.executions.workers.definition import Handler, Plan
from relay.executions.workers.schedules import Schedule
from relay.files import process_locks
from relay.files.changes import FOLLOW_UPS_S, POLL_S
from relay.files.identity import DatabaseFile, identity
from relay.sqlite.handle import Handle

#: The most attempts in one statement, and in one transaction, which keeps the write lock short.
GROUP = 200

_LEASE_CHECK_GAP_S = 0.05
#: A lane that waits so long behind other databases is marked, or `status` would call it stalled.
MARK_WAITING_S = 60.0


class Session:
    """Any thread may call `changed` and `release`. The rest is the dispatcher's."""

    def __init__(
        self,
        name: str | None,
        path: Path,
        memory: dict[str, Any],
        on_open: Callable[[], object],
        plan: Plan,
        connections: Connections,
        wake: Callable[[], None],
    ) -> None:
        # A handler may change the current folder.
        self.name, self.path, self.memory = name, path.resolve(), memory
        self.done: Future[None] = Future()
        self._on_open, self._plan, self._connections, self._wake = on_open, plan, connections, wake
        self._stack = ExitStack()
        self._db: Handle | None = None
        self._claimants = {lane.name: lane.claimant(name) for lane in plan.lanes.values()}
        self.is_released = self._is_hinted = False
        #: Oldest first.
        self.running: dict[Attempt, None] = {}
        self.running_in: Counter[str] = Counter()
        #: These three are not yet written.
        self.endings: list[Ending] = []
        self._steps: deque[tuple[Lease, Step, Future[None]]] = deque()
        self.freed_keys: list[Lease] = []
        #: Attempts that have ended, whose handlers have not, and so still have their keys.
        self.key_holders: set[Attempt] = set()
        #: The lanes in which a claim is worth its write lock.
        self.due: set[str] = set()
        #: By lane, the wall time at which it next is. A lane that is in neither needs a look.
        self._due_at_ms: dict[str, float] = {}
        #: By schedule, the wall times at which it has nothing due.
        self._quiet_ms: dict[Schedule, range] = {}
        self._ticks: list[Schedule] = []
        self._data_version = None
        self._follow_ups = iter(FOLLOW_UPS_S)
        self._look_at_s = self._check_leases_at_s = self._checked_leases_at_s = 0.0
        self._share = LockShare()
        #: It is left alone until then, as it is locked or must let another writer in.
        self.rests_until_s = 0.0
        self.locked_since_s = math.inf

    def changed(self) -> None:
        """Another connection may have committed, or be about to."""
        if not self._is_hinted:
            self._is_hinted = True
            self._wake()

    def release(self) -> None:
        """Claim no more, and close once the attempts have ended."""
        self.is_released = True
        self._wake()

    def submit(self, lease: Lease, step: Step) -> Future[None]:
        """Any thread may have a step stored."""
        self._steps.append((lease, step, stored := Future[None]()))
        if self.done.done():
            self._drop_steps()
        self._wake()
        return stored

    def borrow(self, handler: Handler, on_writing: Callable[[bool], None]) -> BorrowedConnection:
        def keep(conn: Any) -> None:
            conn.close() if self.done.done() else self._connections.keep(self.path, handler, conn)

        conn = self._connections.take(self.path, handler)
        return BorrowedConnection(conn, on_writing, keep, is_pooled=self.name is None)

    @property
    def db(self) -> Handle:
        if self._db is None:
            self._file = DatabaseFile(self.path)
            self._db = self._stack.enter_context(self._connections.checked(self.path))
            self._written_ns = self.path.stat().st_mtime_ns
            self._stack.callback(self._follow_move, self._db)
            self._on_open()
        return self._db

    def look(self, now_s: float) -> list[Ending]:
        """Find what others and time have done. It only reads, and returns the leases now lost."""
        db, now_ms, lost = self.db, clock.now_ms(), []
        if self._is_hinted:
            self._is_hinted, self._follow_ups, self._look_at_s = False, iter(FOLLOW_UPS_S), 0
        if now_s >= self._look_at_s:
            self._look_at_s = now_s + next(self._follow_ups, POLL_S)
            self._notice_commits(db)
        if self.running and now_s >= self._check_leases_at_s:
            self._checked_leases_at_s, self._check_leases_at_s = now_s, now_s + POLL_S
            lost = self._lost(db, now_ms)
        self._find_due(db, now_ms)
        return lost

    def _notice_commits(self, db: Handle) -> None:
        self._file.require_in_place()
        [(version,)] = db.execute("PRAGMA data_version")
        if version != self._data_version:
            if self._data_version is not None:
                self._share.another_has_written()
            self._data_version = version
            soon_s = self._checked_leases_at_s + _LEASE_CHECK_GAP_S
            self._check_leases_at_s = min(self._check_leases_at_s, soon_s)
            self._due_at_ms.clear()

    def _find_due(self, db: Handle, now_ms: int) -> None:
        for lane, claimant in self._claimants.items():
            if lane not in self.due and self._due_at_ms.get(lane, 0) <= now_ms:
                self._due_at_ms[lane] = claimant.next_chance_ms(db)
                if self._due_at_ms[lane] <= now_ms:
                    self.due.add(lane)
        # Ticks could come faster than they are handled, so a worker may make only the first ones.
        for schedule in () if self.memory.get("has_ticked") else self._plan.schedules:
            if now_ms not in self._quiet_ms.get(schedule, ()) and schedule not in self._ticks:
                self._quiet_ms[schedule] = quiet = schedule.quiet_ms(db, now_ms)
                if now_ms in quiet:
                    self.memory[f"saw {schedule.key}"] = now_ms
                else:
                    self._ticks.append(schedule)

    def _lost(self, db: Handle, now_ms: int) -> list[Ending]:
        lost = []
        with reading(db):
            found = rows.find_all(db, [attempt.lease.execution_id for attempt in self.running])
        for attempt in self.running:
            row = found.get(attempt.lease.execution_id)
            cause = leases.why_lost(row, attempt.lease, now_ms, late=True)
            if cause and not leases.holders_ending(row, attempt.lease):
                lost.append(Ending(attempt, Outcome.LOST, reason=cause))
        return lost

    def write(self, places: Mapping[str, int]) -> tuple[list[Ending], list[Claim]]:
        """All that is ready, in one transaction. `places` has how many to claim in each lane."""
        endings, steps, renewals = self.endings[:GROUP], list(self._steps), self._to_renew()
        ticks = [] if self.is_released else self._ticks
        waiting = self._long_waiting()
        if not (endings or steps or renewals or ticks or places or waiting or self.freed_keys):
            return [], []
        self._file.require_in_place()
        claims, due = [], set()
        with writing(self.db) as (db, now_ms):
            taken_at_s = time.monotonic()
            refusals = [_store(db, lease, step, now_ms) for lease, step, _ in steps]
            leases.release_keys(db, self.freed_keys)
            settled = settle(db, endings, now_ms) if endings else []
            leases.renew_all(db, [attempt.lease for attempt in renewals], now_ms)
            for schedule in ticks:
                schedule.make_due(db, now_ms, self.memory.get(f"saw {schedule.key}"))
                schedule.forget_other_expressions(db, self._plan.schedules)
            for lane in waiting:
                self._claimants[lane].mark_served(db, now_ms)
            for lane, most in places.items():
                found, look_again = self._claimants[lane].take(db, now_ms, most)
                claims += found
                if look_again or len(found) == most:
                    due.add(lane)
        self.rests_until_s = self._share.freed(taken_at_s)
        del self.endings[: len(endings)]
        for refusal in refusals:
            stored = self._steps.popleft()[2]
            stored.set_exception(refusal) if refusal else stored.set_result(None)
        for attempt in renewals:
            self.renewed(attempt)
        # A tick joins the end of its lane's queue, and costs no database a place that it has there.
        for lane in {*places, *({schedule.lane for schedule in ticks} - self.due)}:
            self.memory[f"served {lane}"] = taken_at_s
        for lane in (*places, *waiting):
            self.memory.pop(f"waits {lane}", None)
        self.freed_keys, self._ticks = [], []
        # Our own commit may have freed a key or made a tick, and changes no `data_version`.
        self.due = self.due.difference(places) | due
        self._due_at_ms.clear()
        return settled, claims

    def _long_waiting(self) -> list[str]:
        now_s, due = time.monotonic(), self.due if self.name else ()
        since_s = {lane: self.memory.setdefault(f"waits {lane}", now_s) for lane in due}
        return [lane for lane in due if now_s - since_s[lane] > MARK_WAITING_S]

    def renewed(self, attempt: Attempt) -> None:
        attempt.renew_at_s = time.monotonic() + attempt.lease.ttl / leases.RENEWALS_PER_TTL

    def _to_renew(self) -> list[Attempt]:
        """When one is due, those that are nearly due go with it."""
        now_s, kept = time.monotonic(), (*self.running, *self.key_holders)
        if all(attempt.renew_at_s > now_s for attempt in kept):
            return []
        return [each for each in kept if each.renew_at_s <= now_s + each.lease.ttl / 30][:GROUP]

    def next_turn_s(self, now_s: float) -> float:
        """When it next has something to do, other than to claim."""
        if self.endings or self._steps or self.freed_keys or self._is_hinted:
            return self.rests_until_s
        now_ms, times_s = clock.now_ms(), [self._look_at_s]
        times_s += (attempt.renew_at_s for attempt in (*self.running, *self.key_holders))
        if self.running:
            times_s.append(self._check_leases_at_s)
        if not self.is_released:
            next_ms = min(self.next_job_ms(but_in=self.due), self.next_tick_ms)
            times_s.append(now_s + (next_ms - now_ms) / 1000)
        return max(self.rests_until_s, min(times_s))

    def next_job_ms(self, but_in: Container[str] = ()) -> float:
        times = (self._due_at_ms.get(lane, 0) for lane in self._claimants if lane not in but_in)
        return min(times, default=math.inf)

    @property
    def next_tick_ms(self) -> float:
        quiet = () if self.memory.get("has_ticked") else self._quiet_ms.values()
        return min((each.stop for each in quiet), default=math.inf)

    @property
    def has_steps(self) -> bool:
        """Whether a handler waits for one to be stored."""
        return bool(self._steps)

    @property
    def is_busy(self) -> bool:
        return bool(self.running or self.endings or self.freed_keys or self._steps)

    def close_if_idle(self) -> None:
        if not self.is_released:
            if self.due:
                return
            # A hint comes before its commit is visible. With the write lock, none is half done.
            with writing(self.db) as (db, now_ms):
                self._notice_commits(db)
                self._find_due(db, now_ms)
            if self.due or self._ticks:
                return
        self.close(None)

    def close(self, error: BaseException | None) -> None:
        try:
            self._stack.close()
        except Exception as closing:
            error = error or closing
        self.done.set_exception(error) if error else self.done.set_result(None)
        self._drop_steps()

    def _follow_move(self, db: Handle) -> None:
        """Its owner took the file for closed, and SQLite would leave commits under the old name."""
        if not self._file.has_moved or self.path.exists():
            return
        for name in process_locks.descriptors():
            if identity(name) == self._file.identity:
                # A rename sets only the second of these two times, and a write sets both. Old
                # pages must not go over those that were written under the new name.
                info = os.stat(name)
                if info.st_mtime_ns >= info.st_ctime_ns and info.st_mtime_ns != self._written_ns:
                    return
                if os.path.exists(f"{name}-shm"):
                    return
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def _drop_steps(self) -> None:
        while self._steps:
            self._steps.popleft()[2].set_exception(LeaseLost("the worker has closed the database"))


def _store(db: Handle, lease: Lease, step: Step, now_ms: int) -> LeaseLost | None:
    row = rows.find(db, lease.execution_id)
    if (cause := leases.why_lost(row, lease, now_ms, late=True)) or row is None:
        return LeaseLost(f"the step {step.name!r} cannot be stored: {cause}; stop working on it")
    insert_step(db, row, step, now_ms)
    return None


class LockShare:
    """Leaves the application its turn at the write lock.

    SQLite keeps no queue. A writer that finds the lock taken sleeps and tries again, so it could
    wait for seconds beside a worker that frees the lock only for a moment between transactions.
    """

    #: By so much may the time with the lock outweigh the time without it.
    _MOST_AHEAD_S = 0.05
    #: Longer than any of the sleeps in a writer's first 0.1 s of waiting.
    _REST_S = 0.026
    _CONTENDED_FOR_S = 10.0

    _ahead_s = _freed_at_s = 0.0
    _other_wrote_at_s = -math.inf

    def another_has_written(self) -> None:
        self._other_wrote_at_s = time.monotonic()

    def freed(self, taken_at_s: float) -> float:
        """Returns until when to rest. A worker that is the only writer never does."""
        now_s = time.monotonic()
        ahead_s = max(0.0, self._ahead_s - (taken_at_s - self._freed_at_s)) + now_s - taken_at_s
        is_ahead, self._freed_at_s = ahead_s > self._MOST_AHEAD_S, now_s
        self._ahead_s = 0.0 if is_ahead else ahead_s
        is_contended = now_s - self._other_wrote_at_s < self._CONTENDED_FOR_S
        return now_s + self._REST_S if is_ahead and is_contended else 0.0
