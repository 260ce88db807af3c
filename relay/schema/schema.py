"""Today's schema, in parts: the core, and one that each feature adds at its first write."""

import re
from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import cache, lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import apsw

from relay.errors import ConfigError
from relay.problems import NEEDS_INIT, Command, Problem
from relay.sqlite.handle import MIGRATE, Connection, Handle, handle
from relay.sqlite.transaction import transaction

FORMAT_VERSION = 2

_SQL = Path(__file__).with_name("sql")
PARTS = ("core", *sorted({path.stem for path in _SQL.glob("*.sql")} - {"core"}))

_HAS_META = "SELECT 1 FROM sqlite_master WHERE type = 'table' AND name = 'relay_meta'"
_FORMAT_BY_KEY = """
SELECT coalesce(max(CAST(substr(name, 8) AS INTEGER)), 1) FROM pragma_table_info('relay_meta')
WHERE name GLOB 'format_[0-9]*'
"""
# As one value, since thousands of databases give the same. An old SQLite may have no JSON.
_JOINED = """
SELECT CAST(group_concat({}, x'00') AS BLOB) FROM main.sqlite_master WHERE name LIKE 'relay%'
"""
_NAMES = _JOINED.format("lower(name)")
_DEFINITIONS = _JOINED.format(
    "lower(name) || x'00' || type || x'00' || lower(tbl_name) || x'00' || coalesce(sql, '')"
)
_NAMED = "SELECT 1 FROM main.sqlite_master WHERE name = ? COLLATE NOCASE LIMIT 1"

# On another format's file this fails before anything has changed.
_SEED = "INSERT OR IGNORE INTO relay_meta (format_2, format_version) VALUES (1, 2);\n"
_BEGIN = """
SAVEPOINT relay_schema;

-- This takes the write lock, which a transaction that has read could not wait for.
DELETE FROM relay_meta WHERE 0;
"""
_END = """
-- The sqlite3 shell goes on after an error. On a file of another format, this undoes what it did.
INSERT OR ROLLBACK INTO relay_meta (format_version) SELECT NULL
WHERE NOT EXISTS (SELECT 1 FROM relay_meta WHERE format_version = 2);

RELEASE relay_schema;
"""


class Drifted(ConfigError):
    """The relay's tables are not fit for use until `relay init` has run."""


class OldFormat(Drifted):
    """They are in an earlier format."""


class Definition(NamedTuple):
    kind: str
    table: str
    sql: str


class Inventory(NamedTuple):
    parts: frozenset[str]
    missing: frozenset[str]


@cache
def _part_sql(part: str) -> str:
    return (_SQL / f"{part}.sql").read_text("utf-8")


def schema_sql(*, guarded: bool = False) -> str:
    """Every part. With `guarded` it is all or nothing, even for a client that ignores errors."""
    sql = "\n".join(map(_part_sql, PARTS))
    return sql.replace(_SEED, _SEED + _BEGIN, 1) + _END if guarded else sql


def catch_up_sql(part: str) -> str:
    """It does what the part's triggers would have done, had they been there."""
    path = _SQL / "catch_up" / f"{part}.sql"
    return path.read_text("utf-8") if path.exists() else ""


def tables_of(part: str) -> tuple[str, ...]:
    return _names_of(part, "TABLE")


@cache
def _names_of(part: str, kind: str = "[A-Z ]+") -> tuple[str, ...]:
    return tuple(re.findall(rf"(?m)^CREATE {kind} IF NOT EXISTS (\w+)", _part_sql(part)))


@cache
def _probe(part: str) -> str:
    """It compiles only in today's format, and with that part."""
    return f"SELECT m.format_2 FROM main.relay_meta AS m, main.{tables_of(part)[0]} LIMIT 0"


def has_part(conn: Connection, part: str) -> bool:
    """Whether the database has a feature's tables. Without them, the feature reads as empty.

    It raises as `require_format` does. A yes costs one cached statement, which reads no row.
    """
    db = handle(conn)
    try:
        db.execute(_probe(part))
    except Exception as error:
        # Each library has an exception of its own, and they share only SQLite's words.
        if "no such " not in str(error):
            raise
        require_format(db)
        return part in parts_of(db)
    return True


def parts_of(conn: Connection) -> frozenset[str]:
    """The parts of which the database has any table."""
    return inventory(conn).parts


def add_part(conn: Connection, part: str) -> None:
    """Give the database a feature's tables, unless it has them. Call it before each write.

    It reads first, so a caller's transaction should have the write lock.
    """
    if not has_part(conn, part):
        with transaction(conn) as db:
            add_objects(db, part)


