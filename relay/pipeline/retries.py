"""When each failed row may be tried again. Time is monotonic, and passed in."""

import heapq
import math
from collections.abc import Iterator
from typing import Generic, TypeVar

from relay.backoff import Backoff
from relay.outbox.row import Row

T = TypeVar("T")

_BACKOFF = Backoff(first_s=0.5, cap_s=30.0)

# A row's first retry is free. Later ones share a budget, which each success pays back, so a
# hundred thousand refused rows are no storm while they fail and no trickle once they succeed.
_BUDGET_PER_S = 200
_BUDGET_BURST = 500
_SHORTEST_WAIT_S = 0.05


class Retries(Generic[T]):
    """With each row it keeps a `T`, which comes back when the row's time has come."""

    PER_S = _BUDGET_PER_S
    LONGEST_WAIT_S = _BACKOFF.cap_s

    def __init__(self) -> None:
        #: By row id, for the rows that have failed and not yet succeeded.
        self.streaks: dict[int, int] = {}
        self._first: list[tuple[float, int, T]] = []
        self._later: list[tuple[float, int, T]] = []
        self._budget = float(_BUDGET_BURST)
        self._budget_at_s: float | None = None

    def add(self, row: Row, kept: T, now_s: float) -> float:
        """Count a failure, and return the seconds until the next try."""
        id_ = row.id
        # Refusals under an earlier pipeline count, or each reconnect would start the backoff again.
        failures = self.streaks[id_] = max(self.streaks.get(id_, 0), row.refusals) + 1
        delay_s = _BACKOFF.delay_s(failures)
        heapq.heappush(self._first if failures == 1 else self._later, (now_s + delay_s, id_, kept))
        return delay_s

    def resume(self, row: Row, kept: T, now_s: float, due_s: float) -> None:
        """Go on with a backoff that an earlier pipeline began."""
        self.streaks[row.id] = max(1, row.refusals)
        heapq.heappush(self._later, (min(due_s, now_s + _BACKOFF.cap_s), row.id, kept))

    def succeeded(self, id_: int) -> None:
        if self.streaks.pop(id_, None):
            self._budget += 1

    def take_due(self, now_s: float) -> Iterator[T]:
        elapsed_s = 0.0 if self._budget_at_s is None else now_s - self._budget_at_s
        self._budget = min(_BUDGET_BURST, self._budget + elapsed_s * _BUDGET_PER_S)
        self._budget_at_s = now_s
        while self._first and self._first[0][0] <= now_s:
            yield heapq.heappop(self._first)[2]
        while self._later and self._later[0][0] <= now_s and self._budget >= 1:
            self._budget -= 1
            yield heapq.heappop(self._later)[2]

    def wait_s(self, now_s: float) -> float:
        """How long it may be until `take_due` has more."""
        times = [queue[0][0] for queue in (self._first, self._later) if queue]
        return max(_SHORTEST_WAIT_S, min(times, default=math.inf) - now_s)
