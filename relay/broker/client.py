"""All that relies on the internals of nats-py. A test fails when they change."""

import asyncio
from typing import Any, Self

import nats.aio.client

from relay.outbox.row import Row
from relay.outbox.wire import MESSAGE_ID_HEADER


class Client(nats.aio.client.Client):
    async def _process_info(self, info: dict[str, Any], initial_connection: bool = False) -> None:
        # An account's own limit comes in a later INFO, which nats-py does not heed. One message
        # above it would end every connection.
        self._max_payload = info.get("max_payload", self._max_payload)
        await super()._process_info(info, initial_connection)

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


class Checked(str):
    """Text that is known to have no line break, and no space at either end.

    nats-py strips and translates each header value, at a tenth of the cost of a whole publish.
    """

    __slots__ = ()

    def strip(self, chars: str | None = None, /) -> Self:
        return self

    def translate(self, table: Any, /) -> Self:
        return self


def headers_of(row: Row) -> dict[str, str]:
    # The id comes first: nats-server 2.9 misses it after a header that mentions its name.
    if row.headers:
        return {MESSAGE_ID_HEADER: Checked(row.message_id), **row.headers}
    return {MESSAGE_ID_HEADER: Checked(row.message_id)}
