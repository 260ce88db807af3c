"""Making the relay's own files as private as the database that they tell of."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from relay.files.identity import real_path

_OWNER, _GROUP, _OTHERS = 0o600, 0o060, 0o006


def open_private(path: Path, flags: int, database: Path) -> int:
    """Open or create a file that those may use who may use the database, and nobody else.

    One that exists gets that mode too, if it is ours to change.
    """
    fd = os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW, _OWNER)
    with suppress(OSError):
        info, model = os.fstat(fd), os.stat(database)
        if info.st_uid != model.st_uid and info.st_nlink == 1 and os.geteuid() == 0:
            # What root creates must not lock the application's user out.
            os.fchown(fd, model.st_uid, -1)
        _set_mode(fd, info, _mode_for(fd, info, path, database, model))
    return fd


def restrict(path: Path, database: Path) -> None:
    """Take away any access that the database does not give. Raises OSError if it may not.

    It opens nothing, so it drops none of SQLite's locks.
    """
    with suppress(FileNotFoundError):
        info = path.stat()
        _set_mode(path, info, info.st_mode & _mode_for(path, info, path, database, database.stat()))


def _set_mode(file: int | Path, info: os.stat_result, mode: int) -> None:
    if stat.S_IMODE(info.st_mode) != mode:
        os.chmod(file, mode)


def _mode_for(
    file: int | Path, info: os.stat_result, path: Path, database: Path, model: os.stat_result
) -> int:
    """It gives the file the database's group, where it can."""
    shared = model.st_mode & (_GROUP | _OTHERS)
    if os.path.dirname(path) != os.path.dirname(real_path(database)):
        shared &= _allowed_by_folders(database, model.st_gid)
    if shared & _GROUP and info.st_gid != model.st_gid:
        try:
            os.chown(file, -1, model.st_gid)
        except PermissionError:
            shared &= (shared & _OTHERS) << 3 | _OTHERS
    return _OWNER | shared


def _allowed_by_folders(database: Path, group: int) -> int:
    """A database that all may read is private still, in a folder that they may not enter."""
    allowed = _GROUP | _OTHERS
    for folder in map(os.stat, database.resolve().parents):
        if not folder.st_mode & stat.S_IXOTH:
            allowed &= _GROUP if folder.st_mode & stat.S_IXGRP and folder.st_gid == group else 0
    return allowed
