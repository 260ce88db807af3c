"""One stream, as the broker describes it, and what its settings can explain."""

import re
import time
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import msgspec

from relay.broker.link import ApiError, Link, Unavailable
from relay.outbox.subjects import matches

_UNKNOWN_SETTING = 10025
_NAME_IN_USE = 10058
_STREAM_OFFLINE = 10118
# An ack comes a moment after its message was stored.
_ACK_LAG_MS = 10_000


def unix_ms(timestamp: str) -> float:
    """Of a time as the server writes it."""
    return datetime.fromisoformat(timestamp).timestamp() * 1000


@dataclass(frozen=True)
class NewStream:
    name: str
    subjects: tuple[str, ...]
    replicas: int = 1
    #: Past either limit, the stream drops its oldest messages.
    max_age_s: int | None = None
    max_bytes: int | None = None


class Transform(msgspec.Struct):
    """Subjects that match `src` are stored as `dest`."""

    src: str = ""
    dest: str = ""


class ConsumerLimits(msgspec.Struct):
    inactive_threshold: int = 0


class StreamConfig(msgspec.Struct):
    name: str
    subjects: list[str] = []
    storage: str = "file"
    retention: str = "limits"
    discard: str = "old"
    num_replicas: int = 1
    max_bytes: int = -1
    max_msgs: int = -1
    max_msgs_per_subject: int = -1
    max_msg_size: int = -1
    #: Durations are in nanoseconds.
    max_age: int = 0
    duplicate_window: int = 0
    no_ack: bool = False
    sealed: bool = False
    allow_batched: bool = False
    allow_atomic: bool = False
    allow_rollup_hdrs: bool = False
    allow_msg_ttl: bool = False
    persist_mode: str = "default"
    subject_transform: Transform | None = None
    republish: Transform | None = None
    consumer_limits: ConsumerLimits = msgspec.field(default_factory=ConsumerLimits)
    metadata: dict[str, str] = {}

    @property
    def removes_messages(self) -> bool:
        limits = self.max_age, self.max_bytes, self.max_msgs, self.max_msgs_per_subject
        return self.retention != "limits" or max(limits) > 0

    @property
    def removes_anywhere(self) -> bool:
        """Whether it removes other messages than its oldest."""
        return self.retention != "limits" or self.max_msgs_per_subject > 0 or self.allow_rollup_hdrs

    @property
    def syncs_alone(self) -> bool:
        """Whether it may sync for each message. Replicas share a sync among those in flight."""
        kind = self.storage, self.num_replicas, self.persist_mode
        return kind == ("file", 1, "default") and not self.no_ack

    @property
    def suits_atomic_batches(self) -> bool:
        # A republished message keeps its batch's headers, for which another stream refuses it.
        return self.syncs_alone and self.republish is None

    @property
    def suits_fast_batches(self) -> bool:
        # A message that fills such a stream to the byte is refused too late to stop its batch.
        refuses_late = self.discard == "new" and self.max_bytes > 0
        return not self.no_ack and not refuses_late

    @property
    def keeps_batches_in_order(self) -> bool:
        return self.allow_batched and self.suits_fast_batches


class StreamState(msgspec.Struct):
    messages: int = 0
    bytes: int = 0
    first_seq: int = 0
    first_ts: str = ""
    last_seq: int = 0
    last_ts: str = ""
    consumer_count: int = 0


class _Cluster(msgspec.Struct):
    leader: str = ""


