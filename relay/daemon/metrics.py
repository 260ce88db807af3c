"""The pumps' figures. They are plain numbers, updated once a group and read by a scrape."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import apsw
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from relay.clock import now_ms
from relay.daemon.vitals import Vitals
from relay.outbox.row import Reason, Row
from relay.outbox.source import Backlog
from relay.version import __version__


class Histogram:
    """Unlike prometheus-client's, it takes thousands of values for the price of one sort."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = (*bounds, float("inf"))
        #: For each bound, the values above the one before and up to it.
        self.counts = [0] * len(self.bounds)
        self.total = 0.0

    def observe(self, values: list[float]) -> None:
        values.sort()
        counts = self.counts.copy()
        below = 0
        for index, bound in enumerate(self.bounds):
            through = bisect_right(values, bound, below)
            counts[index] += through - below
            below = through
        self.counts = counts
        # A clock that was set back makes a value negative.
        self.total += sum(values[bisect_right(values, 0) :])

    def family(self, name: str, meaning: str) -> Metric:
        labels = [*map(str, self.bounds[:-1]), "+Inf"]
        buckets = list(zip(labels, map(float, accumulate(self.counts)), strict=True))
        return HistogramMetricFamily(name, meaning, buckets, self.total)


@dataclass
class SourceFigures:
    backlog: Backlog = field(default_factory=Backlog)
    held_keys: int = 0
    delayed: int = 0


class Metrics:
    def __init__(self, vitals: Vitals) -> None:
        self._vitals = vitals
        self.published = 0
        self.duplicates = 0
        self.pruned = 0
        self.connects = 0
        self.failures = dict.fromkeys(Reason, 0)
        self.latency = Histogram(
            (0.001, 0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 5.0, 30.0, 300.0, 3600.0)
        )
        self.write_lock = Histogram((0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.5))
        self.longest_write_lock_s = 0.0
        #: By the source's name. Empty on a standby.
        self.sources: dict[str, SourceFigures] = {}

    def recorded(self, sent: list[Row]) -> None:
        self.published += len(sent)
        self.duplicates += sum([row.duplicate for row in sent])
        self.latency.observe([(r.acked_at_ms - r.due_at_ms) / 1000 for r in sent if r.due_at_ms])

    def wrote(self, held_s: float) -> None:
        self.write_lock.observe([held_s])
        self.longest_write_lock_s = max(self.longest_write_lock_s, held_s)

    @property
    def pending(self) -> int:
        return sum(figures.backlog.pending for figures in self.sources.values())

    @property
    def dead(self) -> int:
        return sum(figures.backlog.dead for figures in self.sources.values())

    @property
    def held_keys(self) -> int:
        return sum(figures.held_keys for figures in self.sources.values())

    @property
    def oldest_pending_age_s(self) -> float:
        return max((f.backlog.oldest_age_s(now_ms()) for f in self.sources.values()), default=0)

    def collect(self) -> Iterator[Metric]:
        yield from self._counters()
        yield from self._gauges()
        yield self.latency.family(
            "relay_publish_latency_seconds", "From a row's due time to its ack."
        )
        yield self.write_lock.family("relay_write_lock_seconds", "The relay's write transactions.")
        build = GaugeMetricFamily("relay_build_info", "Versions.", labels=["version", "sqlite"])
        build.add_metric([__version__, apsw.sqlite_lib_version()], 1)
        yield build

    def _counters(self) -> Iterator[Metric]:
        for name, meaning, value in (
            ("messages_published", "Rows acknowledged and marked.", self.published),
            ("duplicate_messages", "Rows whose id the stream already had.", self.duplicates),
            ("messages_pruned", "Rows removed by retention.", self.pruned),
            ("broker_connects", "Connections made to the broker.", self.connects),
        ):
            yield CounterMetricFamily(f"relay_{name}", meaning, value)
        failures = CounterMetricFamily("relay_publish_failures", "Failed tries.", labels=["reason"])
        for reason, count in self.failures.items():
            failures.add_metric([reason], count)
        yield failures

    def _gauges(self) -> Iterator[Metric]:
        vitals = self._vitals
        delayed = sum(figures.delayed for figures in self.sources.values())
        for name, meaning, value in (
            ("pending_messages", "Rows that wait to be published.", self.pending),
            ("dead_messages", "Rows that wait for an operator.", self.dead),
            ("delayed_messages", "Pending rows that are not due yet.", delayed),
            ("held_keys", "Keys that wait behind a failing or dead row.", self.held_keys),
            ("oldest_pending_age_seconds", "Of the first due row.", self.oldest_pending_age_s),
            ("broker_connected", "1 while connected.", vitals.connected_to is not None),
            ("active", "1 on the active relay, 0 on a standby.", vitals.active),
            ("paused", "1 after `relay pause`.", vitals.paused),
            ("database_blocked", "1 while writes fail.", vitals.cannot_write.cause is not None),
            ("write_lock_longest_seconds", "Since the start.", self.longest_write_lock_s),
        ):
            yield GaugeMetricFamily(f"relay_{name}", meaning, float(value))
