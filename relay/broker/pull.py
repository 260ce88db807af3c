"""Asking a pull consumer for messages."""

import asyncio
import json
import math
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext, suppress

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg as Msg
from nats.aio.subscription import Subscription

from relay.broker.client import Client as OwnClient
from relay.broker.link import LinkLost, Unavailable
from relay.broker.options import DEFAULT_API_PREFIX
from relay.errors import BrokerError

_NOTHING_MORE = ("404", "408")
_PASSING = ("Server Shutdown", "Leadership Change", "Message Size Exceeds MaxBytes")
_LOOK_EVERY_S = 0.25
_FINISH_S = 0.1
# Early 2.9 servers drop a request without a word if it expires just as they have a message for it.
# Behind a leaf node, the version of the server that we are connected to says nothing of that.
_ASK_AGAIN_AFTER_S = 0.5
_BATCH_LIMIT = re.compile(r"Exceeded MaxRequestBatch of ([1-9]\d*)")


@asynccontextmanager
async def subscribed(
    nc: Client, subject: str, on_message: Callable[[Msg], Awaitable[None]]
) -> AsyncIterator[Subscription]:
    try:
        subscription = await nc.subscribe(subject, cb=on_message)
    except nats.errors.Error as error:
        raise LinkLost(f"lost the connection to the broker: {error}") from None
    try:
        yield subscription
    finally:
        with suppress(nats.errors.Error):
            await subscription.unsubscribe()


class Puller:
    """Unlike nats-py's `fetch`, it returns as soon as the server has no more, and it tells a
    consumer that has nothing from one that does not answer."""

    def __init__(
        self, nc: Client, timeout_s: float, api_prefix: str = DEFAULT_API_PREFIX, max_bytes: int = 0
    ) -> None:
        self._nc = nc
        #: Of one answer. A message that is larger is `Unavailable`. Zero sets no limit.
        self._max_bytes = max_bytes
        self._api_prefix = api_prefix
        #: The most that one request may ask for, once the server has named a limit.
        self._batch_limit: int | None = None
        self._timeout_s = timeout_s
        self._inbox = nc.new_inbox()
        self._requests = 0
        self._wanted = 0
        self._messages: list[Msg] = []
        self._status: dict[str, str] = {}
        self._answered = asyncio.Event()

    @asynccontextmanager
    async def listening(self) -> AsyncIterator["Puller"]:
        nc = self._nc
        async with subscribed(nc, f"{self._inbox}.*", self._on_message) as subscription:
            # The inbox is given its user's own client.
            with nc.unqueued(subscription) if isinstance(nc, OwnClient) else nullcontext():
                yield self

    async def take(self, stream: str, consumer: str, most: int, within_s: float = 0) -> list[Msg]:
        """What is ready now, or else the first to come within that time.

        With no time given, a consumer that is at its `max_ack_pending` does not answer at all.
        """
        request = {"batch": most, "no_wait": True, "expires": int(within_s * 1e9)}
        return await self._ask(stream, consumer, request, within_s)

    async def wait(self, stream: str, consumer: str, wait_s: float, most: int = 1) -> list[Msg]:
        """The next messages, as soon as there are that many or the time is up."""
        request = {"batch": most, "expires": int(wait_s * 1e9)}
        return await self._ask(stream, consumer, request, wait_s)

    async def left_over(self) -> list[Msg]:
        """What a request that was cancelled has brought, given a moment to finish."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_FINISH_S):
                await self._answered.wait()
        return self._messages

    async def _ask(
        self, stream: str, consumer: str, request: dict[str, int], wait_s: float
    ) -> list[Msg]:
        subject = f"{self._api_prefix}.CONSUMER.MSG.NEXT.{stream}.{consumer}"
        if self._batch_limit:
            request["batch"] = min(request["batch"], self._batch_limit)
        if self._max_bytes:
            request["max_bytes"] = self._max_bytes
        self._requests += 1
        self._wanted, self._status = request["batch"], {}
        self._answered.clear()
        try:
            await self._request(subject, request, wait_s)
        except nats.errors.Error as error:
            raise LinkLost(f"lost the connection to the broker: {error}") from None
        if not self._answered.is_set() and not self._messages:
            raise Unavailable(
                f"no answer to {subject}; check the broker and the user's permissions"
            )
        messages, self._messages = self._messages, []
        status = self._status
        if not messages and status and status.get("Status") not in _NOTHING_MORE:
            cause = status.get("Description") or "nothing serves it"
            if (limit := _BATCH_LIMIT.match(cause)) and int(limit[1]) < request["batch"]:
                self._batch_limit = int(limit[1])
                return await self._ask(stream, consumer, request, wait_s)
            is_passing = status.get("Status") == "503" or cause in _PASSING
            kind = Unavailable if is_passing else BrokerError
            raise kind(f"cannot pull from consumer {consumer} of stream {stream}: {cause}")
        return messages

    async def _request(self, subject: str, request: dict[str, int], wait_s: float) -> None:
        """A request does not outlive its connection, so there is no point in waiting past that."""
        nc, reply = self._nc, f"{self._inbox}.{self._requests}"
        reconnects = nc.stats["reconnects"]
        await nc.publish(subject, json.dumps(request).encode(), reply)
        expiry_s = time.monotonic() + wait_s
        again_at_s = expiry_s + _ASK_AGAIN_AFTER_S if wait_s else math.inf
        while not self._answered.is_set() and time.monotonic() < expiry_s + self._timeout_s:
            if time.monotonic() >= again_at_s:
                if self._messages:
                    return
                again = {**request, "expires": int(_LOOK_EVERY_S * 1e9)}
                await nc.publish(subject, json.dumps(again).encode(), reply)
                again_at_s = time.monotonic() + _LOOK_EVERY_S + _ASK_AGAIN_AFTER_S
            with suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_EVERY_S):
                    await self._answered.wait()
            if not nc.is_connected or nc.stats["reconnects"] != reconnects:
                return

    async def _on_message(self, message: Msg) -> None:
        if message.reply:
            self._messages.append(message)
            if len(self._messages) >= self._wanted:
                self._answered.set()
        elif message.subject == f"{self._inbox}.{self._requests}":
            self._status = message.headers or {}
            self._answered.set()
