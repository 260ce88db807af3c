"""One look at all that the broker has for a stream's channels."""

import time
from dataclasses import dataclass

from relay.broker.catalog import Stream, stream_info
from relay.broker.link import Link
from relay.channels.consumers import Consumer, consumer_info
from relay.channels.events import events_stream
from relay.channels.model import Channel


@dataclass(frozen=True)
class Inspection:
    channels: list[Channel]
    events: Stream | None
    stream: Stream | None
    #: Those that exist, by name.
    consumers: dict[str, Consumer]
    #: By `time.monotonic`.
    began_s: float
    ended_s: float

    @property
    def last_seq(self) -> int:
        return self.stream.state.last_seq if self.stream else 0

    @property
    def replaced_ms(self) -> dict[str, int]:
        """For each channel whose name another consumer has taken, when it did."""
        return {
            channel.name: consumer.created_at_ms
            for channel in self.channels
            if (consumer := self.consumers.get(channel.name)) and not self.has_own(channel)
        }

    def has_own(self, channel: Channel) -> bool:
        """Whether the consumer is the one that the channel's deliveries were made for."""
        consumer = self.consumers.get(channel.name)
        return consumer is not None and consumer.identity == channel.consumer

    def problem(self, channel: Channel) -> str | None:
        """Why the ledger cannot follow the channel, with the remedy."""
        consumer, again = self.consumers.get(channel.name), "run `relay channel add` again"
        if self.stream is None:
            return f"stream {channel.stream} is gone; create it, and {again}"
        if consumer is None:
            return f"its consumer is gone; {again}"
        if unfit := consumer.unfit_for(channel):
            return f"its consumer has {unfit}; delete the consumer, and {again}"
        if self.events is None:
            return f"stream {events_stream(channel.stream)} is gone; {again}"
        if channel.resends and not self.stream.takes(channel.redo_subject):
            return f"stream {channel.stream} no longer takes {channel.redo_subject}; {again}"
        return None


async def inspect_stream(link: Link, stream: str, channels: list[Channel]) -> Inspection:
    channels, began_s = [c for c in channels if c.stream == stream], time.monotonic()
    # The events come first, so that none of them is newer than what is learned of the rest.
    events = await stream_info(link, events_stream(stream))
    found = {c.name: await consumer_info(link, stream, c.name) for c in channels}
    consumers = {name: consumer for name, consumer in found.items() if consumer}
    info = await stream_info(link, stream)
    return Inspection(channels, events, info, consumers, began_s, time.monotonic())
