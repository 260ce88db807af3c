"""Whether a delivery's sequence still names its message.

The broker's events carry sequences and no ids, and a store that goes back gives its sequences out
again. It loses a run of the latest messages, so a database's latest delivery is a checkpoint for
all the others. That is checked after each break in the contact with the broker.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from relay.broker import scan
from relay.broker.link import Denied, Link
from relay.broker.options import DEFAULT_API_PREFIX
from relay.broker.scan import last_seq_on, stored_at
from relay.broker.stream import Stream, unix_ms
from relay.channels.consumers import Inspection
from relay.channels.events import restore_subjects
from relay.channels.ledger import Stored
from relay.channels.model import Why
from relay.clock import now_ms
from relay.logs import log
from relay.outbox.view import END
from relay.sources.functions import digest

_STEP = 256
# Earlier servers restore a stream from a backup with the time of creation that it had.
_FIRST_TO_DATE_A_RESTORE = (2, 15)

#: Gives so many of the deliveries up to a sequence, the highest first.
Latest = Callable[[int, int], list[Stored]]


class Doubt(NamedTuple):
    """Sequences above this one may name other messages, from this time by the broker's clock."""

    above: int
    from_ms: int
    why: Why


@dataclass(eq=False)
class Contact:
    """A time in which the broker has answered every look at a stream."""

    link: Link
    #: As it was at the first look.
    stream: Stream | None
    #: While it stays the same, the stream's files cannot have gone back. None if unknown.
    broker_run: str | None
    began_ms: int
    until_ms: int
    is_denied: bool = False

    @classmethod
    async def begin(cls, link: Link, seen: Inspection, asked_ms: int) -> "Contact":
        answered_ms = now_ms()
        return cls(link, seen.stream, await _broker_run(link, seen), answered_ms, asked_ms)

    @property
    def is_queue(self) -> bool:
        """Whether an ack takes a message out of the stream."""
        return self.stream is not None and self.stream.config.retention != "limits"

    def continues(self, link: Link, before: Inspection | None, seen: Inspection) -> bool:
        created = {each and each.created for each in (self.stream, seen.stream)}
        is_ahead = before is not None and seen.last_seq >= before.last_seq
        return link is self.link and len(created) == 1 and is_ahead

    async def doubt(self, latest: Latest, held_until_ms: int) -> Doubt | None:
        """Of deliveries from before this contact, which are known to have held until that time."""
        if not (found := latest(END, 1)):
            return None
        stream, [top] = self.stream, found
        last_seq = stream.state.last_seq if stream else 0
        held_until_ms = max(held_until_ms, top.at_ms)
        # If it has stored nothing since, no other message has any of those sequences.
        is_idle = stream is not None and _last_stored_ms(stream) <= held_until_ms + 1
        # A replicated stream's new leader can be behind for a moment.
        through = top.seq if stream and stream.config.num_replicas > 1 else last_seq
        above, is_replaced = await self._last_proven(latest, through, last_seq if is_idle else 0)
        why = Why.LOST if is_replaced or top.seq > last_seq else Why.UNPROVEN
        return Doubt(above, self._by_its_clock(held_until_ms), why) if above < top.seq else None

    async def doubt_of(self, relied_on: Sequence[Stored], latest: Latest) -> Doubt | None:
        """A break can be too short to notice, as when the hub behind a leaf node restarts."""
        replaced = [one for one, is_ours in await self._look_up(relied_on) if not is_ours]
        if not (lost := min(replaced, key=lambda one: one.seq, default=None)):
            return None
        above, _ = await self._last_proven(latest, lost.seq - 1, 0)
        return Doubt(above, self._by_its_clock(lost.at_ms), Why.LOST)

    async def _last_proven(self, latest: Latest, through: int, sure: int) -> tuple[int, bool]:
        """Go down until the stream has a message of ours. With whether it had another's instead."""
        lowest = max(self.stream.state.first_seq if self.stream else END, sure + 1)
        is_replaced, limit = False, 1
        while found := [one for one in latest(through, limit) if one.seq >= lowest]:
            for one, is_ours in await self._look_up(found):
                if is_ours:
                    return one.seq, is_replaced
                is_replaced = True
            through, limit = 0 if self.is_denied else found[-1].seq - 1, _STEP
        return sure, is_replaced

    async def _look_up(self, wanted: Sequence[Stored]) -> list[tuple[Stored, bool]]:
        """Those whose places have a message, each with whether that is its own."""
        if (stream := self.stream) and not self.is_denied:
            try:
                found = await stored_at(self.link, stream.name, sorted({one.seq for one in wanted}))
            except Denied as denied:
                self.is_denied = True
                log.warning("cannot check which message was acked", cause=str(denied))
            else:
                known = (one for one in wanted if one.seq in found and one.message_id is not None)
                return [(one, _is_own(stream, one, found[one.seq])) for one in known]
        return []

    def _by_its_clock(self, at_ms: int) -> int:
        return at_ms - int(self.stream.clock_offset_ms if self.stream else 0)


def _is_own(stream: Stream, one: Stored, message: scan.Stored) -> bool:
    """Another database may have chosen the same id, and have sent it after a loss."""
    may_be_anothers = one.digest and stream.is_later(message.at_ms, one.at_ms)
    if may_be_anothers and one.digest != digest(message.body or b""):
        return False
    return one.message_id == message.message_id.decode(errors="replace")


def _last_stored_ms(stream: Stream) -> float:
    """By our clock. A stream that has forgotten the time says year 1."""
    last_ms = unix_ms(stream.state.last_ts)
    return END if last_ms <= 0 else last_ms + stream.clock_offset_ms


async def _broker_run(link: Link, seen: Inspection) -> str | None:
    """Files are copied back only while their server is down, and a restore is announced."""
    stream, events = seen.stream, seen.events
    if not (stream and events and (holder := await _holder(link, stream))):
        return None
    if stream.server_version >= _FIRST_TO_DATE_A_RESTORE:
        return f"{holder} {stream.created}"
    if all(map(events.takes, subjects := restore_subjects(stream.name))):
        with suppress(Denied):
            restored_seq = max([await last_seq_on(link, events.name, each) for each in subjects])
            return f"{holder} {stream.created} {events.created} {restored_seq}"
    return None


async def _holder(link: Link, stream: Stream) -> str | None:
    """It changes whenever the server that has the stream starts."""
    if stream.config.num_replicas > 1:
        cluster = (await link.api(f"STREAM.INFO.{stream.name}")).get("cluster", {})
        return f"{cluster['leader']} {since}" if (since := cluster.get("leader_since")) else None
    server = link.nc.server_info
    is_local = server.get("jetstream") and link.api_prefix == DEFAULT_API_PREFIX
    is_leader = stream.cluster is None or stream.cluster.leader == server.get("server_name")
    return server.get("server_id") if is_local and is_leader else None
