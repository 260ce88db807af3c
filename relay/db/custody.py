"""Having a file open that its owner may take for closed, and so rename, replace or delete.

The last connection to close moves the WAL's commits into the file. While the relay has it open, the
application's is not the last, and the WAL keeps them under the file's old name. There a renamed
file would miss them, and a file that takes the name would be ruined by them. So the relay empties
the WAL in the application's place. That takes a moment, so only a move that holds the relay's lock
is sure to lose nothing.
"""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

import apsw

from relay.db.files import beside
from relay.db.names import is_open_elsewhere
from relay.db.opened import identity
from relay.logs import log

#: The length and the start of the bytes that each SQLite connection holds a read lock on.
_SHARED_BYTES = 510, 0x40000002


class Custody:
    """Make it before the process's first connection to the file, and close it after the last."""

    def __init__(self, path: Path) -> None:
        self._wal = f"{beside(path, '-wal')}"
        self.real_path = self._wal.removesuffix("-wal")
        try:
            # Nothing is written through it, but a write lock needs the access.
            self._fd = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        except OSError:
            self._fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self._seen = os.fstat(self._fd)
        self._our_wal: tuple[int, int] | None = None

    def close(self) -> None:
        os.close(self._fd)

    def connected(self) -> None:
        self._our_wal = identity(self._wal)

    @property
    def has_moved(self) -> bool:
        return identity(self.real_path) != (self._seen.st_dev, self._seen.st_ino)

    def is_left_with_commits(self) -> bool:
        """Whether the WAL has any, and no other process has the file open."""
        info = os.fstat(self._fd)
        if self.has_moved:
            return False
        self._seen = info
        return self._has_commits() and not is_open_elsewhere(self._fd)

    def empty_wal(self, conn: apsw.Connection) -> None:
        """It gives up if somebody is in the way."""
        with suppress(apsw.Error):
            # The first does the slow part, without the write lock.
            for mode in apsw.SQLITE_CHECKPOINT_PASSIVE, apsw.SQLITE_CHECKPOINT_TRUNCATE:
                conn.wal_checkpoint(None, mode)

    def hand_back(self, conn: apsw.Connection) -> None:
        """Call it before the connections close. SQLite leaves the WAL of a file that has moved."""
        if not self.has_moved or not self._has_commits():
            return
        if not self._is_successor_open() and self._keep_others_out() and self._is_untouched():
            self.empty_wal(conn)
        if self._has_commits() and os.fstat(self._fd).st_nlink:
            log.error(
                "a database was moved while in use, and its last commits stayed behind",
                wal=self._wal,
                remedy="check the database for missing rows, and move that WAL away before its name"
                " is used again; to move a database safely, hold its -relay.lock file with flock",
            )

    def _has_commits(self) -> bool:
        try:
            wal = os.stat(self._wal)
        except OSError:
            return False
        return wal.st_size > 0 and (wal.st_dev, wal.st_ino) == self._our_wal

    def _keep_others_out(self) -> bool:
        """Until the connections close. False if another process has the file open.

        One that opens it under its new name has another WAL, and would see half a checkpoint.
        """
        try:
            fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB, *_SHARED_BYTES)
        except OSError:
            return False
        return True

    def _is_untouched(self) -> bool:
        """Old pages must not go over those that were written under the new name."""
        # Whoever wrote there was not the last to close the file either, and so left a WAL.
        with suppress(OSError):
            new_name = os.readlink(f"/proc/self/fd/{self._fd}")
            if os.stat(f"{new_name}-wal").st_size:
                return False
        info = os.fstat(self._fd)
        # A rename sets only the second of these two times, and a write sets both.
        return info.st_mtime_ns == self._seen.st_mtime_ns or info.st_mtime_ns < info.st_ctime_ns

    def _is_successor_open(self) -> bool:
        """Whoever has opened the file that took the name is using the same WAL."""
        try:
            with open(self.real_path, "rb", buffering=0) as successor:
                return is_open_elsewhere(successor.fileno())
        except OSError:
            return False
