"""The databases of a process: finding those that match, and telling each what happens to its file.

File events do this at once. A scan of all the patterns has the last word, and is all there is where
there are no events.
"""

import asyncio
import errno
import os
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from contextvars import Context, copy_context
from dataclasses import replace
from pathlib import Path
from typing import Generic, TypeVar

from relay.daemon.managed import ManagedDatabase, State
from relay.daemon.slots import Slots
from relay.files import stranded
from relay.files.changes import Change, FileWatch
from relay.files.globs import MOST_DATABASES, Found, Globs, Refusal, is_fit_name
from relay.files.identity import real_path, stamp
from relay.jobs import Job, Signal, alongside
from relay.logs import log

M = TypeVar("M", bound=ManagedDatabase)

#: In case an event is missed.
_SAFETY_NET_S = 60.0
_LEFTOVER_AFTER_S = 2.0
_SCAN_GAP_S = 0.1
_SCAN_SHARE = 0.2
# Events that come closer than this are taken in groups, which spares the application the wake-ups.
_EVENT_GAP_S = 0.001
_CLOCK_STEP_S = 0.25
_OUR_OWN = ("-shm", "-relay.lock", "-journal", "-relay.status")
_FOLDERS_AT_ONCE = 200
_QUEUED_AT_START = 512


