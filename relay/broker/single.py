"""Publishing rows one by one, many in flight, each to its own answer."""

import asyncio
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from itertools import takewhile
from typing import NoReturn

import nats.errors
from nats.aio.msg import Msg

from relay.broker import replies
from relay.broker.catalog import Catalog
from relay.broker.client import headers_of
from relay.broker.link import Link
from relay.broker.pace import Pace
from relay.broker.publisher import Publisher, Queue, Results
from relay.jobs import alongside
from relay.outbox.row import Ack, Cause, Reason, Row

# The server reads a message a moment before its stream answers.
_GRACE_S = 0.2
_MOST_IN_FLIGHT = 1024


class _OneByOne(Publisher):
    def __init__(self, link: Link, on_outcome: Callable[[], None]) -> None:
        self._link = link
        self._on_outcome = on_outcome
        self._results = Results()

    @property
    def room(self) -> int:
        """How many more it can take now."""
        return _MOST_IN_FLIGHT - self.in_flight

    async def send(self, queue: Queue, room: int) -> None:
        if rows := queue.take(min(room, self.room)):
            self.in_flight += len(rows)
            await self._publish(rows)

    def collect(self) -> Results:
        results, self._results = self._results, Results()
        self.in_flight -= sum(len(ack.rows) for ack in results.acks) + len(results.failed)
        return results

    async def run(self) -> NoReturn:
        with self._link.denied.calling(self._on_denied):
            await self._attend()

    def _fail(self, row: Row, cause: Cause) -> None:
        self._results.failed.append((row, cause))
        self._on_outcome()

    @abstractmethod
    async def _publish(self, rows: list[Row]) -> None: ...

    @abstractmethod
    async def _attend(self) -> NoReturn: ...

    @abstractmethod
    def _on_denied(self, subject: str) -> None: ...


