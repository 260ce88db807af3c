"""Removing finished rows and executions once they are old, a few at a time."""

import asyncio
import time
from collections.abc import Iterator
from functools import partial

from prometheus_client.core import CounterMetricFamily, Metric

from relay.broker.link import Link
from relay.clock import now_ms
from relay.daemon.runtime import Duty, Runtime
from relay.executions import retention as executions
from relay.outbox.source import START, Source

_LONGEST_PAUSE_S = 60.0
# For each moment that a step takes, the application gets this many to itself.
_REST_PER_STEP = 3


class Retention(Duty):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._database = runtime.database
        self._executions_pruned = 0

    async def run(self) -> None:
        retention_s = self.runtime.settings.retention_s
        while retention_s is not None:
            await self._prune(retention_s)
            await asyncio.sleep(min(_LONGEST_PAUSE_S, max(1.0, retention_s / 2)))

    async def run_once(self, link: Link) -> None:
        if (retention_s := self.runtime.settings.retention_s) is not None:
            await self._prune(retention_s)

    def collect(self) -> Iterator[Metric]:
        yield CounterMetricFamily(
            "relay_executions_pruned", "Executions removed by retention.", self._executions_pruned
        )

    async def _prune(self, retention_s: float) -> None:
        before_ms = now_ms() - round(retention_s * 1000)
        for source in self.runtime.sources:
            await self._prune_rows(source, before_ms)
        await self._prune_executions(before_ms)

    async def _prune_rows(self, source: Source, before_ms: int) -> None:
        after: int | None = START
        while after is not None:
            started_s = time.monotonic()
            find = partial(source.expired, before_ms=before_ms, after=after)
            ids, after = await self._database.read(find)
            if ids:
                remove = partial(source.remove, ids=ids, before_ms=before_ms)
                self.runtime.metrics.pruned += await self._database.write(remove)
            await _rest(started_s)

    async def _prune_executions(self, before_ms: int) -> None:
        step = executions.Step(before_ms)
        while planned := await self._database.read(partial(executions.plan, previous=step)):
            step, started_s = planned, time.monotonic()
            if step.has_work:
                take = partial(executions.take, step=step)
                self._executions_pruned += await self._database.write(take)
                await _rest(started_s)


async def _rest(started_s: float) -> None:
    await asyncio.sleep(min(1.0, (time.monotonic() - started_s) * _REST_PER_STEP))
