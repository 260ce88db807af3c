"""What one database awaits of a stream's events. It stays in memory while the database is closed.

Nothing here has to outlive the process: the database's cursor moves only in the transaction that
applies the events before it.
"""

import math
import threading
import time
from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import apsw

from relay.channels import ledger
from relay.channels.model import OPEN, OPEN_STATUSES, Channel, Event
from relay.clock import now_ms
from relay.outbox.view import END

if TYPE_CHECKING:
    from relay.channels.checkpoint import Contact
    from relay.channels.consumers import Inspection
    from relay.channels.tracker import Tracker

#: Beyond so many of a channel's sequences, a database takes the events of all up to its highest.
_EXACT_SEQS = 128
_MOST_QUEUED = 8192
#: A queue that has not moved for longer is waiting for its database.
_APPLYING_MS = 1000
_GATHER_WHILE_CLOSED_MS = 1000

_LOAD = """
SELECT events_created, events_seq, idle_seq, adopted_seq, checked_ms, broker_run
FROM relay_channel_cursors WHERE stream = ?
"""

_HAS_OPEN = f"""
SELECT 1 FROM relay_channels AS c WHERE stream = :stream AND (backlog_seq OR EXISTS (
    SELECT 1 FROM relay_deliveries INDEXED BY relay_deliveries_open
    WHERE {OPEN} AND status IN ('created', 'error', 'closed') AND channel = c.name))
"""
_CHECKED = """
checked_ms = coalesce(:checked_ms, checked_ms), broker_run = iif(:checked_ms, :run, broker_run)
"""
# With nothing open, no earlier event can matter, and the cursor may leap ahead.
_REWIND = f"""
UPDATE relay_channel_cursors
SET events_seq = iif(EXISTS ({_HAS_OPEN}), min(events_seq, :position), :position), {_CHECKED}
WHERE stream = :stream
"""
_ADVANCE = f"""
UPDATE relay_channel_cursors
SET events_seq = :position, {_CHECKED}, idle_seq = max(
    idle_seq, iif(EXISTS (SELECT 1 FROM relay_outbox WHERE status = 'pending'), 0, :position))
WHERE stream = :stream
"""
_RESTART = """
UPDATE relay_channel_cursors
SET events_created = :created, events_seq = 0, idle_seq = min(idle_seq, :kept),
    adopted_seq = min(adopted_seq, :kept)
WHERE stream = :stream
"""

_seq = attrgetter("seq")


class Cursor(NamedTuple):
    """A row of `relay_channel_cursors`, where the schema explains each field."""

    events_created: str = ""
    events_seq: int = 0
    idle_seq: int = 0
    adopted_seq: int = 0
    checked_ms: int = 0
    broker_run: str | None = None


class Page:
    """All the events from after one position through another, by channel and sequence."""

    def __init__(self, events: Sequence[Event], after: int, through: int) -> None:
        self.after, self.through = after, through
        self.by_channel: dict[str, list[Event]] = defaultdict(list)
        for event in sorted(events, key=_seq):
            self.by_channel[event.outcome.channel].append(event)
        self.failures = [event for event in events if event.outcome.status == "error"]
        #: Of a message in a backlog that has failed, the name of the database that sent it.
        self.senders: dict[int, str] = {}

    def within(self, channel: str, bounds: Sequence[int]) -> Iterator[Event]:
        """`bounds` has the start and the end of each range of sequences, in order."""
        if events := self.by_channel.get(channel):
            first = bisect_right(bounds, events[0].seq) // 2 * 2
            for at in range(first, bisect_right(bounds, events[-1].seq), 2):
                start, stop = (bisect_left(events, seq, key=_seq) for seq in bounds[at : at + 2])
                yield from events[start:stop]


