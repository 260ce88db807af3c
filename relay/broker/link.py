"""One connection to the broker, from its opening to its loss.

nats-py's own reconnect replays buffered publishes late and with gaps, so each connection gets a
fresh client that never reconnects, and whoever uses it starts again from what is unacknowledged.
"""

import asyncio
import json
import os
import re
import ssl
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn
from urllib.parse import urlsplit

import nats.errors

from relay.broker.client import Client
from relay.broker.options import DEFAULT_API_PREFIX, BrokerOptions, Server
from relay.errors import BrokerError
from relay.jobs import Signal, about

TIMEOUT_S = 5.0

_CONNECT_TIMEOUT_S = 2
_PING_EVERY_S = 5.0
_NOT_FOUND = (10059, 10014, 10037)
# The cluster has no leader, or the node of a stream or a consumer is down.
_PASSING = (10008, 10009, 10118, 10119)
_VIOLATION = re.compile(r'permissions violation for (publish|subscription) to "(.*)"')


class LinkLost(BrokerError):
    """There is no connection, or it has stopped answering."""


class Denied(BrokerError):
    """The broker's permissions do not allow a request."""


class Unavailable(BrokerError):
    """The connection is alive, and JetStream or a part of it is away. It proves no loss."""


class NoJetStream(Unavailable):
    """Nothing serves the JetStream API."""


class NoAnswer(Unavailable):
    """JetStream did not answer a request, although the connection is alive."""


class ApiError(BrokerError):
    """JetStream answered with an error."""

    def __init__(self, code: int, description: str) -> None:
        super().__init__(f"{description} (JetStream error {code})")
        self.code = code


class Offline(ApiError, Unavailable):
    """JetStream answered that what was asked for is away."""


class Link:
    def __init__(
        self, server: Server, timeout_s: float, api_prefix: str = DEFAULT_API_PREFIX
    ) -> None:
        self.api_prefix = api_prefix
        self.server = server
        self.timeout_s = timeout_s
        self.nc = Client()
        #: Fires with the lower-cased subject of each publish that the broker denies.
        self.denied = Signal()
        #: The way to the server and back. Slower pings waited behind what was published.
        self._quickest_ping_s = timeout_s
        self._cause: str | None = None
        self._lost = asyncio.Event()

    @cached_property
    def version(self) -> tuple[int, int, int]:
        version = self.nc.connected_server_version
        return version.major, version.minor, version.patch

    @property
    def max_payload(self) -> int:
        return self.nc.max_payload

    async def open(self, arguments: dict[str, Any]) -> None:
        try:
            await self.nc.connect(
                **arguments,
                name="relay",
                error_cb=self._on_error,
                closed_cb=self._on_closed,
                connect_timeout=_CONNECT_TIMEOUT_S,
                allow_reconnect=False,
                max_reconnect_attempts=1,
                reconnect_time_wait=0,
                pending_size=0,
                # Every subject has been through a stricter check.
                skip_subject_validation=True,
            )
        except (nats.errors.Error, OSError, ValueError) as error:
            cause = self._cause or _in_words(error)
            raise LinkLost(f"cannot connect to {self.server.url}: {cause}") from None
        if not self.nc.is_connected:
            raise LinkLost(
                f"cannot connect to {self.server.url}: it hung up during the handshake;"
                " check the TLS settings and the server's log"
            )
        await self.round_trip()

    async def watch(self) -> NoReturn:
        """Raise `LinkLost` as soon as it is."""
        # nats-py calls no callback when closing itself fails, so look as well.
        while self.nc.is_connected and not self._lost.is_set():
            try:
                async with asyncio.timeout(about(_PING_EVERY_S)):
                    await self._lost.wait()
            except TimeoutError:
                await self.round_trip()
        raise self.lost()

    async def wait_until_lost(self) -> NoReturn:
        """Like `watch`, for those who share a link that is being watched."""
        await self._lost.wait()
        raise self.lost()

    def lost(self) -> LinkLost:
        """Give the link up, and say why."""
        self._lost.set()
        error = self.nc.last_error
        cause = self._cause or (_in_words(error) if error else "the server closed it")
        return LinkLost(f"lost the connection to {self.server.url}: {cause}")

    async def round_trip(self) -> None:
        """Return once the server has read all that was published before, or raise `LinkLost`."""
        # nats-py writes a ping ahead of what it still has queued, so only a second one is proof.
        pongs = 0
        while pongs < 2:
            heard, sent_s = self.nc.stats["in_msgs"], time.perf_counter()
            try:
                await self.nc.flush(self.timeout_s)  # type: ignore[arg-type]
                self._quickest_ping_s = min(self._quickest_ping_s, time.perf_counter() - sent_s)
                pongs += 1
            except TimeoutError:
                if self.nc.stats["in_msgs"] == heard and self.nc.is_connected:
                    self._cause = f"it has not answered for {self.timeout_s:g} s"
                    self._lost.set()
            except (nats.errors.Error, OSError, RuntimeError):
                self._lost.set()
            if self._lost.is_set() or not self.nc.is_connected:
                raise self.lost()

    def work_since(self, sent_s: float) -> float:
        """The server's own share of the wait for an answer, by `time.perf_counter`."""
        return max(0.0, time.perf_counter() - sent_s - self._quickest_ping_s)

    async def publish(
        self, subject: str, body: bytes, headers: dict[str, str] | None = None, reply: str = ""
    ) -> None:
        """Queue a plain publish. The caller has checked its subject and size."""
        try:
            await self.nc.publish(subject, body, reply, headers)
        except nats.errors.Error:
            raise self.lost() from None

    def write(self, frames: bytes) -> None:
        try:
            self.nc.write(frames)
        except (nats.errors.Error, OSError, RuntimeError):
            raise self.lost() from None

    async def api(self, operation: str, request: dict[str, Any] | None = None) -> dict[str, Any]:
        """Call the JetStream API, as in `api("STREAM.INFO.ORDERS")`."""
        body = b"" if request is None else json.dumps(request).encode()
        return await self.request(f"{self.api_prefix}.{operation}", body)

    async def request(
        self, subject: str, body: bytes, headers: dict[str, str] | None = None
    ) -> dict[str, Any]:
        """JetStream's answer to a call, or to a message for a stream."""
        asking = asyncio.create_task(
            self.nc.request(subject, body, self.timeout_s, headers=headers)
        )
        denied: asyncio.Future[None] = asyncio.Future()

        def on_denied(denied_subject: str) -> None:
            if denied_subject == subject.lower() and not denied.done():
                denied.set_result(None)

        try:
            outcomes: list[asyncio.Future[Any]] = [asking, denied]
            with self.denied.calling(on_denied):
                await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
            if not asking.done():
                raise Denied(f"this NATS user may not publish to {subject}; allow it that subject")
            reply: dict[str, Any] = json.loads(asking.result().data)
        except nats.errors.NoRespondersError:
            raise self._no_jetstream() from None
        except (nats.errors.Error, ValueError):
            if self._lost.is_set() or not self.nc.is_connected:
                raise self.lost() from None
            raise NoAnswer(
                f"JetStream did not answer {subject} in {self.timeout_s:g} s; check its health"
            ) from None
        finally:
            asking.cancel()
            # Whatever it may still raise, nobody is asking any more.
            asking.add_done_callback(lambda done: done.cancelled() or done.exception())
        if error := reply.get("error"):
            code = error.get("err_code", 0)
            kind = Offline if code in _PASSING else ApiError
            raise kind(code, error.get("description", "refused"))
        return reply

    def _no_jetstream(self) -> NoJetStream:
        if self.api_prefix == DEFAULT_API_PREFIX:
            return NoJetStream(
                f"JetStream is not running on {self.server.url}; start nats-server with -js, or"
                " on a leaf node name the hub with --js-domain"
            )
        return NoJetStream(
            f"no JetStream answers on {self.api_prefix} through {self.server.url}; check the"
            " link to the hub, and --js-domain or --js-api-prefix"
        )

    async def api_if_found(
        self, operation: str, request: dict[str, Any] | None = None
    ) -> dict[str, Any] | None:
        """Like `api`, but None if there is no such stream, consumer or message."""
        try:
            return await self.api(operation, request)
        except ApiError as error:
            if error.code in _NOT_FOUND:
                return None
            raise

    async def _on_error(self, error: Exception) -> None:
        violation = _VIOLATION.search(str(error))
        if violation and violation[1] == "publish":
            self.denied.fire(_unquote(violation[2]))
        elif violation:
            # Every ack would go unheard, although each message was stored.
            self._cause = (
                "this NATS user may not subscribe to its reply inbox;"
                " allow it _INBOX.>, or set --inbox-prefix to a subject that it may use"
            )
            self._lost.set()
        elif not self.nc.is_connected:
            self._cause = _in_words(error)

    async def _on_closed(self) -> None:
        self._lost.set()


