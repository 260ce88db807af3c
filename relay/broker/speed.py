"""Which streams sync each message. A server tells no ordinary user, so its answers are timed.

A busy machine can only make an answer slower. So one quick answer proves a stream quick, while a
stream counts as slow only after a run of slow ones, and is then timed again from time to time.
"""

import time
from collections import defaultdict
from dataclasses import dataclass

from relay.backoff import Backoff

# Storing a message takes about 10 µs, and a sync rarely less than 100.
_QUICK_ROW_S = 60e-6
_QUICK_BYTE_S = 10e-9
# The first answers of a stream are slow for other reasons.
_EVIDENCE_ANSWERS = 3
_EVIDENCE_ROWS = 16
_EVIDENCE_S = 0.025
# A server that was idle is slow to wake, so a lone message after a pause proves nothing.
_IDLE_S = 0.005
# A busy loop also waits, for the interpreter and for a core, about as long as it works.
_OWN_WEIGHT = 2
_SLOW_LASTS = Backoff(first_s=1.0, cap_s=60.0)
_PATIENCE_S = 0.1
#: So many rows go at a time while a stream is being timed.
TIMED_ROWS = 64


@dataclass(slots=True)
class Speed:
    _is_quick: bool = False
    #: Whether several rows were quick. A lone one is timed too roughly to tell a fast sync from
    #: none, so a slow batch overrules it.
    is_proven: bool = False
    _slow_until_s: float = 0.0
    _times_slow: int = 0
    _slow_answers: int = 0
    _slow_rows: int = 0
    _slow_work_s: float = 0.0
    _answered_at_s: float = 0.0
    _asked_at_s: float | None = None

    @property
    def is_slow(self) -> bool:
        return time.monotonic() < self._slow_until_s

    @property
    def awaits_verdict(self) -> bool:
        return self._asked_at_s is not None and time.monotonic() < self._asked_at_s + _PATIENCE_S

    def is_being_timed(self) -> bool:
        """Whether rows should go one by one for a moment, to find out."""
        if self._is_quick or self.is_slow:
            return False
        self._asked_at_s = self._asked_at_s or time.monotonic()
        return self.awaits_verdict

    def observe(
        self, rows: int, size: int, work_s: float, own_s: float = 0.0, *, is_batch: bool = False
    ) -> None:
        """The stream stored so many new messages of that size in that time, not atomically.

        The loop was at work for `own_s` of it, as for other databases, and could not have heard.
        """
        now_s, before_s = time.monotonic(), self._answered_at_s
        self._answered_at_s = now_s
        quick_s = rows * (_QUICK_ROW_S + size * _QUICK_BYTE_S)
        if work_s < quick_s:
            self._is_quick, self._slow_until_s = True, 0.0
            self.is_proven |= rows > 1
            self._times_slow = 0 if rows > 1 else self._times_slow
        elif work_s - _OWN_WEIGHT * own_s < quick_s:
            return
        elif self._is_quick and is_batch:
            if not self.is_proven:
                self._count_as_slow(now_s)
            self._is_quick = self.is_proven = False
        elif self._is_quick or self.is_slow or (rows == 1 and now_s - work_s - before_s > _IDLE_S):
            return
        else:
            self._slow_answers += 1
            self._slow_rows += rows
            self._slow_work_s += work_s
            is_little = self._slow_answers < _EVIDENCE_ANSWERS or self._slow_work_s < _EVIDENCE_S
            if self._slow_rows < _EVIDENCE_ROWS or (is_little and not self._times_slow):
                return
            self._count_as_slow(now_s)
        self._slow_answers, self._slow_rows, self._slow_work_s, self._asked_at_s = 0, 0, 0.0, None

    def _count_as_slow(self, now_s: float) -> None:
        self._times_slow += 1
        self._slow_until_s = now_s + _SLOW_LASTS.delay_s(self._times_slow)


#: By stream, for one connection.
Speeds = defaultdict[str, Speed]
