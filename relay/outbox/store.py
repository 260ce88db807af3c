"""The files and tables that one relay serves."""

import os
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import apsw

from relay.db.files import beside, initialise, open_database, open_outbox
from relay.db.lock import ActiveLock
from relay.db.schema import format_version, migrate
from relay.db.transaction import transaction
from relay.errors import ConfigError
from relay.outbox.foreign import functions, registry
from relay.outbox.foreign.base import spellings
from relay.outbox.foreign.followed import FollowedTable
from relay.outbox.foreign.mapping import Mapping
from relay.outbox.foreign.marked import MarkedTable
from relay.outbox.foreign.projection import Projection
from relay.outbox.foreign.table import Table
from relay.outbox.own import OwnTable
from relay.outbox.source import Source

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
    def remembered(cls, db: Path | None, state: Path | None) -> "Store":
        """With the sources of the last run, as far as their tables still exist."""
        home = state or db
        assert home is not None
        if state and not os.path.exists(state):
            raise ConfigError(f"{state} does not exist; check the path, or give --db and --follow")
        with closing(open_outbox(home)) as conn:
            served = [known for known in registry.registrations(conn).values() if known.served]
            if not state:
                served = [
                    known for known in served if conn.table_exists("main", known.mapping.table)
                ]
        if state and not served:
            raise ConfigError(f"{state} is the state of no source; give --db and --follow")
        return cls(db or served[0].database, state, tuple(known.mapping for known in served))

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
        return ActiveLock(self.db if self._writes_db else self.home)

    def prepare(self, *, retire_others: bool = False) -> None:
        """Raise if these files cannot be served. Only then add what foreign tables need."""
        if self.mappings:
            self._check_mappings()
            if self.state is None:
                with closing(open_database(self.db)) as conn:
                    if format_version(conn) is None:
                        migrate(conn)
            elif not self.state.exists():
                initialise(self.state)
        with closing(self.open()) as conn:
            self._register(conn, retire_others)

    def open(self) -> apsw.Connection:
        conn = open_outbox(self.home)
        functions.register(conn)
        if self.state:
            mode = "rw" if self._writes_db else "ro"
            conn.execute(f"ATTACH ? AS {_ATTACHED}", (f"{self.db.resolve().as_uri()}?mode={mode}",))
        return conn

    def sources(self, conn: apsw.Connection, own: OwnTable) -> list[Source]:
        """The relay's own table comes first."""
        if self.state:
            own.name = _OWN_IN_STATE
        known = registry.registrations(conn)
        return [
            own,
            *(
                (FollowedTable if p.mapping.has_cursor else MarkedTable)(p, known[p.mapping.name])
                for p in self._projections(conn)
            ),
        ]

    def _projections(self, conn: apsw.Connection) -> list[Projection]:
        schema = _ATTACHED if _ATTACHED in conn.db_names() else "main"
        return [Projection(Table(conn, schema, m.table), m) for m in self.mappings]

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
        with closing(open_database(self.db, writable=self._writes_db)) as conn:
            for projection in self._projections(conn):
                spellings(projection)

    def _register(self, conn: apsw.Connection, retire_others: bool) -> None:
        known, database = registry.registrations(conn), self.db.resolve()
        for projection in self._projections(conn):
            name = projection.mapping.name
            if not registry.is_current(known.get(name), projection, database):
                with transaction(conn):
                    if (
                        registry.register(conn, projection, database)
                        and projection.mapping.has_cursor
                    ):
                        FollowedTable(projection, registry.registrations(conn)[name]).trust(conn)
        for name in known.keys() - {mapping.name for mapping in self.mappings}:
            if retire_others and known[name].served:
                registry.retire(conn, name)
