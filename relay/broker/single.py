"""Publishing rows one by one, many in flight, each to its own answer."""

import asyncio
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from itertools import repeat, takewhile

from msgspec.structs import replace

from relay.broker import frames, replies
from relay.broker.catalog import Catalog
from relay.broker.index import StreamIndex, is_same
from relay.broker.limits import Limits
from relay.broker.link import Link, Unavailable
from relay.broker.pace import Pace
from relay.broker.publisher import Guard, Publisher, Queue, Results
from relay.broker.speed import Speeds
from relay.clock import now_ms
from relay.jobs import alongside
from relay.outbox.row import Ack, Cause, Reason, Row

# The server reads a message a moment before its stream answers.
_GRACE_S = 0.2
_MOST_IN_FLIGHT = 1024


class _OneByOne(Publisher):
    _is_stored = True

    def __init__(
        self, link: Link, limits: Limits, on_outcome: Callable[[], None], tasks: alongside
    ) -> None:
        tasks.enter(link.denied.calling(self._on_denied))
        self._link = link
        self._limits = limits
        self._on_outcome = on_outcome
        self._results = Results()

    @property
    def room(self) -> int:
        """How many more it can take now."""
        return _MOST_IN_FLIGHT - self.in_flight

    async def send(self, queue: Queue, room: int) -> None:
        if rows := queue.take(min(room, self.room)):
            self.in_flight += len(rows)
            if self._limits.are_known_to_fit(rows) or (rows := await self._vet(rows)):
                self._publish(rows)

    def collect(self) -> Results:
        results, self._results = self._results, Results()
        self.in_flight -= sum(len(ack.rows) for ack in results.acks) + len(results.failed)
        return results

    async def _vet(self, rows: list[Row]) -> list[Row]:
        passed = []
        for row in rows:
            if cause := await self._limits.objection(row, stored=self._is_stored):
                self._fail(row, cause)
            else:
                passed.append(row)
        return passed

    def _fail(self, row: Row, cause: Cause) -> None:
        self._results.failed.append((row, cause))
        self._on_outcome()

    @abstractmethod
    def _publish(self, rows: list[Row]) -> None: ...

    @abstractmethod
    def _on_denied(self, subject: str) -> None: ...


