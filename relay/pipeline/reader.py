"""Reading a source's pending rows once each, oldest first.

The reader's cursor is only a cache: whenever the table may have changed behind it, the
reader says so, and the pipeline starts again from the first pending row.
"""

import math
from contextlib import closing
from operator import attrgetter
from typing import Any

from relay.clock import now_ms
from relay.outbox.envelope import Envelope
from relay.outbox.row import COLUMNS, KEY, MESSAGE_ID, Row, decode_page, stored_columns, total_size
from relay.outbox.source import Source
from relay.outbox.view import END, IN_IDS, START, id_list
from relay.pipeline.database import Database
from relay.pipeline.timetable import Timetable
from relay.sqlite.steps import fitting
from relay.sqlite.transaction import snapshot

# So many delayed rows take a few milliseconds to pass over.
_MOST_PASSED_OVER = 16_384
_SIZE = "coalesce(octet_length(body), 0) + coalesce(octet_length(headers), 0)"
# A subject and an identity that are alike give one subject on the wire.
_RUN = f"""
SELECT count(*), max(id), count(key), CAST(group_concat({KEY}, char(0)) AS BLOB),
    min(id) FILTER (WHERE deliver_at_ms IS NOT NULL OR (subject, identity) IS NOT (
        SELECT subject, identity FROM ({{rows}}) WHERE id = :after))
FROM ({{pending}}) WHERE id > :after AND id <= :through
"""

_deliver_at = attrgetter("deliver_at_ms")


class Stale(Exception):
    """What the pipeline remembers of the table no longer holds."""


