"""The files through which `relay status` learns what only the running daemon knows.

They need no port, so they work with `--listen off` and from another container. Their space is taken
once and then overwritten, so that they can still tell of a full disk.
"""

import json
import os
import re
import secrets
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import msgspec

from relay.files.access import give_to_owner_of
from relay.files.globs import Globs
from relay.files.presence import Presence, find_post
from relay.problems import Problem
from relay.sources.store import Store
from relay.status.commands import Commands
from relay.status.model import IDLE, Health, Live, Snapshot, Standing
from relay.status.verdict import DOCTOR

_RESERVED_BYTES = 64 * 1024
_LONGEST_SILENCE_S = 5.0
_READS = 3
_SECRET_OF_MANY = ".daemon-relay.secret"


@dataclass(frozen=True)
class Entry:
    """Of one database."""

    live: Live = IDLE.live
    problem: Problem | None = None
    is_standby: bool = False


@dataclass(frozen=True)
class DaemonStatus:
    health: Health
    #: By name, those that have anything to tell.
    databases: Mapping[str, Entry]
    dead_holds_key: bool
    config_flags: Sequence[str]
    broker_flags: Sequence[str]
    #: Of the page, without its secret.
    url: str | None

    @classmethod
    def of(
        cls, now: Snapshot, commands: Commands, dead_holds_key: bool, url: str | None
    ) -> "DaemonStatus":
        """Without what changes all the time."""
        health = replace(now.health, quiet_s=0.0) if now.health.healthy else now.health
        if commands.databases:
            # They name subjects, and no one database's mode guards this file.
            health = replace(health, stream_repairs=tuple(map(_by_doctor, health.stream_repairs)))
        entries = {}
        for each in now.databases:
            live, is_standby = each.status.live, each.standing is Standing.STANDBY
            if live is not IDLE.live:
                roughly_ms = live.published_at_ms // 5000 * 5000 * live.is_flowing
                live = replace(live, published_at_ms=roughly_ms)
            if each.problem or is_standby or (live is not IDLE.live and live != IDLE.live):
                entries[each.name] = Entry(live, each.problem, is_standby)
        flags = commands.config_flags, commands.broker_flags
        return cls(health, entries, dead_holds_key, *flags, url)


def _by_doctor(repair: Problem) -> Problem:
    remedy = f"{repair.remedy}, by the command that this prints"
    return replace(
        repair, cause="a stream is missing or must change", remedy=remedy, command=DOCTOR
    )


class StatusFiles:
    """Beside the one database, or else in the root folder of each pattern."""

    def __init__(self, commands: Commands) -> None:
        self._store = commands.store
        globs = Globs(commands.databases) if commands.databases else None
        self._roots = list(globs.roots) if globs else []
        self._presences = [Presence(root, globs) for root in self._roots if globs]
        self._written: DaemonStatus | None = None
        self._written_at_s = 0.0

    def is_due(self, status: DaemonStatus) -> bool:
        silent_s = time.monotonic() - self._written_at_s
        return status != self._written or silent_s >= _LONGEST_SILENCE_S

    def write(self, status: DaemonStatus) -> None:
        """Only an active relay may. A failure leaves no file, and stops nothing."""
        self._written, self._written_at_s = status, time.monotonic()
        line = json.dumps([time.time(), msgspec.to_builtins(status)]).encode()
        content = b"%d\n%s\n" % (zlib.crc32(line), line)
        for presence in self._presences:
            presence.post(content, _RESERVED_BYTES)
        if not self._presences:
            self._write_beside(content)

    def close(self) -> None:
        for presence in self._presences:
            presence.close()
        if self._written and not self._presences:
            remove_status(self._store)
        self._written = None

    def secret(self) -> str:
        """That of the page. It outlasts a restart, in files that only their owner can read."""
        paths = [root / _SECRET_OF_MANY for root in self._roots] or [_secret_path(self._store)]
        # The link shows every database, so among many it is for the daemon's own user alone.
        model = None if self._roots else self._store.db
        owners = {os.geteuid()}
        with suppress(OSError):
            owners |= {model.stat().st_uid} if model else set()
        kept = [_read_secret(path, owners) for path in paths]
        secret = next(filter(None, kept), None) or secrets.token_hex(16)
        for path in (path for path, found in zip(paths, kept, strict=True) if found != secret):
            with suppress(OSError):
                path.unlink(missing_ok=True)
                with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
                    file.write(secret)
                if model:
                    give_to_owner_of(model, path)
        return secret

    def _write_beside(self, content: bytes) -> None:
        db, path = self._store.db, _status_path(self._store)
        try:
            mode = db.stat().st_mode & 0o666
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, mode), "wb") as file:
                is_new = not os.fstat(file.fileno()).st_size
                os.fchmod(file.fileno(), mode)
                file.write(content.ljust(_RESERVED_BYTES * is_new))
            if is_new:
                give_to_owner_of(db, path)
        except OSError:
            remove_status(self._store)


def remove_status(store: Store) -> None:
    with suppress(OSError):
        _status_path(store).unlink()


def link_to(url: str, secret: str) -> str:
    return f"{url}?secret={secret}"


@dataclass(frozen=True)
class Answer:
    """What a daemon says of one database."""

    status: DaemonStatus
    entry: Entry
    secret_path: Path

    @property
    def link(self) -> str | None:
        """It has the secret, if this user may read that."""
        url, secret = self.status.url, _read_secret(self.secret_path)
        return link_to(url, secret) if url and secret else url


def ask_daemon(store: Store) -> tuple[bool, Answer | None]:
    """Whether a relay serves the database, and what it says of it, if that can be read."""
    is_held, answer = store.lock().is_held(), None
    if own := _read(_status_path(store).read_bytes) if is_held else None:
        answer = Answer(own, own.databases.get("", Entry()), _secret_path(store))
    # One that a killed relay has left is silent, and the lock is then another's.
    post = None if own and own.health.healthy else find_post(store.db)
    if post is None or (status := _read(post.content)) is None:
        return is_held or post is not None, answer
    entry = status.databases.get(post.name, Entry())
    if entry.is_standby and is_held:
        return True, answer
    return True, Answer(status, entry, post.path.with_name(_SECRET_OF_MANY))


def _status_path(store: Store) -> Path:
    return store.lock().path.with_suffix(".status")


def _secret_path(store: Store) -> Path:
    return store.lock().path.with_suffix(".secret")


def _read_secret(path: Path, owners: set[int] | None = None) -> str | None:
    """None if it is missing, or others could have read or written it."""
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    with suppress(OSError), open(os.open(path, flags), "rb") as file:
        info, content = os.fstat(file.fileno()), file.read(64) or b""
        is_private = not info.st_mode & 0o077 and (owners is None or info.st_uid in owners)
        if is_private and re.fullmatch(b"[0-9a-f]{32}", content):
            return content.decode()
    return None


def _read(content: Callable[[], bytes]) -> DaemonStatus | None:
    """None if there is none that this version can read. Silence counts as a stall."""
    for _ in range(_READS):
        try:
            checksum, line, _rest = content().split(b"\n", 2)
            # Otherwise it is being written.
            if int(checksum) == zlib.crc32(line):
                at_s, status = _decode(line)
                quiet_s = status.health.quiet_s + time.time() - at_s
                return replace(status, health=replace(status.health, quiet_s=quiet_s))
        except (OSError, ValueError, msgspec.ValidationError):
            return None
    return None


# A command on many databases reads the same line for each.
@lru_cache(maxsize=4)
def _decode(line: bytes) -> tuple[float, DaemonStatus]:
    return msgspec.convert(json.loads(line), tuple[float, DaemonStatus])
