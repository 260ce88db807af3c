"""Which file a path names, and whether it has changed, told from outside and without opening it."""

import ctypes
import os
import struct
import time
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from relay.errors import DatabaseError

Identity = tuple[int, int]

# File times count in the kernel's ticks, of 10 ms at most, or on some file systems in seconds.
_FINE_TICK_NS, _COARSE_TICK_NS = 10**8, 2 * 10**9

_AT_FDCWD = -100
_STATX_BTIME = 0x800
#: Of Linux's `struct statx`: which fields are filled in, and the time of birth.
_STATX = struct.Struct("I76xqI164x")


def identity(file: str | Path | int) -> Identity | None:
    """Of a path or a descriptor."""
    try:
        info = os.stat(file)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return info.st_dev, info.st_ino


def real_path(path: Path) -> str:
    """Absolute, and no symbolic link itself. To resolve each folder too is slow, and no use."""
    if os.path.islink(name := str(path)):
        return os.path.realpath(name)
    return name if name.startswith("/") else str(path.absolute())


class DatabaseFile:
    """The file that a path named when this was made.

    SQLite goes on using a file that has been deleted or replaced, without a word.
    """

    def __init__(self, path: Path, *companions: Path) -> None:
        """The companions must stay in place as well."""
        self.path, self.real_path = path, real_path(path)
        self.wal = f"{self.real_path}-wal"
        self._identities = {each: identity(each) for each in (path, *companions)}
        #: None if there was no such file.
        self.identity = self._identities[path]

    @property
    def has_moved(self) -> bool:
        return identity(self.real_path) != self.identity

    def require_in_place(self) -> None:
        for path, known in self._identities.items():
            if (found := identity(path)) != known:
                raise DatabaseError(
                    f"{path} was {'deleted' if found is None else 'replaced'} while it was open;"
                    " start the relay again, and stop it before you replace its files"
                )

    @property
    def birth(self) -> str:
        """What a rename keeps and a copy does not. An inode alone is soon given to another file."""
        info = os.stat(self.real_path)
        return f"{info.st_ino}:{getattr(info, 'st_birthtime', None) or _born(self.real_path)}"


class Stamp(NamedTuple):
    inode: int
    size: int
    wal_size: int
    written_ns: int

    @property
    def is_fresh(self) -> bool:
        """Whether another write could still leave it the same."""
        tick_ns = _FINE_TICK_NS if self.written_ns % 10**9 else _COARSE_TICK_NS
        return abs(time.time_ns() - self.written_ns) < tick_ns


def stamp(real_path: str) -> Stamp | None:
    """None if the file cannot be reached. An empty WAL, which a mere reader makes, is none."""
    try:
        # The WAL comes first, because a checkpoint moves its commits into the file.
        try:
            wal = os.stat(f"{real_path}-wal")
            wal_size, wal_ns = wal.st_size, wal.st_mtime_ns if wal.st_size else 0
        except FileNotFoundError:
            wal_size = wal_ns = 0
        file = os.stat(real_path)
    except OSError:
        return None
    return Stamp(file.st_ino, file.st_size, wal_size, max(file.st_mtime_ns, wal_ns))


def _born(path: str) -> str:
    """Empty where the system does not say. Python has no call for it on Linux."""
    found = ctypes.create_string_buffer(_STATX.size)
    if _statx() is None or _statx()(_AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME, found):
        return ""
    filled, seconds, nanoseconds = _STATX.unpack(found.raw)
    return f"{seconds}.{nanoseconds:09d}" if filled & _STATX_BTIME else ""


@cache
def _statx() -> Any:
    return getattr(ctypes.CDLL(None), "statx", None)
