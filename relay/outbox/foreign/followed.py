"""A foreign table that is only read. A cursor and the state rows say what has become of its rows.

Every row up to the cursor is finished, or has a state row that says that it is not.
"""

import apsw

from relay.outbox.foreign.base import STATE, STATE_COLUMNS, ForeignSource, select
from relay.outbox.foreign.continuity import SAVED_COLUMNS, Continuity
from relay.outbox.foreign.projection import Projection
from relay.outbox.foreign.registry import Registration
from relay.outbox.row import Ack, Failure
from relay.outbox.source import Write
from relay.outbox.view import IN_IDS, START

_UNSETTLED = "n.status IN ('pending', 'dead')"
# Larger copies would slow every search among the state rows.
_LARGEST_COPY_BYTES = 64 * 1024
# A row that waits while this many later ones finish gets a state row, so that the cursor can go on.
_LONGEST_LAG = 20_000
_SAVED_AT_ONCE = 2048


class FollowedTable(ForeignSource):
    def __init__(self, projection: Projection, registration: Registration) -> None:
        super().__init__(projection, registration)
        id_, number, says = self._id, self._number, self._says
        self._cursor = cursor = self._setting("cursor", registration.first_cursor)
        live = self._columns("0", f"coalesce(n.generation, {self._setting('generation', 0)})")
        live["status"] = f"""CASE WHEN n.id IS NOT NULL THEN n.status
            WHEN {says("pending")} AND {id_} > {cursor} THEN 'pending'
            WHEN {says("dead")} OR {says("discarded")} THEN 'discarded' ELSE 'published' END"""
        # The table's row counts for as long as it exists, so that a mended mapping applies to it.
        either = {
            **live,
            **{name: f"iif({id_} IS NULL, n.{name}, {live[name]})" for name in SAVED_COLUMNS},
            **{name: f"n.{name}" for name in ("id", "status", *STATE_COLUMNS)},
            "token": f"iif({id_} IS NULL, CAST(n.digest AS BLOB), {live['token']})",
        }

        def tracked(status: str) -> str:
            return select(
                either,
                f"{STATE} AS n INDEXED BY relay_source_rows_{status}"
                f" LEFT JOIN {self._table} ON {id_} = n.id WHERE n.source = {number}"
                f" AND n.status = '{status}' AND ({id_} IS NOT NULL OR n.saved)",
            )

        self._live = select(live, self._with_state)
        deleted = [f"{tracked(status)} AND {id_} IS NULL" for status in ("pending", "dead")]
        self.rows = " UNION ALL ".join([self._live, *deleted])
        self.pending = (
            f"{tracked('pending')} AND n.id <= {cursor}",
            f"{self._live} WHERE {id_} > {cursor}"
            f" AND iif(n.id IS NULL, {says('pending')}, n.status = 'pending')",
        )
        self.dead = tracked("dead")
        self.top = f"SELECT max(coalesce({self._last_id}, {cursor}), {cursor})"
        self._is_history = f"(n.id < {cursor} AND NOT {_UNSETTLED})"
        self._last_state = f"(SELECT max(id) FROM {STATE} WHERE source = {number})"
        self._continuity = Continuity(
            number,
            frontier=f"SELECT {cursor}, {self._last_state}, {self._last_id}",
            newest_met=f"""
                SELECT {id_}, n.id IS NOT NULL, iif(n.digest <> '', n.digest = {self._digest}, NULL)
                FROM {self._with_state} WHERE {id_} <= ?
                AND (n.id IS NOT NULL OR {id_} <= {cursor} AND {says("pending")})
                ORDER BY {id_} DESC LIMIT ?""",
            next_id=self.next_id,
        )

    def _setting(self, name: str, unregistered: int) -> str:
        stored = f"SELECT {name} FROM main.relay_sources WHERE id = {self._number}"
        return f"coalesce(({stored}), {unregistered})"

    def is_continuous(self, conn: apsw.Connection) -> bool:
        return self._continuity.holds(conn)

    def rewind(self, conn: apsw.Connection) -> str | None:
        if (last_old := self._continuity.rewind(conn)) is None:
            return None
        return f"its ids are used again, so every row after id {max(last_old, 0)} is sent as new"

    def trust(self, conn: apsw.Connection) -> None:
        """Take the table as it stands for the one that the cursor was in."""
        sql = f"""
            INSERT INTO {STATE} (source, id, digest, status)
            SELECT :source, {self._id}, {self._digest}, 'published' FROM {self._table}
            WHERE {self._id} {IN_IDS} ON CONFLICT DO UPDATE SET digest = excluded.digest
        """
        conn.execute(sql, self._for(self._continuity.witnesses(conn)))

    def prepare(self, acks: list[Ack], failures: list[Failure]) -> list[Write]:
        states = self._state_writes(acks, failures)
        failed = [failure.row.id for failure in failures]

        def write(conn: apsw.Connection) -> None:
            for sql, values in states:
                conn.execute(sql, values)
            if failed:
                self._save(conn, failed)
            self._advance(conn)

        return [write]

    def discard(self, conn: apsw.Connection, ids: list[int]) -> None:
        super().discard(conn, ids)
        self._advance(conn)

    def _save(self, conn: apsw.Connection, ids: list[int]) -> None:
        """Copy failed rows into their state rows, so that the application need not keep them."""
        copies = ", ".join(f"{name} = row.{name}" for name in SAVED_COLUMNS)
        sql = f"""
            UPDATE {STATE} AS n SET saved = 1, {copies}
            FROM (SELECT id, token, {", ".join(SAVED_COLUMNS)} FROM ({self._live})
                  WHERE id {IN_IDS} AND coalesce(octet_length(body), 0)
                      + coalesce(octet_length(headers), 0) <= {_LARGEST_COPY_BYTES}) AS row
            WHERE n.source = :source AND n.id = row.id AND {_UNSETTLED} AND NOT n.saved
              AND n.digest = CAST(row.token AS TEXT)
        """
        conn.execute(sql, self._for(ids))

    def _advance(self, conn: apsw.Connection) -> None:
        id_, values = self._id, {"source": self._number}
        untracked = f"""
            FROM {self._with_state}
            WHERE {id_} > {self._cursor} AND n.id IS NULL AND {self._says("pending")}
        """
        # These get no digest: a call into Python for each would hold the write lock for long.
        track_lagging = f"""
            INSERT INTO {STATE} (source, id, digest, generation, status)
            SELECT :source, {id_}, '', {self._setting("generation", 0)}, 'pending' {untracked}
            AND {id_} < {self._last_state} - {_LONGEST_LAG} ORDER BY {id_} LIMIT {_SAVED_AT_ONCE}
        """
        move_cursor = f"""
            UPDATE main.relay_sources SET cursor = max(cursor, coalesce((
                SELECT max(id) FROM {STATE} WHERE source = :source
                AND id < coalesce((SELECT {id_} {untracked} ORDER BY {id_} LIMIT 1), 9e999)
            ), cursor))
            WHERE id = :source
        """
        conn.execute(track_lagging, values)
        conn.execute(move_cursor, values)

    def deletable_through(self, conn: apsw.Connection) -> int:
        through, last_id = conn.execute(f"SELECT {self._cursor}, {self._last_id}").get
        needed = [
            conn.execute(
                f"SELECT n.id FROM {STATE} AS n INDEXED BY relay_source_rows_{status}"
                f" CROSS JOIN {self._table} ON {self._its_state}"
                f" WHERE n.status = '{status}' AND NOT n.saved ORDER BY n.id LIMIT 1"
            ).get
            for status in ("pending", "dead")
        ]
        # Without AUTOINCREMENT, deleting the last row would have its id used again.
        needed.append(last_id if self.next_id(conn) is None else None)
        through = min([through, *(id_ - 1 for id_ in needed if id_ is not None)])
        return int(through) if through > START else 0
