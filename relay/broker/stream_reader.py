"""Reading a stream in order, without taking anything from its consumers."""

from contextlib import suppress

from relay.broker.link import ApiError, Denied, Link, LinkLost, Unavailable
from relay.broker.pull import Msg, Puller
from relay.errors import BrokerError

_LINGERS_S = 30
_LINGERS_TOO_LONG = 10153
TOO_MANY_CONSUMERS = 10026


class NoRoomForConsumer(BrokerError):
    def __init__(self, stream: str) -> None:
        super().__init__(
            f"cannot create consumer: stream {stream} has as many as max_consumers allows;"
            " raise that limit, which the stream or its account sets"
        )


class StreamReader:
    """Reads in order through a temporary consumer, which it makes again whenever it must."""

    def __init__(self, link: Link, puller: Puller, stream: str, **config: object) -> None:
        self._link = link
        self._puller = puller
        self._stream = stream
        self._config = config
        self._consumer: str | None = None
        #: The place of the first message in hand, or of the next to come: just after this.
        self._after = 0
        self._delivered = 0
        self._in_hand: list[Msg] = []

    async def wait(self, after: int, wait_s: float) -> None:
        """Return when there is a message beyond that sequence, or the time is up."""
        await self._fill(after, 1, wait_s)

    async def read(self, after: int, through: int) -> tuple[list[Msg], int]:
        """Messages from that range, and the sequence up to which they are all there are."""
        await self._fill(after, through - after, 0)
        messages = self._in_hand
        if not messages:
            return [], after
        count = len(messages)
        while count and messages[count - 1].metadata.sequence.stream > through:
            count -= 1
        self._in_hand = messages[count:]
        self._after = through if self._in_hand else messages[-1].metadata.sequence.stream
        return messages[:count], self._after

    async def next(self, after: int, most: int) -> list[Msg]:
        """Up to so many of the messages beyond that sequence."""
        await self._fill(after, most, 0)
        messages, self._in_hand = self._in_hand, []
        self._after = messages[-1].metadata.sequence.stream if messages else after
        return messages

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
        config: dict[str, object] = {
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": after + 1,
            "ack_policy": "none",
            "inactive_threshold": _LINGERS_S * 10**9,
            "mem_storage": True,
            "num_replicas": 1,
            **self._config,
        }
        name = await self._create(config)
        self._consumer, self._after, self._delivered = name, after, 0
        return name

    async def _create(self, config: dict[str, object]) -> str:
        request = {"stream_name": self._stream, "config": config}
        try:
            return str((await self._link.api(f"CONSUMER.CREATE.{self._stream}", request))["name"])
        except ApiError as error:
            if error.code == TOO_MANY_CONSUMERS:
                raise NoRoomForConsumer(self._stream) from None
            if error.code != _LINGERS_TOO_LONG or not config["inactive_threshold"]:
                raise
        # Zero stands for the longest time that the stream's consumer_limits allow.
        return await self._create({**config, "inactive_threshold": 0})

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
            raise Unavailable(f"part of stream {self._stream} did not arrive, and is read again")
        self._in_hand += messages
