"""Who may use a database's files.

Nothing here opens the database or its -shm file except through SQLite: closing any other
descriptor of them would drop every lock that this process holds on them.
"""

import os
import pwd
import shlex
import stat
from functools import cache
from pathlib import Path

from relay.errors import ConfigError, DatabaseError
from relay.files.identity import real_path
from relay.files.names import refuse_second_name


def beside(path: Path, suffix: str) -> Path:
    """A companion file. Like SQLite's own, it lies beside the target of a symbolic link."""
    return Path(f"{real_path(path)}{suffix}")


@cache
def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"#{uid}"


def give_to_owner_of(model: Path, path: Path) -> None:
    """What root creates must not lock the application's user out."""
    if os.geteuid() == 0:
        owner = model.stat()
        os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)


def sync_files(*paths: Path | str) -> None:
    """Only for a WAL or a folder, on which SQLite holds no lock."""
    for path in paths:
        try:
            fd = os.open(path, os.O_RDONLY)
            try:
                getattr(os, "fdatasync", os.fsync)(fd)
            finally:
                os.close(fd)
        except OSError as error:
            raise DatabaseError(f"cannot sync {path}: {error.strerror}; check the disk") from None


def init_command(path: Path) -> str:
    return f"`relay init --db {shlex.quote(str(path))}`"


def check_access(path: Path, *, writable: bool) -> None:
    try:
        info = path.stat()
    except FileNotFoundError:
        raise ConfigError(
            f"{path} does not exist; check the path, or create it with {init_command(path)}"
        ) from None
    except OSError as error:
        raise ConfigError(f"cannot reach {path}: {error.strerror}; check the path") from None
    if not stat.S_ISREG(info.st_mode):
        raise ConfigError(f"{path} is not a file; give the path of the database itself")
    refuse_second_name(path, info)
    owner = user_name(info.st_uid)
    real = real_path(path)
    companions = [f"{real}-wal", f"{real}-shm"]
    if writable:
        # SQLite opens a file that it cannot write as read-only, and says nothing.
        for file in (str(path), *companions):
            if _is_read_only(file):
                raise ConfigError(
                    f"{file} is read-only for {user_name(os.geteuid())}; make it writable,"
                    f" or run as the database's owner, {owner}"
                )
    # As root, SQLite hands the files that it creates to the database's owner.
    stranger = os.geteuid() not in (0, info.st_uid)
    if stranger and not all(map(os.path.exists, companions)) and not _is_shared(path, info):
        raise ConfigError(
            f"{path} belongs to {owner}, who could not write the -wal and -shm files that"
            f" opening it would create; run as that user: sudo -u {shlex.quote(owner)} relay ..."
        )


def _is_read_only(path: str) -> bool:
    # The last connection to close deletes the -wal and -shm files, which may happen at any moment.
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        return False
    denied = not os.access(path, os.W_OK, effective_ids=True) and os.path.exists(path)
    return not mode & 0o222 or (denied and not os.access(path, os.W_OK, effective_ids=True))


def _is_shared(path: Path, info: os.stat_result) -> bool:
    """Whether the owner could write a file that this user creates with the database's mode."""
    if info.st_uid == 0 or info.st_mode & stat.S_IWOTH:
        return True
    folder = path.resolve().parent.stat()
    group = folder.st_gid if folder.st_mode & stat.S_ISGID else os.getegid()
    try:
        owner = pwd.getpwuid(info.st_uid)
    except KeyError:
        return False
    return bool(info.st_mode & stat.S_IWGRP) and group in os.getgrouplist(
        owner.pw_name, owner.pw_gid
    )
