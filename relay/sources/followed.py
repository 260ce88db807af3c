"""A foreign table that is only read. A cursor and the state rows say what has become of its rows.

Every row up to the cursor is finished, has a state row that says that it is not, or is in a gap.
"""

from collections.abc import Sequence

import apsw

from relay.logs import log
from relay.outbox.delayed import IS_DELAYED
from relay.outbox.row import Ack, Failure
from relay.outbox.source import Write
from relay.outbox.view import START, id_list
from relay.sources.base import STATE_COLUMNS, ForeignSource
from relay.sources.cursor import Cursor
from relay.sources.projection import Projection
from relay.sources.registry import Change, Registration
from relay.sources.terms import DIGEST_CHARS, Terms
from relay.sqlite.steps import Plan

_SAVED = ("message_id", "subject", "key", "headers", "body", "created_at_ms", "deliver_at_ms")

_STATUS = """CASE
    WHEN n.id IS NOT NULL THEN iif(n.status = 'pending' AND {is_withdrawn}, 'discarded', n.status)
    WHEN {says_pending} AND ({id} > {cursor} OR {is_in_gap}) THEN 'pending'
    WHEN {says_dead} OR {says_discarded} THEN 'discarded'
    WHEN {says_pending} OR {says_published} THEN 'published'
    ELSE 'other' END"""

_FROM_TRACKED = """
FROM relay_source_rows AS n INDEXED BY relay_source_rows_{status}
LEFT JOIN {table} ON {id} = n.id
WHERE n.source = {source} AND n.status = '{status}' AND ({id} IS NOT NULL OR n.saved)
  AND (n.status = 'dead' OR NOT {is_withdrawn})
"""

_FROM_NEW = """
FROM {with_state} WHERE {id} > {cursor} AND {is_unfinished}
"""

# Of two lower bounds SQLite seeks by the first, and the cursor is far behind a reader. Most of a
# backlog is past every state row, where there is none to look for.
_FROM_NEW_AFTER = """
FROM {with_state} WHERE {id} > max(:after, {cursor}) AND {id} <= {last_state}
AND {is_unfinished}
"""
_FROM_UNTRIED_AFTER = """
FROM {table} WHERE {id} > max(:after, {cursor}, coalesce({last_state}, :after)) AND {says_pending}
"""

_HAS_DELAYED_INDEX = """
SELECT 1 FROM {schema}.sqlite_master WHERE name = 'relay_outbox_delayed' AND tbl_name = ?
"""
_DELAYED = f"""
SELECT id, deliver_at_ms FROM {{table}} INDEXED BY relay_outbox_delayed
WHERE {IS_DELAYED} AND coalesce(
    (SELECT n.status = 'pending' FROM relay_source_rows AS n WHERE {{its_state}}),
    {{id}} > {{cursor}})
"""

_FIRST_ID = "concat({digest}, '-' || nullif({first_generation}, 0))"

_FROM_LATE = "FROM {with_state} WHERE {id} IN ({late_ids})"

# A row in a gap would be late again without its state row, and a rowid could move unnoticed.
_IS_HISTORY = """(
    n.id < {cursor} AND n.status NOT IN ('pending', 'dead')
    AND NOT EXISTS (SELECT 1 FROM {table} WHERE {id} = n.id AND ({is_by_rowid} OR {is_in_gap})))"""

# Copies of over 64 KiB would slow every search among the state rows.
_SAVE_COPIES = """
UPDATE main.relay_source_rows AS n
SET saved = 1, message_id = row.message_id, subject = row.subject, key = row.key,
    headers = row.headers, body = row.body, created_at_ms = row.created_at_ms,
    deliver_at_ms = row.deliver_at_ms
FROM (SELECT * FROM ({live}) WHERE id {in_ids}
      AND coalesce(octet_length(body), 0) + coalesce(octet_length(headers), 0) <= 65536) AS row
WHERE n.source = {source} AND n.id = row.id AND n.digest = row.digest
  AND n.status IN ('pending', 'dead') AND NOT n.saved
"""

_FIRST_UNSAVED = """
SELECT n.id FROM relay_source_rows AS n INDEXED BY relay_source_rows_{status}
CROSS JOIN {table} ON {its_state}
WHERE n.status = '{status}' AND NOT n.saved AND NOT {is_withdrawn} ORDER BY n.id LIMIT 1
"""

# A published row keeps the id that it was sent with, in a state row that is no saved copy.
_RESTAMP = """
UPDATE main.relay_source_rows AS n
SET digest = {digest},
    message_id = iif(n.status = 'published', {sent_id}, n.message_id),
    subject = iif(n.status = 'published', NULL, n.subject)
FROM {table} WHERE {its_state} AND n.digest <> '' AND {is_its_own}
"""
_SENT_ID = "coalesce(iif(n.subject IS NULL, n.message_id, NULL), n.digest || {generation})"