class DatabaseSet(Generic[M]):
    #: While it runs, for the databases' timers, which would otherwise keep one each.
    context: Context

    def __init__(
        self,
        where: Path | Globs,
        make: Callable[["DatabaseSet[M]", str | None, Path], M],
        slots: Slots,
        poll_s: float,
        waiting_events: tuple[str, str],
    ) -> None:
        """`waiting_events` are logged when the one database's tables are unfit, and fit again."""
        self.slots, self.waiting_events = slots, waiting_events
        self._make, self._poll_s = make, poll_s
        self._globs = where if isinstance(where, Globs) else Globs(())
        #: That of --db.
        self.only = make(self, None, where) if isinstance(where, Path) else None
        #: By name, which is empty for that of --db. Any thread may copy its values.
        self.databases: dict[str, M] = {"": self.only} if self.only else {}
        self.refused: Sequence[Refusal] = ()
        self.is_running = False
        #: Set after the first scan, or when the one database is open or waits.
        self.is_ready = asyncio.Event()
        #: Set when the process is to end.
        self.is_over = asyncio.Event()
        self._fatal: Exception | None = None
        #: The tasks of dropped databases, until they have closed them.
        self._parting: set[asyncio.Task[None]] = set()
        #: Found by the first scan, and not yet woken for that.
        self._unseen: deque[M] = deque()
        self._by_path: dict[str, M] = {}
        #: When each leftover was first seen.
        self._left_at_s: dict[str, float] = {}
        self._watch: FileWatch | None = None
        self._is_blind = self._has_said_blind = self._must_compare = False
        self._stirred = Signal()
        self._read_at_s = self._compared_at_s = time.monotonic()
        self._clock_offset_s = time.time() - time.monotonic()
        self._resting: asyncio.TimerHandle | None = None
        #: What events have shown since the present scan began, which that may have missed.
        self._just_found: set[str] = set()
        #: What the last scan found, if it was all plain, and the count of `_stirred` before it.
        self._plain: tuple[Found, int] | None = None

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """All have been found when the block begins, and are closed when it ends."""
        async with AsyncExitStack() as stack:
            try:
                self._watch = stack.enter_context(closing(FileWatch()))
            except OSError as error:
                self._go_blind(error)
            else:
                self._listen()
                stack.callback(self._stop_listening)
            stack.push_async_callback(self._close_all)
            self.is_running, self.context = True, copy_context()
            if self.only:
                self.only.wake()
            else:
                await self._scan()
                scans = Job(self._scan, after=self._stirred, gap_s=_SCAN_GAP_S, share=_SCAN_SHARE)
                await stack.enter_async_context(alongside(scans.run()))
                self.is_ready.set()
            yield
        if self._fatal:
            raise self._fatal

    def find_once(self) -> None:
        """In place of `running`, for a caller that visits each by itself."""
        if not self.only:
            found = self._globs.scan()
            found.require_within_limit()
            self.refused = found.faults()
            for name, path in found.databases.items():
                self._add(name, path)

    def abort(self, error: Exception) -> None:
        self._fatal = error
        self.is_over.set()

    def check_clock(self) -> None:
        """Timers run on monotonic time, and stored times do not. Call it now and then."""
        offset_s = time.time() - time.monotonic()
        if abs(offset_s - self._clock_offset_s) > _CLOCK_STEP_S:
            self._clock_offset_s = offset_s
            for database in self.databases.values():
                database.clock_stepped()

    def watch_files(self, database: M, files: Iterable[Path]) -> None:
        """For that of --db. Its folder is not watched, as others may write much there."""
        paths = [real_path(file) for file in files]
        self._by_path |= dict.fromkeys((path.removesuffix("-wal") for path in paths), database)
        for path in paths:
            self._add_watch(path, is_file=True)
        database.has_events = self._watch is not None and all(p in self._watch for p in paths)

    def wake_next_unseen(self) -> None:
        """Each visit calls it as it ends, so that a start makes no ten thousand tasks at once."""
        while self._unseen:
            if (database := self._unseen.popleft()).state is State.IDLE:
                database.wake()
                return

    def rest(self, seconds: float) -> None:
        """Leave the events unread for so long."""
        if self._watch:
            self._stop_listening()
            self._resting = asyncio.get_running_loop().call_later(seconds, self._listen)

    @property
    def has_unread(self) -> bool:
        """Whether a file may have changed since `read_events`."""
        return self._watch is None or self._watch.wait(0)

    def read_events(self) -> None:
        for change, path in self._watch.read(ignored=_OUR_OWN) if self._watch else ():
            is_wal, database = path.endswith("-wal"), self._by_path.get(path.removesuffix("-wal"))
            if change is Change.WRITTEN:
                if database:
                    database.written(is_wal=is_wal)
            elif change is Change.CLOSED:
                if database and not is_wal:
                    database.closed()
            elif self.only:
                self.only.moved()
            elif change is Change.UNKNOWN:
                self._must_compare = True
                self._stirred.fire()
            elif path in self._left_at_s or path.endswith(stranded.SUFFIX):
                self._stirred.fire()
            elif not is_wal:
                self._on_move(path, has_come=change is Change.CAME)

    async def _close_all(self) -> None:
        self.is_running = False
        for database in self.databases.values():
            database.stop()
        tasks = (each.task for each in self.databases.values() if each.task)
        await asyncio.gather(*tasks, *self._parting)

    async def _scan(self) -> float:
        """Returns the seconds until the next is due."""
        if await self._is_unchanged():
            return _SAFETY_NET_S
        self._just_found.clear()
        stirs = self._stirred.count
        is_first = not self.is_ready.is_set()
        serving = {name: database.path for name, database in self.databases.items()}
        found, real_paths = await asyncio.to_thread(self._find, serving, is_first)
        if is_first:
            found.require_within_limit()
        folders = found.folders | {os.path.dirname(path) for path in real_paths.values()}
        self._is_blind = self._watch is None
        newly_watched = await self._watch_only(folders)
        for name, database in list(self.databases.items()):
            if found.databases.get(name) != database.path and name not in self._just_found:
                self._drop(name)
        for name, path in found.databases.items():
            is_new = name not in self.databases
            database = self._add(name, path) if is_new else self.databases[name]
            self._place(database, real_paths.get(name) or str(path))
            if is_first:
                self._unseen.append(database)
            elif is_new or (newly_watched and os.path.dirname(database.real_path) in newly_watched):
                database.wake(urgent=is_new)
        for _ in range(_QUEUED_AT_START * is_first):
            self.wake_next_unseen()
        self._refuse(found)
        is_plain = not (self._is_blind or found.links or found.faults())
        self._plain = (found, stirs) if is_plain else None
        await self._compare_stamps()
        # What came into a folder between its listing and its watch has made no event.
        if newly_watched:
            self._stirred.fire()
        if self._left_at_s.keys() - {each.name for each in self.refused}:
            return _LEFTOVER_AFTER_S
        return self._poll_s if self._is_blind else _SAFETY_NET_S

    async def _is_unchanged(self) -> bool:
        """With no event since the last scan, a look at the names and the stamps will do."""
        if not self._plain or self._plain[1] != self._stirred.count or await self._compare_stamps():
            return False
        return await asyncio.to_thread(self._globs.lists_only, self._plain[0])

    def _find(self, serving: dict[str, Path], is_first: bool) -> tuple[Found, dict[str, str]]:
        """With the target of each that is a symbolic link."""
        found = self._globs.scan(serving)
        if is_first:
            # Those that were written last are the likeliest to have work waiting.
            found = replace(found, databases=dict(sorted(found.databases.items(), key=_age)))
        links = found.links & found.databases.keys()
        return found, {name: os.path.realpath(found.databases[name]) for name in links}

    async def _compare_stamps(self) -> bool:
        """Wake those that have changed, and say whether any has."""
        now_s = time.monotonic()
        everything = self._must_compare or now_s - self._compared_at_s >= _SAFETY_NET_S
        if everything:
            self._must_compare, self._compared_at_s = False, now_s
        closed = [
            each
            for each in self.databases.values()
            if each.state is State.IDLE and (everything or not each.has_events)
        ]
        for database in (changed := await asyncio.to_thread(_changed, closed)):
            database.wake(urgent=not database.has_events)
        return bool(changed)

    async def _watch_only(self, folders: set[str]) -> set[str]:
        """Returns those that were not watched before."""
        added = set()
        if self._watch:
            self._watch.keep_only(folders | self._just_found)
            for number, folder in enumerate(folders, 1):
                if self._add_watch(folder):
                    added.add(folder)
                if number % _FOLDERS_AT_ONCE == 0:
                    await asyncio.sleep(0)
        return added

    def _add_watch(self, path: str, *, is_file: bool = False) -> bool:
        try:
            return self._watch is not None and self._watch.add(path, is_file)
        except OSError as error:
            self._go_blind(error)
            return False

    def _go_blind(self, error: OSError) -> None:
        self._is_blind = True
        if not self._has_said_blind:
            self._has_said_blind, cause = True, str(error)
            if error.errno == errno.ENOSPC:
                cause = "inotify has no more watches; raise fs.inotify.max_user_watches"
            log.warning("no file events, so polling", cause=cause)

    def _add(self, name: str, path: Path) -> M:
        self.databases[name] = self._by_path[str(path)] = self._make(self, name, path)
        return self.databases[name]

    def _place(self, database: M, real: str) -> None:
        if real != database.real_path:
            self._unplace(database)
            database.real_path = real
            self._by_path[real] = self._by_path[str(database.path)] = database
        database.has_events = self._watch is not None and os.path.dirname(real) in self._watch

    def _unplace(self, database: M) -> None:
        for path in str(database.path), database.real_path:
            if self._by_path.get(path) is database:
                del self._by_path[path]

    def _drop(self, name: str) -> None:
        database = self.databases.pop(name)
        self._unplace(database)
        database.stop()
        log.info("no longer serving a database", database=name)

        async def part() -> None:
            if database.task:
                await database.task
            await asyncio.to_thread(database.forget)

        self._parting.add(task := asyncio.create_task(part()))
        task.add_done_callback(self._parting.discard)

    def _refuse(self, found: Found) -> None:
        # A WAL is often moved or deleted just after its database, which is no fault.
        now_s = time.monotonic()
        self._left_at_s = {path: self._left_at_s.get(path, now_s) for path in found.leftovers}
        lasting = [p for p, at_s in self._left_at_s.items() if now_s - at_s >= _LEFTOVER_AFTER_S]
        before, self.refused = set(self.refused), found.faults(lasting)
        for cause, name in {r.cause: r.name for r in self.refused if r not in before}.items():
            log.warning("cannot serve a database", database=name, cause=cause)

    def _listen(self) -> None:
        assert self._watch is not None
        asyncio.get_running_loop().add_reader(self._watch.fd, self._on_readable)

    def _stop_listening(self) -> None:
        assert self._watch is not None
        asyncio.get_running_loop().remove_reader(self._watch.fd)
        if self._resting:
            self._resting.cancel()

    def _on_readable(self) -> None:
        self.read_events()
        before_s, self._read_at_s = self._read_at_s, time.monotonic()
        # The one database of --db sets its own pace.
        if self._read_at_s - before_s < _EVENT_GAP_S and not self.only:
            self.rest(2 * _EVENT_GAP_S)

    def _on_move(self, text: str, *, has_come: bool) -> None:
        """A scan of thousands takes a while, so a database that is plainly new is served now."""
        path = Path(text)
        if database := self._by_path.get(text):
            database.moved()
        elif (name := self._globs.name_of(path)) is not None:
            if has_come and self._is_plainly_new(name, path):
                self._just_found.add(name)
                self._place(database := self._add(name, path), text)
                database.moved()
        elif not self._globs.leads_through(path):
            return
        elif has_come and self._add_watch(text):
            self._just_found.add(text)
            with suppress(OSError):
                for entry in os.listdir(text)[:_FOLDERS_AT_ONCE]:
                    self._on_move(os.path.join(text, entry), has_come=True)
        self._stirred.fire()

    def _is_plainly_new(self, name: str, path: Path) -> bool:
        is_free = name not in self.databases and all(each.name != name for each in self.refused)
        has_room = len(self.databases) < MOST_DATABASES
        is_file = os.path.isfile(path) and not os.path.islink(path)
        return is_free and has_room and is_fit_name(name) and is_file


def _age(database: tuple[str, Path]) -> int:
    return -found.written_ns if (found := stamp(real_path(database[1]))) else 0


def _changed(databases: list[M]) -> list[M]:
    return [each for each in databases if each.stamp is None or stamp(each.real_path) != each.stamp]
