"""One source for as long as its database is open: its pipelines come and go, its recorder stays."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import apsw

from relay.broker.connection import Broker, Outage
from relay.broker.link import Link
from relay.broker.publisher import Guard
from relay.clock import now_ms
from relay.jobs import Job, Signal, about, alongside
from relay.logs import Alarm, log
from relay.outbox.control import is_paused
from relay.outbox.envelope import Envelope
from relay.outbox.row import COLUMNS, HUGE_BYTES, Cause, Failure, Reason, Row, decode
from relay.outbox.source import Source
from relay.pipeline.budget import Budget, Share
from relay.pipeline.database import Database
from relay.pipeline.feature import OpenFeature
from relay.pipeline.pipeline import Pipeline
from relay.pipeline.reader import Reader, Stale
from relay.pipeline.recorder import Recorder
from relay.pipeline.schedule import Policy, Schedule
from relay.pipeline.state import SourceState

BeforePublish = Callable[[Link, list[Row]], Awaitable[None]]

_COUNT_EVERY_S, _COUNT_GAP_S = 1.0, 0.5
_COUNT_SHARE = 0.01
_PATIENCE_FOR_WRITE_S = 0.1
_RESTART_PAUSE_S = 0.02
_CHEAP_TO_MARK = f"coalesce(octet_length(body), 0) <= {HUGE_BYTES}"
_IS_NOT_HELD = """(
    CAST(key AS BLOB) IN (SELECT CAST(key AS BLOB) FROM ({dead}) WHERE key <> '')) IS NOT 1"""


class Guarding(OpenFeature, ABC):
    """The one feature that stands between each source and its streams."""

    @abstractmethod
    def guard(self, supervisor: "Supervisor") -> Guard: ...


@dataclass(eq=False)
class Supervisor:
    _database: Database
    source: Source
    _policy: Policy
    _envelope: Envelope
    features: Sequence[OpenFeature]
    _before_publish: Sequence[BeforePublish]
    _budget: Budget | None = None

    def __post_init__(self) -> None:
        self.recorder = Recorder(self._database, self.source, self.features)
        [self._guard] = (each.guard(self) for each in self.features if isinstance(each, Guarding))
        self._ended = Signal()
        self._state = SourceState()
        #: How many groups had been marked when that was counted.
        self._state_marks = 0
        self._pipeline: Pipeline | None = None
        self._stopping = False
        #: The dead rows that the recorder did not write.
        self._inherited_dead = 0
        self._counted: object = None
        self._cannot_read = Alarm("a source is stopped", "a stopped source has resumed")

    @property
    def in_flight(self) -> int:
        return 0 if self._pipeline is None else self._pipeline.in_flight

    @property
    def has_pipeline(self) -> bool:
        return self._pipeline is not None

    @property
    def is_sending(self) -> bool:
        """False while it waits only for a commit or a time."""
        return self._pipeline is None or self._pipeline.is_busy

    @property
    def state(self) -> SourceState:
        """Any thread may ask. A count can be seconds old, and all its rows be marked by now."""
        state, pipeline, recorder = self._state, self._pipeline, self.recorder
        is_old = recorder.written.count != self._state_marks and not recorder.unrecorded
        if is_old and pipeline and pipeline.is_drained:
            return replace(state, pending=state.delayed, oldest_due_at_ms=None)
        return state

    @property
    def counting(self) -> Job:
        commits = self._database.commits
        return Job(self._count_and_rest, None, commits, _COUNT_GAP_S, _COUNT_SHARE, upkeep=True)

    async def send(self, broker: Broker, through: int | None = None) -> None:
        """Send until `stop`. With `through`, try each due row up to that id once."""
        async with alongside() as tasks:
            self._guard.watch(broker, tasks)
            await self._send(broker, through)

    async def _send(self, broker: Broker, through: int | None) -> None:
        while True:
            # The table must say all that the last pipeline learned, before the next one reads it.
            await self.recorder.flush()
            await self.rewind()
            version = self.source.refit(self._database.conn)
            try:
                # Even an empty plan would wait its turn behind the slow reads.
                if self.source.recover(self._database.conn) != ():
                    await self._database.run_steps(self.source.recover, "late")
                if not self._stopping:
                    await self._guard.check(broker)
                if self._stopping:
                    return
                async with alongside() as tasks:
                    self._pipeline = pipeline = self._assemble(broker, through, tasks)
                    stale = await pipeline.run()
            except Stale as at_once:
                stale = at_once
            except apsw.SQLError:
                if self.source.refit(self._database.conn) == version:
                    raise
                stale = Stale("the table was altered")
            finally:
                self._pipeline = None
                self._guard.abandon()
                self._ended.fire()
            if stale is None:
                return
            log.debug("reading afresh", source=self.source.name, cause=str(stale))
            await asyncio.sleep(_RESTART_PAUSE_S)

    def stop(self) -> None:
        self._stopping = True
        if self._pipeline:
            self._pipeline.stop()

    def wake(self) -> None:
        if self._pipeline:
            self._pipeline.wake.set()

    async def interrupt(self, cause: str) -> bool:
        """End the pipeline, if there is one, and write its outcomes. The next awaits the guard."""
        if pipeline := self._pipeline:
            pipeline.stop(Stale(cause))
            await self._ended.since(self._ended.count)
            await self.recorder.flush()
        return pipeline is not None

    def reader(self, broker: Broker, through: int | None = None) -> Reader:
        return Reader(self._database, self.source, self._envelope, broker.link.max_payload, through)

    async def rewind(self) -> None:
        if self.source.is_continuous(self._database.conn):
            return
        if effect := await self._database.write(self.source.rewind):
            log.warning("the table went backwards", source=self.source.name, effect=effect)

    async def record_outage(self, outage: Outage) -> None:
        """Charge a failed connection to the oldest row alone, where an operator will look."""
        if self.recorder.unrecorded or is_paused(self._database.conn):
            return
        await self.rewind()
        at_ms = now_ms()
        where = _CHEAP_TO_MARK
        if self._policy.dead_holds_key:
            # A held row is not tried when the broker is back, and would seem to go on failing.
            where += f" AND {_IS_NOT_HELD.replace('{dead}', self.source.dead)}"
        oldest = partial(self.source.first_due, columns=COLUMNS, where=where)
        if stored := await self._database.read(partial(oldest, now_ms=at_ms, max_payload=0)):
            cause = Cause(Reason.OUTAGE, outage.cause)
            retry_at_ms = at_ms + round(outage.retry_in_s * 1000)
            self.recorder.add([], [Failure(decode(stored, 0), cause, at_ms, retry_at_ms)])

    def _assemble(self, broker: Broker, through: int | None, tasks: alongside) -> Pipeline:
        database, conn, source = self._database, self._database.conn, self.source
        reader = self.reader(broker, through)
        # The reader looks first, so that it notices any change to what is read below.
        reader.check()
        database.schema.require_unaltered()
        once, wake = through is not None, asyncio.Event()
        schedule = Schedule(self._policy, source.dead_keys(conn), once=once)
        self._inherited_dead = source.count(conn, "dead") - self.recorder.deaths
        sequenced = {name for each in self.features for name in each.sequenced_streams(conn)}
        publishers = broker.publishers(self._guard, sequenced, wake.set, tasks)

        async def before(rows: list[Row]) -> None:
            if self._policy.sync_before_publish:
                await reader.sync(rows)
            for feature in self.features:
                await feature.before_publish(broker, rows)
            for hook in self._before_publish:
                await hook(broker.link, rows)

        share = Share(self._budget, schedule.queues, self.recorder, wake.set)
        parts = reader, schedule, publishers, self.recorder, share
        return Pipeline(database, *parts, before, wake, once)

    async def _count_and_rest(self) -> float | None:
        """Only a commit can change what is known of an empty backlog."""
        await self._count()
        is_empty = self._state == SourceState() and self._pipeline and self._pipeline.is_drained
        return None if is_empty else about(_COUNT_EVERY_S)

    async def _count(self) -> None:
        """Count the backlog, and check that no row was changed by hand behind the cursor."""
        recorder, state = self.recorder, replace(self._state, stopped=self._why_stopped())
        waiting = None
        if pipeline := self._pipeline:
            schedule = pipeline.schedule
            state = replace(state, held_keys=schedule.held_keys)
            waiting = schedule.delayed, pipeline.reader.timetable.settled_ms
        # With no change to the table, only the clock can make a delayed row due.
        has_delayed = state.delayed or (state.pending and state.oldest_due_at_ms is None)
        blind = has_delayed and (state.paused or not pipeline)
        counted, self._counted = self._counted, (self._database.commits.count, waiting)
        self._state = state
        if counted == self._counted and not blind:
            return
        give_up_at_s = time.monotonic() + _PATIENCE_FOR_WRITE_S
        while recorder.is_writing and time.monotonic() < give_up_at_s:
            await asyncio.sleep(0.002)
        pipeline, writes = self._pipeline, recorder.written.count
        audit = self._audit_of(pipeline) if pipeline and not recorder.is_writing else None

        in_memory = pipeline.schedule.delayed if pipeline else 0

        def count(conn: apsw.Connection) -> tuple[SourceState, bool]:
            for schema in self.source.schemas:
                conn.pragma("schema_version", schema=schema)
            # That has fixed the snapshot, so only a write that began before it spoils the audit.
            fair = not recorder.is_writing and recorder.written.count == writes
            disagrees = audit is not None and fair and not audit(conn)
            delayed = in_memory + self.source.count_due_after(conn, at_ms := now_ms())
            backlog = vars(self.source.backlog(conn, at_ms))
            return replace(state, **backlog, delayed=delayed, paused=is_paused(conn)), disagrees

        self._state, disagrees = await self._database.read(count)
        self._state_marks = writes
        if pipeline is not None and disagrees:
            pipeline.stop(Stale("rows were changed behind the cursor"))

    def _why_stopped(self) -> str | None:
        self.source.refit(self._database.conn)
        if cause := self.source.stopped:
            self._cannot_read.report(cause, source=self.source.name)
        else:
            self._cannot_read.end()
        return cause

    def _audit_of(self, pipeline: Pipeline) -> Callable[[apsw.Connection], bool]:
        """Whether the table says what the pipeline believes at this moment."""
        source, schedule, cursor = self.source, pipeline.schedule, pipeline.reader.cursor
        timetable = replace(pipeline.reader.timetable)
        pending = schedule.open + self.recorder.still_pending
        dead = self._inherited_dead + self.recorder.deaths
        delayed, first_at_ms, at_ms = schedule.delayed, schedule.first_delayed_at_ms, now_ms()

        def audit(conn: apsw.Connection) -> bool:
            read = source.count(conn, "pending", "id <= :cursor", cursor=cursor)
            read -= timetable.count_ahead(conn, cursor)
            if (read, source.count(conn, "dead")) != (pending, dead):
                return False
            if first_at_ms is None or first_at_ms <= at_ms:
                return True
            where = f"id <= :cursor AND NOT {timetable.is_ahead}"
            values = {**timetable.position, "cursor": cursor, "now_ms": at_ms}
            stored, stored_first_at_ms = source.delayed(conn, where, **values)
            return stored >= delayed and stored_first_at_ms >= first_at_ms

        return audit
