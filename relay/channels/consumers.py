"""A stream's channels as the broker has them: their consumers, and what is wrong with one."""

import re
import time
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import TypeVar

import msgspec

from relay.broker.link import Denied, Link, Unavailable
from relay.broker.listing import listing
from relay.broker.scan import stored_ids
from relay.broker.stream import Stream, stream_info, unix_ms
from relay.channels.events import events_stream
from relay.channels.model import Channel, Spec
from relay.channels.patterns import diversion
from relay.outbox.view import END
from relay.problems import Code, Command, Problem
from relay.text import span

S = TypeVar("S", bound=Spec)

CHANNEL_BROKEN = Code("channel_broken", "Deliveries are not being tracked")
_FAILS = Code(None, CHANNEL_BROKEN.title, "bad", area="channel")
_AT_RISK = Code(None, "A channel is at risk", area="channel")
_PASSES = Code(None, "A channel works", "good", area="channel")

_IDENTITY = re.compile(r"relay channel ([0-9a-f]{16})")


class Config(msgspec.Struct):
    description: str = ""
    ack_policy: str = "none"
    ack_wait: int = 0
    max_deliver: int = -1
    sample_freq: str = ""
    deliver_subject: str = ""
    headers_only: bool = False
    filter_subject: str = ""
    filter_subjects: list[str] = []

    @property
    def filters(self) -> list[str]:
        return self.filter_subjects or [self.filter_subject or ">"]


class _Floor(msgspec.Struct):
    stream_seq: int = 0


class Consumer(msgspec.Struct):
    name: str
    config: Config
    created: str
    ack_floor: _Floor
    num_pending: int = 0
    num_ack_pending: int = 0

    @property
    def identity(self) -> str:
        """Its creation time will not do: that shifts a little when some servers restart."""
        found = _IDENTITY.search(self.config.description)
        return found[1] if found else ""

    @property
    def created_at_ms(self) -> int:
        return int(unix_ms(self.created))

    @property
    def unfit(self) -> str | None:
        """What it has that keeps the ledger from following it."""
        config = self.config
        if config.deliver_subject:
            return "push delivery"
        if config.ack_policy != "explicit":
            return f"the ack policy {config.ack_policy}"
        return "acks that are not all sampled" if config.sample_freq.rstrip("%") != "100" else None

    def as_spec(self, spec: S) -> S:
        """That channel, with the settings that this consumer has."""
        config, redo = self.config, spec.redo_subject
        return replace(
            spec,
            patterns=tuple(sorted(set(config.filters) - {redo})),
            max_deliver=config.max_deliver,
            ack_wait_ms=config.ack_wait // 10**6,
            resends=redo in config.filters,
        )

    def differs_from(self, spec: Spec) -> str | None:
        config = self.config
        if self.unfit or set(config.filters) != set(spec.filters):
            return self.unfit or f"the filters {', '.join(config.filters)}"
        if config.max_deliver != spec.max_deliver:
            return f"--max-deliver {config.max_deliver}"
        is_same = config.ack_wait == spec.ack_wait_ms * 10**6
        return None if is_same else f"--ack-wait {config.ack_wait / 1e9:g}s"


def expiry_of_consumers(stream: Stream) -> tuple[str, str] | None:
    """With the remedy. No consumer can be exempted from it, not even a durable one."""
    if not (idle_ns := stream.config.consumer_limits.inactive_threshold):
        return None
    cause = f"stream {stream.name} deletes a consumer that is idle for {span(idle_ns / 1e9)}"
    return cause, "remove inactive_threshold from its consumer_limits"


async def consumer_info(link: Link, stream: str, name: str) -> Consumer | None:
    found = await link.api_if_found(f"CONSUMER.INFO.{stream}.{name}")
    return msgspec.convert(found, Consumer) if found else None


async def list_consumers(link: Link, stream: str) -> list[Consumer]:
    found = await listing(link, f"CONSUMER.LIST.{stream}", "consumers", itemgetter("name"))
    if found.missing:
        raise Unavailable(f"a consumer of stream {stream} is away; check the broker's nodes")
    return msgspec.convert(found.entries, list[Consumer])


