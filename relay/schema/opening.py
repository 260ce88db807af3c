"""Opening somebody else's database without harming it, and creating one."""

import os
import stat
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import apsw

from relay.errors import ConfigError
from relay.files.access import check_access, give_to_owner_of
from relay.files.opened import closed_on_error, open_by_its_one_name
from relay.files.patience import busy_timeout_ms
from relay.files.privacy import open_private
from relay.problems import NEEDS_INIT, Command, Problem
from relay.schema.schema import Drifted, format_version, migrate, require_utf8
from relay.sqlite.connect import connect
from relay.sqlite.handle import damaged, handle

BUSY_TIMEOUT_MS = 30_000


def initialise(
    path: Path,
    upgrade: Callable[[apsw.Connection], Any] = migrate,
    as_private_as: Path | None = None,
) -> Any:
    """Create the file if need be, turn on WAL, and return what `upgrade` does with it."""
    if os.path.exists(path):
        with closing(open_in_any_mode(path, writable=True)) as conn:
            format_version(conn)
    else:
        if as_private_as:
            # SQLite meets the same error next, and that one is explained.
            with suppress(OSError):
                os.close(open_private(path, os.O_WRONLY, as_private_as))
        connect(path).close()
        # A folder that all may write, such as /tmp, says nothing of who the application is.
        if not path.parent.stat().st_mode & stat.S_IWOTH:
            give_to_owner_of(path.parent, path.resolve())
    with closing(connect(path)) as conn:
        keep_temporary_files_beside(conn)
        return upgrade(conn)


def keep_temporary_files_beside(conn: apsw.Connection) -> None:
    """Have SQLite spill large sorts beside this database, as no other folder need be writable.

    It holds for the whole process, so only a command may set it, and before it starts a thread.
    """
    # SQLite's own choice of folder stands if this one will not do.
    with suppress(apsw.SQLError, UnicodeError):
        conn.pragma("temp_store_directory", os.path.dirname(conn.filename))


def open_database(path: Path, *, writable: bool = True) -> apsw.Connection:
    """Open an existing database in WAL mode, whether or not it has the relay's tables."""
    with closed_on_error(open_in_any_mode(path, writable=writable)) as conn:
        if conn.pragma("journal_mode") != "wal":
            cause = f"{path} is not in WAL mode, so reading it would block the application"
            remedy = "set PRAGMA journal_mode = WAL, or run"
            raise Problem(NEEDS_INIT, cause, remedy, Command("init")).error(ConfigError, path)
        # A mark that a power cut takes back only repeats a message, so it needs no fsync.
        # What a prune or a mark frees is overwritten, so that no body outlasts its row in the file.
        conn.execute("PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON").fetchall()
    return conn


def open_outbox(path: Path) -> apsw.Connection:
    """Open an existing database that has the relay's tables in this version's format."""
    with closed_on_error(open_database(path)) as conn:
        if format_version(conn) is None:
            cause, remedy = f"{path} has no relay tables", "check the path, or run"
            raise Problem(NEEDS_INIT, cause, remedy, Command("init")).error(Drifted, path)
    return conn


def open_in_any_mode(path: Path, *, writable: bool, immutable: bool = False) -> apsw.Connection:
    """An immutable connection takes no lock and ignores the WAL, so the caller must check both."""
    check_access(path, writable=writable)
    flags = apsw.SQLITE_OPEN_READWRITE if writable else apsw.SQLITE_OPEN_READONLY
    try:
        with closed_on_error(open_by_its_one_name(path, flags, "immutable=1" * immutable)) as conn:
            conn.set_busy_timeout(busy_timeout_ms(BUSY_TIMEOUT_MS))
            # This is the first to read the file.
            require_utf8(handle(conn))
    except (apsw.NotADBError, apsw.CorruptError):
        raise damaged(path) from None
    except (apsw.CantOpenError, apsw.ReadOnlyError):
        raise ConfigError(
            f"cannot open {path} with its -wal and -shm files; check their permissions"
            " and those of the folder"
        ) from None
    return conn
