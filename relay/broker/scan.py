"""Reading which message ids a stream holds, without taking anything from its consumers."""

import asyncio
import base64
import json
import re
from collections.abc import AsyncIterator
from contextlib import suppress

from nats.aio.msg import Msg

from relay.broker.catalog import Stream
from relay.broker.link import ApiError, Link
from relay.errors import BrokerError
from relay.outbox.wire import MESSAGE_ID_HEADER

_PAGE = 2000
_NO_MESSAGE = 10037
_ID_LINE = re.compile(rb"\r\n%b: *([^\r]*)" % MESSAGE_ID_HEADER.encode())

#: Sequences with their message ids. A message without one has an empty id.
Page = list[tuple[int, bytes]]


def message_ids(link: Link, stream: Stream) -> AsyncIterator[Page]:
    # On any other kind of stream, a consumer of ours would change what is kept.
    return (_consume if stream.config.retention == "limits" else _get_each)(link, stream)


async def _consume(link: Link, stream: Stream) -> AsyncIterator[Page]:
    config = {
        "ack_policy": "none",
        "headers_only": True,
        "inactive_threshold": 60 * 10**9,
        "mem_storage": True,
        "num_replicas": 1,
    }
    request = {"stream_name": stream.name, "config": config}
    made = await link.api(f"CONSUMER.CREATE.{stream.name}", request)
    consumer = f"{stream.name}.{made['name']}"
    arrivals: asyncio.Queue[Msg] = asyncio.Queue()
    inbox = link.nc.new_inbox()
    delivered = 0
    try:
        async with link.subscribed(inbox, arrivals.put):
            while True:
                pull = json.dumps({"batch": _PAGE, "no_wait": True}).encode()
                await link.publish(f"$JS.API.CONSUMER.MSG.NEXT.{consumer}", pull, reply=inbox)
                messages = await _receive(arrivals, link.timeout_s)
                delivered += len(messages)
                if messages and messages[-1].metadata.sequence.consumer != delivered:
                    raise BrokerError(f"part of stream {stream.name} did not arrive; try again")
                page = [
                    (
                        m.metadata.sequence.stream,
                        (m.headers or {}).get(MESSAGE_ID_HEADER, "").encode(),
                    )
                    for m in messages
                ]
                yield page
                if not page or page[-1][0] >= stream.state.last_seq:
                    return
    finally:
        with suppress(BrokerError):
            await link.api(f"CONSUMER.DELETE.{consumer}")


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


async def _get_each(link: Link, stream: Stream) -> AsyncIterator[Page]:
    seq = 0
    while seq < stream.state.last_seq:
        try:
            request = {"seq": seq + 1, "next_by_subj": ">"}
            message = (await link.api(f"STREAM.MSG.GET.{stream.name}", request))["message"]
        except ApiError as error:
            if error.code == _NO_MESSAGE:
                return
            raise
        seq = message["seq"]
        found = _ID_LINE.search(base64.b64decode(message.get("hdrs", "")))
        yield [(seq, found[1] if found else b"")]