def add_objects(db: Handle, part: str) -> None:
    for statement in statements(_part_sql(part)):
        db.execute(statement)


def statements(script: str) -> Iterator[str]:
    """Split a script, because sqlite3's `executescript` would commit the caller's transaction."""
    statement = ""
    for line in script.splitlines(keepends=True):
        statement += line
        if apsw.complete(statement):
            yield statement.strip()
            statement = ""


@cache
def _image() -> bytes:
    with closing(apsw.Connection(":memory:")) as conn:
        conn.pragma("page_size", 512)
        conn.execute(schema_sql())
        return conn.serialize("main")


def pristine() -> apsw.Connection:
    """A database in memory, as `schema_sql` makes it."""
    conn = apsw.Connection(":memory:")
    conn.deserialize("main", _image())
    return conn


def definitions(conn: Connection) -> Mapping[str, Definition]:
    """By name, the database's tables, indexes and triggers that could be the relay's."""
    return _decode_definitions(handle(conn).execute(_DEFINITIONS)[0][0])


@lru_cache(maxsize=8)
def _decode_definitions(joined: bytes | None) -> Mapping[str, Definition]:
    fields = iter(_split(joined))
    return {name: Definition(*islice(fields, 3)) for name in fields}


def _split(joined: bytes | None) -> list[str]:
    return joined.decode(errors="replace").split("\0") if joined else []


@cache
def expected() -> Mapping[str, Definition]:
    """Those that `schema_sql` makes."""
    with closing(pristine()) as conn:
        return definitions(conn)


def missing(conn: Connection) -> frozenset[str]:
    """What the core and the parts in use lack."""
    return inventory(conn).missing


def inventory(conn: Connection) -> Inventory:
    return _inventory_of(handle(conn).execute(_NAMES)[0][0])


@lru_cache(maxsize=8)
def _inventory_of(names: bytes | None) -> Inventory:
    absent = frozenset(expected()).difference(_split(names))
    parts = frozenset(part for part in PARTS if not absent.issuperset(tables_of(part)))
    return Inventory(parts, absent & {name for p in ("core", *parts) for name in _names_of(p)})


def require(conn: Connection, feature: str, name: str) -> None:
    """Raise the remedy unless the database has this object, which `feature` needs.

    `explain_missing_table` does as much for a table, at no cost. This is for a trigger or an index,
    whose absence fails no statement.
    """
    if not handle(conn).execute(_NAMED, (name,)):
        raise ConfigError(f"{feature} needs {name}, which the database lacks; {MIGRATE}")


def format_version(conn: Connection) -> int | None:
    """The format of the relay's tables, or None where there are none. Refuses a newer one."""
    db = handle(conn)
    if not db.execute(_HAS_META):
        return None
    if not (rows := db.execute("SELECT format_version FROM relay_meta")):
        # A test suite's cleaner deletes the one row.
        rows = db.execute(_FORMAT_BY_KEY)
    found: int = rows[0][0]
    if not isinstance(found, int) or found > FORMAT_VERSION:
        raise ConfigError(
            f"the database has relay format {found}, newer than the format {FORMAT_VERSION}"
            " that this version knows; upgrade sqlite-outbox-relay"
        )
    return found


def require_format(conn: Connection) -> None:
    """Raise `OldFormat` if the database awaits a migration, or `Drifted` if it has no tables."""
    db = handle(conn)
    if (found := format_version(db)) == FORMAT_VERSION:
        return
    kind: type[Drifted] = OldFormat
    cause = f"the database has relay format {found}, and needs format {FORMAT_VERSION}"
    remedy = "call relay.migrate(conn), or run"
    if found is None:
        kind, cause = Drifted, "the database has no relay tables"
        remedy = f"check its path, or {remedy}"
    raise Problem(NEEDS_INIT, cause, remedy, Command("init")).error(kind, db.file)


def require_utf8(db: Handle) -> None:
    [(encoding,)] = db.execute("PRAGMA encoding")
    if encoding != "UTF-8":
        raise ConfigError(
            f"the database is encoded in {encoding}, and the relay needs UTF-8;"
            " convert it with: sqlite3 OLD.db .dump | sqlite3 NEW.db"
        )


def migrate(conn: Connection) -> None:
    """Add the relay's tables, or bring them up to date. Safe to call at every start."""
    with transaction(conn) as db:
        require_utf8(db)
        if format_version(db) == 1:
            from relay.schema import format2

            format2.require_sound_rows(db)
            format2.upgrade(db)
        for part in ("core", *parts_of(db) - {"core"}):
            add_objects(db, part)
