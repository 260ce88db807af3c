"""How an operator's command reaches a running daemon: through `relay_meta`.

Its one row may be missing, because a test suite's cleaner empties every table.
"""

import apsw

from relay.clock import now_ms
from relay.db.schema import FORMAT_VERSION

# A row that is put back starts from the clock, so that it repeats no epoch that a daemon has seen.
_ANNOUNCE = f"""
INSERT INTO relay_meta (id, format_version, epoch) VALUES (1, {FORMAT_VERSION}, ?)
ON CONFLICT (id) DO UPDATE SET epoch = epoch + 1
"""


def announce_change(conn: apsw.Connection) -> None:
    """Make the daemon read afresh. Call it in the transaction that makes the change."""
    conn.execute(_ANNOUNCE, (now_ms(),))


def set_paused(conn: apsw.Connection, paused: bool) -> None:
    announce_change(conn)
    conn.execute("UPDATE relay_meta SET paused = ?", (paused,))


def is_paused(conn: apsw.Connection) -> bool:
    return bool(conn.execute("SELECT paused FROM relay_meta").get)
