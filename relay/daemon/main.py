"""The process: signals, the lock, HTTP and systemd, around one `ActiveRelay`."""

import asyncio
import errno
import gc
import signal
import sys
from collections.abc import Coroutine, Iterator
from contextlib import ExitStack, closing, suppress
from typing import Any, TypeVar

import uvloop
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector
from prometheus_client.core import Metric
from prometheus_client.exposition import generate_latest

from relay.daemon import systemd
from relay.daemon.active import ActiveRelay, alongside
from relay.daemon.database import Database
from relay.daemon.http import HttpServer, Response
from relay.daemon.logs import log
from relay.daemon.metrics import Metrics
from relay.daemon.page import StatusPage
from relay.daemon.settings import DEFAULT_LISTEN, Settings
from relay.daemon.vitals import Vitals
from relay.errors import ConfigError, RelayError
from relay.version import __version__

T = TypeVar("T")

_STANDBY_TRY_EVERY_S = 0.1
_BIND_EVERY_S = 0.5


def run_loop(main: Coroutine[Any, Any, T]) -> T:
    # The writer thread holds the database's write lock while it waits for the interpreter.
    sys.setswitchinterval(0.0005)
    gc.freeze()
    return uvloop.run(main)


async def run_once(settings: Settings) -> tuple[int, int]:
    """Send what is due. Returns how many rows were published, and how many were not."""
    vitals = Vitals(active=True)
    metrics = Metrics(vitals)
    settings.store.check()
    with closing(settings.store.lock()) as lock:
        if not lock.acquire():
            raise RelayError(
                f"another relay is active on {settings.store.home} and is sending its rows;"
                " stop that one to use --once"
            )
        settings.store.prepare(serving=True)
        with closing(Database(settings.store, vitals, metrics)) as database:
            unsent = await ActiveRelay(settings, vitals, metrics, database).run_once()
    return metrics.published, unsent


class Daemon:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._vitals = Vitals()
        self._metrics = Metrics(self._vitals)
        self._page = StatusPage(settings, self._vitals, self._metrics)
        self._relay: ActiveRelay | None = None
        self._http: HttpServer | None = None
        self._stop = asyncio.Event()
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    async def run(self) -> None:
        store, vitals = self._settings.store, self._vitals
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self.stop)
        store.check()
        with ExitStack() as stack:
            lock = stack.enter_context(closing(store.lock()))
            stack.callback(self._close_http)
            vitals.active = lock.acquire()
            self._bind_at_start()
            log.info("started", db=str(store.db), version=__version__, active=vitals.active)
            async with alongside(systemd.keep_reporting(vitals), self._keep_binding()):
                if not vitals.active:
                    systemd.notify("READY=1")
                while not vitals.active and not vitals.stopping:
                    vitals.beat()
                    await asyncio.sleep(_STANDBY_TRY_EVERY_S)
                    if lock.acquire():
                        vitals.active = True
                        log.info("took over from the relay that was active")
                        self._try_to_bind()
                if vitals.active:
                    await self._be_active()
        log.info("stopped", published=self._metrics.published)

    def stop(self) -> None:
        self._vitals.stopping = True
        systemd.notify("STOPPING=1")
        self._stop.set()

    def collect(self) -> Iterator[Metric]:
        yield from self._metrics.collect()
        if self._relay is not None:
            yield from self._relay.collect()

    async def _be_active(self) -> None:
        self._settings.store.prepare(serving=True)
        with closing(Database(self._settings.store, self._vitals, self._metrics)) as database:
            self._relay = ActiveRelay(self._settings, self._vitals, self._metrics, database)
            systemd.notify("READY=1")
            async with alongside(self._page.run(self._relay)):
                await self._relay.run(self._stop)

    def _bind(self) -> None:
        if self._http is None and self._settings.listen is not None:
            routes = {
                "/": self._page.respond,
                "/metrics": lambda: Response(
                    200, generate_latest(self._registry), CONTENT_TYPE_LATEST
                ),
                "/healthz": lambda: self._verdict(self._vitals.healthy),
                "/readyz": lambda: self._verdict(self._vitals.ready),
            }
            self._http = HttpServer(self._settings.listen, routes)

    def _verdict(self, good: bool) -> Response:
        return Response(200 if good else 503, f"{self._vitals.summary}\n".encode())

    def _bind_at_start(self) -> None:
        try:
            self._bind()
        except OSError as error:
            assert self._settings.listen is not None
            host, port = self._settings.listen
            cause = (
                f"cannot listen on {host}:{port}: {error.strerror}; choose another with --listen"
            )
            if error.errno != errno.EADDRINUSE:
                raise ConfigError(cause) from None
            # Another relay may have the default port, and that is no reason to hold up messages.
            if self._vitals.active and self._settings.listen != DEFAULT_LISTEN:
                raise RelayError(cause) from None
            log.warning("no HTTP until its port is free", cause=cause)

    def _try_to_bind(self) -> None:
        with suppress(OSError):
            self._bind()

    async def _keep_binding(self) -> None:
        while self._http is None and self._settings.listen is not None:
            await asyncio.sleep(_BIND_EVERY_S)
            self._try_to_bind()

    def _close_http(self) -> None:
        if self._http is not None:
            self._http.close()
