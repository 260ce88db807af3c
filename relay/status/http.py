"""The read-only HTTP server. It has its own threads, so it answers even when the loop does not."""

import errno
import socket
import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from http.server import BaseHTTPRequestHandler
from itertools import accumulate
from socketserver import ThreadingTCPServer
from typing import Any, cast
from urllib.parse import parse_qsl

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, core
from prometheus_client.exposition import generate_latest
from prometheus_client.registry import Collector

from relay.counters import Histogram
from relay.errors import ConfigError, RelayError
from relay.logs import log

#: One more closes the oldest, so clients that never finish a request cannot keep others out.
_MAX_CONNECTIONS = 128
_ASLEEP_S = 3600
_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


@dataclass(frozen=True)
class Response:
    status: int
    body: bytes
    content_type: str = "text/plain; charset=utf-8"
    headers: Mapping[str, str] = field(default_factory=dict)


Query = Mapping[str, str]
Route = Callable[[Query], Response]


def metrics_route(collector: Collector) -> Route:
    """It answers with the collector's metrics, and those of the process."""
    registry = CollectorRegistry()
    registry.register(collector)
    ProcessCollector(registry=registry)
    return lambda _: Response(200, generate_latest(registry), CONTENT_TYPE_LATEST)


def _family(kind: Any, name: str, meaning: str, values: Any, *labels: str) -> core.Metric:
    """With labels, `values` has each series by its label, or by a tuple of them."""
    made = kind(f"relay_{name}", meaning, labels=labels)
    for key, value in values.items() if labels else [((), values)]:
        names = list(map(str, key if isinstance(key, tuple) else [key]))
        if isinstance(value, Histogram):
            bounds = [*map(str, value.bounds[:-1]), "+Inf"]
            buckets = zip(bounds, map(float, accumulate(value.counts)), strict=True)
            made.add_metric(names, list(buckets), value.total)
        else:
            made.add_metric(names, float(value))
    return cast(core.Metric, made)


gauge = partial(_family, core.GaugeMetricFamily)
counter = partial(_family, core.CounterMetricFamily)
histogram = partial(_family, core.HistogramMetricFamily)


def cannot_listen(address: tuple[str, int], error: OSError) -> RelayError:
    """It is a `ConfigError` unless the port is in use, and so may be free after a restart."""
    kind = RelayError if error.errno == errno.EADDRINUSE else ConfigError
    return kind(
        f"cannot listen on {address[0]}:{address[1]}: {error.strerror};"
        " choose another with --listen"
    )


class HttpServer(ThreadingTCPServer):
    """`ThreadingHTTPServer` is this with a look-up of the host's name, which can take seconds."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = _MAX_CONNECTIONS

    def __init__(self, address: tuple[str, int], routes: Mapping[str, Route]) -> None:
        """Binds and starts serving, or raises OSError."""
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        self.routes = routes
        self._clients: deque[socket.socket] = deque()
        super().__init__(address, _Handler)
        threading.Thread(target=self.serve_forever, args=[_ASLEEP_S], daemon=True).start()

    def close(self) -> None:
        if self.socket.fileno() != -1:
            # That wakes `serve_forever`, which so need not poll for the request to stop.
            self.socket.shutdown(socket.SHUT_RDWR)
            self.shutdown()
            self.server_close()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        self._clients = deque(each for each in (*self._clients, request) if each.fileno() != -1)
        if len(self._clients) > _MAX_CONNECTIONS:
            with suppress(OSError):
                self._clients.popleft().shutdown(socket.SHUT_RDWR)
        return True

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.exception("an HTTP request failed")


class _Handler(BaseHTTPRequestHandler):
    server: HttpServer
    server_version, sys_version = "relay", ""
    timeout = 5

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        route = self.server.routes.get(path, lambda _: Response(404, b"not found\n"))
        response = route(dict(parse_qsl(query, errors="surrogateescape")))
        self.send_response(response.status)
        about = {"Content-Type": response.content_type, "Content-Length": str(len(response.body))}
        for name, value in {**about, **_HEADERS, **response.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(response.body)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes are not news, and the page's address has its secret."""
