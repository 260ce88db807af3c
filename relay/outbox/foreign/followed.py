"""A foreign table that is only read. A cursor and the notes say what has become of its rows.

Every row up to the cursor is finished, or has a note that holds a copy of it. Each note has its
row's digest, by which a restored table, or an id that is used again, is noticed.
"""

import json

import apsw

from relay.clock import now_ms
from relay.outbox.foreign.base import NOTED_COLUMNS, NOTES, ForeignSource, select
from relay.outbox.foreign.projection import Projection
from relay.outbox.foreign.registry import Registration
from relay.outbox.row import HUGE_BYTES, Row, Setback
from relay.outbox.source import IN_IDS, START, Write

_SAVED_COLUMNS = (
    "message_id",
    "subject",
    "key",
    "headers",
    "body",
    "created_at_ms",
    "deliver_at_ms",
)
_UNSETTLED = "n.status IN ('pending', 'dead')"

# A row that waits while this many later ones finish is saved, so that the cursor can go on.
_LONGEST_LAG = 20_000
_SAVED_AT_ONCE = 2048
# Rows can be alike by chance, so it takes this many to prove that the table is the same below.
_MATCHES_FOR_PROOF = 100

# A saved row that is no longer in the table was committed all the same, so it still has to go.
_RESCUE = f"""
INSERT INTO main.relay_outbox (status, attempts, last_error, {", ".join(_SAVED_COLUMNS)})
SELECT status, attempts, last_error, {", ".join(_SAVED_COLUMNS)} FROM {NOTES} AS n
WHERE source = :source AND id > :last_old AND saved AND {_UNSETTLED} ORDER BY id
"""

_FORGET = f"""
UPDATE {NOTES} SET status = 'gone', saved = 0, body = NULL, failed_at_ms = :now_ms
WHERE source = :source AND id > :last_old AND status <> 'gone'
"""

_REWIND = "UPDATE main.relay_sources SET cursor = min(cursor, :last_old) WHERE id = :source"