class Subscription:
    """`load` runs in a thread that has the database to itself, and the tracker on the loop."""

    def __init__(self, tracker: "Tracker", name: str | None) -> None:
        self.tracker, self.stream = tracker, tracker.stream
        #: The database's, if it is one of many.
        self.name = name
        self.channels: Sequence[Channel] = ()
        #: When those last changed. What the broker said earlier may be of another consumer.
        self.changed_s = 0.0
        self.cursor = Cursor()
        #: Events up to here have been applied, or are in the queue.
        self.position = 0
        #: By position.
        self.queue: dict[int, Event] = {}
        self.queued_at_ms = math.inf
        #: By channel, the lowest sequence that is `created`.
        self.first_created: Mapping[str, int] = {}
        #: The channels that have a delivery whose resend will not go.
        self.not_resent: Sequence[str] = ()
        #: The contact with the broker in which its sequences were last found to hold.
        self.contact: Contact | None = None
        #: If the stream of events has lost some, the last position that may be left.
        self.events_kept: int | None = None
        self._awaited: Mapping[str, Sequence[int]] = {}
        #: Where the events begin of the deliveries that were made since the last `load`.
        self._rewinds: list[int] = []
        self._is_suspended = False
        self._lock = threading.Lock()

    @property
    def is_active(self) -> bool:
        """Whether any event could matter to it."""
        return bool(self._awaited) or any(channel.backlog_seq for channel in self.channels)

    @property
    def takes_events(self) -> bool:
        is_held_up = self._is_suspended or self.events_kept is not None
        return len(self.queue) < _MOST_QUEUED and not is_held_up

    def is_catching_up(self, last_event: int) -> bool:
        """Whether more events wait for it, behind those that it is applying."""
        is_moving = now_ms() - self.queued_at_ms < _APPLYING_MS
        return bool(self.queue) and is_moving and self.position < last_event

    @property
    def news(self) -> "Inspection | None":
        """The latest inspection, unless the database's channels are newer."""
        seen = self.tracker.seen
        return seen if seen and seen.began_s > self.changed_s else None

    def is_overtaken(self, seen: "Inspection") -> bool:
        """Whether it awaits an event of a message that the broker is done with."""
        first = self.first_created
        return any(first.get(c.name, math.inf) <= seen.finished_through(c) for c in self.channels)

    def finished_through(self, channel: Channel) -> int:
        """The sequence up to which it has had every event that there will ever be."""
        if not (settled := self.tracker.settled):
            return 0
        earlier, later = settled
        if earlier.began_s <= self.changed_s or earlier.has_own(channel) != later.has_own(channel):
            return 0
        return earlier.finished_through(channel) if self.has_applied(later.last_event) else 0

    def is_overdue(self, channel: Channel) -> bool:
        first = min(self.first_created.get(channel.name, math.inf), channel.backlog_seq or math.inf)
        return first <= self.finished_through(channel)

    def due_ms(self) -> float:
        """When a database that is closed should be opened."""
        contact, seen = self.tracker.contact, self.news
        if not (contact and (self.is_active or self.queue)):
            return math.inf
        # An ack takes a message out of a work queue, and then no id is left to check.
        is_urgent = contact is not self.contact and contact.is_queue and self.first_created
        is_edited = seen and any(seen.followed(each) != each for each in self.channels)
        is_overdue = any(map(self.is_overdue, self.channels))
        if is_urgent or is_edited or is_overdue or self.events_kept is not None:
            return 0
        return self.queued_at_ms + _GATHER_WHILE_CLOSED_MS * self.takes_events

    def check_cursor(self) -> None:
        """Note if the stream of events is a new one, or has gone back past the database's place."""
        if (seen := self.news) and seen.events and self.events_kept is None:
            if seen.events.created != self.cursor.events_created:
                self.events_kept = 0
            elif max(self.position, self.cursor.idle_seq) > seen.last_event:
                self.events_kept = seen.last_event

    def has_applied(self, position: int) -> bool:
        return self.position >= position and not (self.queue or self._rewinds)

    def _read_cursor(self, conn: apsw.Connection) -> Cursor:
        return Cursor(*conn.execute(_LOAD, (self.stream,)).get or ())

    def load(self, conn: apsw.Connection, channels: Sequence[Channel]) -> None:
        cursor = self._read_cursor(conn)
        awaited, first_created, not_resent = {}, {}, []
        is_open = conn.execute(_HAS_OPEN, {"stream": self.stream}).get
        for name in (channel.name for channel in channels if is_open):
            found = [list(ledger.awaited(conn, name, s, _EXACT_SEQS)) for s in OPEN_STATUSES]
            if any(found):
                awaited[name] = _bounds(each for ranges in found for each in ranges)
            if lowest := ledger.finished(conn, name, END, 1):
                first_created[name] = min(seq for _, seq in lowest)
            if ledger.not_resent(conn, name):
                not_resent.append(name)
        with self._lock:
            # A cursor that has gone back is that of a restored file, or of a new stream of events.
            is_new = cursor.events_created != self.cursor.events_created
            if is_new or cursor.events_seq < self.cursor.events_seq:
                self._rewinds.append(cursor.events_seq)
            self.position = max(cursor.events_seq, min([self.position, *self._rewinds]))
            if channels != self.channels:
                self.channels, self.changed_s = channels, time.monotonic()
            self.cursor, self._awaited, self.first_created = cursor, awaited, first_created
            self._rewinds, self._is_suspended, self.not_resent = [], False, not_resent

    def offer(self, page: Page) -> None:
        with self._lock:
            if not page.after <= self.position < page.through:
                return
            found = [e for name, bounds in self._awaited.items() for e in page.within(name, bounds)]
            found += [event for event in page.failures if self._is_in_backlog(event, page)]
            if new := {event.position: event for event in found if event.position > self.position}:
                self.queue |= new
                self.queued_at_ms = min(self.queued_at_ms, now_ms())
            self.position = page.through

    def _is_in_backlog(self, event: Event, page: Page) -> bool:
        is_sender = self.name is None or page.senders.get(event.seq) == self.name
        name = event.outcome.channel
        return is_sender and any(
            c.name == name and event.seq <= c.backlog_seq for c in self.channels
        )

    def take(self, most: int) -> tuple[list[Event], int]:
        """The first events of the queue, and the position up to which those are all."""
        first = sorted(self.queue)[: most + 1]
        position = first.pop() - 1 if len(first) > most else END
        return [self.queue[each] for each in first], min(position, self.position)

    def taken(self, events: Iterable[Event]) -> None:
        """Those are in the database."""
        for event in events:
            self.queue.pop(event.position, None)
        self.queued_at_ms = now_ms() if self.queue else math.inf

    def suspend(self) -> None:
        """Let go of the queue of a database that does not open, until it is next read."""
        with self._lock:
            self.position = min([self.position + 1, *self.queue]) - 1
            self.queue, self._is_suspended = {}, True

    def rewind(self, conn: apsw.Connection, lowest_seq: int) -> int:
        """Call it in a transaction, before making deliveries of that sequence and later ones.

        Returns a position that is before all their events.
        """
        position = self.tracker.position_before(lowest_seq, self._read_cursor(conn))
        # The cursor may still count events that have been lost, and be about to go back.
        if (kept := self.events_kept) is not None:
            position = min(position, kept)
        self._write(conn, _REWIND, position, self.tracker.contact)
        self._rewinds.append(position)
        return position

    def advance(self, conn: apsw.Connection, position: int, contact: "Contact | None") -> None:
        """Call it in the transaction that applies the events up to that position."""
        self._write(conn, _ADVANCE, min([position, *self._rewinds]), contact)

    def restart(self, conn: apsw.Connection, events_created: str, kept: int) -> None:
        """Call it in a transaction, to have the events read from their start."""
        values: dict[str, Any] = {"stream": self.stream, "created": events_created, "kept": kept}
        conn.execute(_RESTART, values)
        self._rewinds.append(0)

    def _write(self, conn: apsw.Connection, sql: str, position: int, now: "Contact | None") -> None:
        values: dict[str, Any] = {"stream": self.stream, "position": position}
        checked_ms = now_ms() if now and now is self.contact else None
        values |= {"checked_ms": checked_ms, "run": now.broker_run if now else None}
        conn.execute(sql, values)


def _bounds(ranges: Iterable[range]) -> Sequence[int]:
    """Those of their union."""
    bounds = array("q")
    for each in sorted(ranges, key=attrgetter("start")):
        if bounds and each.start <= bounds[-1]:
            bounds[-1] = max(bounds[-1], each.stop)
        else:
            bounds.extend((each.start, each.stop))
    return bounds
