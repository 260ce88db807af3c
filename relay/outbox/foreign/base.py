"""What both kinds of foreign source share: `relay_source_rows`, our notes on the table's rows.

In every query `t` is the table and `n` is a row's note.
"""

from typing import Any

import apsw

from relay.clock import now_ms
from relay.errors import ConfigError
from relay.outbox.foreign.mapping import Spelling
from relay.outbox.foreign.projection import Projection
from relay.outbox.foreign.registry import Registration
from relay.outbox.foreign.table import literal
from relay.outbox.outcomes import acks_json, layers, setbacks_json
from relay.outbox.row import Row, Setback
from relay.outbox.source import IN_IDS, Source, id_list, next_autoincrement

NOTES = "main.relay_source_rows"
#: A note of which this holds tells of an earlier row with that id, once the id is pending again.
SPENT = "IN ('published', 'gone')"

NOTED_COLUMNS = (
    *("attempts", "refusals", "last_error", "retry_at_ms", "failed_at_ms", "published_at_ms"),
    *("stream", "stream_seq", "batch_seq"),
)

_PRUNE_STEP_ROWS = 1000
# A published note keeps a reused id from getting the same message id, so it outlives the longest
# duplicate window that is likely, whatever the retention.
_KEPT_AT_LEAST_MS = 3_600_000

_GENERATION = "(SELECT generation FROM main.relay_sources WHERE id = :source)"

# Each new row with a spent note's id is of the next generation, and starts without its failures.
_RENEW = f"""
    digest = excluded.digest, status = excluded.status,
    generation = generation + (status {SPENT}),
    attempts = iif(status {SPENT}, 0, attempts) + excluded.attempts,
    refusals = iif(status {SPENT}, 0, refusals) + excluded.refusals,
    last_error = coalesce(excluded.last_error, iif(status {SPENT}, NULL, last_error)),
    failed_at_ms = coalesce(excluded.failed_at_ms, iif(status {SPENT}, NULL, failed_at_ms)),
    retry_at_ms = excluded.retry_at_ms, published_at_ms = excluded.published_at_ms,
    stream = excluded.stream, stream_seq = excluded.stream_seq, batch_seq = excluded.batch_seq
"""

_NOTE_ACKS = f"""
INSERT INTO {NOTES}
    (source, generation, id, digest, status, published_at_ms, stream, stream_seq, batch_seq)
SELECT :source, {_GENERATION}, value ->> 0, CAST(unhex(value ->> 1) AS TEXT), 'published',
       value ->> 2, value ->> 3, value ->> 4, value ->> 5
FROM json_each(:outcomes) WHERE true
ON CONFLICT DO UPDATE SET {_RENEW}, body = NULL, headers = NULL, saved = 0
WHERE status <> 'discarded' OR digest <> excluded.digest
"""

_NOTE_SETBACKS = f"""
INSERT INTO {NOTES}
    (source, generation, id, digest, status, attempts, refusals, last_error, failed_at_ms,
     retry_at_ms)
SELECT :source, {_GENERATION}, value ->> 0, CAST(unhex(value ->> 1) AS TEXT),
       iif(value ->> 5 IS NULL, 'dead', 'pending'), 1,
       value ->> 2, value ->> 3, value ->> 4, value ->> 5
FROM json_each(:outcomes) WHERE true
ON CONFLICT DO UPDATE SET {_RENEW}
WHERE status <> 'discarded' OR digest <> excluded.digest
"""

_NOTE_DISCARDS = f"""
INSERT INTO {NOTES} (source, generation, id, digest, status, failed_at_ms)
SELECT :source, {_GENERATION}, id, CAST(token AS TEXT), 'discarded', :now_ms
FROM ({{rows}}) WHERE id {IN_IDS} AND status IN ('pending', 'dead')
ON CONFLICT DO UPDATE SET {_RENEW}
"""

_RETRY = f"""
UPDATE {NOTES} SET status = 'pending', refusals = 0, retry_at_ms = NULL
WHERE source = :source AND id {IN_IDS} AND status IN ('pending', 'dead')
"""

_COPY_TO_OUTBOX = f"""
INSERT INTO main.relay_outbox (message_id, subject, key, headers, body)
SELECT message_id, subject, key, headers, body FROM ({{rows}}) WHERE id {IN_IDS} ORDER BY id
"""


