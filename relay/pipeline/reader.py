"""Reading a source's pending rows once each, oldest first.

The reader's cursor is only a cache: whenever the table may have changed behind it, the
reader says so, and the pipeline starts again from the first pending row.
"""

from contextlib import closing
from typing import Any

import apsw

from relay.db.steps import fitting
from relay.db.transaction import snapshot
from relay.outbox.row import COLUMNS, MESSAGE_ID, Row, decode, decode_page, total_size
from relay.outbox.source import Source
from relay.outbox.view import END, IN_IDS, START, id_list

_SIZE = "coalesce(octet_length(body), 0) + coalesce(octet_length(headers), 0)"


class Stale(Exception):
    """What the pipeline remembers of the table no longer holds."""


class Reader:
    """Every call ends its read transaction, so that the application's checkpoints can finish."""

    def __init__(
        self, conn: apsw.Connection, source: Source, max_payload: int, through: int | None = None
    ) -> None:
        self._through = END if through is None else through
        self._conn = conn
        self._source = source
        self._rows = source.rows
        self._max_payload = max_payload
        self._pages = [
            f"SELECT {COLUMNS} FROM ({part}) WHERE id > :after AND id <= :through"
            " ORDER BY id LIMIT +:limit"
            for part in source.pending
        ]
        # A restore through SQLite's backup API raises the schema version.
        self._pragmas = [f"PRAGMA {schema}.schema_version" for schema in source.schemas]
        token = f"coalesce(token, {MESSAGE_ID})"
        self._token_sql = f"SELECT {token} FROM ({source.rows}) WHERE id = :cursor"
        # The aggregates give a row even if a test suite's cleaner has emptied the table.
        self._head_sql = (
            f"SELECT max(epoch), max(paused), ({source.top}), ({self._token_sql}) FROM relay_meta"
        )
        self._stamp: list[int] | None = None
        self._anchor: object = None
        #: Every pending row up to this id has been read.
        self.cursor = START
        #: The highest id in the table at the last read.
        self.top = START
        self.paused = False

    @property
    def has_more(self) -> bool:
        return self.cursor < self.top and not self.paused

    def check(self) -> None:
        """Raise `Stale` if the table may have changed behind the cursor."""
        self.read(0, 0)

    def read(self, limit: int, max_bytes: int) -> list[Row]:
        """The next rows, after the same check."""
        conn = self._conn
        with snapshot(conn):
            self._check_head()
            if not limit or not self.has_more:
                return []
            rows = self._read_page(limit, max_bytes)
            if rows and rows[-1].id == self.cursor:
                self._anchor = rows[-1].token
            else:
                self._anchor = _as_token(conn.execute(self._token_sql, {"cursor": self.cursor}).get)
            return rows

    def fetch(self, ids: list[int], max_bytes: int) -> list[Row]:
        """Rows that were read before, in the order given: all, or as many as the bytes allow."""
        ids = self._within(ids, max_bytes)
        values: dict[str, Any] = {**id_list(ids), "max_payload": self._max_payload}
        found = {
            stored[0]: decode(stored, self._max_payload)
            for part in self._source.pending
            for stored in self._conn.execute(
                f"SELECT {COLUMNS} FROM ({part}) WHERE id {IN_IDS}", values
            )
        }
        if len(found) != len(ids):
            raise Stale("a waiting row was changed or deleted")
        return [found[id_] for id_ in ids]

    def _within(self, ids: list[int], max_bytes: int) -> list[int]:
        sizes: dict[int, int] = {}
        for part in self._source.pending:
            sql = f"SELECT id, {_SIZE} FROM ({part}) WHERE id {IN_IDS}"
            sizes.update(self._conn.execute(sql, id_list(ids)))
        return ids[: fitting((sizes.get(id_, 0) for id_ in ids), max_bytes)]

    def _check_head(self) -> None:
        conn = self._conn
        # This comes first, because after DDL the SQL below may name a column that is gone.
        if not self._source.is_continuous(conn) or self._source.rows != self._rows:
            raise Stale("the table was altered or restored, or its ids were used again")
        epoch, paused, top, anchor = conn.execute(self._head_sql, {"cursor": self.cursor}).get
        stamp = [epoch, *(conn.execute(pragma).get for pragma in self._pragmas)]
        if self._stamp is not None and stamp != self._stamp:
            raise Stale("an operator's change, a restore or a new schema")
        self._stamp = stamp
        self.paused = bool(paused)
        self.top = START if top is None else min(top, self._through)
        if anchor is None and self._anchor is not None and self._has_moved_on(top):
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
            "after": self.cursor,
            "through": through,
            "limit": limit,
            "max_payload": self._max_payload,
        }
        rows: list[Row] = []
        for sql in self._pages:
            with closing(self._conn.execute(sql, values)) as cursor:
                page = decode_page(cursor, self._max_payload, max_bytes)
            rows += page
            max_bytes -= total_size(page)
            values["limit"] = limit - len(rows)
            if max_bytes <= 0 or len(rows) == limit:
                through = rows[-1].id
                break
        self.cursor = through
        return rows

    def _reach(self) -> int:
        stride = self._source.stride
        if stride is None:
            return self.top
        sql = f"SELECT id FROM ({self._source.rows}) WHERE id > ? ORDER BY id LIMIT 1 OFFSET ?"
        far = self._conn.execute(sql, (self.cursor, stride)).get
        return self.top if far is None else int(far)


def _as_token(stored: bytes | int | None) -> bytes | None:
    return b"%d" % stored if isinstance(stored, int) else stored
