"""Reading one stream's events, once for all the databases that have a channel on it."""

import asyncio
import math
import threading
import time
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from operator import attrgetter
from typing import NoReturn
from urllib.parse import unquote
from weakref import WeakSet

from relay.backoff import Backoff
from relay.broker.link import Denied, Link, LinkLost, Unavailable
from relay.broker.pull import Msg, Puller
from relay.broker.scan import stored_message
from relay.broker.stream import unix_ms
from relay.broker.stream_reader import StreamReader
from relay.channels.checkpoint import Contact
from relay.channels.consumers import Inspection, broken, inspect_stream
from relay.channels.events import events_in, events_stream
from relay.channels.model import Channel, Event
from relay.channels.status import CHANNELS, LagTrend, falling_behind
from relay.channels.subscription import Cursor, Page, Subscription
from relay.clock import now_ms
from relay.errors import BrokerError
from relay.figures import Figures
from relay.jobs import Signal
from relay.logs import Alarm
from relay.outbox.wire import DATABASE_HEADER
from relay.problems import Command, Problem

#: How long an event may take to reach its stream. An ack that is later still corrects the ledger.
EVENT_DELAY_S = 2.0

_PAGE_EVENTS = 2048
_PAGES_PER_ROUND = 50
#: A quick service acks before its row is marked, so the latest events are often wanted again.
_RECENT_EVENTS = 32_768
_MOST_QUEUED = 200_000
_SUSPEND_AFTER_MS = 30_000
_MOST_LANDMARKS = 4096
_IDLE_S = 1.0
# Each write can fail an application's deferred transaction, so a trickle is gathered for a while.
_GATHER_S = 0.1
_AFTER_FAILURE = Backoff(first_s=0.5, cap_s=1.0)
# Asking again soon would only fill the server's log.
_AFTER_DENIAL = Backoff(first_s=30.0, cap_s=60.0)
# So many failures in a row take half a minute or more, which is longer than an election.
_LONG_OUTAGE = 30

_position = attrgetter("position")


