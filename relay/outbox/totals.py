"""Counting a source's rows, exactly or in a time that does not grow with the table.

Only pending and dead rows have an index, because the application's commits would pay for another.
"""

from dataclasses import dataclass, field
from typing import Literal

import apsw

from relay.outbox.row import Reason
from relay.outbox.view import END, IS_DUE, Backlog, View

#: How many rows of each kind a quick count reads.
QUICK_ROWS = 10_000

#: Such a row is tried for all those that have its subject.
_HOLDS_SUBJECT = f"error_code IN {tuple(each.value for each in Reason if each.is_about_subject)}"

Bound = Literal["at_least", "at_most"]


class Oldest(View):
    """A source as far as its first so many rows, pending rows and dead rows."""

    def __init__(self, conn: apsw.Connection, source: View, most: int) -> None:
        self.name, self.rows, self.top = source.name, source.rows, source.top
        self.stopped = source.stopped

        def cut(part: str) -> str:
            last = _nth_id(conn, part, most)
            return part if last is None else f"SELECT * FROM ({part}) WHERE id < {last:d}"

        self.pending, self.dead = tuple(map(cut, source.pending)), cut(source.dead)
        self.first_rows = cut(source.rows)
        self.has_all_unsettled = (self.pending, self.dead) == (tuple(source.pending), source.dead)


@dataclass(frozen=True)
class Totals:
    backlog: Backlog
    counts: dict[str, int]
    #: The counts that are not exact.
    bounds: dict[str, Bound] = field(default_factory=dict)


def totals(
    conn: apsw.Connection,
    source: View,
    now_ms: int,
    oldest: Oldest | None,
    known: tuple[Backlog, tuple[int, int, int]] | None = None,
) -> Totals:
    """Given `oldest`, what no index counts is counted in those rows alone.

    `known` is the backlog and what `unsettled` returns, if the caller has read them.
    """
    known = known or (source.backlog(conn, now_ms), unsettled(conn, oldest or source, now_ms))
    backlog, (delayed, failing, held_keys) = known
    rows = oldest.first_rows if oldest else source.rows
    published, discarded = _count(conn, [rows], "status = 'published'", "status = 'discarded'")
    bounds: dict[str, Bound] = {}
    if oldest and not oldest.has_all_unsettled:
        bounds |= dict.fromkeys(("delayed", "failing", "held_keys"), "at_least")
    if rows != source.rows:
        ids = conn.execute(source.top).get - (_nth_id(conn, source.rows, 0) or 0) + 1
        if (most := min(END, ids - backlog.pending - backlog.dead - discarded)) > published:
            published = most
            bounds |= {"published": "at_most", "discarded": "at_least"}
    counts = {
        "pending": backlog.pending,
        "published": published,
        "dead": backlog.dead,
        "discarded": discarded,
        "delayed": delayed,
        "failing": failing,
        "held_keys": held_keys,
    }
    return Totals(backlog, counts, bounds)


def unsettled(conn: apsw.Connection, seen: View, now_ms: int) -> tuple[int, int, int]:
    """How many rows are delayed and failing, and how many keys are held."""
    due = IS_DUE.replace(":now_ms", str(now_ms))
    delayed, failing = _count(conn, list(seen.pending), f"NOT {due}", "attempts > 0")
    tried = (
        f"SELECT subject FROM ({seen.all_pending('subject, error_code')}) WHERE {_HOLDS_SUBJECT}"
    )
    troubled = " UNION ".join(
        f"SELECT DISTINCT CAST(key AS BLOB) FROM ({part}) WHERE key <> '' AND {condition}"
        for parts, condition in (
            ([seen.dead], "1"),
            (seen.pending if failing else (), f"(attempts > 0 OR {due} AND subject IN ({tried}))"),
        )
        for part in parts
    )
    return delayed, failing, conn.execute(f"SELECT count(*) FROM ({troubled})").get


def _nth_id(conn: apsw.Connection, rows: str, skipped: int) -> int | None:
    found: int | None = conn.execute(
        f"SELECT id FROM ({rows}) ORDER BY id LIMIT 1 OFFSET ?", (skipped,)
    ).get
    return found


def _count(conn: apsw.Connection, parts: list[str], *conditions: str) -> list[int]:
    """For each condition, in one pass."""
    columns = ", ".join(f"count(*) FILTER (WHERE {condition})" for condition in conditions)
    each = [conn.execute(f"SELECT {columns} FROM ({part})").get for part in parts]
    return list(map(sum, zip(*each, strict=True)))
