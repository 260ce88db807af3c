"""A foreign table that has a column to say which rows are published."""

from collections.abc import Callable
from typing import Any

import apsw
from msgspec import json

from relay.errors import ConfigError
from relay.outbox.foreign.base import SPENT, STATE, ForeignSource, select
from relay.outbox.foreign.functions import digest
from relay.outbox.foreign.projection import Projection
from relay.outbox.foreign.registry import Registration
from relay.outbox.foreign.table import literal, quoted
from relay.outbox.outcomes import failures_json, layers
from relay.outbox.row import Ack, Failure, Row
from relay.outbox.source import Write
from relay.outbox.view import IN_IDS, id_list

_GIVEN_UP = f"{STATE} AS n INDEXED BY relay_source_rows_dead"


class MarkedTable(ForeignSource):
    stride = 20_000

    def __init__(self, projection: Projection, registration: Registration) -> None:
        super().__init__(projection, registration)
        says = self._says
        # A status that the table cannot spell is in the state row, while the row stays the same.
        unspelt = ", ".join(f"'{s}'" for s in ("dead", "discarded") if not self._spellings[s])
        tracked = f"iif(n.status IN ({unspelt}), n.digest = {self._digest}, 0)"
        spent = f"{says('pending')} AND n.status {SPENT}"
        columns = self._columns(spent, f"n.generation + ({spent})") | self._mapped()
        columns["status"] = f"""CASE
            WHEN {says("published")} THEN 'published' WHEN {says("discarded")} THEN 'discarded'
            WHEN {tracked} THEN n.status
            WHEN {says("pending")} THEN 'pending' WHEN {says("dead")} THEN 'dead'
            ELSE 'other' END"""
        self.rows = select(columns, self._with_state)
        self.top = f"SELECT {self._last_id}"
        self.pending = (f"{self.rows} WHERE {says('pending')} AND NOT {tracked}",)
        self.dead = f"{self.rows} WHERE {says('dead')} AND NOT {tracked}"
        if not self._spellings["dead"]:
            joined = f"{_GIVEN_UP} CROSS JOIN {self._table} ON {self._its_state}"
            self.dead = select(
                columns, f"{joined} WHERE n.status = 'dead' AND {says('pending')} AND {tracked}"
            )
        self._is_history = f"""NOT EXISTS (
            SELECT 1 FROM {self._table} WHERE {self._id} = n.id
            AND ({says("pending")} OR {says("dead")}))"""
        # Such a state row's id is about to be used again, perhaps for a row that is just the same.
        self._orphaned = f"""
            source = {self._number} AND (status = 'dead' OR status = 'discarded')
            AND id > coalesce({self._last_id}, -9e999)"""

    def is_continuous(self, conn: apsw.Connection) -> bool:
        return not conn.execute(f"SELECT 1 FROM {_GIVEN_UP} WHERE {self._orphaned} LIMIT 1").get

    def rewind(self, conn: apsw.Connection) -> None:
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
                # A state row has the milliseconds, by which a row is told from a stream made again.
                columns[name] = f"coalesce(n.{name}, {projection.read_time(column)})"
                columns[name] = (
                    f"iif({projection.table.column(column).sql} IS NULL, NULL, {columns[name]})"
                )
        return columns

    def prepare(self, acks: list[Ack], failures: list[Failure]) -> list[Write]:
        states: list[tuple[str, Any]] = []
        sent = [row for ack in acks for row in ack.rows]

        def mark(conn: apsw.Connection) -> None:
            unchanged = self._unchanged(conn, [*sent, *(failure.row for failure in failures)])
            acked = [kept for ack in acks if (kept := ack.only(unchanged)).rows]
            failed = [failure for failure in failures if unchanged(failure.row)]
            try:
                for layer in layers(failed):
                    self._mark_failed(conn, layer)
                if acked:
                    self._mark(conn, acked)
            except (apsw.ConstraintError, apsw.SQLError) as error:
                raise ConfigError(
                    f"table {self._projection.table.name} refused an outcome: {error};"
                    f" check the spellings of source {self.name} against its constraints"
                ) from None
            states[:] = self._state_writes(acked, failed)

        def save_state(conn: apsw.Connection) -> None:
            for sql, values in states:
                conn.execute(sql, values)

        def both(conn: apsw.Connection) -> None:
            mark(conn)
            save_state(conn)

        # A commit of two files is not atomic, and a published state row of a row that is still
        # pending would pass for a reused id.
        return [both] if len(self.schemas) == 1 else [mark, save_state]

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

    def _mark(self, conn: apsw.Connection, acks: list[Ack]) -> None:
        changes = self._set(status=self._spelt("published"), published_at=":at_ms")
        ids = id_list([row.id for ack in acks for row in ack.rows])
        values: dict[str, Any] = {**ids, "at_ms": acks[-1].at_ms}
        conn.execute(f"UPDATE {self._table} SET {changes} WHERE {self._id} {IN_IDS}", values)

    def _mark_failed(self, conn: apsw.Connection, failures: list[Failure]) -> None:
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
                (failures_json(failures),),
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
