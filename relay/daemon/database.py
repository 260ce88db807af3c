"""The daemon's three connections: quick reads on the loop, and slow reads and writes off it.

Quick reads stay on the loop because apsw gives up the interpreter for every row, and a thread would
wait to get it back each time.
"""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from typing import TypeVar

import apsw

from relay.daemon.metrics import Metrics
from relay.daemon.vitals import Vitals
from relay.db.files import FileGuard
from relay.db.transaction import snapshot, transaction
from relay.outbox.store import Store

T = TypeVar("T")
Work = Callable[[apsw.Connection], T]

# SQLite's own busy handler backs off to 100 ms, and would seldom find the gap between the
# transactions of an application that writes flat out.
_BUSY_PAUSE_S = 0.0005
_BUSY_PATIENCE_S = 1.0
_RETRY_PAUSE_S = 0.5
# SQLite's own automatic checkpoint, made by hand so that it is not timed as holding the lock.
_CHECKPOINT_AT_PAGES = 1000


class Database:
    def __init__(self, store: Store, vitals: Vitals, metrics: Metrics) -> None:
        self._vitals = vitals
        self._metrics = metrics
        self._busy_since_s = 0.0
        self._wal_pages = 0
        with ExitStack() as stack:
            #: For reads on the loop that take a millisecond or so. End each before awaiting.
            self.conn = stack.enter_context(closing(store.open()))
            self._reading = stack.enter_context(closing(store.open()))
            self._writing = stack.enter_context(closing(store.open()))
            self._reader = stack.enter_context(ThreadPoolExecutor(1, "reader"))
            self._writer = stack.enter_context(ThreadPoolExecutor(1, "writer"))
            self._writing.set_busy_handler(self._wait_for_lock)
            # An UPDATE of many rows keeps a statement journal, which need not touch the disk.
            self._writing.pragma("temp_store", "MEMORY")
            self._writing.set_wal_hook(self._on_commit)
            self._guard = FileGuard(*store.open_files)
            self._resources = stack.pop_all()

    def close(self) -> None:
        self._resources.close()

    def check_files(self) -> None:
        """Raise if a file has been deleted or replaced."""
        self._guard.check()

    async def read(self, work: Work[T]) -> T:
        """Run `work` on one snapshot, in a thread."""
        return await asyncio.get_running_loop().run_in_executor(self._reader, self._read, work)

    async def write(self, work: Work[T]) -> T:
        """Run `work` in one `BEGIN IMMEDIATE`, in a thread, however long the database refuses.

        It may run more than once. The application waits while it does, so keep it to milliseconds.
        """
        loop = asyncio.get_running_loop()
        while True:
            try:
                result = await loop.run_in_executor(self._writer, self._write, work)
            except apsw.BusyError:
                cause = "another connection is holding the write lock"
            except (apsw.FullError, apsw.IOError, apsw.CantOpenError) as error:
                cause = f"{error}; free some space, or check the disk"
                await asyncio.sleep(_RETRY_PAUSE_S)
            else:
                self._vitals.cannot_write.end()
                return result
            self._vitals.cannot_write.report(cause)
            self._vitals.beat()

    def _read(self, work: Work[T]) -> T:
        with snapshot(self._reading):
            return work(self._reading)

    def _write(self, work: Work[T]) -> T:
        self._guard.check()
        with transaction(self._writing):
            locked_at_s = time.perf_counter()
            result = work(self._writing)
            self._guard.check()
        self._metrics.wrote(time.perf_counter() - locked_at_s)
        if self._wal_pages >= _CHECKPOINT_AT_PAGES:
            self._wal_pages = 0
            with suppress(apsw.Error):
                self._writing.wal_checkpoint("main", apsw.SQLITE_CHECKPOINT_PASSIVE)
        return result

    def _on_commit(self, _conn: apsw.Connection, _schema: str, wal_pages: int) -> int:
        self._wal_pages = wal_pages
        return apsw.SQLITE_OK

    def _wait_for_lock(self, tries: int) -> bool:
        if tries == 0:
            self._busy_since_s = time.monotonic()
        waited_s = time.monotonic() - self._busy_since_s
        time.sleep(max(_BUSY_PAUSE_S, waited_s / 50))
        return waited_s < _BUSY_PATIENCE_S
