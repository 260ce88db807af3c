"""Writing outcomes on their rows, in few and short transactions."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn

import apsw

from relay.clock import now_ms
from relay.counters import Counters
from relay.jobs import Signal
from relay.logs import Alarm
from relay.outbox.row import Ack, Failure, Reason
from relay.outbox.source import Source, Write
from relay.pipeline.database import Database
from relay.pipeline.feature import OpenFeature
from relay.sqlite.steps import STEP_BYTES, fitting

#: The most outcomes that may be unwritten, and so the most rows that a crash can repeat.
MAX_UNRECORDED = 16_384

# Each write can fail an application's deferred transaction, so a trickle is gathered for a while.
_GATHER_S = 0.1, 0.3
_GROUP_ROWS = 2048
# Channels and foreign tables make a row dearer to mark, so a group shrinks to keep the lock brief.
_LOCK_S = 0.015
_FEWEST_GROUP_ROWS = 256
# Letting small bodies go at once would hold up the next batch, and save little.
_KEPT_BYTES = 512


class Recorder:
    def __init__(self, database: Database, source: Source, features: Sequence[OpenFeature]) -> None:
        self._database = database
        self._source = source
        self._features = features
        self._acks: deque[Ack] = deque()
        self._failures: list[Failure] = []
        #: Rows that are acknowledged and not yet marked, and their size.
        self._acked = self._bytes = 0
        self._group_rows = _GROUP_ROWS
        #: Outcomes written so far, and how many are to be before the next pause.
        self._recorded = self._hurried = 0
        self._news = asyncio.Event()
        self._due = asyncio.Event()
        self._alarms: dict[tuple[bool, Reason], Alarm] = {}
        #: How many acknowledged rows have been written.
        self.marked = 0
        #: Called on the loop, around the writing of each group.
        self.before_write: Callable[[list[Ack]], None] = lambda acks: None
        self.after_write: Callable[[], None] = lambda: None
        #: Fires after each group. Its count names the state of the table, unless `is_writing`.
        self.written = Signal()
        self.is_writing = False
        #: Rows that have been written dead.
        self.deaths = 0
        self.failed_at_s = -math.inf

    @property
    def unrecorded(self) -> int:
        return self._acked + len(self._failures)

    @property
    def acked(self) -> int:
        """How many acknowledged rows have been added."""
        return self.marked + self._acked

    @property
    def room(self) -> int:
        return MAX_UNRECORDED - self.unrecorded

    @property
    def still_pending(self) -> int:
        """Rows that are finished, although the table does not say so yet."""
        return self._acked + sum(failure.retry_at_ms is None for failure in self._failures)

    def add(self, acks: list[Ack], failures: list[Failure]) -> None:
        """Take rows that were acknowledged just now, and failures. Large bodies are let go."""
        for ack in acks:
            ack.at_ms = now_ms()
            self._acked += len(ack.rows)
            self._bytes += ack.size
            for row in ack.rows if ack.size > len(ack.rows) * _KEPT_BYTES else ():
                row.body = row.headers = b""
        for failure in failures:
            self._report(failure)
            failure.row.body = failure.row.headers = b""
        self._acks += acks
        self._failures += failures
        self._news.set()
        if self._has_full_group():
            self._due.set()

    def hurry(self) -> None:
        """No more is coming for now, so there is nothing to gather."""
        self._hurried = self._recorded + self.unrecorded
        if self.unrecorded:
            self._due.set()

    async def flush(self) -> None:
        """Return when everything added so far is written."""
        self.hurry()
        wanted = self._hurried
        while self._recorded < wanted:
            await self.written.since(self.written.count)

    async def run(self) -> NoReturn:
        loop = asyncio.get_running_loop()
        while True:
            await self._news.wait()
            timer = loop.call_later(self._database.pause_s(*_GATHER_S), self._due.set)
            await self._due.wait()
            timer.cancel()
            self._due.clear()
            await self._write_group()
            if not self.unrecorded:
                self._news.clear()
            elif self._recorded < self._hurried or self._has_full_group():
                self._due.set()

    def _has_full_group(self) -> bool:
        return self.unrecorded >= self._group_rows or self._bytes >= STEP_BYTES

    async def _write_group(self) -> None:
        failures = self._failures[: self._group_rows]
        failures = failures[: fitting(failure.row.size for failure in failures)]
        # A row's failures are written before its success.
        acks, size = self._take_acks() if len(failures) == len(self._failures) else ([], 0)
        sent = sum([len(ack.rows) for ack in acks])
        self.is_writing, took_s = True, 0.0
        self.before_write(acks)
        *others, last = self._source.prepare(acks, failures)
        for write, published in [*((write, []) for write in others), (last, acks)]:
            took_s += await self._database.write(partial(self._write, write, published))
        if (rows := sent + len(failures)) >= _FEWEST_GROUP_ROWS:
            wanted = (self._group_rows + round(rows * _LOCK_S / took_s)) // 2
            self._group_rows = max(_FEWEST_GROUP_ROWS, min(_GROUP_ROWS, wanted))
        del self._failures[: len(failures)]
        self._acked -= sent
        self.marked += sent
        self._bytes -= size
        self._recorded += rows
        self.deaths += sum(failure.retry_at_ms is None for failure in failures)
        count_published(self._database.counters, acks)
        self.after_write()
        self.written.fire()
        self.is_writing = False

    def _take_acks(self) -> tuple[list[Ack], int]:
        """A group, and its size."""
        taken, rows, room = [], self._group_rows, STEP_BYTES
        while self._acks and rows and room > 0:
            ack = self._acks.popleft()
            count = rows if ack.size <= room else fitting([r.size for r in ack.rows[:rows]], room)
            if count < len(ack.rows):
                ack, rest = ack.split(count)
                self._acks.appendleft(rest)
            taken.append(ack)
            rows, room = rows - len(ack.rows), room - ack.size
        return taken, STEP_BYTES - room

    def _write(self, write: Write, acks: list[Ack], conn: apsw.Connection) -> float:
        """Returns the seconds that it took."""
        started_s = time.perf_counter()
        write(conn)
        for feature in self._features if acks else ():
            feature.on_published(conn, self._source, acks)
        return time.perf_counter() - started_s

    def _report(self, failure: Failure) -> None:
        reason, dead = failure.cause.reason, failure.retry_at_ms is None
        self._database.counters.failures[reason] += 1
        self.failed_at_s = time.monotonic()
        if reason is not Reason.OUTAGE:
            event = "a row is dead" if dead else "a row failed, and will be retried"
            alarm = self._alarms.setdefault((dead, reason), Alarm(event))
            alarm.report(failure.cause.error, id=failure.row.id, source=self._source.name)


def count_published(counters: Counters, acks: list[Ack]) -> None:
    counters.events["published"] += sum([len(ack.rows) for ack in acks])
    counters.events["duplicates"] += sum([ack.duplicates for ack in acks])
    counters.latency = counters.latency.plus(
        [(ack.at_ms - r.due_at_ms) / 1000 for ack in acks for r in ack.rows if r.due_at_ms]
    )
