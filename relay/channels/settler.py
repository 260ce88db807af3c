"""Writing in an open database what the trackers have learned for it."""

import asyncio
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

import apsw

from relay.broker.connection import Broker
from relay.broker.link import Link, LinkLost
from relay.broker.scan import stored_ids
from relay.channels import backlog, deliveries, ledger, registry, tracking
from relay.channels.checkpoint import Contact, Doubt
from relay.channels.consumers import Inspection, list_consumers
from relay.channels.ledger import Found, Outcomes
from relay.channels.model import Channel, Why
from relay.channels.subscription import Subscription
from relay.channels.tracker import EVENT_DELAY_S, Tracker
from relay.errors import BrokerError
from relay.jobs import Job, Signal
from relay.logs import Alarm, log
from relay.outbox.row import Ack, Row
from relay.outbox.source import Source
from relay.outbox.subjects import REDO_PREFIX, matches
from relay.outbox.view import END
from relay.pipeline.feature import Context, OpenFeature
from relay.pipeline.reader import Stale
from relay.sqlite.steps import Plan, rest_s

# Each write can fail an application's deferred transaction, so a trickle is gathered for a while.
_GAP_S = 0.1
_AFTER_FAILURE_S = 1.0
_STEP_EVENTS = 2048
# uvloop's timers count whole milliseconds, and often end a little early.
_TIMER_SLACK_S = 0.01

_TRACKED = "UPDATE relay_channels SET untracked_id = NULL WHERE name = ? AND untracked_id = ?"
_END_BACKLOG = "UPDATE relay_channels SET backlog_seq = 0 WHERE name = ? AND backlog_seq = ?"
_LOWER_FIRST_SEQ = "UPDATE relay_channels SET first_seq = min(first_seq, ?) WHERE stream = ?"

#: Gives the database's subscription to a stream.
Subscribe = Callable[[str], Subscription]
#: Reads the database's channels into its subscriptions, and returns those.
Load = Callable[[apsw.Connection], list[Subscription]]


