"""The way of a row: read it, send it, and record what the broker said.

`Schedule` decides what may go, `Reader` and `Recorder` do the database's side, and the publishers
do the broker's. This file only moves rows between them, one round at a time.
"""

import asyncio
import time
from functools import partial

from relay.broker.batch import LARGEST_BATCH, SMALLEST_BATCH, Batch
from relay.broker.catalog import Catalog
from relay.broker.link import Link
from relay.broker.pace import Pace
from relay.broker.publisher import CorePublisher, JetStreamPublisher, Publisher
from relay.channels.tracking import tracked_streams
from relay.clock import now_ms
from relay.daemon.recorder import MAX_UNRECORDED, Recorder
from relay.daemon.runtime import Runtime
from relay.daemon.schedule import Schedule
from relay.db.files import sync_wal
from relay.outbox.reader import Reader, Stale
from relay.outbox.row import Row
from relay.outbox.source import Source

_WINDOW_ROWS = 12_288
_WINDOW_BYTES = 16 * 1024 * 1024
_PAGE_ROWS = 512
_LONGEST_SLEEP_S = 1.0
_PATIENCE_WHEN_STALE_S = 0.5


class Pump:
    """It lasts for one connection, and for as long as what it has read of its source holds."""

    def __init__(
        self,
        runtime: Runtime,
        source: Source,
        recorder: Recorder,
        link: Link,
        catalog: Catalog,
        through: int | None = None,
    ) -> None:
        """With `through` it tries each due row up to that id once, and then ends."""
        conn = runtime.database.conn
        self._runtime = runtime
        self._recorder = recorder
        self._link = link
        self._catalog = catalog
        self._once = through is not None
        self._wake = asyncio.Event()
        recorder.on_written = self._wake.set
        self._changed = True
        self._had_backlog = False
        self._stopping = False
        self._stale: Stale | None = None
        self._batch: tuple[Batch, asyncio.Task[int]] | None = None
        self._pace = Pace(link.timeout_s, LARGEST_BATCH)
        self._publisher: Publisher
        if runtime.settings.core:
            self._publisher = CorePublisher(link, self._wake.set)
        else:
            self._publisher = JetStreamPublisher(link, catalog, self._wake.set)
        self.reader = Reader(conn, source, link.max_payload, through)
        # The reader's first look comes first, so that it notices any change to the dead rows.
        self.reader.read(0, 0)
        self._batches = runtime.settings.batches and not runtime.settings.core
        self._tracked = tracked_streams(conn)
        self.schedule = Schedule(runtime.settings.policy, source.dead_keys(conn))
        #: The dead rows that it did not cause.
        self.inherited_dead = source.count(conn, "dead") - recorder.deaths

    @property
    def in_flight(self) -> int:
        return self._publisher.in_flight + (len(self._batch[0].rows) if self._batch else 0)

    def stop(self) -> None:
        """Send no more, and end when what is in flight has been answered."""
        self._stopping = True
        self._wake.set()

    def distrust(self, why: str) -> None:
        self._stale = Stale(why)
        self._wake.set()

    async def run(self) -> Stale | None:
        """Return why another pump must take over, if one must."""
        async with asyncio.TaskGroup() as self._tasks:
            attending = self._tasks.create_task(self._publisher.run())
            await asyncio.sleep(0)
            try:
                with self._runtime.wakeup.calling(self._on_commit):
                    await self._go_round()
            except Stale as stale:
                self._stale = stale
            finally:
                self._settle()
            await self._finish(_PATIENCE_WHEN_STALE_S if self._stale else None)
            attending.cancel()
            if self._batch:
                self._batch[1].cancel()
        return self._stale

    def _on_commit(self) -> None:
        self._changed = True
        self._wake.set()

    async def _go_round(self) -> None:
        schedule, vitals = self.schedule, self._runtime.vitals
        while not self._stopping and not self._stale:
            self._wake.clear()
            vitals.beat()
            self._settle()
            next_due_s = schedule.release_due(time.monotonic(), now_ms(), retries=not self._once)
            moved = await self._read() | await self._send()
            if moved or schedule.setbacks:
                await asyncio.sleep(0)
            elif self._once and not self.in_flight and not self._must_wait_for_recorder():
                return
            else:
                if self._had_backlog and not schedule.loaded:
                    self._had_backlog = False
                    self._recorder.hurry()
                await self._sleep(min(_LONGEST_SLEEP_S, next_due_s or _LONGEST_SLEEP_S))

    async def _read(self) -> bool:
        """Load rows that may move again, and a page of new ones. Says if there may be more."""
        schedule, reader, settings = self.schedule, self.reader, self._runtime.settings
        room_bytes = _WINDOW_BYTES - schedule.loaded_bytes
        has_room = (
            schedule.loaded + _PAGE_ROWS <= _WINDOW_ROWS
            and room_bytes > 0
            and not self._must_wait_for_recorder()
            # Sending comes first, so that reading fills the time in which the server is at work.
            and not (self._batch and self._batch[0].needs_loop)
        )
        page_bytes = min(room_bytes, _WINDOW_BYTES // 4)
        recalled = has_room and schedule.wants_rows
        if recalled:
            reader.read(0, 0)
            schedule.recall(partial(reader.fetch, max_bytes=page_bytes), _PAGE_ROWS, now_ms())
        if not self._changed and not (has_room and reader.has_more):
            return recalled
        self._changed = False
        rows = reader.read(_PAGE_ROWS if has_room else 0, page_bytes)
        self._runtime.vitals.paused = reader.paused
        self._had_backlog |= len(rows) == _PAGE_ROWS
        schedule.admit(rows, now_ms())
        if rows and settings.sync_before_publish:
            await asyncio.to_thread(sync_wal, settings.store.db)
        if rows and settings.before_publish:
            await settings.before_publish(self._link, rows)
        return recalled or (has_room and reader.has_more)

    async def _send(self) -> bool:
        """Send what may go. Says if that has made room to read, or left rows to recall."""
        schedule, loaded = self.schedule, self.schedule.loaded
        room = MAX_UNRECORDED - self._recorder.unrecorded - self.in_flight
        if self._batches and room >= SMALLEST_BATCH:
            self._start_batch(min(room, max(SMALLEST_BATCH, self._pace.rows)))
        if rows := schedule.take(min(room, self._publisher.room)):
            await self._publisher.send(rows)
        return schedule.loaded < loaded

    def _start_batch(self, limit: int) -> None:
        route = self._untracked_route if self._tracked else self._catalog.batch_route
        if rows := self.schedule.take_batch(route, SMALLEST_BATCH, limit):
            stream = route(rows[0].subject)
            assert stream is not None
            after_seq = self._catalog.last_seqs.get(stream, 0)
            batch = Batch(self._link, stream, rows, after_seq, self._pace, self._wake.set)
            self._batch = batch, self._tasks.create_task(batch.send())
            self._batch[1].add_done_callback(lambda _: self._wake.set())

    def _untracked_route(self, subject: str) -> str | None:
        # The delivery ledger needs each row's own sequence, which a batch does not give.
        stream = self._catalog.batch_route(subject)
        return None if stream in self._tracked else stream

    def _settle(self) -> None:
        """Tell the schedule and the recorder what the broker has said since the last round."""
        schedule = self.schedule
        sent, failed = self._publisher.collect()
        for row in sent:
            schedule.acked(row)
        for row, failure in failed:
            schedule.failed(row, failure, time.monotonic(), now_ms())
        batched = self._settle_batch()
        if sent or batched or schedule.setbacks:
            highest_seqs = self._catalog.note_acks(sent + batched[-1:])
            self._recorder.add(sent + batched, schedule.setbacks, highest_seqs)
            schedule.setbacks = []

    def _settle_batch(self) -> list[Row]:
        if self._batch is None:
            return []
        batch, sending = self._batch
        if not sending.done() or sending.cancelled() or sending.exception():
            return []
        self._batch = None
        stored = sending.result()
        self.schedule.end_batch(batch.rows, stored)
        self._runtime.metrics.duplicates += batch.duplicates
        return batch.rows[:stored]

    async def _finish(self, patience_s: float | None) -> None:
        """Wait for the answers that are on their way. A row that gets none is simply sent again."""
        started_s = time.monotonic()
        while self.in_flight and (not patience_s or time.monotonic() - started_s < patience_s):
            await self._sleep(_PATIENCE_WHEN_STALE_S / 4)
            self._wake.clear()
            self._settle()

    async def _sleep(self, longest_s: float) -> None:
        timer = asyncio.get_running_loop().call_later(longest_s, self._wake.set)
        try:
            await self._wake.wait()
        finally:
            timer.cancel()

    def _must_wait_for_recorder(self) -> bool:
        return self._recorder.unrecorded + _PAGE_ROWS > MAX_UNRECORDED
