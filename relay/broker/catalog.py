"""The broker's streams, as last seen."""

from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any

import msgspec

from relay.broker.link import ApiError, Denied, Link, LinkLost, NoJetStream
from relay.errors import BrokerError
from relay.outbox.row import Cause, Reason
from relay.outbox.streams import Known
from relay.outbox.subjects import matches

_NAME_IN_USE = 10058
_FIRST_WITH_BATCHES = (2, 14)
_FIRST_SEEN_TO_KEEP_CREATED = (2, 15)


def unix_ms(timestamp: str) -> float:
    """Of a time as the server writes it."""
    return datetime.fromisoformat(timestamp).timestamp() * 1000


class StreamConfig(msgspec.Struct):
    name: str
    subjects: list[str] = []
    storage: str = "file"
    retention: str = "limits"
    discard: str = "old"
    num_replicas: int = 1
    max_bytes: int = -1
    max_msg_size: int = -1
    #: Durations are in nanoseconds.
    max_age: int = 0
    duplicate_window: int = 0
    no_ack: bool = False
    sealed: bool = False
    allow_batched: bool = False
    persist_mode: str = "default"

    @property
    def keeps_batches_in_order(self) -> bool:
        # A message that fills such a stream to the byte is refused too late to stop its batch.
        refuses_late = self.discard == "new" and self.max_bytes > 0
        return self.allow_batched and not self.no_ack and not refuses_late


class StreamState(msgspec.Struct):
    messages: int = 0
    first_seq: int = 0
    first_ts: str = ""
    last_seq: int = 0
    consumer_count: int = 0


class Stream(msgspec.Struct):
    config: StreamConfig
    state: StreamState
    created: str

    @property
    def name(self) -> str:
        return self.config.name

    def is_remake_of(self, known: Known, server_version: tuple[int, ...]) -> bool:
        """Whether it is another stream than the one that had this name."""
        if known.created in (None, self.created):
            return False
        if server_version >= _FIRST_SEEN_TO_KEEP_CREATED:
            return True
        # An older server may give a stream that was updated the time of a restart for its creation.
        state = self.state
        older_than_it_says = state.messages > 0 and unix_ms(state.first_ts) < unix_ms(self.created)
        carried_on = state.first_seq > 1 and state.last_seq >= known.last_seq
        return not (older_than_it_says or carried_on)

    def takes(self, subject: str) -> bool:
        return any(matches(pattern, subject) for pattern in self.config.subjects)


class Catalog:
    def __init__(self, link: Link) -> None:
        self._link = link
        self.streams: dict[str, Stream] = {}
        #: Why the list is not whole, if it is not.
        self.doubt: BrokerError | None = BrokerError("the streams have not been listed")
        #: A sequence that each stream has reached.
        self.last_seqs: dict[str, int] = {}
        #: The stream that takes a subject in ordered batches, if there is one.
        self.batch_route = lru_cache(maxsize=4096)(self._batch_route)
        self.stream_for = lru_cache(maxsize=4096)(self._stream_for)

    async def refresh(self) -> None:
        # Asking again would only fill the server's log.
        if isinstance(self.doubt, Denied):
            return
        try:
            self.streams, self.doubt = await self._list()
        except LinkLost:
            raise
        except BrokerError as error:
            self.streams, self.doubt = {}, error
        self.last_seqs = {name: stream.state.last_seq for name, stream in self.streams.items()}
        self.batch_route.cache_clear()
        self.stream_for.cache_clear()

    def reached(self, stream: str, seq: int) -> None:
        self.last_seqs[stream] = max(seq, self.last_seqs.get(stream, 0))

    async def _list(self) -> tuple[dict[str, Stream], BrokerError | None]:
        streams: dict[str, Stream] = {}
        missing: list[str] = []
        while True:
            seen = len(streams) + len(missing)
            page = await self._link.api("STREAM.LIST", {"offset": seen})
            streams |= {s.name: s for s in msgspec.convert(page["streams"] or [], list[Stream])}
            missing += page.get("missing") or []
            if len(streams) + len(missing) in (seen, page["total"]):
                silent = BrokerError(f"stream {missing[0]} has no leader") if missing else None
                return streams, silent

    def _stream_for(self, subject: str) -> Stream | None:
        return next((stream for stream in self.streams.values() if stream.takes(subject)), None)

    def _batch_route(self, subject: str) -> str | None:
        stream = self._stream_for(subject)
        return stream.name if stream and stream.config.keeps_batches_in_order else None

    def explain_no_responder(self, subject: str) -> Cause:
        """A stream that is electing a leader looks just like none, until the list is consulted."""
        if stream := self.stream_for(subject):
            cause = f"stream {stream.name} did not take {subject}; it may be electing a leader"
        elif isinstance(self.doubt, NoJetStream):
            cause = f"no stream takes {subject}: {self.doubt}, or run with --core"
        elif self.doubt:
            cause = (
                f"no stream answered on {subject}, and whether one exists is unknown: {self.doubt}"
            )
        else:
            cause = f"no stream takes {subject}; create one, or add the subject to a stream"
            return Cause(Reason.NO_STREAM, cause)
        return Cause(Reason.UNAVAILABLE, cause)


async def stream_info(link: Link, name: str) -> Stream | None:
    found = await link.api_if_found(f"STREAM.INFO.{name}")
    return msgspec.convert(found, Stream) if found else None


async def ensure_stream(link: Link, name: str, subjects: Sequence[str], replicas: int) -> bool:
    """Create the stream if it is missing, and say whether it was. One that exists is left alone."""
    if await stream_info(link, name) is not None:
        return False
    config: dict[str, Any] = {
        "name": name,
        "subjects": list(subjects),
        "storage": "file",
        "num_replicas": replicas,
    }
    if link.version >= _FIRST_WITH_BATCHES:
        config["allow_batched"] = True
    try:
        await link.api(f"STREAM.CREATE.{name}", config)
    except ApiError as error:
        if error.code == _NAME_IN_USE:
            return False
        raise
    return True
