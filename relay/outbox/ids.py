"""The message ids that the relay makes. Any other may be one that another database has chosen too.

They are 32 hex digits. Six are a mark, and four are the end of the row's `created_at_ms`, which
tells the row that an id was made for from one that a service has passed it on to. The default of
`message_id` has the same form.
"""

import os
from collections.abc import Sequence
from random import Random
from time import time_ns

#: It follows the first eight digits, so that either end of an id is random.
MARK = "804627"

_MARK_BITS, _RANDOM_BITS = int(MARK, 16) << 72, ~(0xFFFFFF << 72 | 0xFFFF << 16)
_COLUMNS = [(32, b"\n"), *enumerate(map(str.encode, MARK), 8)]
_TIME_DIGITS = slice(-8, -4)

# To ask the system for each id would add a tenth to a transaction. The time is mixed in for copies
# of a process that Python does not hear of, as a restored snapshot is.
_random = Random()
os.register_at_fork(after_in_child=_random.seed)


def new_id(created_at_ms: int) -> str:
    chance = (_random.getrandbits(128) ^ time_ns()) & _RANDOM_BITS
    return (chance | _MARK_BITS | (created_at_ms & 0xFFFF) << 16).to_bytes(16).hex()


def are_generated(ids: Sequence[bytes]) -> bool:
    """It looks at one column of all the ids at a time. None that is sent has a line end."""
    lines, count = b"\n".join([*ids, b""]), len(ids)
    return len(lines) == 33 * count and all(lines[at::33] == byte * count for at, byte in _COLUMNS)


def are_made_for(ids: Sequence[bytes], times_ms: Sequence[float]) -> bool:
    """Whether the relay made each id for a row that was created at that time."""
    digits = {time: b"%04x" % (int(time) & 0xFFFF) for time in set(times_ms)}
    found = [each[_TIME_DIGITS] for each in ids]
    return are_generated(ids) and found == [*map(digits.get, times_ms)]
