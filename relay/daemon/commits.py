"""Waking whoever reads an open database when somebody has committed to it."""

import asyncio
import time
from typing import Protocol

import apsw

from relay.files.changes import FOLLOW_UPS_S
from relay.pipeline.database import Database

# Past this rate of commits the relay rests between looks. It then handles rows in groups,
# and the application no longer pays for waking it at every write.
_WAKES_PER_S = 400
_WAKE_BURST = 40
_REST_S = 0.008, 0.1
# A commit shows when its fsync ends, often sooner than the loop's timers can tell: they count whole
# milliseconds. So the loop itself naps and looks, for a while after a hint, unless it is busy.
_NAP_S = 0.00005
_NAPS_FOR_S = 0.002


class Hints(Protocol):
    def rest(self, seconds: float) -> None:
        """Give none for so long."""

    @property
    def has_unread(self) -> bool: ...


class CommitWatcher:
    """Fires the database's `commits` signal."""

    def __init__(self, database: Database, hints: Hints | None) -> None:
        """Without `hints` the loop and the events are shared, and it takes them as they come."""
        self._database = database
        self._hints = hints
        self._versions: list[int] = []
        self._follow_up: asyncio.Handle | None = None
        self._is_listening = False
        self._naps_until_s = 0.0
        self._credit = float(_WAKE_BURST)
        self._credit_at_s = time.monotonic()

    def start(self, *, is_hinted: bool) -> None:
        """`is_hinted` says that a commit may be under way."""
        self._is_listening = True
        self._look()
        if is_hinted:
            self._look_later(0)

    def close(self) -> None:
        self._is_listening = False
        if self._follow_up is not None:
            self._follow_up.cancel()

    async def poll(self) -> None:
        self._look()

    def hint(self) -> None:
        """A WAL has been written."""
        is_eager = False
        if self._hints:
            # While the relay itself is at work, the hint is most likely of its own write.
            is_eager = self._is_listening and self._credit >= 1 and not self._database.is_busy
            self._database.wal_sync.written(may_begin=is_eager)
        if not self._is_listening:
            return
        if self._follow_up is not None:
            self._follow_up.cancel()
        if is_eager and time.monotonic() > self._naps_until_s + _NAPS_FOR_S:
            self._naps_until_s = time.monotonic() + _NAPS_FOR_S
        self._follow(0)

    def _follow(self, step: int) -> None:
        loop = asyncio.get_running_loop()
        try:
            has_changed = self._look()
        except apsw.Error:
            # The caller may have hints for other databases. If the fault lasts, `poll` raises it.
            has_changed = False
        if has_changed:
            self._naps_until_s = 0.0
        if not has_changed and time.monotonic() < self._naps_until_s:
            time.sleep(_NAP_S)
            self._follow_up = loop.call_soon(self._follow, 0)
        elif has_changed and not self._spend_credit():
            self._is_listening, rest_s = False, self._database.pause_s(*_REST_S)
            if self._hints:
                self._hints.rest(rest_s)
            self._follow_up = loop.call_later(rest_s, self._resume)
        else:
            self._look_later(step)

    def _look_later(self, step: int) -> None:
        if step < len(FOLLOW_UPS_S):
            loop = asyncio.get_running_loop()
            self._follow_up = loop.call_later(FOLLOW_UPS_S[step], self._follow, step + 1)

    def _resume(self) -> None:
        # Only time spent listening in vain earns credit.
        self._credit_at_s, self._is_listening = time.monotonic(), True
        self._follow(0)

    def _spend_credit(self) -> bool:
        now_s = time.monotonic()
        earned = (now_s - self._credit_at_s) * _WAKES_PER_S
        self._credit = max(0.0, min(_WAKE_BURST, self._credit + earned) - 1)
        self._credit_at_s = now_s
        return self._credit >= 1

    def _look(self) -> bool:
        if (versions := self._database.data_versions()) == self._versions:
            return False
        self._versions = versions
        if self._hints and not self._hints.has_unread:
            self._database.wal_sync.committed(versions)
        self._database.commits.fire()
        return True
