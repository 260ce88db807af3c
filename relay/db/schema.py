"""The schema. It only ever gains tables, indexes and triggers, so running it again upgrades."""

from collections.abc import Iterator
from pathlib import Path

import apsw

from relay.db.handle import Connection, Handle, handle
from relay.db.transaction import transaction
from relay.errors import ConfigError

FORMAT_VERSION = 1

_HAS_META = "SELECT 1 FROM sqlite_master WHERE type = 'table' AND name = 'relay_meta'"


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


def format_version(conn: Connection) -> int | None:
    """The format of the relay's tables, or None where there are none. Refuses a newer one."""
    db = handle(conn)
    rows = db.execute("SELECT format_version FROM relay_meta") if db.execute(_HAS_META) else []
    if not rows:
        return None
    found: int = rows[0][0]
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
