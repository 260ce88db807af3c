"""Which row may be sent next: the rules of backoff, probing and giving up, with no I/O.

`KeyQueues` keeps each key in order. Only so many rows may wait for a retry or at a gate. Any more
are shelved: only their keys are remembered, and the table is read afresh when they may move.
"""

import heapq
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter

from relay.broker.publisher import Fits, Results
from relay.outbox.row import Cause, Failure, Reason, Row
from relay.pipeline.blocked_keys import BlockedKeys
from relay.pipeline.key_queues import Fetch, KeyQueues, Waiter
from relay.pipeline.reader import Stale
from relay.pipeline.retries import Retries

MOST_WAITING = 8192

_after = attrgetter("after")


@dataclass(frozen=True)
class Policy:
    max_attempts: int | None = None
    dead_holds_key: bool = True
    sync_before_publish: bool = True


@dataclass(slots=True)
class _Gate:
    """A subject that the broker does not take. One row probes it while the others wait."""

    probe: int | None
    has_stream: bool
    waiters: list[Waiter] = field(default_factory=list)
    has_shelved: bool = False


class Schedule:
    def __init__(
        self,
        policy: Policy,
        dead: Iterable[tuple[bytes, int]],
        *,
        once: bool = False,
        most_waiting: int = MOST_WAITING,
    ) -> None:
        """`dead` has the key and id of each dead row. With `once`, no row is tried again."""
        self._policy = policy
        self._once = once
        self._most_waiting = most_waiting
        self.queues = KeyQueues()
        self.blocked = BlockedKeys()
        self.blocked.update(dead if policy.dead_holds_key else ())
        self._gates: dict[str, _Gate] = {}
        self._unprobed: set[str] = set()
        self._delayed: list[tuple[float, int]] = []
        self._retries: Retries[Waiter] = Retries()
        self._streaks = self._retries.streaks
        #: By id, when the backoff ends that a row began under an earlier pipeline.
        self._resumed: dict[int, float] = {}
        self._now_s = 0.0
        #: When the shelved rows that have failed are to be tried again. Or any, if it is 0.
        self._reread_at_s = math.inf
        self._in_batch = False
        self._singles_owed = 0
        self._ration: int | None = None
        self._taken = 0
        #: Rows admitted that are neither published nor dead.
        self.open = 0
        #: Failures to write down. The caller takes them away.
        self.failures: list[Failure] = []
        #: The id of the last row that found no room at its subject's gate.
        self.turned_away: int | None = None

    @property
    def held_keys(self) -> int:
        return self.queues.blocked_keys + self.blocked.count

    @property
    def delayed(self) -> int:
        return len(self._delayed)

    @property
    def first_delayed_at_ms(self) -> float | None:
        return self._delayed[0][0] if self._delayed else None

    @property
    def wants_rows(self) -> bool:
        return bool(self._unprobed) or self.queues.wants_rows

    # Rows come in.

    def admit(self, rows: list[Row], now_ms: int) -> None:
        """Take rows that are new to the schedule, in order."""
        self.open += len(rows)
        # An early try would use up an attempt. Where none are counted it can only help.
        if self._policy.max_attempts and not self._once:
            for row in rows:
                if row.retry_at_ms and row.retry_at_ms > now_ms and not row.problem:
                    self._resumed[row.id] = self._now_s + (row.retry_at_ms - now_ms) / 1000
        self._enqueue(rows, now_ms)

    def admit_shelved(self, count: int, keys: list[bytes], last_id: int) -> None:
        """Take the keys of so many next rows, which have the subject of `turned_away`."""
        assert self.turned_away is not None
        self.open += count
        self.blocked.add_all(dict.fromkeys(keys, self.turned_away))
        self.turned_away = last_id if count else None

    def release_due(self, now_s: float, now_ms: int) -> float:
        """Want the rows whose time has come. Returns the seconds until the next one's."""
        self._now_s = now_s
        if self._reread_at_s < math.inf:
            has_room = len(self._streaks) <= self._most_waiting // 2
            if not self._reread_at_s or (
                not self._once and (has_room or now_s > self._reread_at_s)
            ):
                raise Stale("shelved rows may move again")
        while self._delayed and self._delayed[0][0] <= now_ms:
            self.queues.want((heapq.heappop(self._delayed)[1], None))
        wait_s = (self._delayed[0][0] - now_ms) / 1000 if self._delayed else math.inf
        if self._once or not self._streaks:
            return wait_s
        for waiter in self._retries.take_due(now_s):
            self.queues.want(waiter)
        return min(wait_s, self._retries.wait_s(now_s))

    def recall(self, fetch: Fetch, limit: int, now_ms: int) -> None:
        """Load up to `limit` of the parked rows that can move again."""
        for subject in list(self._unprobed):
            if waiters := self._gates[subject].waiters:
                self.queues.want(heapq.heappop(waiters))
            else:
                self._open_gate(subject)
        self._enqueue(self.queues.recall(fetch, limit, self._streaks), now_ms)

    # Rows go out.

    def take(self, limit: int) -> list[Row]:
        """Rows to send one by one: at most one in flight for each key."""
        if self._in_batch:
            return []
        rows = self.queues.heads()
        if self._is_troubled:
            rows = filter(self._passes, rows)
        limit = min(limit, self._singles_owed or limit)
        if self._ration is not None:
            limit, self._ration = min(limit, self._ration - self._taken), None
        taken = list(islice(rows, max(0, limit)))
        self._singles_owed = max(0, self._singles_owed - len(taken))
        self._taken += len(taken)
        return taken

    def ration(self, rows: int) -> None:
        """Have the next `take` leave no more than so many rows unanswered."""
        self._ration = rows

    def peek(self, least: int) -> Row | None:
        """The row that a batch would start with, if so many are waiting."""
        if self._in_batch or self._singles_owed or self.queues.loaded < least:
            return None
        return next(iter(self.queues.upcoming(1)), None)

    def take_batch(self, fits: Fits, least: int, limit: int) -> list[Row]:
        """Rows for one stream that stops at the first it refuses, so a key may have many.

        Returns none unless `least` such rows are next. Nothing else goes out until it has ended.
        """
        queues, is_troubled = self.queues, self._is_troubled

        def may_go(rows: list[Row]) -> bool:
            if is_troubled and any(map(self._is_held, rows)):
                return False
            return fits(rows) and all(map(queues.may_batch, filter(_after, rows)))

        upcoming = queues.upcoming(least) if self.peek(least) else []
        if len(upcoming) < least or not may_go(upcoming):
            return []
        batch = queues.take_batch(may_go, limit)
        self._in_batch = bool(batch)
        return batch

    # Outcomes come back.

    def settle(self, results: Results, now_s: float, now_ms: int) -> None:
        for ack in results.acks:
            self.open -= len(ack.rows)
            for row in ack.rows if self._streaks or self._gates else ():
                self._retries.succeeded(row.id)
                self._open_gate(row.subject)
            for row in () if results.batch else ack.rows:
                self._taken -= 1
                self.queues.finish(row)
        if results.batch:
            stored = sum(len(ack.rows) for ack in results.acks)
            self.queues.end_batch(results.batch, stored, sum(ack.size for ack in results.acks))
            self._in_batch, self._singles_owed = False, results.singly
        for row, cause in results.failed:
            self._taken -= 1
            self._failed(row, cause, now_s, now_ms)

    def _failed(self, row: Row, cause: Cause, now_s: float, now_ms: int) -> None:
        """A row that `take` gave was refused, or got no answer."""
        reason, most = cause.reason, self._policy.max_attempts
        gate, has_room = self._gates.get(row.subject), self._has_room_for(row)
        if not reason.is_about_subject:
            self._open_gate(row.subject)
        elif gate is None and has_room:
            self._gates[row.subject] = _Gate(row.id, cause.has_stream)
        elif gate is not None and self._probes(gate, row):
            gate.has_stream = cause.has_stream
        elif gate is not None:
            # It left before the gate shut. The probe alone bears the subject's failures.
            self._wait_at(gate, row)
            return
        if reason is Reason.INVALID or (most and reason.is_definite and row.refusals + 1 >= most):
            self._kill(row, cause, now_ms)
            self._drop(row)
            return
        if has_room:
            waiter = self.queues.park(row, has_stream=cause.has_stream)
            delay_s = self._retries.add(row, waiter, now_s)
        else:
            delay_s = self._shelve_failed(row)
        self.failures.append(Failure(row, cause, now_ms, now_ms + round(delay_s * 1000)))

    def _enqueue(self, rows: list[Row], now_ms: int) -> None:
        check = self._is_sendable
        self.queues.add([r for r in rows if not (r.deliver_at_ms or r.problem) or check(r, now_ms)])

    def _is_sendable(self, row: Row, now_ms: int) -> bool:
        if row.deliver_at_ms and row.deliver_at_ms > now_ms and row.id not in self._streaks:
            heapq.heappush(self._delayed, (row.deliver_at_ms, row.id))
        elif row.problem is None:
            return True
        elif row.id in self._streaks:
            raise Stale("a waiting row was changed")
        else:
            self._kill(row, Cause(Reason.INVALID, row.problem), now_ms)
        return False

    @property
    def _is_troubled(self) -> bool:
        return bool(self.blocked or self._gates or self._resumed)

    def _is_held(self, row: Row) -> bool:
        return row.subject in self._gates or row.id in self._resumed or self.blocked.holds(row)

    def _passes(self, row: Row) -> bool:
        """Whether the row at the head of its line may go. If not, put it where it waits."""
        retry_at_s = self._resumed.pop(row.id, None)
        if self.blocked.holds(row):
            self._drop(row)
        elif retry_at_s is not None and self._has_room_for(row):
            self._retries.resume(row, self.queues.park(row), self._now_s, retry_at_s)
        elif retry_at_s is not None:
            self._shelve_failed(row)
        elif (gate := self._gates.get(row.subject)) is None or self._probes(gate, row):
            return True
        else:
            self._wait_at(gate, row)
        return False

    # Rows that are dead or shelved. Only a new schedule frees their keys.

    def _kill(self, row: Row, cause: Cause, now_ms: int) -> None:
        self.open -= 1
        self.failures.append(Failure(row, cause, now_ms, None))
        if self._policy.dead_holds_key:
            self.blocked.add(row.key, row.id)

    def _has_room_for(self, row: Row) -> bool:
        return len(self._streaks) < self._most_waiting or row.id in self._streaks

    def _shelve_failed(self, row: Row) -> float:
        """Returns the seconds until its next try: what a retry of each such row would take."""
        self._shelve(row)
        if self._reread_at_s == math.inf:
            self._reread_at_s = self._now_s + Retries.LONGEST_WAIT_S
        elif self._reread_at_s:
            self._reread_at_s += 1 / Retries.PER_S
        return max(0.0, self._reread_at_s - self._now_s)

    def _shelve(self, row: Row) -> None:
        self.blocked.add(row.key, row.id)
        self._drop(row)

    def _drop(self, row: Row) -> None:
        self._streaks.pop(row.id, None)
        gate = self._gates.get(row.subject)
        if gate is not None and gate.probe == row.id:
            gate.probe = None
            self._unprobed.add(row.subject)
        self.queues.finish(row)

    # Gates.

    def _probes(self, gate: _Gate, row: Row) -> bool:
        """Whether the row is the gate's probe. It becomes so where there is none."""
        if gate.probe is None:
            gate.probe = row.id
            self._unprobed.discard(row.subject)
        return gate.probe == row.id

    def _wait_at(self, gate: _Gate, row: Row) -> None:
        if len(gate.waiters) * len(self._gates) < self._most_waiting:
            heapq.heappush(gate.waiters, self.queues.park(row, has_stream=gate.has_stream))
        else:
            gate.has_shelved, self.turned_away = True, row.id
            self._shelve(row)

    def _open_gate(self, subject: str) -> None:
        if (gate := self._gates.pop(subject, None)) is not None:
            self._unprobed.discard(subject)
            for waiter in sorted(gate.waiters):
                self.queues.want(waiter)
            if gate.has_shelved:
                self._reread_at_s = 0.0
