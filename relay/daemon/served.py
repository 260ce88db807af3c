"""What the daemon does with each database: probe it, serve it while it has work, and close it."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import apsw

from relay.clock import now_ms
from relay.daemon.commits import CommitWatcher
from relay.daemon.discovery import DatabaseSet
from relay.daemon.fast_path import FastPath, GiveUp
from relay.daemon.managed import PASSING, WHILE_LOCKED, Event, ManagedDatabase, State, Taken
from relay.daemon.open_database import Connect, OpenDatabase
from relay.daemon.opening import Opening
from relay.daemon.probe import Findings, Prober
from relay.daemon.shared import Shared
from relay.daemon.turn import QUIET_S, Turn
from relay.files.changes import BLIND_POLL_S
from relay.files.identity import stamp
from relay.files.lock import ActiveLock
from relay.jobs import Job
from relay.logs import log
from relay.pipeline.reader import Stale
from relay.schema import drift
from relay.sources.store import Store
from relay.sqlite.pool import in_thread
from relay.status.failures import problem_of
from relay.status.model import IDLE, Database, Standing

#: How long it stays open with nothing to do, if it was open just before.
_LINGER_S = 2.0
#: After so many probes, each within a second of the last, it is cheaper to keep it open.
_RESTLESS_PROBES = 6
#: The first rows go before any upkeep. An opening for a few rows leaves that to the next probe.
_UPKEEP_AFTER_S, _BRIEF_OPENING_S = 0.1, 1.0
#: The time that a migration gets to finish, before the relay puts back a missing index.
_REOPEN_AFTER_S = 0.5
_SHORT_WAL_BYTES = 8 * 1024 * 1024
_FILES_GAP_S, _FILES_EVERY_S = 0.1, 10.0


class ServedDatabase(ManagedDatabase):
    __slots__ = (
        *("_shared", "lock", "opened", "_turn", "_watcher", "_prober", "_status", "_has_work"),
        *("_needs_broker", "_is_light", "_closed_s", "at_rest"),
    )

    def __init__(
        self, shared: Shared, owner: DatabaseSet[Any], name: str | None, path: Path
    ) -> None:
        super().__init__(owner, name, path)
        self._shared, self._slots = shared, (owner.slots, shared.starts)
        store = shared.settings.store
        #: That of --db, which is kept between visits.
        self.lock = store.lock() if isinstance(store, Store) else None
        self.opened: OpenDatabase | None = None
        self._turn: Turn | FastPath | None = None
        self._watcher: CommitWatcher | None = None
        self._prober = Prober()
        self._status = IDLE
        self._has_work = True
        self._needs_broker = False
        #: Whether a probe is likely to be quick, as no visit has left a row pending or dead.
        self._is_light = True
        self._closed_s = -math.inf
        #: What is `shown` between visits. To work that out for thousands is most of a snapshot.
        self.at_rest: Database | None = None

    @property
    def shown(self) -> Database:
        """Any thread may ask."""
        name, error = self.name or "", self.error
        if opened := self.opened:
            return Database(name, self.path, Standing.OPEN, opened.status.current)
        if isinstance(error, Taken):
            return Database(name, self.path, Standing.STANDBY)
        if error:
            # One that cannot be read is left out of the counts, as it is in `relay status`.
            status = IDLE if (problem := problem_of(error)).voids_counts else self._status
            return Database(name, self.path, Standing.FAILED, status, problem)
        is_waiting = self._has_work or self._failures or self.state is State.QUEUED
        standing = Standing.WAITING if is_waiting else Standing.IDLE
        return Database(name, self.path, standing, self._status)

    def broker_changed(self) -> None:
        """What the broker refused, another connection may take."""
        self._prober.forget_rows()
        # A visit's last look may have found no broker, and not have said so yet.
        is_visited = self.state in (State.PROBING, State.OPEN)
        if self._shared.broker and (self._needs_broker or is_visited):
            self.wake()

    def closed(self) -> None:
        if self._turn:
            self._turn.empty_wal_if_left()

    def moved(self) -> None:
        if self._turn:
            self._turn.moved()
        elif self.opened:
            self.opened.database.commits.fire()
        super().moved()

    def forget(self) -> None:
        """Leave nothing of a database that is gone."""
        if not self.path.exists():
            ActiveLock(self.path).remove()

    async def run_once(self, connect: Connect) -> int:
        """Returns how many of the rows that were due are not published."""

        def begin(opening: Opening) -> OpenDatabase | None:
            opening.connect(self.lock)
            if self.name and not opening.probe(self._prober).is_due:
                states = opening.read_status(IDLE).sources.values()
                if not any(each.stopped for each in states):
                    return None
            return opening.open(IDLE)

        async with self._opening() as opening:
            if opened := await in_thread(self._shared.opening, begin, opening):
                with self._watching(opened, is_hinted=False) as jobs:
                    return await opened.run_once(jobs, connect)
        return 0

    def _on(self, event: Event) -> None:
        super()._on(event)
        self._shared.changed.fire()
        self.at_rest = self.shown if self.state is State.IDLE else None

    def _hint(self) -> None:
        if self._watcher:
            self._watcher.hint()

    def _release(self) -> None:
        if self.opened:
            self.opened.stop()

    @asynccontextmanager
    async def _opening(self) -> AsyncIterator[Opening]:
        """Do not cancel the task meanwhile."""
        opening = Opening(self._shared, self.name, self.path, self.memory)
        try:
            yield opening
        except Exception as error:
            opening.failed(error)
            raise
        finally:
            if opening.opened:
                await opening.opened.database.emptied()
            if not opening.is_closed and not opening.opened and opening.is_quick_to_close:
                opening.close()
            elif not opening.is_closed:
                await in_thread(self._shared.pool, opening.close)

    async def _visit(self, *, urgent: bool) -> tuple[float, bool]:
        shared, slots = self._shared, self._owner.slots
        is_restless = self._visits >= _RESTLESS_PROBES and slots.free > slots.count // 2
        is_light, self._is_light = self._is_light and self._visits < _RESTLESS_PROBES, False
        async with self._opening() as opening:
            begun: tuple[Findings | None, bool] | None = None
            if is_light and self.name and self.has_events:
                try:
                    begun = await self._try_fast_path(opening, urgent)
                except (GiveUp, Stale, apsw.Error, *PASSING) as error:
                    self._has_work, self._is_light = True, isinstance(error, PASSING)
                    return 0.0, True
            begin = partial(in_thread, shared.opening, self._begin, opening, urgent, is_restless)
            found, is_settled = begun or await begin()
            if opening.opened:
                if not await self._serve(opening, opening.opened, found, is_hinted=not is_settled):
                    return 0.0, False
                await opening.opened.database.emptied()
                self._owner.read_events()
                self._is_changed = False
                found, is_settled = await in_thread(shared.pool, self._end, opening)
        assert found is not None
        self._is_light = not (self._status.sources or opening.store.mappings)
        # With events it is only a safety net, so one that a write may not change will do.
        if opening.stamp and (self.has_events or not opening.stamp.is_fresh):
            self.stamp = opening.stamp
        self._has_work = found.is_due or found.awaits_broker
        self._needs_broker = found.awaits_broker or found.rows is not None
        self._slots = (*[shared.backlogs] * found.is_backlog, slots, shared.starts)
        wait_s = 0.0 if found.is_due else max(0.001, (found.due_ms - now_ms()) / 1000)
        if not is_settled:
            wait_s = min(wait_s, WHILE_LOCKED.delay_s(self._visits))
        # Those that come back for more, or for rows that are stuck, give way to new work.
        if found.is_backlog and not opening.opened and found.is_due:
            return wait_s, urgent
        return wait_s, is_settled and not found.is_backlog and (found.is_due or not found.rows)

    async def _try_fast_path(self, opening: Opening, urgent: bool) -> tuple[Findings, bool] | None:
        """The last findings, and whether they are settled. None leaves the work to `_begin`."""
        # Thousands may be woken at once, and those with no rows would never let the loop turn.
        async with nullcontext() if urgent else self._shared.unhurried:
            await asyncio.sleep(0)
        if not self.memory:
            # The first to open it after a crash reads all of its WAL.
            if not (before := stamp(self.real_path)) or before.wal_size > _SHORT_WAL_BYTES:
                return None
            first = opening.probe_at_rest(before, self._prober, self._status)
            if first and not first[0].is_due:
                found, self._status = first
                return found, True
        with opening.on_the_loop():
            self._turn = path = FastPath(self._shared, opening)
            try:
                if opening.store.mappings or not await path.is_settled():
                    return None
                found, is_settled = opening.probe(self._prober), True
                if found.is_due:
                    if not (opening.checked.is_prepared and path.may_send(found)):
                        return None
                    if acks := await path.send(found):
                        live = replace(self._status.live, published_at_ms=now_ms())
                        self._status = replace(self._status, live=live)
                        self._shared.viewers().count(self.name, acks)
                        self._prober.finished(found, has_sent=True)
                    self._owner.read_events()
                    self._is_changed = False
                    is_settled, found = opening.is_settled(), opening.probe(self._prober)
                self._status = opening.read_status(self._status)
                return found, is_settled
            finally:
                self._turn = None

    def _begin(self, opening: Opening, urgent: bool, keep: bool) -> tuple[Findings | None, bool]:
        """It leaves the database either open or closed. With whether the probe was settled."""
        if not opening.guard:
            opening.connect(self.lock)
        if self.name is None:
            opening.open(self._status)
            return None, True
        found, is_settled = opening.probe(self._prober), True
        if not found.is_due:
            version = opening.conn.data_version()
            is_settled = opening.is_settled() and opening.conn.data_version() == version
        # A commit that is under way shows soonest to a database that is open.
        wants_to_open = found.is_due or keep or (urgent and not is_settled)
        if wants_to_open and (not found.is_backlog or self._shared.backlogs in self._slots):
            try:
                opening.open(self._status)
            except apsw.BusyError:
                # It cannot be given its identity while it is locked, and its rows must still count.
                self._status = opening.read_status(self._status)
                raise
        else:
            self._status = opening.read_status(self._status)
            opening.close()
        return found, is_settled

    def _end(self, opening: Opening) -> tuple[Findings, bool]:
        is_settled, found = opening.is_settled(), opening.probe(self._prober)
        self._status = opening.read_status(self._status)
        opening.close()
        return found, is_settled

    async def _serve(
        self, opening: Opening, opened: OpenDatabase, found: Findings | None, *, is_hinted: bool
    ) -> bool:
        """False if it must be opened anew, or is to stay closed."""
        guard, upkeep_after_s, turn = opening.guard, _UPKEEP_AFTER_S, None
        if guard and found:
            is_for_feature = found.features_ms <= found.at_ms
            is_restless = self._visits >= _RESTLESS_PROBES or time.monotonic() - self._closed_s < 1
            lingers = is_restless and not self._shared.starts.is_wanted
            linger_s = _LINGER_S if lingers else QUIET_S * is_for_feature
            has_started = partial(self._shared.starts.release, self)
            turn = Turn(opened, guard, linger_s, self._gives_way, has_started)
            if is_for_feature or found.is_backlog:
                upkeep_after_s = 0.0
            elif not linger_s:
                upkeep_after_s = _BRIEF_OPENING_S
        self.opened, self._turn = opened, turn
        self._opened(*opening.files)
        try:
            with turn.running() if turn else nullcontext():
                # The application may have closed it during the probe.
                self.closed()
                await opened.run(self._watching(opened, is_hinted), upkeep_after_s)
            if found and turn and turn.is_finished:
                self._prober.finished(found, has_sent=turn.has_sent)
        except Exception as error:
            if guard and guard.has_moved:
                return False
            if not opened.must_reopen(error):
                raise
            tell = log.debug if self.name else log.info
            tell("opening the database again", cause=getattr(error, "cause", str(error)))
            if drift.find(opened.database.conn):
                self._not_before_s = time.monotonic() + _REOPEN_AFTER_S
            return False
        finally:
            self._status, self._has_work = opened.status.current, True
            self.opened = self._turn = None
            self._closed_s = time.monotonic()
        return self.state is State.OPEN and not (guard and guard.has_moved)

    @contextmanager
    def _watching(self, opened: OpenDatabase, is_hinted: bool) -> Iterator[list[Job]]:
        database, has_events = opened.database, self.has_events
        poll_s = min(
            self._shared.settings.poll_interval_s, math.inf if has_events else BLIND_POLL_S
        )
        files_s = _FILES_EVERY_S if has_events else 1.0
        self._watcher = watcher = CommitWatcher(database, None if self.name else self._owner)
        try:
            watcher.start(is_hinted=is_hinted)
            with database.commits.calling(self._shared.changed.fire):
                yield [
                    Job(watcher.poll, poll_s, upkeep=has_events),
                    Job(database.check_files, files_s, database.commits, _FILES_GAP_S, upkeep=True),
                ]
        finally:
            self._watcher = None
            watcher.close()
