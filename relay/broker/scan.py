"""Reading which message ids a stream holds, without taking anything from its consumers."""

import asyncio
import base64
import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, suppress
from typing import Any

from nats.aio.msg import Msg

from relay.broker.catalog import Stream
from relay.broker.link import ApiError, Link, NoAnswer
from relay.errors import BrokerError
from relay.outbox.wire import MESSAGE_ID_HEADER

_PAGE = 2000
_LOOKUPS_AT_ONCE = 16
_NO_MESSAGE = 10037
_ID_LINE = re.compile(rb"\r\n%b: *([^\r]*)" % MESSAGE_ID_HEADER.encode())

#: Sequences with their message ids. A message without one has an empty id.
Page = list[tuple[int, bytes]]


async def message_ids(link: Link, stream: Stream) -> AsyncIterator[Page]:
    """All that the stream holds up to its `last_seq`, in order."""
    reached = 0
    # On any other kind of stream, a consumer of ours would change what is kept.
    if stream.config.retention == "limits" and (consumer := await _make_consumer(link, stream)):
        async with aclosing(_consume(link, stream, consumer)) as pages:
            async for page in pages:
                reached = page[-1][0]
                yield page
    # A consumer is fast, but its replica may be catching up. The leader knows if there is more.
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


async def _make_consumer(link: Link, stream: Stream) -> str | None:
    config = {
        "ack_policy": "none",
        "headers_only": True,
        "inactive_threshold": 60 * 10**9,
        "mem_storage": True,
        "num_replicas": 1,
    }
    request = {"stream_name": stream.name, "config": config}
    # A cluster gives it to a replica at random, even to one that has just gone down.
    for _ in range(stream.config.num_replicas):
        with suppress(NoAnswer):
            made = await link.api(f"CONSUMER.CREATE.{stream.name}", request)
            return f"{stream.name}.{made['name']}"
    return None


async def _consume(link: Link, stream: Stream, consumer: str) -> AsyncGenerator[Page, None]:
    arrivals: asyncio.Queue[Msg] = asyncio.Queue()
    inbox = link.nc.new_inbox()
    delivered = reached = 0
    try:
        async with link.subscribed(inbox, arrivals.put):
            while reached < stream.state.last_seq:
                pull = json.dumps({"batch": _PAGE, "no_wait": True}).encode()
                await link.publish(f"$JS.API.CONSUMER.MSG.NEXT.{consumer}", pull, reply=inbox)
                if not (messages := await _receive(arrivals, link.timeout_s)):
                    return
                delivered += len(messages)
                if messages[-1].metadata.sequence.consumer != delivered:
                    raise BrokerError(f"part of stream {stream.name} did not arrive; try again")
                reached = messages[-1].metadata.sequence.stream
                yield [(m.metadata.sequence.stream, _id_of(m)) for m in messages]
    finally:
        with suppress(BrokerError):
            await link.api(f"CONSUMER.DELETE.{consumer}")


def _id_of(message: Msg) -> bytes:
    return (message.headers or {}).get(MESSAGE_ID_HEADER, "").encode()


async def _receive(arrivals: asyncio.Queue[Msg], timeout_s: float) -> list[Msg]:
    messages: list[Msg] = []
    while len(messages) < _PAGE:
        try:
            message = arrivals.get_nowait()
        except asyncio.QueueEmpty:
            try:
                message = await asyncio.wait_for(arrivals.get(), timeout_s)
            except TimeoutError:
                raise BrokerError(
                    "the stream's messages stopped coming; check the broker, and that this user"
                    " may publish to $JS.API.CONSUMER.>"
                ) from None
        if not message.reply:
            # Only "no messages" and "no more for now" say that nothing was left out.
            if (status := (message.headers or {}).get("Status")) in ("404", "408"):
                break
            raise BrokerError(f"reading the stream ended with status {status}; try again")
        messages.append(message)
    return messages


async def _get(link: Link, stream: str, request: dict[str, Any]) -> tuple[int, bytes] | None:
    """Ask the stream's leader for one message."""
    try:
        message = (await link.api(f"STREAM.MSG.GET.{stream}", request))["message"]
    except ApiError as error:
        if error.code == _NO_MESSAGE:
            return None
        raise
    found = _ID_LINE.search(base64.b64decode(message.get("hdrs", "")))
    return message["seq"], found[1] if found else b""
