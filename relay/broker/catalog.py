"""The broker's streams, as last seen."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache, partial
from itertools import count
from typing import Any, NoReturn

from relay.backoff import Backoff
from relay.broker.link import ApiError, Denied, Link, LinkLost, NoJetStream, Unavailable
from relay.broker.listing import listing
from relay.broker.options import DEFAULT_API_PREFIX
from relay.broker.stream import Stream, leaderless, stream_info, stream_of
from relay.errors import BrokerError
from relay.jobs import Signal, about
from relay.outbox.row import Ack, Cause, Reason

_LIST_EVERY_S = 5.0
_WHILE_UNSURE_S = 1.0
# Each row waits for a connection's first few listings. The rest between later ones is longer.
_BETWEEN_LISTINGS = Backoff(first_s=0.001, cap_s=0.05)
FIRST_WITH_BATCHES = (2, 14)
# Earlier servers have atomic batches too, but sync each of their messages.
FIRST_TO_SYNC_BATCH_ONCE = (2, 15)
# Earlier servers can shift a stream's creation time, after an edit and a restart.
_FIRST_TO_KEEP_CREATED = (2, 15)
#: Of the timeout. It is twice what a relay keeps in flight.
_STORED_WITHIN = 0.4
_MOST_ENDS = 256
_MOST_LOWS = 16

_break_numbers = count(1)


def _name_of(info: dict[str, Any]) -> str:
    return str(info["config"]["name"])


class Catalog:
    """One for each connection. It costs the broker the same for any number of databases."""

    def __init__(self, link: Link) -> None:
        self._link = link
        #: Those whose leader has answered.
        self.streams: dict[str, Stream] = {}
        #: Fires after each listing, and after each try that fails.
        self.listed = Signal()
        #: Why the list is not whole, if it is not.
        self.doubt: BrokerError | None = BrokerError("the streams have not been listed")
        #: A sequence that each stream has reached. It is replaced, and never changed.
        self.last_seqs: Mapping[str, int] = {}
        #: A stream gets a new number whenever it may have lost messages: when it is first seen,
        #: returns, goes back or is made again.
        self.breaks: dict[str, int] = {}
        #: By stream, when each break was and the sequence that it then had.
        self._lows: dict[str, deque[tuple[float, int]]] = defaultdict(
            partial(deque, maxlen=_MOST_LOWS)
        )
        #: By stream, since its last break: each sequence that was listed, and the last time it was.
        self._ends: dict[str, dict[int, float]] = {}
        self._connected_at_s = time.monotonic()
        #: By our clock, a time after every break so far, even if that clock is set back.
        self.broke_at_ms = 0
        #: When the last listing was asked for, by `time.monotonic`.
        self.asked_at_s = 0.0
        self._hosts: dict[str, tuple[int, ...]] = {}
        self.stream_for = lru_cache(maxsize=4096)(self._stream_for)
        #: Of every stream, with or without a leader. None if they cannot be listed.
        self.names: set[str] | None = None
        self._ever_listed: set[str] = set()
        self._acked_since_asking: dict[str, int] = {}
        self.ever_acked: frozenset[str] = frozenset()
        self._first_ack = asyncio.Event()
        self._turn = asyncio.Lock()
        self._begun = self._finished = 0
        self._listed_at_s = 0.0

    async def watch(self) -> NoReturn:
        """Keep it fresh for as long as the connection lasts."""
        while True:
            self._first_ack.clear()
            await self.refresh()
            # The stream that gave a first ack is identified at once, before it can be made again.
            with suppress(TimeoutError):
                async with asyncio.timeout(_WHILE_UNSURE_S if self.doubt else about(_LIST_EVERY_S)):
                    await self._first_ack.wait()

    async def refresh(self) -> None:
        """Return after a listing that began after the call. Those who wait together share one."""
        wanted = self._begun + 1
        async with self._turn:
            # Asking again after a denial would only fill the server's log.
            if self._finished >= wanted or isinstance(self.doubt, Denied):
                return
            rest_s = _BETWEEN_LISTINGS.longest_s(self._begun)
            await asyncio.sleep(self._listed_at_s + rest_s - time.monotonic())
            self._begun += 1
            await self._take_listing()
            self._finished, self._listed_at_s = self._begun, time.monotonic()
            self.listed.fire()

    def note(self, ack: Ack, ends: Mapping[str, int]) -> None:
        """`ends` are the `last_seqs` from before its rows were sent."""
        stream, seq = ack.stream or "", ack.last_seq
        first_seq = min(ack.seqs) if ack.seqs else seq
        if not ack.duplicates and first_seq <= ends.get(stream, 0):
            self._went_back(stream, first_seq - (1 if ack.seqs else len(ack.rows)))
        self._acked_since_asking[stream] = max(seq, self._acked_since_asking.get(stream, 0))
        if seq > self.last_seqs.get(stream, 0):
            self.last_seqs = {**self.last_seqs, stream: seq}
        if stream not in self.ever_acked:
            self.ever_acked |= {stream}
            self._first_ack.set()

    def _went_back(self, stream: str, seq: int) -> None:
        """It has given out a sequence for the second time: the one after this."""
        self._acked_since_asking.pop(stream, None)
        self.last_seqs = {**self.last_seqs, stream: seq}
        self.breaks[stream], self._ends[stream] = next(_break_numbers), {}
        self._note_low(stream, time.time() * 1000, seq)

    def _note_low(self, stream: str, at_ms: float, seq: int) -> None:
        self._lows[stream].append((at_ms - 1, seq))
        self.broke_at_ms = max(self.broke_at_ms, int(at_ms))

    def lowest_since(self, stream: str, at_ms: float) -> tuple[int, float]:
        """The lowest that a listed stream has been since that time, and when.

        By the time that a closed database asks, others may have filled it past its old end.
        """
        lows = [(seq, low_ms) for low_ms, seq in self._lows[stream] if low_ms > at_ms]
        return min([*lows, (self.last_seqs[stream], self.streams[stream].asked_ms)])

    def end_after(self, stream: str, at_s: float) -> int:
        """A sequence beyond all that had been sent to a listed stream by that `time.monotonic`."""
        stored_by_s = self._stored_by_s(at_s)
        ends = (seq for seq, asked_s in self._ends[stream].items() if asked_s >= stored_by_s)
        return next(ends, self.last_seqs[stream])

    async def refresh_after(self, at_s: float) -> None:
        """Have a listing from after that time, and one that fixes `end_after` once it can."""
        if self.asked_at_s < at_s or self.asked_at_s < self._stored_by_s(at_s) <= time.monotonic():
            await self.refresh()

    def _stored_by_s(self, sent_at_s: float) -> float:
        return max(sent_at_s, self._connected_at_s) + self._link.timeout_s * _STORED_WITHIN

    def is_deleted(self, name: str, created: str | None) -> bool:
        """One that is away is still listed, and one that never was may be another account's."""
        was_here = created is not None or name in self._ever_listed
        return was_here and self.names is not None and name not in self.names

    @property
    def is_incomplete(self) -> bool:
        """Whether a stream may be missing from the list for a while."""
        is_local = self._link.api_prefix == DEFAULT_API_PREFIX
        has_none = isinstance(self.doubt, NoJetStream) and is_local
        return not (self.doubt is None or has_none or isinstance(self.doubt, Denied))

    async def _take_listing(self) -> None:
        self._acked_since_asking, asked_at_s = {}, time.monotonic()
        before, reached = self.streams, self.last_seqs
        try:
            self.streams, self.names = await self._list()
            self._ever_listed |= self.names
            away = sorted(self.names - self.streams.keys())
            self.doubt = leaderless(away[0]) if away else None
        except LinkLost:
            raise
        except BrokerError as error:
            self.streams, self.names, self.doubt = {}, None, error
        self.asked_at_s = asked_at_s
        self.last_seqs = {
            name: max(stream.state.last_seq, self._acked_since_asking.get(name, 0))
            for name, stream in self.streams.items()
        }
        self.breaks = {name: self.breaks.get(name, 0) for name in self.streams}
        for name, stream in self.streams.items():
            is_same = name in before and before[name].created == stream.created
            if not is_same or stream.state.last_seq < reached.get(name, 0):
                self.breaks[name], self._ends[name] = next(_break_numbers), {}
                # A new leader can be behind for a moment.
                if stream.config.num_replicas == 1:
                    self._note_low(name, stream.asked_ms, stream.state.last_seq)
            (ends := self._ends[name])[self.last_seqs[name]] = asked_at_s
            if len(ends) > _MOST_ENDS:
                del ends[next(iter(ends))]
        self.stream_for.cache_clear()

    async def _list(self) -> tuple[dict[str, Stream], set[str]]:
        # The list names no version, so only that of a lone server is known.
        link, server = self._link, self._link.nc.server_info
        is_local = server.get("jetstream") and link.api_prefix == DEFAULT_API_PREFIX
        keeps = is_local and not server.get("cluster") and link.version >= _FIRST_TO_KEEP_CREATED
        entries, missing = await listing(link, "STREAM.LIST", "streams", _name_of)
        found = [stream_of(info, info["asked_ms"], bool(keeps)) for info in entries]
        # One whose nodes are all down is among both, with a state of zeros.
        streams = {each.name: each for each in found if each.is_led and each.name not in missing}
        return streams, missing | {each.name for each in found}

    def _stream_for(self, subject: str) -> Stream | None:
        return next((stream for stream in self.streams.values() if stream.takes(subject)), None)

    async def syncs_atomic_batch_once(self, stream: Stream) -> bool:
        if not stream.config.allow_atomic or not stream.config.suits_atomic_batches:
            return False
        await self.learn_version(stream)
        return self.could_sync_batch_once(stream)

    def could_sync_batch_once(self, stream: Stream) -> bool:
        is_suited = stream.config.suits_atomic_batches
        return is_suited and self.version_of(stream) >= FIRST_TO_SYNC_BATCH_ONCE

    def version_of(self, stream: Stream) -> tuple[int, ...]:
        """Of its server. Until that is learnt, of the one connected to."""
        return self._hosts.get(stream.name, self._link.version)

    async def learn_version(self, stream: Stream) -> None:
        if stream.name not in self._hosts:
            # Its server need not be the one connected to, and the list does not name its version.
            version: tuple[int, ...] = self._link.version
            with suppress(Denied, ApiError, Unavailable):
                if found := await stream_info(self._link, stream.name):
                    version = found.server_version
            self._hosts[stream.name] = version

    def may_have_stream_for(self, subject: str) -> bool:
        """Whether one is listed, or may be missing from the list for a while."""
        is_away = self.is_incomplete and not isinstance(self.doubt, NoJetStream)
        return bool(self.stream_for(subject) or is_away)

    def explain_no_responder(self, subject: str) -> Cause:
        """A stream that is electing a leader looks just like none, until the list is consulted."""
        if stream := self.stream_for(subject):
            cause = f"stream {stream.name} did not take {subject}; it may be electing a leader"
        elif isinstance(self.doubt, NoJetStream) and self._link.api_prefix == DEFAULT_API_PREFIX:
            cause = f"no stream takes {subject}: {self.doubt}, or run with --core"
        elif self.doubt:
            cause = (
                f"no stream answered on {subject}, and whether one exists is unknown: {self.doubt}"
            )
        else:
            cause = f"no stream takes {subject}; create one, or add the subject to a stream"
            return Cause(Reason.NO_STREAM, cause)
        return Cause(Reason.UNAVAILABLE, cause)
