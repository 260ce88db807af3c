"""The files and tables that one relay serves."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import apsw

from relay.errors import ConfigError
from relay.files.access import beside
from relay.files.globs import Globs
from relay.files.lock import ActiveLock
from relay.files.names import OpenUnderAnotherName
from relay.files.opened import closed_on_error
from relay.files.patience import busy_timeout_ms
from relay.files.presence import find_post
from relay.files.privacy import restrict
from relay.outbox.own import OwnTable
from relay.outbox.source import Outbox
from relay.schema.drift import require_sound
from relay.schema.opening import (
    BUSY_TIMEOUT_MS,
    initialise,
    keep_temporary_files_beside,
    open_database,
    open_outbox,
)
from relay.schema.repair import add_missing
from relay.schema.schema import (
    FORMAT_VERSION,
    Drifted,
    OldFormat,
    add_part,
    format_version,
    migrate,
    parts_of,
    pristine,
    require_format,
)
from relay.sources import followers, functions, registry
from relay.sources.adaptive import AdaptiveSource
from relay.sources.mapping import Mapping

_ATTACHED = "app"
#: What the `relay_outbox` of a state file is called: it holds an operator's copies alone.
_OWN_IN_STATE = "resends"


@dataclass(frozen=True)
class Store:
    db: Path
    #: Where the relay's tables are, if not in `db`.
    state: Path | None = None
    #: The foreign tables. The relay's own is always served.
    mappings: tuple[Mapping, ...] = ()

    @classmethod
    def as_last_run(cls, db: Path) -> "Store":
        """With those of the last run's sources whose tables still exist."""
        try:
            conn = open_outbox(db)
        except OpenUnderAnotherName:
            raise
        except ConfigError:
            # Whoever goes on to use the file says what is wrong with it, or creates it.
            return cls(db)
        with closing(conn):
            return cls(db, None, _last_mappings(conn))

    @classmethod
    def of_state(cls, state: Path, db: Path | None) -> "Store":
        """With the database and the sources that the state file was last run with."""
        if not os.path.exists(state):
            raise ConfigError(f"{state} does not exist; check the path, or give --db and --follow")
        with closing(open_outbox(state)) as conn:
            served = registry.served(conn)
        if not served:
            raise ConfigError(f"{state} is the state of no source; give --db and --follow")
        return cls(db or served[0][1], state, tuple(mapping for mapping, _ in served))

    @property
    def home(self) -> Path:
        """The file that has the relay's tables."""
        return self.state or self.db

    @property
    def databases(self) -> list[Path]:
        return [self.db, self.state] if self.state else [self.db]

    @property
    def open_files(self) -> list[Path]:
        """The files that must stay in place while the relay is active."""
        wals = [beside(path, "-wal") for path in self.databases]
        return [*self.databases, *wals, self.lock().path]

    @property
    def _writes_db(self) -> bool:
        return self.state is None or not all(mapping.has_cursor for mapping in self.mappings)

    def lock(self) -> ActiveLock:
        return ActiveLock(self.db if self._writes_db else self.home, self.db)

    def is_served(self) -> bool:
        """Whether a relay is active on it, or has closed it only for being idle."""
        return self.lock().is_held() or find_post(self.db) is not None

    def check(self) -> None:
        """Raise if these files cannot be served. It changes nothing."""
        if self.mappings:
            self._check_mappings()
        if not self._awaits_tables():
            open_outbox(self.home).close()

    def prepare(self, *, serving: bool) -> None:
        """Add what the file lacks. Only the relay that serves a table may replace its mapping."""
        followed = [mapping.table for mapping in self.mappings if mapping.has_cursor]
        if self.state and not self.state.exists():
            followers.require_unfollowed(self.db, followed)
        elif serving and not self.state:
            followers.require_unfollowed(self.db, [OwnTable.name])
        if serving and not self.state and self._awaits_tables():
            # The application's file is never created, even if it has just been deleted.
            with closing(open_database(self.db)) as conn:
                migrate(conn)
        elif self._awaits_tables():
            initialise(self.home, as_private_as=self.state and self.db)
        self._keep_state_private()
        self._migrate_state(serving)
        with closing(self.open()) as conn:
            require_sound(conn)
            add_missing(conn)
            for source in self._foreign(conn):
                source.register(conn, serving=serving)
            if serving:
                registry.serve_only(conn, [mapping.name for mapping in self.mappings])
        if serving and self.state:
            followers.record(self.db, followed, self.state)

    def open(self) -> apsw.Connection:
        """Before `prepare` has added the relay's tables, empty ones in memory stand in."""
        stands_in = self._awaits_tables()
        if stands_in:
            conn = apsw.Connection(
                ":memory:", flags=apsw.SQLITE_OPEN_READWRITE | apsw.SQLITE_OPEN_URI
            )
            conn.set_busy_timeout(busy_timeout_ms(BUSY_TIMEOUT_MS))
            migrate(conn)
            add_part(conn, "sources")
        else:
            conn = open_outbox(self.home)
            _stand_in_for_sources(conn, self.mappings)
        functions.register(conn)
        if self.state or stands_in:
            mode = "rw" if self._writes_db else "ro"
            conn.execute(f"ATTACH ? AS {_ATTACHED}", (f"{self.db.resolve().as_uri()}?mode={mode}",))
        return conn

    @contextmanager
    def connect(self, *, to_write: bool = False) -> Iterator[tuple[apsw.Connection, list[Outbox]]]:
        """A connection and the sources, for a command."""
        self.check()
        if to_write:
            self.prepare(serving=False)
        elif not self._awaits_tables():
            self._migrate_state(serving=False)
        with closing(self.open()) as conn:
            require_format(conn)
            keep_temporary_files_beside(conn)
            try:
                yield conn, self.sources(conn)
            except apsw.SQLError:
                # Any drift is the likelier cause, and has a remedy.
                require_sound(conn)
                raise

    def sources(self, conn: apsw.Connection) -> list[Outbox]:
        """The relay's own table comes first."""
        own = OwnTable()
        if self.state:
            own.name = _OWN_IN_STATE
        return [own, *self._foreign(conn)]

    def _migrate_state(self, serving: bool) -> None:
        """That file is the relay's own. But an earlier release may still be active on it."""
        if self.state:
            with closing(open_outbox(self.state)) as conn:
                if format_version(conn) != FORMAT_VERSION and (serving or not self.is_served()):
                    migrate(conn)

    def _keep_state_private(self) -> None:
        """It has copies of rows. SQLite gives a new -wal or -shm file the mode of its database."""
        for file in [beside(self.state, end) for end in ("", "-wal", "-shm")] if self.state else ():
            try:
                restrict(file, self.db)
            except OSError as error:
                raise ConfigError(
                    f"{file} has rows of {self.db}, and cannot be made as private as that:"
                    f" {error.strerror}; run as the file's owner, or chmod it"
                ) from None

    def _awaits_tables(self) -> bool:
        """Foreign tables need no `relay init`."""
        if not self.mappings or not os.path.exists(self.home):
            return bool(self.mappings)
        with closing(open_database(self.home)) as conn:
            return format_version(conn) is None

    def _foreign(self, conn: apsw.Connection) -> list[AdaptiveSource]:
        schema = _ATTACHED if _ATTACHED in conn.db_names() else "main"
        return [AdaptiveSource(conn, schema, each, self.db.resolve()) for each in self.mappings]

    def _check_mappings(self) -> None:
        if self.state is None and any(mapping.mode == "follow" for mapping in self.mappings):
            raise ConfigError("following a table needs a file for its cursor; give --state FILE")
        if self.state and self.state.resolve() == self.db.resolve():
            raise ConfigError("--state is the database itself; name a file of its own")
        names = [_OWN_IN_STATE if self.state else OwnTable.name, *(m.name for m in self.mappings)]
        marked = [mapping.table.lower() for mapping in self.mappings if not mapping.has_cursor]
        if len(set(names)) < len(names):
            raise ConfigError("two sources have the same name; give each its own")
        if len(set(marked)) < len(marked):
            raise ConfigError('two sources would mark one table; give one mode = "follow"')
        open_database(self.db, writable=self._writes_db).close()
        # The daemon waits for a migration, and `prepare` then looks.
        with closing(self.open()) as conn, suppress(OldFormat):
            self._foreign(conn)


