"""Sending a backlog in batches, one at a time, of the kind that is faster for its stream."""

from collections.abc import Callable, Collection
from operator import attrgetter

from relay.broker.atomic_batch import AtomicBatch
from relay.broker.batch import Batch
from relay.broker.catalog import Catalog
from relay.broker.fast_batch import FastBatch
from relay.broker.index import StreamIndex
from relay.broker.limits import Limits
from relay.broker.link import Link, Unavailable
from relay.broker.pace import Pace
from relay.broker.publisher import Guard, Publisher, Queue, Results
from relay.broker.speed import TIMED_ROWS, Speeds
from relay.broker.stream import Stream
from relay.jobs import alongside
from relay.outbox.row import Ack, Row, largest_size

# A batch has a cost of its own, so only a backlog is worth one, unless each message costs a sync.
SMALLEST_BATCH = 200
SMALLEST_SYNCED_BATCH = 20

# What a stream stores beside a message: its subject, a batch's headers and a few fields.
_RECORD_BYTES = 512

_WAYS: tuple[type[Batch], ...] = (FastBatch, AtomicBatch)
_subject, _has_unique_id = attrgetter("subject"), attrgetter("has_unique_id")


class BatchPublisher(Publisher):
    def __init__(
        self,
        link: Link,
        catalog: Catalog,
        limits: Limits,
        speeds: Speeds,
        index: StreamIndex,
        guard: Guard,
        on_news: Callable[[], None],
        tasks: alongside,
        sequenced: Collection[str],
    ) -> None:
        """Each row of a `sequenced` stream must learn its own sequence."""
        self._link = link
        self._catalog = catalog
        self._limits = limits
        self._speeds = speeds
        self._index = index
        self._guard = guard
        self._sequenced = sequenced
        self._on_news = on_news
        self._paces = {way: Pace(link.timeout_s, way.most_rows) for way in _WAYS}
        #: After refusals: how large the next atomic batch may be, and how many rows go singly.
        self._most_atomic = AtomicBatch.most_rows
        self._singly = SMALLEST_SYNCED_BATCH
        self._batch: Batch | None = None
        self._begin = tasks.on_demand(self._send)
        self._results = Results()

    @property
    def needs_loop(self) -> bool:
        return self._batch is not None and self._batch.needs_loop

    async def send(self, queue: Queue, room: int) -> None:
        stream_for = self._catalog.stream_for
        first = queue.peek(SMALLEST_SYNCED_BATCH)
        if not first or not (stream := stream_for(first.subject)):
            return
        is_atomic = await self._catalog.syncs_atomic_batch_once(stream)
        is_atomic &= self._limits.atomic_rows >= SMALLEST_SYNCED_BATCH
        if is_atomic and self._speeds[stream.name].is_being_timed():
            queue.ration(TIMED_ROWS)
            return
        if not (way := self._way(stream, is_atomic, first)):
            return
        is_synced = way is AtomicBatch and self._speeds[stream.name].is_slow
        least = SMALLEST_SYNCED_BATCH if is_synced else SMALLEST_BATCH
        limit = max(SMALLEST_BATCH, self._paces[way].rows)
        if way is AtomicBatch:
            limit = int(min(limit, self._most_atomic, self._limits.atomic_rows))
            least = min(least, limit)
        elif is_atomic and not self._speeds[stream.name].is_proven:
            # A small batch times the stream as well as a large one, which could cost a second.
            limit = SMALLEST_BATCH
        # A row at the edge of a limit goes alone, and gets its own answer.
        most_bytes = self._limits.most_bytes(stream) - way.extra_bytes
        if way is AtomicBatch and room >= least and queue.peek(least):
            # Half is left for other publishers.
            free_bytes = await self._limits.free_storage_bytes() / 2
            limit = int(min(limit, free_bytes / (2 * first.size + _RECORD_BYTES)))
            most_bytes = int(min(most_bytes, free_bytes / max(1, limit) - _RECORD_BYTES))
        if self._guard.must_wait or self._guard.objection(first.subject):
            return
        subject_fits = self._limits.subject_is_known_to_fit

        def fits(rows: list[Row]) -> bool:
            for subject in set(map(_subject, rows)):
                taker = stream_for(subject)
                if not taker or taker.name != stream.name or not subject_fits(subject):
                    return False
            is_safe = way is AtomicBatch or all(map(_has_unique_id, rows))
            return is_safe and largest_size(rows) <= most_bytes

        if (limit := min(room, limit)) >= least and (rows := queue.take_batch(fits, least, limit)):
            after_seq = self._catalog.last_seqs.get(stream.name, 0)
            self._batch = way(self._link, stream.name, rows, after_seq, self._on_news)
            self._guard.sending(rows[:1])
            self._begin()
            self.in_flight = len(rows)

    async def _send(self) -> None:
        batch = self._batch
        assert batch is not None
        ack = await batch.send()
        if ack.duplicates:
            ack = await self._place(batch, ack)
        self._paces[type(batch)].learn(len(ack.rows), batch.work_s)
        singly = len(batch.rows) - len(ack.rows)
        if isinstance(batch, AtomicBatch) and batch.server_limit:
            self._limits.atomic_rows, singly = batch.server_limit, 0
        elif isinstance(batch, AtomicBatch):
            singly = self._adapt(refused_rows=singly)
        elif not singly and not ack.duplicates:
            speed, size = self._speeds[batch.stream], batch.rows[-1].size
            speed.observe(len(ack.rows), size, batch.work_s, batch.own_s, is_batch=True)
        self._results = Results([ack] if ack.rows else [], [], batch.rows, singly, batch.is_unknown)
        self._batch = None
        self._on_news()

    async def _place(self, batch: Batch, ack: Ack) -> Ack:
        """A fast batch skips a known id in silence, and does not say which.

        Returns the rows before the first that the stream does not have as it is.
        """
        try:
            seqs = await self._index.place(batch.stream, ack.rows, batch.after_seq, ack.last_seq)
        except Unavailable:
            seqs = []
        if seqs is None:
            return ack
        batch.is_unknown |= len(seqs) < len(ack.rows)
        return Ack(ack.rows[: len(seqs)], ack.stream, seqs)

    def collect(self) -> Results:
        results, self._results = self._results, Results()
        self._guard.answered(results)
        self.in_flight -= len(results.batch)
        return results

    def _way(self, stream: Stream, is_atomic: bool, first: Row) -> type[Batch] | None:
        is_fast = stream.config.keeps_batches_in_order and stream.name not in self._sequenced
        # A fast batch skips an id that another row has been given too, and goes on with its key.
        is_fast &= first.has_unique_id
        if is_atomic and (not is_fast or self._speeds[stream.name].is_slow):
            return AtomicBatch
        return FastBatch if is_fast else None

    def _adapt(self, refused_rows: int) -> int:
        """Returns how many rows go singly. A refusal does not say which row was its cause.

        Smaller batches close in on one such row, and longer runs of single rows get past many,
        such as the duplicates after a crash.
        """
        if not refused_rows:
            self._most_atomic = min(AtomicBatch.most_rows, 2 * self._most_atomic)
            self._singly = SMALLEST_SYNCED_BATCH
            return 0
        self._most_atomic = max(SMALLEST_SYNCED_BATCH, refused_rows // 4)
        singly, self._singly = self._singly, min(AtomicBatch.most_rows, 2 * self._singly)
        return singly