class FollowedTable(ForeignSource):
    def __init__(self, projection: Projection, registration: Registration) -> None:
        super().__init__(projection, registration)
        id_, number, says = self._id, self._number, self._says
        self._cursor = cursor = f"(SELECT cursor FROM main.relay_sources WHERE id = {number})"
        self._unnoted = unnoted = "coalesce(n.status, 'gone') = 'gone'"
        live = self._columns(spent="n.status = 'gone'")
        live["status"] = f"""CASE WHEN NOT {unnoted} THEN n.status
            WHEN {says("pending")} AND {id_} > {cursor} THEN 'pending'
            WHEN {says("dead")} OR {says("discarded")} THEN 'discarded' ELSE 'published' END"""
        # The table's row counts for as long as it exists, so that a mended mapping applies to it.
        either = {
            **live,
            **{name: f"iif({id_} IS NULL, n.{name}, {live[name]})" for name in _SAVED_COLUMNS},
            **{name: f"n.{name}" for name in ("id", "status", *NOTED_COLUMNS)},
            "token": f"iif({id_} IS NULL, CAST(n.digest AS BLOB), {live['token']})",
        }
        noted = select(
            either,
            f"{NOTES} AS n LEFT JOIN {self._table} ON {id_} = n.id"
            f" WHERE n.source = {number} AND ({id_} IS NOT NULL OR n.saved)",
        )
        self._live = select(live, self._with_notes)
        self.rows = f"{self._live} UNION ALL {noted} AND {id_} IS NULL AND {_UNSETTLED}"
        self.pending = (
            f"{noted} AND n.status = 'pending' AND n.id <= {cursor}",
            f"{self._live} WHERE {id_} > {cursor}"
            f" AND iif({unnoted}, {says('pending')}, n.status = 'pending')",
        )
        self.dead = f"{noted} AND n.status = 'dead'"
        self._last_id = f"(SELECT max({id_}) FROM {self._table} WHERE {id_} <= 9e18)"
        self._last_note = (
            f"(SELECT max(id) FROM {NOTES} WHERE source = {number} AND status <> 'gone')"
        )
        self.top = f"SELECT max(coalesce({self._last_id}, {cursor}), {cursor})"
        self._is_history = f"(n.status = 'gone' OR n.id < {cursor} AND NOT {_UNSETTLED})"

    def prepare(self, sent: list[Row], setbacks: list[Setback]) -> Write:
        notes = self._notes_of(sent, setbacks)
        failed = [setback.row.id for setback in setbacks]

        def write(conn: apsw.Connection) -> None:
            for sql, values in notes:
                conn.execute(sql, values)
            if failed:
                self._save(conn, failed)
            self._advance(conn)

        return write

    def discard(self, conn: apsw.Connection, ids: list[int]) -> None:
        super().discard(conn, ids)
        self._advance(conn)

    def _save(self, conn: apsw.Connection, ids: list[int]) -> None:
        """Copy unsettled rows into their notes. A huge one stays in the table alone."""
        names = ", ".join(_SAVED_COLUMNS)
        copies = ", ".join(f"{name} = row.{name}" for name in _SAVED_COLUMNS)
        sql = f"""
            UPDATE {NOTES} AS n SET saved = 1, {copies}
            FROM (SELECT id, token, {names} FROM ({self._live})
                  WHERE id {IN_IDS} AND coalesce(octet_length(body), 0) <= {HUGE_BYTES}) AS row
            WHERE n.source = :source AND n.id = row.id AND {_UNSETTLED} AND NOT n.saved
              AND n.digest = CAST(row.token AS TEXT)
        """
        conn.execute(sql, self._for(ids))

    def _advance(self, conn: apsw.Connection) -> None:
        id_ = self._id
        blockers = f"""
            SELECT {id_} AS id FROM {self._with_notes} WHERE {id_} > {self._cursor}
            AND iif({self._unnoted}, {self._says("pending")}, {_UNSETTLED} AND NOT n.saved)
        """
        lagging = f"{blockers} AND {id_} < {self._last_note} - ? ORDER BY {id_} LIMIT ?"
        listed = f"SELECT json_group_array(id) FROM ({lagging})"
        if ids := json.loads(conn.execute(listed, (_LONGEST_LAG, _SAVED_AT_ONCE)).get):
            self._note(conn, ids, "pending")
            self._save(conn, ids)
        conn.execute(
            f"""UPDATE main.relay_sources SET cursor = max(cursor, coalesce((
                SELECT max(id) FROM {NOTES} WHERE source = :source AND status <> 'gone'
                AND id < coalesce(({blockers} ORDER BY {id_} LIMIT 1), 9e999)), cursor))
            WHERE id = :source""",
            {"source": self._number},
        )

    def _note(self, conn: apsw.Connection, ids: list[int], status: str) -> None:
        conn.execute(
            f"""INSERT INTO {NOTES} (source, id, digest, status)
            SELECT :source, {self._id}, {self._digest}, '{status}' FROM {self._table}
            WHERE {self._id} {IN_IDS}
            ON CONFLICT DO UPDATE SET digest = excluded.digest,
                generation = generation + (status = 'gone'),
                status = iif(status = 'gone', excluded.status, status)""",
            self._for(ids),
        )

    def deletable_through(self, conn: apsw.Connection) -> int:
        cursor, last_id = conn.execute(f"SELECT {self._cursor}, {self._last_id}").get
        if last_id is not None and self._next_id(conn) is None:
            # Without AUTOINCREMENT, deleting the last row would have its id used again.
            cursor = min(cursor, last_id - 1)
        return int(cursor) if cursor > START else 0

    def _next_id(self, conn: apsw.Connection) -> int | None:
        table = self._projection.table
        if not conn.table_exists(table.schema, "sqlite_sequence"):
            return None
        sql = f"SELECT max(seq) + 1 FROM {table.schema}.sqlite_sequence WHERE name = ?"
        next_id: int | None = conn.execute(sql, (table.name,)).get
        return next_id

    # Continuity.

    def trust(self, conn: apsw.Connection) -> None:
        """Take the table as it stands for the one that the cursor was in."""
        cursor = conn.execute(f"SELECT {self._cursor}").get
        ids = [id_ for id_, _, _ in self._newest(conn, cursor, _MATCHES_FOR_PROOF)]
        noted = f"SELECT id FROM {NOTES} WHERE source = ? AND id > ? AND status <> 'gone'"
        self._note(
            conn, ids + [id_ for (id_,) in conn.execute(noted, (self._number, cursor))], "published"
        )

    def _newest(
        self, conn: apsw.Connection, through: int, limit: int
    ) -> list[tuple[int, bool, bool]]:
        """From there down, the rows that have been met: id, whether noted, whether the same."""
        id_ = self._id
        sql = f"""
            SELECT {id_}, NOT {self._unnoted}, NOT {self._unnoted} AND n.digest = {self._digest}
            FROM {self._with_notes} WHERE {id_} <= ?
            AND (NOT {self._unnoted} OR {id_} <= {self._cursor} AND {self._says("pending")})
            ORDER BY {id_} DESC LIMIT ?
        """
        return list(conn.execute(sql, (through, limit)))

    def _frontier(self, conn: apsw.Connection) -> tuple[int, int, int]:
        """The cursor, the highest id that has been met, and the highest that can be so still."""
        sql = f"SELECT {self._cursor}, {self._last_note}, {self._last_id}"
        cursor, last_note, last_id = conn.execute(sql).get
        met = max(cursor, START if last_note is None else last_note)
        if last_note is None or (last_id is not None and last_id >= last_note):
            return cursor, met, met
        # The next row will get an id above these.
        taken = max(START if last_id is None else last_id, (self._next_id(conn) or START + 1) - 1)
        return cursor, met, min(met, taken)

    def is_continuous(self, conn: apsw.Connection) -> bool:
        # A new row gets the highest id, so if any id was used again, the highest that was met was.
        cursor, met, still = self._frontier(conn)
        anchors = (self._newest(conn, through, 1) for through in {cursor, met})
        return still == met and all(same for found in anchors for _, _, same in found)

    def begin(self, conn: apsw.Connection) -> str | None:
        cursor, met, still = self._frontier(conn)
        new_ids = [self._first_new(conn, through) for through in {cursor, met}]
        last_old = min([still, *(id_ - 1 for id_ in new_ids if id_ is not None)])
        if last_old == met:
            return None
        values = {"source": self._number, "last_old": last_old, "now_ms": now_ms()}
        conn.execute(_RESCUE, values)
        conn.execute(_FORGET, values)
        conn.execute(_REWIND, values)
        return f"its ids are used again, so every row after id {max(last_old, 0)} is sent as new"

    def _first_new(self, conn: apsw.Connection, through: int) -> int | None:
        """The lowest id that has another row than the one that was met there."""
        first_new, matches, has_matched = None, 0, False
        while rows := self._newest(conn, through, 1000):
            for id_, noted, same in rows:
                # Below a row that is the same, one whose note was pruned is old too.
                if matches == _MATCHES_FOR_PROOF or (has_matched and not noted):
                    return first_new
                if same and first_new is None:
                    return None
                first_new, matches = (first_new, matches + 1) if same else (id_, 0)
                has_matched |= same
            through = rows[-1][0] - 1
        return first_new
