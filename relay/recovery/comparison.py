"""Comparing published rows with their streams, for the daemon and for `relay reconcile` alike."""

from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import apsw

from relay.broker.catalog import Catalog
from relay.broker.index import StreamIndex
from relay.broker.link import Unavailable
from relay.broker.scan import Stored
from relay.broker.stream import Stream, unix_ms
from relay.clock import now_ms
from relay.outbox import eras
from relay.outbox.selection import Selection
from relay.outbox.streams import POSITION, Checkpoint
from relay.outbox.view import END, IN_IDS, START, View, id_list
from relay.recovery.checkpoint import may_be_remade
from relay.sqlite.steps import fitting

_PAGE = 5000
_STEP_ROWS = 500
_COLUMNS = f"""
id, coalesce(octet_length(body), 0), CAST({{sent_id}} AS BLOB), {{sent_bare}}, stream, {POSITION},
stream_seq IS NULL, coalesce(CAST(published_at_ms AS INTEGER), 0),
iif(duplicate, CAST(created_at_ms AS INTEGER), NULL), CAST(subject AS BLOB), has_unique_id
"""

#: "lost" went with the end of the stream, or with all of it. A "hole" may be on purpose.
Verdict = Literal["present", "removed", "lost", "hole", "no_stream"]
#: Runs a function on a snapshot of the database.
Read = Callable[[Callable[[apsw.Connection], Any]], Awaitable[Any]]


class Published(NamedTuple):
    id: int
    size: int
    message_id: bytes
    #: Whether it was sent with no identity.
    is_bare: bool
    stream: str
    position: int
    is_batched: bool
    at_ms: int
    #: For a duplicate, which was stored at some time since.
    created_at_ms: int | None
    subject: bytes | None
    has_unique_id: bool | None


class _Content(NamedTuple):
    message_id: bytes
    subject: str
    body: bytes
    defaults: bytes | None
    aliases: tuple[str, ...] = ()