@dataclass(frozen=True)
class Inspection:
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
    def last_event(self) -> int:
        return self.events.state.last_seq if self.events else 0

    def has_own(self, channel: Channel) -> bool:
        """Whether the consumer is the one that the channel's deliveries were made for."""
        consumer = self.consumers.get(channel.name)
        return consumer is not None and consumer.identity == channel.consumer

    def finished_through(self, channel: Channel) -> int:
        """The sequence up to which the broker will deliver nothing more to the channel."""
        if self.stream is None or not self.has_own(channel):
            return END
        floor = self.consumers[channel.name].ack_floor.stream_seq
        return max(floor, self.stream.state.first_seq - 1)

    def followed(self, channel: Channel) -> Channel:
        """With the settings and identity of its consumer, which may be edited or made again."""
        consumer = self.consumers.get(channel.name)
        if consumer is None or consumer.unfit:
            return channel
        return replace(consumer.as_spec(channel), consumer=consumer.identity)

    def problem(self, channel: Channel) -> Problem | None:
        """Why the ledger cannot follow the channel."""
        channel, stream = self.followed(channel), self.stream
        consumer, again = self.consumers.get(channel.name), "run `relay channel add` again"
        if stream is None:
            cause, remedy = f"stream {channel.stream} is gone", f"once it is back, {again}"
        elif consumer is None:
            cause, remedy = "its consumer is gone", again
            if expiry := expiry_of_consumers(stream):
                cause, remedy = f"{cause}, and {expiry[0]}", f"{expiry[1]}, and {again}"
        elif consumer.unfit:
            cause, remedy = f"its consumer has {consumer.unfit}", f"delete that, and {again}"
        elif self.events is None:
            cause, remedy = f"stream {events_stream(channel.stream)} is gone", again
        elif channel.resends and not stream.takes(channel.redo_subject):
            cause, remedy = f"stream {channel.stream} no longer takes {channel.redo_subject}", again
        else:
            diverted = diversion(stream, channel)
            return broken(channel, *diverted) if diverted else None
        flags = ["--stream", channel.stream]
        flags += [word for pattern in channel.patterns for word in ("--filter", pattern)]
        flags += ["--max-deliver", str(channel.max_deliver)]
        flags += ["--ack-wait", f"{channel.ack_wait_ms}ms"]
        flags += [] if channel.resends else ["--no-resend"]
        add = Command("channel add", flags, [channel.name], needs_broker=True)
        return broken(channel, cause, remedy, add)


def broken(channel: Channel, cause: str, remedy: str, command: Command | None = None) -> Problem:
    cause = f"channel {channel.name} is broken: {cause}"
    return Problem(CHANNEL_BROKEN, cause, remedy, command, shared=channel.stream)


async def inspect_stream(link: Link, stream: str, names: Iterable[str]) -> Inspection:
    began_s = time.monotonic()
    # The events come first, so that none of them is newer than what is learned of the rest.
    events = await stream_info(link, events_stream(stream))
    found = {name: await consumer_info(link, stream, name) for name in names}
    consumers = {name: consumer for name, consumer in found.items() if consumer}
    info = await stream_info(link, stream)
    return Inspection(events, info, consumers, began_s, time.monotonic())


@dataclass(frozen=True)
class ChannelCheck:
    """For `relay doctor`. Databases that have the same channel make equal checks."""

    channel: Channel

    async def __call__(self, link: Link) -> AsyncIterator[Problem]:
        name, stream = self.channel.name, self.channel.stream
        seen = await inspect_stream(link, stream, [name])
        if problem := seen.problem(self.channel):
            yield replace(problem, code=_FAILS)
        else:
            yield Problem(_PASSES, f"{name}: its deliveries are tracked")
        if seen.stream and (expiry := expiry_of_consumers(seen.stream)):
            yield Problem(_AT_RISK, *expiry)
        try:
            await stored_ids(link, stream, [1] if seen.stream else [])
        except Denied:
            cause = f"{stream} cannot be read, so after an outage {name}'s acks may be unknown"
            remedy = f"allow this user {link.api_prefix}.STREAM.MSG.GET.{stream}"
            yield Problem(_AT_RISK, cause, remedy)
