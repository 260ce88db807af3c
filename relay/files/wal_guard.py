"""Having a file open that its owner may take for closed, and so rename, replace or delete.

The last connection to close moves the WAL's commits into the file. While the relay has it open, the
application's is not the last, and the WAL keeps them under the file's old name. There a renamed
file would miss them, and a file that takes the name would be ruined by them. So the relay empties
the WAL in the application's place, and locks other processes out meanwhile, as SQLite would.

Nothing stops an application from closing, moving and opening the file before the relay has run at
all, unless it heeds the relay's claim. The commits are then stranded, and kept for an operator.
"""

import fcntl
import os
import threading
from contextlib import suppress

import apsw

from relay.files import ranges, stranded
from relay.files.identity import DatabaseFile, Identity, identity
from relay.files.lock import claim

#: This process's, by file. A file may move to a name that another of them has just left.
_held: dict[Identity | None, "WalGuard"] = {}
_held_lock = threading.Lock()


class WalGuard:
    """Make it before the process's first connection to the file, and close it after the last."""

    def __init__(self, file: DatabaseFile, lock_fd: int) -> None:
        self.real_path = real_path = file.real_path
        self._wal = file.wal
        try:
            # Nothing is written through it, but a write lock needs the access.
            self._fd = os.open(real_path, os.O_RDWR | os.O_NONBLOCK)
        except OSError:
            self._fd = os.open(real_path, os.O_RDONLY | os.O_NONBLOCK)
        self._seen = os.fstat(self._fd)
        self._file = identity(self._fd)
        self._our_wal: Identity | None = None
        self._version_when_empty: tuple[int, int] | None = None
        claim(self._fd, lock_fd, real_path)
        with _held_lock:
            _held[self._file] = self

    def close(self) -> None:
        try:
            # It may have moved while the connections were closing.
            self._settle()
        finally:
            with _held_lock:
                if _held.get(self._file) is self:
                    del _held[self._file]
                os.close(self._fd)

    def connected(self) -> None:
        self._our_wal = identity(self._wal)

    @property
    def has_moved(self) -> bool:
        return identity(self.real_path) != self._file

    @property
    def has_its_wal(self) -> bool:
        return identity(self._wal) == self._our_wal

    def has_commits(self) -> bool:
        try:
            wal = os.stat(self._wal)
        except OSError:
            return False
        return wal.st_size > 0 and (wal.st_dev, wal.st_ino) == self._our_wal

    def is_left_with_commits(self) -> bool:
        """Whether the WAL has any, and no other process has the file open."""
        info = os.fstat(self._fd)
        if self.has_moved:
            return False
        self._seen = info
        return self.has_commits() and not ranges.held_elsewhere(self._fd, ranges.SHARED)

    def keep_others_out(self) -> bool:
        """Have other processes wait to open the file. False if one has it open already.

        One that opens it under a new name has another WAL, and would see half a checkpoint.
        """
        return self._lock(fcntl.LOCK_EX)

    def checkpoint(self, conn: apsw.Connection) -> None:
        """For a WAL that has grown long."""
        if not self.empty_wal(conn) and not self.has_moved:
            conn.wal_checkpoint("main", apsw.SQLITE_CHECKPOINT_PASSIVE)

    def empty_wal(self, conn: apsw.Connection) -> bool:
        """Give it the connection that writes. False if somebody is in the way."""
        is_alone = self.has_commits() and self.keep_others_out()
        try:
            if is_alone and (not self.has_moved or self._is_wal_still_good()):
                conn.wal_checkpoint("main", apsw.SQLITE_CHECKPOINT_TRUNCATE)
                self._seen = os.fstat(self._fd)
            version = self._version(conn)
            if self.has_commits():
                return False
            self._version_when_empty = version
            return True
        except apsw.Error:
            return False
        finally:
            if is_alone and not self.has_moved:
                self._lock(fcntl.LOCK_SH)

    def hand_back(self, conn: apsw.Connection) -> None:
        """Call it before the connections close. SQLite leaves the WAL of a file that has moved.

        It would empty any other, but apsw stops every thread while it closes, for both syncs.
        """
        if self.is_left_with_commits():
            self.empty_wal(conn)
        if not self.has_moved:
            return
        is_all_ours = False
        if self._is_wal_used_up():
            stranded.report_shared(self.real_path, self._new_name())
        elif self.has_commits() and not self.empty_wal(conn):
            with suppress(apsw.Error):
                is_all_ours = self._version(conn) == self._version_when_empty
        self._settle(is_all_ours=is_all_ours)

    def _settle(self, *, is_all_ours: bool = False) -> None:
        """Leave no commits under the old name of a file that has moved, or else say so."""
        has_commits, self._our_wal = self.has_commits(), None
        if not has_commits or not self.has_moved:
            return
        # Either lock keeps whoever closes the file under its new name from writing to it.
        if not (is_alone := self.keep_others_out()):
            self._lock(fcntl.LOCK_SH)
        new_name = self._new_name()
        is_used_anew = self._is_written() or bool(new_name and os.path.exists(f"{new_name}-shm"))
        try:
            if self._is_successor_open():
                stranded.report_shared(self.real_path, new_name)
            elif not os.fstat(self._fd).st_nlink:
                if is_alone:
                    os.unlink(self._wal)
            elif is_alone and new_name and self._is_wal_still_good(to_move=True):
                os.rename(self._wal, f"{new_name}-wal")
            elif not is_used_anew:
                stranded.report_left(self._wal, new_name, "another process has it open")
            elif is_all_ours:
                os.unlink(self._wal)
                stranded.report_repeats(new_name)
            else:
                stranded.keep(self.real_path, self._fd, new_name, is_whole=not self._is_written())
        except OSError as error:
            stranded.report_left(self._wal, new_name, str(error))

    def _version(self, conn: apsw.Connection) -> tuple[int, int]:
        """It changes when another connection commits, or anything is written to the file itself."""
        return conn.execute("PRAGMA data_version").get, os.fstat(self._fd).st_mtime_ns

    def _lock(self, kind: int) -> bool:
        try:
            fcntl.lockf(self._fd, kind | fcntl.LOCK_NB, *ranges.SHARED)
        except OSError:
            return False
        return True

    def _new_name(self) -> str | None:
        with suppress(OSError):
            if identity(name := os.readlink(f"/proc/self/fd/{self._fd}")) == self._file:
                return name
        return None

    def _is_wal_still_good(self, *, to_move: bool = False) -> bool:
        """Old pages must not go over those that were written under the new name."""
        with _held_lock:
            of_others = [each._our_wal for each in _held.values()]
        with suppress(OSError):
            if new_name := self._new_name():
                wal = os.stat(f"{new_name}-wal")
                # Whoever wrote there was not the last to close the file either, and so left a WAL.
                is_in_the_way = to_move if (wal.st_dev, wal.st_ino) in of_others else wal.st_size
                if is_in_the_way:
                    return False
        return not self._is_written() and not self._is_successor_open()

    def _is_wal_used_up(self) -> bool:
        """The last to close a file that took the name may move the WAL into that, and delete it."""
        names = filter(None, (self.real_path, self._new_name()))
        is_gone = self._our_wal not in (None, *(identity(f"{name}-wal") for name in names))
        return is_gone and os.fstat(self._fd).st_nlink > 0 and os.path.exists(self.real_path)

    def _is_written(self) -> bool:
        """Whether the file itself has been, since it moved."""
        info = os.fstat(self._fd)
        # A rename sets only the second of these two times, and a write sets both.
        return info.st_mtime_ns != self._seen.st_mtime_ns and info.st_mtime_ns >= info.st_ctime_ns

    def _is_successor_open(self) -> bool:
        """Whoever has opened the file that took the name is using the same WAL."""
        with _held_lock, suppress(OSError):
            # To open and close a file that this process has open would drop its locks.
            if ours := _held.get(identity(self.real_path)):
                return bool(ranges.held_elsewhere(ours._fd, ranges.SHARED))
            with open(self.real_path, "rb", buffering=0) as successor:
                return bool(ranges.held_elsewhere(successor.fileno(), ranges.SHARED))
        return False