@dataclass
class Comparison:
    """Of one database. It is read in pages, so no snapshot lasts across a network wait."""

    catalog: Catalog
    index: StreamIndex
    read: Read
    checkpoints: Mapping[str, Checkpoint]
    max_payload: int
    advance: Callable[[int], None] | None = None
    #: By stream, the last message that it still has of these rows.
    highest: dict[str, Stored] = field(default_factory=dict)
    #: The ids of missing rows under which a stream has another message.
    taken: set[bytes] = field(default_factory=set)

    async def pages(
        self, source: View, selection: Selection, stream: str | None = None, after: int = 0
    ) -> AsyncGenerator[list[tuple[Published, Verdict]], None]:
        """The selected rows, oldest first. Given a stream, only its rows beyond a sequence."""
        terms = [selection.condition, "resend_of IS NULL", f"{POSITION} > {after}"]
        terms += [f"stream = {apsw.format_sql_value(stream)}"] if stream else []
        selection = replace(selection, condition=" AND ".join(terms))
        era, last_id = await self.read(eras.current), START
        #: The streams in which a row has been found. No later row was the oldest there.
        begun: set[str] = set()
        while rows := await self.read(partial(_page, source, selection, last_id)):
            last_id, by_stream = rows[-1].id, defaultdict(list)
            for row in rows:
                taker = self.catalog.streams.get(row.stream) or self.catalog.stream_for(
                    era.subject((row.subject or b"").decode(errors="replace"))
                )
                by_stream[taker and taker.name].append(row)
            verdicts: dict[int, Verdict] = {}
            for name, its in by_stream.items():
                verdicts |= await self._judge(source, name, its, after, begun) if name else {}
            yield [(row, verdicts.get(row.id, "no_stream")) for row in rows]

    async def _judge(
        self, source: View, name: str, rows: list[Published], after: int, begun: set[str]
    ) -> dict[int, Verdict]:
        if (stream := self.catalog.streams.get(name)) is None:
            raise Unavailable(f"stream {name} went away while it was read; try again")
        await self.index.read(stream, after, stream.state.last_seq, self.advance)
        born_ms = self._born_ms(stream)
        at_place = self.index.by_seq(name, {row.position for row in rows})
        present = await self._find(source, stream, rows, after, born_ms)
        if present and (last := max(present.values())) > self.highest.get(name, (0,)):
            self.highest[name] = last
        latest = stream
        if len(present) < len(rows) and stream.config.removes_messages:
            # Its limits have gone on removing messages while it was read.
            if self.catalog.asked_at_s < self.index.read_at_s:
                await self.catalog.refresh()
            latest = self.catalog.streams.get(name, stream)
        verdicts: dict[int, Verdict] = {}
        for row in rows:
            is_new = row.position > stream.state.last_seq and stream.asked_ms < row.at_ms + 1
            if row.id in present or (is_new and row.at_ms <= now_ms()):
                begun.add(name)
                verdicts[row.id] = "present"
            elif stream.has_expired(row.at_ms):
                verdicts[row.id] = "removed"
            elif row.at_ms < born_ms or self._is_lost(stream, row, at_place.get(row.position)):
                verdicts[row.id] = "lost"
            else:
                was_oldest = row.position < latest.state.first_seq or (
                    row.is_batched and name not in begun
                )
                is_explained = latest.explains_absence(
                    row.created_at_ms or row.at_ms,
                    was_oldest=was_oldest,
                    most_bytes=self.max_payload,
                )
                verdicts[row.id] = "removed" if is_explained else "hole"
        return verdicts

    async def _find(
        self, source: View, stream: Stream, rows: list[Published], after: int, born_ms: float
    ) -> dict[int, Stored]:
        """By row id, its message. An id proves one only at the row's time, and if chosen, place."""
        found = self.index.by_id(stream.name, [row.message_id for row in rows], after)
        present, unsure = {}, []
        for row in (row for row in rows if row.message_id in found):
            alike = found[row.message_id]
            in_time = [s for s in alike if not stream.is_later(s.at_ms, row.at_ms)]
            placed = [s for s in in_time if s.seq == row.position and row.at_ms >= born_ms]
            # Behind an identity, another message under its id is this database's too.
            may_be_dropped = not row.is_bare and (row.is_batched or row.created_at_ms is not None)
            if placed or may_be_dropped or (in_time and row.has_unique_id):
                present[row.id] = (placed or in_time or alike)[0]
            else:
                unsure.append(row)
        while some := unsure[: fitting(row.size for row in unsure)]:
            del unsure[: len(some)]
            bodies = await self.read(partial(_bodies, source, [row.id for row in some]))
            content = partial(_Content, defaults=source.defaults)
            sent = [
                content(row.message_id, found[row.message_id][0].subject, bodies.get(row.id, b""))
                for row in some
            ]
            for row, seq in zip(some, await self.index.match(stream, sent, found), strict=True):
                if seq is None:
                    self.taken.add(row.message_id)
                else:
                    present[row.id] = next(s for s in found[row.message_id] if s.seq == seq)
        return present

    def _born_ms(self, stream: Stream) -> float:
        """By our clock. An older server can move a stream's creation time forward."""
        checkpoint = self.checkpoints.get(stream.name, Checkpoint())
        is_kept = checkpoint.created and not may_be_remade(stream, checkpoint)
        times = [checkpoint.created if is_kept else None, stream.created]
        times += [stream.state.first_ts] if stream.state.messages else []
        return int(min(map(unix_ms, filter(None, times))) + stream.clock_offset_ms)

    def _is_lost(self, stream: Stream, row: Published, at_place: Stored | None) -> bool:
        if row.stream != stream.name or row.position > stream.state.last_seq:
            return True
        checkpoint = self.checkpoints.get(stream.name, Checkpoint())
        is_beyond = checkpoint.loss == "rolled_back" and row.position > (
            checkpoint.survived_seq or 0
        )
        if is_beyond and row.at_ms <= (checkpoint.noticed_at_ms or 0):
            return True
        # What is at the end of a batch has taken the row's place only if it came afterwards.
        return at_place is not None and (
            not row.is_batched or stream.is_later(at_place.at_ms, row.at_ms)
        )


def in_steps(rows: Sequence[Sequence[Any]]) -> Iterator[list[int]]:
    """The ids of rows that begin with an id and a size, in groups for one short write each."""
    start = 0
    while some := rows[start : start + _STEP_ROWS]:
        some = some[: fitting(row[1] for row in some)]
        start += len(some)
        yield [row[0] for row in some]


def _page(source: View, selection: Selection, after: int, conn: apsw.Connection) -> list[Published]:
    columns = _COLUMNS.format(sent_id=eras.sent_id(conn), sent_bare=eras.sent_bare(conn))
    return [
        Published(*row) for row in selection.query(conn, source, columns).page(_PAGE, after, END)
    ]


def _bodies(source: View, ids: list[int], conn: apsw.Connection) -> dict[int, bytes]:
    sql = f"SELECT id, coalesce(CAST(body AS BLOB), x'') FROM ({source.rows}) WHERE id {IN_IDS}"
    return dict(conn.execute(sql, id_list(ids)))
