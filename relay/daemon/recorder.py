"""Writing outcomes on their rows, in few and short transactions."""

import asyncio
import time
from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import NoReturn

import apsw

from relay.clock import now_ms
from relay.daemon.logs import Trouble
from relay.daemon.runtime import Runtime
from relay.outbox import streams
from relay.outbox.row import Reason, Row, Setback, total_size
from relay.outbox.source import Source, Write

#: The most outcomes that may be unwritten, and so the most rows that a crash can repeat.
MAX_UNRECORDED = 16_384

# Each write can fail an application's deferred transaction, so a trickle is gathered for a while.
_GATHER_S = 0.1
_GROUP_ROWS = 2048
# Channels and foreign tables make a row dearer to mark, so a group shrinks to keep the lock brief.
_LOCK_S = 0.015
_FEWEST_GROUP_ROWS = 256
# Marking a row makes SQLite write its body again.
_GROUP_BYTES = 4 * 1024 * 1024


class Recorder:
    def __init__(self, runtime: Runtime, source: Source) -> None:
        self._runtime = runtime
        self._source = source
        self._sent: list[Row] = []
        self._setbacks: list[Setback] = []
        self._bytes = 0
        self._group_rows = _GROUP_ROWS
        #: So many outcomes are to be written without a pause, in however many groups.
        self._hurried = 0
        self._highest_seqs: dict[str, int] = {}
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
        self.on_written: Callable[[], None] = lambda: None

    @property
    def unrecorded(self) -> int:
        return len(self._sent) + len(self._setbacks)

    @property
    def still_pending(self) -> int:
        """Rows that are finished, although the table does not say so yet."""
        return len(self._sent) + sum(setback.retry_at_ms is None for setback in self._setbacks)

    def add(self, sent: list[Row], setbacks: list[Setback], highest_seqs: dict[str, int]) -> None:
        """Take rows that were acknowledged just now, and failures. Their bodies are let go."""
        at_ms = now_ms()
        for row in sent:
            row.acked_at_ms, row.body, row.headers = at_ms, b"", None
        for setback in setbacks:
            self._report(setback)
            setback.row.body, setback.row.headers = b"", None
        for stream, seq in highest_seqs.items():
            self._highest_seqs[stream] = max(seq, self._highest_seqs.get(stream, 0))
        self._bytes += total_size(sent)
        self._sent += sent
        self._setbacks += setbacks
        self._empty.clear()
        self._news.set()
        if self._has_full_group():
            self._due.set()

    def hurry(self) -> None:
        """No more is coming for now, so there is nothing to gather."""
        self._hurried = self.unrecorded
        if self._hurried:
            self._due.set()

    async def flush(self) -> None:
        """Return when everything added so far is written."""
        while self.unrecorded:
            self.hurry()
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
            elif self._hurried or self._has_full_group():
                self._due.set()

    def _has_full_group(self) -> bool:
        return self.unrecorded >= self._group_rows or self._bytes >= _GROUP_BYTES

    async def _write_group(self) -> None:
        setbacks = self._setbacks[
            : _group_length([s.row for s in self._setbacks[: self._group_rows]])
        ]
        sent = self._sent[: _group_length(self._sent[: self._group_rows])]
        # A row's failures are written before its success.
        if len(setbacks) < len(self._setbacks):
            sent = []
        highest_seqs, self._highest_seqs = self._highest_seqs, {}
        self.turn += 1
        took_s = 0.0
        for write in self._source.prepare(sent, setbacks):
            took_s += await self._runtime.database.write(partial(_write, write, highest_seqs))
        if (rows := len(sent) + len(setbacks)) >= _FEWEST_GROUP_ROWS:
            fitting = (self._group_rows + round(rows * _LOCK_S / took_s)) // 2
            self._group_rows = max(_FEWEST_GROUP_ROWS, min(_GROUP_ROWS, fitting))
        del self._sent[: len(sent)], self._setbacks[: len(setbacks)]
        self._hurried = max(0, self._hurried - rows)
        self._bytes -= total_size(sent)
        self.deaths += sum(setback.retry_at_ms is None for setback in setbacks)
        self.turn += 1
        self._runtime.metrics.recorded(sent)
        self.on_written()

    def _report(self, setback: Setback) -> None:
        failure = setback.failure
        self._runtime.metrics.failures[failure.reason] += 1
        if failure.reason is not Reason.OUTAGE:
            trouble = self._troubles[setback.retry_at_ms is None][failure.reason]
            trouble.report(failure.error, id=setback.row.id, source=self._source.name)


def _group_length(rows: list[Row]) -> int:
    if total_size(rows) <= _GROUP_BYTES:
        return len(rows)
    return max(1, bisect_right(list(accumulate(row.size for row in rows)), _GROUP_BYTES))


def _write(write: Write, highest_seqs: dict[str, int], conn: apsw.Connection) -> float:
    """Returns the seconds that it took."""
    started_s = time.perf_counter()
    write(conn)
    streams.note_acks(conn, highest_seqs)
    return time.perf_counter() - started_s
