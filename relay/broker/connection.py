"""The connection that a process keeps making, and that all its databases share."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, field
from typing import NoReturn

from relay.backoff import RECONNECT
from relay.broker.batching import BatchPublisher
from relay.broker.catalog import Catalog
from relay.broker.changes import Advisor, Change, Refused
from relay.broker.index import StreamIndex
from relay.broker.limits import Limits
from relay.broker.link import Dialer, Link, LinkLost
from relay.broker.options import BrokerOptions
from relay.broker.publisher import Guard, Publisher
from relay.broker.single import CorePublisher, JetStreamPublisher
from relay.broker.speed import Speed, Speeds
from relay.broker.stream import NewStream, ensure_stream
from relay.counters import Counters
from relay.errors import BrokerError, ConfigError
from relay.jobs import Signal, alongside
from relay.logs import Alarm, log

# A connection that is lost sooner than this does not reset the backoff.
_SOUND_AFTER_S = 2.0
_CREATE_EVERY_S = 1.0


@dataclass(frozen=True)
class Publishing:
    """How rows are to be sent."""

    #: Created if it is missing.
    stream: NewStream | None = None
    #: Without JetStream.
    core: bool = False
    batches: bool = True
    ack_timeout_s: float = 5.0


@dataclass(frozen=True)
class Broker:
    """One connection, for as long as it lasts."""

    link: Link
    catalog: Catalog
    limits: Limits
    publishing: Publishing
    #: For what a row waits on, and for reading a whole stream, which would hold that up.
    index: StreamIndex
    whole_index: StreamIndex
    speeds: Speeds = field(default_factory=lambda: defaultdict(Speed))

    def publishers(
        self, guard: Guard, sequenced: Collection[str], wake: Callable[[], None], tasks: alongside
    ) -> list[Publisher]:
        """The best first. Each row of a `sequenced` stream must learn its own sequence."""
        if self.publishing.core:
            return [CorePublisher(self.link, self.limits, wake, tasks)]
        shared = self.link, self.catalog, self.limits, self.speeds, self.index, guard, wake, tasks
        batches = [BatchPublisher(*shared, sequenced)] if self.publishing.batches else []
        return [*batches, JetStreamPublisher(*shared)]


@dataclass(frozen=True)
class Outage:
    cause: str
    retry_in_s: float


class Connector:
    def __init__(self, options: BrokerOptions, publishing: Publishing, counters: Counters) -> None:
        self._dialer = Dialer(options, publishing.ack_timeout_s)
        self._options = options
        self._publishing = publishing
        self._counters = counters
        #: What came of the latest try to connect. `tried` fires after each.
        self.latest: Broker | Outage | None = None
        self.tried = Signal()
        self.outage = Alarm("the broker is unreachable")
        self.cannot_create = Alarm("cannot create the stream")

    async def run(self) -> NoReturn:
        failures = 0
        while True:
            connected_at_s = None
            try:
                async with self.connect() as broker:
                    connected_at_s = time.monotonic()
                    version = "{}.{}.{}".format(*broker.link.version)
                    log.info("connected", server=broker.link.server.url, version=version)
                    self.outage.end()
                    self._counters.events["connects"] += 1
                    self._announce(broker)
                    while self.cannot_create.cause:
                        await asyncio.sleep(_CREATE_EVERY_S)
                        await self._create_stream(broker)
                    await asyncio.Future()
            except (LinkLost, ConfigError) as error:
                sound = connected_at_s and time.monotonic() - connected_at_s > _SOUND_AFTER_S
                failures = 1 if sound else failures + 1
                self.outage.report(str(error))
                self._announce(outage := Outage(str(error), RECONNECT.delay_s(failures)))
                await asyncio.sleep(outage.retry_in_s)

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Broker]:
        """One connection, with the stream created if it can be. Its loss raises `LinkLost`."""
        async with self._dialer.connect(self._counters.beat) as link, alongside(link.watch()):
            catalog = Catalog(link)
            limits = Limits(link, catalog, self._dialer)
            indexes = StreamIndex(link, catalog), StreamIndex(link, catalog)
            broker = Broker(link, catalog, limits, self._publishing, *indexes)
            await self._create_stream(broker)
            with closing(broker.index), closing(broker.whole_index):
                async with alongside(*([] if self._publishing.core else [catalog.watch()])):
                    yield broker

    def stream_changes(self, refused: Refused) -> list[Change]:
        """Any thread may ask."""
        broker, how = self.latest, self._publishing
        if not isinstance(broker, Broker):
            return []
        advisor = Advisor(broker.link, broker.catalog, self._options, how.stream, how.batches)
        return advisor.for_all(broker.catalog.ever_acked, refused)

    def _announce(self, latest: Broker | Outage) -> None:
        self.latest = latest
        self.tried.fire()

    async def _create_stream(self, broker: Broker) -> None:
        if (wanted := self._publishing.stream) is None:
            return
        try:
            if await ensure_stream(broker.link, wanted):
                log.info("created the stream", stream=wanted.name, subjects=list(wanted.subjects))
        except LinkLost:
            raise
        except BrokerError as error:
            self.cannot_create.report(str(error), stream=wanted.name)
            return
        self.cannot_create.end()
        await broker.catalog.refresh()
        stream = broker.catalog.streams.get(wanted.name)
        for subject in (s for s in wanted.subjects if stream and not stream.takes(s)):
            remedy = (
                "the relay never alters a stream, so run the command that `relay doctor` prints"
            )
            log.warning(
                "the stream lacks a subject", stream=wanted.name, subject=subject, remedy=remedy
            )
