"""Writing outcomes in a table's own columns, where its constraints and triggers may refuse some."""

import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import apsw

from relay.errors import ConfigError
from relay.outbox.outcomes import failures_json
from relay.outbox.row import Failure
from relay.outbox.view import id_list
from relay.schema.ddl import literal, quoted
from relay.sources.functions import digest
from relay.sources.projection import Projection
from relay.sources.terms import Terms

T = TypeVar("T")

#: Updates those rows, or raises.
Update = Callable[[list[int]], None]

# What a constraint, or a statement in a trigger, can raise because of one row's values.
_REFUSALS = (apsw.ConstraintError, apsw.SQLError, apsw.MismatchError, apsw.TooBigError)

# One value, and no call into Python for each row: either would wait for the interpreter thousands
# of times, with the write lock held.
_MATERIALS = """
SELECT CAST(group_concat(concat({id}, :separator, {material}), :separator) AS BLOB)
FROM {table} WHERE {id} {in_ids} AND +{says_pending}
"""

_TOKENS_IF_SMALL = """
SELECT CAST(group_concat(concat('=', {material}), '') AS BLOB)
FROM {table} WHERE {id} {in_ids} AND +{says_pending}
"""

_WHICH = "SELECT {id} FROM {table} WHERE {id} {in_ids} AND ({was})"

_MARK = "{update} {table} SET {changes} WHERE {id} {in_ids}"

_MARK_FAILED = """
{update} {table} SET {changes}
FROM (SELECT value FROM json_each(?)) AS outcome WHERE {id} = outcome.value ->> 0
"""

_HAS_PUBLISHED = "SELECT 1 FROM {table} WHERE {says_published} LIMIT 1"


class _RolledBack(Exception):
    pass


class Attempt:
    """The updates of one write transaction.

    A refusal by ROLLBACK takes the transaction with it. So the search for the rows at fault goes on
    in another, and then the work starts again without them.
    """

    def __init__(self, conn: apsw.Connection) -> None:
        self.conn = conn
        self._rollbacks = 0
        #: By purpose, the refusals that were found before the work started again.
        self._known: dict[str, dict[int, str]] = {}

    def update(self, purpose: str, ids: list[int], update: Update) -> dict[int, str]:
        """Returns the table's reason for each row that it refused."""
        known, rollbacks = self._known.setdefault(purpose, {}), self._rollbacks
        refused = self._search([id_ for id_ in ids if id_ not in known], update)
        if self._rollbacks > rollbacks:
            known |= refused
            raise _RolledBack
        return refused | {id_: known[id_] for id_ in known.keys() & ids}

    def _search(self, ids: list[int], update: Update) -> dict[int, str]:
        """Update the rows together, and halve a group that fails to find the rows at fault."""
        rollbacks = self._rollbacks
        if not ids or (reason := self._try(ids, update)) is None:
            return {}
        # A trigger that calls a function of the application's fails even with no row to update.
        if len(ids) == 1 or self._try([], update) is not None:
            return dict.fromkeys(ids, reason)
        half = len(ids) // 2
        refused = self._search(ids[:half], update) | self._search(ids[half:], update)
        # Starting again with no row left out would never end.
        return refused or (dict.fromkeys(ids, reason) if self._rollbacks > rollbacks else {})

    def _try(self, ids: list[int], update: Update) -> str | None:
        conn = self.conn
        conn.execute("SAVEPOINT relay_mark")
        try:
            update(ids)
        except _REFUSALS as error:
            if conn.in_transaction:
                conn.execute("ROLLBACK TO relay_mark; RELEASE relay_mark")
            else:
                self._rollbacks += 1
                conn.execute("BEGIN IMMEDIATE")
            return str(error)
        conn.execute("RELEASE relay_mark")
        return None


def attempt(conn: apsw.Connection, work: Callable[[Attempt], T]) -> T:
    """Call it before any other write of a transaction, which it may replace with a new one."""
    this = Attempt(conn)
    while True:
        with suppress(_RolledBack):
            return work(this)
        conn.execute("ROLLBACK; BEGIN IMMEDIATE")


