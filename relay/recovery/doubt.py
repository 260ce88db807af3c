"""Telling the next relay which rows may have been sent without being marked.

A stream that no longer shows a message cannot say whose it was. If the row may have been sent, it
passes for a repeat. So a start must not put rows in doubt that no relay has touched.
"""

import time
from collections.abc import Mapping
from zlib import crc32

from msgspec import DecodeError, Struct, json

from relay.clock import now_ms
from relay.files.lock import ActiveLock
from relay.outbox.streams import Checkpoint

_NOTE = 1
#: So a busy relay need not write for each send.
_AHEAD_MS = 20


class _Note(Struct):
    #: Nothing has been sent after this.
    sent_by_ms: int
    #: If all of that was marked: the checkpoints then, and the time of the last doubt.
    digest: int | None = None
    doubted_at_ms: int = 0


class DoubtNote:
    """It is kept in the lock file, where no restore reaches it."""

    def __init__(self, lock: ActiveLock) -> None:
        self._lock = lock
        self._note: _Note | None = None

    def doubted_at_ms(self, checkpoints: Mapping[str, Checkpoint], migrated_at_ms: int) -> int:
        """No row that was made after this has been sent without an answer."""
        try:
            note = json.decode(self._lock.read_note(_NOTE), type=_Note)
        except DecodeError:
            has_sent = any(each.acked_at_ms for each in checkpoints.values())
            return now_ms() if has_sent else migrated_at_ms
        # A power cut may have undone a later note.
        if note.sent_by_ms < now_ms() - time.monotonic() * 1000:
            return now_ms()
        self._note = note
        return note.doubted_at_ms if note.digest == _digest(checkpoints) else note.sent_by_ms

    def sending(self) -> None:
        if not self._note or self._note.digest is not None or now_ms() > self._note.sent_by_ms:
            self._write(_Note(now_ms() + _AHEAD_MS))

    def all_marked(self, checkpoints: Mapping[str, Checkpoint], doubted_at_ms: int) -> None:
        sent_by_ms = self._note.sent_by_ms if self._note else now_ms()
        self._write(_Note(sent_by_ms, _digest(checkpoints), doubted_at_ms))

    def _write(self, note: _Note) -> None:
        self._note = note
        self._lock.write_note(json.encode(note), _NOTE)


def _digest(checkpoints: Mapping[str, Checkpoint]) -> int:
    return crc32(json.encode({name: each.last_seq for name, each in checkpoints.items()}))
