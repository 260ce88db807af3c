"""Writing outcomes on their rows, in few and short transactions."""

import asyncio
from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import NoReturn, TypeVar

import apsw

from relay.daemon.logs import Trouble
from relay.daemon.runtime import Runtime
from relay.outbox import streams
from relay.outbox.row import Reason, Row, Setback
from relay.outbox.source import Source, Write

T = TypeVar("T")

#: The most outcomes that may be unwritten, and so the most rows that a crash can repeat.
MAX_UNRECORDED = 16_384

# Each write can fail an application's deferred transaction, so a trickle is gathered for a while.
_GATHER_S = 0.1
_GROUP_ROWS = 2048
# Marking a row makes SQLite write its body again.
_GROUP_BYTES = 4 * 1024 * 1024


class Recorder:
    def __init__(self, runtime: Runtime, source: Source) -> None:
        self._runtime = runtime
        self._source = source
        self._sent: list[Row] = []
        self._setbacks: list[Setback] = []
        self._bytes = 0
        self._news = asyncio.Event()
        self._due = asyncio.Event()
        self._empty = asyncio.Event()
        self._empty.set()
        self._troubles = {
            dead: {reason: Trouble(event) for reason in Reason}
            for dead, event in (
                (False, "a row failed, and will be retried"),
                (True, "a row is dead"),
            )
        }
        #: Odd while a write is under way.
        self.turn = 0
        #: Rows that have been written dead.
        self.deaths = 0
        self.failed_tries = 0
        self.on_written: Callable[[], None] = lambda: None

    @property
    def unrecorded(self) -> int:
        return len(self._sent) + len(self._setbacks)

    @property
    def still_pending(self) -> int:
        """Rows that are finished, although the table does not say so yet."""
        return len(self._sent) + sum(setback.retry_at_ms is None for setback in self._setbacks)

    def add(self, sent: list[Row], setbacks: list[Setback]) -> None:
        for row in sent:
            self._bytes += row.size
            row.release()
        for setback in setbacks:
            self._report(setback)
            setback.row.release()
        self._sent += sent
        self._setbacks += setbacks
        self._empty.clear()
        self._news.set()
        if self._has_full_group():
            self._due.set()

    async def flush(self) -> None:
        """Return when everything added so far is written."""
        while self.unrecorded:
            self._due.set()
            await self._empty.wait()

    async def run(self) -> NoReturn:
        loop = asyncio.get_running_loop()
        while True:
            await self._news.wait()
            timer = loop.call_later(_GATHER_S, self._due.set)
            await self._due.wait()
            timer.cancel()
            self._due.clear()
            await self._write_group()
            if not self.unrecorded:
                self._news.clear()
                self._empty.set()
            elif self._has_full_group():
                self._due.set()

    def _has_full_group(self) -> bool:
        return self.unrecorded >= _GROUP_ROWS or self._bytes >= _GROUP_BYTES

    async def _write_group(self) -> None:
        setbacks = _first_group(self._setbacks, [s.row.size for s in self._setbacks[:_GROUP_ROWS]])
        sent = _first_group(self._sent, [row.size for row in self._sent[:_GROUP_ROWS]])
        # A row's failures are written before its success.
        if len(setbacks) < len(self._setbacks):
            sent = []
        write = self._source.prepare(sent, setbacks)
        self.turn += 1
        await self._runtime.database.write(partial(_write, write, streams.highest_seqs(sent)))
        del self._sent[: len(sent)], self._setbacks[: len(setbacks)]
        self._bytes -= sum([row.size for row in sent])
        self.deaths += sum(setback.retry_at_ms is None for setback in setbacks)
        self.turn += 1
        self._runtime.metrics.recorded(sent)
        self.on_written()

    def _report(self, setback: Setback) -> None:
        failure = setback.failure
        self.failed_tries += 1
        self._runtime.metrics.failures[failure.reason] += 1
        if failure.reason is not Reason.OUTAGE:
            trouble = self._troubles[setback.retry_at_ms is None][failure.reason]
            trouble.report(failure.error, id=setback.row.id, source=self._source.name)


def _first_group(items: list[T], sizes: list[int]) -> list[T]:
    return items[: max(1, bisect_right(list(accumulate(sizes)), _GROUP_BYTES))]


def _write(write: Write, highest_seqs: dict[str, int], conn: apsw.Connection) -> None:
    write(conn)
    streams.note_acks(conn, highest_seqs)
