"""A followed table's cursor: how it moves, and whether the table is still the one that it was in.

The ids that it passes without sending a row are gaps. A row that turns up there is late.

A new row gets the highest id. So if any id has been used again, the highest that the relay has met
has another row than its state row's digest says. Only a rebuild can move rowids in any other way.
"""

from functools import partial
from typing import NamedTuple

import apsw
from msgspec import json

from relay.outbox.source import next_autoincrement
from relay.outbox.view import START, id_list
from relay.sources.projection import Projection
from relay.sources.terms import Terms
from relay.sqlite.steps import Plan

# Rows can be alike by chance, so it takes this many to prove that the table is the same below.
_MATCHES_FOR_PROOF = 100
_STEP_ROWS = 1000

# A row that waits while 20,000 later ones finish gets a state row, so that the cursor can go on.
# It gets no digest: a call into Python for each would hold the write lock for long.
_TRACK_LAGGING = """
INSERT INTO main.relay_source_rows (source, id, digest, generation, status)
SELECT {source}, {id}, '', {first_generation}, 'pending' {from_untracked}
AND {id} < {last_state} - 20000 ORDER BY {id} LIMIT 2048
"""

_NEXT_CURSOR = """
SELECT {cursor}, max(id), count(*) FROM relay_source_rows
WHERE source = {source} AND id > {cursor}
  AND id < coalesce((SELECT {id} {from_untracked} ORDER BY {id} LIMIT 1), 9e999)
"""

_MOVE_CURSOR = "UPDATE main.relay_sources SET cursor = ? WHERE id = {source}"

_IS_IN_GAP = """coalesce((
    SELECT first_id <= {id} FROM relay_source_gaps
    WHERE source = {source} AND last_id >= {id} ORDER BY last_id LIMIT 1), 0)"""

_LATE_IDS = """
SELECT {id} AS id FROM relay_source_gaps AS gap
CROSS JOIN {table} ON {id} BETWEEN gap.first_id AND gap.last_id
WHERE gap.source = {source} AND +{says_pending}
  AND NOT EXISTS (SELECT 1 FROM relay_source_rows AS n WHERE {its_state})
"""

_ALL_LATE = "SELECT json_group_array(id) FROM ({late_ids})"

_RECORD_GAPS = """
INSERT OR REPLACE INTO main.relay_source_gaps (source, first_id, last_id)
SELECT {source}, previous + 1, id - 1 FROM (
    SELECT id, lag(id, 1, :old) OVER (ORDER BY id) AS previous
    FROM relay_source_rows WHERE source = {source} AND id > :old AND id <= :new
) WHERE id > previous + 1
"""

# With sparse ids there is a gap after each row. Those below the table's first row become one, so
# that they do not outlast the rows.
_BELOW_THE_TABLE = """
SELECT min(first_id), max(last_id) FROM (
    SELECT first_id, last_id FROM relay_source_gaps
    WHERE source = {source} AND last_id < (SELECT min({id}) FROM {table})
    ORDER BY last_id LIMIT 4096)
"""
_MERGE_GAPS = """
DELETE FROM main.relay_source_gaps WHERE source = {source} AND last_id < :last;
UPDATE main.relay_source_gaps SET first_id = :first WHERE source = {source} AND last_id = :last
"""

_ADOPT = """
INSERT INTO main.relay_source_rows (source, id, digest, generation, status)
SELECT {source}, {id}, '', {first_generation}, 'pending' FROM {table} WHERE {id} {in_ids}
ON CONFLICT DO NOTHING
"""

_FRONTIER = "SELECT {cursor}, {last_state}, {last_id}"

# So many rows from an id down: each id, whether it has a state row, and whether that is of this
# row, which is NULL where it does not say.
_NEWEST_MET = """
SELECT {id} AS id, n.id IS NOT NULL, iif(n.digest <> '', n.digest = {digest}, NULL)
FROM {with_state} WHERE {id} <= ? AND (n.id IS NOT NULL OR {id} <= {cursor} AND {says_pending})
ORDER BY {id} DESC LIMIT +?
"""

_TRUST = """
INSERT INTO main.relay_source_rows (source, id, digest, status)
SELECT {source}, {id}, {digest}, 'published' FROM {table}
WHERE {id} <= {cursor} AND {says_pending} ORDER BY {id} DESC LIMIT +? ON CONFLICT DO NOTHING
"""

_FIRST_MOVED = """
SELECT {id} FROM {with_state}
WHERE {id} <= :met AND {says_pending} AND iif(
    n.id IS NULL, {id} > {first_cursor} AND {id} <= {cursor}, n.digest <> '' AND NOT {is_same_row})
ORDER BY {id} LIMIT 1
"""

# The state rows that say more than "published" wait under the source's negative number. Where the
# digest has a key of the row's own, each goes back to its row, wherever that has moved. A saved row
# that is no longer in the table was committed all the same, so it still has to go.
_REWIND = """
UPDATE main.relay_source_rows SET source = -{source}
WHERE source = {source} AND id > :last_old AND status <> 'published';

DELETE FROM main.relay_source_rows WHERE source = {source} AND id > :last_old;

WITH waiting AS (SELECT digest FROM relay_source_rows WHERE source = -{source}),
moved AS MATERIALIZED (
    SELECT {id} AS id, {digest} AS digest FROM {table}
    WHERE {is_keyed_apart} AND EXISTS (SELECT 1 FROM waiting) AND {id} > :last_old
      AND {digest} IN waiting
)
UPDATE OR IGNORE main.relay_source_rows AS n SET source = {source}, id = moved.id FROM moved
WHERE n.source = -{source} AND n.digest = moved.digest;

INSERT INTO main.relay_outbox
    (status, attempts, last_error, message_id, subject, key, headers, body, created_at_ms,
     deliver_at_ms)
SELECT status, attempts, last_error, message_id, subject, key, headers, body, created_at_ms,
       deliver_at_ms
FROM relay_source_rows
WHERE source = -{source} AND saved AND status IN ('pending', 'dead') ORDER BY id;

DELETE FROM main.relay_source_rows WHERE source = -{source};

-- A row with such a key is the same message wherever it stands, so it keeps its message id.
UPDATE main.relay_sources
SET cursor = min(cursor, :last_old), generation = generation + (NOT {is_keyed_apart})
WHERE id = {source};

DELETE FROM main.relay_source_gaps
WHERE source = {source} AND last_id > :last_old AND first_id > :last_old;

UPDATE main.relay_source_gaps SET last_id = :last_old
WHERE source = {source} AND last_id > :last_old
"""


