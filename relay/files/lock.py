"""The lock that makes one relay the active one. The kernel frees it when its holder dies.

A relay of many databases also *claims* the file that it has open, under the name that it used. An
application that opens a file which has just been moved can then wait for the relay to empty the
WAL. A claim is two read locks that keep nobody out. One is on the database, and so follows it. The
other is on the lock file, which stays with the name, at the offset of the database's inode number.
"""

import fcntl
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import apsw

from relay.errors import ConfigError
from relay.files import ranges
from relay.files.identity import identity, real_path
from relay.files.privacy import open_private

LOCK_SUFFIX = "-relay.lock"
_NOTE_BYTES = 1024


class ActiveLock:
    def __init__(self, database: Path, as_private_as: Path | None = None) -> None:
        self.path = Path(real_path(database) + LOCK_SUFFIX)
        self._model = as_private_as or database
        self._fd: int | None = None

    @property
    def is_ours(self) -> bool:
        return self._fd is not None

    def acquire(self) -> bool:
        """Take the lock, or keep it, unless another relay holds it."""
        if self._fd is not None and is_at(self._fd, self.path):
            return True
        self.close()
        try:
            # Read access is enough for flock, so whoever may read the file could stop the relay.
            fd = open_private(self.path, os.O_RDONLY, self._model)
        except OSError as error:
            raise ConfigError(
                f"cannot open the lock file {self.path}: {error.strerror};"
                " run as a user who may write the database's folder"
            ) from None
        # `is_held` takes the lock for an instant, which must not pass for another relay.
        for _ in range(3):
            if try_lock(fd, fcntl.LOCK_EX) and is_at(fd, self.path):
                self._fd = fd
                return True
            time.sleep(0.002)
        os.close(fd)
        return False

    def fileno(self) -> int:
        assert self._fd is not None
        return self._fd

    def read_note(self, number: int = 0) -> bytes:
        """What an earlier holder has left in the file."""
        try:
            fd = os.open(self.path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except FileNotFoundError:
            return b""
        try:
            return os.pread(fd, _NOTE_BYTES, number * _NOTE_BYTES)
        finally:
            os.close(fd)

    def write_note(self, note: bytes, number: int = 0) -> None:
        """It is a hint, so a file that another user owns, or a full disk, goes without."""
        with suppress(OSError):
            fd = os.open(self.path, os.O_WRONLY | os.O_NOFOLLOW)
            try:
                os.pwrite(fd, note.ljust(_NOTE_BYTES), number * _NOTE_BYTES)
            finally:
                os.close(fd)

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def remove(self) -> None:
        """Delete the lock file of a database that is gone, unless a relay holds it."""
        with suppress(OSError), open(self.path, "rb") as file:
            if try_lock(file.fileno(), fcntl.LOCK_EX) and is_at(file.fileno(), self.path):
                self.path.unlink()

    def is_held(self) -> bool:
        """Whether some relay is active."""
        try:
            fd = os.open(self.path, os.O_RDONLY)
        except FileNotFoundError:
            return False
        try:
            return not try_lock(fd, fcntl.LOCK_SH)
        finally:
            os.close(fd)


def claim(database_fd: int, lock_fd: int, name: str) -> None:
    """It lasts until the descriptors are closed."""
    if sys.platform != "linux":
        return
    with suppress(OSError):
        ranges.hold(lock_fd, (1, _offset(os.fstat(database_fd))))
        # To a file with a rollback journal, a lock on this byte means that a writer is at work.
        if ranges.is_in_wal_mode(database_fd) and not os.path.exists(f"{name}-journal"):
            ranges.hold(database_fd, ranges.RESERVED)


def is_being_moved(name: str) -> bool:
    """Whether a relay has this file open under another name, or another file under this name."""
    if sys.platform != "linux" or not name:
        return False
    try:
        if (is_another := _is_another_claimed(name)) is not None:
            return is_another
        # Through SQLite, since closing any other descriptor would drop this process's locks.
        flags = [apsw.SQLITE_OPEN_MAIN_DB | apsw.SQLITE_OPEN_READWRITE, 0]
        file = apsw.VFSFile("", name, flags)
        try:
            return file.xCheckReservedLock()
        finally:
            file.xClose()
    except (OSError, apsw.Error):
        return False


def has_replaced_a_claimed_file(name: str) -> bool:
    """If so, the WAL under this name is the other file's."""
    try:
        return bool(_is_another_claimed(name))
    except OSError:
        return False


def _is_another_claimed(name: str) -> bool | None:
    """None if no file is claimed under this name."""
    try:
        with open(name + LOCK_SUFFIX, "rb", buffering=0) as lock:
            found = ranges.held_elsewhere(lock.fileno())
    except FileNotFoundError:
        return None
    # Where flock is made of these locks, as on NFS, it covers the whole file and names none.
    return found.start != _offset(os.stat(name)) if found and found.length == 1 else None


def _offset(info: os.stat_result) -> int:
    return info.st_ino % 2**62


def is_at(fd: int, path: Path) -> bool:
    """A lock on a file that has been removed keeps nobody out."""
    return identity(fd) == identity(path)


def try_lock(fd: int, kind: int) -> bool:
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