@dataclass(frozen=True)
class Stores:
    """The databases that match some patterns, each with the same sources."""

    globs: Globs
    #: None leaves each database with those of its last run.
    mappings: tuple[Mapping, ...] | None = None

    def at(self, path: Path) -> Store:
        """It may open the file, and raise."""
        return (
            Store.as_last_run(path) if self.mappings is None else Store(path, None, self.mappings)
        )

    def open(self, path: Path) -> tuple[apsw.Connection, Store]:
        """As `at` and `Store.open`, but it opens a file that has the relay's tables only once."""
        try:
            conn = open_outbox(path)
        except Drifted:
            if not self.mappings:
                raise
            store = self.at(path)
            return store.open(), store
        with closed_on_error(conn):
            return conn, self.opened(path, conn)

    def opened(self, path: Path, conn: apsw.Connection) -> Store:
        """Makes the connection, to a file that has the relay's tables, fit for the sources."""
        _stand_in_for_sources(conn, self.mappings)
        functions.register(conn)
        return Store(path, None, _last_mappings(conn) if self.mappings is None else self.mappings)


def _last_mappings(conn: apsw.Connection) -> tuple[Mapping, ...]:
    mappings = [mapping for mapping, _ in registry.served(conn)]
    return tuple(each for each in mappings if conn.table_exists("main", each.table))


def _stand_in_for_sources(conn: apsw.Connection, mappings: tuple[Mapping, ...] | None) -> None:
    """Until a mapped table is first served, it is read as if none of its rows had any state."""
    if mappings and "sources" not in parts_of(conn):
        conn.execute("ATTACH ':memory:' AS unwritten")
        with closing(pristine()) as empty:
            conn.deserialize("unwritten", empty.serialize("main"))