class JetStreamPublisher(_OneByOne):
    """nats-py's `publish_async` never resolves a refusal, so this keeps its own reply inbox."""

    def __init__(self, link: Link, catalog: Catalog, on_outcome: Callable[[], None]) -> None:
        super().__init__(link, on_outcome)
        self._catalog = catalog
        self._inbox = link.nc.new_inbox()
        self._sent = 0
        #: Rows and their sequences, by whether they are duplicates and by stream.
        self._acked: dict[tuple[bool, str], tuple[list[Row], list[int]]] = {}
        #: By reply subject, oldest first.
        self._waiting: dict[str, Row] = {}
        #: For each `send`, its time and the number of its last row.
        self._sends: deque[tuple[float, int]] = deque()
        self._unrouted: list[Row] = []
        self._has_unrouted = asyncio.Event()
        self._pace = Pace(link.timeout_s, _MOST_IN_FLIGHT)
        #: The ids in flight that do not count against the pace.
        self._excused: set[int] = set()
        self._excusing = True
        #: By the reply subject of a recent send's last row: when it left, and its place in line.
        self._timed: dict[str, tuple[float, int]] = {}
        #: In this round of answers: the broker's longest time, and the rows that were in line.
        self._slowest = (0.0, 0)
        self._round_began_s = 0.0

    @property
    def room(self) -> int:
        return max(0, min(super().room, self._pace.rows - self._in_line))

    @property
    def _in_line(self) -> int:
        return self.in_flight - len(self._excused)

    def collect(self) -> Results:
        acked, self._acked = self._acked, {}
        # New messages come first: a row may be the duplicate of another in the same round.
        for (duplicate, stream), (rows, seqs) in sorted(acked.items()):
            self._results.acks.append(Ack(rows, stream, seqs, duplicates=duplicate * len(rows)))
            self._catalog.reached(stream, max(seqs))
        results = super().collect()
        if self._excused:
            self._excused -= {row.id for ack in results.acks for row in ack.rows}
            self._excused -= {row.id for row, _ in results.failed}
        return results

    async def _publish(self, rows: list[Row]) -> None:
        publish, waiting, inbox = self._link.nc.publish, self._waiting, self._inbox
        first, self._sent = self._sent + 1, self._sent + len(rows)
        self._sends.append((time.monotonic(), self._sent))
        self._timed[f"{inbox}.{self._sent}"] = time.perf_counter(), self._in_line
        if len(self._timed) > _MOST_IN_FLIGHT:
            del self._timed[next(iter(self._timed))]
        try:
            for number, row in enumerate(rows, first):
                reply = f"{inbox}.{number}"
                waiting[reply] = row
                await publish(row.subject, row.body, reply, headers_of(row))
        except nats.errors.Error:
            raise self._link.lost() from None
        if self._excusing and not self.room and self.in_flight < _MOST_IN_FLIGHT:
            self._excuse_unlisted()

    def _excuse_unlisted(self) -> None:
        """Rows that no listed stream takes may never be answered, and must not hold up others."""
        stream_for = self._catalog.stream_for
        self._excused |= {row.id for row in self._waiting.values() if not stream_for(row.subject)}
        if self.room:
            self._on_outcome()

    async def _on_reply(self, message: Msg) -> None:
        if not message.data:
            no_responder = message.headers and message.headers.get("Status") == "503"
            if no_responder and (row := self._waiting.pop(message.subject, None)):
                self._unrouted.append(row)
                self._has_unrouted.set()
            return
        reply = replies.parse(message.data)
        if reply.is_ack:
            if timed := self._timed.pop(message.subject, None):
                self._time(*timed, reply.stream)
            if row := self._waiting.pop(message.subject, None):
                if (acked := self._acked.get((reply.duplicate, reply.stream))) is None:
                    acked = self._acked[reply.duplicate, reply.stream] = [], []
                    self._on_outcome()
                acked[0].append(row)
                acked[1].append(reply.seq)
        elif reply.error and reply.stream and (row := self._waiting.pop(message.subject, None)):
            self._fail(row, replies.refusal(reply.error))

    def _time(self, sent_s: float, in_line: int, stream: str) -> None:
        """Only an ack, however late, sets the pace: silence may be about one subject alone."""
        work_s = self._link.work_since(sent_s)
        if work_s > self._pace.aim_s and stream not in self._catalog.streams:
            # A stream that this user cannot list, such as another account's, is slow.
            self._excusing = False
        # Acks come in bursts, and a row sent in the middle of one is not as far back in line as it
        # seems. So the slowest answer of a whole round counts.
        self._slowest = max(self._slowest, (work_s, in_line))
        if sent_s > self._round_began_s:
            longest_s, rows = self._slowest
            self._pace.learn(rows, longest_s)
            self._slowest, self._round_began_s = (0.0, 0), time.perf_counter()

    def _on_denied(self, subject: str) -> None:
        # The server answers in order, and subjects that differ in case look alike here. A wrong
        # guess costs that row one more try.
        for reply, row in self._waiting.items():
            if row.subject.lower() == subject:
                del self._waiting[reply]
                self._fail(row, replies.denial(row.subject))
                return

    async def _attend(self) -> NoReturn:
        inbox = self._link.subscribed(f"{self._inbox}.*", self._on_reply)
        async with inbox, alongside(self._explain_unrouted()):
            await self._time_out()

    async def _explain_unrouted(self) -> NoReturn:
        while True:
            await self._has_unrouted.wait()
            self._has_unrouted.clear()
            rows, self._unrouted = self._unrouted, []
            await self._catalog.refresh()
            for row in rows:
                self._fail(row, self._catalog.explain_no_responder(row.subject))

    async def _time_out(self) -> NoReturn:
        timeout_s = self._link.timeout_s
        while True:
            await asyncio.sleep(min(0.5, timeout_s / 4))
            last_overdue = 0
            while self._sends and self._sends[0][0] < time.monotonic() - timeout_s:
                last_overdue = self._sends.popleft()[1]
            if not self._waiting_through(last_overdue):
                continue
            # A server that is frozen, and not just silent about these rows, is an outage.
            await self._link.round_trip()
            await asyncio.sleep(_GRACE_S)
            for reply in self._waiting_through(last_overdue):
                row = self._waiting.pop(reply)
                cause = (
                    f"no ack in {timeout_s:g} s; check that a stream takes {row.subject},"
                    " and that the server's disk is not full"
                )
                self._fail(row, Cause(Reason.TIMEOUT, cause))

    def _waiting_through(self, last: int) -> list[str]:
        start = len(self._inbox) + 1
        return list(takewhile(lambda reply: int(reply[start:]) <= last, self._waiting))


class CorePublisher(_OneByOne):
    """For a server without JetStream: a row counts as sent once the server has read it."""

    def __init__(self, link: Link, on_outcome: Callable[[], None]) -> None:
        super().__init__(link, on_outcome)
        self._unconfirmed: list[Row] = []
        self._has_unconfirmed = asyncio.Event()
        self._denied: set[str] = set()

    async def _publish(self, rows: list[Row]) -> None:
        for row in rows:
            await self._link.publish(row.subject, row.body, headers_of(row))
        self._unconfirmed += rows
        self._has_unconfirmed.set()

    def _on_denied(self, subject: str) -> None:
        self._denied.add(subject)

    async def _attend(self) -> NoReturn:
        while True:
            await self._has_unconfirmed.wait()
            self._has_unconfirmed.clear()
            rows, self._unconfirmed = self._unconfirmed, []
            await self._link.round_trip()
            read = Ack([])
            for row in rows:
                if self._denied and row.subject.lower() in self._denied:
                    self._fail(row, replies.denial(row.subject))
                else:
                    read.rows.append(row)
            self._results.acks += [read] if read.rows else []
            # A denial may already have come for a row of the next round.
            self._denied &= {row.subject.lower() for row in self._unconfirmed}
            self._on_outcome()
