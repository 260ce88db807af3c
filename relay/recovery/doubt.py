"""Telling the next relay from when on no row has been sent without an answer.

A stream that no longer shows a message cannot say whose it was. If the row may have been sent, it
passes for a repeat. So a start must not put rows in doubt that no relay has touched.
"""

import time
from collections.abc import Mapping
from contextlib import suppress
from zlib import crc32

from msgspec import DecodeError, json

from relay.clock import now_ms
from relay.files.lock import ActiveLock
from relay.outbox.streams import Checkpoint

_NOTE = 1
_SENDING = b"sending"


def note_sending(lock: ActiveLock) -> None:
    lock.write_note(_SENDING, _NOTE)


def note_all_marked(lock: ActiveLock, checkpoints: Mapping[str, Checkpoint], at_ms: int) -> None:
    """`at_ms` is the time of the last doubt."""
    lock.write_note(json.encode((now_ms(), _digest(checkpoints), at_ms)), _NOTE)


def last_doubt_ms(lock: ActiveLock, checkpoints: Mapping[str, Checkpoint]) -> int:
    """Now, unless the note holds. A restore undoes marks, and a power cut may undo the note."""
    if not (note := lock.read_note(_NOTE).strip(b"\0 ")) and not checkpoints:
        return 0
    with suppress(DecodeError):
        noted_ms, digest, at_ms = json.decode(note, type=tuple[int, int, int])
        if digest == _digest(checkpoints) and noted_ms > now_ms() - time.monotonic() * 1000:
            return at_ms
    return now_ms()


def _digest(checkpoints: Mapping[str, Checkpoint]) -> int:
    return crc32(json.encode({name: each.last_seq for name, each in checkpoints.items()}))
