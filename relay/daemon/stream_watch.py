"""Keeping an eye on the streams: that ours exists, and that none has lost what it acknowledged."""

import asyncio
from collections.abc import Iterator
from functools import partial
from typing import NoReturn

from prometheus_client.core import GaugeMetricFamily, Metric

from relay.broker.catalog import Catalog, Stream, ensure_stream
from relay.broker.link import Link, LinkLost
from relay.clock import now_ms
from relay.daemon.feed import Feed, flush
from relay.daemon.logs import Trouble, log
from relay.daemon.runtime import Runtime
from relay.errors import BrokerError
from relay.outbox import streams
from relay.outbox.streams import Known, Loss

_EVERY_S = 3.0
_WHILE_UNSURE_S = 1.0


class StreamWatch:
    def __init__(self, runtime: Runtime, feeds: list[Feed]) -> None:
        self._runtime = runtime
        self._feeds = feeds
        self._wanted = runtime.settings.stream
        self._at_connect: dict[str, Known] = {}
        self.cannot_create = Trouble("cannot create the stream")
        #: Those that no `relay reconcile` has dealt with.
        self.losses = streams.losses(runtime.database.conn)

    async def begin(self, link: Link, catalog: Catalog) -> None:
        """Look before the first publish, whose ack could hide that a stream has gone backwards."""
        await flush(self._feeds)
        self._wanted = self._runtime.settings.stream
        self._at_connect = dict(streams.known(self._runtime.database.conn))
        await self.check(link, catalog)
        wanted = self._runtime.settings.stream
        if wanted and (stream := catalog.streams.get(wanted.name)):
            for subject in (s for s in wanted.subjects if not stream.takes(s)):
                remedy = "the relay never alters a stream, so add the subject to it yourself"
                log.warning(
                    "the stream lacks a subject", stream=stream.name, subject=subject, remedy=remedy
                )

    async def run(self, link: Link, catalog: Catalog) -> NoReturn:
        while True:
            await asyncio.sleep(_WHILE_UNSURE_S if catalog.doubt or self._wanted else _EVERY_S)
            await self.check(link, catalog)

    async def check(self, link: Link, catalog: Catalog) -> None:
        database = self._runtime.database
        await self._create_if_wanted(link)
        # Read first: an ack that comes after the listing must not pass for a loss.
        known = streams.known(database.conn)
        await catalog.refresh()
        for name, stream in catalog.streams.items():
            if name in known:
                await self._compare(known[name], stream, link, catalog)
        self.losses = streams.losses(database.conn)

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily(
            "relay_stream_losses",
            "Times that a stream was made again or went backwards, until `relay reconcile`.",
            len(self.losses),
        )

    async def _create_if_wanted(self, link: Link) -> None:
        if (wanted := self._wanted) is None:
            return
        try:
            if await ensure_stream(link, wanted.name, wanted.subjects, wanted.replicas):
                log.info("created the stream", stream=wanted.name, subjects=list(wanted.subjects))
        except LinkLost:
            raise
        except BrokerError as error:
            self.cannot_create.report(str(error), stream=wanted.name)
        else:
            self._wanted = None
            self.cannot_create.end()

    async def _compare(self, known: Known, stream: Stream, link: Link, catalog: Catalog) -> None:
        name, last_seq, first_new = stream.name, stream.state.last_seq, catalog.first_new_seqs
        earlier = self._at_connect.get(name, Known(None, 0))
        if stream.is_remake_of(known, link.version):
            loss = Loss(name, "recreated", 0, now_ms())
        elif first_new.get(name, earlier.last_seq + 1) <= earlier.last_seq:
            loss = Loss(name, "rolled_back", first_new[name] - 1, now_ms())
        elif last_seq < known.last_seq:
            loss = Loss(name, "rolled_back", last_seq, now_ms())
        else:
            if known.created is None:
                note = partial(streams.note_created, stream=name, created=stream.created)
                await self._runtime.database.write(note)
            return
        log.error(
            "a stream has lost messages",
            stream=name,
            kind=loss.kind,
            survived_seq=loss.survived_seq,
            acknowledged_seq=known.last_seq,
            remedy="run `relay reconcile`",
        )
        self._at_connect.pop(name, None)
        # An ack from before the loss, written after it, would look like another.
        await flush(self._feeds)
        now = Known(stream.created, last_seq)
        await self._runtime.database.write(partial(streams.note_loss, loss=loss, now=now))