class Reader:
    """Every call ends its read transaction, so that the application's checkpoints can finish."""

    def __init__(
        self,
        database: Database,
        source: Source,
        envelope: Envelope,
        max_payload: int,
        through: int | None = None,
    ) -> None:
        self._through = END if through is None else through
        self._database = database
        self._conn = database.conn
        self._source = source
        self._rows = source.rows
        self._envelope = envelope
        self._max_payload = max_payload
        self.timetable = Timetable(source.timetable)
        columns = stored_columns(source.computed)
        self._pages = [
            f"SELECT {columns} FROM ({part}) WHERE id > :after AND id <= :through"
            f" AND NOT {self.timetable.is_ahead} ORDER BY id LIMIT +:limit"
            for part in source.pages or source.pending
        ]
        token = f"coalesce(token, {MESSAGE_ID})"
        self._token_sql = f"SELECT {token} FROM ({source.rows}) WHERE id = :cursor"
        # The aggregates give a row even if a test suite's cleaner has emptied the table.
        self._head_sql = (
            f"SELECT max(epoch), max(paused), ({source.top}), ({self._token_sql}),"
            f" ({self.timetable.next_sql}) FROM relay_meta"
        )
        self._stamp: tuple[object, int | None] | None = None
        self._versions: list[int] = []
        self._anchor: object = None
        #: Where the present stride ends. Finding it walks the stride, so pages share it.
        self._far = START
        self._synced_top = START
        #: Every pending row up to this id has been read, or is still delayed.
        self.cursor = START
        #: The highest id in the table at the last read.
        self.top = START
        self.paused = False

    @property
    def has_more(self) -> bool:
        return not self.paused and (self.cursor < self.top or self.timetable.has_more)

    @property
    def wait_s(self) -> float:
        """Until a delayed row falls due, but never so short that waiting for room would spin."""
        return math.inf if self.paused else max(0.001, (self.timetable.next_ms - now_ms()) / 1000)

    def check(self) -> None:
        """Raise `Stale` if the table may have changed behind the cursor."""
        with snapshot(self._conn):
            self._check_head()

    async def read(self, limit: int, max_bytes: int) -> list[Row]:
        """Delayed rows that have fallen due, and the next new ones, after the same check."""
        with snapshot(self._conn):
            self._check_head()
            if not self.has_more:
                return []
            if not self.timetable.must_settle:
                return self._read(limit, max_bytes)
        await self.timetable.settle(self._database, self._source)
        with snapshot(self._conn):
            self._check_head()
            return self._read(limit, max_bytes) if self.has_more else []

    async def sync(self, rows: list[Row]) -> None:
        """Make the rows that were just read survive a power cut.

        Each mark is a commit too, so in a backlog the WAL would be synced for nearly every page.
        """
        is_old = rows[-1].id <= self._synced_top and not any(map(_deliver_at, rows))
        if not (is_old and self._source.only_appends):
            top = self.top
            await self._database.sync()
            self._synced_top = top

    def skip_alike(self) -> tuple[int, list[bytes]]:
        """Pass the next rows that have the subject of the last one. Gives their count and keys."""
        pending = self._source.all_pending("id, subject, identity, key, deliver_at_ms")
        sql = _RUN.format(pending=pending, rows=self._rows)
        through, other = min(self.top, self.cursor + _MOST_PASSED_OVER), END
        with snapshot(self._conn):
            self._check_head()
            while other is not None:
                values = {"after": self.cursor, "through": min(through, other - 1)}
                count, last, keyed, joined, other = self._conn.execute(sql, values).get
            keys = (joined or b"").split(b"\0") if keyed else []
            # A key can hold the separator too.
            if not count or len(keys) != keyed:
                return 0, []
            self.cursor = last
            self._anchor = self._token_at_cursor()
        return count, keys

    def fetch(self, ids: list[int], max_bytes: int) -> list[Row]:
        """Pending rows, in the order given: all, or as many as the bytes allow."""
        ids = self._within(ids, max_bytes)
        values: dict[str, Any] = {**id_list(ids), "max_payload": self._max_payload}
        found: dict[int, Row] = {}
        for part in self._source.pending:
            stored = self._conn.execute(f"SELECT {COLUMNS} FROM ({part}) WHERE id {IN_IDS}", values)
            found |= {row.id: row for row in decode_page(stored, self._max_payload, END)}
        if len(found) != len(ids):
            raise Stale("a waiting row was changed or deleted")
        rows = [found[id_] for id_ in ids]
        self._wrap(rows)
        return rows

    def _read(self, limit: int, max_bytes: int) -> list[Row]:
        rows = self.timetable.take_due(
            self._conn, self.cursor, limit, lambda ids: self.fetch(ids, max_bytes)
        )
        if self.cursor >= self.top or (max_bytes := max_bytes - total_size(rows)) <= 0:
            return rows
        page = self._read_page(limit, max_bytes)
        if page and page[-1].id == self.cursor:
            self._anchor = page[-1].token
        else:
            self._anchor = self._token_at_cursor()
        self._wrap(page)
        return rows + page

    def _wrap(self, rows: list[Row]) -> None:
        self._envelope.wrap(self._conn, rows, self._max_payload)
        for row in rows if self._source.defaults else ():
            row.defaults = self._source.defaults

    def _token_at_cursor(self) -> bytes | None:
        return _as_token(self._conn.execute(self._token_sql, {"cursor": self.cursor}).get)

    def _within(self, ids: list[int], max_bytes: int) -> list[int]:
        sizes: dict[int, int] = {}
        for part in self._source.pending:
            sql = f"SELECT id, {_SIZE} FROM ({part}) WHERE id {IN_IDS}"
            sizes.update(self._conn.execute(sql, id_list(ids)))
        return ids[: fitting((sizes.get(id_, 0) for id_ in ids), max_bytes)]

    def _check_head(self) -> None:
        conn, schema = self._conn, self._database.schema
        # This comes first, because a table that has changed may fail the next statement.
        definitions = schema.check(self._source.tables)
        if self._stamp is not None and definitions != self._stamp[0]:
            raise Stale("the table's definition has changed")
        if not self._source.is_continuous(conn) or self._source.rows != self._rows:
            raise Stale("the table was altered or restored, or its ids were used again")
        values = {"cursor": self.cursor, "settled_ms": self.timetable.settled_ms}
        epoch, paused, top, anchor, next_ms = conn.execute(self._head_sql, values).get
        if self._stamp not in (None, (definitions, epoch)):
            raise Stale("an operator's change")
        self._stamp = definitions, epoch
        self.paused = bool(paused)
        self.top = START if top is None else min(top, self._through)
        self.timetable.next_ms = math.inf if next_ms is None else next_ms
        # A restore through SQLite's backup API looks like DDL. Then no row passes for pruned.
        may_be_restored, self._versions = schema.versions != self._versions, schema.versions
        if anchor is None and self._anchor and not may_be_restored and self._has_moved_on(top):
            self._anchor = None
        if _as_token(anchor) != self._anchor:
            raise Stale("the last row read is gone, or its id was used again")

    def _has_moved_on(self, top: int | None) -> bool:
        """Whether new rows are sure to get ids above the cursor, although its row was deleted."""
        counted = self._source.next_id(self._conn)
        return max(START if top is None else top, counted or START) > self.cursor

    def _read_page(self, limit: int, max_bytes: int) -> list[Row]:
        through = self._reach()
        values = {
            **self.timetable.position,
            "after": self.cursor,
            "through": through,
            "limit": limit,
            "max_payload": self._max_payload,
        }
        rows: list[Row] = []
        for sql in self._pages:
            with closing(self._conn.execute(sql, values)) as cursor:
                page = decode_page(cursor, self._max_payload, max_bytes)
                is_cut_short = next(cursor, None) is not None
            rows += page
            values["limit"] = limit - len(rows)
            if (
                is_cut_short
                or len(rows) == limit
                or (max_bytes := max_bytes - total_size(page)) <= 0
            ):
                through = rows[-1].id
                break
        self.cursor = through
        return rows

    def _reach(self) -> int:
        stride, timetable = self._source.stride, self.timetable
        has_delayed = timetable.next_ms < math.inf or timetable.has_more
        if stride is None and has_delayed and self.top - self.cursor > _MOST_PASSED_OVER:
            sql = f"SELECT min(id) FROM ({self._source.pending[0]}) WHERE id > ?"
            first = self._conn.execute(sql, (self.cursor,)).get
            return self.top if first is None else min(self.top, int(first) + _MOST_PASSED_OVER)
        if stride is None:
            return self.top
        if self._far <= self.cursor:
            sql = f"SELECT id FROM ({self._source.rows}) WHERE id > ? ORDER BY id LIMIT 1 OFFSET ?"
            far = self._conn.execute(sql, (self.cursor, stride)).get
            self._far = self.top if far is None else int(far)
        return min(self._far, self.top)


def _as_token(stored: bytes | int | None) -> bytes | None:
    return b"%d" % stored if isinstance(stored, int) else stored
