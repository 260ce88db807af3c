"""Finding messages in a stream by their ids, which the broker cannot do.

The headers and small bodies that have been read go to a temporary database, so memory stays flat,
and any number of databases read each part of a stream once.
"""

import asyncio
import json
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import aclosing, suppress
from typing import Protocol

import apsw

from relay.broker import scan
from relay.broker.catalog import Catalog
from relay.broker.link import Denied, Link, Unavailable
from relay.broker.scan import Stored
from relay.broker.stream import Stream
from relay.logs import log
from relay.outbox.records import is_migrated
from relay.outbox.row import Row

_KEPT_S = 30
_SPARE_BYTES = 1024 * 1024
#: A range of up to about this size is read with its bodies at once, and the small ones are kept.
_WHOLE_BYTES, _SMALL_BYTES = 8 * 1024 * 1024, 2048

_SCHEMA = """
PRAGMA cache_size = -16384;
PRAGMA journal_mode = OFF;
CREATE TABLE stored (
    stream TEXT, seq INTEGER, message_id BLOB, subject, size, at_ms, body, PRIMARY KEY (stream, seq)
) WITHOUT ROWID;
CREATE INDEX stored_by_id ON stored (stream, message_id);
"""
_COLUMNS = "seq, message_id, subject, size, at_ms, body"
_INSERT = f"""
INSERT OR REPLACE INTO stored VALUES (?, ?, ?, ?, ?, ?, iif(?5 <= {_SMALL_BYTES}, ?7, NULL))
"""
_BY_ID = f"""
SELECT {_COLUMNS} FROM json_each(?) CROSS JOIN stored INDEXED BY stored_by_id
WHERE stream = ? AND message_id = unhex(value) AND +seq > ?
"""
_BETWEEN = """
SELECT message_id FROM stored INDEXED BY stored_by_id
WHERE stream = ? AND message_id BETWEEN ? AND ? AND +seq > ?
"""
_BY_SEQ = f"SELECT {_COLUMNS} FROM json_each(?) CROSS JOIN stored WHERE stream = ? AND seq = value"
_BYTES = "SELECT total(size) FROM stored WHERE stream = ? AND seq > ? AND seq <= ?"


class Sent(Protocol):
    """A row as it goes to the broker."""

    @property
    def message_id(self) -> bytes: ...
    @property
    def subject(self) -> str: ...
    @property
    def body(self) -> bytes: ...
    @property
    def defaults(self) -> bytes | None: ...
    @property
    def aliases(self) -> tuple[str, ...]: ...


def is_same(stream: Stream, stored: Stored, sent: Sent) -> bool:
    """As far as the message has been read."""
    has_subject = stored.subject in (sent.subject, *sent.aliases) or stream.config.subject_transform
    if stored.message_id != sent.message_id or not has_subject:
        return False
    if stored.body is None:
        return bool(sent.defaults) or stored.size == len(sent.body)
    return stored.body == sent.body or is_migrated(stored.body, sent.body, sent.defaults)


