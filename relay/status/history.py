"""The last minutes of the daemon's figures, and what the plots make of them."""

import time
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from math import inf
from operator import sub
from typing import NamedTuple

from relay.counters import Counters, Histogram
from relay.outbox.row import Ack

SAMPLE_EVERY_S = 1.0

#: The plots widen through these as the relay gets older.
_WINDOWS_S = (60, 120, 300, 600)
_POINTS = 60
_WATCHED_FOR_S = 10.0
_MOST_PLOTTED = 20


class Sample(NamedTuple):
    at_s: float
    published: int
    failures: int
    pending: int
    latency: Histogram


class Interval(NamedTuple):
    """What happened between two samples."""

    end_s: float
    published_per_s: float
    failures_per_s: float
    most_pending: int
    #: None where nothing was published.
    median_s: float | None
    p99_s: float | None


class History:
    def __init__(self) -> None:
        #: Replaced whole, so that an HTTP thread can read it.
        self._samples: list[Sample] = []

    def sample(self, now_s: float, counters: Counters, pending: int) -> None:
        published, failures = counters.events["published"], counters.failures.total()
        newest = Sample(now_s, published, failures, pending, counters.latency)
        self._samples = [*self._samples[-round(_WINDOWS_S[-1] / SAMPLE_EVERY_S) :], newest]

    def last(self, seconds: float) -> Interval | None:
        """None until there are two samples."""
        samples = self._samples
        recent = [sample for sample in samples if sample.at_s >= samples[-1].at_s - seconds]
        return self._between(recent) if len(recent) > 1 else None

    def intervals(self) -> tuple[int, list[Interval]]:
        """How many seconds the plots span, and their points."""
        samples = self._samples
        age_s = samples[-1].at_s - samples[0].at_s if samples else 0
        window_s = next((window for window in _WINDOWS_S if age_s <= window), _WINDOWS_S[-1])
        step_s = window_s / _POINTS
        # Edges at fixed times, so that a point keeps its value from one refresh to the next.
        edges = [
            index
            for index, sample in enumerate(samples)
            if index in (0, len(samples) - 1)
            or sample.at_s // step_s != samples[index - 1].at_s // step_s
        ]
        found = [self._between(samples[first : last + 1]) for first, last in pairwise(edges)]
        return window_s, [each for each in found if each.end_s >= samples[-1].at_s - window_s]

    def _between(self, samples: list[Sample]) -> Interval:
        first, last = samples[0], samples[-1]
        seconds = last.at_s - first.at_s
        bounds = last.latency.bounds
        counts = list(map(sub, last.latency.counts, first.latency.counts))
        return Interval(
            end_s=last.at_s,
            published_per_s=(last.published - first.published) / seconds,
            failures_per_s=(last.failures - first.failures) / seconds,
            most_pending=max(sample.pending for sample in samples[1:]),
            median_s=quantile(0.5, bounds, counts),
            p99_s=quantile(0.99, bounds, counts),
        )


def quantile(share: float, bounds: Sequence[float], counts: Sequence[int]) -> float | None:
    """The upper bound of the bucket that has it, and no higher than the last finite one."""
    if not any(counts):
        return None
    return bounds[min(bisect_left(list(accumulate(counts)), share * sum(counts)), len(bounds) - 2)]


@dataclass
class Plotted:
    """The figures of one of many databases, from when its page was opened."""

    counters: Counters = field(default_factory=Counters)
    history: History = field(default_factory=History)
    viewed_at_s: float = 0.0


class Viewers:
    """Who has a page open. Some work is done only for them."""

    def __init__(self) -> None:
        self._viewed_at_s = -inf
        #: By database, the one that was viewed last at the end. It is replaced whole.
        self._plotted: dict[str, Plotted] = {}

    @property
    def is_watching(self) -> bool:
        return time.monotonic() - self._viewed_at_s < _WATCHED_FOR_S

    @property
    def plotted(self) -> dict[str, Plotted]:
        since_s = time.monotonic() - _WINDOWS_S[-1]
        return {name: each for name, each in self._plotted.items() if each.viewed_at_s > since_s}

    def view(self) -> None:
        self._viewed_at_s = time.monotonic()

    def view_database(self, name: str) -> Plotted:
        others = self.plotted
        plotted = others.pop(name, None) or Plotted()
        plotted.viewed_at_s = time.monotonic()
        self._plotted = dict([*others.items(), (name, plotted)][-_MOST_PLOTTED:])
        return plotted

    def count(self, name: str | None, acks: list[Ack]) -> None:
        if name and (plotted := self.plotted.get(name)):
            rows = [(ack.at_ms, row.due_at_ms) for ack in acks for row in ack.rows]
            counters = plotted.counters
            counters.events["published"] += len(rows)
            counters.latency = counters.latency.plus([(at - due) / 1000 for at, due in rows if due])
