"""Checking an open database against its streams, before it sends to them.

After any break in what the relay knows, a stream gets no row until its checkpoint has held, or a
rollback has been repaired, and until the rows that it may already have are marked.
"""

import asyncio
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import apsw

from relay.broker.catalog import Catalog
from relay.broker.connection import Broker
from relay.broker.link import ApiError, Unavailable
from relay.broker.scan import Stored
from relay.broker.stream import Stream, unix_ms
from relay.clock import now_ms
from relay.jobs import Job, Signal
from relay.logs import Alarm, log
from relay.outbox import control, streams
from relay.outbox.row import Ack
from relay.outbox.source import Source
from relay.outbox.streams import POSITION, Checkpoint, Loss
from relay.pipeline.feature import Context
from relay.pipeline.supervisor import Guarding, Supervisor
from relay.recovery import holes, rollback, shared_ids
from relay.recovery.checkpoint import (
    EVERY_STREAM,
    Knowledge,
    as_listed,
    dating,
    examine,
    has_replaced,
    is_redated,
    tip_of,
)
from relay.recovery.doubt import DoubtNote
from relay.recovery.guard import SourceGuard
from relay.recovery.read_back import ReadBack

# A server that is stopping can omit a stream, and a new leader can be behind, for a moment.
_SETTLE_S = 1.5
# Each new hole costs a reading of the whole stream.
_HOLES_SHARE = 0.1

_OLDER_ROWS = f"""
SELECT 1 FROM ({{rows}}) WHERE stream = :stream AND {POSITION} > 0
    AND published_at_ms < :born_ms AND published_at_ms > :noticed_at_ms LIMIT 1
"""

#: The values of `streams.advance`, by stream.
Tips = dict[str, dict[str, Any]]


