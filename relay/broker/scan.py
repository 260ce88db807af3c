"""Reading what a stream holds, without taking anything from its consumers."""

import asyncio
import base64
import re
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from relay.broker.client import parse_headers
from relay.broker.link import Denied, Link, Unavailable
from relay.broker.pull import Msg, Puller
from relay.broker.stream import Stream, unix_ms
from relay.broker.stream_reader import NoRoomForConsumer, StreamReader
from relay.outbox.wire import MESSAGE_ID_HEADER

_PAGE, _PAGE_BYTES = 2000, 4 * 1024 * 1024
#: So many are asked for at once, and so few are not worth a consumer.
_LOOKUPS = 16
_ID_LINE = re.compile(rb"\r\n%b: *([^\r]*)" % MESSAGE_ID_HEADER.encode())


class Stored(NamedTuple):
    seq: int
    #: Empty if it has none.
    message_id: bytes
    subject: str
    #: Of its body.
    size: int
    #: By the server's clock.
    at_ms: float
    #: None where only its headers were read.
    body: bytes | None = None
    #: Only a message that was asked for by itself has them.
    raw_headers: bytes = b""

    @property
    def headers(self) -> dict[str, str]:
        return parse_headers(self.raw_headers)


async def read_range(
    link: Link, stream: Stream, after: int, through: int, *, bodies: bool = False
) -> AsyncGenerator[list[Stored], None]:
    """All that the stream holds beyond one sequence and up to another, in order."""
    # On any other kind of stream, a consumer of ours would change what is kept.
    if stream.config.retention == "limits" and through - after > _LOOKUPS:
        max_bytes = _PAGE_BYTES + link.max_payload if bodies else 0
        puller = Puller(link.nc, link.timeout_s, link.api_prefix, max_bytes)
        async with puller.listening():
            reader = StreamReader(link, puller, stream.name, headers_only=not bodies)
            try:
                # A cluster gives a consumer to a replica at random, even to one that has just died.
                for _ in range(stream.config.num_replicas):
                    with suppress(Unavailable, NoRoomForConsumer, Denied):
                        while messages := await reader.next(after, min(_PAGE, through - after)):
                            page = [_consumed(each, bodies) for each in messages]
                            yield page
                            if (after := page[-1].seq) >= through:
                                return
                        break
            finally:
                await reader.close()
    # A consumer is fast, but there may be no room for one, or its replica may be catching up. The
    # leader knows if there is more.
    while after < through and (found := await next_after(link, stream.name, after)):
        after = found.seq
        yield [found]


async def stored_at(link: Link, stream: str, seqs: Sequence[int]) -> dict[int, Stored]:
    """The message at each of those sequences that the stream still holds."""
    found: dict[int, Stored] = {}
    for start in range(0, len(seqs), _LOOKUPS):
        lookups = (stored_message(link, stream, seq) for seq in seqs[start : start + _LOOKUPS])
        for outcome in await asyncio.gather(*lookups, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
            if outcome is not None:
                found[outcome.seq] = outcome
    return found


async def stored_ids(link: Link, stream: str, seqs: Sequence[int]) -> dict[int, str]:
    found = await stored_at(link, stream, seqs)
    return {seq: each.message_id.decode(errors="replace") for seq, each in found.items()}


async def next_after(link: Link, stream: str, seq: int, subject: str = ">") -> Stored | None:
    return await _get(link, stream, {"seq": seq + 1, "next_by_subj": subject})


async def last_on(link: Link, stream: str, subject: str) -> Stored | None:
    return await _get(link, stream, {"last_by_subj": subject})


async def last_seq_on(link: Link, stream: str, subject: str) -> int:
    """Zero if the stream has no message with that subject."""
    return found.seq if (found := await last_on(link, stream, subject)) else 0


async def last_before(link: Link, stream: str, at_ms: float, after: int, through: int) -> int:
    """A sequence from that range, up to which every message is older than the server's time."""
    while through - after > _PAGE:
        middle = (after + through) // 2
        found = await next_after(link, stream, middle)
        after, through = (middle, through) if found and found.at_ms < at_ms else (after, middle)
    return after


async def why_unreadable(link: Link, stream: Stream) -> tuple[str, str] | None:
    """The cause and the remedy, if a row that the stream has may not be found there."""
    name, retention = stream.name, stream.config.retention
    if retention != "limits":
        cause = f"with {retention} retention it removes what has been consumed"
        return cause, "use limits retention, or have its consumers skip repeated ids"
    try:
        await _get(link, name, {"seq": 1})
    except Denied:
        return "this user may not read it", f"allow it {link.api_prefix}.STREAM.MSG.GET.{name}"
    return None


async def stored_message(link: Link, stream: str, seq: int) -> Stored | None:
    return await _get(link, stream, {"seq": seq})


def _consumed(message: Msg, has_body: bool) -> Stored:
    # The ack's subject ends in the stream's sequence, the consumer's, the time and a count.
    tokens, headers = message.reply.split("."), message.headers or {}
    seq, _, at_ns = tokens[5:8] if len(tokens) == 9 else tokens[7:10]
    size = len(message.data) if has_body else int(headers["Nats-Msg-Size"])
    message_id, body = headers.get(MESSAGE_ID_HEADER, ""), message.data if has_body else None
    return Stored(int(seq), message_id.encode(), message.subject, size, int(at_ns) / 1e6, body)


async def _get(link: Link, stream: str, request: dict[str, Any]) -> Stored | None:
    """Ask the stream's leader for one message."""
    if not (reply := await link.api_if_found(f"STREAM.MSG.GET.{stream}", request)):
        return None
    message = reply["message"]
    found = _ID_LINE.search(headers := base64.b64decode(message.get("hdrs", "")))
    body, at_ms = base64.b64decode(message.get("data", "")), unix_ms(message["time"])
    id_ = found[1] if found else b""
    return Stored(message["seq"], id_, message["subject"], len(body), at_ms, body, headers)
