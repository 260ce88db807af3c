"""The inbox's loop: pull a few messages, apply each, and answer the broker after each commit."""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn
from urllib.parse import unquote

import nats.errors
import nats.js.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js.api import ConsumerInfo

from relay.backoff import RECONNECT, Backoff
from relay.broker.link import TIMEOUT_S, Dialer
from relay.broker.options import BrokerOptions, parse_servers
from relay.broker.pull import Puller
from relay.consumer.election import HEARTBEAT_S, Election
from relay.consumer.handling import Apply, Received, Reject
from relay.consumer.ordering import Unanswered
from relay.consumer.write_lock import Unusable
from relay.errors import BrokerError, ConfigError, InvalidArgument, NotFound
from relay.outbox.subjects import REDO_PREFIX
from relay.outbox.wire import (
    DATABASE_HEADER,
    MESSAGE_ID_HEADER,
    ORIGINAL_ID_HEADER,
    ORIGINAL_SUBJECT_HEADER,
)
from relay.text import printable

log = logging.getLogger("relay.inbox")

_BATCH = 64
_DEFAULT_ACK_WAIT_S = 30.0
_WAIT_S = 2.0
_SHORTEST_WAIT_S = 0.005
_LONGEST_RETRY_DELAY_S = 60.0
_LOG_EVERY_S = 30.0
_MAX_REASON_CHARS = 200


def broker_of(given: object) -> Dialer | Client:
    if isinstance(given, Client):
        return given
    if not isinstance(given, str):
        raise InvalidArgument("nats must be a URL, or a client from nats.connect()")
    options = BrokerOptions(parse_servers(given))
    options.check()
    return Dialer(options)


