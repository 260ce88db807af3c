"""The daemon's part in channels. `ActiveRelay` makes one of these, and runs it as any `Duty`."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import apsw
from prometheus_client.core import GaugeMetricFamily, Metric

from relay.broker.events import EventReader
from relay.broker.link import Denied, Link, LinkLost
from relay.broker.pull import Puller
from relay.broker.survey import Survey
from relay.channels import registry
from relay.channels.deliveries import count_errors
from relay.channels.model import Channel
from relay.channels.tracking import tracked_streams
from relay.daemon.follower import Follower
from relay.daemon.logs import Trouble
from relay.daemon.runtime import Duty, Runtime
from relay.daemon.sweeper import EVENT_DELAY_S
from relay.errors import BrokerError

_LOOK_EVERY_S = 0.5
_AFTER_FAILURE_S = 1.0
# Asking again soon would only fill the server's log.
_AFTER_DENIAL_S = 30.0


@dataclass(frozen=True)
class ChannelFigures:
    name: str
    stream: str
    #: Messages that the service has not been handed yet.
    lag: int
    #: Messages that it has been handed, and has not answered.
    unacknowledged: int
    #: This database's deliveries in `error`.
    errors: int
    #: Why the ledger cannot follow the channel, if it cannot.
    problem: str | None = None


class Channels(Duty):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        #: Replaced whole, so that another thread can read it.
        self.figures: list[ChannelFigures] = []
        self._errors: dict[Channel, int] = {}
        #: By stream.
        self._surveys: dict[str, Survey] = {}
        self._failures: dict[str, Trouble] = defaultdict(
            lambda: Trouble("cannot read a stream's deliveries", "reading deliveries again")
        )
        #: By channel.
        self._problems: dict[str, Trouble] = defaultdict(
            lambda: Trouble("a channel is broken", "a channel works again")
        )

    async def run(self) -> None:
        async for _ in self._changes():
            if self._errors or tracked_streams(self.runtime.database.conn):
                self._errors = await self.runtime.database.read(_errors)
                self._refresh_figures()

    async def run_connected(self, link: Link) -> None:
        following: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            async for _ in self._changes():
                streams = tracked_streams(self.runtime.database.conn)
                for stream in streams - following.keys():
                    following[stream] = tasks.create_task(self._follow(link, stream))
                for stream in following.keys() - streams:
                    following.pop(stream).cancel()

    async def run_once(self, link: Link) -> None:
        for stream in sorted(tracked_streams(self.runtime.database.conn)):
            async with self._follower(link, stream) as follower:
                if follower.sweeper.has_suspects(await self._catch_up(follower, stream)):
                    await asyncio.sleep(EVENT_DELAY_S)
                    await self._catch_up(follower, stream)
                await follower.close()

    async def _changes(self) -> AsyncIterator[None]:
        """Yields at once, and then soon after any commit."""
        seen = None
        while True:
            if seen != self.runtime.wakeup.changes:
                seen = self.runtime.wakeup.changes
                yield
            await asyncio.sleep(_LOOK_EVERY_S)

    @asynccontextmanager
    async def _follower(self, link: Link, stream: str) -> AsyncIterator[Follower]:
        async with Puller(link.nc, link.timeout_s).listening() as puller:
            yield Follower(self.runtime, link, EventReader(link, puller, stream), stream)

    async def _follow(self, link: Link, stream: str) -> None:
        async with self._follower(link, stream) as follower:
            while True:
                try:
                    await follower.rest(await self._round(follower, stream))
                    self._failures[stream].end()
                except LinkLost:
                    raise
                except BrokerError as error:
                    self._failures[stream].report(str(error), stream=stream)
                    self._refresh_figures()
                    denied = isinstance(error, Denied)
                    await asyncio.sleep(_AFTER_DENIAL_S if denied else _AFTER_FAILURE_S)

    async def _catch_up(self, follower: Follower, stream: str) -> Survey:
        while True:
            seen = await self._round(follower, stream)
            if follower.caught_up:
                return seen
            await follower.rest(seen)

    async def _round(self, follower: Follower, stream: str) -> Survey:
        seen = self._surveys[stream] = await follower.look()
        for channel in seen.channels:
            if problem := seen.problem(channel):
                self._problems[channel.name].report(problem, channel=channel.name)
            else:
                self._problems[channel.name].end()
        self._refresh_figures()
        await follower.work(seen)
        return seen

    def _refresh_figures(self) -> None:
        self.figures = [self._figures_of(*counted) for counted in self._errors.items()]

    def _figures_of(self, channel: Channel, errors: int) -> ChannelFigures:
        seen = self._surveys.get(channel.stream)
        consumer = seen.consumers.get(channel.name) if seen else None
        lag, unanswered = (consumer.num_pending, consumer.num_ack_pending) if consumer else (0, 0)
        problem = self._failures[channel.stream].cause or self._problems[channel.name].cause
        return ChannelFigures(channel.name, channel.stream, lag, unanswered, errors, problem)

    def collect(self) -> Iterator[Metric]:
        figures = self.figures
        for name, meaning, values in (
            ("lag_messages", "Not yet handed to the service.", [f.lag for f in figures]),
            (
                "unacknowledged_messages",
                "Handed to the service, and not answered.",
                [f.unacknowledged for f in figures],
            ),
            ("errors", "Deliveries that wait for an operator.", [f.errors for f in figures]),
            (
                "broken",
                "1 while the ledger cannot follow the channel.",
                [f.problem is not None for f in figures],
            ),
        ):
            family = GaugeMetricFamily(f"relay_channel_{name}", meaning, labels=["channel"])
            for channel, value in zip(figures, values, strict=True):
                family.add_metric([channel.name], float(value))
            yield family


def _errors(conn: apsw.Connection) -> dict[Channel, int]:
    return {channel: count_errors(conn, channel.name) for channel in registry.channels(conn)}
