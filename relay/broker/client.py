"""All that relies on the internals of nats-py. A test fails when they change."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import nats.aio.client
import nats.errors
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

#: Gets a message's subject, its body, and its headers if it has any, as they came.
Listener = Callable[[bytes, bytes, bytes | None], None]


def parse_headers(raw: bytes) -> dict[str, str]:
    lines = (line.partition(":") for line in raw.decode(errors="replace").split("\r\n"))
    return {name: value.strip(" \t") for name, colon, value in lines if colon}


class Client(nats.aio.client.Client):
    # nats-py's own looks at each character, which takes half the time of reading a stream.
    _parse_header_lines = staticmethod(parse_headers)

    def __init__(self) -> None:
        super().__init__()
        self._listeners: dict[int, Listener] = {}
        self._unqueued: dict[int, Any] = {}

    @property
    def server_info(self) -> dict[str, Any]:
        """The INFO of the server that it is connected to."""
        return self._server_info

    def write(self, frames: bytes) -> None:
        """Send frames that are already encoded, after all that was published before."""
        if not self.is_connected or self._transport is None:
            raise nats.errors.ConnectionClosedError
        pending, self._pending, self._pending_data_size = self._pending, [], 0
        self._transport.write(b"".join([*pending, frames]))

    @contextmanager
    def listening(self, subject: str, listener: Listener) -> Iterator[None]:
        """Subscribe with no `Msg`, queue or task for each message. They cost more than an ack.

        It is for replies, so the server hears of it only with the next thing that is sent.
        """
        self._sid = sid = self._sid + 1
        self._queue(f"SUB {subject} {sid}\r\n".encode())
        self._listeners[sid] = listener
        try:
            yield
        finally:
            del self._listeners[sid]
            self._queue(b"UNSUB %d\r\n" % sid)

    @contextmanager
    def unqueued(self, subscription: Subscription) -> Iterator[None]:
        """Its callback, which must not wait, gets each message as that is parsed."""
        self._unqueued[subscription._id] = subscription._cb
        try:
            yield
        finally:
            del self._unqueued[subscription._id]

    def _queue(self, command: bytes) -> None:
        if self.is_connected:
            self._pending.append(command)
            self._pending_data_size += len(command)

    async def _process_msg(
        self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes
    ) -> None:
        if listener := self._listeners.get(sid):
            self.stats["in_msgs"] += 1
            listener(subject, data, headers)
        elif callback := self._unqueued.get(sid):
            self.stats["in_msgs"] += 1
            parsed = await self._process_headers(headers) if headers else None
            await callback(Msg(self, subject.decode(), reply.decode(), data, parsed))
        else:
            await super()._process_msg(sid, subject, reply, data, headers)

    async def _process_info(self, info: dict[str, Any], initial_connection: bool = False) -> None:
        # An account's own limit comes in a later INFO, which nats-py does not heed. One message
        # above it would end every connection.
        self._max_payload = info.get("max_payload", self._max_payload)
        await super()._process_info(info, initial_connection)

    async def _process_op_err(self, e: Exception) -> None:
        # nats-py would write these to the broken socket, which uvloop refuses, and never close.
        self._pending, self._pending_data_size = [], 0
        await super()._process_op_err(e)

    async def abort(self) -> None:
        """Drop the connection with whatever it has not sent. It never waits for the server."""
        # `close` alone blocks while a frozen server does not read, and leaves the subscriptions'
        # tasks behind when the socket is already broken.
        for subscription in self._subs.values():
            subscription._stop_processing()
        closing = asyncio.create_task(self.close())
        try:
            await asyncio.wait([closing], timeout=0.1)
        finally:
            for name in ("_io_writer", "_bare_io_writer"):
                if writer := getattr(self._transport, name, None):
                    writer.transport.abort()
            closing.cancel()
            await asyncio.gather(closing, return_exceptions=True)
