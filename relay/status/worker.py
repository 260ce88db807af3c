"""A worker's metrics and health, and the HTTP routes that show them."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator

from prometheus_client.core import Metric

from relay.counters import Histogram
from relay.executions.workers.attempts import Ending, Outcome
from relay.executions.workers.definition import Plan
from relay.executions.workers.dispatcher import Dispatcher
from relay.status import http

#: The dispatcher goes round at least once a second, even while the database is locked.
_STUCK_AFTER_S = 15.0
_BOUNDS_S = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 60, 300, 1800)


class WorkerMonitor:
    def __init__(self, plan: Plan, dispatcher: Dispatcher) -> None:
        self._plan = plan
        self._dispatcher = dispatcher
        self._ended = {(lane, outcome.value): 0 for lane in plan.lanes for outcome in Outcome}
        self._durations = {lane: Histogram.of(*_BOUNDS_S) for lane in plan.lanes}

    def count(self, endings: list[Ending]) -> None:
        now_s, seconds = time.monotonic(), defaultdict(list)
        for attempt, outcome, *_ in endings:
            self._ended[attempt.lease.lane, outcome] += 1
            seconds[attempt.lease.lane].append(now_s - attempt.started_at_s)
        for lane, values in seconds.items():
            self._durations[lane] = self._durations[lane].plus(values)

    @property
    def totals(self) -> dict[str, int]:
        """How many attempts have had each outcome that any has had."""
        each = (Counter({outcome: count}) for (_, outcome), count in self._ended.items())
        return dict(sum(each, Counter[str]()))

    def is_healthy(self) -> bool:
        return time.monotonic() - self._dispatcher.heartbeat_s < _STUCK_AFTER_S

    def serve(self, address: tuple[str, int]) -> http.HttpServer:
        routes = {"/metrics": http.metrics_route(self), "/healthz": self._health}
        try:
            return http.HttpServer(address, routes)
        except OSError as error:
            raise http.cannot_listen(address, error) from None

    def collect(self) -> Iterator[Metric]:
        dispatcher = self._dispatcher
        abandoned = Counter(attempt.lease.lane for attempt in dispatcher.abandoned.copy())
        ended, took = self._ended, self._durations
        yield http.counter("worker_attempts", "Attempts that have ended.", ended, "lane", "outcome")
        yield http.histogram("worker_attempt_seconds", "From a claim to its end.", took, "lane")
        for name, meaning, values in (
            ("running", "Attempts that have a place.", dispatcher.running_in),
            ("concurrency", "Places.", dispatcher.places),
            ("abandoned", "Handlers that were told to stop, and have not.", abandoned),
        ):
            by_lane = {lane: values[lane] for lane in self._plan.lanes}
            yield http.gauge(f"worker_{name}", meaning, by_lane, "lane")

    def _health(self, _query: http.Query) -> http.Response:
        status, text = (200, b"working\n") if self.is_healthy() else (503, b"stuck\n")
        return http.Response(status, text)
