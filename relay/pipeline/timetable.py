"""Delayed rows that stay in their table until they are due, found by an index on their time."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import apsw

from relay.clock import now_ms
from relay.logs import log
from relay.outbox.delayed import IS_DELAYED
from relay.outbox.row import Row
from relay.outbox.source import Source
from relay.outbox.view import END
from relay.pipeline.database import Database

_WRITER_POLL_S = 0.005

# In two parts, because SQLite would search by the time alone, and many rows may share one.
_AHEAD = """
SELECT deliver_at_ms, id FROM ({rows})
WHERE deliver_at_ms = :at_ms AND id > :at_id AND id <= :cursor
UNION ALL
SELECT deliver_at_ms, id FROM ({rows})
WHERE deliver_at_ms > :at_ms AND deliver_at_ms <= :until_ms AND +id <= :cursor
"""


@dataclass
class Timetable:
    """A delayed row is read once: with the others if the position has passed it, or else here."""

    #: The `timetable` of a view. With none, no row is ever ahead.
    rows: str | None
    position: dict[str, float] = field(default_factory=lambda: {"at_ms": -math.inf, "at_id": END})
    #: No row up to this time can be cancelled or rescheduled any more.
    settled_ms: float = -math.inf
    #: The time of the first row after that.
    next_ms: float = math.inf

    @property
    def has_more(self) -> bool:
        return self._is_behind or self.must_settle

    @property
    def must_settle(self) -> bool:
        return self.next_ms < math.inf and self.next_ms <= now_ms()

    @property
    def _is_behind(self) -> bool:
        return (self.position["at_ms"], self.position["at_id"]) < (self.settled_ms, END)

    @property
    def next_sql(self) -> str:
        sql = f"SELECT min(deliver_at_ms) FROM ({self.rows}) WHERE deliver_at_ms > :settled_ms"
        return sql if self.rows else "NULL"

    @property
    def is_ahead(self) -> str:
        """The condition on a row that the `position` has not passed."""
        sql = f"({IS_DELAYED} AND (deliver_at_ms, id) > (:at_ms, :at_id))"
        return f"(deliver_at_ms IS NOT NULL AND {sql})" if self.rows else "0"

    async def settle(self, database: Database, source: Source) -> None:
        """Wait out any transaction that may be cancelling a row that has fallen due."""
        at_ms = await database.write(lambda _: now_ms())
        if source.has_writer(database.conn):
            log.debug("a due row waits for a write transaction to end", source=source.name)
        while source.has_writer(database.conn):
            database.counters.beat()
            await asyncio.sleep(_WRITER_POLL_S)
        self.settled_ms = max(self.settled_ms, at_ms)

    def take_due(
        self,
        conn: apsw.Connection,
        cursor: int,
        limit: int,
        fetch: Callable[[list[int]], list[Row]],
    ) -> list[Row]:
        """The next settled rows that the cursor has passed: as many of them as `fetch` gives."""
        if not self._is_behind:
            return []
        sql = f"{_AHEAD.format(rows=self.rows)} ORDER BY 1, 2 LIMIT +:limit"
        values = {**self.position, "until_ms": self.settled_ms, "cursor": cursor, "limit": limit}
        due: list[Any] = conn.execute(sql, values).fetchall()
        rows = fetch([id_ for _, id_ in due]) if due else []
        is_all = len(rows) == len(due) < limit
        at_ms, at_id = (self.settled_ms, END) if is_all else due[len(rows) - 1]
        self.position = {"at_ms": at_ms, "at_id": at_id}
        return rows

    def count_ahead(self, conn: apsw.Connection, cursor: int) -> int:
        if not self.rows:
            return 0
        sql = f"SELECT count(*) FROM ({_AHEAD.format(rows=self.rows)})"
        return int(conn.execute(sql, {**self.position, "until_ms": math.inf, "cursor": cursor}).get)
