"""Noticing that a stream has lost messages that it had acknowledged."""

from collections.abc import Awaitable, Callable
from functools import partial

import apsw

from relay.broker.catalog import Stream
from relay.broker.connection import Broker
from relay.clock import now_ms
from relay.db.database import Database
from relay.jobs import Job
from relay.logs import log
from relay.outbox import streams
from relay.outbox.row import Ack
from relay.outbox.source import Source
from relay.outbox.streams import Known, Loss
from relay.pipeline.feature import Feature

_EVERY_S = 3.0
_WHILE_UNSURE_S = 1.0


class LossWatch(Feature):
    def __init__(self, database: Database, flush: Callable[[], Awaitable[None]]) -> None:
        """`flush` returns when the tables have every outcome so far."""
        self._database = database
        self._flush = flush
        self._at_connect: dict[str, Known] = {}
        #: The sequence of the first new message, or batch, that each stream took since then.
        self._first_new: dict[str, int] = {}
        #: Those that no `relay reconcile` has dealt with.
        self.losses = streams.losses(database.conn)

    async def on_connect(self, broker: Broker) -> None:
        """Look before the first publish, whose ack could hide that a stream has gone backwards."""
        await self._flush()
        self._at_connect, self._first_new = dict(streams.known(self._database.conn)), {}
        await self._check(broker)

    async def run_connected(self, broker: Broker) -> None:
        await Job(partial(self._check, broker)).run()

    async def run_once(self, broker: Broker) -> None:
        await self._check(broker)

    def on_published(self, conn: apsw.Connection, source: Source, acks: list[Ack]) -> None:
        highest: dict[str, int] = {}
        for ack in acks:
            if ack.stream:
                highest[ack.stream] = max(ack.last_seq, highest.get(ack.stream, 0))
                if not (ack.seqs and ack.duplicates):
                    self._first_new.setdefault(ack.stream, min(ack.seqs or [ack.last_seq]))
        streams.record_acks(conn, highest)

    async def _check(self, broker: Broker) -> float | None:
        if broker.publishing.core:
            return None
        # Read first: an ack that comes after the listing must not pass for a loss.
        known, catalog = streams.known(self._database.conn), broker.catalog
        await catalog.refresh()
        for name, stream in catalog.streams.items():
            if name in known:
                await self._compare(known[name], stream, broker.link.version)
        self.losses = streams.losses(self._database.conn)
        return _WHILE_UNSURE_S if catalog.doubt else _EVERY_S

    async def _compare(self, known: Known, stream: Stream, version: tuple[int, ...]) -> None:
        name = stream.name
        if not self._loss(known, stream, version):
            if known.created is None:
                record = partial(streams.record_created, stream=name, created=stream.created)
                await self._database.write(record)
            return
        # An ack from before the loss, written after it, would look like another.
        await self._flush()
        loss = self._loss(known, stream, version)
        assert loss is not None
        log.error(
            "a stream has lost messages",
            stream=name,
            kind=loss.kind,
            survived_seq=loss.survived_seq,
            acknowledged_seq=known.last_seq,
            remedy="run `relay reconcile`",
        )
        self._at_connect.pop(name, None)
        now = Known(stream.created, stream.state.last_seq)
        await self._database.write(partial(streams.record_loss, loss=loss, now=now))

    def _loss(self, known: Known, stream: Stream, version: tuple[int, ...]) -> Loss | None:
        name, earlier = stream.name, self._at_connect.get(stream.name, Known(None, 0))
        if stream.is_remake_of(known, version):
            return Loss(name, "recreated", 0, now_ms())
        if (first_new := self._first_new.get(name, earlier.last_seq + 1)) <= earlier.last_seq:
            return Loss(name, "rolled_back", first_new - 1, now_ms())
        if stream.state.last_seq < known.last_seq:
            return Loss(name, "rolled_back", stream.state.last_seq, now_ms())
        return None