class _Frontier(NamedTuple):
    cursor: int
    #: The highest id that the relay has met.
    met: int
    #: The highest of those that no new row can get.
    taken: int
    #: Whether AUTOINCREMENT vouches that none of them has been given out twice.
    counter_is_past: bool


class Cursor:
    def __init__(self, projection: Projection, terms: Terms) -> None:
        terms.define(is_in_gap=_IS_IN_GAP, late_ids=_LATE_IDS)
        self._projection = projection
        self._sql = terms.fill
        self._frontier = terms.fill(_FRONTIER)
        self._newest_met = terms.fill(_NEWEST_MET)

    def advance(self, conn: apsw.Connection) -> None:
        conn.execute(self._sql(_TRACK_LAGGING))
        old, new, passed = conn.execute(self._sql(_NEXT_CURSOR)).get
        if passed:
            conn.execute(self._sql(_MOVE_CURSOR), (new,))
        if passed and passed < new - old:
            conn.execute(self._sql(_RECORD_GAPS), {"old": old, "new": new})
            first, last = conn.execute(self._sql(_BELOW_THE_TABLE)).get
            conn.execute(self._sql(_MERGE_GAPS), {"first": first, "last": last})

    def adopt_late_rows(self, conn: apsw.Connection) -> Plan:
        """Give each a state row, which is what makes a row behind the cursor pending."""

        def adopt(conn: apsw.Connection, ids: list[int]) -> int:
            conn.execute(self._sql(_ADOPT), id_list(ids))
            return len(ids)

        ids = json.decode(conn.execute(self._sql(_ALL_LATE)).get)
        for start in range(0, len(ids), _STEP_ROWS):
            yield partial(adopt, ids=ids[start : start + _STEP_ROWS])

    def holds(self, conn: apsw.Connection) -> bool:
        at = self._look(conn)
        tops = (conn.execute(self._newest_met, (id_, 1)).get for id_ in {at.cursor, at.met})
        return at.taken == at.met and not any(_is_new(top, at) for top in tops if top)

    def rewind(self, conn: apsw.Connection) -> int | None:
        """Forget the ids that have new rows, or will. Returns the last id that is still old."""
        at = self._look(conn)
        new_ids = [self._first_new(conn, at, through) for through in {at.cursor, at.met}]
        last_old = min([at.taken, *(id_ - 1 for id_ in new_ids if id_ is not None)])
        return None if last_old == at.met else self._forget_after(conn, last_old)

    def rewind_to_first_moved(self, conn: apsw.Connection) -> int | None:
        """The same after a rebuild, which can put any row at any rowid. It reads every row."""
        first_moved = conn.execute(self._sql(_FIRST_MOVED), {"met": self._look(conn).met}).get
        if first_moved is None:
            return None
        # Nothing says which rows were up to `start_after`, so a new one may have moved there.
        has_history = self._projection.mapping.start_after is not None
        return self._forget_after(conn, START if has_history else first_moved - 1)

    def trust(self, conn: apsw.Connection) -> None:
        """Take the table as it stands for the one that a new cursor starts in."""
        conn.execute(self._sql(_TRUST), (_MATCHES_FOR_PROOF,))

    def _forget_after(self, conn: apsw.Connection, last_old: int) -> int:
        conn.execute(self._sql(_REWIND), {"last_old": last_old})
        return last_old

    def _look(self, conn: apsw.Connection) -> _Frontier:
        cursor, last_state, last_id = conn.execute(self._frontier).get
        met = max(cursor, START if last_state is None else last_state)
        table = self._projection.table
        counted = (next_autoincrement(conn, table.schema, table.name) or START + 1) - 1
        taken = met
        if last_state is not None and (last_id is None or last_id < last_state):
            taken = min(met, max(counted, START if last_id is None else last_id))
        return _Frontier(cursor, met, taken, counter_is_past=counted >= met)

    def _first_new(self, conn: apsw.Connection, at: _Frontier, through: int) -> int | None:
        """The lowest id that has another row than the one that was met there."""
        first_new, matches, has_matched = None, 0, False
        while rows := list(conn.execute(self._newest_met, (through, 1000))):
            if first_new is None and not _is_new(rows[0], at):
                return None
            for id_, tracked, same in rows:
                # Below a row that is the same, one whose state row was pruned is old too.
                if matches == _MATCHES_FOR_PROOF or (has_matched and not tracked):
                    return first_new
                if same:
                    matches, has_matched = matches + 1, True
                elif same is not None or not tracked:
                    first_new, matches = id_, 0
            through = rows[-1][0] - 1
        return first_new


def _is_new(top: tuple[int, bool, bool | None], at: _Frontier) -> bool:
    # The highest row lacks a state row when the ones above it were deleted, and its own was pruned.
    _, tracked, same = top
    return same == 0 if tracked else not at.counter_is_past
