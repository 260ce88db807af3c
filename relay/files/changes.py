"""Learning that another process may have committed, without polling for it.

A write to the WAL is a hint and no more: it comes before the commit is visible, by as long as an
fsync takes. So each hint is followed by more looks at growing intervals, then a slow poll.
"""

import errno
import os
import select
import sys
import time
from collections.abc import Iterator, Set
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path

from relay.files.identity import real_path

#: The pauses between the looks that follow a hint.
FOLLOW_UPS_S = (*[0.001] * 5, 0.002, 0.003, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2)
POLL_S = 1.0
#: Where there are no hints, polling is all there is.
BLIND_POLL_S = 0.02

# From inotify(7).
_MODIFY, _CLOSE_WRITE, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 0x2, 0x8, 0x40, 0x80, 0x100, 0x200
_ATTRIB, _DELETE_SELF, _MOVE_SELF, _OVERFLOW, _ONLY_FOLDER = 0x4, 0x400, 0x800, 0x4000, 0x1000000


class Change(Enum):
    WRITTEN = auto()
    #: By one that could have written it.
    CLOSED = auto()
    CAME = auto()
    WENT = auto()
    #: Events were lost, so anything may have happened.
    UNKNOWN = auto()


_CHANGES = {_MODIFY: Change.WRITTEN, _CLOSE_WRITE: Change.CLOSED}
_CHANGES |= dict.fromkeys((_MOVED_TO, _CREATE), Change.CAME)
_CHANGES |= dict.fromkeys((_MOVED_FROM, _DELETE, _DELETE_SELF, _MOVE_SELF), Change.WENT)
_OF_FOLDER = sum(_CHANGES) | _ONLY_FOLDER
# Deleting a file that is open only changes its count of links.
_CHANGES[_ATTRIB] = Change.WENT
_OF_FILE, _KNOWN = _ATTRIB | _MOVE_SELF, sum(_CHANGES)


class FileWatch:
    """One inotify instance, for any number of files and folders. It opens none of them."""

    def __init__(self) -> None:
        """Raises OSError where there is no inotify, or no instance of it to spare."""
        if sys.platform != "linux":
            raise OSError("inotify is Linux's alone")
        from inotify_simple import INotify

        self._inotify = INotify(nonblocking=True)
        self.fd: int = self._inotify.fileno()
        self._watches: dict[str, int] = {}
        #: Links can give one folder several paths.
        self._paths: dict[int, set[str]] = {}

    def close(self) -> None:
        self._inotify.close()

    def __contains__(self, path: str) -> bool:
        return path in self._watches

    def add(self, path: str, is_file: bool = False) -> bool:
        """Says whether it was not watched by that path before. Raises OSError.

        Of a file it tells when it goes, and of a WAL also when it is written.
        """
        events = _OF_FILE | _MODIFY * path.endswith("-wal") if is_file else _OF_FOLDER
        try:
            watch = self._inotify.add_watch(path, events)
        except OSError as error:
            self._remove(path)
            if error.errno in (errno.ENOENT, errno.ENOTDIR):
                return False
            raise
        if self._watches.get(path) == watch:
            return False
        self._remove(path)
        self._watches[path] = watch
        self._paths.setdefault(watch, set()).add(path)
        return True

    def keep_only(self, paths: Set[str]) -> None:
        for path in self._watches.keys() - paths:
            self._remove(path)

    def wait(self, timeout_s: float) -> bool:
        """Says whether there is a change to read."""
        poll = select.poll()
        poll.register(self.fd, select.POLLIN)
        return bool(poll.poll(timeout_s * 1000))

    def read(self, ignored: tuple[str, ...] = ()) -> Iterator[tuple[Change, str]]:
        """Each change so far, with the path of its file or folder, unless that ends so."""
        for watch, mask, _, name in dict.fromkeys(self._inotify.read(timeout=0)):
            if mask & _OVERFLOW:
                yield Change.UNKNOWN, ""
            elif (change := _CHANGES.get(mask & _KNOWN)) and not name.endswith(ignored):
                for path in tuple(self._paths.get(watch, ())):
                    yield change, f"{path.rstrip('/')}/{name}" if name else path

    def _remove(self, path: str) -> None:
        if (watch := self._watches.pop(path, None)) is None:
            return
        self._paths[watch].remove(path)
        if not self._paths[watch]:
            del self._paths[watch]
            # The kernel has already ended the watch of a folder that is deleted.
            with suppress(OSError):
                self._inotify.rm_watch(watch)


class WalWatch:
    """For a blocking caller, which looks at the database after each `wait`.

    Make it before the first look, and while a connection to the database is open.
    """

    def __init__(self, database: Path) -> None:
        self._follow_ups = iter(FOLLOW_UPS_S)
        self._watch: FileWatch | None = None
        self._has_hints = False
        with suppress(OSError):
            self._watch = FileWatch()
            self._has_hints = self._watch.add(f"{real_path(database)}-wal", is_file=True)

    def wait(self, timeout_s: float | None = None) -> None:
        """Return when it is worth looking again, or after the timeout."""
        pause_s = next(self._follow_ups, POLL_S) if self._has_hints else BLIND_POLL_S
        if timeout_s is not None:
            pause_s = max(0.0, min(pause_s, timeout_s))
        if self._watch is None:
            time.sleep(pause_s)
        elif self._watch.wait(pause_s):
            os.read(self._watch.fd, 65536)
            self._follow_ups = iter(FOLLOW_UPS_S)

    def close(self) -> None:
        if self._watch is not None:
            self._watch.close()
