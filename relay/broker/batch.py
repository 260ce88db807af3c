"""Publishing rows as one fast-ingest batch (nats-server 2.14 and later).

In gap mode "fail" the stream takes nothing after the first message that it refuses or misses, so
one key can have many rows in flight. Only the ack that closes the batch proves anything.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

from nats.aio.msg import Msg

from relay.broker import replies
from relay.broker.catalog import Catalog
from relay.broker.client import headers_of
from relay.broker.link import Link
from relay.broker.pace import Pace
from relay.broker.publisher import Publisher, Queue, Results, Route
from relay.outbox.row import Ack, Row

# A batch costs two round trips and its rows' sequences, so only a backlog is worth one.
SMALLEST_BATCH = 200
LARGEST_BATCH = 6144
# The server acks more often, and so allows fewer rows in flight, when others publish batches too.
_FLOW_ACKS_AHEAD = 8
# Nothing leaves until the loop turns, so it turns often enough to keep the server at work.
_CHUNK = 500
_START, _APPEND, _COMMIT = 0, 1, 2
# The closing ack follows an error at once, where it comes at all.
_AFTER_ERROR_S = 0.25


class BatchPublisher(Publisher):
    """Sends a backlog, one batch at a time."""

    def __init__(
        self, link: Link, catalog: Catalog, route: Route, on_news: Callable[[], None]
    ) -> None:
        self._link = link
        self._catalog = catalog
        self._route = route
        self._on_news = on_news
        self._pace = Pace(link.timeout_s, LARGEST_BATCH)
        self._batch: _Batch | None = None
        self._begun: asyncio.Queue[_Batch] = asyncio.Queue()
        self._results = Results()

    @property
    def needs_loop(self) -> bool:
        return self._batch is not None and self._batch.needs_loop

    async def send(self, queue: Queue, room: int) -> None:
        limit = min(room, max(SMALLEST_BATCH, self._pace.rows))
        if room >= SMALLEST_BATCH and (
            rows := queue.take_batch(self._route, SMALLEST_BATCH, limit)
        ):
            stream = self._route(rows[0].subject)
            assert stream is not None
            after_seq = self._catalog.last_seqs.get(stream, 0)
            self._batch = _Batch(self._link, stream, rows, after_seq, self._pace, self._on_news)
            self._begun.put_nowait(self._batch)
            self.in_flight = len(rows)

    async def run(self) -> NoReturn:
        while True:
            batch = await self._begun.get()
            ack = await batch.send()
            self._catalog.reached(batch.stream, ack.last_seq)
            self._batch, self._results = None, Results([ack] if ack.rows else [], batch=batch.rows)
            self._on_news()

    def collect(self) -> Results:
        results, self._results = self._results, Results()
        self.in_flight -= len(results.batch)
        return results


@dataclass(eq=False)
class _Batch:
    """Two or more rows, all for a stream that is known to have reached `after_seq`."""

    _link: Link
    stream: str
    rows: list[Row]
    _after_seq: int
    _pace: Pace
    _on_wait: Callable[[], None]

    def __post_init__(self) -> None:
        self._flow = self._pace.rows // _FLOW_ACKS_AHEAD
        # Its last token serves as the batch's id.
        self._inbox = self._link.nc.new_inbox()
        self._news = asyncio.Event()
        self._sent = 0
        self._allowed = 1
        self._work_s = 0.0
        self._broken = False
        self._first_refused = len(self.rows) + 1
        self._closing: replies.Reply | None = None

    @property
    def needs_loop(self) -> bool:
        return self._can_send or (self._allowed == 1 and not self._broken)

    @property
    def _can_send(self) -> bool:
        return self._sent < min(self._allowed, len(self.rows)) and not self._broken

    async def send(self) -> Ack:
        """Return those of the rows that the stream surely has."""
        with self._link.denied.calling(self._on_denied):
            async with self._link.subscribed(f"{self._inbox}.>", self._on_reply):
                await self._exchange()
        ack = self._acknowledge(self._closing) if self._closing else Ack([])
        self._pace.learn(len(ack.rows), self._work_s)
        return ack

    def _acknowledge(self, closing: replies.Reply) -> Ack:
        stored = min(closing.count, self._first_refused - 1, self._sent)
        # A duplicate or another publisher's message may lie anywhere in the batch.
        gained = closing.seq - self._after_seq
        duplicates = max(0, stored - gained) if gained >= 0 else 0
        return Ack(self.rows[:stored], self.stream, None, closing.seq, duplicates)

    async def _exchange(self) -> None:
        while self._closing is None and not self._broken:
            if self._can_send:
                await self._publish_some()
                await asyncio.sleep(0)
            elif not await self._hear(self._link.timeout_s):
                await self._link.round_trip()
                return
        while self._closing is None and self._first_refused > 1:
            if not await self._hear(_AFTER_ERROR_S):
                return

    async def _publish_some(self) -> None:
        publish = self._link.publish
        total = len(self.rows)
        first, last = self._sent + 1, min(self._allowed, total, self._sent + _CHUNK)
        head, tail = f"{self._inbox}.{self._flow}.fail.", f".{_APPEND}.$FI"
        special = {1: f".{_START}.$FI", total: f".{_COMMIT}.$FI"}.get
        for number, row in enumerate(self.rows[first - 1 : last], first):
            reply = f"{head}{number}{special(number, tail)}"
            await publish(row.subject, row.body, headers_of(row), reply)
        self._sent = last

    async def _hear(self, timeout_s: float) -> bool:
        self._on_wait()
        started_s = time.perf_counter()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._news.wait()
        self._work_s += self._link.work_since(started_s)
        heard = self._news.is_set()
        self._news.clear()
        return heard

    async def _on_reply(self, message: Msg) -> None:
        reply = replies.parse(message.data)
        number = int(message.subject.rsplit(".", 3)[1])
        if reply.type == "ack":
            self._allowed = reply.seq + max(1, reply.msgs) * _FLOW_ACKS_AHEAD
        elif reply.type == "gap":
            self._broken = True
        elif reply.count and not reply.error and reply.stream == self.stream:
            self._closing = reply
            if not reply.is_ack:
                # All were duplicates, so it has no sequence to name.
                self._first_refused = 1
        elif reply.error or (message.headers and message.headers.get("Status") == "503"):
            self._broken = True
            refused = reply.seq if reply.type == "err" else number
            self._first_refused = min(self._first_refused, refused)
        elif reply.is_ack:
            # A stream that knows nothing of batches took it as a plain message.
            self._broken = True
            self._first_refused = 1
        else:
            return
        self._news.set()

    def _on_denied(self, subject: str) -> None:
        if not self._broken and any(row.subject.lower() == subject for row in self.rows):
            self._broken = True
            self._news.set()
