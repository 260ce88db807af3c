"""One database while the daemon has it open: its pipelines, and its features' jobs."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, suppress
from functools import partial

import apsw

from relay.broker.connection import Broker, Outage
from relay.broker.link import LinkLost
from relay.clock import now_ms
from relay.daemon.shared import Shared
from relay.errors import ConfigError
from relay.features import holds_of
from relay.files.lock import ActiveLock
from relay.jobs import Job, Signal, all_of, alongside
from relay.logs import log
from relay.outbox.control import is_paused
from relay.outbox.source import Outbox
from relay.outbox.view import IS_DUE, START
from relay.pipeline.database import Database
from relay.pipeline.feature import Context, Feature, Memory
from relay.pipeline.retention import Retention
from relay.pipeline.supervisor import Supervisor
from relay.schema.watch import Outdated
from relay.status.model import DatabaseStatus
from relay.status.reading import StatusReader

Connect = Callable[[], AbstractAsyncContextManager[Broker]]

_LOOK_FOR_STOP_S = 0.1
_FIRST_CHECK_S = 0.5


class OpenDatabase:
    """An error ends its `run`, and touches no other database."""

    def __init__(
        self,
        shared: Shared,
        name: str | None,
        memory: Memory,
        lock: ActiveLock,
        database: Database,
        sources: list[Outbox],
        features: list[Feature],
        last: DatabaseStatus,
    ) -> None:
        self._shared, self._name, self.database = shared, name, database
        conn, settings = database.conn, shared.settings
        #: The URL of the server over which it sends.
        self.connected_to: str | None = None
        self._ending, self._disconnected = asyncio.Event(), asyncio.Event()
        self._upkeep, self._checked = Signal(), asyncio.Event()
        self._is_stopped = False
        self._error: Exception | None = None
        database.refit = lambda: [source.refit(conn) for source in sources]
        for warning in (each for source in sources for each in source.warnings(conn)):
            log.warning("a source looks wrong", cause=warning)
        envelope = settings.envelope.of(conn)
        retention = Retention(settings.retention_s, holds_of(features))
        rules = retention, envelope, settings.policy
        context = Context(name, memory, lock, database, sources, *rules, self.flush)
        self._features = [each for feature in features for each in feature.open(context)]
        self._supervisors: list[Supervisor] = []
        self.status = StatusReader(
            context, self._supervisors, self._features, shared.viewers(), last
        )
        self._features.append(self.status)
        ways = settings.policy, envelope, self._features, settings.before_publish, shared.budget
        self._supervisors += [Supervisor(database, source, *ways) for source in sources]
        self._jobs = [job for each in self._features for job in each.jobs()]
        self._jobs += [each.counting for each in self._supervisors]

    @property
    def is_sending(self) -> bool:
        """False while it waits only for a commit, a time, the broker's return or the marks."""
        may_send = self._shared.broker or self.connected_to
        is_sending = may_send and any(each.is_sending for each in self._supervisors)
        return not self._ending.is_set() and bool(is_sending or self.database.is_busy)

    @property
    def is_starting(self) -> bool:
        """Whether it has yet to pass the checks that come before any row."""
        return self.is_sending and not all(each.has_pipeline for each in self._supervisors)

    @property
    def unrecorded(self) -> int:
        return sum(each.recorder.unrecorded for each in self._supervisors)

    def must_reopen(self, error: Exception) -> bool:
        """Whether what ended its `run` came of a migration, and is no fault."""
        may_be_ddl = isinstance(error, apsw.SQLError | apsw.ConstraintError)
        return isinstance(error, Outdated) or (may_be_ddl and self.database.schema.has_seen_ddl())

    def finish(self) -> None:
        """Send no more, and have `run` return once all is marked, however long that takes."""
        self._ending.set()

    def stop(self) -> None:
        """As `finish`, but within the time for draining."""
        self._is_stopped = True
        self._ending.set()

    def abort(self, error: Exception) -> None:
        """Have `run` raise it, and wait for no acks."""
        self._error = error
        self.stop()

    async def run(self, watching: AbstractContextManager[list[Job]], upkeep_after_s: float) -> None:
        """Serve the database, with those jobs too, until told to end. Then write the outcomes."""
        clock, deadline = asyncio.get_running_loop().time, 0.0
        async with alongside(*(each.recorder.run() for each in self._supervisors)):
            try:
                with watching as more:
                    jobs = [*more, *self._jobs]
                    at_once = (job.run() for job in jobs if not job.upkeep)
                    async with alongside(self._use_broker(), *at_once) as tasks:
                        tasks.on_demand(partial(self._keep_up, jobs), upkeep_after_s)()
                        await self._ending.wait()
                        if self._error:
                            raise self._error
                        deadline = clock() + self._shared.settings.drain_timeout_s
                        await self._drain(deadline)
            except Exception:
                await self._record_acks(0)
                raise
            self.database.end_reading()
            while self.unrecorded and not self._is_stopped:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_LOOK_FOR_STOP_S):
                        await self.flush()
            # Another database may be waiting for the slot of one that is locked.
            is_locked = self._name and self.database.cannot_write.cause
            await self._record_acks(0 if is_locked else deadline)

    async def run_once(self, jobs: Iterable[Job], connect: Connect) -> int:
        """Try each row that is due now. Returns how many of those are not published."""
        recorders = (each.recorder.run() for each in self._supervisors)
        async with alongside(*recorders, *(job.run() for job in jobs)):
            for feature in self._features:
                await feature.before_once()
            for supervisor in self._supervisors:
                await supervisor.rewind()
            conn, at_ms = self.database.conn, now_ms()
            found = {each: conn.execute(each.source.top).get for each in self._supervisors}
            tops = {each: START if top is None else top for each, top in found.items()}
            try:
                async with connect() as broker:
                    await self._send_once(broker, tops)
            except LinkLost as lost:
                await self.flush()
                await self._record_outage(Outage(str(lost), 0))
                await self.flush()
                raise
        for source in (each.source for each in self._supervisors if each.source.stopped):
            raise ConfigError(f"source {source.name} is stopped: {source.stopped}")
        due = f"id <= :top AND {IS_DUE}"
        return sum(
            each.recorder.deaths + each.source.count(conn, "pending", due, top=top, now_ms=at_ms)
            for each, top in tops.items()
            if not is_paused(conn)
        )

    async def flush(self) -> None:
        for supervisor in self._supervisors:
            await supervisor.recorder.flush()

    async def _record_acks(self, deadline: float) -> None:
        """Even past the deadline, a moment to write down those at hand saves repeating them."""
        if self.unrecorded:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(max(deadline, asyncio.get_running_loop().time() + 1)):
                    await self.flush()
        if unrecorded := self.unrecorded:
            log.warning("stopped with outcomes unwritten; those rows will repeat", rows=unrecorded)

    async def _keep_up(self, jobs: list[Job]) -> None:
        if self._name is None and not isinstance(self._shared.connector.latest, Outage):
            # The first check would wait behind its reads of a long backlog.
            with suppress(TimeoutError):
                async with asyncio.timeout(_FIRST_CHECK_S):
                    await self._checked.wait()
        self._upkeep.fire()
        await all_of(*(job.run() for job in jobs if job.upkeep))

    async def _drain(self, deadline: float) -> None:
        for supervisor in self._supervisors:
            supervisor.stop()
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                if self.connected_to:
                    await self._disconnected.wait()
        if any(supervisor.in_flight for supervisor in self._supervisors):
            log.warning("stopped before the broker had answered; some rows may repeat")

    async def _use_broker(self) -> None:
        connector = self._shared.connector
        while True:
            attempt, tries = connector.latest, connector.tried.count
            try:
                if isinstance(attempt, Outage):
                    await self._record_outage(attempt)
                elif attempt:
                    await self._send(attempt)
            except LinkLost:
                assert isinstance(attempt, Broker)
                attempt.link.lost()
            finally:
                self.connected_to = None
            # After an error of the database nobody waits for this, and the error ends `run`.
            self._disconnected.set()
            await connector.tried.since(tries)

    async def _send(self, broker: Broker) -> None:
        async with alongside(broker.link.wait_until_lost()) as tasks:
            for feature in self._features:
                await feature.on_connect(broker)
            self._disconnected.clear()
            self._checked.set()
            self.connected_to = broker.link.server.url
            run_features = tasks.on_demand(
                lambda: all_of(*(feature.run_connected(broker) for feature in self._features))
            )
            tasks.enter(self._upkeep.calling(run_features))
            if self._upkeep.count:
                run_features()
            await all_of(*(each.send(broker) for each in self._supervisors))

    async def _send_once(self, broker: Broker, tops: dict[Supervisor, int]) -> None:
        for feature in self._features:
            await feature.on_connect(broker)
        for supervisor, top in tops.items():
            await supervisor.send(broker, top)
        await self.flush()
        own = self._supervisors[0]
        while any([await feature.more_once() for feature in self._features]):
            tops[own] = self.database.conn.execute(own.source.top).get or START
            await own.send(broker, tops[own])
            await self.flush()
        for job in self._jobs:
            if job.once:
                await job.work()
        for feature in self._features:
            await feature.run_once(broker)

    async def _record_outage(self, outage: Outage) -> None:
        for supervisor in self._supervisors:
            await supervisor.record_outage(outage)