class FollowedTable(ForeignSource):
    def __init__(
        self, conn: apsw.Connection, projection: Projection, registration: Registration
    ) -> None:
        super().__init__(projection, terms := Terms(projection, registration))
        terms.update(
            first_cursor=str(registration.first_cursor),
            is_by_rowid=str(projection.is_by_rowid),
            is_keyed_apart=str(projection.is_keyed_apart),
        )
        terms.define(is_same_row="n.digest = {digest}")
        if projection.is_keyed_apart:
            # Half of the digest is of the key alone, to tell a moved row from an edited one.
            key = projection.material(registration.salt, [c.name for c in projection.table.key])
            terms.update(half=str(DIGEST_CHARS // 2), key_material=key)
            terms.define(
                key_digest="substr(relay_digest({key_material}), 1, {half})",
                digest="({key_digest} || substr({digest}, 1, {half}))",
                is_same_row="substr(n.digest, 1, {half}) = {key_digest}",
            )
        terms.define(
            cursor="coalesce((SELECT cursor FROM relay_sources WHERE id = {source}),"
            " {first_cursor})",
            from_untracked="FROM {with_state}"
            " WHERE {id} > {cursor} AND n.id IS NULL AND {says_pending}",
            is_withdrawn="({says_dead} OR {says_discarded})",
            is_unfinished="iif(n.id IS NULL, {says_pending},"
            " n.status = 'pending' AND NOT {is_withdrawn})",
            is_spent="0",
            generation="coalesce('-' || nullif(coalesce(n.generation, {first_generation}), 0), '')",
            token="{digest} || {generation}",
            sent_id=_SENT_ID,
        )
        self._cursor = Cursor(projection, terms)
        terms.define(is_history=_IS_HISTORY)
        live = self._columns() | {"status": terms.fill(_STATUS)}
        # The table's row counts for as long as it exists, so that a mended mapping applies to it.
        copied = {name: f"n.{name}" for name in (*_SAVED, "digest")}
        copied["token"] = terms.fill("CAST(n.digest || {generation} AS BLOB)")
        table = projection.table
        if conn.execute(_HAS_DELAYED_INDEX.format(schema=table.schema), (table.name,)).get:
            self.timetable = terms.fill(_DELAYED)
            # A copy is in no index. It was tried, so it is due.
            copied["deliver_at_ms"] = "NULL"
        is_deleted = terms.fill("{id} IS NULL")
        either = {
            **live,
            **{name: f"iif({is_deleted}, {copy}, {live[name]})" for name, copy in copied.items()},
            **{name: f"n.{name}" for name in ("id", "status", *STATE_COLUMNS)},
            "state_id": "n.id",
        }
        pending, dead = (
            terms.select(either, _FROM_TRACKED.replace("{status}", status))
            for status in ("pending", "dead")
        )
        terms["live"] = terms.select(live, "FROM {with_state}")
        deleted = [f"{tracked} AND {is_deleted}" for tracked in (pending, dead)]
        self.rows = " UNION ALL ".join([terms["live"], *deleted])
        self.pending = (f"{pending} AND n.id <= {terms['cursor']}", terms.select(live, _FROM_NEW))
        self.pages = (
            self.pending[0],
            terms.select(live, _FROM_NEW_AFTER),
            terms.select(self._untried_columns(terms.fill(_FIRST_ID)), _FROM_UNTRIED_AFTER),
        )
        self.dead = dead
        self.top = terms.fill("SELECT max(coalesce({last_id}, {cursor}), {cursor})")
        self._late = terms.select(live, _FROM_LATE)

    def with_status(self, status: str) -> Sequence[str]:
        # A reader gets no late row until `recover` has run. The count that differs brings that on.
        return [*self.pending, self._late] if status == "pending" else super().with_status(status)

    def recover(self, conn: apsw.Connection) -> Plan:
        return self._cursor.adopt_late_rows(conn)

    def is_continuous(self, conn: apsw.Connection) -> bool:
        return self._cursor.holds(conn)

    def rewind(self, conn: apsw.Connection) -> str | None:
        last_old = self._cursor.rewind(conn)
        return None if last_old is None else _effect(last_old)

    def carry_over(self, conn: apsw.Connection, change: Change) -> None:
        if Change.NEW in change:
            self._cursor.trust(conn)
        may_have_moved = self._projection.is_by_rowid and Change.REBUILT in change
        if self._has_other_digests(conn, change):
            # A key is the only proof that a state row is of this row. Without one, it is assumed.
            is_its_own = self._sql("{is_same_row}") if self._projection.is_keyed_apart else None
            conn.execute(self._sql(_RESTAMP, is_its_own=is_its_own or str(not may_have_moved)))
        last_old = self._cursor.rewind_to_first_moved(conn) if may_have_moved else None
        if last_old is not None:
            log.warning("the table went backwards", source=self.name, effect=_effect(last_old))

    def prepare(self, acks: list[Ack], failures: list[Failure]) -> list[Write]:
        writes = self._state_writes(acks, failures)
        if failures:
            # With a copy of a failed row in its state row, the application need not keep the row.
            writes.append((self._sql(_SAVE_COPIES), id_list([each.row.id for each in failures])))

        def write(conn: apsw.Connection) -> None:
            for sql, values in writes:
                conn.execute(sql, values)
            self._cursor.advance(conn)

        return [write]

    def discard(self, conn: apsw.Connection, ids: list[int]) -> None:
        super().discard(conn, ids)
        self._cursor.advance(conn)

    def warnings(self, conn: apsw.Connection) -> list[str]:
        table = self._projection.table.name
        hint = (
            f"{table} looks like a business table, and a source sends only new rows;"
            f" for updates and deletions too, use `relay capture add {table}`"
        )
        return super().warnings(conn) + [hint] * self._projection.looks_like_business

    def deletable_through(self, conn: apsw.Connection) -> int | None:
        if self._projection.looks_like_business:
            return None
        sql = self._sql("SELECT {cursor}, {last_id}, (SELECT min(id) FROM ({late_ids}))")
        through, last_id, first_late = conn.execute(sql).get
        unsaved = (self._sql(_FIRST_UNSAVED, status=status) for status in ("pending", "dead"))
        needed = [conn.execute(sql).get for sql in unsaved]
        # Without AUTOINCREMENT, deleting the last row would have its id used again.
        needed += [first_late, last_id if self.next_id(conn) is None else None]
        through = min([through, *(id_ - 1 for id_ in needed if id_ is not None)])
        return int(through) if through > START else 0


def _effect(last_old: int) -> str:
    return f"its ids are used again, so every row after id {max(last_old, 0)} is sent as new"