@dataclass
class Consuming:
    _broker: Dialer | Client
    _api_prefix: str
    _stream: str
    _channel: str
    _apply: Apply
    _retry_delay_s: float
    _ordered: bool | None

    def __post_init__(self) -> None:
        self._retry = Backoff(self._retry_delay_s, _LONGEST_RETRY_DELAY_S)
        self._unanswered = Unanswered(self._ordered)
        #: Since when messages have waited for others that are not here, and when that was logged.
        self._blocked_since_s: float | None = None
        self._logged_at_s = 0.0
        self._max_deliver: int | None = None
        self._ack_wait_s = _DEFAULT_ACK_WAIT_S
        self._takes_reasons = False
        self._has_found_channel = False
        self._failures = 0

    async def run(self) -> NoReturn:
        while True:
            try:
                if isinstance(self._broker, Client):
                    await self._serve(self._broker)
                else:
                    async with self._broker.connect() as link:
                        await self._serve(link.nc)
            except (BrokerError, nats.errors.Error) as error:
                if isinstance(self._broker, Client) and self._broker.is_closed:
                    raise BrokerError(
                        "the NATS client is closed; connect with max_reconnect_attempts=-1, or"
                        " pass a URL"
                    ) from None
                self._failures += 1
                if self._failures == 1 or time.monotonic() - self._logged_at_s > _LOG_EVERY_S:
                    self._warn(f"is waiting for the broker: {error}")
                await asyncio.sleep(RECONNECT.delay_s(self._failures))

    async def _serve(self, nc: Client) -> None:
        subject = f"{self._api_prefix}.CONSUMER.INFO.{self._stream}.{self._channel}"
        election = Election(nc, subject, self._stream, self._channel)
        async with election.listening():
            keeping = asyncio.create_task(self._keep_alive(nc, election))
            try:
                while True:
                    await self._look_up(nc)
                    # What was here when a connection ended, or when another consumer took over.
                    await self._hand_back(nc)
                    if self._ordered is not False:
                        await self._stand_by(nc, election)
                    await self._consume(nc, election)
            except (asyncio.CancelledError, Unusable):
                with suppress(nats.errors.Error, TimeoutError):
                    await self._hand_back(nc)
                    await election.resign()
                    # nats-py writes a ping ahead of what it still has queued.
                    for _ in range(2):
                        await nc.flush(1)
                raise
            finally:
                keeping.cancel()

    async def _stand_by(self, nc: Client, election: Election) -> None:
        has_said = False
        while not election.is_active:
            info = await self._look_up(nc)
            self._failures = 0
            if election.is_vacant(bool(info.num_waiting or info.num_ack_pending), self._ack_wait_s):
                await election.claim()
                # By the time of this reply, a claim that came just before ours has been heard.
                await self._look_up(nc)
                continue
            if election.has_rival and not has_said:
                has_said = True
                log.info("channel %s has an active consumer; this is a standby", self._channel)
            await asyncio.sleep(HEARTBEAT_S / 2)

    async def _consume(self, nc: Client, election: Election) -> None:
        """Until another consumer is the active one."""
        unanswered = self._unanswered
        async with Puller(nc, TIMEOUT_S, self._api_prefix).listening() as puller:
            try:
                while election.is_active or self._ordered is False:
                    await self._pull(nc, puller)
                    self._failures = 0
                    for delivered in unanswered.ready():
                        if answer := await self._answer_to(nc, delivered):
                            unanswered.remove(delivered)
                            await nc.publish(delivered.reply, answer.encode())
                        # A handler need not await, and the answer leaves only when the loop turns.
                        await asyncio.sleep(0)
            except asyncio.CancelledError:
                unanswered.add(await puller.left_over())
                raise

    async def _pull(self, nc: Client, puller: Puller) -> None:
        unanswered, consumer = self._unanswered, (self._stream, self._channel)
        for message in unanswered.take_due():
            await nc.publish(message.reply, b"-NAK")
        wait_s = min(unanswered.seconds_to_next_try(), _WAIT_S)
        if self._blocked_since_s is not None:
            wait_s = min(wait_s, (time.monotonic() - self._blocked_since_s) / 4)
        messages = await puller.take(*consumer, _BATCH, _SHORTEST_WAIT_S)
        unanswered.add(messages or await puller.wait(*consumer, max(wait_s, _SHORTEST_WAIT_S)))
        if unanswered.needs_count:
            info = await self._look_up(nc)
            last_delivery = info.delivered.consumer_seq if info.delivered else 0
            floor = info.ack_floor.stream_seq if info.ack_floor else 0
            unanswered.compare(info.num_ack_pending or 0, last_delivery, floor)
        if not unanswered.needs_count:
            self._blocked_since_s = None
        elif self._blocked_since_s is None:
            self._blocked_since_s = self._logged_at_s = time.monotonic()
        elif time.monotonic() - self._logged_at_s > _LOG_EVERY_S:
            self._warn("keeps its order by waiting for messages that another program was given")

    async def _look_up(self, nc: Client) -> ConsumerInfo:
        """`relay channel edit` can change the consumer at any time."""
        try:
            jetstream = nc.jetstream(prefix=self._api_prefix)
            asking = jetstream.consumer_info(self._stream, self._channel)
            # On Python 3.11 a request swallows a cancellation that comes together with its reply.
            # `gather` raises it all the same.
            info: ConsumerInfo = (await asyncio.gather(asking))[0]
        except nats.js.errors.NotFoundError:
            # At the start it is a mistake. Later, a broker may be on its way back.
            raise (BrokerError if self._has_found_channel else NotFound)(
                f"stream {self._stream} has no channel {self._channel}; run `relay channel add`"
            ) from None
        except (nats.errors.Error, TimeoutError) as error:
            raise BrokerError(f"cannot look up the consumer: {error}") from None
        config = info.config
        if config.deliver_subject or config.ack_policy != "explicit":
            raise ConfigError(
                f"{self._channel} is not a pull consumer with explicit acks; make one with"
                " `relay channel add`"
            )
        self._has_found_channel, self._max_deliver = True, config.max_deliver
        self._ack_wait_s = config.ack_wait or _DEFAULT_ACK_WAIT_S
        # The consumer's server names its version from 2.11 on. Some older ones ignore a +TERM that
        # has a reason, and the server that we are connected to may be a newer leaf.
        self._takes_reasons = "_nats.ver" in (config.metadata or {})
        return info

    async def _answer_to(self, nc: Client, delivered: Msg) -> str | None:
        """None for a message that is kept for another try."""
        message = restored(delivered)
        if message.resent and delivered.subject.rpartition(".")[2] != self._channel:
            return "+ACK"
        try:
            await self._apply(message)
        except Unusable:
            raise
        except Reject as rejection:
            facts = self._channel, _described(message), rejection
            log.warning("channel %s rejected %s: %s", *facts, exc_info=rejection.__cause__)
            return self._terminate(str(rejection))
        except (Exception, asyncio.CancelledError) as error:
            # What a handler awaits may be cancelled while `consume` is not.
            if isinstance(error, asyncio.CancelledError) and _is_cancelled():
                raise
            log.exception("channel %s failed on %s", self._channel, _described(message))
            if message.deliveries == self._max_deliver:
                await self._look_up(nc)
            if message.deliveries == self._max_deliver:
                # An exception's text can quote the message, so only its type leaves this process.
                return self._terminate(f"{type(error).__name__} at the last delivery")
            self._unanswered.postpone(delivered, self._retry.delay_s(message.deliveries))
            return None
        return "+ACK"

    def _terminate(self, reason: str) -> str:
        return f"+TERM {printable(reason)[:_MAX_REASON_CHARS] * self._takes_reasons}".rstrip()

    async def _keep_alive(self, nc: Client, election: Election) -> None:
        """Waiting behind a slow message must not use up the deliveries of the others."""
        kept_at_s = time.monotonic()
        while True:
            await asyncio.sleep(min(self._ack_wait_s / 6, HEARTBEAT_S))
            # The loop that pulls meets the same errors, and acts on them.
            with suppress(BrokerError, ConfigError, NotFound, nats.errors.Error):
                await election.beat()
                if time.monotonic() - kept_at_s >= self._ack_wait_s / 4:
                    kept_at_s = time.monotonic()
                    for message in self._unanswered:
                        await nc.publish(message.reply, b"+WPI")
                if self._unanswered:
                    await self._look_up(nc)

    async def _hand_back(self, nc: Client) -> None:
        """Call it while nothing pulls, or our own open request would be given them again."""
        for message in self._unanswered:
            await nc.publish(message.reply, b"-NAK")
        self._unanswered, self._blocked_since_s = Unanswered(self._ordered), None

    def _warn(self, words: str) -> None:
        self._logged_at_s = time.monotonic()
        log.warning("channel %s %s", self._channel, words)


