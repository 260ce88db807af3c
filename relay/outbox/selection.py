"""The rows that an operator means."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from os import fsencode
from typing import Any

import apsw

from relay.outbox import eras
from relay.outbox.subjects import matches
from relay.outbox.view import END, IN_IDS, START, STATUSES, View, id_list
from relay.sqlite.steps import fitting

_STEP_ROWS = 500


@dataclass(frozen=True)
class Selection:
    """Rows that meet every filter that is set. A row may be named by either kind of id."""

    statuses: Sequence[str] = STATUSES
    ids: Sequence[int] = ()
    message_ids: Sequence[str] = ()
    subject: str | None = None
    key: str | None = None
    since_ms: int | None = None
    before_ms: int | None = None
    #: More SQL, which must hold too.
    condition: str = "1"

    @property
    def is_everything(self) -> bool:
        return self == Selection(self.statuses, condition=self.condition)

    def query(self, conn: apsw.Connection, source: View, columns: str) -> "Query":
        values: dict[str, Any] = {}
        terms = [self.condition]
        named = []
        if self.ids:
            named.append(f"id {IN_IDS}")
            values |= id_list(self.ids)
        # A service knows an id as it was sent, behind the database's identity.
        given = filter(None, (eras.given_id(conn, sent) for sent in self.message_ids))
        for number, message_id in enumerate([*self.message_ids, *given]):
            named.append(f"CAST(message_id AS BLOB) = :message_{number}")
            values[f"message_{number}"] = fsencode(message_id)
        if named:
            terms.append(f"({' OR '.join(named)})")
        if self.subject is not None:
            conn.create_scalar_function("relay_matches", _matches, 2, deterministic=True)
            terms.append("relay_matches(:subject, CAST(subject AS BLOB))")
            values["subject"] = self.subject
        if self.key is not None:
            terms.append("CAST(key AS BLOB) = :key")
            values["key"] = fsencode(self.key)
        if self.since_ms is not None:
            terms.append(f"created_at_ms >= {self.since_ms:d}")
        if self.before_ms is not None:
            terms.append(f"created_at_ms < {self.before_ms:d}")
        if set(self.statuses) <= {"pending", "dead"}:
            parts = [part for status in self.statuses for part in source.with_status(status)]
        else:
            parts = [source.rows]
            terms.append(f"status IN ({', '.join(map(repr, self.statuses))})")
        where = " AND ".join(f"({term})" for term in terms)
        return Query(conn, [f"SELECT {columns} FROM ({p}) WHERE {where}" for p in parts], values)


@dataclass(frozen=True)
class Query:
    """The selected rows of one source. Their first column must be `id`."""

    conn: apsw.Connection
    parts: list[str]
    values: dict[str, Any]

    def count(self) -> int:
        counts = (f"SELECT count(*) FROM ({part})" for part in self.parts)
        return sum(self.conn.execute(sql, self.values).get for sql in counts)

    def page(
        self, limit: int, after: int = START, through: int = END, *, newest: bool = False
    ) -> list[Any]:
        """The oldest rows in a range of ids, or the newest. Either way they come oldest first."""
        tail = f"AND id > :after AND id <= :through ORDER BY id {'DESC' * newest} LIMIT +:limit"
        values = {**self.values, "after": after, "through": through, "limit": limit}
        found = [row for part in self.parts for row in self.conn.execute(f"{part} {tail}", values)]
        found.sort(key=lambda row: row[0])
        return found[-limit:] if newest else found[:limit]


def in_steps(conn: apsw.Connection, source: View, selection: Selection) -> Iterator[list[int]]:
    """The ids of rows that exist now, in groups small enough for one short write each."""
    query = selection.query(conn, source, "id, coalesce(octet_length(body), 0)")
    after, top = START, conn.execute(source.top).get
    while top is not None and (rows := query.page(_STEP_ROWS, after, top)):
        ids = [id_ for id_, _ in rows[: fitting(size for _, size in rows)]]
        after = ids[-1]
        yield ids


def _matches(*arguments: Any) -> bool:
    pattern, subject = arguments
    return subject is not None and matches(pattern, subject.decode(errors="replace"))


def as_row_id(text: str) -> int | None:
    return int(text) if re.fullmatch(r"-?[0-9]{1,19}", text) and abs(int(text)) < 2**63 else None
