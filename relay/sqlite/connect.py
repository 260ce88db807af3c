"""An application's connection, set up for an outbox."""

import gc
import math
import os
import time
from contextlib import suppress
from weakref import ref

import apsw

from relay.errors import ConfigError, InvalidArgument
from relay.files import process_locks
from relay.files.lock import is_being_moved
from relay.files.opened import closed_on_error, open_or_create
from relay.sqlite.handle import damaged

_SYNCHRONOUS = ("OFF", "NORMAL", "FULL", "EXTRA")
#: SQLite counts the milliseconds in 32 bits, which is over 24 days.
_LONGEST_BUSY_TIMEOUT_S = (2**31 - 1) // 1000
#: A connection that another thread is closing has its files open for a moment yet.
_CLOSING_S = 2.0


def connect(
    path: str | os.PathLike[str], *, synchronous: str = "FULL", busy_timeout: float = 30.0
) -> apsw.Connection:
    """Open or create a database in WAL mode.

    With `synchronous="FULL"` a commit survives a power cut. `busy_timeout` is how many seconds a
    write waits for another writer.
    """
    if str(synchronous).upper() not in _SYNCHRONOUS:
        raise InvalidArgument(f"synchronous must be one of {', '.join(_SYNCHRONOUS)}")
    is_number = isinstance(busy_timeout, int | float) and not isinstance(busy_timeout, bool)
    if not is_number or not 0 <= busy_timeout < math.inf:
        raise InvalidArgument("busy_timeout must be a finite number of seconds, at least 0")
    busy_timeout = min(busy_timeout, _LONGEST_BUSY_TIMEOUT_S)
    _refuse_beside_another_library(os.path.realpath(path))
    try:
        with closed_on_error(open_or_create(os.fspath(path))) as conn:
            conn.set_busy_timeout(round(busy_timeout * 1000))
            _turn_on_wal(conn, busy_timeout)
            conn.execute(f"PRAGMA synchronous = {synchronous}")
            # At no cost in writes, a page that is split keeps no copy of the bodies that it had.
            conn.pragma("secure_delete", "FAST")
            _check_each_commit(conn)
    except apsw.CantOpenError:
        raise ConfigError(
            f"cannot open {path}; check that its folder exists and that you may write there"
        ) from None
    except (apsw.NotADBError, apsw.CorruptError):
        raise damaged(path) from None
    return conn


def _refuse_beside_another_library(path: str) -> None:
    """Even to open the file would reset the index of the WAL under the other library."""
    deadline = time.monotonic() + _CLOSING_S
    while _is_open_through_another_library(path):
        if time.monotonic() > deadline:
            raise process_locks.two_libraries(path)
        # A sqlite3 connection that was dropped keeps its files open until a collection.
        gc.collect()
        time.sleep(0.05)


def _is_open_through_another_library(path: str) -> bool:
    if process_locks.on(path, "apsw").are_held() or not process_locks.descriptors()[f"{path}-shm"]:
        return False
    for conn in apsw.connections():
        with suppress(apsw.ConnectionClosedError, apsw.ThreadingViolationError):
            if path in map(conn.db_filename, conn.db_names()):
                return False
    return True


def _check_each_commit(conn: apsw.Connection) -> None:
    if not conn.filename:
        return
    # The first read makes the WAL, and takes the locks that keep it in place.
    conn.execute("PRAGMA schema_version").fetchall()
    locks, weak = process_locks.on(conn.filename, "apsw"), ref(conn)
    if not locks.are_held():
        locks.take_again()

    def before_commit() -> bool:
        if not locks.are_held() and (alive := weak()):
            locks.take_again(is_writing=alive.txn_state("main") == apsw.SQLITE_TXN_WRITE)
        return False

    # With an id of its own, it leaves room for the application's hook.
    conn.set_commit_hook(before_commit, id=__name__)


def _turn_on_wal(conn: apsw.Connection, timeout_s: float) -> None:
    # The change of mode upgrades a read lock, for which SQLite does not use the busy timeout.
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            if is_being_moved(conn.filename):
                raise apsw.BusyError(
                    f"database is locked: {conn.filename} is being written, or was moved"
                    " and a relay has yet to let go of it"
                )
            conn.execute("PRAGMA journal_mode = WAL").fetchall()
            return
        except apsw.BusyError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.005)
