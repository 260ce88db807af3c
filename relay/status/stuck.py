"""Finding the rows that are not moving, and those that wait for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self, cast

import apsw

from relay.outbox import eras, report
from relay.outbox.report import RowReport
from relay.outbox.selection import Selection
from relay.outbox.subjects import family
from relay.outbox.view import IN_IDS, IS_DUE, View, id_list

#: Of each kind, in each source.
MOST_ROWS = 10

_BLOCKERS = f"""
SELECT id, status, CAST(key AS BLOB), CAST(subject AS BLOB) FROM ({{rows}})
WHERE id {IN_IDS} ORDER BY id
"""

# A row waits behind an earlier one on its key, or else for the one that probes its subject.
# GROUP BY would sort them all in memory. The LIMIT has each row's blocker worked out only once.
_HELD = f"""
SELECT {{figures}} FROM (
    SELECT id, CASE WHEN id > by_key THEN by_key WHEN attempts = 0 THEN by_subject END AS blocker
    FROM (
        SELECT id, attempts, {{by_key}} AS by_key, {{by_subject}} AS by_subject
        FROM ({{rows}}) WHERE ({{may_wait}}) AND {IS_DUE}
    ) LIMIT -1
) WHERE blocker IS NOT NULL
"""
_FIGURES = "min(id) FILTER (WHERE blocker = {0:d}), count(*) FILTER (WHERE blocker = {0:d})"

# SQLite holds the keys in memory, so they are taken a range at a time.
KEYS_AT_ONCE = 100_000
_HELD_BY_DEAD = """
WITH dead AS MATERIALIZED (
    SELECT dead_key, min(id) AS dead_id, count(*) AS dead_rows FROM (
        SELECT CAST(key AS BLOB) AS dead_key, id FROM ({dead}) WHERE dead_key > :after
        ORDER BY 1, 2 LIMIT +:limit
    ) GROUP BY 1
)
SELECT max(dead_key), total(dead_rows) = :limit, iif(count(*), {counts}, 0) FROM dead
"""
_HELD_IN_PART = f"""(
    SELECT count(*) FROM ({{}}) CROSS JOIN dead ON dead_key = CAST(key AS BLOB)
    WHERE id > dead_id AND {IS_DUE}
)"""


@dataclass(frozen=True)
class Stuck:
    """A dead or failing row, and the rows that wait for it."""

    row: RowReport
    #: After any template, and the `family` of that.
    sent_subject: str
    family: str
    held: int = 0
    first_held: RowReport | None = None
    #: Whether those were counted among the oldest rows alone.
    is_partial: bool = False

    @property
    def is_dead(self) -> bool:
        return bool(self.row["status"] == "dead")

    @property
    def reason(self) -> str | None:
        """The `Reason` of its last failure."""
        return cast(str | None, self.row["error_code"])


@dataclass(frozen=True)
class StuckRows:
    #: The oldest of each kind in each source.
    rows: Sequence[Stuck] = ()
    #: The due rows behind all dead rows, and whether only the oldest were counted.
    held: int = 0
    is_partial: bool = False

    def __add__(self, other: Self) -> "StuckRows":
        is_partial = self.is_partial or other.is_partial
        return StuckRows((*self.rows, *other.rows), self.held + other.held, is_partial)

    @property
    def failing(self) -> list[Stuck]:
        return [each for each in self.rows if not each.is_dead]


def count_held(conn: apsw.Connection, source: View, now_ms: int) -> int:
    """The due rows that wait behind any dead row."""
    counts = " + ".join(map(_HELD_IN_PART.format, source.pending))
    sql = _HELD_BY_DEAD.format(dead=source.dead, counts=counts)
    held, after, has_more = 0, b"", True
    while has_more:
        values: dict[str, Any] = {"after": after, "limit": KEYS_AT_ONCE, "now_ms": now_ms}
        after, has_more, count = conn.execute(sql, values).get
        held += count
    return held


def find_stuck(
    conn: apsw.Connection,
    source: View,
    now_ms: int,
    *,
    dead_holds_key: bool,
    beyond: tuple[View, Sequence[int]] | None = None,
) -> StuckRows:
    """Where `source` is the oldest part of a table, `beyond` is the whole and ids that may fail."""
    dead = report.rows(conn, source, Selection(["dead"]), MOST_ROWS)
    failing = report.failing(conn, source, MOST_ROWS)
    if beyond and beyond[1] and not failing:
        known = Selection(["pending"], ids=list(beyond[1]), condition="attempts > 0")
        failing = report.rows(conn, beyond[0], known, MOST_ROWS)
    holding = dead if dead_holds_key else []
    # A row that was charged with an outage keeps the mark if it is then held.
    failing = [
        row
        for row in failing
        if not any(row["key"] and row["key"] == d["key"] and row["id"] > d["id"] for d in holding)
    ]
    if not dead and not failing:
        return StuckRows()
    held, found = _held_by(conn, source, [row["id"] for row in holding + failing], now_ms), []
    era = eras.current(conn)
    for row in dead + failing:
        first, (first_id, count) = None, held.get(row["id"], (0, 0))
        if count:
            [first] = report.rows(conn, source, Selection(["pending"], ids=[first_id]), 1)
        subject = row["subject"] or ""
        sent_as = era.subject(subject), family(subject, era.subject_template)
        found.append(Stuck(row, *sent_as, count, first, beyond is not None))
    # Only where there are more dead rows than were read is the backlog read again.
    if len(holding) == MOST_ROWS:
        total = count_held(conn, source, now_ms)
    else:
        total = sum(each.held for each in found if each.is_dead)
    return StuckRows(tuple(found), total, beyond is not None)


def _held_by(
    conn: apsw.Connection, source: View, blockers: list[int], now_ms: int
) -> dict[int, tuple[int, int]]:
    """For each of these rows that holds others, the first of those and how many they are."""
    keys: dict[bytes, int] = {}
    subjects: dict[bytes, int] = {}
    sql = _BLOCKERS.format(rows=source.rows)
    for id_, status, key, subject in conn.execute(sql, id_list(blockers)):
        if key:
            keys.setdefault(key, id_)
        if subject and status == "pending":
            subjects.setdefault(subject, id_)
    if not keys and not subjects:
        return {}
    values: dict[str, bytes | int] = {"now_ms": now_ms}

    def lookup(column: str, ids: dict[bytes, int]) -> str:
        values.update({f"{column}_{n}": value for n, value in enumerate(ids)})
        cases = "".join(f" WHEN :{column}_{n} THEN {id_}" for n, id_ in enumerate(ids.values()))
        return f"CASE CAST({column} AS BLOB){cases} END" if ids else "NULL"

    def among(column: str, ids: dict[bytes, int]) -> str:
        return f"CAST({column} AS BLOB) IN ({', '.join(f':{column}_{n}' for n in range(len(ids)))})"

    ids = sorted({*keys.values(), *subjects.values()})
    sql = _HELD.format(
        figures=", ".join(map(_FIGURES.format, ids)),
        rows=source.all_pending("*"),
        may_wait=f"{among('key', keys)} OR {among('subject', subjects)}",
        by_key=lookup("key", keys),
        by_subject=lookup("subject", subjects),
    )
    figures = conn.execute(sql, values).get
    each = zip(ids, figures[::2], figures[1::2], strict=True)
    return {id_: (first, count) for id_, first, count in each if count}
