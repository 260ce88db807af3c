"""What a process has done since it started. All its databases add to one set of counters."""

import time
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Self


@dataclass(frozen=True)
class Histogram:
    """Unlike prometheus-client's, it takes thousands of values for the price of one sort."""

    bounds: Sequence[float]
    #: For each bound, the values above the one before and up to it.
    counts: Sequence[int]
    total: float = 0.0

    @classmethod
    def of(cls, *bounds: float) -> Self:
        return cls((*bounds, float("inf")), [0] * (len(bounds) + 1))

    def plus(self, values: list[float]) -> Self:
        values.sort()
        counts, start = list(self.counts), 0
        while start < len(values):
            bucket = bisect_left(self.bounds, values[start])
            end = bisect_right(values, self.bounds[bucket], start)
            counts[bucket] += end - start
            start = end
        # A clock that was set back makes a value negative.
        total = self.total + sum(values[bisect_right(values, 0) :])
        return type(self)(self.bounds, counts, total)

    def merged(self, bounds: Sequence[float]) -> Self:
        """With only those of its bounds."""
        ends = [*(self.bounds.index(bound) + 1 for bound in bounds), len(self.bounds)]
        counts = [sum(self.counts[start:end]) for start, end in pairwise([0, *ends])]
        return replace(self, bounds=(*bounds, float("inf")), counts=counts)


#: Those that Prometheus gets.
LATENCY_BUCKETS_S = (
    0.001,
    0.002,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1.0,
    5.0,
    30.0,
    300.0,
    3600.0,
)
# The page needs finer ones: whole milliseconds, each a tenth above the last, up to a month.
_LATENCY_S = sorted({*LATENCY_BUCKETS_S, *(round(1.1**n) / 1000 for n in range(229))})
_WRITE_LOCK_S = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.5)


@dataclass
class Counters:
    #: By what happened, such as "published".
    events: Counter[str] = field(default_factory=Counter)
    #: Failed tries, by reason.
    failures: Counter[str] = field(default_factory=Counter)
    latency: Histogram = field(default_factory=lambda: Histogram.of(*_LATENCY_S))
    write_lock: Histogram = field(default_factory=lambda: Histogram.of(*_WRITE_LOCK_S))
    longest_write_lock_s: float = 0.0
    heartbeat_s: float = field(default_factory=time.monotonic)

    def beat(self) -> None:
        """The main work has gone round once more, be it only to find that it must wait."""
        self.heartbeat_s = time.monotonic()

    def held_write_lock(self, seconds: float) -> None:
        self.write_lock = self.write_lock.plus([seconds])
        self.longest_write_lock_s = max(self.longest_write_lock_s, seconds)

    def copy(self) -> Self:
        return replace(self, events=self.events.copy(), failures=self.failures.copy())
