"""One look at all that the broker has for a stream's channels."""

import time
from dataclasses import dataclass

from relay.broker.catalog import Stream, stream_info, unix_ms
from relay.broker.link import Link
from relay.channels.consumers import Consumer, consumer_info, expiry_of_consumers
from relay.channels.events import events_stream
from relay.channels.model import Channel
from relay.channels.transforms import diversion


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
    #: The creation time of the stream that the database's messages are known to be in.
    trusted_created: str | None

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

    @property
    def with_own_consumer(self) -> list[Channel]:
        return [channel for channel in self.channels if self.has_own(channel)]

    def has_own(self, channel: Channel) -> bool:
        """Whether the consumer is the one that the channel's deliveries were made for."""
        consumer = self.consumers.get(channel.name)
        if consumer is None or consumer.identity != channel.consumer:
            return False
        # One that is made from a saved config has the same identity, in a stream that is newer.
        return not (
            self.stream
            and self.stream.created != self.trusted_created
            and channel.renumbered_ms < int(unix_ms(self.stream.created)) <= consumer.created_at_ms
            and not self.stream.is_older_than_it_says
        )

    def problem(self, channel: Channel) -> str | None:
        """Why the ledger cannot follow the channel, with the remedy."""
        consumer, again = self.consumers.get(channel.name), "run `relay channel add` again"
        if self.stream is None:
            return f"stream {channel.stream} is gone; create it, and {again}"
        if consumer is None:
            expiry = expiry_of_consumers(self.stream)
            return (
                f"its consumer is gone, and {expiry}, and {again}"
                if expiry
                else f"its consumer is gone; {again}"
            )
        if unfit := consumer.unfit_for(channel):
            if self.has_own(channel) and not consumer.unfit_for(consumer.as_spec(channel)):
                return f"its consumer has {unfit}; run `relay channel edit` to take those over"
            return f"its consumer has {unfit}; delete the consumer, and {again}"
        if self.events is None:
            return f"stream {events_stream(channel.stream)} is gone; {again}"
        if channel.resends and not self.stream.takes(channel.redo_subject):
            return f"stream {channel.stream} no longer takes {channel.redo_subject}; {again}"
        return diversion(self.stream, channel)


async def inspect_stream(
    link: Link, stream: str, channels: list[Channel], trusted_created: str | None = None
) -> Inspection:
    channels, began_s = [c for c in channels if c.stream == stream], time.monotonic()
    # The events come first, so that none of them is newer than what is learned of the rest.
    events = await stream_info(link, events_stream(stream))
    found = {c.name: await consumer_info(link, stream, c.name) for c in channels}
    consumers = {name: consumer for name, consumer in found.items() if consumer}
    info = await stream_info(link, stream)
    return Inspection(channels, events, info, consumers, began_s, time.monotonic(), trusted_created)
