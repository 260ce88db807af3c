"""The process: signals, systemd, the broker and the page, around a set of databases."""

import asyncio
import gc
import math
import signal
import sys
import time
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import ExitStack, asynccontextmanager, closing, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import uvloop
from structlog.contextvars import bind_contextvars

from relay.broker.connection import Broker
from relay.broker.link import LinkLost
from relay.daemon import systemd
from relay.daemon.discovery import DatabaseSet
from relay.daemon.managed import PASSING, Gone
from relay.daemon.served import ServedDatabase
from relay.daemon.settings import Settings
from relay.daemon.shared import Shared
from relay.daemon.slots import Slots
from relay.errors import BrokerError, RelayError
from relay.files.patience import IN_SHARED_THREADS_MS, patience_ms
from relay.jobs import Job, alongside
from relay.logs import log
from relay.schema.watch import Outdated
from relay.sources.store import Store
from relay.status.failures import explain
from relay.status.model import Database, Health, Snapshot
from relay.status.monitor import Monitor
from relay.status.status_file import remove_status
from relay.version import __version__

T = TypeVar("T")

# Three connections with a WAL each, the -shm file, the lock and the `WalGuard`.
_DESCRIPTORS_EACH = 9
#: For the broker, HTTP and the scans.
_DESCRIPTORS_SPARE = 64
_TICK_S = 5.0
_YOUNG_OBJECTS = 10_000
_ONCE_AT_A_TIME, _ONCE_PATIENCE_S, _ONCE_RETRY_AFTER_S = 8, 5.0, 0.05


def run_loop(main: Coroutine[Any, Any, T]) -> T:
    # The writer thread holds the database's write lock while it waits for the interpreter.
    sys.setswitchinterval(0.0005)
    gc.freeze()
    # By default, a page of rows or a visit to a database would be searched while still in use.
    gc.set_threshold(_YOUNG_OBJECTS)
    return uvloop.run(main)


@dataclass
class Sent:
    """What came of --once."""

    published: int = 0
    unsent: int = 0
    #: By name, why a database could not be served.
    failed: dict[str, str] = field(default_factory=dict)


