"""The daemon's three connections: quick reads on the loop, and slow reads and writes off it.

Quick reads stay on the loop because apsw gives up the interpreter for every row, and a thread would
wait to get it back each time.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import cached_property, partial
from itertools import count, islice
from pathlib import Path
from typing import TypeVar

import apsw

from relay.backoff import Backoff
from relay.counters import Counters
from relay.files.identity import DatabaseFile
from relay.files.names import refuse_second_name
from relay.jobs import Signal
from relay.logs import Alarm
from relay.pipeline.wal_sync import WalSync
from relay.schema.drift import require_sound
from relay.schema.watch import SchemaWatch
from relay.sqlite.checkpoints import Checkpoints
from relay.sqlite.pool import Lane
from relay.sqlite.steps import Plan, rest_s
from relay.sqlite.transaction import snapshot, transaction

T = TypeVar("T")
Work = Callable[[apsw.Connection], T]

# SQLite's own busy handler backs off to 100 ms, and would seldom find the gap between the
# transactions of an application that writes flat out.
_BUSY_PAUSE_S = 0.0005
_BUSY_PATIENCE_S = 1.0
# A thread that is shared does the rest of its waiting on the loop.
_SHARED_BUSY_PATIENCE_S = 0.002
_LONGEST_BUSY_REST_S = 0.25
# Between these shares of writes that wait for the lock, the relay gives way more and more.
_CALM, _CROWDED = 0.4, 0.8
_SHARED_CACHE_KIB = 256
_AFTER_DISK_ERROR = Backoff(first_s=0.25, cap_s=1.0)


class Database:
    def __init__(
        self,
        connect: Callable[[], apsw.Connection],
        files: Sequence[Path],
        counters: Counters,
        pool: Executor | None = None,
        sound: apsw.Connection | None = None,
    ) -> None:
        """The files must stay in place for as long as it is open. The first is the application's.

        Given a pool that it shares, it has no threads of its own, and must be `emptied` to close.
        `sound` is a connection on which the tables have just been checked. The caller closes it.
        """
        self.counters = counters
        #: Fires after commits, the daemon's own included, while a `CommitWatcher` runs.
        self.commits = Signal()
        #: Fires when a pipeline has sent all that it can, and has its answers.
        self.idle = Signal()
        self.cannot_write = Alarm("cannot write the database", "writing the database again")
        #: Has the sources fit their SQL to their tables. Its value changes with any DDL.
        self.refit: Callable[[], object] = lambda: None
        self.checkpoint: Work[object] = lambda conn: conn.wal_checkpoint("main")
        #: From 0 to 1: the share of its recent writes that had to wait for the lock.
        self._contention = 0.0
        self._busy_since_s = 0.0
        self._busy_patience_s = _SHARED_BUSY_PATIENCE_S if pool else _BUSY_PATIENCE_S
        self._connect, self._is_shared = connect, pool is not None
        self._sound = sound
        self._spare: apsw.Connection | None = None
        with ExitStack() as stack:
            self._connections = stack.enter_context(ExitStack())
            #: For reads on the loop that take a millisecond or so. End each before awaiting.
            self.conn = self._tuned(sound or self._connections.enter_context(closing(connect())))
            self.file = DatabaseFile(*files)
            self.wal_sync = WalSync(self.file.wal)
            self.schema = SchemaWatch(self.conn)
            if not sound:
                require_sound(self.conn)
            self._pragmas = [f"PRAGMA {name}.data_version" for name in self.schema.names]
            readers = pool or stack.enter_context(ThreadPoolExecutor(1, "reader"))
            self._reader = Lane(readers)
            self._writer = Lane(pool or stack.enter_context(ThreadPoolExecutor(1, "writer")))
            elsewhere = None if pool else (readers, self._reading)
            self._checkpoints = Checkpoints(lambda c: self.checkpoint(c), elsewhere)
            if not sound:
                self.writing  # noqa: B018
            self._resources = stack.pop_all()

    def close(self) -> None:
        self._resources.close()

    @cached_property
    def writing(self) -> apsw.Connection:
        """Others use it through `write`, or while no thread does."""
        conn = self._spare or self._open()
        conn.set_busy_handler(self._wait_for_lock)
        self._checkpoints.follow(conn)
        return conn

    def end_reading(self) -> None:
        """The loop is done with `conn`, so an opening with one write needs no second connection."""
        self._spare = self._sound

    @property
    def is_busy(self) -> bool:
        return self._reader.is_busy or self._writer.is_busy

    def pause_s(self, least_s: float, most_s: float) -> float:
        """How long to gather work, which is longest beside an application that writes flat out."""
        pressure = (self._contention - _CALM) / (_CROWDED - _CALM)
        return least_s + (most_s - least_s) * max(0.0, min(1.0, pressure))

    async def emptied(self) -> None:
        """Return when no thread is using a connection."""
        await self._reader.emptied()
        await self._writer.emptied()

    async def beside_writes(self, work: Work[T]) -> T:
        """Run `work` on the connection that writes, in a thread and in no transaction."""
        return await self._writer.run(lambda: work(self.writing))

    def data_versions(self) -> list[int]:
        """They change with any commit, the daemon's own included."""
        return [self.conn.execute(pragma).get for pragma in self._pragmas]

    async def sync(self) -> None:
        """Make every commit that has been read so far survive a power cut."""
        await self.wal_sync.through(self.data_versions())

    async def check_files(self) -> None:
        """Raise if a file has gone or gained a name, or the relay's tables have been altered."""
        self.file.require_in_place()
        refuse_second_name(self.file.path, self.file.path.stat())
        self.schema.require_unaltered()

    async def read(self, work: Work[T]) -> T:
        """Run `work` on one snapshot, in a thread."""
        return await self._run(self._reader, partial(_read, self._reading), work)

    async def write(self, work: Work[T]) -> T:
        """Run `work` in one `BEGIN IMMEDIATE`, in a thread, however long the database refuses.

        It may run more than once. The application waits while it does, so keep it to milliseconds.
        """
        began_s = time.monotonic()
        for failures in count(1):
            try:
                result = await self._run(self._writer, self._write, work)
            except apsw.BusyError:
                cause, waited_s = (
                    "another connection is holding the write lock",
                    time.monotonic() - began_s,
                )
                if self._busy_patience_s < _BUSY_PATIENCE_S:
                    await asyncio.sleep(min(_LONGEST_BUSY_REST_S, waited_s / 10))
                    if waited_s < _BUSY_PATIENCE_S:
                        continue
            except (apsw.FullError, apsw.IOError, apsw.CantOpenError) as error:
                cause = f"{error}; free some space, or check the disk"
                await asyncio.sleep(_AFTER_DISK_ERROR.delay_s(failures))
            else:
                break
            self.cannot_write.report(cause)
            self.counters.beat()
        self.cannot_write.end()
        return result

    async def run_steps(self, planner: Callable[[apsw.Connection], Plan], event: str = "") -> None:
        """Make a long write, and count what it changes as that event. The planner reads."""
        plan = iter(planner(self._reading))
        while steps := await self.read(lambda _: list(islice(plan, 1))):
            started_s = time.monotonic()
            if step := steps[0]:
                changed = await self.write(step)
                self.counters.events[event] += changed
            await asyncio.sleep(rest_s(started_s))

    async def _run(self, lane: Lane, way: Callable[[Work[T]], T], work: Work[T]) -> T:
        """SQL that fails while the application alters its tables is tried again."""
        while True:
            version = self.refit()
            try:
                return await lane.run(way, work)
            except apsw.SQLError:
                if self.refit() == version:
                    raise

    @cached_property
    def _reading(self) -> apsw.Connection:
        """A database that is open only to send a few rows never needs it."""
        return self._open()

    def _open(self) -> apsw.Connection:
        self.file.require_in_place()
        return self._tuned(self._connections.enter_context(closing(self._connect())))

    def _tuned(self, conn: apsw.Connection) -> apsw.Connection:
        # An UPDATE of many rows keeps a statement journal, which need not touch the disk. And there
        # may be no temporary folder.
        conn.pragma("temp_store", "MEMORY")
        if self._is_shared:
            conn.pragma("cache_size", -_SHARED_CACHE_KIB)
        return conn

    def _write(self, work: Work[T]) -> T:
        self.file.require_in_place()
        busy_since_s = self._busy_since_s
        with transaction(self.writing):
            locked_at_s = time.perf_counter()
            self._contention += ((self._busy_since_s != busy_since_s) - self._contention) / 8
            result = work(self.writing)
            self.file.require_in_place()
        self.counters.held_write_lock(time.perf_counter() - locked_at_s)
        self._checkpoints.after_write()
        return result

    def _wait_for_lock(self, tries: int) -> bool:
        if tries == 0:
            self._busy_since_s = time.monotonic()
        waited_s = time.monotonic() - self._busy_since_s
        time.sleep(max(_BUSY_PAUSE_S, waited_s / 50))
        return waited_s < self._busy_patience_s


def _read(conn: apsw.Connection, work: Work[T]) -> T:
    with snapshot(conn):
        return work(conn)