class StreamIndex:
    """For one connection. It forgets a stream that may have lost messages, and all when idle."""

    def __init__(self, link: Link, catalog: Catalog) -> None:
        self._link = link
        self._catalog = catalog
        self._conn: apsw.Connection | None = None
        self._reading = asyncio.Lock()
        self._expiry: asyncio.TimerHandle | None = None
        #: By stream: the state in which it was read, and the ranges, each beyond its first number.
        self._ranges: dict[str, tuple[object, list[list[int]]]] = {}
        #: When it last read anything, by `time.monotonic`.
        self.read_at_s = 0.0
        #: The streams that this user may not read. Asking again would only fill the server's log.
        self.denials: dict[str, Denied] = {}

    def close(self) -> None:
        if self._expiry:
            self._expiry.cancel()
        if self._conn:
            self._conn.close()
        self._conn, self._ranges = None, {}

    async def stored_at(self, name: str, seqs: Sequence[int]) -> dict[int, Stored] | None:
        """From the broker itself. None if this user may not read the stream."""
        try:
            return None if name in self.denials else await scan.stored_at(self._link, name, seqs)
        except Denied as denial:
            self._note(name, denial)
            return None

    async def read(
        self, stream: Stream, after: int, through: int, advance: Callable[[int], None] | None = None
    ) -> None:
        """Read what it lacks of a range.

        Call it again after any wait: the lookups know only what it has just read.
        """
        name = stream.name
        async with self._reading:
            try:
                while name not in self.denials and (gap := self._gap(stream, after, through)):
                    await self._read_gap(stream, *gap, advance)
            except Denied as denial:
                self._note(name, denial)
            except (apsw.FullError, apsw.IOError, apsw.CantOpenError) as error:
                self.close()
                raise Unavailable(
                    f"cannot keep the ids of stream {name} in a temporary file ({error});"
                    " free some space, or name a writable folder in SQLITE_TMPDIR"
                ) from None

    def by_id(self, name: str, ids: Collection[bytes], after: int) -> dict[bytes, list[Stored]]:
        found = defaultdict(list)
        listed = json.dumps([each.hex() for each in set(ids)])
        for row in self._open().execute(_BY_ID, (listed, name, after)):
            found[row[1]].append(Stored(*row))
        return dict(found)

    def starting_with(self, name: str, start: bytes, after: int) -> Iterator[bytes]:
        rows = self._open().execute(_BETWEEN, (name, start, start + b"\xff", after))
        return (message_id for (message_id,) in rows)

    def by_seq(self, name: str, seqs: Collection[int]) -> dict[int, Stored]:
        rows = self._open().execute(_BY_SEQ, (json.dumps(list(seqs)), name))
        return {row[0]: Stored(*row) for row in rows}

    async def match(
        self, stream: Stream, rows: Sequence[Sent], found: Mapping[bytes, list[Stored]]
    ) -> list[int | None]:
        """Each row's sequence, if it is among what `by_id` found.

        Another database, or this one before a restore, may have chosen or copied the same id. So
        only the body proves whose a message is.
        """
        alike = [[s for s in found.get(r.message_id, ()) if is_same(stream, s, r)] for r in rows]
        if wanted := [stored for each in alike for stored in each if stored.body is None]:
            whole = await self._whole(stream, wanted)
            for row, each in zip(rows, alike, strict=True):
                read = (whole.get(s.seq) if s.body is None else s for s in each)
                each[:] = [stored for stored in read if stored and is_same(stream, stored, row)]
        return [each[0].seq if each else None for each in alike]

    async def place(
        self, name: str, rows: list[Row], after: int, last: int
    ) -> Sequence[int] | None:
        """The sequences of a batch's rows, up to one that is not there. None if it cannot tell."""
        stream = self._catalog.streams.get(name)
        if stream is None or stream.config.removes_anywhere:
            return None
        await self.read(stream, after, last)
        if name in self.denials:
            return None
        by_id = self.by_id(name, [row.message_id for row in rows], after)
        seqs = await self.match(stream, rows, by_id)
        placed: dict[int, None] = {}
        for seq in seqs:
            if seq is None or seq in placed:
                break
            placed[seq] = None
        return list(placed)

    async def _whole(self, stream: Stream, wanted: list[Stored]) -> dict[int, Stored]:
        seqs = sorted({each.seq for each in wanted})
        all_bytes = self._open().execute(_BYTES, (stream.name, seqs[0] - 1, seqs[-1])).get
        is_dense = seqs[-1] - seqs[0] < 8 * len(seqs)
        if not is_dense or all_bytes > 2 * sum(each.size for each in wanted) + _SPARE_BYTES:
            with suppress(Denied):
                return await scan.stored_at(self._link, stream.name, seqs)
        pages = scan.read_range(self._link, stream, seqs[0] - 1, seqs[-1], bodies=True)
        kept = set(seqs)
        return {each.seq: each async for page in pages for each in page if each.seq in kept}

    def _gap(self, stream: Stream, after: int, through: int) -> tuple[list[int], int] | None:
        """The first part that is unread: the range that ends where it begins, and its end."""
        latest = self._catalog.streams.get(stream.name, stream)
        state = self._catalog.breaks.get(stream.name), latest.holes
        if self._ranges.get(stream.name, (None,))[0] != state:
            self._open().execute("DELETE FROM stored WHERE stream = ?", (stream.name,))
            self._ranges[stream.name] = state, []
        ranges = self._ranges[stream.name][1]
        after = max(after, stream.state.first_seq - 1)
        for low, high in sorted(ranges):
            if low > after:
                through = min(through, low)
                break
            after = max(after, high)
        if after >= through:
            return None
        if not (adjoining := next((each for each in ranges if each[1] == after), None)):
            ranges.append(adjoining := [after, after])
        return adjoining, through

    async def _read_gap(
        self, stream: Stream, known: list[int], through: int, advance: Callable[[int], None] | None
    ) -> None:
        mean_bytes = stream.state.bytes / max(1, stream.state.messages)
        bodies = mean_bytes <= min(_SMALL_BYTES, _WHOLE_BYTES / (through - known[1]))
        reading = scan.read_range(self._link, stream, known[1], through, bodies=bodies)
        async with aclosing(reading) as pages:
            async for page in pages:
                with (conn := self._open()):
                    conn.executemany(_INSERT, [(stream.name, *each[:6]) for each in page])
                known[1] = page[-1].seq
                if advance:
                    advance(len(page))
        known[1], self.read_at_s = max(known[1], through), time.monotonic()

    def _open(self) -> apsw.Connection:
        if self._conn is None:
            self._conn = apsw.Connection("")
            self._conn.execute(_SCHEMA).fetchall()
        if self._expiry:
            self._expiry.cancel()
        self._expiry = asyncio.get_running_loop().call_later(_KEPT_S, self._expire)
        return self._conn

    def _expire(self) -> None:
        if self._reading.locked():
            self._open()
        else:
            self.close()

    def _note(self, name: str, denial: Denied) -> None:
        if name not in self.denials:
            log.warning("cannot read a stream back, so a row may repeat", cause=str(denial))
        self.denials[name] = denial
