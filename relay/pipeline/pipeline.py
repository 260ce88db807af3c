"""The way of a row: read it, publish it, and record what the broker said.

`Reader` and `Recorder` do the database's side, the publishers do the broker's, and `Schedule`
decides what may go next. This file only moves rows between them, one round at a time.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

from relay.broker.publisher import Publisher
from relay.clock import now_ms
from relay.jobs import about
from relay.outbox.row import Row
from relay.pipeline.budget import Share
from relay.pipeline.database import Database
from relay.pipeline.reader import Reader, Stale
from relay.pipeline.recorder import Recorder
from relay.pipeline.schedule import Schedule

_LONGEST_SLEEP_S = 1.0
#: With nothing to wait for but a commit, it goes round only to show that it is not stuck.
_IDLE_SLEEP_S = 5.0
_PATIENCE_WHEN_STALE_S = 0.5


@dataclass
class Pipeline:
    """It lasts for one connection, and for as long as what it has read of its source holds."""

    database: Database
    reader: Reader
    schedule: Schedule
    publishers: list[Publisher]
    recorder: Recorder
    share: Share
    #: Awaited with each page of new rows, before any of them is sent.
    before_publish: Callable[[list[Row]], Awaitable[None]]
    #: Set whenever there may be something to do.
    wake: asyncio.Event
    #: Try each row that is due once, and then end.
    once: bool = False
    _stopping: bool = field(default=False, init=False)
    _stale: Stale | None = field(default=None, init=False)
    _commits_seen: int = field(default=-1, init=False)
    _had_backlog: bool = field(default=False, init=False)
    _is_asleep: bool = field(default=False, init=False)

    async def run(self) -> Stale | None:
        """Return why another pipeline must take over, if one must."""
        wake = self.wake.set
        with self.database.commits.calling(wake), self.recorder.written.calling(wake):
            try:
                while not self._stopping and not self._stale:
                    await self._round()
            except Stale as stale:
                self._stale = stale
            finally:
                self.share.close()
                self._record()
            await self._finish()
        return self._stale

    def stop(self, stale: Stale | None = None) -> None:
        """Send no more, and end when what is in flight has been answered."""
        self._stopping, self._stale = True, stale or self._stale
        self.wake.set()

    @property
    def in_flight(self) -> int:
        return sum([publisher.in_flight for publisher in self.publishers])

    @property
    def is_busy(self) -> bool:
        """False while it waits only for a commit or a time."""
        is_woken = self.wake.is_set() or not self._is_asleep
        return bool(is_woken or self.in_flight or self.reader.has_more or self.share.is_queued)

    @property
    def is_drained(self) -> bool:
        """Whether it has read every row that is due, and none of them is still open."""
        return not (self.is_busy or self.schedule.open or self.reader.paused)

    async def _round(self) -> None:
        schedule = self.schedule
        self.wake.clear()
        self.database.counters.beat()
        self._record()
        wait_s = schedule.release_due(time.monotonic(), now_ms())
        if await self._publish() | await self._read() | await self._publish() or schedule.failures:
            await asyncio.sleep(0)
        elif self.once and not schedule.queues.loaded and self.share.page():
            self.stop()
        elif schedule.blocked.sort_some():
            await asyncio.sleep(0)
        else:
            if self._had_backlog and not schedule.queues.loaded:
                self._had_backlog = False
                self.recorder.hurry()
            self._is_asleep = True
            if not self.is_busy:
                self.database.idle.fire()
            wait_s = min(wait_s, self.reader.wait_s)
            is_idle = self.is_drained and wait_s == math.inf
            await self._sleep(min(wait_s, about(_IDLE_SLEEP_S if is_idle else _LONGEST_SLEEP_S)))
            self._is_asleep = False

    async def _read(self) -> bool:
        """Load rows that may move again, and a page of new ones. Says if there may be more."""
        schedule, reader = self.schedule, self.reader
        is_news = self._commits_seen != self.database.commits.count
        self._commits_seen = self.database.commits.count
        # Sending comes first, so that reading fills the time in which the server is at work.
        if any(each.needs_loop for each in self.publishers) or not (page := self.share.page()):
            if is_news:
                reader.check()
            return False
        limit, max_bytes = page
        if recalled := schedule.wants_rows:
            reader.check()
            schedule.recall(partial(reader.fetch, max_bytes=max_bytes), limit, now_ms())
        if schedule.turned_away == reader.cursor:
            schedule.admit_shelved(*reader.skip_alike(), reader.cursor)
        elif (is_news or reader.has_more) and (rows := await reader.read(limit, max_bytes)):
            self._had_backlog |= len(rows) >= limit
            schedule.admit(rows, now_ms())
            await self.before_publish(rows)
        return recalled or reader.has_more

    async def _publish(self) -> bool:
        """Send what may go. Says if that has made room to read, or left rows to recall."""
        loaded, in_flight = self.schedule.queues.loaded, self.in_flight
        room = self.share.room(in_flight)
        for publisher in self.publishers if room > 0 else ():
            await publisher.send(self.schedule, room + in_flight - self.in_flight)
        self.share.sent(self.in_flight)
        return self.schedule.queues.loaded < loaded

    def _record(self) -> None:
        """Tell the schedule what the broker has said, and have the recorder mark the rows."""
        schedule, acks = self.schedule, []
        for publisher in self.publishers:
            results = publisher.collect()
            schedule.settle(results, time.monotonic(), now_ms())
            acks += results.acks
        if acks or schedule.failures:
            self.recorder.add(acks, schedule.failures)
            schedule.failures = []

    async def _finish(self) -> None:
        """Wait for the answers that are on their way. A row that gets none is simply sent again."""
        give_up_at_s = time.monotonic() + _PATIENCE_WHEN_STALE_S
        while self.in_flight and (not self._stale or time.monotonic() < give_up_at_s):
            await self._sleep(_PATIENCE_WHEN_STALE_S / 4)
            self.wake.clear()
            self._record()

    async def _sleep(self, longest_s: float) -> None:
        timer = asyncio.get_running_loop().call_later(longest_s, self.wake.set)
        try:
            await self.wake.wait()
        finally:
            timer.cancel()
