"""Waking whoever reads the database when somebody has committed to it."""

import asyncio
import time
from pathlib import Path
from typing import NoReturn

from relay.db.changes import BLIND_POLL_S, FOLLOW_UPS_S, WalHints
from relay.db.database import Database
from relay.logs import log

# Past this rate of commits the relay rests between looks. It then handles rows in groups,
# and the application no longer pays for waking it at every write.
_WAKES_PER_S = 400
_WAKE_BURST = 40
_REST_S = 0.008
# A commit shows when its fsync ends, often sooner than the loop's timers can tell: they count whole
# milliseconds. So the loop itself naps and looks, for a while after a hint.
_NAP_S = 0.00005
_NAPS_FOR_S = 0.002


class CommitWatcher:
    """Fires the database's `commits` signal."""

    def __init__(self, database: Database, paths: list[Path], poll_s: float) -> None:
        self._conn = conn = database.conn
        self._commits = database.commits
        self._paths = paths
        self._poll_s = poll_s
        self._pragmas = [f"PRAGMA {schema}.data_version" for schema in conn.db_names()]
        self._versions: list[int] = []
        self._loop = asyncio.get_running_loop()
        self._hints: WalHints | None = None
        self._follow_up: asyncio.Handle | None = None
        self._naps_until_s = 0.0
        self._credit = float(_WAKE_BURST)
        self._credit_at_s = time.monotonic()

    async def run(self) -> NoReturn:
        try:
            self._hints = WalHints(*self._paths)
            self._listen()
        except OSError as error:
            self._poll_s = min(self._poll_s, BLIND_POLL_S)
            log.warning("no file events, so polling", cause=str(error), every_s=self._poll_s)
        try:
            while True:
                self._look()
                await asyncio.sleep(self._poll_s)
        finally:
            if self._follow_up is not None:
                self._follow_up.cancel()
            if self._hints is not None:
                self._loop.remove_reader(self._hints.fd)
                self._hints.close()

    def _listen(self) -> None:
        assert self._hints is not None
        self._loop.add_reader(self._hints.fd, self._on_hint)

    def _on_hint(self) -> None:
        assert self._hints is not None
        self._hints.clear()
        if self._follow_up is not None:
            self._follow_up.cancel()
        if time.monotonic() > self._naps_until_s + _NAPS_FOR_S:
            self._naps_until_s = time.monotonic() + _NAPS_FOR_S
        self._follow(0)

    def _follow(self, step: int) -> None:
        assert self._hints is not None
        if has_changed := self._look():
            self._naps_until_s = 0.0
        if not has_changed and time.monotonic() < self._naps_until_s:
            time.sleep(_NAP_S)
            self._follow_up = self._loop.call_soon(self._follow, 0)
        elif has_changed and not self._spend_credit():
            self._loop.remove_reader(self._hints.fd)
            self._follow_up = self._loop.call_later(_REST_S, self._resume)
        elif step < len(FOLLOW_UPS_S):
            self._follow_up = self._loop.call_later(FOLLOW_UPS_S[step], self._follow, step + 1)

    def _resume(self) -> None:
        # Only time spent listening in vain earns credit.
        self._credit_at_s = time.monotonic()
        self._listen()
        self._follow_up = self._loop.call_later(FOLLOW_UPS_S[0], self._follow, 1)

    def _spend_credit(self) -> bool:
        now_s = time.monotonic()
        earned = (now_s - self._credit_at_s) * _WAKES_PER_S
        self._credit = max(0.0, min(_WAKE_BURST, self._credit + earned) - 1)
        self._credit_at_s = now_s
        return self._credit >= 1

    def _look(self) -> bool:
        versions = [self._conn.execute(pragma).get for pragma in self._pragmas]
        if versions == self._versions:
            return False
        self._versions = versions
        self._commits.fire()
        return True
