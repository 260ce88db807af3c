"""The file through which `relay status` learns what only the running daemon knows.

It needs no port, so it works with `--listen off` and from another container. Its space is taken
once and then overwritten, so that it can still tell of a full disk.
"""

import json
import os
import time
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import msgspec

from relay.db.files import give_to_owner_of
from relay.monitor.snapshot import DatabaseState, Health
from relay.outbox.store import Store

_RESERVED_BYTES = 64 * 1024
_LONGEST_SILENCE_S = 5.0
_READS = 3


@dataclass(frozen=True)
class Status:
    health: Health
    database: DatabaseState
    config_flags: Sequence[str]
    broker_flags: Sequence[str]


class StatusFile:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._path = store.lock().path.with_suffix(".status")
        self._written: Status | None = None
        self._written_at_s = 0.0

    def is_due(self, status: Status) -> bool:
        silent_s = time.monotonic() - self._written_at_s
        return _steady(status) != self._written or silent_s >= _LONGEST_SILENCE_S

    def write(self, status: Status) -> None:
        """Only the relay that holds the lock may. A failure leaves no file, and stops nothing."""
        self._written, self._written_at_s = _steady(status), time.monotonic()
        line = json.dumps([time.time(), msgspec.to_builtins(self._written)]).encode()
        try:
            # It names subjects and keys, so it is no more readable than the database.
            mode = self._store.db.stat().st_mode & 0o666
            fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, mode)
            with open(fd, "wb") as file:
                is_new = not os.fstat(fd).st_size
                file.write((b"%d\n%s\n" % (zlib.crc32(line), line)).ljust(_RESERVED_BYTES * is_new))
            if is_new:
                give_to_owner_of(self._store.db, self._path)
        except OSError:
            self.remove()

    def remove(self) -> None:
        with suppress(OSError):
            self._path.unlink()

    def read(self) -> Status | None:
        """None if there is none that this version can read. Silence counts as a stall."""
        for _ in range(_READS):
            try:
                checksum, line, _rest = self._path.read_bytes().split(b"\n", 2)
                # Otherwise it is being written.
                if int(checksum) == zlib.crc32(line):
                    at_s, status = msgspec.convert(json.loads(line), tuple[float, Status])
                    quiet_s = status.health.quiet_s + time.time() - at_s
                    return replace(status, health=replace(status.health, quiet_s=quiet_s))
            except (OSError, ValueError, msgspec.ValidationError):
                return None
        return None


def _steady(status: Status) -> Status:
    """Without what changes all the time, or is large and quickly read from the database."""
    health = replace(status.health, quiet_s=0.0) if status.health.healthy else status.health
    database = replace(status.database, sources={}, lanes={}, failed_executions=())
    return replace(status, health=health, database=database)