class Daemon:
    def __init__(self, settings: Settings) -> None:
        self._settings, store = settings, settings.store
        self._shared = shared = Shared(settings, lambda: self._monitor.viewers)
        is_one = isinstance(store, Store)
        self._set: DatabaseSet[ServedDatabase] = DatabaseSet(
            store.db if isinstance(store, Store) else store.globs,
            partial(ServedDatabase, shared),
            Slots(1) if is_one else Slots.within_limit(_DESCRIPTORS_EACH, _DESCRIPTORS_SPARE),
            settings.poll_interval_s,
            ("sending has stopped", "the relay's tables are sound again"),
        )
        self._lock = self._set.only.lock if self._set.only else None
        self._monitor: Monitor = Monitor(
            settings.listen,
            self.snapshot,
            self._activity,
            shared.changed,
            settings.commands,
            [server.url for server in settings.broker.servers],
            shared.connector.stream_changes,
            settings.policy.dead_holds_key,
            shared.features,
            settings.on_listening,
            lambda summary: systemd.notify(f"STATUS={summary}"),
        )

    async def run(self) -> None:
        shared, databases, monitor = self._shared, self._set, self._monitor
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self.stop)
        with self._resources():
            monitor.bind_at_start(active=self._is_active)
            jobs = [*monitor.jobs, *systemd.watchdog(self._health), Job(self._tick, _TICK_S)]
            beside = self._announce(), self._connect(), self._follow_broker()
            async with alongside(*beside, *(job.run() for job in jobs)), databases.running():
                await databases.is_over.wait()
        log.info("stopped", published=shared.counters.events["published"])

    async def run_once(self) -> Sent:
        """Send what is due."""
        sent, connector = Sent(), self._shared.connector
        for feature in self._shared.features:
            feature.once = True
        with self._resources():
            self._set.find_once()
            if isinstance(store := self._settings.store, Store):
                if not self._is_active:
                    raise RelayError(
                        f"another relay is active on {store.home} and is sending its rows;"
                        " stop that one to use --once"
                    )
                # One that a killed relay left would pass for this one's.
                remove_status(store)
                sent.unsent = await self._set.databases[""].run_once(self._connect_once)
            else:
                sent.failed = {each.name: each.cause for each in self._set.refused}
                async with self._connect_once() as broker:
                    queue = iter(self._set.databases.values())
                    many = range(min(_ONCE_AT_A_TIME, self._set.slots.count))
                    await asyncio.gather(*(_send_each(queue, broker, sent) for _ in many))
        if cause := connector.cannot_create.cause:
            raise BrokerError(
                f"cannot create the stream: {cause}; check --stream, --subjects and --replicas"
            )
        for name, cause in sent.failed.items():
            log.warning("cannot serve a database", database=name, cause=cause)
        sent.published = self._shared.counters.events["published"]
        return sent

    def stop(self) -> None:
        systemd.notify("STOPPING=1")
        self._set.is_over.set()

    def snapshot(self) -> Snapshot:
        """Any thread may ask."""
        shown = [each.at_rest or each.shown for each in list(self._set.databases.values())]
        shown += [Database.refused(each.name, each.path, each.cause) for each in self._set.refused]
        return Snapshot(self._health(), self._shared.counters.copy(), shown)

    def _activity(self) -> object:
        if self._set.slots.holders:
            return object()
        shared, health = self._shared, self._health()
        streams = shared.broker and shared.broker.catalog.names
        health = replace(health, quiet_s=health.healthy)
        return shared.changed.count, self._set.refused, streams, health

    def _resources(self) -> ExitStack:
        store, stack = self._settings.store, ExitStack()
        patience_ms.set(math.inf if isinstance(store, Store) else IN_SHARED_THREADS_MS)
        if isinstance(store, Store) and self._lock:
            store.check()
            stack.enter_context(closing(self._lock)).acquire()
        stack.enter_context(closing(self._shared))
        # The port is given up before the lock, so that a standby finds both free.
        stack.enter_context(closing(self._monitor))
        return stack

    @property
    def _is_active(self) -> bool:
        return self._lock is None or self._lock.is_ours

    def _health(self) -> Health:
        shared, only = self._shared, self._set.only
        url = broker.link.server.url if (broker := shared.broker) else None
        if only:
            url = opened.connected_to if (opened := only.opened) else None
        health = Health(
            quiet_s=time.monotonic() - shared.counters.heartbeat_s,
            active=self._is_active,
            connected_to=url,
            stopping=self._set.is_over.is_set(),
            outage=shared.connector.outage.cause,
            cannot_create=shared.connector.cannot_create.cause,
        )
        return health.serving_only(only.shown) if only else health

    async def _announce(self) -> None:
        store = self._settings.store
        if isinstance(store, Store):
            log.info("started", db=str(store.db), version=__version__, active=self._is_active)
        await self._set.is_ready.wait()
        if not isinstance(store, Store):
            patterns, count = list(store.globs.patterns), len(self._set.databases)
            log.info("started", databases=patterns, found=count, version=__version__)
        systemd.notify("READY=1")

    async def _connect(self) -> None:
        """A standby leaves the broker alone."""
        if not self._is_active:
            while not self._is_active:
                await asyncio.sleep(0.02)
            log.info("took over from the relay that was active")
            await self._monitor.try_to_bind()
        await self._shared.connector.run()

    async def _tick(self) -> None:
        # The one database of --db beats by itself, so that it shows if its pipeline is stuck.
        if not (self._set.only and self._set.only.opened):
            self._shared.counters.beat()
        self._set.check_clock()

    async def _follow_broker(self) -> None:
        connector, before = self._shared.connector, None
        while True:
            broker, tries = self._shared.broker, connector.tried.count
            self._shared.changed.fire()
            if broker is not before:
                before = broker
                for database in self._set.databases.values():
                    database.broker_changed()
            try:
                async with self._features_running(broker) if broker else nullcontext():
                    await connector.tried.since(tries)
            except LinkLost:
                assert broker is not None
                broker.link.lost()
                await connector.tried.since(tries)

    @asynccontextmanager
    async def _features_running(self, broker: Broker) -> AsyncIterator[None]:
        named = self._set.databases
        async with alongside(*(each.run(broker, named) for each in self._shared.features)):
            yield

    @asynccontextmanager
    async def _connect_once(self) -> AsyncIterator[Broker]:
        async with self._shared.connector.connect() as broker:
            self._shared.connector.latest = broker
            if not broker.publishing.core:
                await broker.catalog.listed.since(0)
            async with self._features_running(broker):
                await asyncio.sleep(0)
                yield broker


async def _send_each(queue: Iterator[ServedDatabase], broker: Broker, sent: Sent) -> None:
    for database in queue:
        bind_contextvars(database=database.name)
        give_up_at_s = time.monotonic() + _ONCE_PATIENCE_S
        while True:
            try:
                unsent = await database.run_once(lambda: nullcontext(broker))
                sent.unsent += unsent
            except LinkLost:
                raise
            except Exception as error:
                if isinstance(error, (Outdated, *PASSING)) and time.monotonic() < give_up_at_s:
                    await asyncio.sleep(_ONCE_RETRY_AFTER_S)
                    continue
                if not isinstance(error, Gone):
                    sent.failed[database.name or ""] = explain(error)
            break
