"""The message ids that the relay makes. Any other may be one that another database has chosen too.

They are 32 hex digits, as the default of `message_id` is. A service can pass such an id on to a row
of its own, so the row that it was made for has eight of its digits in `id_stamp`. That is no proof:
a copy can take the stamp too, and the column's default is the same throughout a millisecond.
"""

import os
from random import Random
from time import time_ns

STAMP = slice(14, 22)
#: SQL for whether a row of `relay_outbox` has the stamp of its id.
IS_STAMPED = "octet_length(message_id) = 32 AND substr(message_id, 15, 8) = id_stamp"

# To ask the system for each id would add a tenth to a transaction. The time is mixed in for copies
# of a process that Python does not hear of, as a restored snapshot is.
_random = Random()
os.register_at_fork(after_in_child=_random.seed)


def new_id() -> str:
    return (_random.getrandbits(128) ^ time_ns()).to_bytes(16).hex()
