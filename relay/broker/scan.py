"""Reading which message ids a stream holds, without taking anything from its consumers."""

import asyncio
import base64
import re
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, suppress
from typing import Any, NamedTuple

from relay.broker.catalog import Stream, unix_ms
from relay.broker.link import Link, Unavailable
from relay.broker.pull import Msg, Puller
from relay.broker.stream_reader import NoRoomForConsumer, StreamReader
from relay.outbox.wire import MESSAGE_ID_HEADER

_PAGE = 2000
_LOOKUPS_AT_ONCE = 16
_ID_LINE = re.compile(rb"\r\n%b: *([^\r]*)" % MESSAGE_ID_HEADER.encode())

#: A sequence, its message id or an empty one, and when it was stored, in the server's Unix ms.
Stored = tuple[int, bytes, float]
Page = list[Stored]


class Message(NamedTuple):
    seq: int
    subject: str
    headers: dict[str, str]
    body: bytes
    at_ms: float


async def message_ids(link: Link, stream: Stream) -> AsyncIterator[Page]:
    """All that the stream holds up to its `last_seq`, in order."""
    reached = 0
    # On any other kind of stream, a consumer of ours would change what is kept.
    if stream.config.retention == "limits":
        async with Puller(link.nc, link.timeout_s, link.api_prefix).listening() as puller:
            reader = StreamReader(link, puller, stream.name, headers_only=True)
            async with aclosing(_consume(reader, stream)) as pages:
                async for page in pages:
                    reached = page[-1][0]
                    yield page
    # A consumer is fast, but there may be no room for one, or its replica may be catching up. The
    # leader knows if there is more.
    while reached < stream.state.last_seq:
        found = await _get(link, stream.name, {"seq": reached + 1, "next_by_subj": ">"})
        if found is None:
            return
        reached = found[0]
        yield [found]


async def stored_ids(link: Link, stream: str, seqs: Sequence[int]) -> dict[int, str]:
    """The message id at each of those sequences that the stream still holds."""
    found: dict[int, str] = {}
    for start in range(0, len(seqs), _LOOKUPS_AT_ONCE):
        some = seqs[start : start + _LOOKUPS_AT_ONCE]
        lookups = (_get(link, stream, {"seq": seq}) for seq in some)
        for outcome in await asyncio.gather(*lookups, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
            if outcome is not None:
                found[outcome[0]] = outcome[1].decode(errors="replace")
    return found


async def last_seq_on(link: Link, stream: str, subject: str) -> int:
    """Zero if the stream has no message with that subject."""
    found = await _get(link, stream, {"last_by_subj": subject})
    return found[0] if found else 0


async def stored_message(link: Link, stream: str, seq: int) -> Message | None:
    if not (reply := await link.api_if_found(f"STREAM.MSG.GET.{stream}", {"seq": seq})):
        return None
    message = reply["message"]
    lines = base64.b64decode(message.get("hdrs", "")).decode(errors="replace").split("\r\n")[1:]
    headers = {name: value.strip() for name, _, value in (x.partition(":") for x in lines if x)}
    body = base64.b64decode(message.get("data", ""))
    return Message(seq, message["subject"], headers, body, unix_ms(message["time"]))


async def _consume(reader: StreamReader, stream: Stream) -> AsyncGenerator[Page, None]:
    reached, last_seq = 0, stream.state.last_seq
    try:
        # A cluster gives a consumer to a replica at random, even to one that has just gone down.
        for _ in range(stream.config.num_replicas):
            with suppress(Unavailable, NoRoomForConsumer):
                while reached < last_seq and (messages := await reader.next(reached, _PAGE)):
                    reached = messages[-1].metadata.sequence.stream
                    yield list(map(_stored, messages))
                return
    finally:
        await reader.close()


def _stored(message: Msg) -> Stored:
    metadata, message_id = message.metadata, (message.headers or {}).get(MESSAGE_ID_HEADER, "")
    return metadata.sequence.stream, message_id.encode(), metadata.timestamp.timestamp() * 1000


async def _get(link: Link, stream: str, request: dict[str, Any]) -> Stored | None:
    """Ask the stream's leader for one message."""
    if not (reply := await link.api_if_found(f"STREAM.MSG.GET.{stream}", request)):
        return None
    message = reply["message"]
    found = _ID_LINE.search(base64.b64decode(message.get("hdrs", "")))
    return message["seq"], found[1] if found else b"", unix_ms(message["time"])