class Marks:
    def __init__(self, projection: Projection, terms: Terms) -> None:
        self._projection = projection
        self._sql = terms.fill
        # A constraint's own REPLACE would delete the other row. OR ABORT is not for every table,
        # because it also overrides the OR IGNORE of the statements in triggers.
        replaces = re.search(r"\bCONFLICT\s+REPLACE\b", projection.table.definition, re.IGNORECASE)
        terms.define(update="UPDATE OR ABORT" if replaces else "UPDATE")
        mapping, table = projection.mapping, projection.table
        says = [table.column(name) for name in (mapping.status, mapping.published_at) if name]
        self._may_be_undone = bool(table.touched_by_updating(says) & {each.name for each in says})

    def are_unchanged(self, conn: apsw.Connection, ids: list[int], tokens: bytes) -> bool:
        """Whether all of these small rows are pending, and have those tokens in order of id."""
        return bool(conn.execute(self._sql(_TOKENS_IF_SMALL), id_list(ids)).get == tokens)

    def digests(self, conn: apsw.Connection, ids: list[int]) -> dict[int, str]:
        """Of those of the rows that are pending."""
        separator = secrets.token_hex(8)
        joined = conn.execute(self._sql(_MATERIALS), {**id_list(ids), "separator": separator}).get
        parts = joined.split(separator.encode()) if joined else []
        return dict(zip(map(int, parts[::2]), map(digest, parts[1::2]), strict=True))

    def published(self, attempt: Attempt, ids: list[int], at_ms: int) -> dict[int, str]:
        """Returns the table's reason for each row that it would not let be marked."""
        changes = self._set(status=self._spelt("published"), published_at=":at_ms")
        conn, sql = attempt.conn, self._sql(_MARK, changes=changes)

        def update(some: list[int]) -> None:
            _change(conn, sql, {**id_list(some), "at_ms": at_ms}, len(some))
            if self._may_be_undone and self._which(conn, some, "{says_pending}"):
                raise apsw.ConstraintError("a trigger makes the row pending again")

        refused = attempt.update("published", ids, update)
        checks = [reason for reason in refused.values() if reason.startswith("CHECK")]
        if checks and not conn.execute(self._sql(_HAS_PUBLISHED)).get:
            raise ConfigError(
                f"table {self._projection.table.name} refused an outcome: {checks[0]}; check the"
                f" spellings of source {self._projection.mapping.name} against its constraints"
            )
        return refused

    def failed(self, attempt: Attempt, failures: list[Failure]) -> dict[int, str]:
        """The same for failures, of which no two are of one row."""
        dead = self._spelt("dead")
        changes = self._set(
            status=dead and f"iif(outcome.value ->> 5 IS NULL, {dead}, {{old}})",
            attempts="coalesce({old}, 0) + 1",
            error="outcome.value ->> 3",
            failed_at="outcome.value ->> 4",
        )
        sql = self._sql(_MARK_FAILED, changes=changes)
        by_id = {failure.row.id: failure for failure in failures} if changes else {}

        def update(some: list[int]) -> None:
            _change(attempt.conn, sql, (failures_json([by_id[id_] for id_ in some]),), len(some))

        return attempt.update("failed", list(by_id), update)

    def restate(self, attempt: Attempt, ids: list[int], was: str, status: str) -> dict[int, str]:
        """The same for an operator's change, of those rows for which the template `was` holds."""
        conn, sql = attempt.conn, self._sql(_MARK, changes=self._set(status=self._spelt(status)))
        found = self._which(conn, ids, was)
        return attempt.update(
            status, found, lambda some: _change(conn, sql, id_list(some), len(some))
        )

    def _which(self, conn: apsw.Connection, ids: list[int], was: str) -> list[int]:
        return [id_ for (id_,) in conn.execute(self._sql(_WHICH, was=self._sql(was)), id_list(ids))]

    def _spelt(self, status: str) -> str | None:
        spellings = self._projection.spellings[status]
        return literal(spellings[0]) if spellings else None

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


def _change(conn: apsw.Connection, sql: str, values: Any, rows: int) -> None:
    conn.execute(sql, values)
    if conn.changes() < rows:
        raise apsw.ConstraintError("a trigger or an ON CONFLICT clause ignores it")
