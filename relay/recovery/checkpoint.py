"""Holding a database's checkpoint against its stream, and what the process knows of that.

It is checked once after each break in the stream, as the catalog numbers them. A message that is
still in its place proves that everything before it has survived.
"""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from relay.clock import now_ms
from relay.outbox.streams import Checkpoint, LossKind

if TYPE_CHECKING:
    from relay.broker.catalog import Catalog
    from relay.broker.connection import Broker
    from relay.broker.scan import Stored
    from relay.broker.stream import Stream
    from relay.outbox.row import Ack
    from relay.pipeline.feature import Memory

    IsAnothers = Callable[[Stream, Stored], Awaitable[bool]]

#: In place of a stream's name.
EVERY_STREAM = ""
_KEY = "streams"
_RETRY_MS = 1000


@dataclass(slots=True)
class Knowledge:
    """Of one database. It outlasts each opening, so that a wake-up asks the broker nothing."""

    #: As the file had them. Anything else there is the work of a restore, or of an operator.
    checkpoints: Mapping[str, Checkpoint]
    #: By stream, the `break_number` under which its checkpoint held.
    verified: dict[str, int] = field(default_factory=dict)
    #: Likewise, that under which its oldest messages were looked for.
    start_checked: dict[str, int] = field(default_factory=dict)
    #: The streams that may have a row which is still pending, each with the time of that doubt.
    unread: dict[str, float] = field(default_factory=lambda: {EVERY_STREAM: time.monotonic()})
    #: Whether a row has been sent that is not marked yet.
    has_unmarked: bool = False
    #: No row that was made after this has been sent without an answer.
    doubted_at_ms: int = field(default_factory=now_ms)
    #: Whether this process has ever been left in doubt of a row.
    had_break: bool = False
    #: The restore that has been put in `unread`.
    restored_at_ms: int = 0
    #: Whether a checkpoint failed while the database was closed.
    is_suspect: bool = False
    #: When a check that failed may be tried again.
    retry_at_ms: float = 0

    @staticmethod
    def kept(memory: Memory) -> Knowledge | None:
        return memory.get(_KEY)

    @classmethod
    def of_closed(cls, memory: Memory, checkpoints: Mapping[str, Checkpoint]) -> Knowledge:
        known = cls.kept(memory)
        if known is None or known.has_unmarked or known.checkpoints != checkpoints:
            known = memory[_KEY] = cls(checkpoints, had_break=known is not None)
        return known

    def doubt(self, stream: str = EVERY_STREAM) -> None:
        self.unread[stream], self.had_break = time.monotonic(), True
        self.doubted_at_ms = max(self.doubted_at_ms, now_ms())

    def lacks_ack_since(self, at_ms: int) -> bool:
        return at_ms > max((each.acked_at_ms for each in self.checkpoints.values()), default=0)

    def retry_soon(self) -> None:
        self.retry_at_ms = now_ms() + _RETRY_MS

    def break_number(self, catalog: Catalog, name: str) -> int:
        """Any change of it calls for a check. A stream that is not listed has 0, or -1 if gone."""
        created = self.checkpoints[name].created if name in self.checkpoints else None
        return catalog.breaks.get(name) or -catalog.is_deleted(name, created)

    def unverified(self, catalog: Catalog) -> list[str]:
        verified = self.verified
        return [n for n in self.checkpoints if verified.get(n) != self.break_number(catalog, n)]

    def with_new_holes(self, catalog: Catalog) -> list[Stream]:
        return [
            stream
            for name, checkpoint in self.checkpoints.items()
            if checkpoint.last_seq and (stream := catalog.streams.get(name))
            if stream.holes > checkpoint.holes
        ]


def suspicion(
    catalog: Catalog, name: str, checkpoint: Checkpoint, *, is_replaced: bool = False
) -> LossKind | None:
    """By the last listing, which may be older than the checkpoint."""
    if not checkpoint.last_seq:
        return None
    if (stream := catalog.streams.get(name)) is None:
        return "deleted" if catalog.is_deleted(name, checkpoint.created) else None
    lowest_seq, _ = catalog.lowest_since(name, checkpoint.acked_at_ms)
    went_back = is_replaced or lowest_seq < checkpoint.last_seq
    if is_redated(stream, checkpoint) or may_be_remade(stream, checkpoint, went_back=went_back):
        return "recreated"
    return "rolled_back" if went_back else None


async def examine(
    broker: Broker, name: str, checkpoint: Checkpoint, is_anothers: IsAnothers | None = None
) -> LossKind | None:
    """As `suspicion`, with a look at the message itself."""
    is_replaced = await has_replaced(broker, name, checkpoint, is_anothers)
    return suspicion(broker.catalog, name, checkpoint, is_replaced=is_replaced)


async def has_replaced(
    broker: Broker, name: str, checkpoint: Checkpoint, is_anothers: IsAnothers | None
) -> bool:
    """One of many databases needs no `is_anothers`, as no other has its ids."""
    seq, stream = checkpoint.last_seq, broker.catalog.streams.get(name)
    if not (checkpoint.message_id and stream) or broker.catalog.last_seqs.get(name, 0) < seq:
        return False
    if (found := (await broker.index.stored_at(name, [seq]) or {}).get(seq)) is None:
        return False
    if found.message_id != checkpoint.message_id:
        return True
    is_later = stream.is_later(found.at_ms, checkpoint.acked_at_ms)
    return bool(is_later and is_anothers and await is_anothers(stream, found))


def may_be_remade(stream: Stream, checkpoint: Checkpoint, *, went_back: bool = False) -> bool:
    """A new creation time may prove nothing: before 2.15, an edit and a restart can shift it."""
    if checkpoint.created == stream.created or stream.is_older_than_it_says:
        return False
    is_short = stream.state.last_seq < checkpoint.last_seq
    return went_back or is_short or stream.state.first_seq <= 1 or is_redated(stream, checkpoint)


def is_redated(stream: Stream, checkpoint: Checkpoint) -> bool:
    """Whether it has surely been made again, or else restored from a backup."""
    is_reliable = stream.keeps_created and checkpoint.keeps_created
    return is_reliable and checkpoint.created not in (None, stream.created)


def dating(stream: Stream | None) -> dict[str, Any]:
    """The columns of a checkpoint that tell this stream from an earlier one of its name."""
    keeps_created = stream is not None and stream.keeps_created
    return {"created": stream and stream.created, "keeps_created": keeps_created}


def as_listed(catalog: Catalog, name: str) -> dict[str, Any]:
    stream = catalog.streams.get(name)
    return dating(stream) | {"holes": stream and stream.holes}


def tip_of(catalog: Catalog, ack: Ack) -> dict[str, Any]:
    """The values of `streams.advance` for that ack, but for `marked_seq`."""
    name, seq = ack.stream or "", ack.last_seq
    last = ack.rows[ack.seqs.index(seq) if ack.seqs else -1]
    return {
        "name": name,
        "seq": seq,
        **as_listed(catalog, name),
        "message_id": last.message_id if ack.seqs or not ack.duplicates else None,
        "at_ms": max(now_ms(), catalog.broke_at_ms),
    }
