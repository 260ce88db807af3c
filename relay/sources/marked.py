"""A foreign table that has a column to say which rows are published."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import apsw

from relay.errors import IllegalTransition
from relay.logs import Alarm
from relay.outbox.outcomes import layers
from relay.outbox.row import MAX_ERROR_CHARS, Ack, Failure, Row
from relay.outbox.source import Write
from relay.outbox.view import id_list
from relay.schema.ddl import literal
from relay.sources.base import ForeignSource
from relay.sources.functions import digest
from relay.sources.marks import Attempt, Marks, attempt
from relay.sources.projection import Projection
from relay.sources.registry import Change, Registration
from relay.sources.terms import DIGEST_CHARS, Terms
from relay.sqlite.steps import Plan
from relay.text import counted

#: How the error starts in the state row of a row whose mark the table refused.
_REFUSED = "the table refused the relay's mark"

# A status that the table cannot spell, or refused, is in the state row until the row changes.
_IS_OVERRULED = """iif(
    n.status = 'discarded' OR n.status = 'dead' AND ({cannot_spell_dead} OR {is_refused}),
    n.digest = {digest}, 0)"""

# A published row that could not be marked is set aside just as a discarded one is.
_STATUS = """CASE
    WHEN {says_published} THEN 'published'
    WHEN {says_discarded} THEN 'discarded'
    WHEN {is_overruled} THEN iif(n.published_at_ms IS NULL, n.status, 'published')
    WHEN {says_pending} THEN 'pending'
    WHEN {says_dead} THEN 'dead'
    ELSE 'other' END"""

# A state row has the milliseconds, by which a row is told from a stream made again.
_TIME = "iif({column} IS NULL, iif({is_refused}, n.{name}, NULL), coalesce(n.{name}, {time}))"

_FROM_OVERRULED = """
FROM relay_source_rows AS n INDEXED BY relay_source_rows_dead CROSS JOIN {table} ON {its_row}
WHERE (n.status = 'dead' OR n.status = 'discarded') AND {says_pending} AND {is_overruled}
"""

# The token of a small row is its material, so that marking it takes no second digest.
_TOKEN = """(
    SELECT CAST(iif(length(material) <= 1024, concat('=', material), {if_large}) AS BLOB)
    FROM (SELECT {material} AS material))"""

# Most of a backlog is past every state row, where there is none to look for.
_FROM_TRIED = """
FROM {with_state} WHERE {id} <= min(:through, {last_state})
AND {says_pending} AND NOT {is_overruled}
"""
_FROM_UNTRIED_AFTER = """
FROM {table} WHERE {id} > max(:after, coalesce({last_state}, :after)) AND {says_pending}
"""

_IS_HISTORY = """NOT EXISTS (
    SELECT 1 FROM {table} WHERE {its_row} AND ({says_pending} OR {says_dead}))"""

# Such a state row's id is about to be used again, perhaps for a row that is just the same.
_IS_ORPHAN = """
source = {source} AND (status = 'dead' OR status = 'discarded')
AND id > coalesce({last_id}, -9e999) AND id < ''
"""
_ANY_ORPHAN = """
SELECT 1 FROM relay_source_rows INDEXED BY relay_source_rows_dead WHERE {is_orphan} LIMIT 1
"""
_RELEASE_ORPHANS = """
UPDATE main.relay_source_rows INDEXED BY relay_source_rows_dead SET status = 'gone'
WHERE {is_orphan}
"""

_SAVE_REFUSAL = """
UPDATE main.relay_source_rows
SET status = iif(status = 'published', 'discarded', status),
    last_error = substr(:error || iif(status = 'published', '', '; ' || last_error), 1, :most)
WHERE source = {source} AND id = (SELECT {state_id} FROM {table} WHERE {id} = :id)
"""

_UNMARKED = """
SELECT count(*), min({id}), CAST(n.last_error AS BLOB) {from_overruled}
AND n.published_at_ms IS NOT NULL
"""

_RESTAMP = """
UPDATE main.relay_source_rows AS n INDEXED BY relay_source_rows_dead
SET digest = coalesce((SELECT {digest} FROM {table} WHERE {its_row}), digest)
WHERE source = {source} AND (status = 'dead' OR status = 'discarded')
"""

# Numbers sort before text, so these are the state rows that go by rowid.
_BY_ROWID = "SELECT id FROM relay_source_rows WHERE source = {source} AND id < '' LIMIT 1000"
_MOVE_TO_KEYS = """
UPDATE OR REPLACE main.relay_source_rows AS n SET id = {state_id} FROM {table}
WHERE n.source = {source} AND n.id {in_ids} AND {id} = n.id AND n.digest = {digest};

