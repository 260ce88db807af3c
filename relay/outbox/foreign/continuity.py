"""Whether a followed table is still the one that its cursor was in.

A new row gets the highest id. So if any id has been used again, the highest that the relay has met
has another row than its state row's digest says.
"""

from collections.abc import Callable
from dataclasses import dataclass

import apsw

from relay.outbox.foreign.base import STATE
from relay.outbox.view import START

SAVED_COLUMNS = (
    *("message_id", "subject", "key", "headers", "body"),
    *("created_at_ms", "deliver_at_ms"),
)

# Rows can be alike by chance, so it takes this many to prove that the table is the same below.
_MATCHES_FOR_PROOF = 100

# A saved row that is no longer in the table was committed all the same, so it still has to go.
_REWIND = f"""
INSERT INTO main.relay_outbox (status, attempts, last_error, {", ".join(SAVED_COLUMNS)})
SELECT status, attempts, last_error, {", ".join(SAVED_COLUMNS)} FROM {STATE}
WHERE source = :source AND id > :last_old AND saved AND status IN ('pending', 'dead') ORDER BY id;

DELETE FROM {STATE} WHERE source = :source AND id > :last_old;

UPDATE main.relay_sources SET cursor = min(cursor, :last_old), generation = generation + 1
WHERE id = :source
"""


@dataclass(frozen=True)
class _Frontier:
    cursor: int
    #: The highest id that the relay has met.
    met: int
    #: The highest of those that no new row can get.
    taken: int
    #: Whether AUTOINCREMENT vouches that none of them has been given out twice.
    counter_is_past: bool


@dataclass(frozen=True)
class Continuity:
    source: int
    #: SQL for the cursor, the last state row's id and the last row's.
    frontier: str
    #: SQL for so many rows from an id down: each id, whether it has a state row, and whether that
    #: is of this row, which is NULL where it does not say.
    newest_met: str
    next_id: Callable[[apsw.Connection], int | None]

    def holds(self, conn: apsw.Connection) -> bool:
        at = self._look(conn)
        tops = (conn.execute(self.newest_met, (id_, 1)).get for id_ in {at.cursor, at.met})
        return at.taken == at.met and not any(_is_new(top, at) for top in tops if top)

    def rewind(self, conn: apsw.Connection) -> int | None:
        """Forget the ids that have new rows, or will. Returns the last id that is still old."""
        at = self._look(conn)
        new_ids = [self._first_new(conn, at, through) for through in {at.cursor, at.met}]
        last_old = min([at.taken, *(id_ - 1 for id_ in new_ids if id_ is not None)])
        if last_old == at.met:
            return None
        conn.execute(_REWIND, {"source": self.source, "last_old": last_old})
        return last_old

    def witnesses(self, conn: apsw.Connection) -> list[int]:
        """The rows by whose digests it judges."""
        at = self._look(conn)
        found = (
            conn.execute(self.newest_met, (id_, _MATCHES_FOR_PROOF)) for id_ in (at.cursor, at.met)
        )
        return [id_ for rows in found for id_, _, _ in rows]

    def _look(self, conn: apsw.Connection) -> _Frontier:
        cursor, last_state, last_id = conn.execute(self.frontier).get
        met = max(cursor, START if last_state is None else last_state)
        counted = (self.next_id(conn) or START + 1) - 1
        taken = met
        if last_state is not None and (last_id is None or last_id < last_state):
            taken = min(met, max(counted, START if last_id is None else last_id))
        return _Frontier(cursor, met, taken, counter_is_past=counted >= met)

    def _first_new(self, conn: apsw.Connection, at: _Frontier, through: int) -> int | None:
        """The lowest id that has another row than the one that was met there."""
        first_new, matches, has_matched = None, 0, False
        while rows := list(conn.execute(self.newest_met, (through, 1000))):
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
