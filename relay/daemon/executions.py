"""The daemon's part in executions: their timers, live frames and the counts."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NoReturn

import apsw
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from relay.broker.link import Link
from relay.clock import now_ms
from relay.daemon.logs import Trouble
from relay.daemon.runtime import Duty, Runtime
from relay.db.handle import handle
from relay.executions import timers
from relay.executions.frames import live
from relay.executions.queries import counts
from relay.outbox.control import is_paused

#: How late a timer can be when it is set to less than this.
_TIMERS_GAP_S = 0.05
_COUNTS_GAP_S = 0.5
#: A step of the wall clock is no commit, so no wait for a stored time is longer than this.
_LONGEST_WAIT_S = 1.0
_SWEEP_BUDGET_S = 0.005
#: A publish only queues, so past this the daemon waits for the server to have read it all.
_MOST_UNREAD_BYTES = 2 * 1024 * 1024
#: For each moment that a step takes, the application gets this many to itself.
_REST_PER_STEP = 2


class Executions(Duty):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._database = runtime.database
        self.counts = counts(self._database.conn)
        # Frames from before this relay was active are no longer live.
        self._live_position = live.newest_position(self._database.conn)
        self._live_outcomes = {"published": 0, "too_large": 0}
        self._unread_bytes = 0
        self._too_large = Trouble("dropped a best-effort frame")

    async def run(self) -> None:
        jobs = [
            asyncio.create_task(self._after_commits(self._end_timers, _TIMERS_GAP_S)),
            asyncio.create_task(self._after_commits(self._count, _COUNTS_GAP_S)),
        ]
        try:
            await asyncio.gather(*jobs)
        finally:
            for job in jobs:
                job.cancel()
            await asyncio.wait(jobs)

    async def run_connected(self, link: Link) -> None:
        await self._after_commits(partial(self._publish_live, link), gap_s=0)

    async def run_once(self, link: Link) -> None:
        await self._end_timers()

    def collect(self) -> Iterator[Metric]:
        stored = GaugeMetricFamily(
            "relay_executions", "Executions in the database.", labels=["lane", "state"]
        )
        for lane, states in self.counts.items():
            for state, count in states.items():
                stored.add_metric([lane, state.value], count)
        yield stored
        frames = CounterMetricFamily("relay_live_frames", "Best-effort frames.", labels=["outcome"])
        for outcome, count in self._live_outcomes.items():
            frames.add_metric([outcome], count)
        yield frames

    async def _after_commits(
        self, job: Callable[[], Awaitable[float | None]], gap_s: float
    ) -> NoReturn:
        """Run the job now, after commits, and after as many seconds as it returns, if any."""
        committed = asyncio.Event()
        with self.runtime.wakeup.calling(committed.set):
            while True:
                committed.clear()
                wait_s = await job()
                with suppress(TimeoutError):
                    async with asyncio.timeout(wait_s):
                        await asyncio.sleep(gap_s)
                        await committed.wait()

    async def _end_timers(self) -> float | None:
        db = handle(self._database.conn)
        while (at_ms := timers.next_sweep_ms(db, now_ms())) is not None:
            if at_ms > now_ms():
                return min(_LONGEST_WAIT_S, (at_ms - now_ms()) / 1000)
            started_s = time.monotonic()
            await self._database.write(_sweep)
            await asyncio.sleep(min(0.1, (time.monotonic() - started_s) * _REST_PER_STEP))
        return None

    async def _count(self) -> None:
        self.counts = await self._database.read(counts)

    async def _publish_live(self, link: Link) -> float | None:
        conn = self._database.conn
        if live.newest_position(conn) == self._live_position or is_paused(conn):
            return None
        page = live.page_after(conn, self._live_position)
        # Moved first: a frame that a lost connection may have carried is not sent again.
        self._live_position = page.position
        for frame in page.frames:
            if frame.size > link.max_payload:
                # Sent, it would close the connection that the outbox's rows use too.
                self._live_outcomes["too_large"] += 1
                limit = link.max_payload
                self._too_large.report(f"it is {frame.size} bytes, and max_payload is {limit}")
            else:
                await link.publish(frame.subject, frame.payload, frame.headers)
                self._live_outcomes["published"] += 1
                self._unread_bytes += frame.size
                _raise_swallowed_cancellation()
        if self._unread_bytes > _MOST_UNREAD_BYTES:
            self._unread_bytes = 0
            await link.round_trip()
            _raise_swallowed_cancellation()
        return 0.0 if page.has_more else None


def _sweep(conn: apsw.Connection) -> int:
    return timers.sweep(handle(conn), now_ms(), _SWEEP_BUDGET_S)


def _raise_swallowed_cancellation() -> None:
    # nats-py swallows one that comes while it waits for a server that does not read.
    task = asyncio.current_task()
    if task is not None and task.cancelling():
        raise asyncio.CancelledError
