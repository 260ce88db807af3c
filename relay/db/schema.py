"""The schema. It only ever gains tables, indexes and triggers, so running it again upgrades."""

from collections.abc import Iterator
from contextlib import closing
from functools import cache
from pathlib import Path

import apsw

from relay.db.handle import MIGRATE, Connection, Handle, handle
from relay.db.transaction import transaction
from relay.errors import ConfigError

FORMAT_VERSION = 1

_HAS_META = "SELECT 1 FROM sqlite_master WHERE type = 'table' AND name = 'relay_meta'"
_NAMES = "SELECT lower(name) FROM main.sqlite_master WHERE name LIKE 'relay%'"


def schema_sql() -> str:
    """The text of `schema.sql`: inside a wheel, or at the top of a checkout."""
    here = Path(__file__).parent
    packaged = here / "schema.sql"
    return (packaged if packaged.exists() else here.parents[1] / "schema.sql").read_text("utf-8")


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
    """A database in memory, as `schema.sql` makes it."""
    conn = apsw.Connection(":memory:")
    conn.deserialize("main", _image())
    return conn


@cache
def object_names() -> frozenset[str]:
    """The tables, indexes and triggers of `schema.sql`."""
    with closing(pristine()) as conn:
        return frozenset(name for (name,) in conn.execute(_NAMES))


def missing(conn: Connection) -> frozenset[str]:
    """Those of them that the database lacks."""
    return object_names().difference(name for (name,) in handle(conn).execute(_NAMES))


def require(conn: Connection, feature: str, *names: str) -> None:
    """Raise the remedy unless the database has these objects, which `feature` needs.

    `explain_missing_table` does as much for a table, at no cost. This is for a trigger or an index,
    whose absence fails no statement.
    """
    if lacking := sorted(missing(conn).intersection(names)):
        raise ConfigError(f"{feature} needs {lacking[0]}, which the database lacks; {MIGRATE}")


def add_missing(conn: apsw.Connection) -> None:
    """Bring an earlier release's file up to date. It takes no write lock if nothing is missing."""
    if missing(conn):
        migrate(conn)


def stand_in_for_missing(conn: apsw.Connection) -> None:
    """Let a reader find the tables that the file lacks, empty and in memory.

    SQLite looks there only for a name that is not in the file, and has no `main.` before it.
    """
    if missing(conn):
        conn.execute("ATTACH ':memory:' AS stand_ins")
        conn.deserialize("stand_ins", _image())


def format_version(conn: Connection) -> int | None:
    """The format of the relay's tables, or None where there are none. Refuses a newer one."""
    db = handle(conn)
    if not db.execute(_HAS_META):
        return None
    # A test suite's cleaner deletes the one row.
    rows = db.execute("SELECT format_version FROM relay_meta")
    found: int = rows[0][0] if rows else FORMAT_VERSION
    if not isinstance(found, int) or found > FORMAT_VERSION:
        raise ConfigError(
            f"the database has relay format {found}, newer than the format {FORMAT_VERSION}"
            " that this version knows; upgrade sqlite-outbox-relay"
        )
    return found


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
        format_version(db)
        for statement in statements(schema_sql()):
            db.execute(statement)
