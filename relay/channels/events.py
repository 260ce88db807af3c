"""The stream that captures what the broker says of a stream's consumers, and reading it.

It keeps events by age and size, not by who has read them. Each database holds its own place in it,
which commits with the ledger and goes back with a restore.
"""

from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any

import msgspec

from relay.broker.catalog import Stream
from relay.broker.link import Denied, Link, LinkLost
from relay.broker.pull import Msg, Puller
from relay.channels.ledger import Event, Outcome
from relay.channels.model import MAX_REASON_CHARS, Why
from relay.errors import BrokerError

_PREFIX = "RELAY_EVENTS_"
#: The server allows a name 255 bytes.
MAX_STREAM_BYTES = 255 - len(_PREFIX)

_KINDS = (
    "METRIC.CONSUMER.ACK",
    "ADVISORY.CONSUMER.MAX_DELIVERIES",
    "ADVISORY.CONSUMER.MSG_TERMINATED",
)
_KEEP_S = 7 * 86400
_READER_LINGERS_S = 30
# The server terminates, with these reasons, a message that leaves the stream unanswered.
_DROPPED = ("Message deleted by stream limits", "Unacknowledged message was deleted")


def events_stream(stream: str) -> str:
    return _PREFIX + stream


def events_config(stream: Stream, max_bytes: int) -> dict[str, Any]:
    return {
        "name": events_stream(stream.name),
        "description": f"Acks and failures on {stream.name}, for the relay's delivery ledger",
        "subjects": [f"$JS.EVENT.{kind}.{stream.name}.*" for kind in _KINDS],
        "storage": "file",
        "num_replicas": stream.config.num_replicas,
        "max_age": _KEEP_S * 10**9,
        "max_bytes": max_bytes,
    }


class _Said(msgspec.Struct, gc=False):
    type: str
    consumer: str
    stream_seq: int
    timestamp: datetime
    deliveries: int = 1
    reason: str = ""


_decode = msgspec.json.Decoder(_Said).decode


@lru_cache(maxsize=1024)
def _outcome(kind: str, consumer: str, deliveries: int, reason: str) -> Outcome:
    retry_times = max(0, deliveries - 1)
    if kind.endswith("consumer_ack"):
        return Outcome(consumer, "acked", retry_times, None)
    if kind.endswith("max_deliver"):
        return Outcome(consumer, "error", retry_times, Why.EXHAUSTED)
    if reason in _DROPPED:
        return Outcome(consumer, "closed", retry_times, Why.DROPPED)
    words = f"{Why.TERMINATED}: {reason}" if reason else Why.TERMINATED
    return Outcome(consumer, "error", retry_times, words[:MAX_REASON_CHARS])


def _events(messages: list[Msg]) -> list[Event]:
    events = []
    for message in messages:
        try:
            said = _decode(message.data)
        except ValueError:
            continue
        outcome = _outcome(said.type, said.consumer, said.deliveries, said.reason)
        events.append((outcome, said.stream_seq, said.timestamp.timestamp() * 1000))
    return events


class EventReader:
    """Reads in order through a temporary consumer, which it makes again whenever it must."""

    def __init__(self, link: Link, puller: Puller, stream: str) -> None:
        self._link = link
        self._puller = puller
        self._stream = events_stream(stream)
        self._consumer: str | None = None
        #: The place of the first message in hand, or of the next to come: just after this.
        self._after = 0
        self._delivered = 0
        self._in_hand: list[Msg] = []

    async def wait(self, after: int, wait_s: float) -> None:
        """Return when there is an event beyond that sequence, or the time is up."""
        await self._fill(after, 1, wait_s)

    async def read(self, after: int, through: int) -> tuple[list[Event], int]:
        """Events from that range, and the sequence up to which they are all there are."""
        await self._fill(after, through - after, 0)
        messages = self._in_hand
        if not messages:
            return [], after
        count = len(messages)
        while count and messages[count - 1].metadata.sequence.stream > through:
            count -= 1
        self._in_hand = messages[count:]
        self._after = through if self._in_hand else messages[-1].metadata.sequence.stream
        return _events(messages[:count]), self._after

    async def close(self) -> None:
        consumer, self._consumer, self._in_hand = self._consumer, None, []
        if consumer:
            with suppress(BrokerError):
                await self._link.api(f"CONSUMER.DELETE.{self._stream}.{consumer}")

    async def _fill(self, after: int, count: int, wait_s: float) -> None:
        if after != self._after:
            await self.close()
        if self._consumer is not None:
            try:
                await self._pull(self._consumer, count, wait_s)
                return
            except (LinkLost, Denied):
                raise
            except BrokerError:
                # It expires while the database is locked, and goes with the server that has it.
                await self.close()
        await self._pull(await self._open(after), count, wait_s)

    async def _open(self, after: int) -> str:
        config = {
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": after + 1,
            "ack_policy": "none",
            "inactive_threshold": _READER_LINGERS_S * 10**9,
            "mem_storage": True,
            "num_replicas": 1,
        }
        request = {"stream_name": self._stream, "config": config}
        name: str = (await self._link.api(f"CONSUMER.CREATE.{self._stream}", request))["name"]
        self._consumer, self._after, self._delivered = name, after, 0
        return name

    async def _pull(self, consumer: str, count: int, wait_s: float) -> None:
        if len(self._in_hand) >= count:
            return
        if wait_s:
            messages = await self._puller.wait(self._stream, consumer, wait_s)
        else:
            messages = await self._puller.take(self._stream, consumer, count - len(self._in_hand))
        if not messages:
            return
        self._delivered += len(messages)
        first, last = messages[0].metadata, messages[-1].metadata
        if first.consumer != consumer or last.sequence.consumer != self._delivered:
            await self.close()
            raise BrokerError(f"part of stream {self._stream} did not arrive, and is read again")
        self._in_hand += messages
