"""The active relay: its feeds and duties, and the connection that it keeps making for them."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from prometheus_client.core import Metric

from relay.backoff import Backoff
from relay.broker.catalog import Catalog
from relay.broker.link import Dialer, Link, LinkLost
from relay.channels.tracking import own_table
from relay.clock import now_ms
from relay.daemon.channels import Channels
from relay.daemon.database import Database
from relay.daemon.executions import Executions
from relay.daemon.feed import Feed, flush
from relay.daemon.logs import log
from relay.daemon.metrics import Metrics
from relay.daemon.retention import Retention
from relay.daemon.runtime import Runtime
from relay.daemon.settings import Settings
from relay.daemon.stream_watch import StreamWatch
from relay.daemon.vitals import Vitals
from relay.daemon.wakeup import Wakeup
from relay.errors import BrokerError, ConfigError
from relay.outbox.control import is_paused
from relay.outbox.source import START

_RECONNECT = Backoff(first_s=0.1, cap_s=2.0)
# A connection that is lost sooner than this does not reset the backoff.
_SOUND_AFTER_S = 2.0
_CHECK_FILES_EVERY_S = 1.0


@asynccontextmanager
async def alongside(*jobs: Coroutine[Any, Any, object]) -> AsyncIterator[None]:
    """Run the jobs until the block ends. One that fails ends it, and its error comes out bare."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in jobs]
            yield
            for task in tasks:
                task.cancel()
    except ExceptionGroup as errors:
        # A lost connection is routine, and must not hide an error that came with it.
        error: BaseException = errors.split(LinkLost)[1] or errors
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        raise error from error.__cause__


class ActiveRelay:
    def __init__(
        self, settings: Settings, vitals: Vitals, metrics: Metrics, database: Database
    ) -> None:
        store = settings.store
        wakeup = Wakeup(database.conn, store, settings.poll_interval_s)
        sources = store.sources(database.conn, own_table())
        self.runtime = Runtime(settings, vitals, metrics, database, wakeup, sources)
        self._feeds = [Feed(self.runtime, source) for source in sources]
        for source in sources:
            for warning in source.warnings(database.conn):
                log.warning("a source looks wrong", cause=warning)
        self._dialer = Dialer(settings.broker, settings.ack_timeout_s)
        self.streams = StreamWatch(self.runtime, self._feeds)
        self.executions = Executions(self.runtime)
        self.channels = Channels(self.runtime)
        self._duties = [Retention(self.runtime), self.executions, self.channels]

    def collect(self) -> Iterator[Metric]:
        yield from self.streams.collect()
        for duty in self._duties:
            yield from duty.collect()

    async def run(self, stop: asyncio.Event) -> None:
        duties = [duty.run() for duty in self._duties]
        async with alongside(*self._groundwork(), *duties):
            async with alongside(self._stay_connected()):
                await stop.wait()
                deadline = asyncio.get_running_loop().time() + self.runtime.settings.drain_timeout_s
                try:
                    async with asyncio.timeout_at(deadline):
                        await self._drain()
                except TimeoutError:
                    if any(feed.in_flight for feed in self._feeds):
                        log.warning("stopped before the broker had answered; some rows may repeat")
            # Even past the deadline, a moment to write down the acks at hand saves repeating them.
            with suppress(TimeoutError):
                async with asyncio.timeout_at(max(deadline, asyncio.get_running_loop().time() + 1)):
                    await flush(self._feeds)
        if unrecorded := sum(feed.recorder.unrecorded for feed in self._feeds):
            log.warning("stopped with outcomes unwritten; those rows will repeat", rows=unrecorded)

    async def run_once(self) -> int:
        """Try each row that is due now. Returns how many of those are not published."""
        async with alongside(*self._groundwork()):
            for feed in self._feeds:
                await feed.begin()
            conn, started_ms = self.runtime.database.conn, now_ms()
            tops = [conn.execute(feed.source.top).get for feed in self._feeds]
            tops = [START if top is None else top for top in tops]
            try:
                async with self._dialer.connect() as link, alongside(link.watch()):
                    await self._send_once(link, tops)
            except LinkLost as lost:
                await flush(self._feeds)
                await self._note_outage(str(lost), 0)
                await flush(self._feeds)
                raise
        if cause := self.streams.cannot_create.cause:
            raise BrokerError(
                f"cannot create the stream: {cause}; check --stream, --subjects and --replicas"
            )
        return sum(
            feed.recorder.deaths + feed.source.count_due(conn, top, started_ms)
            for feed, top in zip(self._feeds, tops, strict=True)
            if not is_paused(conn)
        )

    def _groundwork(self) -> list[Coroutine[Any, Any, object]]:
        feeds = [feed.run() for feed in self._feeds]
        return [self.runtime.wakeup.run(), self._keep_checking_files(), *feeds]

    async def _send_once(self, link: Link, tops: list[int]) -> None:
        catalog, jetstream = Catalog(link), not self.runtime.settings.core
        if jetstream:
            await self.streams.begin(link, catalog)
        for feed, top in zip(self._feeds, tops, strict=True):
            await feed.pump(link, catalog, top)
        await flush(self._feeds)
        if jetstream:
            await self.streams.check(link, catalog)
        for duty in self._duties:
            await duty.run_once(link)

    async def _stay_connected(self) -> None:
        vitals, clock = self.runtime.vitals, asyncio.get_running_loop().time
        failures = 0
        while not vitals.stopping:
            connected_at_s = None
            try:
                async with self._dialer.connect(on_try=vitals.beat) as link:
                    connected_at_s = clock()
                    await self._serve(link)
            except (LinkLost, ConfigError) as error:
                sound = connected_at_s is not None and clock() - connected_at_s > _SOUND_AFTER_S
                failures = 1 if sound else failures + 1
                delay_s = _RECONNECT.delay_s(failures)
                vitals.outage.report(str(error))
                await self._note_outage(str(error), delay_s)
                await asyncio.sleep(delay_s)

    async def _serve(self, link: Link) -> None:
        vitals, catalog = self.runtime.vitals, Catalog(link)
        async with alongside(link.watch()):
            jobs: list[Coroutine[Any, Any, object]] = []
            if not self.runtime.settings.core:
                await self.streams.begin(link, catalog)
                jobs.append(self.streams.run(link, catalog))
            jobs += [duty.run_connected(link) for duty in self._duties]
            log.info("connected", server=link.server.url, version="{}.{}.{}".format(*link.version))
            vitals.outage.end()
            self.runtime.metrics.connects += 1
            vitals.connected_to = link.server.url
            try:
                async with alongside(*jobs), asyncio.TaskGroup() as pumps:
                    for feed in self._feeds:
                        pumps.create_task(feed.pump(link, catalog))
            finally:
                vitals.connected_to = None

    async def _note_outage(self, cause: str, retry_in_s: float) -> None:
        for feed in self._feeds:
            await feed.note_outage(cause, retry_in_s)

    async def _drain(self) -> None:
        for feed in self._feeds:
            feed.stop()
        while self.runtime.vitals.connected_to is not None:
            await asyncio.sleep(0.005)

    async def _keep_checking_files(self) -> None:
        while True:
            self.runtime.database.check_files()
            await asyncio.sleep(_CHECK_FILES_EVERY_S)
