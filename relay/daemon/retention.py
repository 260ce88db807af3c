"""Removing published and discarded rows once they are old, a few at a time."""

import asyncio
import time
from functools import partial

from relay.broker.link import Link
from relay.clock import now_ms
from relay.daemon.runtime import Duty
from relay.outbox.source import START

_LONGEST_PAUSE_S = 60.0
# For each moment that a step takes, the application gets this many to itself.
_REST_PER_STEP = 3


class Retention(Duty):
    async def run(self) -> None:
        retention_s = self.runtime.settings.retention_s
        while retention_s is not None:
            await self._prune(retention_s)
            await asyncio.sleep(min(_LONGEST_PAUSE_S, max(1.0, retention_s / 2)))

    async def run_once(self, link: Link) -> None:
        if (retention_s := self.runtime.settings.retention_s) is not None:
            await self._prune(retention_s)

    async def _prune(self, retention_s: float) -> None:
        database = self.runtime.database
        before_ms = now_ms() - round(retention_s * 1000)
        for source in self.runtime.sources:
            after: int | None = START
            while after is not None:
                started_s = time.monotonic()
                find = partial(source.expired, before_ms=before_ms, after=after)
                ids, after = await database.read(find)
                if ids:
                    remove = partial(source.remove, ids=ids, before_ms=before_ms)
                    self.runtime.metrics.pruned += await database.write(remove)
                await asyncio.sleep(min(1.0, (time.monotonic() - started_s) * _REST_PER_STEP))
