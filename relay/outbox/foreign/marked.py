"""A foreign table that has a column to say which rows are published."""

from collections.abc import Callable
from typing import Any

import apsw
from msgspec import json

from relay.errors import ConfigError
from relay.outbox.foreign.base import NOTES, SPENT, ForeignSource, select
from relay.outbox.foreign.functions import digest
from relay.outbox.foreign.projection import Projection
from relay.outbox.foreign.registry import Registration
from relay.outbox.foreign.table import literal, quoted
from relay.outbox.outcomes import layers, setbacks_json
from relay.outbox.row import Row, Setback
from relay.outbox.source import IN_IDS, Write, id_list

_GIVEN_UP = f"{NOTES} AS n INDEXED BY relay_source_rows_dead"


class MarkedTable(ForeignSource):
    stride = 20_000

    def __init__(self, projection: Projection, registration: Registration) -> None:
        super().__init__(projection, registration)
        says = self._says
        # What the table has no spelling for, a note says, for as long as the row stays the same.
        unspelt = ", ".join(f"'{s}'" for s in ("dead", "discarded") if not self._spellings[s])
        noted = f"iif(n.status IN ({unspelt}), n.digest = {self._digest}, 0)"
        spent = f"{says('pending')} AND n.status {SPENT}"
        columns = self._columns(spent, f"n.generation + ({spent})") | self._mapped()
        columns["status"] = f"""CASE
            WHEN {says("published")} THEN 'published' WHEN {says("discarded")} THEN 'discarded'
            WHEN {noted} THEN n.status
            WHEN {says("pending")} THEN 'pending' WHEN {says("dead")} THEN 'dead'
            ELSE 'other' END"""
        self.rows = select(columns, self._with_notes)
        self.top = f"SELECT {self._last_id}"
        self.pending = (f"{self.rows} WHERE {says('pending')} AND NOT {noted}",)
        self.dead = f"{self.rows} WHERE {says('dead')} AND NOT {noted}"
        if not self._spellings["dead"]:
            joined = f"{_GIVEN_UP} CROSS JOIN {self._table} ON {self._its_note}"
            self.dead = select(
                columns, f"{joined} WHERE n.status = 'dead' AND {says('pending')} AND {noted}"
            )
        self._is_history = f"""NOT EXISTS (
            SELECT 1 FROM {self._table} WHERE {self._id} = n.id
            AND ({says("pending")} OR {says("dead")}))"""
        # The id of such a note is about to be used again, perhaps for a row that is just the same.
        self._orphaned = f"""
            source = {self._number} AND (status = 'dead' OR status = 'discarded')
            AND id > coalesce({self._last_id}, -9e999)"""

    def is_continuous(self, conn: apsw.Connection) -> bool:
        return not conn.execute(f"SELECT 1 FROM {_GIVEN_UP} WHERE {self._orphaned} LIMIT 1").get

    def begin(self, conn: apsw.Connection) -> None:
        conn.execute(f"UPDATE {_GIVEN_UP} SET status = 'gone' WHERE {self._orphaned}")

    def _mapped(self) -> dict[str, str]:
        """What the table says for itself."""
        projection, mapping = self._projection, self._projection.mapping
        columns = {}
        if mapping.attempts:
            columns["attempts"] = f"coalesce({projection.table.column(mapping.attempts).sql}, 0)"
        if mapping.error:
            columns["last_error"] = projection.table.column(mapping.error).sql
        for name, column in (
            ("published_at_ms", mapping.published_at),
            ("failed_at_ms", mapping.failed_at),
        ):
            if column:
                # A note has the milliseconds, by which a row is told from a stream made again.
                columns[name] = f"coalesce(n.{name}, {projection.read_time(column)})"
                columns[name] = (
                    f"iif({projection.table.column(column).sql} IS NULL, NULL, {columns[name]})"
                )
        return columns

    def prepare(self, sent: list[Row], setbacks: list[Setback]) -> list[Write]:
        notes: list[tuple[str, Any]] = []

        def mark(conn: apsw.Connection) -> None:
            unchanged = self._unchanged(conn, [*sent, *(setback.row for setback in setbacks)])
            acked = list(filter(unchanged, sent))
            failed = [setback for setback in setbacks if unchanged(setback.row)]
            try:
                for layer in layers(failed):
                    self._set_back(conn, layer)
                if acked:
                    self._mark(conn, acked)
            except (apsw.ConstraintError, apsw.SQLError) as error:
                raise ConfigError(
                    f"table {self._projection.table.name} refused an outcome: {error};"
                    f" check the spellings of source {self.name} against its constraints"
                ) from None
            notes[:] = self._notes_of(acked, failed)

        def note(conn: apsw.Connection) -> None:
            for sql, values in notes:
                conn.execute(sql, values)

        def both(conn: apsw.Connection) -> None:
            mark(conn)
            note(conn)

        # A commit of two files is not atomic, and a published note on a row that is still pending
        # would pass for a reused id.
        return [both] if len(self.schemas) == 1 else [mark, note]

    def _unchanged(self, conn: apsw.Connection, rows: list[Row]) -> Callable[[Row], bool]:
        # One result and no call into Python for each row: either would wait for the interpreter
        # thousands of times, with the write lock held.
        sql = f"""
            SELECT json_group_array(json_array({self._id}, hex({self._material})))
            FROM {self._table} WHERE {self._id} {IN_IDS} AND +{self._says("pending")}
        """
        stored = json.decode(conn.execute(sql, id_list([row.id for row in rows])).get)
        tokens = {id_: digest(bytes.fromhex(material)).encode() for id_, material in stored}
        return lambda row: tokens.get(row.id) == row.token

    def _mark(self, conn: apsw.Connection, rows: list[Row]) -> None:
        changes = self._set(status=self._spelt("published"), published_at=":at_ms")
        values: dict[str, Any] = {
            **id_list([row.id for row in rows]),
            "at_ms": rows[-1].acked_at_ms,
        }
        conn.execute(f"UPDATE {self._table} SET {changes} WHERE {self._id} {IN_IDS}", values)

    def _set_back(self, conn: apsw.Connection, setbacks: list[Setback]) -> None:
        dead = self._spelt("dead")
        if changes := self._set(
            status=dead and f"iif(outcome.value ->> 5 IS NULL, {dead}, {{old}})",
            attempts="coalesce({old}, 0) + 1",
            error="outcome.value ->> 3",
            failed_at="outcome.value ->> 4",
        ):
            conn.execute(
                f"UPDATE {self._table} SET {changes} FROM (SELECT value FROM json_each(?))"
                f" AS outcome WHERE {self._id} = outcome.value ->> 0",
                (setbacks_json(setbacks),),
            )

    def retry(self, conn: apsw.Connection, ids: list[int]) -> None:
        super().retry(conn, ids)
        if self._spellings["dead"]:
            self._restate(conn, ids, self._says("dead"), "pending")

    def discard(self, conn: apsw.Connection, ids: list[int]) -> None:
        if self._spellings["discarded"]:
            self._restate(
                conn, ids, f"({self._says('pending')} OR {self._says('dead')})", "discarded"
            )
        else:
            super().discard(conn, ids)

    def _restate(self, conn: apsw.Connection, ids: list[int], was: str, status: str) -> None:
        changes = self._set(status=self._spelt(status))
        sql = f"UPDATE {self._table} SET {changes} WHERE {self._id} {IN_IDS} AND {was}"
        conn.execute(sql, id_list(ids))

    def _spelt(self, status: str) -> str | None:
        return literal(self._spellings[status][0]) if self._spellings[status] else None

    def _set(self, **values: str | None) -> str:
        """Assignments to those of the columns that are mapped. Times are given in milliseconds."""
        changes = []
        for purpose, value in values.items():
            if value and (name := getattr(self._projection.mapping, purpose)):
                column = self._projection.table.column(name)
                if purpose.endswith("_at"):
                    value = self._projection.write_time(name, value)
                head, old, tail = value.rpartition("{old}")
                changes.append(f"{quoted(column.name)} = {head}{old and column.sql}{tail}")
        return ", ".join(changes)
