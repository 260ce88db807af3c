"""Channels, as the daemon knows them. It loads the NATS client only for a database that has one."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, ClassVar

import apsw

from relay.channels import registry, status
from relay.channels.model import UNSETTLED, Channel
from relay.channels.subscription import Subscription
from relay.figures import Figures
from relay.outbox.row import Row
from relay.pipeline.feature import (
    BrokerCheck,
    Context,
    FastPathHook,
    Feature,
    Managed,
    OpenFeature,
    Probe,
)
from relay.problems import Problem

if TYPE_CHECKING:
    from relay.broker.connection import Broker
    from relay.channels.shared import SharedChannels
    from relay.channels.tracker import Tracker

#: In a database's memory: its subscriptions, by stream.
_SUBSCRIPTIONS = "channels"

# Retention must keep whatever has a delivery that is not settled.
_ROW_IS_HELD = f"""
EXISTS (SELECT 1 FROM main.relay_deliveries WHERE outbox_id = relay_outbox.id AND {UNSETTLED})
"""

# An event gets its deliveries only once it is published, and retention must not get there first.
_EXECUTION_IS_HELD = f"""
EXISTS (SELECT 1 FROM relay_deliveries INDEXED BY relay_deliveries_execution
        WHERE execution_id = relay_executions.id AND {UNSETTLED})
OR EXISTS (SELECT 1 FROM relay_channels) AND EXISTS (
    SELECT 1 FROM relay_execution_events CROSS JOIN relay_outbox ON relay_outbox.id = outbox_id
    WHERE execution_id = relay_executions.id AND +status IN ('pending', 'dead')
)
"""


class ChannelsFeature(Feature):
    part = "channels"
    holds: ClassVar = {"relay_outbox": _ROW_IS_HELD, "relay_executions": _EXECUTION_IS_HELD}
    tables = (status.CHANNELS,)
    read = staticmethod(status.read)
    summary = staticmethod(status.summary)

    def __init__(self) -> None:
        self._trackers: dict[str, Tracker] = {}
        self._on_new_tracker: Callable[[], object] = lambda: None

    @staticmethod
    def checks(conn: apsw.Connection) -> Sequence[BrokerCheck]:
        from relay.channels.consumers import ChannelCheck

        bare = (Channel(**c.settings, consumer=c.consumer) for c in registry.channels(conn))
        return [ChannelCheck(channel) for channel in bare]

    def problems(self) -> list[Problem]:
        return [each for tracker in list(self._trackers.values()) for each in tracker.problems()]

    def figures(self) -> list[Figures]:
        return [each for tracker in list(self._trackers.values()) for each in tracker.figures()]

    def due_ms(self, probe: Probe) -> float:
        due_ms = math.inf
        for sub in self._load(probe, probe.conn):
            if sub.not_resent or (self.once and sub.is_active) or _has_untracked(probe.conn, sub):
                return probe.when_connected()
            due_ms = min(due_ms, sub.due_ms())
        return due_ms

    def fast_path(self, probe: Probe, rows: list[Row]) -> list[FastPathHook] | None:
        """Only if any break before the present contact with the broker has been looked into."""
        from relay.channels.tracking import Tracking

        link = probe.broker and probe.broker.link
        for sub in _subscriptions(probe):
            contact = sub.tracker.contact
            if not (contact and contact is sub.contact and contact.link is link):
                return None
        return [Tracking(partial(self._subscribe, probe))]

    def open(self, context: Context) -> list[OpenFeature]:
        from relay.channels.settler import Settler

        # One of many has just been probed.
        loaded = None if context.name is None else _subscriptions(context)
        ways = partial(self._subscribe, context), partial(self._load, context)
        return [Settler(context, *ways, loaded)]

    async def run(self, broker: Broker, databases: Mapping[str, Managed]) -> None:
        if self.once:
            return

        def wake(name: str) -> None:
            if database := databases.get(name):
                database.wake()

        running, has_new = set[str](), asyncio.Event()
        self._on_new_tracker = partial(asyncio.get_running_loop().call_soon_threadsafe, has_new.set)
        async with asyncio.TaskGroup() as tasks:
            while True:
                has_new.clear()
                for stream, tracker in list(self._trackers.items()):
                    if tracker.channels and stream not in running:
                        tasks.create_task(tracker.run(broker.link, wake))
                        running.add(stream)
                await has_new.wait()

    def _load(self, database: Probe | Context, conn: apsw.Connection) -> list[Subscription]:
        known = registry.channels(conn)
        for stream in {channel.stream for channel in known}:
            self._subscribe(database, stream)
        subs = sorted(_subscriptions(database), key=lambda sub: sub.stream)
        for sub in subs:
            sub.load(conn, [channel for channel in known if channel.stream == sub.stream])
            if sub.tracker.loaded(sub):
                self._on_new_tracker()
            if not sub.channels:
                del database.memory[_SUBSCRIPTIONS][sub.stream]
        return [sub for sub in subs if sub.channels]

    def _subscribe(self, database: Probe | Context, stream: str) -> Subscription:
        subs: dict[str, Subscription] = database.memory.setdefault(_SUBSCRIPTIONS, {})
        if stream not in subs:
            from relay.channels.tracker import Tracker

            if stream not in self._trackers:
                self._trackers.setdefault(stream, Tracker(stream))
            subs.setdefault(stream, Subscription(self._trackers[stream], database.name))
        return subs[stream]


def _subscriptions(database: Probe | Context | Managed) -> list[Subscription]:
    return list(database.memory.get(_SUBSCRIPTIONS, {}).values())


def _has_untracked(conn: apsw.Connection, sub: Subscription) -> bool:
    from relay.channels.tracking import last_sent_id, untracked

    return any(
        untracked(conn, each, each.untracked_id, last_sent_id(conn), 1)
        for each in sub.channels
        if each.untracked_id is not None
    )


class SharedChannelsFeature(Feature):
    """Gives each of many databases the channels that were added for all of them."""

    def __init__(self) -> None:
        self._shared: SharedChannels | None = None

    def due_ms(self, probe: Probe) -> float:
        has = partial(registry.channels, probe.conn)
        lacks = self._shared and self._shared.lacking(probe.name, has)
        return probe.when_connected() if lacks else math.inf

    def fast_path(self, probe: Probe, rows: list[Row]) -> list[FastPathHook] | None:
        return [] if self._shared and self._shared.changed.count else None

    def open(self, context: Context) -> list[OpenFeature]:
        if context.name is None:
            return []
        from relay.channels.shared import Joiner

        return [Joiner(context, lambda: self._shared)]

    async def run(self, broker: Broker, databases: Mapping[str, Managed]) -> None:
        from relay.channels.shared import SharedChannels

        # That is the one database of --db.
        if "" not in databases:
            self._shared = shared = SharedChannels(broker, databases)
            async for _ in shared.changes():
                for name, database in databases.items():
                    has = [channel for sub in _subscriptions(database) for channel in sub.channels]
                    if shared.lacking(name, has.copy):
                        database.wake()
