"""The blocking half of a visit to a database: its lock, its connections, and the probes.

A visit hands it to a thread twice: to open, and to close. Only the fast path keeps it on the loop.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import apsw

from relay.clock import now_ms
from relay.daemon.managed import Gone, Taken
from relay.daemon.open_database import OpenDatabase
from relay.daemon.probe import Findings, Prober
from relay.daemon.shared import Shared
from relay.files.identity import DatabaseFile, Stamp, identity, stamp
from relay.files.lock import ActiveLock
from relay.files.patience import IN_SHARED_THREADS_MS, waiting_at_most
from relay.files.ranges import WAL_MODE, WAL_MODE_AT
from relay.files.wal_guard import WalGuard
from relay.outbox import eras
from relay.outbox.eras import Era, Sighting
from relay.outbox.own import OwnTable
from relay.pipeline.database import Database
from relay.pipeline.feature import LACKED, LAST_IDENTITY, Feature, Memory, Probe
from relay.pipeline.retention import Retention
from relay.schema.drift import require_sound
from relay.schema.opening import open_database, open_in_any_mode
from relay.schema.schema import inventory
from relay.sources import followers
from relay.sources.store import Store, Stores
from relay.sqlite.transaction import snapshot
from relay.status.model import DatabaseStatus
from relay.status.reading import read_status

#: Of SQLite's virtual machine, which take about a millisecond.
_QUICK_STEPS = 50_000


@dataclass(slots=True)
class Checked:
    """What holds of a database until its next DDL."""

    version: int
    parts: frozenset[str]
    features: list[Feature]
    holds: Mapping[str, str]
    #: Whether it is one of many, and has only the relay's own table, with nothing to add to it.
    is_prepared: bool


class Opening:
    #: These are set by `connect`.
    file: DatabaseFile
    store: Store
    conn: apsw.Connection
    #: And these by `probe`.
    checked: Checked
    last_probe: Probe

    def __init__(self, shared: Shared, name: str | None, path: Path, memory: Memory) -> None:
        self._shared, self._name, self._path, self._memory = shared, name, path, memory
        self._resources, self.is_closed = ExitStack(), False
        self.files: list[Path] = []
        #: For one of many.
        self.guard: WalGuard | None = None
        self._lock = ActiveLock(path)
        self.opened: OpenDatabase | None = None
        #: From before the last probe.
        self.stamp: Stamp | None = None

    def close(self) -> None:
        self.is_closed = True
        self._resources.close()

    @property
    def is_quick_to_close(self) -> bool:
        """Whether no commit is left for it to move into the file."""
        if (guard := self.guard) and guard.has_commits():
            return not (guard.has_moved or guard.is_left_with_commits())
        return self._name is not None

    @contextmanager
    def on_the_loop(self) -> Iterator[None]:
        """Connect. In the block, a lock or a long query raises an `apsw.Error` at once."""
        with waiting_at_most(0):
            self.connect(None)
        self.conn.set_progress_handler(lambda: True, _QUICK_STEPS)
        try:
            yield
        finally:
            self.conn.set_progress_handler(None)
            self.conn.set_busy_timeout(IN_SHARED_THREADS_MS)

    def probe_at_rest(
        self, before: Stamp, prober: Prober, last: DatabaseStatus
    ) -> tuple[Findings, DatabaseStatus] | None:
        """A first probe of a file that nobody has open. None if that will not do.

        It takes no lock and makes no WAL, which would be half of its cost, and leaves it closed.
        """
        self.file, given = DatabaseFile(self._path), self._shared.settings.store
        assert isinstance(given, Stores)
        if given.mappings or before.is_fresh or os.access(self.file.wal, os.F_OK):
            return None
        # A write meanwhile can cause any error. One that is real is met again by `connect`.
        with suppress(Exception), self._registered(), closing(self._lock):
            self._recall()
            with closing(open_in_any_mode(self._path, writable=True, immutable=True)) as self.conn:
                self.conn.set_progress_handler(lambda: True, _QUICK_STEPS)
                self.store = given.opened(self._path, self.conn)
                found = self.probe(prober, before), self.read_status(last)
                is_in_wal_mode = self.conn.read("main", 0, *WAL_MODE_AT)[1] == WAL_MODE
            if is_in_wal_mode and not self.store.mappings and stamp(self.file.real_path) == before:
                return found
        self._memory.clear()
        return None

    def failed(self, error: Exception) -> None:
        """The next opening takes nothing on trust."""
        self._memory.pop("schema", None)
        if self.opened and isinstance(error, apsw.CorruptError):
            self._memory["damaged"] = True

    def connect(self, lock: ActiveLock | None) -> None:
        """The one database of --db has a lock that it keeps."""
        self.file = DatabaseFile(self._path)
        given, enter = self._shared.settings.store, self._resources.enter_context
        if isinstance(given, Stores):
            self.guard = enter(self._guarded())
            if "damaged" in self._memory:
                self._require_undamaged()
            self.conn, self.store = given.open(self._path)
            enter(closing(self.conn))
            self.guard.connected()
            self._resources.callback(self.guard.hand_back, self.conn)
        elif lock and lock.acquire():
            self.store, self._lock = given, lock
            self._memory.pop("schema", None)
        else:
            raise Taken(f"another relay is active on {given.home} and is sending its rows")

    def probe(self, prober: Prober, before: Stamp | None = None) -> Findings:
        conn, shared, memory = self.conn, self._shared, self._memory
        self.stamp = before = before or stamp(self.file.real_path)
        if before is None:
            raise Gone
        at_ms = now_ms()
        with self._naming_drift(), snapshot(conn):
            self.checked = self._checked()
            features = self.checked.features
            retention = Retention(shared.settings.retention_s, self.checked.holds)
            about = self._name, memory, conn, self.store.sources(conn), retention, shared.broker
            self.last_probe = Probe(*about, at_ms)
            return prober.read(self.last_probe, features)

    def is_settled(self) -> bool:
        """A commit shows only after its last write. Having the lock proves that none is between.

        So what is probed after a yes has every commit whose file events have come.
        """
        try:
            self.conn.execute("BEGIN IMMEDIATE; ROLLBACK")
        except apsw.BusyError:
            return False
        return True

    def read_status(self, last: DatabaseStatus) -> DatabaseStatus:
        conn, holds_key = self.conn, self._shared.settings.policy.dead_holds_key
        with self._naming_drift(), snapshot(conn):
            sources, live = self.store.sources(conn), last.live.once_closed()
            parts = self._checked().parts
            return read_status(conn, sources, live, dead_holds_key=holds_key, parts=parts)

    def open(self, last: DatabaseStatus) -> OpenDatabase:
        store, shared, enter = self.store, self._shared, self._resources.enter_context
        with self._naming_drift():
            checked: Checked | None = self._memory.get("schema")
            if not (checked and checked.is_prepared):
                store.prepare(serving=True)
            # A file that lacked tables of the relay's was probed through some in memory.
            conn = self.conn if checked and not store.mappings else None
            pool = shared.pool if self.guard else None
            self.files = store.open_files
            database = Database(store.open, self.files, shared.counters, pool, conn)
            self.conn = enter(closing(database)).conn
            # DDL may have come since the probe.
            checked = self._checked(database.schema.versions[0])
            checked.is_prepared = bool(self.guard and not store.mappings)
            self.identify()
            if self.guard:
                database.checkpoint = self.guard.checkpoint
                self._resources.callback(self._hand_back, self.guard, database)
                # What was written to open it, such as its identity, is now safe from a rename.
                if self.conn.total_changes():
                    self.guard.empty_wal(database.writing)
            about = self._name, self._memory, self._lock, database, store.sources(self.conn)
            self.opened = OpenDatabase(shared, *about, checked.features, last)
            return self.opened

    def identify(self) -> None:
        """Give the database the identity under which its rows are to go."""
        if self.guard:
            followers.require_unfollowed(self._path, [OwnTable.name])
        era = eras.enter(self.conn, self._era())
        if self.guard:
            self._resources.callback(self._note, self.guard, era, Sighting.of(self.conn, era))

    def _require_undamaged(self) -> None:
        """Or the rows in front of the damage would be sent at each try, and never be marked."""
        with closing(open_database(self._path)) as conn:
            if conn.execute("PRAGMA quick_check(1)").get != "ok":
                raise apsw.CorruptError("database disk image is malformed")
        del self._memory["damaged"]

    def _checked(self, version: int | None = None) -> Checked:
        conn, known = self.conn, self._memory.get("schema")
        version = version or conn.execute("PRAGMA main.schema_version").get
        if isinstance(known, Checked) and known.version == version and conn.filename:
            return known
        require_sound(conn)
        if (era := eras.current(conn)).prefix:
            self._shared.identities.setdefault(era.prefix, self._path)
            self._note_rename(era)
        parts, missing = inventory(conn)
        features, holds, lacked = self._shared.features_for(parts)
        is_plain = self._name and not self.store.mappings and "sources" not in parts
        checked = Checked(version, parts, features, holds, bool(is_plain and not missing))
        self._memory["schema"] = checked
        self._memory.setdefault(LACKED, lacked)
        return checked

    def _note_rename(self, era: Era) -> None:
        """Or a backup from before it would pass for a copy, if no row has gone since."""
        is_renamed = self._name and era.file == self._memory["file"] and era.name != self._name
        if is_renamed and self._memory.get(LAST_IDENTITY) != era.prefix and self._lock.acquire():
            self._lock.write_note(Sighting.of(self.conn, era).encode())

    @contextmanager
    def _guarded(self) -> Iterator[WalGuard]:
        with self._registered(), closing(self._lock) as lock:
            if not lock.acquire():
                self._memory.clear()
                raise Taken("another relay is active on it; stop that one, or leave it to it")
            self._recall()
            with closing(WalGuard(self.file, lock.fileno())) as guard:
                yield guard

    @contextmanager
    def _registered(self) -> Iterator[None]:
        open_files = self._shared.open_files
        if (file := self.file.identity) is None:
            raise Gone
        if open_files.setdefault(file, self) is not self:
            raise apsw.BusyError("it is still open under another name")
        try:
            yield
        finally:
            del open_files[file]

    def _recall(self) -> None:
        """Another file that has taken the name starts with an empty memory."""
        if self._memory.get("file") != (mark := self.file.birth):
            self._memory.clear()
            self._memory["file"] = mark
            if (note := self._lock.read_note()) and (last := Sighting.decode(note)):
                self._memory[LAST_IDENTITY] = last.prefix

    @contextmanager
    def _naming_drift(self) -> Iterator[None]:
        """A migration may have dropped a table just after it was checked."""
        try:
            yield
        except apsw.SQLError:
            with closing(self.store.open()) as conn:
                require_sound(conn)
            raise

    def _era(self) -> Era:
        if self._name is None:
            return Era()
        path, mark, identities = self._path, self._memory["file"], self._shared.identities

        def claim(prefix: str) -> bool:
            # A file system's snapshot has even the inodes and birth times of its files.
            holder = identities.setdefault(prefix, path)
            is_another = holder != path and identity(holder) not in (None, identity(path))
            if is_another and DatabaseFile(holder).birth == mark:
                return False
            identities[prefix] = path
            return True

        era = Era("", self._name, self._shared.settings.subject_template, mark)
        return eras.identified(self.conn, era, Sighting.decode(self._lock.read_note()), claim)

    def _hand_back(self, guard: WalGuard, database: Database) -> None:
        database.end_reading()
        guard.hand_back(database.writing)

    def _note(self, guard: WalGuard, era: Era, at_opening: Sighting) -> None:
        """Leave what tells the next opening of a restore, also of one during this."""
        with suppress(apsw.Error):
            is_gone = guard.has_moved or at_opening.was_undone(self.conn, era.file)
            self._lock.write_note((at_opening if is_gone else Sighting.of(self.conn, era)).encode())
