"""What both kinds of foreign source share: `relay_source_rows`, a state row for each of its rows.

In every query `t` is the table and `n` is a row's state row.
"""

from typing import Any

import apsw

from relay.clock import now_ms
from relay.errors import ConfigError
from relay.outbox.foreign.mapping import Spelling
from relay.outbox.foreign.projection import Projection
from relay.outbox.foreign.registry import Registration
from relay.outbox.foreign.table import literal
from relay.outbox.outcomes import acks_json, failures_json, layers
from relay.outbox.row import Ack, Failure
from relay.outbox.source import Expiry, Outbox, next_autoincrement
from relay.outbox.view import IN_IDS, id_list

STATE = "main.relay_source_rows"
#: Once its id is pending again, a state row with such a status is about an earlier row.
SPENT = "IN ('published', 'gone')"

STATE_COLUMNS = (
    *("attempts", "refusals", "last_error", "retry_at_ms", "failed_at_ms", "published_at_ms"),
    *("stream", "stream_seq", "batch_seq"),
)

_PRUNE_STEP_ROWS = 1000
# A published state row keeps a reused id from getting the same message id, so it outlives the
# longest duplicate window that is likely, whatever the retention.
_KEPT_AT_LEAST_MS = 3_600_000

_GENERATION = "(SELECT generation FROM main.relay_sources WHERE id = :source)"

# A new row with a spent state row's id is of the next generation, and starts with no failures.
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

_SAVE_ACKS = f"""
INSERT INTO {STATE}
    (source, generation, id, digest, status, published_at_ms, stream, stream_seq, batch_seq)
SELECT :source, {_GENERATION}, value ->> 0, CAST(unhex(value ->> 1) AS TEXT), 'published',
       value ->> 2, value ->> 3, value ->> 4, value ->> 5
FROM json_each(:outcomes) WHERE true
ON CONFLICT DO UPDATE SET {_RENEW}, body = NULL, headers = NULL, saved = 0
WHERE status <> 'discarded' OR digest <> excluded.digest
"""

_SAVE_FAILURES = f"""
INSERT INTO {STATE}
    (source, generation, id, digest, status, attempts, refusals, last_error, failed_at_ms,
     retry_at_ms)
SELECT :source, {_GENERATION}, value ->> 0, CAST(unhex(value ->> 1) AS TEXT),
       iif(value ->> 5 IS NULL, 'dead', 'pending'), 1,
       value ->> 2, value ->> 3, value ->> 4, value ->> 5
FROM json_each(:outcomes) WHERE true
ON CONFLICT DO UPDATE SET {_RENEW}
WHERE status <> 'discarded' OR digest <> excluded.digest
"""

_SAVE_DISCARDS = f"""
INSERT INTO {STATE} (source, generation, id, digest, status, failed_at_ms)
SELECT :source, {_GENERATION}, id, CAST(token AS TEXT), 'discarded', :now_ms
FROM ({{rows}}) WHERE id {IN_IDS} AND status IN ('pending', 'dead')
ON CONFLICT DO UPDATE SET {_RENEW}
"""

_RETRY = f"""
UPDATE {STATE} SET status = 'pending', refusals = 0, retry_at_ms = NULL
WHERE source = :source AND id {IN_IDS} AND status IN ('pending', 'dead')
"""

_COPY_TO_OUTBOX = f"""
INSERT INTO main.relay_outbox (message_id, subject, key, headers, body)
SELECT message_id, subject, key, headers, body FROM ({{rows}}) WHERE id {IN_IDS} ORDER BY id
"""


class ForeignSource(Outbox):
    #: SQL on `n`: whether a state row has no more use but to say where its row landed.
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
        self._its_state = f"n.source = {self._number} AND n.id = {self._id}"
        self._with_state = f"{self._table} LEFT JOIN {STATE} AS n ON {self._its_state}"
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
        tracked = {name: f"iif({spent}, NULL, n.{name})" for name in STATE_COLUMNS}
        return {
            "id": self._id,
            "token": f"CAST({self._digest} AS BLOB)",
            "resend_of": "NULL",
            **message,
            "message_id": f"coalesce({message['message_id']}, {derived})",
            **tracked,
            **{name: f"coalesce({tracked[name]}, 0)" for name in ("attempts", "refusals")},
        }

    def _state_writes(self, acks: list[Ack], failures: list[Failure]) -> list[tuple[str, Any]]:
        outcomes = [(_SAVE_FAILURES, failures_json(layer)) for layer in layers(failures)]
        outcomes += [(_SAVE_ACKS, acks_json(acks))] if acks else []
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
        sql = _SAVE_DISCARDS.replace("{rows}", self.rows)
        conn.execute(sql, {**self._for(ids), "now_ms": now_ms()})

    def resend(self, conn: apsw.Connection, ids: list[int]) -> None:
        # The copies answer for these messages from now on.
        conn.execute(_COPY_TO_OUTBOX.replace("{rows}", self.rows), id_list(ids))
        forget = "SET stream = NULL, stream_seq = NULL, batch_seq = NULL"
        conn.execute(
            f"UPDATE {STATE} {forget} WHERE source = :source AND id {IN_IDS}", self._for(ids)
        )

    def expired(
        self, conn: apsw.Connection, expiry: Expiry, after: int
    ) -> tuple[list[int], int | None]:
        """Only state rows are ever removed. The table's rows are the application's to delete."""
        sql = f"""
            SELECT id, coalesce(published_at_ms, failed_at_ms, 0) <= :before_ms, {self._is_history}
            FROM {STATE} AS n WHERE source = :source AND id > :after ORDER BY id LIMIT :limit
        """
        values = {"source": self._number, "after": after, "limit": _PRUNE_STEP_ROWS}
        values["before_ms"] = min(expiry.before_ms, now_ms() - _KEPT_AT_LEAST_MS)
        states = list(conn.execute(sql, values))
        ids = [id_ for id_, old, history in states if old and history]
        return ids, states[-1][0] if any(old for _, old, _ in states) else None

    def remove(self, conn: apsw.Connection, ids: list[int], expiry: Expiry) -> int:
        sql = f"""
            DELETE FROM {STATE} AS n WHERE source = :source AND id {IN_IDS}
            AND coalesce(published_at_ms, failed_at_ms, 0) <= :before_ms AND {self._is_history}
        """
        conn.execute(sql, {**self._for(ids), "before_ms": expiry.before_ms})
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
