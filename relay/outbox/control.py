"""How an operator's command reaches a running daemon: through `relay_meta`."""

import apsw


def announce_change(conn: apsw.Connection) -> None:
    """Make the daemon read afresh. Call it in the transaction that makes the change."""
    conn.execute("UPDATE relay_meta SET epoch = epoch + 1")


def set_paused(conn: apsw.Connection, paused: bool) -> None:
    conn.execute("UPDATE relay_meta SET paused = ?, epoch = epoch + 1", (paused,))


def is_paused(conn: apsw.Connection) -> bool:
    return bool(conn.execute("SELECT paused FROM relay_meta").get)