class Checker(Guarding):
    catalog: Catalog

    def __init__(self, context: Context, known: Knowledge) -> None:
        self.database = context.database
        self.sources = context.sources
        self.known = known
        self.guards: list[SourceGuard] = []
        #: Fires when a check is due.
        self.wanted = Signal()
        self._context = context
        #: One of many needs no such note, as no other database has its ids.
        self._note = None if context.name else DoubtNote(context.lock)
        if self._note and not known.had_break:
            migrated_at_ms = control.migrated_at_ms(self.database.conn)
            known.doubted_at_ms = self._note.doubted_at_ms(known.checkpoints, migrated_at_ms)
        self._lock = asyncio.Lock()
        self._writes = 0
        #: By stream, why its last check failed.
        self.blocked: dict[str, str] = {}
        restored_at_ms = context.envelope.era.restored_at_ms or 0
        self.read_back = ReadBack(self, restored_at_ms, is_one_of_many=bool(context.name))
        self._alarm = Alarm("cannot check a stream", "checking streams again")
        #: The latest acks from before any break, from after one, and in each source's write.
        self._tips: Tips = {}
        self._late_tips: Tips = {}
        self._writing: dict[str, list[dict[str, Any]]] = {}

    def guard(self, supervisor: Supervisor) -> SourceGuard:
        self.guards.append(guard := SourceGuard(self, supervisor))
        supervisor.recorder.before_write = partial(self._before_write, guard)
        supervisor.recorder.after_write = self._after_write
        return guard

    async def on_connect(self, broker: Broker) -> None:
        await self.check(broker)
        # One of many is closed as soon as it is idle.
        if self._context.name and self.known.with_new_holes(broker.catalog):
            await holes.check(self, broker)

    async def run_connected(self, broker: Broker) -> None:
        work = partial(holes.check, self, broker)
        await Job(work, after=broker.catalog.listed, share=_HOLES_SHARE).run()

    async def run_once(self, broker: Broker) -> None:
        if any(each.last_seq and not each.created for each in self.known.checkpoints.values()):
            await broker.catalog.refresh()
        await self.check(broker)
        await holes.check(self, broker)

    # The checks.

    def due(self) -> list[str]:
        """The streams that await a check."""
        known, catalog = self.known, self.catalog
        if EVERY_STREAM in known.unread and catalog.names is not None:
            return [EVERY_STREAM]
        return [*known.unverified(catalog), *(known.unread.keys() & catalog.streams.keys())]

    async def check(self, broker: Broker) -> None:
        """Return when each check that is due has passed, or has failed and blocks its stream."""
        self.catalog = broker.catalog
        if broker.publishing.core:
            return
        await broker.catalog.listed.since(0)
        async with self._lock:
            self._notice_restore()
            if all(guard.oldest() is None for guard in self.guards):
                self.read_back.notice_listed()
            failed: dict[str, str] = {}
            while due := [name for name in self.due() if name not in failed]:
                try:
                    await self._check(broker, due[0])
                except (ApiError, Unavailable) as error:
                    failed[due[0]] = self.blocked[due[0]] = str(error)
                    self.known.retry_soon()
                    self._alarm.report(str(error))
                for guard in self.guards:
                    guard.supervisor.wake()
            self.blocked = failed
            if not failed:
                self.known.is_suspect = False
                self._alarm.end()

    def _notice_restore(self) -> None:
        if self._writes or any(guard.supervisor.recorder.unrecorded for guard in self.guards):
            return
        if (found := streams.checkpoints(self.database.conn)) != self.known.checkpoints:
            self.known.checkpoints, self.known.verified, self._tips = found, {}, {}
            self.known.doubt()

    async def _check(self, broker: Broker, name: str) -> None:
        known, catalog = self.known, broker.catalog
        if name in known.unverified(catalog):
            await self._verify(broker, name)
            return
        doubted_at_s = known.unread[name]
        await self._context.flush()
        if not await self.database.read(self.read_back.has_candidates):
            known.unread = {n: at_s for n, at_s in known.unread.items() if at_s > doubted_at_s}
            return
        await catalog.refresh_after(doubted_at_s)
        if name == EVERY_STREAM and catalog.names is not None:
            known.unread |= dict.fromkeys(catalog.names, doubted_at_s)
        elif name in catalog.streams and name not in known.unverified(catalog):
            if not await self.read_back.run(broker, name):
                return
        else:
            return
        if known.unread[name] == doubted_at_s:
            del known.unread[name]

    async def _verify(self, broker: Broker, name: str) -> None:
        known, catalog = self.known, broker.catalog
        await self._context.flush()
        number = known.break_number(catalog, name)
        if kind := await examine(broker, name, known.checkpoints[name], self.is_anothers):
            stream = catalog.streams.get(name)
            if stream is None or (kind == "rolled_back" and stream.config.num_replicas > 1):
                await asyncio.sleep(_SETTLE_S)
            await catalog.refresh()
            stream, held = catalog.streams.get(name), known.checkpoints[name]
            if stream and stream.is_older_than_it_says and is_redated(stream, held):
                # It was restored, and must not pass for a new one once its old messages have left.
                await self.write(partial(streams.update, stream=name, keeps_created=False))
            number = known.break_number(catalog, name)
            kind = await examine(broker, name, known.checkpoints[name], self.is_anothers)
        checkpoint, stream = known.checkpoints[name], catalog.streams.get(name)
        # The checkpoint has that ack by now, and must not get it again once it has moved back.
        if kind:
            await self.interrupt("a stream may have lost messages")
            self._tips.pop(name, None)
        if kind == "rolled_back" and stream:
            await rollback.repair(self, broker, stream, checkpoint)
        elif kind and stream and not await self._was_remade(broker, stream, checkpoint):
            await self.write(partial(streams.update, stream=name, **dating(stream)))
        elif kind:
            empty = {"last_seq": 0, "marked_seq": 0, "holes": 0, "message_id": None}
            await self.report(Loss(name, kind, 0, now_ms()), **dating(None), **empty)
        if name in self._late_tips:
            tip = self._late_tips.pop(name) | as_listed(catalog, name) | {"marked_seq": 0}
            await self.write(partial(streams.advance, acked=[tip]))
        known.verified[name] = number

    async def _was_remade(self, broker: Broker, stream: Stream, checkpoint: Checkpoint) -> bool:
        """Its first ack may have come from the new stream, before any listing showed that."""
        if stream.state.last_seq < checkpoint.last_seq:
            return True
        if await has_replaced(broker, stream.name, checkpoint, self.is_anothers):
            return True
        if not (stream.ts or checkpoint.created):
            return False
        born_ms = int(unix_ms(stream.created) + stream.clock_offset_ms)
        values = {"stream": stream.name, "born_ms": born_ms}
        values["noticed_at_ms"] = checkpoint.noticed_at_ms or 0
        return 0 < checkpoint.acked_at_ms < born_ms or await self.has_row(_OLDER_ROWS, values)

    # What the checks need.

    def beat(self, _: int = 0) -> None:
        self.database.counters.beat()

    async def has_row(self, sql: str, values: dict[str, Any]) -> bool:
        """Whether the query finds one among the `rows` of any source."""
        queries = [sql.format(rows=source.rows) for source in self.sources]
        return await self.database.read(lambda c: any(c.execute(q, values).get for q in queries))

    async def own(self, stream: Stream, messages: Collection[Stored]) -> dict[int, int]:
        return await self.database.read(partial(shared_ids.own, self.sources, stream, messages))

    async def is_anothers(self, stream: Stream, message: Stored) -> bool:
        """Whether a row has its id, and it is none of those rows."""
        counts = partial(shared_ids.used, self.sources, [message.message_id], 1)
        return not await self.own(stream, [message]) and bool(await self.database.read(counts))

    async def interrupt(self, cause: str) -> bool:
        """End the pipelines, which start again after the check. Says if any was running."""
        return any([await guard.supervisor.interrupt(cause) for guard in self.guards])

    async def write(self, work: Callable[[apsw.Connection], object]) -> None:
        """For a change of the checkpoints."""

        def write(conn: apsw.Connection) -> None:
            work(conn)
            self.known.checkpoints = streams.checkpoints(conn)

        self._writes += 1
        try:
            await self.database.write(write)
        finally:
            self._writes -= 1

    async def report(self, loss: Loss, row_id: int | None = None, **checkpoint: Any) -> None:
        """Leave a loss to the operator, and change the checkpoint with it."""

        def record(conn: apsw.Connection) -> None:
            streams.record_loss(conn, loss)
            streams.update(conn, loss.stream, **checkpoint)

        await self.write(record)
        fields = {"stream": loss.stream, "kind": loss.kind, "remedy": "run `relay reconcile`"}
        log.error("a stream has lost messages", **fields, **({"id": row_id} if row_id else {}))

    # Moving the checkpoints.

    def sending(self) -> None:
        if self._note:
            self._note.sending()
        self.known.has_unmarked = True

    def acknowledged(self, ack: Ack) -> None:
        name, seq, known = ack.stream or "", ack.last_seq, self.known
        number = known.break_number(self.catalog, name)
        if name not in known.checkpoints:
            known.verified.setdefault(name, number)
        # An ack from after a break could carry the checkpoint past a loss.
        tips = self._tips if known.verified.get(name) == number else self._late_tips
        if name not in tips or seq > tips[name]["seq"]:
            tips[name] = tip_of(self.catalog, ack)

    def _before_write(self, guard: SourceGuard, acks: list[Ack]) -> None:
        marking, unread = sum([len(ack.rows) for ack in acks]), self.known.unread
        oldest = [each.oldest(marking * (each is guard)) for each in self.guards]
        tips = self._writing[guard.supervisor.source.name] = []
        for name in {ack.stream or "" for ack in acks} & self._tips.keys():
            tip = self._tips[name]
            seqs = [ends.get(name, 0) for ends in oldest if ends is not None]
            is_doubted = name in unread or EVERY_STREAM in unread
            tips.append(tip | {"marked_seq": 0 if is_doubted else min(seqs, default=tip["seq"])})

    def on_published(self, conn: apsw.Connection, source: Source, acks: list[Ack]) -> None:
        if tips := self._writing.get(source.name):
            streams.advance(conn, tips)
            self.known.checkpoints = streams.checkpoints(conn)

    def _after_write(self) -> None:
        known = self.known
        known.has_unmarked = any(guard.oldest() is not None for guard in self.guards)
        if self._note and not known.has_unmarked:
            self._note.all_marked(known.checkpoints, known.doubted_at_ms)
