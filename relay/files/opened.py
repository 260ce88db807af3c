"""Opening a database by its one name.

Closing any descriptor of a file drops all the process's locks on it, so only a file with no
connection may be looked into.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import apsw

from relay.files.identity import Identity, identity, real_path
from relay.files.lock import has_replaced_a_claimed_file
from relay.files.names import OpenUnderAnotherName, refuse_if_open_under_another


class OwnConnection(apsw.Connection):
    """A connection that the relay has opened.

    Keep none in a weak set or dictionary. apsw runs a weak reference's callback while the garbage
    collector can still find the connection, and a collection at that moment frees it twice.
    """

    file: Identity | None = None


_opening = threading.Lock()
os.register_at_fork(
    before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_opening.release
)


def open_by_its_one_name(path: Path, flags: int, query: str = "") -> apsw.Connection:
    """Open a file that exists, unless another process has it open under another name."""
    uri = f"file://{quote(os.fsencode(real_path(path)))}?{query}"
    with _opening:
        if not _is_in_use(identity(path)):
            refuse_if_open_under_another(path)
        conn = _remembered(OwnConnection(uri, flags=flags | apsw.SQLITE_OPEN_URI))
    if has_replaced_a_claimed_file(conn.filename):
        conn.close()
        raise OpenUnderAnotherName(
            f"{path} was just replaced, and a relay has yet to let go of the old file; try again"
        )
    return conn


def open_or_create(path: str) -> OwnConnection:
    with _opening:
        return _remembered(OwnConnection(path))


@contextmanager
def closed_on_error(conn: apsw.Connection) -> Iterator[apsw.Connection]:
    """An error's traceback would keep it open, for as long as anybody keeps the error."""
    try:
        yield conn
    except BaseException:
        conn.close()
        raise


def _is_in_use(file: Identity | None) -> bool:
    ours = (conn for conn in apsw.connections() if isinstance(conn, OwnConnection))
    return file is not None and any(conn.file == file for conn in ours)


def _remembered(conn: OwnConnection) -> OwnConnection:
    conn.file = identity(conn.filename)
    return conn