class Stream(msgspec.Struct):
    config: StreamConfig
    state: StreamState
    created: str
    cluster: _Cluster | None = None
    #: When the server answered, by its clock. nats-server 2.9 does not say.
    ts: str = ""
    #: When it was asked, by ours.
    asked_ms: float = 0
    #: Whether its server is known to leave `created` alone for as long as the stream lasts.
    keeps_created: bool = False

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def server_version(self) -> tuple[int, ...]:
        """Of its own server, which may be a leaf node's hub. It takes an answer to STREAM.INFO.

        A server names its version from 2.11 on, and gives the time from 2.10 on.
        """
        said = tuple(map(int, re.findall(r"\d+", self.config.metadata.get("_nats.ver", ""))))
        return said or ((2, 10) if self.ts else (2, 9))

    @property
    def may_take_rows(self) -> bool:
        """Not if it holds a key-value bucket, objects or the relay's own events."""
        return not self.name.startswith(("KV_", "OBJ_", "RELAY_EVENTS_"))

    @property
    def is_led(self) -> bool:
        """With no leader any replica may answer, with a state that is out of date."""
        return self.cluster is None or bool(self.cluster.leader)

    @property
    def is_older_than_it_says(self) -> bool:
        """An older server may give an updated stream the time of a restart for its creation."""
        return self.state.messages > 0 and unix_ms(self.state.first_ts) < unix_ms(self.created)

    @property
    def clock_offset_ms(self) -> float:
        """Added to a time of the server's, it gives the earliest that it can be by our clock."""
        return self.asked_ms - unix_ms(self.ts) if self.ts else 0

    def is_later(self, stored_at_ms: float, at_ms: float) -> bool:
        """Whether a time of the server's is after one of ours, unless a clock is wrong."""
        return stored_at_ms + self.clock_offset_ms > at_ms + 1

    @property
    def may_have_removed_any(self) -> bool:
        """Whether its settings can have removed other messages than its oldest by now."""
        config = self.config
        may_have_full_subject = 0 < config.max_msgs_per_subject <= self.state.messages
        return config.retention != "limits" or may_have_full_subject or config.allow_rollup_hdrs

    @property
    def holes(self) -> int:
        """How many messages it surely lacks that its settings did not remove."""
        config, state = self.config, self.state
        if self.may_have_removed_any or config.allow_msg_ttl:
            return 0
        first_seq = max(1, state.first_seq) if config.removes_messages else 1
        return max(0, state.last_seq - first_seq + 1 - state.messages)

    def has_expired(self, acked_at_ms: float) -> bool:
        return 0 < self.config.max_age / 1e6 < time.time() * 1000 - acked_at_ms

    def explains_absence(self, acked_at_ms: float, *, was_oldest: bool, most_bytes: int) -> bool:
        """Whether its settings can have removed a message. None is larger than `most_bytes`."""
        config, state = self.config, self.state
        is_full = 0 < config.max_msgs <= state.messages or (
            0 < config.max_bytes <= state.bytes + most_bytes
        )
        is_past_limit = self.has_expired(acked_at_ms - _ACK_LAG_MS) or (
            is_full and config.discard == "old"
        )
        return self.may_have_removed_any or (was_oldest and is_past_limit)

    def takes(self, subject: str) -> bool:
        return any(matches(pattern, subject) for pattern in self.config.subjects)


def stream_of(info: dict[str, Any], asked_ms: float, keeps_created: bool = False) -> Stream:
    return msgspec.convert({**info, "asked_ms": asked_ms, "keeps_created": keeps_created}, Stream)


def leaderless(name: str) -> Unavailable:
    return Unavailable(f"stream {name} has no leader; check that its nodes are running")


async def stream_info(link: Link, name: str) -> Stream | None:
    """As its leader has it. None means that there is no such stream."""
    asked_ms = time.time() * 1000
    if not (found := await link.api_if_found(f"STREAM.INFO.{name}")):
        return None
    if not (stream := stream_of(found, asked_ms)).is_led:
        raise leaderless(name)
    return stream


async def ensure_stream(link: Link, wanted: NewStream) -> bool:
    """Create the stream if it is missing, and say whether it was. One that exists is left alone."""
    name = wanted.name
    config: dict[str, Any] = {
        "name": name,
        "subjects": list(wanted.subjects),
        "storage": "file",
        "num_replicas": wanted.replicas,
        "max_age": (wanted.max_age_s or 0) * 10**9,
        "max_bytes": wanted.max_bytes or -1,
    }
    try:
        if await link.api_if_found(f"STREAM.INFO.{name}"):
            return False
        # Behind a leaf node, only trying tells what the server has. Those before 2.12 ignore a
        # setting that they do not know, and 2.12 refuses it.
        try:
            batches = {"allow_batched": True, "allow_atomic": True}
            await link.api(f"STREAM.CREATE.{name}", config | batches)
        except ApiError as error:
            if error.code != _UNKNOWN_SETTING:
                raise
            await link.api(f"STREAM.CREATE.{name}", config)
    except ApiError as error:
        if error.code in (_NAME_IN_USE, _STREAM_OFFLINE):
            return False
        raise
    return True