class Tracker:
    def __init__(self, stream: str) -> None:
        self.stream = stream
        #: By name, as one of the databases has them.
        self.channels: Mapping[str, Channel] = {}
        self.seen: Inspection | None = None
        #: None while the broker is out of touch.
        self.contact: Contact | None = None
        #: All that the broker had done by the first has its events by the second.
        self.settled: tuple[Inspection, Inspection] | None = None
        #: Fires after each round.
        self.rounds = Signal()
        self._broken: Mapping[str, Problem] = {}
        self._trend = LagTrend()
        self._behind: Mapping[str, int] = {}
        # A database that is deleted takes its subscription with it.
        self._all: WeakSet[Subscription] = WeakSet()
        self._active: WeakSet[Subscription] = WeakSet()
        self._lock = threading.Lock()
        self._listed_s = self._changed_s = self._woken_s = -math.inf
        self._inspecting, self._reading = asyncio.Lock(), asyncio.Lock()
        #: Pairs of a position and a sequence. No event up to the first names one above the second.
        self._landmarks: deque[tuple[int, int]] = deque(maxlen=_MOST_LANDMARKS)
        self._recent: list[Event] = []
        self._recent_after = self._recent_through = 0
        self._earlier: Inspection | None = None
        #: When the broker emitted the latest event that was read since the earlier inspection.
        self._heard_ms = 0.0
        self._failures = Alarm("cannot read a stream's deliveries", "reading deliveries again")
        self._alarms: dict[str, Alarm] = defaultdict(
            lambda: Alarm("a channel is broken", "a channel works again")
        )

    def problems(self) -> list[Problem]:
        found = {name: falling_behind(name, lag) for name, lag in self._behind.items()}
        return [each for name, each in {**found, **self._broken}.items() if name in self.channels]

    def figures(self) -> list[Figures]:
        consumers = self.seen.consumers if self.seen else {}
        return [
            CHANNELS.row(
                name,
                lag=consumers[name].num_pending if name in consumers else 0,
                unacknowledged=consumers[name].num_ack_pending if name in consumers else 0,
                broken=name in self._broken,
            )
            for name in self.channels
        ]

    def loaded(self, sub: Subscription) -> bool:
        """Any thread may call it. Says whether those are its first channels."""
        with self._lock:
            is_first = bool(sub.channels) and not self.channels
            self._all.add(sub)
            self._active.add(sub) if sub.is_active else self._active.discard(sub)
            self._changed_s = max(self._changed_s, sub.changed_s)
            self.channels = {**self.channels, **{each.name: each for each in sub.channels}}
        return is_first

    def position_before(self, seq: int, cursor: Cursor) -> int:
        """The latest position that is known to precede every event of that message."""
        # A channel that was just added again has a new stream of events, which is not seen yet.
        events = self.seen and self.seen.events
        if not events or events.created != cursor.events_created:
            return cursor.idle_seq
        # After a rollback, the latest is also past the events of its sequence's last message.
        # The writer's thread calls this, while the loop adds landmarks.
        earlier = (at for at, last_seq in reversed(self._landmarks.copy()) if last_seq < seq)
        return next(earlier, cursor.idle_seq)

    async def run(self, link: Link, wake: Callable[[str], None]) -> NoReturn:
        """`wake` has a database opened, by its name."""
        try:
            async with self.reader(link) as reader:
                while True:
                    try:
                        await self._follow(link, reader, wake)
                        self._failures.end()
                    except LinkLost:
                        raise
                    except BrokerError as error:
                        await self._fail(error)
        finally:
            self.contact = None

    @asynccontextmanager
    async def reader(self, link: Link) -> AsyncIterator[StreamReader]:
        async with Puller(link.nc, link.timeout_s, link.api_prefix).listening() as puller:
            yield StreamReader(link, puller, events_stream(self.stream))

    async def connect(self, link: Link) -> None:
        """Return with a `contact` over that link. Databases that wait together share one."""
        async with self._inspecting:
            if not (self.contact and self.contact.link is link):
                await self._inspect(link)

    async def round(self, link: Link, reader: StreamReader) -> bool:
        """Hand out the events that the broker has. Says whether that was all of them."""
        async with self._reading:
            async with self._inspecting:
                seen = await self._inspect(link)
            if is_done := await self._hand_out(link, reader, seen):
                self._settle(seen)
        self.rounds.fire()
        return is_done

    async def _follow(self, link: Link, reader: StreamReader, wake: Callable[[str], None]) -> None:
        self._list_channels()
        is_done = not self.channels or await self.round(link, reader)
        if time.monotonic() - self._woken_s >= _IDLE_S / 2:
            self._woken_s, at_ms = time.monotonic(), now_ms()
            for sub in self._subscriptions():
                if sub.name is not None and sub.due_ms() <= at_ms:
                    wake(sub.name)
        last_event = self.seen.last_event if self.seen else 0
        full = [sub for sub in self._subscriptions() if sub.is_catching_up(last_event)]
        is_idle = is_done and not full
        if is_idle and self.channels and self.seen and self.seen.events:
            await reader.wait(last_event, _IDLE_S)
        elif is_idle:
            await asyncio.sleep(_IDLE_S)
        full = [sub for sub in full if not sub.takes_events]
        for _ in range(10 if is_done else 1):
            await asyncio.sleep(_GATHER_S / 10)
            if any(sub.takes_events for sub in full):
                break

    async def _fail(self, error: BrokerError) -> None:
        self.contact = None
        self._failures.report(str(error), stream=self.stream)
        if self._failures.times >= _LONG_OUTAGE or not isinstance(error, Unavailable):
            check = "check the broker", Command("doctor", needs_broker=True)
            self._broken = {n: broken(c, str(error), *check) for n, c in self.channels.items()}
        backoff = _AFTER_DENIAL if isinstance(error, Denied) else _AFTER_FAILURE
        await asyncio.sleep(backoff.delay_s(self._failures.times))

    def _subscriptions(self) -> list[Subscription]:
        with self._lock:
            return list(self._active)

    def _list_channels(self) -> None:
        """Forget those that no database has any more. It takes a pass over all the databases."""
        rest_s = _IDLE_S if self._changed_s >= self._listed_s or self._broken else 30 * _IDLE_S
        if time.monotonic() - self._listed_s > rest_s:
            with self._lock:
                self._listed_s = time.monotonic()
                self.channels = {each.name: each for sub in self._all for each in sub.channels}

    async def _inspect(self, link: Link) -> Inspection:
        asked_ms, before = now_ms(), self.seen
        seen = await inspect_stream(link, self.stream, channels := self.channels)
        if self.contact and self.contact.continues(link, before, seen):
            self.contact.until_ms = asked_ms
        else:
            self.contact = self.settled = self._earlier = None
            self.contact = await Contact.begin(link, seen, asked_ms)
        created = [each and each.events and each.events.created for each in (before, seen)]
        if before and (created[0] != created[1] or seen.last_event < before.last_event):
            self._landmarks.clear()
            self._recent, self._recent_after, self._recent_through = [], 0, 0
        if not self._landmarks or self._landmarks[-1] != (seen.last_event, seen.last_seq):
            self._landmarks.append((seen.last_event, seen.last_seq))
        self.seen = seen
        found = {name: seen.problem(channel) for name, channel in channels.items()}
        self._broken = {name: problem for name, problem in found.items() if problem}
        for name, problem in found.items():
            alarm = self._alarms[name]
            alarm.report(str(problem), channel=name) if problem else alarm.end()
        lags = {name: consumer.num_pending for name, consumer in seen.consumers.items()}
        self._behind = self._trend.behind(seen.began_s, lags)
        return seen

    async def _hand_out(self, link: Link, reader: StreamReader, seen: Inspection) -> bool:
        subs = [sub for sub in self._subscriptions() if sub.news]
        for sub in subs:
            sub.check_cursor()
        for _ in range(_PAGES_PER_ROUND):
            if sum(len(sub.queue) for sub in subs) > _MOST_QUEUED:
                for sub in subs:
                    if sub.queue and now_ms() - sub.queued_at_ms > _SUSPEND_AFTER_MS:
                        sub.suspend()
                return False
            behind = [sub for sub in subs if sub.takes_events and sub.position < seen.last_event]
            if not behind:
                return True
            if not (page := await self._read(reader, seen, min(map(_position, behind)))):
                return False
            if any(sub.name is not None for sub in behind):
                await self._find_senders(link, page, behind)
            for sub in behind:
                sub.offer(page)
            self.rounds.fire()
            await asyncio.sleep(0)
        return False

    async def _read(self, reader: StreamReader, seen: Inspection, after: int) -> Page | None:
        if self._recent_after <= after < self._recent_through:
            events = self._recent[bisect_right(self._recent, after, key=_position) :]
            return Page(events, after, self._recent_through)
        assert seen.events
        state = seen.events.state
        start, said, through = max(after, state.first_seq - 1), list[Msg](), state.last_seq
        if state.messages and start < through:
            said, through = await reader.read(start, min(through, start + _PAGE_EVENTS))
            if through == start:
                # Either the last events were deleted by hand, or a replica has yet to get them.
                if state.messages > state.last_seq - state.first_seq:
                    return None
                through = state.last_seq
        events = events_in(said, start, through)
        self._heard_ms = max([self._heard_ms, *(event.at_ms for event in events[-1:])])
        if after != self._recent_through:
            self._recent, self._recent_after = [], after
        self._recent += events
        self._recent_through = through
        if (excess := len(self._recent) - _RECENT_EVENTS) > 0:
            self._recent_after = self._recent[excess - 1].position
            del self._recent[:excess]
        return Page(events, after, through)

    async def _find_senders(self, link: Link, page: Page, subs: list[Subscription]) -> None:
        """No database awaits a message of a backlog, so only the message can say whose it is."""
        ends = (channel.backlog_seq for sub in subs for channel in sub.channels if page.failures)
        backlog_seq = max(ends, default=0)
        for seq in {event.seq for event in page.failures if event.seq <= backlog_seq}:
            if message := await stored_message(link, self.stream, seq):
                page.senders[seq] = unquote(message.headers.get(DATABASE_HEADER, ""))

    def _settle(self, seen: Inspection) -> None:
        if (earlier := self._earlier) is None:
            self._earlier, self._heard_ms = seen, 0
        elif seen.began_s - earlier.ended_s >= EVENT_DELAY_S:
            self._earlier, heard_ms, self._heard_ms = seen, self._heard_ms, 0
            # A broker that syncs each event can be many seconds behind with them.
            said_ms = unix_ms(earlier.stream.ts) if earlier.stream and earlier.stream.ts else 0
            if not 0 < heard_ms < said_ms:
                self.settled = earlier, seen
