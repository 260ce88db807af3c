"""How an operator's command reaches a running daemon: through `relay_meta`.

Its one row may be missing, because a test suite's cleaner empties every table.
"""

from collections.abc import Collection

import apsw

from relay.clock import now_ms
from relay.schema.schema import FORMAT_VERSION, PARTS, definitions, tables_of
from relay.sqlite.handle import Handle

#: The aggregates give a row in any case.
CONTROL = "SELECT max(epoch), max(paused) FROM relay_meta"

# A row that is put back starts from the clock, so that it repeats no epoch that a daemon has seen.
_ANNOUNCE = f"""
INSERT INTO relay_meta (format_2, format_version, epoch) VALUES (1, {FORMAT_VERSION}, ?)
ON CONFLICT (format_2) DO UPDATE SET epoch = epoch + 1
"""


def announce_change(conn: apsw.Connection | Handle) -> None:
    """Make the daemon read afresh. Call it in the transaction that makes the change."""
    conn.execute(_ANNOUNCE, (now_ms(),))


def epoch(conn: apsw.Connection) -> int | None:
    found: int | None = conn.execute(CONTROL).get[0]
    return found


def migrated_at_ms(conn: apsw.Connection) -> int:
    return conn.execute("SELECT max(migrated_at_ms) FROM relay_meta").get or 0


def set_paused(conn: apsw.Connection, paused: bool) -> None:
    announce_change(conn)
    conn.execute("UPDATE relay_meta SET paused = ?", (paused,))


def is_paused(conn: apsw.Connection) -> bool:
    return bool(conn.execute(CONTROL).get[1])


def empty_tables(db: Handle, keep: Collection[str] = ()) -> None:
    """Delete the rows of all its tables but `relay_meta`, in the caller's transaction.

    No outbox id is used again, so a daemon may be running.
    """
    present = definitions(db)
    for table in (table for part in PARTS for table in tables_of(part)):
        if table in present and table not in ("relay_meta", *keep):
            db.execute(f"DELETE FROM {table}")
    if "relay_meta" in present:
        announce_change(db)
