"""Making the relay's tables anew, with their rows and with all that the user has added to them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from relay.errors import ConfigError
from relay.schema import ddl
from relay.schema.ddl import quoted
from relay.schema.schema import PARTS, add_objects, expected, tables_of
from relay.sqlite.handle import Handle
from relay.sqlite.pragmas import pragma
from relay.sqlite.steps import Progress

_OBJECTS = """
SELECT type, name, lower(tbl_name), sql FROM main.sqlite_master
WHERE sql LIKE '%relay%' AND name NOT LIKE 'sqlite^_%' ESCAPE '^' ORDER BY rowid
"""
_REFERENCES = """
SELECT m.name, lower(f."table") FROM main.sqlite_master AS m, pragma_foreign_key_list(m.name) AS f
WHERE m.type = 'table'
"""
_KEEP_SEQUENCE = "INSERT INTO sqlite_sequence SELECT ?, seq FROM sqlite_sequence WHERE name = ?"
_MOVE_STEP_ROWS = 2000


class UsersObject(NamedTuple):
    kind: str
    name: str
    table: str
    sql: str

    @property
    def words(self) -> ddl.Words:
        return ddl.words(self.sql)


def users_objects(db: Handle, ours: Collection[str]) -> list[UsersObject]:
    """The user's tables, indexes, triggers and views that may name one of the relay's."""
    return [UsersObject(*row) for row in db.execute(_OBJECTS) if row[1].lower() not in ours]


def old(table: str) -> str:
    """What a table is called while its successor is filled: `relay_x` is `relay_old_x`."""
    return table.replace("relay_", "relay_old_", 1)


class Rebuild:
    """It works in the caller's transaction, which must be rolled back if anything raises."""

    def __init__(
        self,
        db: Handle,
        columns: Mapping[str, Sequence[str]],
        ours: Collection[str],
        progress: Progress | None = None,
    ) -> None:
        """`columns` has the relay's own in each table to replace, and `ours` all its names."""
        self.db = db
        self._columns, self._ours = columns, ours
        self._progress = progress or (lambda *_: nullcontext(lambda _: None))
        found = [each for each in users_objects(db, ()) if each.table in columns]
        self._clauses = {o.table: ddl.clauses(o.sql) for o in found if o.kind == "table"}
        self._attached = [o for o in found if o.kind != "table"]
        self._filled: set[str] = set()

    def has_rows(self, table: str) -> bool:
        sql = f"SELECT 1 FROM main.{table} LIMIT 1"
        return table in self._clauses and bool(self.db.execute(sql))

    def users_columns(self, table: str) -> list[str]:
        names = filter(None, map(ddl.column_of, self._clauses.get(table, ())))
        return [name for name in names if name not in self._columns[table]]

    @contextmanager
    def replacing(self, kept: Sequence[str], new: Sequence[str]) -> Iterator[None]:
        """In the block, each table in `kept` has its `old` name, and each in `new` is empty.

        A new table that the block does not fill is then copied from the old one of its name. The
        old tables go, and only then do the new ones get their indexes and triggers.
        """
        with pragma(self.db, "secure_delete", 1):
            self._check_references()
            users = users_objects(self.db, self._ours)
            were_broken = self._broken(users)
            self._set_aside(kept)
            for table in new:
                self._create(table)
            yield
            for table in kept:
                if table not in new and (lost := self.users_columns(table)):
                    raise _refusal(f"your column {lost[0]} is in {table}, which goes")
                if table in new and table not in self._filled:
                    self.copy(table)
                self.db.execute(f"DROP TABLE main.{old(table)}")
            for part in PARTS:
                if set(new).intersection(tables_of(part)):
                    add_objects(self.db, part)
            for each in users:
                if each in self._attached and (error := self._error_of(each.sql)):
                    raise _refusal(f"your {each.kind} {each.name} cannot be kept ({error})")
            for each, error in self._broken(users).items():
                if each not in were_broken:
                    raise _refusal(f"your {each.kind} {each.name} would no longer work ({error})")

    def copy(self, table: str, where: str = "1", /, **values: str) -> None:
        """Fill a new table from the old one of its name.

        A column gets the SQL given for it, in which the row is `old`, or else its old value, or
        else its default.
        """
        self.db.execute(self._insert(table, where, values))
        self._filled.add(table)

    def move(self, table: str, /, **values: str) -> None:
        """As `copy`, for a large table. Each few rows take the pages of those before them."""
        source = f"main.{old(table)}"
        insert = self._insert(table, "old.rowid <= ?", values)
        step = f"SELECT rowid AS id FROM {source} ORDER BY rowid LIMIT {_MOVE_STEP_ROWS}"
        [(total,)] = self.db.execute(f"SELECT count(*) FROM {source}")
        with self._progress(f"Migrate {table}", total) as advance:
            while (found := self.db.execute(f"SELECT count(*), max(id) FROM ({step})")[0])[0]:
                self.db.execute(insert, found[1:])
                self.db.execute(f"DELETE FROM {source} WHERE rowid <= ?", found[1:])
                advance(found[0])
        self._filled.add(table)

    def _insert(self, table: str, where: str, given: Mapping[str, str]) -> str:
        had = self._stored_columns(old(table))
        values = {
            name: f"old.{quoted(name)}" for name in self._stored_columns(table) if name in had
        }
        values |= given
        return (
            f"INSERT INTO main.{table} ({', '.join(map(quoted, values))})"
            f" SELECT {', '.join(values.values())} FROM main.{old(table)} AS old WHERE {where}"
        )

    def _stored_columns(self, table: str) -> list[str]:
        sql = "SELECT lower(name) FROM pragma_table_info(?, 'main')"
        return [name for (name,) in self.db.execute(sql, (table,))]

    def _check_references(self) -> None:
        """With foreign keys on, SQLite would point them at the old table, and then cascade."""
        if self.db.execute("PRAGMA foreign_keys")[0][0]:
            for table, target in self.db.execute(_REFERENCES):
                if target in self._columns:
                    raise ConfigError(
                        f"{table} has a foreign key to {target}, so a connection that enforces"
                        " foreign keys cannot rebuild it; nothing was changed; run `relay init`"
                    )

    def _set_aside(self, kept: Sequence[str]) -> None:
        for each in self._attached:
            if each.kind == "trigger":
                self.db.execute(f"DROP TRIGGER main.{quoted(each.name)}")
        # Otherwise the user's views and triggers would follow a table to its old name.
        with pragma(self.db, "legacy_alter_table", 1):
            for table, columns in self._columns.items():
                if table not in kept:
                    self.db.execute(f"DROP TABLE IF EXISTS main.{table}")
                elif table in self._clauses:
                    self.db.execute(f"ALTER TABLE main.{table} RENAME TO {old(table)}")
                else:
                    self.db.execute(f"CREATE TABLE main.{old(table)} ({', '.join(columns)})")

    def _create(self, table: str) -> None:
        sql = expected()[table].sql
        ours = ddl.clauses(sql)
        names = set(map(ddl.column_of, ours))
        users = self.users_columns(table)
        if taken := names.intersection(users):
            raise _refusal(f"your column {taken.pop()} of {table} has a name that the relay needs")
        gone = set(self._columns.get(table, ())) - names
        added = [
            clause
            for clause in self._clauses.get(table, ())
            if ddl.column_of(clause) in users or _is_users_constraint(clause, ours, gone)
        ]
        if added:
            body = sorted([*ours, *added], key=lambda clause: ddl.column_of(clause) is None)
            head, tail = sql.partition("(")[0], sql.rpartition(")")[2]
            sql = head + "(\n    " + ",\n    ".join(body) + "\n)" + tail
        if error := self._error_of(sql.replace("CREATE TABLE", "CREATE TABLE IF NOT EXISTS", 1)):
            raise _refusal(f"what you have added to {table} cannot be kept ({error})")
        if "autoincrement" in ddl.words(sql):
            self.db.execute(_KEEP_SEQUENCE, (table, old(table)))

    def _broken(self, users: list[UsersObject]) -> dict[UsersObject, str]:
        """SQLite looks for a view's or a trigger's names only when it compiles a use of it."""
        errors = {}
        # A statement that is cached is explained without a look at the schema.
        [(version,)] = self.db.execute("PRAGMA schema_version")
        for each in users:
            table = f"main.{quoted(each.table)}"
            uses = [f"SELECT * FROM {table}"] if each.kind == "view" else []
            if each.kind == "trigger":
                event = next(w for w in each.words if w in ("insert", "update", "delete"))
                uses = {
                    "insert": [f"INSERT INTO {table} DEFAULT VALUES"],
                    "delete": [f"DELETE FROM {table}"],
                    "update": [
                        f"UPDATE {table} SET {quoted(name)} = NULL"
                        for name in self._stored_columns(each.table)
                    ],
                }[event]
            for use in uses:
                if error := self._error_of(f"EXPLAIN {use} -- {version}"):
                    errors[each] = error
        return errors

    def _error_of(self, sql: str) -> str | None:
        """Why SQLite refuses the text. A fault of the disk or the lock is raised."""
        try:
            self.db.execute(sql)
        except Exception as error:
            # apsw's name for the result code, and sqlite3's.
            if getattr(error, "result", getattr(error, "sqlite_errorcode", None)) != 1:
                raise
            return str(error).removeprefix("SQLError: ")
        return None


def _is_users_constraint(clause: str, ours: list[str], gone: set[str]) -> bool:
    words = ddl.words(clause)
    is_ours = "primary" in words or words in map(ddl.words, ours) or gone.intersection(words)
    return ddl.column_of(clause) is None and not is_ours


def _refusal(cause: str) -> ConfigError:
    return ConfigError(
        f"the relay's tables cannot be rebuilt: {cause}; nothing was changed; drop or rename it,"
        " and try again"
    )
