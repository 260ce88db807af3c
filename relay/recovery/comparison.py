"""Telling the published rows that a stream has lost from those that it removed on purpose.

Both sides are copied to a temporary database, so memory stays flat and no read of the application's
database lasts across a network wait. It holds the rows of any number of databases, each under its
name in `db`, so that a stream is read once for them all.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from operator import itemgetter
from typing import Any

import apsw

from relay.broker.scan import Page
from relay.outbox import eras
from relay.outbox.selection import Selection
from relay.outbox.streams import Loss
from relay.outbox.view import START, View

_PAGE = 5000
_STEP_ROWS = 200

# An index on `seq` serves a comparison with `theirs.seq` only if both have the same affinity.
_SCRATCH = """
CREATE TABLE ours (
    db, source, id, message_id, stream, subject, seq INTEGER, at_ms, batched,
    bare, owner, shared, verdict
);
CREATE TABLE theirs (seq INTEGER PRIMARY KEY, message_id, at_ms);
CREATE TABLE unselected (db, stream, seq INTEGER, message_id, at_ms);
CREATE TABLE losses (db, stream, kind, survived_seq, noticed_at_ms);
CREATE INDEX losses_by_db ON losses (db);
"""

_INDEXES = """
CREATE INDEX IF NOT EXISTS ours_by_seq ON ours (db, stream, seq, message_id);
CREATE INDEX IF NOT EXISTS unselected_by_seq ON unselected (db, stream, seq, message_id);
"""

_INDEX_THEIRS = "CREATE INDEX IF NOT EXISTS theirs_by_id ON theirs (message_id)"

_PUBLISHED = """
id, CAST({sent_id} AS BLOB), stream, CAST(subject AS TEXT), coalesce(stream_seq, batch_seq),
published_at_ms, stream_seq IS NULL, {sent_bare}
"""

_BATCHED = "id, stream, batch_seq, CAST({sent_id} AS BLOB), published_at_ms"

# Databases that had relays of their own may have sent different messages with one id. Copies of
# one file have the same messages: they have one owner, or else the same times.
_FIND_SHARED = """
UPDATE ours SET shared = 1 WHERE bare AND (stream, message_id) IN (
    SELECT stream, message_id FROM ours WHERE bare
    GROUP BY stream, message_id HAVING min(owner) <> max(owner) AND min(at_ms) <> max(at_ms))
"""

# The rows that claim a stored message by both its sequence and its id.
_FELLOWS = """
SELECT at_ms FROM ours AS fellow WHERE fellow.db = :db AND fellow.stream = :stream
    AND fellow.seq = theirs.seq AND fellow.message_id = theirs.message_id
UNION ALL SELECT at_ms FROM unselected AS fellow WHERE fellow.db = :db AND fellow.stream = :stream
    AND fellow.seq = theirs.seq AND fellow.message_id = theirs.message_id
"""

# `seq` is the row's own sequence, or else the last of the batch that it was acknowledged with. The
# message there has taken the row's place only if it is none of that batch, and came afterwards.
# A shared id is the row's own message only while the row or its batch has held that place since.
_JUDGE = f"""
UPDATE ours SET verdict = CASE
    WHEN message_id IN (SELECT message_id FROM theirs) AND (NOT shared OR EXISTS (
        SELECT 1 FROM theirs WHERE theirs.seq = ours.seq AND ours.at_ms IN ({_FELLOWS})
        AND theirs.at_ms + :clock_offset_ms < ours.at_ms + 1)) THEN 'present'
    WHEN at_ms < :expired_before_ms THEN 'removed'
    WHEN at_ms < :created_at_ms OR seq > :last_seq OR :never_removed_any THEN 'lost'
    WHEN EXISTS (SELECT 1 FROM losses WHERE losses.db = :db AND losses.stream = :stream
                 AND ours.seq > survived_seq AND ours.at_ms <= noticed_at_ms
                 AND (kind = 'rolled_back' OR ours.at_ms <= :created_at_ms)) THEN 'lost'
    WHEN EXISTS (
        SELECT 1 FROM theirs WHERE theirs.seq = ours.seq
        AND (NOT ours.batched OR theirs.at_ms + :clock_offset_ms > ours.at_ms)
        AND NOT EXISTS ({_FELLOWS})) THEN 'lost'
    ELSE 'removed' END