DELETE FROM main.relay_source_rows WHERE source = {source} AND id {in_ids}
"""


class MarkedTable(ForeignSource):
    stride = 20_000

    def __init__(
        self, conn: apsw.Connection, projection: Projection, registration: Registration
    ) -> None:
        terms = Terms(projection, registration)
        # Until `key_state_rows` has run, the state rows that are there say which way to look.
        by_key = projection.is_keyed_apart and not conn.execute(terms.fill(_BY_ROWID)).fetchall()
        if by_key:
            terms.keep_state_by(projection.table.key)
        super().__init__(projection, terms)
        if by_key:
            terms.define(
                outcome_state_id="coalesce((SELECT {state_id} FROM {table}"
                " WHERE {id} = outcome.id), '[]')"
            )
        terms.define(
            is_spent="(n.status {spent} AND {says_pending})",
            generation="'-' || nullif(n.generation + {is_spent}, 0)",
            token="iif(n.id IS NULL, {digest}, concat({digest}, {generation}))",
            sent_id="concat(n.digest, {generation})",
            cannot_spell_dead=str(not projection.spellings["dead"]),
            is_refused=f"n.last_error GLOB {literal(_REFUSED + '*')}",
            is_overruled=_IS_OVERRULED,
            from_overruled=_FROM_OVERRULED,
            is_history=_IS_HISTORY,
            is_orphan=_IS_ORPHAN,
        )
        self._marks = Marks(projection, terms)
        token = {"token": terms.fill(_TOKEN, if_large="relay_digest(material)")}
        columns = self._columns() | self._mapped() | token | {"status": terms.fill(_STATUS)}
        select = partial(terms.select, columns)
        self.rows = select("FROM {with_state}")
        self.top = terms.fill("SELECT {last_id}")
        self.pending = (select("FROM {with_state} WHERE {says_pending} AND NOT {is_overruled}"),)
        if not by_key:
            untried = self._untried_columns(terms["digest"])
            untried["token"] = terms.fill(_TOKEN, if_large=untried["token"])
            self.pages = (select(_FROM_TRIED), terms.select(untried, _FROM_UNTRIED_AFTER))
        self.dead = select("{from_overruled} AND n.status = 'dead'")
        if projection.spellings["dead"]:
            spelt = select("FROM {with_state} WHERE {says_dead} AND NOT {is_overruled}")
            self.dead += f" UNION ALL {spelt}"
        self._refusals = Alarm(_REFUSED)
        # The rows on their way were read with a column that is gone, so only an id can tell them.
        may_have_moved = projection.is_by_rowid and Change.REBUILT in registration.change
        self._trusts_ids = Change.NARROWED in registration.change and not may_have_moved

    def _mapped(self) -> dict[str, str]:
        """What the table says for itself."""
        projection = self._projection
        templates = {
            "attempts": (projection.mapping.attempts, "coalesce({column}, 0)"),
            "last_error": (projection.mapping.error, "iif({is_refused}, n.last_error, {column})"),
            "published_at_ms": (projection.mapping.published_at, _TIME),
            "failed_at_ms": (projection.mapping.failed_at, _TIME),
        }
        return {
            name: self._sql(
                template,
                name=name,
                column=projection.table.column(column).sql,
                time=projection.read_time(column),
            )
            for name, (column, template) in templates.items()
            if column
        }

    def is_continuous(self, conn: apsw.Connection) -> bool:
        return not conn.execute(self._sql(_ANY_ORPHAN)).get

    def rewind(self, conn: apsw.Connection) -> None:
        conn.execute(self._sql(_RELEASE_ORPHANS))

    def carry_over(self, conn: apsw.Connection, change: Change) -> None:
        if self._has_other_digests(conn, change):
            conn.execute(self._sql(_RESTAMP))

    def prepare(self, acks: list[Ack], failures: list[Failure]) -> list[Write]:
        rows = [row for ack in acks for row in ack.rows] + [failure.row for failure in failures]
        row_ids = [row.id for row in rows]
        tokens = b"".join([row.token for row in sorted(rows, key=attrgetter("id"))])
        are_small = all(row.token[:1] == b"=" for row in rows)
        if_unchanged = self._state_writes(acks, failures)
        states: list[tuple[str, Any]] = []

        def try_marks(this: Attempt) -> None:
            conn = this.conn
            acked, failed, states[:] = acks, failures, if_unchanged
            if not (are_small and self._marks.are_unchanged(conn, row_ids, tokens)):
                is_unchanged = self._unchanged(conn, rows)
                acked = [kept for ack in acks if (kept := ack.only(is_unchanged)).rows]
                failed = [failure for failure in failures if is_unchanged(failure.row)]
                states[:] = self._state_writes(acked, failed)
            refused: dict[int, str] = {}
            for layer in layers(failed):
                refused |= self._marks.failed(this, layer)
            if ids := [row.id for ack in acked for row in ack.rows]:
                refused = {id_: refused[id_] for id_ in refused if id_ not in ids}
                refused |= self._marks.published(this, ids, acked[-1].at_ms)
            states.extend(self._refusal_writes(refused))

        mark = partial(attempt, work=try_marks)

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
        stored = self._marks.digests(conn, [row.id for row in rows])
        same = {
            (row.id, row.token)
            for row, read in zip(rows, self._digests(rows), strict=True)
            if row.id in stored and (self._trusts_ids or stored[row.id] == read)
        }
        return lambda row: (row.id, row.token) in same

    def _digests(self, rows: list[Row]) -> list[str]:
        # A derived message id starts with the digest, after any identity and its colon. A row that
        # cannot be sent may have none.
        if self._projection.message["message_id"] == "NULL" and all(r.message_id for r in rows):
            return [row.message_id.rpartition(b":")[2][:DIGEST_CHARS].decode() for row in rows]
        return [digest(r.token[1:]) if r.token[:1] == b"=" else r.token.decode() for r in rows]

    def _refusal_writes(self, refused: dict[int, str]) -> list[tuple[str, Any]]:
        writes = []
        for id_, reason in refused.items():
            self._refusals.report(reason, id=id_, source=self.name)
            values = {"id": id_, "error": f"{_REFUSED}: {reason}", "most": MAX_ERROR_CHARS}
            writes.append((self._sql(_SAVE_REFUSAL), values))
        return writes

    def warnings(self, conn: apsw.Connection) -> list[str]:
        count, first, error = conn.execute(self._sql(_UNMARKED)).get
        if not count:
            return super().warnings(conn)
        unmarked = (
            f"{self.name} has {counted(count, 'published row')} left unmarked, first row {first}:"
            f" {error.decode(errors='replace')}; mark or delete such rows yourself"
        )
        return [*super().warnings(conn), unmarked]

    def retry(self, conn: apsw.Connection, ids: list[int]) -> None:
        retry = super().retry

        def work(this: Attempt) -> dict[int, str]:
            retry(conn, ids)
            return self._marks.restate(this, ids, "{says_dead}", "pending")

        for id_, reason in attempt(conn, work).items():
            raise IllegalTransition(
                f"table {self._projection.table.name} refuses to have row {id_} pending: {reason};"
                " change the row, or `relay discard` it"
            )

    def discard(self, conn: apsw.Connection, ids: list[int]) -> None:
        if self._projection.spellings["discarded"]:
            was = "{says_pending} OR {says_dead}"
            ids = list(attempt(conn, lambda this: self._marks.restate(this, ids, was, "discarded")))
        super().discard(conn, ids)


def key_state_rows(
    conn: apsw.Connection, projection: Projection, registration: Registration
) -> Plan:
    """Move any state rows that go by rowid to their rows' keys."""
    terms = Terms(projection, registration)
    terms.keep_state_by(projection.table.key)

    def move(conn: apsw.Connection, ids: list[int]) -> int:
        conn.execute(terms.fill(_MOVE_TO_KEYS), id_list(ids))
        return len(ids)

    while ids := [id_ for (id_,) in conn.execute(terms.fill(_BY_ROWID))]:
        yield partial(move, ids=ids)