class Dialer:
    """Opens links. It tries each server in turn, and those that a cluster has told it of."""

    def __init__(self, options: BrokerOptions, timeout_s: float = TIMEOUT_S) -> None:
        self._options = options
        self._timeout_s = timeout_s
        self._servers = list(options.servers)

    @asynccontextmanager
    async def connect(self, on_try: Callable[[], None] = lambda: None) -> AsyncIterator[Link]:
        causes = []
        for server in list(self._servers):
            on_try()
            link = Link(server, self._timeout_s, self._options.api_prefix)
            try:
                try:
                    await link.open(self._options.client_arguments(server))
                except LinkLost as error:
                    causes.append(str(error))
                    continue
                self._learn_from(link)
                yield link
                return
            finally:
                link.lost()
                await link.nc.abort()
        others = f" (and {len(causes) - 1} more servers failed)" if len(causes) > 1 else ""
        raise LinkLost(causes[0] + others)

    def connect_beside(self, link: Link) -> AbstractAsyncContextManager[Link]:
        """Another link to the same server."""
        return Dialer(replace(self._options, servers=(link.server,)), self._timeout_s).connect()

    def _learn_from(self, link: Link) -> None:
        used = link.server
        tls_name = used.tls_name or urlsplit(used.url).hostname
        told = [
            replace(used, url=peer.geturl(), tls_name=tls_name)
            for peer in link.nc.discovered_servers
        ]
        # The server in use goes last: when this link ends, it is the likeliest to be down.
        by_url = {s.url: s for s in (*self._options.servers, *told) if s.url != used.url}
        by_url |= {s.url: s for s in self._options.servers if s.url != used.url}
        self._servers = [*by_url.values(), used]


def _unquote(quoted: str) -> str:
    """Undo the escapes with which the server quotes a subject."""
    try:
        return str(json.loads(f'"{quoted}"'))
    except ValueError:
        return quoted


def _in_words(error: BaseException) -> str:
    text = str(error).removeprefix("nats: ").strip("'")
    if isinstance(error, ssl.SSLError):
        reason = getattr(error, "verify_message", None) or error.reason
        return f"TLS failed ({reason}); check --tls-ca, --tls-cert and the host name"
    if isinstance(error, TimeoutError):
        return "no answer in time; check the address, and that nats-server is healthy"
    if isinstance(error, OSError):
        number = error.errno or 0
        words = os.strerror(number) if number > 0 else error.strerror or text
        return f"{words.lower()}; check the address, and that nats-server is running"
    if "auth" in text.lower():
        return f"{text.lower()}; check the credentials"
    return text or type(error).__name__