WHERE db = :db AND stream = :stream
"""

_LOST = "SELECT id, shared FROM ours WHERE db = ? AND verdict = 'lost' AND source = ? ORDER BY id"

VERDICTS = ("present", "removed", "lost", "no_stream")


@dataclass(frozen=True)
class StreamFacts:
    """As one database sees the stream."""

    db: str
    stream: str
    #: Added to a time of the broker's, it gives the earliest that it can be by the relay's clock.
    clock_offset_ms: float
    created_at_ms: float
    last_seq: int
    #: Whether it still has every sequence from 1.
    never_removed_any: bool
    #: Messages older than this are past the stream's own `max_age`.
    expired_before_ms: float


class Comparison:
    def __init__(self) -> None:
        self._scratch = apsw.Connection("")
        self._scratch.execute(_SCRATCH)

    def close(self) -> None:
        self._scratch.close()

    def add_losses(self, db: str, losses: list[Loss]) -> None:
        self._scratch.executemany(
            "INSERT INTO losses VALUES (?, ?, ?, ?, ?)",
            [(db, s.stream, s.kind, s.survived_seq, s.noticed_at_ms) for s in losses],
        )

    def add_published(
        self, db: str, conn: apsw.Connection, source: View, selection: Selection
    ) -> Iterator[int]:
        """Yields how many rows each step read. Do it before looking at any stream."""
        insert = "INSERT INTO ours VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 0, NULL)"
        owner = eras.first_identity(conn) or db
        for rows in _pages(conn, source, selection, _PUBLISHED):
            with self._scratch:
                self._scratch.executemany(insert, [(db, source.name, *row, owner) for row in rows])
            yield len(rows)
        if not selection.is_everything:
            batched = Selection(["published"], condition="batch_seq IS NOT NULL")
            for rows in _pages(conn, source, batched, _BATCHED):
                with self._scratch:
                    self._scratch.executemany(
                        "INSERT INTO unselected VALUES (?, ?, ?, ?, ?)",
                        [(db, *r[1:]) for r in rows],
                    )
                yield 0

    def streams(self, db: str) -> list[str]:
        self._scratch.execute(_INDEXES)
        sql = "SELECT DISTINCT stream FROM ours WHERE db = ?"
        return [name for (name,) in self._scratch.execute(sql, (db,))]

    def reroute(self, db: str, gone: str, stream_for: Callable[[str], str | None]) -> None:
        """Expect the rows of a stream that is gone in whichever one now takes their subjects."""
        self._scratch.create_scalar_function("stream_for", lambda *s: stream_for(str(s[0])), 1)
        self._scratch.execute(
            "UPDATE ours SET stream = coalesce(stream_for(subject), stream), seq = 9e18"
            " WHERE db = ? AND stream = ?",
            (db, gone),
        )

    def find_shared(self) -> None:
        """Note the ids that several databases expect in one stream, for different messages."""
        self._scratch.execute(_FIND_SHARED)

    def add_stored(self, page: Page) -> None:
        with self._scratch:
            self._scratch.executemany("INSERT INTO theirs VALUES (?, ?, ?)", page)

    def judge(self, views: Iterable[StreamFacts]) -> None:
        """Give each row of one stream its verdict, once all that it stores has been added."""
        self._scratch.execute(_INDEX_THEIRS)
        self._scratch.executemany(_JUDGE, map(vars, views))
        self._scratch.execute("DELETE FROM theirs")

    def verdicts(self, db: str) -> dict[str, int]:
        """How many rows are present, removed, lost, and without a stream to compare with."""
        sql = "SELECT coalesce(verdict, 'no_stream'), count(*) FROM ours WHERE db = ? GROUP BY 1"
        return dict.fromkeys(VERDICTS, 0) | dict(self._scratch.execute(sql, (db,)))

    def lost(self, db: str, source: View) -> Iterator[tuple[list[int], bool]]:
        """Oldest first, in groups for one short write each, and whether their ids are shared."""
        for shared, rows in groupby(self._scratch.execute(_LOST, (db, source.name)), itemgetter(1)):
            ids = (id_ for id_, _ in rows)
            while step := list(islice(ids, _STEP_ROWS)):
                yield step, bool(shared)


def _pages(
    conn: apsw.Connection, source: View, selection: Selection, columns: str
) -> Iterator[list[Any]]:
    columns = columns.format(sent_id=eras.sent_id(conn), sent_bare=eras.sent_bare(conn))
    query = selection.query(conn, source, columns)
    after, top = START, conn.execute(source.top).get
    while top is not None and (rows := query.page(_PAGE, after, top)):
        after = rows[-1][0]
        yield rows