class Settler(OpenFeature):
    def __init__(
        self, context: Context, subscribe: Subscribe, load: Load, loaded: list[Subscription] | None
    ) -> None:
        """`loaded` is given if the subscriptions have just been read."""
        self._database, self._flush = context.database, context.flush
        self._tracking, self._load, self._loaded = tracking.Tracking(subscribe), load, loaded
        self._news = Signal()
        #: One of many was settled as it connected, and is often closed before that is due again.
        self._first_gap_s = _GAP_S if context.name else 0.0
        self._rested_s = 0.0
        self._failures = Alarm("cannot settle deliveries", "settling deliveries again")

    def sequenced_streams(self, conn: apsw.Connection) -> frozenset[str]:
        return frozenset(channel.stream for channel in registry.channels(conn))

    def on_published(self, conn: apsw.Connection, source: Source, acks: list[Ack]) -> None:
        self._tracking.on_published(conn, source, acks)

    async def on_connect(self, broker: Broker) -> None:
        """A loss that is found now cannot be confused with what is sent afterwards."""
        await self._flush()
        loaded, self._loaded = self._loaded, None
        for sub in await self._reload() if loaded is None else loaded:
            # Any fault is met again later, and must not keep rows from going.
            with suppress(BrokerError):
                await sub.tracker.connect(broker.link)
                await self._settle(sub)

    async def before_publish(self, broker: Broker, rows: list[Row]) -> None:
        """A resend is for one channel, and is refused if another consumer would get it too."""
        for subject in {row.subject for row in rows}:
            cause = subject.startswith(REDO_PREFIX) and await _overheard(broker.link, subject)
            if cause:
                ids = [row.id for row in rows if row.subject == subject]
                await self._database.write(partial(deliveries.refuse_resends, ids=ids, cause=cause))
                log.warning("refused resends", subject=subject, count=len(ids), cause=cause)
                raise Stale("resends were refused")

    async def run_connected(self, broker: Broker) -> None:
        commits, subs, heard = self._database.commits, list[Subscription](), set[Tracker]()
        loaded_at = None

        async def settle() -> float | None:
            nonlocal loaded_at, subs
            if loaded_at != (loaded_at := commits.count):
                subs = await self._reload()
                for tracker in {sub.tracker for sub in subs} - heard:
                    stack.enter_context(tracker.rounds.calling(self._news.fire))
                    heard.add(tracker)
            try:
                for sub in subs:
                    await self._settle(sub)
            except LinkLost:
                raise
            except BrokerError as error:
                self._failures.report(str(error))
                await asyncio.sleep(_AFTER_FAILURE_S)
                return 0
            self._failures.end()
            return None

        with ExitStack() as stack:
            stack.enter_context(commits.calling(self._news.fire))
            await Job(settle, after=self._news, gap_s=_GAP_S).run(self._first_gap_s)

    async def run_once(self, broker: Broker) -> None:
        for sub in await self._reload():
            tracker = sub.tracker
            async with tracker.reader(broker.link) as reader:
                try:
                    # The second time, it finds which deliveries no event will come for.
                    for pause_s in 0, EVENT_DELAY_S + _TIMER_SLACK_S:
                        await asyncio.sleep(pause_s)
                        while True:
                            is_done = await tracker.round(broker.link, reader)
                            if not await self._settle(sub) and is_done:
                                break
                        if not (tracker.seen and sub.is_overtaken(tracker.seen)):
                            break
                finally:
                    await reader.close()

    async def _reload(self) -> list[Subscription]:
        """On the writer's thread, so that no mark is half made."""
        return await self._database.beside_writes(self._load)

    async def _settle(self, sub: Subscription) -> bool:
        """Do all that is due. Says whether there was anything."""
        has_worked = False
        while (contact := sub.tracker.contact) and await self._step(sub, contact):
            has_worked = True
            await self._reload()
        return has_worked

    async def _step(self, sub: Subscription, contact: Contact) -> bool:
        """Do the first thing that is due, if there is one. The order matters."""
        if sub.contact is not contact:
            has_doubted = await self._check(sub, contact)
            sub.contact = contact
            return has_doubted or await self._step(sub, sub.tracker.contact or contact)
        if not (seen := sub.news):
            return False
        for channel in sub.channels:
            if (new := seen.followed(channel)) != channel:
                await self._follow(channel, new, seen)
                return True
        if sub.queue:
            await self._apply(sub, contact, seen)
            return True
        sub.check_cursor()
        if (kept := sub.events_kept) is not None and seen.events:
            for channel in sub.channels:
                await self._run(ledger.renumber_events(channel.name, kept))
            restart = partial(sub.restart, events_created=seen.events.created, kept=kept)
            await self._database.write(restart)
            await self._reload()
            sub.events_kept = None
            return True
        for channel in sub.channels:
            if channel.untracked_id is not None:
                await self._track_late(contact.link, sub, channel)
                return True
            if channel.name in sub.not_resent:
                found = await self._database.read(partial(ledger.not_resent, channel=channel.name))
                await self._end(channel, found, Why.NOT_RESENT)
                return True
            if sub.is_overdue(channel):
                await self._end_finished(contact.link, sub, channel)
                return True
        return False

    async def _check(self, sub: Subscription, contact: Contact) -> bool:
        """Look into the break before this contact. Says whether deliveries are in doubt."""
        cursor, has_doubted = sub.cursor, False
        if not sub.is_active or (contact.broker_run and contact.broker_run == cursor.broker_run):
            return False
        held_ms = max(cursor.checked_ms, sub.contact.until_ms if sub.contact else 0)
        # Rows that were sent out of touch may have followed a loss, and vouch for no earlier one.
        for by_ms in sorted({min(held_ms, contact.began_ms), contact.began_ms}):
            if doubt := await contact.doubt(partial(self._latest, sub, by_ms), held_ms):
                await self._void(sub, doubt, by_ms)
                has_doubted = True
        return has_doubted

    def _latest(self, sub: Subscription, by_ms: int, through: int, n: int) -> list[ledger.Stored]:
        return ledger.latest(self._database.conn, [c.name for c in sub.channels], through, by_ms, n)

    async def _void(self, sub: Subscription, doubt: Doubt, stored_by_ms: int) -> None:
        if doubt.why is Why.LOST:
            lowered = doubt.above + 1, sub.stream
            await self._database.write(lambda conn: conn.execute(_LOWER_FIRST_SEQ, lowered).get)
        for name in (channel.name for channel in sub.channels):
            await self._run(ledger.void(name, doubt.why, doubt.from_ms, doubt.above, stored_by_ms))
        if any(seq > doubt.above for seq in sub.first_created.values()):
            log.warning("ended deliveries", stream=sub.stream, cause=str(doubt.why))

    async def _follow(self, old: Channel, new: Channel, seen: Inspection) -> None:
        made_ms = seen.consumers[new.name].created_at_ms
        change = partial(registry.change, old=old, new=new, last_seq=seen.last_seq, made_ms=made_ms)
        await self._database.run_steps(change)
        if new.consumer != old.consumer:
            remedy = "run `relay delivery redo` for what the old one had not acknowledged"
            log.warning("a channel's consumer was made again", channel=new.name, remedy=remedy)

    async def _apply(self, sub: Subscription, contact: Contact, seen: Inspection) -> None:
        taken, position = sub.take(_STEP_EVENTS)
        database, events = self._database, taken
        for channel in sub.channels:
            # Its name has gone to a consumer that the ledger cannot follow.
            if (other := seen.consumers.get(channel.name)) and not seen.has_own(channel):
                made = channel.name, other.created_at_ms
                events = [e for e in events if e.outcome.channel != made[0] or e.at_ms < made[1]]
        outcomes = Outcomes(events)
        relied_on = [] if contact.is_queue else await database.read(outcomes.rely_on)
        if doubt := await contact.doubt_of(relied_on, partial(self._latest, sub, END)):
            await self._void(sub, doubt, END)
        await backlog.adopt_failures(database, contact.link, sub, events, seen)

        def write(conn: apsw.Connection) -> None:
            outcomes.apply(conn)
            sub.advance(conn, position, contact)

        await self._write_step(write)
        sub.taken(taken)

    async def _write_step(self, write: Callable[[apsw.Connection], None]) -> None:
        """The next step's reading counts as the rest that the application is owed after this."""
        await asyncio.sleep(self._rested_s - time.monotonic())
        started_s = time.monotonic()
        await self._database.write(write)
        self._rested_s = time.monotonic() + rest_s(started_s)

    async def _track_late(self, link: Link, sub: Subscription, channel: Channel) -> None:
        database, from_id = self._database, channel.untracked_id or 0

        def write(conn: apsw.Connection, rows: list[tracking.Untracked]) -> None:
            if registry.find(conn, channel.name):
                tracking.track_late(conn, channel, rows, sub.rewind)

        last_id = await database.read(tracking.last_sent_id)
        find = partial(tracking.untracked, channel=channel, last_id=last_id)
        while rows := await database.read(partial(find, from_id=from_id)):
            from_id = rows[-1].id + 1
            if rows := await tracking.placed(link, channel, rows):
                await database.write(partial(write, rows=rows))
        tracked = channel.name, channel.untracked_id
        await database.write(lambda conn: conn.execute(_TRACKED, tracked).get)

    async def _end_finished(self, link: Link, sub: Subscription, channel: Channel) -> None:
        """No event will come for these, and none may wait for ever in silence."""
        assert sub.tracker.settled
        (seen, _), database = sub.tracker.settled, self._database
        through = sub.finished_through(channel)
        found = await database.read(partial(ledger.finished, channel=channel.name, through=through))
        if not sub.has_applied(seen.last_event):
            return
        if not found:
            ended = channel.name, min(channel.backlog_seq, through)
            await database.write(lambda conn: conn.execute(_END_BACKLOG, ended).get)
        elif seen.stream is None or not seen.has_own(channel):
            await self._end(channel, found, Why.LOST)
        else:
            state = seen.stream.state
            held = {seq for _, seq in found if seq >= state.first_seq}
            if state.messages <= state.last_seq - state.first_seq:
                held = set(await stored_ids(link, channel.stream, sorted(held)))
            await self._end(channel, [one for one in found if one[1] not in held], Why.DROPPED)
            await self._end(channel, [one for one in found if one[1] in held], Why.UNKNOWN)

    async def _end(self, channel: Channel, found: Found, why: Why) -> None:
        if found:
            await self._write_step(partial(ledger.end, found=found, why=why))
            log.warning("ended deliveries", channel=channel.name, count=len(found), cause=str(why))

    async def _run(self, plan: Plan) -> None:
        await self._database.run_steps(lambda _: plan)


async def _overheard(link: Link, subject: str) -> str | None:
    stream, _, channel = subject.removeprefix(REDO_PREFIX).partition(".")
    try:
        consumers = await list_consumers(link, stream)
    except LinkLost:
        raise
    except BrokerError as error:
        return f"which consumers would get it is unknown: {error}"
    for other in consumers:
        # The relay's own readers ask for headers only.
        is_service = other.name != channel and not other.config.headers_only
        if is_service and any(matches(pattern, subject) for pattern in other.config.filters):
            return (
                f"consumer {other.name} would get the message a second time; give that consumer"
                " a filter that leaves out _relay.>, and then redo"
            )
    return None
