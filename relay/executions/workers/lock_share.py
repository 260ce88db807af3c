"""Leaving the application its turn at the write lock.

SQLite keeps no queue. A writer that finds the lock taken sleeps and tries again, so it could wait
for seconds beside a worker that frees the lock only for a moment between its transactions.
"""

import math
import time

#: By so much may the time with the lock outweigh the time without it.
_MOST_AHEAD_S = 0.05
#: Longer than any of the sleeps in a writer's first 0.1 s of waiting.
_REST_S = 0.026
_CONTENDED_FOR_S = 10.0


class LockShare:
    def __init__(self) -> None:
        self._ahead_s = 0.0
        self._freed_at_s = 0.0
        self._other_wrote_at_s = -math.inf

    def another_has_written(self) -> None:
        self._other_wrote_at_s = time.monotonic()

    def freed(self, taken_at_s: float) -> None:
        now_s = time.monotonic()
        self._ahead_s = max(0.0, self._ahead_s - (taken_at_s - self._freed_at_s))
        self._ahead_s += now_s - taken_at_s
        self._freed_at_s = now_s

    def rest_if_due(self) -> None:
        """A worker that is the only writer never rests."""
        if self._ahead_s > _MOST_AHEAD_S:
            self._ahead_s = 0.0
            if time.monotonic() - self._other_wrote_at_s < _CONTENDED_FOR_S:
                time.sleep(_REST_S)
