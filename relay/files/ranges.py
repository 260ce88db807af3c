"""Locks on ranges of a file's bytes, which is how SQLite's connections know of each other."""

import fcntl
import os
import struct
import sys
from contextlib import suppress
from typing import NamedTuple

#: A length and a start. Each connection to a WAL database holds a read lock on the first.
SHARED, RESERVED = (510, 0x40000002), (1, 0x40000001)
_WHOLE = 0, 0
#: The bytes of the -shm file that a write transaction locks, and that each connection does.
WRITER, ATTACHED = (1, 120), (1, 128)
#: The header of a database in WAL mode has these bytes, at this start and length.
WAL_MODE, WAL_MODE_AT = b"\x02\x02", (18, 2)
#: Unlike F_GETLK, it reports this process's own locks too.
ASK_ABOUT_ANY = getattr(fcntl, "F_OFD_GETLK", fcntl.F_GETLK)
#: Linux's `struct flock`: type, whence, start, length and pid.
_FLOCK = struct.Struct("hhqqi4x")


class Held(NamedTuple):
    kind: int
    start: int
    length: int


def is_in_wal_mode(fd: int) -> bool:
    return os.pread(fd, *reversed(WAL_MODE_AT)) == WAL_MODE


def held_elsewhere(fd: int, span: tuple[int, int] = _WHOLE) -> Held | None:
    """A lock that another process has there, in any container. None where none can tell."""
    if sys.platform != "linux":
        return None
    found = fcntl.fcntl(fd, fcntl.F_GETLK, describe(fcntl.F_WRLCK, span))
    kind, _, start, length, _ = _FLOCK.unpack(found)
    return None if kind == fcntl.F_UNLCK else Held(kind, start, length)


def has_writer(database: str) -> bool:
    """Whether another process is in a write transaction, on a file that this one has open.

    It asks through SQLite's own descriptor, as closing another would drop this process's locks.
    """
    shm = os.stat(f"{database}-shm")
    for fd in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            if os.path.samestat(os.fstat(fd), shm):
                os.lseek(fd, WRITER[1], os.SEEK_SET)
                try:
                    os.lockf(fd, os.F_TEST, 1)
                except (BlockingIOError, PermissionError):
                    return True
    return False


def is_written_here(fd: int, span: tuple[int, int]) -> bool:
    """Whether this process has a write lock there."""
    kind, *_, pid = _FLOCK.unpack(fcntl.fcntl(fd, ASK_ABOUT_ANY, describe(fcntl.F_RDLCK, span)))
    return bool(kind == fcntl.F_WRLCK and pid == os.getpid())


def hold(fd: int, span: tuple[int, int]) -> None:
    """Take a read lock that is the descriptor's own, so that closing another does not drop it."""
    if sys.platform == "linux":
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, describe(fcntl.F_RDLCK, span))


def describe(kind: int, span: tuple[int, int]) -> bytes:
    length, start = span
    return _FLOCK.pack(kind, os.SEEK_SET, start, length, 0)