def _is_cancelled() -> bool:
    task = asyncio.current_task()
    return bool(task and task.cancelling())


def _described(message: Received) -> str:
    database = unquote(message.headers.get(DATABASE_HEADER, ""))
    facts = {"database": database, "subject": message.subject, "key": message.key}
    named = ", ".join(f"{name} {value!r}" for name, value in facts.items() if value)
    return f"message {message.id!r} ({named})"


def restored(delivered: Msg) -> Received:
    headers, metadata = dict(delivered.headers or {}), delivered.metadata
    subject, message_id = delivered.subject, headers.get(MESSAGE_ID_HEADER)
    resent = subject.startswith(REDO_PREFIX) and bool(
        headers.get(ORIGINAL_SUBJECT_HEADER) and headers.get(ORIGINAL_ID_HEADER)
    )
    if resent:
        subject = headers.pop(ORIGINAL_SUBJECT_HEADER)
        message_id = headers[MESSAGE_ID_HEADER] = headers.pop(ORIGINAL_ID_HEADER)
    if not message_id:
        # The time tells it from the message with the same sequence in a stream that is made again.
        at_s = metadata.timestamp.timestamp()
        message_id = f"{metadata.stream}:{metadata.sequence.stream}:{at_s:.3f}"
    return Received(message_id, subject, delivered.data, headers, metadata.num_delivered, resent)
