"""One file under two names.

SQLite finds the -wal and -shm files by the name that was opened. So a hard link, or a file that is
mounted without its folder, gives one database two logs, which loses commits and corrupts it.
"""

import fcntl
import os
import re
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from relay.errors import ConfigError
from relay.files import ranges
from relay.files.patience import patience_ms

# A process that is opening or closing the file also locks it and not the -shm, for a moment.
_LOOKS = 40
_BETWEEN_LOOKS_S = 0.025


class OpenUnderAnotherName(ConfigError):
    """Using the file under this name would corrupt it."""


def refuse_if_open_under_another(path: Path) -> None:
    """Call it only while this process has no connection to the file, whose locks it would drop."""
    if sys.platform != "linux":
        return
    is_patient = patience_ms.get() >= 1000 * _LOOKS * _BETWEEN_LOOKS_S
    for look in range(_LOOKS if is_patient else 1):
        if look:
            time.sleep(_BETWEEN_LOOKS_S)
        if not _is_locked_without_shm(path):
            return
    raise OpenUnderAnotherName(
        f"another process has {path} open under another name, or with a -shm file that is gone,"
        " and two logs would lose commits and corrupt it; use the same path as the application,"
        " and in a container mount the folder, not the file"
    )


def refuse_second_name(path: Path, info: os.stat_result) -> None:
    """Raise if some process could open the file under another name, now or later."""
    risk = "and using it under two names loses commits and corrupts it"
    if info.st_nlink > 1:
        raise OpenUnderAnotherName(
            f"{path} has {info.st_nlink} hard links, {risk}; keep only the name that the"
            " application uses, and make the others symbolic links or copies"
        )
    if _is_mount_point(path):
        raise OpenUnderAnotherName(
            f"{path} is mounted without its folder, {risk}; mount the folder instead"
        )


def _is_mount_point(path: Path) -> bool:
    # Resolving every folder is slow, and few files have the name of a mount point.
    may_be = os.path.islink(path) or os.fsencode(path.name) in _mount_points()
    return may_be and os.fsencode(path.resolve()) in _mount_points()


def _is_locked_without_shm(path: Path) -> bool:
    try:
        with open(path, "rb", buffering=0) as file:
            # Each connection to a WAL database holds a read lock on it, and one on its -shm.
            held = ranges.held_elsewhere(file.fileno(), ranges.SHARED)
            if not held or held.kind != fcntl.F_RDLCK or not ranges.is_in_wal_mode(file.fileno()):
                return False
        with suppress(FileNotFoundError), open(f"{path.resolve()}-shm", "rb", buffering=0) as shm:
            return not ranges.held_elsewhere(shm.fileno())
    except OSError:
        # SQLite meets the same error next, and that one is explained.
        return False
    return True


@cache
def _mount_points() -> frozenset[bytes]:
    """Each one's path, and its last part."""
    try:
        lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    except OSError:
        return frozenset()
    escaped = (line.split(b" ")[4] for line in lines)
    paths = [re.sub(rb"\\([0-7]{3})", lambda m: bytes([int(m[1], 8)]), e) for e in escaped]
    return frozenset([*paths, *map(os.path.basename, paths)])
