"""Channels that were added with --databases, for the databases that come later.

The mark of such a channel on the broker has the patterns, so it lasts as long as the channel does.
"""

import json
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from relay.broker.connection import Broker
from relay.broker.link import Denied, LinkLost
from relay.channels import registry
from relay.channels.consumers import Consumer, inspect_stream, list_consumers
from relay.channels.events import events_stream
from relay.channels.model import Channel
from relay.channels.provision import parse_mark
from relay.errors import BrokerError, InvalidArgument
from relay.files.globs import Globs
from relay.jobs import Signal
from relay.logs import Alarm, log
from relay.pipeline.database import Database
from relay.pipeline.feature import Context, Managed, OpenFeature


class Mark(NamedTuple):
    stream: str
    channel: str
    member: str
    patterns: tuple[str, ...]


class SharedChannels:
    """For one connection."""

    def __init__(self, broker: Broker, databases: Mapping[str, Managed]) -> None:
        self._broker, self._databases = broker, databases
        self._marks: Mapping[Mark, Globs] = {}
        self._denied: set[str] = set()
        self._failures = Alarm("cannot find the channels for new databases")
        #: Fires when the marks have been listed for the first time, and when they change.
        self.changed = Signal()

    def lacking(self, name: str | None, has: Callable[[], Iterable[Channel]]) -> list[Mark]:
        """Any thread may ask. `has` gives the channels of the database."""
        if not (self._marks and (database := self._databases.get(name or ""))):
            return []
        # The command may have been given the folder by another name.
        paths = database.path, database.path.parent.resolve() / database.path.name
        names = {channel.name for channel in has()}
        return [
            mark
            for mark, globs in self._marks.items()
            if mark.channel not in names and any(map(globs.name_of, paths))
        ]

    async def changes(self) -> AsyncIterator[None]:
        listed, count = self._broker.catalog.listed, 0
        while True:
            if not self._broker.publishing.core:
                await listed.since(count)
            count, before = listed.count, self._marks
            await self._list()
            if self._marks.keys() != before.keys() or not self.changed.count:
                self.changed.fire()
                yield
            await listed.since(count)

    async def add(self, mark: Mark, database: Database) -> None:
        """Give it the channel, unless that is being removed or is broken."""
        link, name = self._broker.link, mark.channel
        seen = await inspect_stream(link, mark.stream, [name])
        marks = await list_consumers(link, events_stream(mark.stream)) if seen.events else []
        consumer = seen.consumers.get(name)
        if not (seen.events and consumer) or mark not in (_mark(mark.stream, m) for m in marks):
            self._marks = {other: globs for other, globs in self._marks.items() if other != mark}
            return
        begun = mark.member, consumer.identity, 0, consumer.created_at_ms
        channel = Channel(name, mark.stream, (), 0, 0, False, *begun, untracked_id=0)
        channel, created = consumer.as_spec(channel), seen.events.created
        await database.write(partial(registry.add, channel=channel, events_created=created))
        log.info("added a channel", channel=name)

    async def _list(self) -> None:
        marks, catalog = {}, self._broker.catalog
        for stream in catalog.streams.keys() - self._denied:
            if events_stream(stream) not in catalog.streams:
                continue
            try:
                consumers = await list_consumers(self._broker.link, events_stream(stream))
            except LinkLost:
                raise
            except BrokerError as error:
                self._failures.report(str(error), stream=stream)
                # Asking again would only fill the server's log.
                self._denied |= {stream} if isinstance(error, Denied) else set()
                continue
            for mark in filter(None, (_mark(stream, consumer) for consumer in consumers)):
                with suppress(InvalidArgument):
                    marks[mark] = self._marks.get(mark) or _globs(mark.patterns)
        self._marks = marks


class Joiner(OpenFeature):
    """What the database has published by then is given its deliveries afterwards."""

    def __init__(self, context: Context, shared: Callable[[], SharedChannels | None]) -> None:
        self._name, self._database, self._shared = context.name, context.database, shared

    async def on_connect(self, broker: Broker) -> None:
        if shared := self._shared():
            await shared.changed.since(0)
            await self._join(shared)

    async def run_connected(self, broker: Broker) -> None:
        while shared := self._shared():
            count = shared.changed.count
            await self._join(shared)
            await shared.changed.since(count)

    async def _join(self, shared: SharedChannels) -> None:
        for mark in shared.lacking(self._name, partial(registry.channels, self._database.conn)):
            # The database is probed again, and must not be kept from sending meanwhile.
            with suppress(BrokerError):
                await shared.add(mark, self._database)


def _mark(stream: str, consumer: Consumer) -> Mark | None:
    with suppress(ValueError, TypeError, KeyError):
        patterns = tuple(map(str, json.loads(consumer.config.description)["databases"]))
        return Mark(stream, *parse_mark(consumer.name), patterns)
    return None


def _globs(patterns: tuple[str, ...]) -> Globs:
    given = Globs(patterns)
    real = (p.replace(str(r), str(r.resolve()), 1) for p in patterns for r in given.roots)
    return Globs([*patterns, *real])
