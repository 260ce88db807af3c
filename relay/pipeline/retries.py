"""When each failed row may be tried again. Time is monotonic, and passed in."""

import heapq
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

    def succeeded(self, id_: int) -> None:
        if self.streaks.pop(id_, None):
            self._budget += 1

    def take_due(self, now_s: float) -> Iterator[tuple[int, T]]:
        elapsed_s = 0.0 if self._budget_at_s is None else now_s - self._budget_at_s
        self._budget = min(_BUDGET_BURST, self._budget + elapsed_s * _BUDGET_PER_S)
        self._budget_at_s = now_s
        while self._first and self._first[0][0] <= now_s:
            yield heapq.heappop(self._first)[1:]
        while self._later and self._later[0][0] <= now_s and self._budget >= 1:
            self._budget -= 1
            yield heapq.heappop(self._later)[1:]

    def waits_s(self, now_s: float) -> list[float]:
        """How long it may be until `take_due` has more."""
        queues = filter(None, (self._first, self._later))
        return [max(_SHORTEST_WAIT_S, queue[0][0] - now_s) for queue in queues]
