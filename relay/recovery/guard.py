"""What one source has sent and not yet marked, which says how far back a crash must be read."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Mapping
from functools import partial
from typing import TYPE_CHECKING

from relay.broker.connection import Broker
from relay.broker.publisher import Results
from relay.broker.scan import Stored
from relay.broker.stream import Stream
from relay.jobs import alongside
from relay.outbox.own import OwnTable
from relay.outbox.row import Ack, Cause, Reason, Row
from relay.pipeline.supervisor import Supervisor
from relay.recovery import rollback, shared_ids
from relay.recovery.checkpoint import EVERY_STREAM

if TYPE_CHECKING:
    from relay.recovery.checker import Checker

_MAY_BE_STORED = Reason.TIMEOUT, Reason.UNAVAILABLE

#: Where each stream ended when some rows were sent.
Ends = Mapping[str, int]


class SourceGuard:
    def __init__(self, checker: Checker, supervisor: Supervisor) -> None:
        self.supervisor = supervisor
        self._checker = checker
        self._known = checker.known
        self._recorder = supervisor.recorder
        self._is_own = isinstance(supervisor.source, OwnTable)
        #: By row id, oldest first.
        self._in_flight: dict[int, Ends] = {}
        #: For each round of acks: the recorder's count once it has marked them.
        self._unmarked: deque[tuple[int, Ends]] = deque()

    async def check(self, broker: Broker) -> None:
        await self._checker.check(broker)

    def watch(self, broker: Broker, tasks: alongside) -> None:
        check = tasks.on_demand(partial(self.check, broker))
        tasks.enter(self._checker.wanted.calling(check))
        tasks.enter(broker.catalog.listed.calling(check))

    @property
    def must_wait(self) -> bool:
        checker = self._checker
        if is_due := any(name not in checker.blocked for name in checker.due()):
            checker.wanted.fire()
        return is_due

    def objection(self, subject: str) -> Cause | None:
        why = self._why_not(subject)
        return Cause(Reason.UNAVAILABLE, why) if why else None

    def _why_not(self, subject: str) -> str | None:
        catalog, blocked = self._checker.catalog, self._checker.blocked
        if (stream := catalog.stream_for(subject)) is None:
            # Its stream may be back by now, with fewer messages.
            return catalog.explain_no_responder(subject).error if catalog.is_incomplete else None
        if blocked and (why := blocked.get(stream.name, blocked.get(EVERY_STREAM))):
            return f"stream {stream.name} must be checked first, and cannot be: {why}"
        checkpoint = None if self._is_own else self._known.checkpoints.get(stream.name)
        if checkpoint and rollback.has_copies(self._checker.database.conn, checkpoint):
            return f"the rows that stream {stream.name} has lost go first; see relay_outbox"
        return None

    def sending(self, rows: list[Row]) -> None:
        self._checker.sending()
        ends = self._checker.catalog.last_seqs
        self._in_flight.update(dict.fromkeys([row.id for row in rows], ends))

    def answered(self, results: Results) -> None:
        """The recorder gets these results next."""
        if not (results.acks or results.failed or results.batch):
            return
        in_flight = self._in_flight
        ends = next(iter(in_flight.values()), {})
        if results.acks:
            before = max(self._recorder.acked, self._unmarked[-1][0] if self._unmarked else 0)
            self._unmarked.append((before + sum([len(ack.rows) for ack in results.acks]), ends))
        for ack in results.acks:
            self._note(ack, ends)
            for row in () if results.batch else ack.rows:
                del in_flight[row.id]
        if results.batch:
            del in_flight[results.batch[0].id]
            if results.is_unknown:
                self._doubt(results.batch[0])
        for row, cause in results.failed:
            if in_flight.pop(row.id, None) is not None and cause.reason in _MAY_BE_STORED:
                self._doubt(row)

    def abandon(self) -> None:
        if self._in_flight:
            self._known.doubt()
            self._in_flight.clear()

    def oldest(self, marking: int = 0) -> Ends | None:
        """Its rows that are not marked, once so many more are, can be stored only beyond these."""
        marked = self._recorder.marked
        while self._unmarked and self._unmarked[0][0] <= marked:
            self._unmarked.popleft()
        later = (ends for count, ends in self._unmarked if count > marked + marking)
        return next(later, next(iter(self._in_flight.values()), None))

    async def never_sent(self, rows: list[Row]) -> list[Row]:
        checker, since_ms = self._checker, self._known.doubted_at_ms
        # One that is waiting out another's id must go on waiting after a crash.
        rows = [r for r in rows if (r.due_at_ms > since_ms or r.refusals) and not r.identity]
        rows = [row for row in rows if not row.has_unique_id]
        # The second of its own rows with an id is meant to be dropped.
        twice = partial(shared_ids.used, checker.sources, [row.message_id for row in rows], 2)
        repeats = await checker.database.read(twice) if rows else set()
        return [row for row in rows if row.message_id not in repeats]

    async def own(self, stream: Stream, messages: Collection[Stored]) -> dict[int, int]:
        return await self._checker.own(stream, messages)

    def _note(self, ack: Ack, ends: Ends) -> None:
        self._checker.catalog.note(ack, ends)
        new_rows = 0 if ack.duplicates else len(ack.rows)
        self._checker.read_back.notice_late(ack.stream or "", ack.last_seq, new_rows)
        self._checker.acknowledged(ack)

    def _doubt(self, row: Row) -> None:
        catalog = self._checker.catalog
        if stream := catalog.stream_for(row.subject):
            self._known.doubt(stream.name)
        elif catalog.is_incomplete:
            self._known.doubt(EVERY_STREAM)
        self._checker.wanted.fire()