class JetStreamPublisher(_OneByOne):
    """nats-py's `publish_async` never resolves a refusal, so this keeps its own reply inbox."""

    def __init__(
        self,
        link: Link,
        catalog: Catalog,
        limits: Limits,
        speeds: Speeds,
        index: StreamIndex,
        guard: Guard,
        on_outcome: Callable[[], None],
        tasks: alongside,
    ) -> None:
        super().__init__(link, limits, on_outcome, tasks)
        self._catalog = catalog
        self._speeds = speeds
        self._index = index
        self._guard = guard
        self._inbox = f"{link.nc.new_inbox()}.".encode()
        self._sent = 0
        #: Rows and their sequences, by whether they are duplicates and by stream.
        self._acked: dict[tuple[bool, str], tuple[list[Row], list[int]]] = {}
        #: By reply subject, oldest first.
        self._waiting: dict[bytes, Row] = {}
        #: For each `send`, its time and the number of its last row.
        self._sends: deque[tuple[float, int]] = deque()
        #: Answers that need a look at the broker: no responder, and by stream each duplicate.
        self._unrouted: list[Row] = []
        self._duplicates: dict[str, list[tuple[Row, int]]] = {}
        self._explain_soon = tasks.on_demand(self._explain)
        self._look_later = tasks.on_demand(self._time_out, min(0.5, link.timeout_s / 4))
        tasks.enter(link.nc.listening(f"{self._inbox.decode()}*", self._on_reply))
        self._pace = Pace(link.timeout_s, _MOST_IN_FLIGHT)
        #: The ids in flight that do not count against the pace.
        self._excused: set[int] = set()
        self._excusing = True
        #: By the reply subject of a recent send's last row: when it left, by the clock and by the
        #: loop's CPU time, and its place in line.
        self._timed: dict[bytes, tuple[float, float, int]] = {}
        #: In this round of answers: the broker's longest time, and the rows that were in line.
        self._slowest = (0.0, 0)
        self._round_began_s = 0.0

    @property
    def room(self) -> int:
        return max(0, min(super().room, self._pace.rows - self._in_line))

    @property
    def needs_loop(self) -> bool:
        # Time that the loop spent on reading would be taken for the stream's.
        return bool(self.in_flight) and any(each.awaits_verdict for each in self._speeds.values())

    @property
    def _in_line(self) -> int:
        return self.in_flight - len(self._excused)

    async def send(self, queue: Queue, room: int) -> None:
        if not self._guard.must_wait:
            await super().send(queue, room)

    def collect(self) -> Results:
        acked, self._acked = self._acked, {}
        # New messages come first: a row may be the duplicate of another in the same round.
        for (duplicate, stream), (rows, seqs) in sorted(acked.items()):
            self._results.acks.append(Ack(rows, stream, seqs, duplicates=duplicate * len(rows)))
        results = super().collect()
        self._guard.answered(results)
        if self._excused:
            self._excused -= {row.id for ack in results.acks for row in ack.rows}
            self._excused -= {row.id for row, _ in results.failed}
        return results

    def _publish(self, rows: list[Row]) -> None:
        objection = self._guard.objection
        if held := {s: cause for s in {row.subject for row in rows} if (cause := objection(s))}:
            for row in (row for row in rows if row.subject in held):
                self._fail(row, held[row.subject])
            if not (rows := [row for row in rows if row.subject not in held]):
                return
        self._guard.sending(rows)
        inbox, first, self._sent = self._inbox, self._sent + 1, self._sent + len(rows)
        subjects = [b"%b%d" % (inbox, number) for number in range(first, self._sent + 1)]
        self._link.write(frames.with_replies(rows, subjects))
        self._waiting.update(zip(subjects, rows, strict=True))
        self._sends.append((time.monotonic(), self._sent))
        self._look_later()
        self._timed[subjects[-1]] = time.perf_counter(), time.thread_time(), self._in_line
        if len(self._timed) > _MOST_IN_FLIGHT:
            del self._timed[next(iter(self._timed))]
        if self._excusing and not self.room and self.in_flight < _MOST_IN_FLIGHT:
            self._excuse_unlisted()

    def _excuse_unlisted(self) -> None:
        """Rows that no listed stream takes may never be answered, and must not hold up others."""
        stream_for = self._catalog.stream_for
        self._excused |= {row.id for row in self._waiting.values() if not stream_for(row.subject)}
        if self.room:
            self._on_outcome()

    def _on_reply(self, subject: bytes, data: bytes, headers: bytes | None) -> None:
        reply = replies.parse(data)
        if reply.is_ack:
            row = self._waiting.pop(subject, None)
            if timed := self._timed.pop(subject, None):
                self._time(*timed, reply, row)
            if row and reply.duplicate:
                self._duplicates.setdefault(reply.stream, []).append((row, reply.seq))
                self._explain_soon()
            elif row:
                self._ack(row, reply.stream, reply.seq, False)
        elif reply.error and reply.stream and (row := self._waiting.pop(subject, None)):
            self._fail(row, replies.refusal(reply.error))
        elif replies.is_no_responder(headers) and (row := self._waiting.pop(subject, None)):
            self._unrouted.append(row)
            self._explain_soon()

    def _ack(self, row: Row, stream: str, seq: int, is_duplicate: bool) -> None:
        if (acked := self._acked.get((is_duplicate, stream))) is None:
            acked = self._acked[is_duplicate, stream] = [], []
            self._on_outcome()
        acked[0].append(row)
        acked[1].append(seq)

    def _fail(self, row: Row, cause: Cause) -> None:
        if not self._catalog.may_have_stream_for(row.subject):
            cause = replace(cause, has_stream=False)
        super()._fail(row, cause)

    def _time(
        self, sent_s: float, worked_s: float, in_line: int, ack: replies.Reply, row: Row | None
    ) -> None:
        """Only an ack, however late, sets the pace: silence may be about one subject alone."""
        work_s = self._link.work_since(sent_s)
        if row and not ack.duplicate:
            self._speeds[ack.stream].observe(
                in_line, row.size, work_s, time.thread_time() - worked_s
            )
        if work_s > self._pace.aim_s and ack.stream not in self._catalog.streams:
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

    async def _explain(self) -> None:
        rows, self._unrouted = self._unrouted, []
        duplicates, self._duplicates = self._duplicates, {}
        if rows or not duplicates.keys() <= self._catalog.streams.keys():
            await self._catalog.refresh()
        for row in rows:
            self._fail(row, self._catalog.explain_no_responder(row.subject))
        for stream, answers in duplicates.items():
            try:
                causes = await self._judge_duplicates(stream, answers)
            except Unavailable as error:
                causes = {row.id: Cause(Reason.UNAVAILABLE, str(error)) for row, _ in answers}
            for row, seq in answers:
                if row.id in causes:
                    self._fail(row, causes[row.id])
                else:
                    self._ack(row, stream, seq, True)

    async def _judge_duplicates(
        self, name: str, answers: list[tuple[Row, int]]
    ) -> dict[int, Cause]:
        """The stream has only said that it knows each id. By row id, why that is not enough."""
        stream, seqs = self._catalog.streams.get(name), [seq for _, seq in answers]
        found = await self._index.stored_at(name, seqs) if stream else None
        missing = [row for row, seq in answers if seq not in (found or ())]
        most_bytes = self._link.max_payload
        if found is None or (
            stream and stream.explains_absence(now_ms(), was_oldest=True, most_bytes=most_bytes)
        ):
            missing = await self._guard.never_sent(missing)
        causes = {row.id: replies.remembered(name) for row in missing}
        if not (stream and found):
            return causes
        others = [(r, n) for r, n in answers if n in found and not is_same(stream, found[n], r)]
        own = await self._guard.own(stream, [found[seq] for _, seq in others]) if others else {}
        window_ms = stream.config.duplicate_window / 1e6
        for row, seq in others:
            if seq not in own:
                causes[row.id] = replies.id_taken(name, seq)
            # Only an outage or a repair has brought the two so close together.
            elif own[seq] and row.due_at_ms and abs(row.due_at_ms - own[seq]) > window_ms:
                causes[row.id] = replies.remembered(name)
        return causes

    async def _time_out(self) -> None:
        timeout_s, last_overdue = self._link.timeout_s, 0
        while self._sends and self._sends[0][0] < time.monotonic() - timeout_s:
            last_overdue = self._sends.popleft()[1]
        if self._waiting_through(last_overdue):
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
        if self._waiting:
            self._look_later()
        else:
            self._sends.clear()

    def _waiting_through(self, last: int) -> list[bytes]:
        start = len(self._inbox)
        return list(takewhile(lambda reply: int(reply[start:]) <= last, self._waiting))


class CorePublisher(_OneByOne):
    """For a server without JetStream: a row counts as sent once the server has read it."""

    _is_stored = False

    def __init__(
        self, link: Link, limits: Limits, on_outcome: Callable[[], None], tasks: alongside
    ) -> None:
        super().__init__(link, limits, on_outcome, tasks)
        self._unconfirmed: list[Row] = []
        self._confirm_soon = tasks.on_demand(self._confirm)
        self._denied: set[str] = set()

    def _publish(self, rows: list[Row]) -> None:
        self._link.write(frames.with_headers(rows, repeat(b"")))
        self._unconfirmed += rows
        self._confirm_soon()

    def _on_denied(self, subject: str) -> None:
        self._denied.add(subject)

    async def _confirm(self) -> None:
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
