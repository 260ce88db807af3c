"""Reading an outbox table.

Each table presents its rows as SELECTs with the columns of `relay_outbox`, plus `token`,
`state_id` and `has_unique_id`, so reading and every operator's query are written once.
"""

import json
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import apsw

from relay.clock import now_ms
from relay.outbox.wire import MAX_KEY_BYTES

#: Below every row id: SQLite allows negative ones.
START = -(2**63)
END = 2**63 - 1

STATUSES = ("pending", "published", "dead", "discarded")

#: When a row became or becomes due. A `deliver_at_ms` that is no number is due, and then dead.
DUE_AT_MS = """
max(coalesce(CAST(created_at_ms AS INTEGER), 0),
    CASE WHEN deliver_at_ms < 9e999 THEN deliver_at_ms ELSE 0 END)
"""
IS_DUE = "(deliver_at_ms IS NULL OR deliver_at_ms <= :now_ms OR deliver_at_ms >= 9e999)"


@dataclass(frozen=True)
class Backlog:
    pending: int = 0
    dead: int = 0
    #: When the first row that is due became so. None if no row is due, 0 if the table has no time.
    oldest_due_at_ms: float | None = None

    @property
    def oldest_pending_age_s(self) -> float:
        return max(0.0, (now_ms() - self.oldest_due_at_ms) / 1000) if self.oldest_due_at_ms else 0.0


class View:
    name: str
    #: All rows, in every status.
    rows: str
    #: The pending rows, in parts that can each be searched by id. Earlier parts have lower ids.
    pending: Sequence[str]
    dead: str
    #: The highest id.
    top: str
    #: The application's tables that it reads.
    tables: Sequence[str] = ()
    #: The schema names of the files that it reads.
    schemas: Sequence[str] = ("main",)
    #: How many ids one read may walk, where no index is known to lead to the pending rows.
    stride: int | None = None
    #: `pending` for a reader, if its parts are found faster with `:after`, the last id read.
    pages: Sequence[str] = ()
    #: The columns that are costly to work out.
    computed: Collection[str] = ()
    #: Where each body is the table's row as JSON, the columns' defaults in that form.
    defaults: bytes | None = None
    #: Why the table cannot be read, as "cause; remedy". It then shows no rows.
    stopped: str | None = None
    #: The delayed rows, where an index leads to them by time. Otherwise they wait in memory.
    timetable: str | None = None

    def with_status(self, status: str) -> Sequence[str]:
        """SELECTs that together have all rows of that status, by an index where there is one."""
        indexed = {"pending": self.pending, "dead": [self.dead]}
        return indexed.get(status) or [f"SELECT * FROM ({self.rows}) WHERE status = '{status}'"]

    def all_pending(self, columns: str) -> str:
        return " UNION ALL ".join(f"SELECT {columns} FROM ({part})" for part in self.pending)

    def count(self, conn: apsw.Connection, status: str, where: str = "1", **values: int) -> int:
        counts = (f"SELECT count(*) FROM ({p}) WHERE {where}" for p in self.with_status(status))
        return sum(conn.execute(sql, values).get for sql in counts)

    def dead_keys(self, conn: apsw.Connection) -> Iterator[tuple[bytes, int]]:
        """The key and id of each dead row that has a valid key."""
        is_valid = f"octet_length(key) <= {MAX_KEY_BYTES}"
        return conn.execute(f"SELECT CAST(key AS BLOB), id FROM ({self.dead}) WHERE {is_valid}")

    def delayed(
        self, conn: apsw.Connection, where: str = "1", **values: float
    ) -> tuple[int, float]:
        """How many pending rows are not due at `now_ms`, and when the first will be."""
        parts = self.all_pending("id, status, created_at_ms, deliver_at_ms")
        sql = f"SELECT count(*), min(deliver_at_ms) FROM ({parts}) WHERE {where} AND NOT {IS_DUE}"
        count, first_at_ms = conn.execute(sql, values).get
        return count, first_at_ms or math.inf

    def first_due(
        self, conn: apsw.Connection, columns: str, where: str = "1", **values: int
    ) -> Any:
        """Those columns of the first pending row that is due at `now_ms`, or None."""
        for part in self.pending:
            sql = f"SELECT {columns} FROM ({part}) WHERE {IS_DUE} AND {where} ORDER BY id LIMIT 1"
            for found in conn.execute(sql, values).fetchall():
                return found
        return None

    def has_due(self, conn: apsw.Connection, now_ms: int) -> bool:
        """It may say yes of a row that was made after its own time, by a clock that was ahead."""
        if self.timetable:
            # Two indexes are counted far sooner than the delayed rows are read.
            pending = self.count(conn, "pending")
            return bool(pending) and pending > self.count_due_after(conn, now_ms)
        return bool(self.first_due(conn, "id, 1", now_ms=now_ms))

    def count_due_after(self, conn: apsw.Connection, at_ms: int) -> int:
        """Among the rows of its `timetable`."""
        sql = f"SELECT count(*) FROM ({self.timetable}) WHERE deliver_at_ms > ?"
        return conn.execute(sql, (at_ms,)).get if self.timetable else 0

    def backlog(self, conn: apsw.Connection, now_ms: int) -> Backlog:
        pending = self.count(conn, "pending")
        oldest = self.first_due(conn, DUE_AT_MS, now_ms=now_ms) if pending else None
        return Backlog(pending, self.count(conn, "dead"), oldest and oldest[0])


#: Joins a statement to a list of ids that `id_list` made.
IN_IDS = "IN (SELECT value FROM json_each(:ids))"


def id_list(ids: Sequence[int]) -> dict[str, str]:
    return {"ids": json.dumps(list(ids))}
