"""A worker's one loop. It waits for news, shares the free places among the open databases, and
writes all that is ready for each in one transaction.
"""

import math
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from relay.executions.claiming import Claim
from relay.executions.workers.attempts import Attempt, Ending, Outcome
from relay.executions.workers.connections import Connections
from relay.executions.workers.definition import Plan
from relay.executions.workers.rate import RateLimiter
from relay.executions.workers.runner import Runner
from relay.executions.workers.session import GROUP, Session
from relay.files.changes import POLL_S
from relay.logs import Alarm, log
from relay.sqlite.handle import is_locked

#: A locked database is tried again after a tenth of the time for which it has been, within these.
_LOCKED_REST_S = (0.001, 0.05)
#: One of many that has been locked for so long, with nothing running, gives up its place.
_LOCKED_CLOSE_S = 1.0
_LOCKED_ALARM_S = 5.0
_GATHER_S = 0.002
#: However short its timeout, an attempt gets so long for its handler to be called.
_CALL_WITHIN_S = 2.0
_NOT_CALLED = "other handlers kept it from starting; look for an async one that blocks"
#: How long cancelled handlers get for their `finally` blocks before the process ends.
_CLEAN_UP_S = 1.0


class Dispatcher:
    """`run` has a thread to itself. Any thread may call `serve` and `stop`."""

    def __init__(
        self,
        plan: Plan,
        on_end: Callable[[list[Ending]], None],
        *,
        until_idle: bool,
        folder: Path | None = None,
    ) -> None:
        """`folder` is that of many databases, where their workers keep what they share."""
        self._plan, self._on_end, self._until_idle, self._folder = plan, on_end, until_idle, folder
        self.connections = Connections(plan)
        #: By lane. It is below the lane's `concurrency` if there are too few descriptors for that.
        self.places = plan.places(self.connections.most)
        for name, lane in plan.lanes.items():
            if (places := self.places[name]) < lane.concurrency:
                remedy = "each connection takes descriptors; raise the limit with ulimit -n"
                log.warning("concurrency is limited", lane=name, to=places, remedy=remedy)
        #: None only wakes the loop.
        self._inbox: SimpleQueue[Ending | Session | None] = SimpleQueue()
        self._sessions: list[Session] = []
        self._limiters: dict[str, RateLimiter] = {}
        #: Oldest first.
        self.running: dict[Attempt, Session] = {}
        self.running_in: Counter[str] = Counter()
        #: Those that were told to stop, and whose handler has not returned yet.
        self.abandoned: dict[Attempt, Session] = {}
        self._locked = Alarm("waiting for the write lock", "got the write lock")
        self.give_back_at_s = math.inf
        #: When the loop last went round.
        self.heartbeat_s = time.monotonic()

    def serve(
        self, name: str | None, path: Path, memory: dict[str, Any], on_open: Callable[[], object]
    ) -> Session:
        """Open a database. One with a name is one of many, and closes as soon as it is idle."""
        wake = partial(self._inbox.put, None)
        session = Session(name, path, memory, on_open, self._plan, self.connections, wake)
        self._inbox.put(session)
        return session

    def stop(self, drain_s: float) -> None:
        """Claim no more, and give back whatever is still running after so long."""
        self.give_back_at_s = min(self.give_back_at_s, time.monotonic() + drain_s)
        self._inbox.put(None)

    @property
    def is_stopping(self) -> bool:
        return self.give_back_at_s < math.inf

    @property
    def leases(self) -> int:
        """How many would lapse if the process ended now."""
        return len(self.running) + sum(len(session.endings) for session in self._sessions)

    def run(self) -> None:
        self._runner = Runner(self._inbox.put)
        self._receive(0)
        while self._sessions or not self.is_stopping:
            self._turn()
            self._receive(self._wait_s())
            self._gather()
        ends_at_s = time.monotonic() + _CLEAN_UP_S
        while self.abandoned and (left_s := ends_at_s - time.monotonic()) > 0:
            self._receive(left_s)

    def _turn(self) -> None:
        self.heartbeat_s = now_s = time.monotonic()
        self._time_out(now_s)
        ready = [session for session in self._sessions if session.rests_until_s <= now_s]
        for session in ready:
            session.is_released |= self.is_stopping
            with self._containing_faults(session):
                for ending in session.look(now_s):
                    self._abandon(ending)
                self._open_limiters(session)
        ready = [s for s in ready if s.rests_until_s <= now_s and not s.done.done()]
        places, slots = self._share_out(ready, now_s)
        for session in ready:
            with self._containing_faults(session):
                settled, claims = session.write(places[session])
                for claim in claims:
                    self._start(session, claim, slots)
                self._on_end(settled)
                session.memory["has_ticked"] = self._until_idle
                if self._may_close(session, now_s):
                    session.close_if_idle()
                if session.locked_since_s < now_s - _LOCKED_ALARM_S:
                    self._locked.end()
                session.locked_since_s = math.inf
        for lane, unused in slots.items():
            for slot in unused:
                self._limiters[lane].cancel(slot)
        self._sessions = [session for session in self._sessions if not session.done.done()]

    def _may_close(self, session: Session, now_s: float) -> bool:
        """A key is held for as long as its handler runs, unless the process is about to end."""
        if session.is_busy or (session.key_holders and now_s < self.give_back_at_s + _CLEAN_UP_S):
            return False
        return session.is_released or self._until_idle or session.name is not None

    @contextmanager
    def _containing_faults(self, session: Session) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            now_s = time.monotonic()
            if is_locked(error):
                session.locked_since_s = min(session.locked_since_s, now_s)
                locked_s, (least_s, most_s) = now_s - session.locked_since_s, _LOCKED_REST_S
                session.rests_until_s = now_s + max(least_s, min(locked_s / 10, most_s))
                if locked_s > _LOCKED_ALARM_S:
                    cause = "another connection has a long write transaction"
                    self._locked.report(cause, db=str(session.path))
                is_needed = session.name is None or session.is_busy or session.key_holders
                if is_needed or locked_s < _LOCKED_CLOSE_S:
                    return
            for attempt in list(session.running):
                self._abandon(Ending(attempt, Outcome.LOST))
            # A file may be deleted on purpose, and then needs none of the error's remedy.
            cause = str(error) if os.path.exists(session.path) else f"{session.path} is gone"
            reason = f"its database failed: {cause}"
            self._on_end([Ending(e.attempt, Outcome.LOST, reason=reason) for e in session.endings])
            session.close(error)

    def _open_limiters(self, session: Session) -> None:
        for name, lane in self._plan.lanes.items():
            if lane.rate and name not in self._limiters:
                self._limiters[name] = RateLimiter(lane.rate, name, self._folder or session.path)

    def _share_out(
        self, sessions: list[Session], now_s: float
    ) -> tuple[dict[Session, dict[str, int]], dict[str, list[int]]]:
        """Each database's places in each lane, and for a lane with a rate, a slot for each.

        A database with fewer attempts running goes first, and then one that has waited longer.
        """
        places: dict[Session, dict[str, int]] = defaultdict(dict)
        slots = {}
        for lane in self.places:
            # An ending may free a key, whose next execution can then start in the same commit.
            wanting = [
                each
                for each in sessions
                if not each.is_released
                and (lane in each.due or any(e.attempt.lease.lane == lane for e in each.endings))
            ]
            if not wanting or self._claims_at_s(lane) > now_s:
                continue
            free = min(self.places[lane] - self.running_in[lane], GROUP * len(wanting))
            if lane in self._limiters:
                slots[lane] = self._limiters[lane].reserve(free)
                free = len(slots[lane])
            wanting.sort(key=lambda s: (s.running_in[lane], s.memory.get(f"served {lane}", 0)))
            for served, session in enumerate(wanting[:free]):
                places[session][lane] = share = math.ceil(free / (len(wanting) - served))
                free -= share
        return places, slots

    def _claims_at_s(self, lane: str) -> float:
        if self.running_in[lane] >= self.places[lane]:
            return math.inf
        return self._limiters[lane].next_s if lane in self._limiters else 0

    def _start(self, session: Session, claim: Claim, slots: dict[str, list[int]]) -> None:
        lane = claim.lease.lane
        handler = self._plan.lanes[lane].handler_for(claim.lease)
        attempt = Attempt(claim, handler, session.submit, session.borrow)
        if lane in slots:
            attempt.on_call = partial(self._limiters[lane].start, slots[lane].pop())
        session.renewed(attempt)
        self.running[attempt], session.running[attempt] = session, None
        self.running_in[lane] += 1
        session.running_in[lane] += 1
        self._runner.start(attempt)

    def _end(self, ending: Ending) -> Session:
        """Its place is free at once, so a database that is locked keeps none."""
        attempt = ending.attempt
        session = self.running.pop(attempt)
        del session.running[attempt]
        self.running_in[attempt.lease.lane] -= 1
        session.running_in[attempt.lease.lane] -= 1
        session.endings.append(ending)
        return session

    def _abandon(self, ending: Ending) -> None:
        """End an attempt whose handler is still at work. What that has to say is ignored."""
        attempt = ending.attempt
        attempt.holder.is_given_back = ending.outcome is Outcome.GIVEN_BACK
        self._runner.stop(attempt)
        self.abandoned[attempt] = session = self._end(ending)
        if attempt.holds_key:
            session.key_holders.add(attempt)

    def _time_out(self, now_s: float) -> None:
        for attempt in [each for each in self.running if each.times_out_at_s <= now_s]:
            called_at_s, timeout_s = attempt.called_at_s, attempt.handler.timeout_s
            attempt.times_out_at_s = (called_at_s or now_s) + timeout_s
            if called_at_s is None and now_s >= attempt.started_at_s + _CALL_WITHIN_S:
                self._abandon(Ending(attempt, Outcome.GIVEN_BACK, reason=_NOT_CALLED))
            elif attempt.times_out_at_s <= now_s:
                reason = f"the attempt timed out after {timeout_s:g} s"
                self._abandon(Ending(attempt, Outcome.TIMED_OUT, reason=reason))
        for attempt in list(self.running) if now_s >= self.give_back_at_s else ():
            self._abandon(Ending(attempt, Outcome.GIVEN_BACK, reason="its worker stopped"))

    def _wait_s(self) -> float:
        now_s = time.monotonic()
        # A step of the wall clock is no commit, so no wait is long.
        times_s = [now_s + POLL_S, *(attempt.times_out_at_s for attempt in self.running)]
        if self.is_stopping and not self._sessions:
            return 0
        if self.running:
            times_s.append(self.give_back_at_s)
        for session in self._sessions:
            times_s.append(session.next_turn_s(now_s))
            if session.locked_since_s < math.inf or (self.is_stopping and not session.is_released):
                times_s.append(session.rests_until_s)
            if session.due and not session.is_released:
                claims_at_s = min(map(self._claims_at_s, session.due))
                times_s.append(max(session.rests_until_s, claims_at_s))
        return max(0.0, min(times_s) - now_s)

    def _receive(self, wait_s: float) -> None:
        """Wait for one piece of news, and take whatever else has come."""
        with suppress(Empty):
            news = self._inbox.get(timeout=wait_s)
            while True:
                if isinstance(news, Ending):
                    attempt = news.attempt
                    session = self.abandoned.pop(attempt, None) or self._end(news)
                    if attempt.holds_key:
                        session.key_holders.discard(attempt)
                        session.freed_keys.append(attempt.lease)
                elif news is not None:
                    self._sessions.append(news)
                news = self._inbox.get_nowait()

    def _gather(self) -> None:
        """Handlers that have just started may be about to end, and can then share the commit."""
        while self.running and not any(session.has_steps for session in self._sessions):
            left_s = next(reversed(self.running)).started_at_s + _GATHER_S - time.monotonic()
            if left_s <= 0:
                return
            self._receive(left_s)
