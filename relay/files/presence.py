"""How a daemon of many databases shows that it serves one that it has closed.

It holds no lock on such a file. So it holds one on a hidden file in the root folder of each of its
patterns, and a command looks for that in the folders above the database. The file's first line has
the patterns, and the rest is the daemon's to fill. Anybody can put such a file in a folder like
/tmp, so a command heeds only one that belongs to root or to the database's owner.
"""

import fcntl
import glob
import json
import os
import stat
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from relay.errors import InvalidArgument
from relay.files.access import give_to_owner_of
from relay.files.globs import Globs
from relay.files.lock import is_at, try_lock

#: One for each daemon whose patterns start in the folder.
_SLOTS = [f".daemon{number}-relay.status" for number in range(16)]


class Presence:
    """In one root folder. A failure leaves no file, and stops nothing."""

    def __init__(self, root: Path, globs: Globs) -> None:
        self._root = root
        start = os.path.join(glob.escape(str(root)), "")
        below = [each.removeprefix(start) for each in globs.patterns if each.startswith(start)]
        self._first_line = json.dumps(below).encode() + b"\n"
        self._held: tuple[int, Path] | None = None

    def post(self, content: bytes, reserved_bytes: int) -> None:
        """Space is taken once and then overwritten, so that it can still tell of a full disk."""
        try:
            if self._held and not is_at(*self._held):
                self.close()
            is_new = self._held is None
            if held := self._held or self._take():
                self._held = held
                os.pwrite(held[0], (self._first_line + content).ljust(reserved_bytes * is_new), 0)
        except OSError:
            self.close()

    def close(self) -> None:
        if self._held:
            (fd, path), self._held = self._held, None
            with suppress(OSError):
                if is_at(fd, path):
                    path.unlink()
            os.close(fd)

    def _take(self) -> tuple[int, Path] | None:
        # It names databases, so it is no more readable than their folder.
        mode = self._root.stat().st_mode & 0o644
        for path in (self._root / slot for slot in _SLOTS):
            try:
                fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, mode)
            except OSError:
                continue
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.geteuid() == 0 and os.fstat(fd).st_mode & stat.S_IROTH:
                    # The databases may have several owners, and all of them trust root.
                    os.fchown(fd, 0, -1)
                else:
                    give_to_owner_of(self._root, path)
            except OSError:
                os.close(fd)
            else:
                return fd, path
        return None


@dataclass(frozen=True)
class Post:
    """The file of a running daemon whose patterns match a database."""

    path: Path
    #: What that daemon calls the database.
    name: str

    def content(self) -> bytes:
        return self.path.read_bytes().partition(b"\n")[2]


def find_post(database: Path) -> Post | None:
    for path in dict.fromkeys((Path(os.path.abspath(database)), database.resolve())):
        for folder in map(str, path.parents):
            for file in (f"{folder}/{slot}" for slot in _SLOTS):
                # Nearly all are missing, and this is the cheapest way to learn it.
                line = os.access(file, os.R_OK) and _first_line_if_held(file, database)
                if line and (globs := _globs(folder, line)) and (name := globs.name_of(path)):
                    return Post(Path(file), name)
    return None


def _first_line_if_held(path: str, database: Path) -> bytes | None:
    flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW
    with suppress(OSError), open(os.open(path, flags), "rb") as file:
        is_trusted = os.fstat(file.fileno()).st_uid in (0, database.stat().st_uid)
        if is_trusted and not try_lock(file.fileno(), fcntl.LOCK_SH):
            return file.readline()
    return None


@lru_cache
def _globs(folder: str, line: bytes) -> Globs | None:
    try:
        return Globs(os.path.join(glob.escape(folder), each) for each in json.loads(line))
    except (ValueError, TypeError, InvalidArgument):
        return None
