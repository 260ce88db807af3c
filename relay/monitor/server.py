"""The four HTTP routes, and getting hold of their port."""

import errno
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from math import inf

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector
from prometheus_client.core import Metric
from prometheus_client.exposition import generate_latest

from relay.errors import ConfigError, RelayError
from relay.jobs import Job
from relay.logs import log
from relay.monitor.http import HttpServer, Response
from relay.monitor.metrics import metrics
from relay.monitor.page.document import respond_with
from relay.monitor.page.facts import Facts
from relay.monitor.page.history import SAMPLE_EVERY_S, History
from relay.monitor.snapshot import Snapshot
from relay.outbox.store import Store

DEFAULT_LISTEN = ("127.0.0.1", 8322)

_BIND_EVERY_S = 0.5
_WATCHED_FOR_S = 10.0


@dataclass(eq=False)
class Monitor:
    """It answers in HTTP threads, from snapshots alone."""

    _listen: tuple[str, int] | None
    _snapshot: Callable[[], Snapshot]
    _store: Store
    _servers: list[str]

    def __post_init__(self) -> None:
        self._history = History()
        self._viewed_at_s = -inf
        self._http: HttpServer | None = None
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self.jobs = [Job(self.try_to_bind, _BIND_EVERY_S), Job(self._sample, SAMPLE_EVERY_S)]

    def is_watched(self) -> bool:
        """Whether somebody has the page open."""
        return time.monotonic() - self._viewed_at_s < _WATCHED_FOR_S

    def collect(self) -> Iterator[Metric]:
        return metrics(self._snapshot())

    def bind_at_start(self, *, active: bool) -> None:
        try:
            self._bind()
        except OSError as error:
            assert self._listen is not None
            host, port = self._listen
            cause = (
                f"cannot listen on {host}:{port}: {error.strerror}; choose another with --listen"
            )
            if error.errno != errno.EADDRINUSE:
                raise ConfigError(cause) from None
            # Another relay may have the default port, and that is no reason to hold up messages.
            if active and self._listen != DEFAULT_LISTEN:
                raise RelayError(cause) from None
            log.warning("no HTTP until its port is free", cause=cause)

    async def try_to_bind(self) -> None:
        with suppress(OSError):
            self._bind()

    def close(self) -> None:
        if self._http is not None:
            self._http.close()

    def _bind(self) -> None:
        if self._http is None and self._listen is not None:
            routes = {
                "/": self._page,
                "/metrics": self._metrics,
                "/healthz": lambda: self._verdict("healthy"),
                "/readyz": lambda: self._verdict("ready"),
            }
            self._http = HttpServer(self._listen, routes)

    def _page(self) -> Response:
        self._viewed_at_s, now = time.monotonic(), self._snapshot()
        parts = now.health, now.counters, now.database
        return respond_with(Facts(*parts, self._store, self._servers, self._history))

    def _metrics(self) -> Response:
        return Response(200, generate_latest(self._registry), CONTENT_TYPE_LATEST)

    def _verdict(self, quality: str) -> Response:
        health = self._snapshot().health
        return Response(200 if getattr(health, quality) else 503, f"{health.summary}\n".encode())

    async def _sample(self) -> None:
        now = self._snapshot()
        self._history.sample(time.monotonic(), now.counters, now.database.total.pending)