class ForeignSource(Source):
    #: SQL on `n`: whether a note has no more use but to say where its row landed.
    _is_history: str

    def __init__(self, projection: Projection, registration: Registration) -> None:
        self.name = projection.mapping.name
        self.schemas = tuple({"main", projection.table.schema})
        self._projection = projection
        self._number = registration.number
        self._table = f"{projection.table.sql} AS t"
        self._id = projection.id
        self._material = projection.material(registration.salt, registration.digested)
        self._digest = f"relay_digest({self._material})"
        self._its_note = f"n.source = {self._number} AND n.id = {self._id}"
        self._with_notes = f"{self._table} LEFT JOIN {NOTES} AS n ON {self._its_note}"
        self._last_id = f"(SELECT max({self._id}) FROM {self._table} WHERE {self._id} <= 9e18)"
        self._spellings = spellings(projection)

    def _says(self, status: str) -> str:
        """SQL on `t`: whether the table itself gives a row that status. It is never NULL."""
        mapping, table = self._projection.mapping, self._projection.table
        if mapping.status:
            column = table.column(mapping.status)
            tests = [f"{column.sql} = {literal(value)}" for value in self._spellings[status]]
            if status == "pending" and column.may_be_left_null:
                return f"({column.sql} IS NULL OR {' OR '.join(tests)})"
            return f"({column.sql} IS NOT NULL AND ({' OR '.join(tests) or 0}))"
        if mapping.published_at and status in ("pending", "published"):
            negation = "NOT" * (status == "published")
            return f"({table.column(mapping.published_at).sql} IS {negation} NULL)"
        return "1" if status == "pending" else "0"

    def _columns(self, spent: str, generation: str) -> dict[str, str]:
        """The view's columns but `status`. `spent` is SQL: whether `n` is of an earlier row."""
        message = self._projection.message
        # A row that is edited after it was sent keeps the id that it was sent with.
        digest = f"iif(n.status = 'published' AND NOT ({spent}), n.digest, {self._digest})"
        derived = f"{digest} || coalesce('-' || nullif({generation}, 0), '')"
        noted = {name: f"iif({spent}, NULL, n.{name})" for name in NOTED_COLUMNS}
        return {
            "id": self._id,
            "token": f"CAST({self._digest} AS BLOB)",
            "resend_of": "NULL",
            **message,
            "message_id": f"coalesce({message['message_id']}, {derived})",
            **noted,
            **{name: f"coalesce({noted[name]}, 0)" for name in ("attempts", "refusals")},
        }

    def _notes_of(self, sent: list[Row], setbacks: list[Setback]) -> list[tuple[str, Any]]:
        outcomes = [(_NOTE_SETBACKS, setbacks_json(layer)) for layer in layers(setbacks)]
        outcomes += [(_NOTE_ACKS, acks_json(sent))] if sent else []
        return [(sql, {"source": self._number, "outcomes": text}) for sql, text in outcomes]

    def _for(self, ids: list[int]) -> dict[str, Any]:
        return {"source": self._number, **id_list(ids)}

    def next_id(self, conn: apsw.Connection) -> int | None:
        return next_autoincrement(conn, self._projection.table.schema, self._projection.table.name)

    def warnings(self, conn: apsw.Connection) -> list[str]:
        if not (name := self._projection.mapping.status):
            return []
        column = self._projection.table.column(name).sql
        known = " OR ".join(map(self._says, self._spellings))
        newest = f"SELECT {column} AS value, {known} AS known FROM {self._table}"
        sql = f"""
            SELECT DISTINCT CAST(substr(quote(value), 1, 40) AS BLOB)
            FROM ({newest} ORDER BY {self._id} DESC LIMIT 1000) WHERE NOT known LIMIT 3
        """
        return [
            f"rows of {self.name} with {name} = {value.decode(errors='replace')} are never sent;"
            " if they should be, add that value to the source's `pending`"
            for (value,) in conn.execute(sql)
        ]

    def retry(self, conn: apsw.Connection, ids: list[int]) -> None:
        conn.execute(_RETRY, self._for(ids))

    def discard(self, conn: apsw.Connection, ids: list[int]) -> None:
        sql = _NOTE_DISCARDS.replace("{rows}", self.rows)
        conn.execute(sql, {**self._for(ids), "now_ms": now_ms()})

    def resend(self, conn: apsw.Connection, ids: list[int]) -> None:
        # The copies answer for these messages from now on.
        conn.execute(_COPY_TO_OUTBOX.replace("{rows}", self.rows), id_list(ids))
        forget = "SET stream = NULL, stream_seq = NULL, batch_seq = NULL"
        conn.execute(
            f"UPDATE {NOTES} {forget} WHERE source = :source AND id {IN_IDS}", self._for(ids)
        )

    def expired(
        self, conn: apsw.Connection, before_ms: int, after: int
    ) -> tuple[list[int], int | None]:
        """Only notes are ever removed. The table's rows are the application's to delete."""
        sql = f"""
            SELECT id, coalesce(published_at_ms, failed_at_ms, 0) <= :before_ms, {self._is_history}
            FROM {NOTES} AS n WHERE source = :source AND id > :after ORDER BY id LIMIT :limit
        """
        values = {"source": self._number, "after": after, "limit": _PRUNE_STEP_ROWS}
        values["before_ms"] = min(before_ms, now_ms() - _KEPT_AT_LEAST_MS)
        notes = list(conn.execute(sql, values))
        ids = [id_ for id_, old, history in notes if old and history]
        return ids, notes[-1][0] if any(old for _, old, _ in notes) else None

    def remove(self, conn: apsw.Connection, ids: list[int], before_ms: int) -> int:
        sql = f"""
            DELETE FROM {NOTES} AS n WHERE source = :source AND id {IN_IDS}
            AND coalesce(published_at_ms, failed_at_ms, 0) <= :before_ms AND {self._is_history}
        """
        conn.execute(sql, {**self._for(ids), "before_ms": before_ms})
        return conn.changes()


def select(columns: dict[str, str], rest: str) -> str:
    return f"SELECT {', '.join(f'{sql} AS {name}' for name, sql in columns.items())} FROM {rest}"


def spellings(projection: Projection) -> dict[str, list[Spelling]]:
    """For each status, the values that the table has for it."""
    mapping = projection.mapping
    numeric = mapping.status and projection.table.column(mapping.status).is_integer
    usual: tuple[Spelling, Spelling] = (0, 1) if numeric else ("pending", "published")
    pending = usual[0] if mapping.pending in (None, []) else mapping.pending
    assert pending is not None
    found = {
        "pending": pending if isinstance(pending, list) else [pending],
        "published": [usual[1] if mapping.published is None else mapping.published],
        "dead": [] if mapping.dead is None else [mapping.dead],
        "discarded": [] if mapping.discarded is None else [mapping.discarded],
    }
    values = [literal(value).strip("'") for values in found.values() for value in values]
    if len(set(values)) < len(values):
        raise ConfigError(f"source {mapping.name} spells two statuses alike; give each its own")
    return found
