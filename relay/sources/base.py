"""What both kinds of foreign source share: a state row for each row that has been tried."""

from abc import abstractmethod
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import apsw
from msgspec import json
from msgspec.structs import replace

from relay.clock import now_ms
from relay.outbox.outcomes import failures_json, layers
from relay.outbox.row import Ack, Failure, Row
from relay.outbox.source import Expiry, Outbox, next_autoincrement
from relay.outbox.view import id_list
from relay.sources.projection import Projection
from relay.sources.registry import Change
from relay.sources.terms import DIGEST_CHARS, Terms

STATE_COLUMNS = (
    *("attempts", "refusals", "last_error", "retry_at_ms", "failed_at_ms", "published_at_ms"),
    *("error_code", "stream", "stream_seq", "batch_seq", "duplicate", "identity"),
)

_PRUNE_STEP_ROWS = 1000
# A published state row keeps a reused id from getting the same message id, so it outlives the
# longest duplicate window that is likely, whatever the retention.
_KEPT_AT_LEAST_MS = 3_600_000

# Once its id is pending again, a state row that is published or gone is about an earlier row. The
# new row is of the next generation, and starts with no failures.
_RENEW = """
    digest = excluded.digest, status = excluded.status,
    generation = generation + (status {spent}),
    attempts = iif(status {spent}, 0, attempts) + excluded.attempts,
    refusals = iif(status {spent}, 0, refusals) + excluded.refusals,
    last_error = coalesce(excluded.last_error, iif(status {spent}, NULL, last_error)),
    error_code = coalesce(excluded.error_code, iif(status {spent}, NULL, error_code)),
    failed_at_ms = coalesce(excluded.failed_at_ms, iif(status {spent}, NULL, failed_at_ms)),
    retry_at_ms = excluded.retry_at_ms, published_at_ms = excluded.published_at_ms,
    stream = excluded.stream, stream_seq = excluded.stream_seq, batch_seq = excluded.batch_seq,
    duplicate = excluded.duplicate, identity = excluded.identity
"""

_SAVE_ACKS = """
WITH run AS MATERIALIZED (
    SELECT value ->> 0 AS first_id, value ->> 1 AS first_seq, value ->> 2 AS batch_seq,
           value ->> 3 AS stream, value ->> 4 AS at_ms, value ->> 5 AS digests,
           value ->> 6 AS duplicate, value ->> 7 AS identity
    FROM json_each(?)
), outcome AS (
    SELECT first_id + key AS id, value AS digest, at_ms, stream, first_seq + key AS seq, batch_seq,
           duplicate, identity
    FROM run, json_each(digests)
)
INSERT INTO main.relay_source_rows
    (source, id, generation, digest, status, published_at_ms, stream, stream_seq, batch_seq,
     duplicate, identity)
SELECT {source}, {outcome_state_id}, {first_generation}, digest, 'published',
       at_ms, stream, seq, batch_seq, duplicate, identity
FROM outcome WHERE true
ON CONFLICT DO UPDATE SET {renew}, saved = 0, message_id = NULL, body = NULL, headers = NULL
WHERE status <> 'discarded' OR digest <> excluded.digest
"""

_SAVE_FAILURES = """
WITH outcome AS (
    SELECT value ->> 0 AS id, CAST(unhex(value ->> 1) AS TEXT) AS digest,
           value ->> 2 AS is_refusal, value ->> 3 AS error, value ->> 4 AS at_ms,
           value ->> 5 AS retry_at_ms, value ->> 6 AS code
    FROM json_each(?)
)
INSERT INTO main.relay_source_rows
    (source, id, generation, digest, status, attempts, refusals, last_error, failed_at_ms,
     retry_at_ms, error_code)
SELECT {source}, {outcome_state_id}, {first_generation}, digest,
       iif(retry_at_ms IS NULL, 'dead', 'pending'), 1, is_refusal, error, at_ms, retry_at_ms, code
FROM outcome WHERE true
ON CONFLICT DO UPDATE SET {renew}
WHERE status <> 'discarded' OR digest <> excluded.digest
"""

_SAVE_DISCARDS = """
INSERT INTO main.relay_source_rows (source, id, generation, digest, status, failed_at_ms)
SELECT {source}, state_id, {first_generation}, digest, 'discarded', :now_ms
FROM ({rows}) WHERE id {in_ids} AND status IN ('pending', 'dead')
ON CONFLICT DO UPDATE SET {renew}
"""

_RETRY = """
UPDATE main.relay_source_rows SET status = 'pending', refusals = 0, retry_at_ms = NULL
WHERE source = {source} AND status IN ('pending', 'dead')
  AND id IN (SELECT state_id FROM ({rows}) WHERE id {in_ids})
"""

# The copies answer for these messages from then on.
_RESEND = """
INSERT INTO main.relay_outbox (message_id, subject, key, headers, body)
SELECT message_id, subject, key, headers, body FROM ({rows}) WHERE id {in_ids} ORDER BY id
"""

_FORGET_PLACES = """
UPDATE main.relay_source_rows SET stream = NULL, stream_seq = NULL, batch_seq = NULL
WHERE source = {source} AND id IN (SELECT state_id FROM ({rows}) WHERE id {in_ids})
"""

_PRUNE_CANDIDATES = """
SELECT id, coalesce(published_at_ms, failed_at_ms, 0) <= :before_ms, {is_history} AND NOT {held}
FROM relay_source_rows AS n WHERE source = {source} AND id > :after ORDER BY id LIMIT +:limit
"""

_PRUNE = """
DELETE FROM main.relay_source_rows AS n
WHERE source = {source} AND id {in_ids}
  AND coalesce(published_at_ms, failed_at_ms, 0) <= :before_ms AND {is_history} AND NOT {held}
"""

_ROW_IDS = """
SELECT n.id, {id} FROM relay_source_rows AS n CROSS JOIN {table} ON {its_row}
WHERE n.id {in_ids}
"""

_ANY_MATCH = """
SELECT max(is_same) FROM (
    SELECT n.digest = {digest} AS is_same
    FROM relay_source_rows AS n CROSS JOIN {table} ON {its_row} ORDER BY n.id DESC LIMIT 100)
"""

_UNKNOWN_STATUSES = """
SELECT DISTINCT CAST(substr(quote(value), 1, 40) AS BLOB) FROM (
    SELECT {column} AS value,
           {says_pending} OR {says_published} OR {says_dead} OR {says_discarded} AS is_known
    FROM {table} ORDER BY {id} DESC LIMIT 1000
) WHERE NOT is_known LIMIT 3
"""


class ForeignSource(Outbox):
    """One table as it is defined at one time.

    Each kind defines these terms: `is_spent`, whether a state row is about an earlier row with this
    id; `token`, its digest and how many such rows there were; `sent_id`, the derived id that a
    published row went with; and `is_history`, whether a state row has no more use but to say where
    its row landed.
    """

    def __init__(self, projection: Projection, terms: Terms) -> None:
        self.name = projection.mapping.name
        self.tables = (projection.table.name,)
        self.schemas = tuple({"main", projection.table.schema})
        self.computed = projection.computed
        self.defaults = None if projection.mapping.body else projection.table.defaults_as_json()
        self._projection = projection
        # A derived id has the source's salt.
        is_derived = projection.message["message_id"] == "NULL"
        self._message = {**projection.message, "has_unique_id": "1" if is_derived else "0"}
        self._terms = terms
        self._sql = terms.fill
        terms.define(
            spent="IN ('published', 'gone')",
            renew=_RENEW,
            with_state="{table} LEFT JOIN relay_source_rows AS n ON {its_state}",
            last_state="(SELECT max(id) FROM relay_source_rows WHERE source = {source})",
            outcome_state_id="outcome.id",
            first_generation="coalesce((SELECT generation FROM relay_sources"
            " WHERE id = {source}), 0)",
        )

    def _columns(self) -> dict[str, str]:
        """The view's columns but `status`, with `state_id` and `digest` for this package."""
        message, sql = self._message, self._sql
        # A row that is edited after it was sent keeps the id that it was sent with.
        derived = sql("iif(n.status = 'published' AND NOT {is_spent}, {sent_id}, {token})")
        state = {name: sql("iif({is_spent}, NULL, n.{name})", name=name) for name in STATE_COLUMNS}
        token = sql("CAST({token} AS BLOB)")
        if given := message["message_id"] != "NULL":
            derived = f"coalesce({message['message_id']}, {derived})"
        return {
            "id": sql("{id}"),
            "state_id": sql("{state_id}"),
            "digest": sql("{digest}"),
            # NULL stands for the message id, which spares a backlog a second digest of each row.
            "token": token if given else f"iif(n.id IS NULL, NULL, {token})",
            "resend_of": "NULL",
            "waits_for": "NULL",
            **message,
            "message_id": derived,
            **state,
            **{name: f"coalesce({state[name]}, 0)" for name in ("attempts", "refusals")},
        }

    def _untried_columns(self, derived_id: str) -> dict[str, str]:
        """What a reader needs of them, for a row that has no state row."""
        message = self._message
        is_given = message["message_id"] != "NULL"
        return {
            **dict.fromkeys(("resend_of", "waits_for", *STATE_COLUMNS), "NULL"),
            **message,
            "id": self._projection.id,
            "status": "'pending'",
            "token": f"CAST({derived_id} AS BLOB)" if is_given else "NULL",
            "message_id": f"coalesce({message['message_id']}, {derived_id})",
        }

    def _digests(self, rows: list[Row]) -> list[str]:
        """As they were when the rows were read."""
        return [row.token[:DIGEST_CHARS].decode() for row in rows]

    def _state_writes(self, acks: list[Ack], failures: list[Failure]) -> list[tuple[str, Any]]:
        digests = self._digests([failure.row for failure in failures])
        failures = [
            replace(failure, row=replace(failure.row, token=digest.encode()))
            for failure, digest in zip(failures, digests, strict=True)
        ]
        writes = [(_SAVE_FAILURES, failures_json(layer)) for layer in layers(failures)]
        if runs := [run for ack in acks for run in _runs(ack, self._digests(ack.rows))]:
            writes.append((_SAVE_ACKS, json.encode(runs).decode()))
        return [(self._sql(template), (outcomes,)) for template, outcomes in writes]

    @abstractmethod
    def carry_over(self, conn: apsw.Connection, change: Change) -> None:
        """Make the state rows fit a table or a mapping that has just been registered."""

    def _has_other_digests(self, conn: apsw.Connection, change: Change) -> bool:
        # A column that is added in place of one that was dropped looks like a rename.
        is_lookalike = Change.RENAMED in change and not conn.execute(self._sql(_ANY_MATCH)).get
        return Change.NARROWED in change or is_lookalike

    def next_id(self, conn: apsw.Connection) -> int | None:
        return next_autoincrement(conn, self._projection.table.schema, self._projection.table.name)

    def warnings(self, conn: apsw.Connection) -> list[str]:
        if not (name := self._projection.mapping.status):
            return []
        sql = self._sql(_UNKNOWN_STATUSES, column=self._projection.table.column(name).sql)
        return [
            f"rows of {self.name} with {name} = {value.decode(errors='replace')} are never sent;"
            " if they should be, add that value to the source's `pending`"
            for (value,) in conn.execute(sql)
        ]

    def retry(self, conn: apsw.Connection, ids: list[int]) -> None:
        conn.execute(self._sql(_RETRY, rows=self.rows), id_list(ids))

    def discard(self, conn: apsw.Connection, ids: list[int]) -> None:
        conn.execute(
            self._sql(_SAVE_DISCARDS, rows=self.rows), {**id_list(ids), "now_ms": now_ms()}
        )

    def resend(self, conn: apsw.Connection, ids: list[int]) -> None:
        conn.execute(self._sql(_RESEND, rows=self.rows), id_list(ids))
        self.forget_places(conn, ids)

    def forget_places(self, conn: apsw.Connection, ids: list[int]) -> None:
        conn.execute(self._sql(_FORGET_PLACES, rows=self.rows), id_list(ids))

    def expired(
        self, conn: apsw.Connection, expiry: Expiry, after: int
    ) -> tuple[list[int], int | None]:
        """Only state rows are ever removed. The table's rows are the application's to delete."""
        before_ms = min(expiry.before_ms, now_ms() - _KEPT_AT_LEAST_MS)
        values = {"before_ms": before_ms, "after": after, "limit": _PRUNE_STEP_ROWS}
        held = expiry.held("relay_source_rows")
        states = list(conn.execute(self._sql(_PRUNE_CANDIDATES, held=held), values))
        ids = [id_ for id_, is_old, is_history in states if is_old and is_history]
        # Row ids follow time, so a step of young ones has passed all the old ones. Keys need not.
        goes_on = any(is_old or isinstance(id_, str) for id_, is_old, _ in states)
        return ids, states[-1][0] if goes_on else None

    def row_ids(self, conn: apsw.Connection, expired: list[int]) -> dict[int, int]:
        return dict(conn.execute(self._sql(_ROW_IDS), id_list(expired)))

    def remove(self, conn: apsw.Connection, ids: list[int], expiry: Expiry) -> int:
        sql = self._sql(_PRUNE, held=expiry.held("relay_source_rows"))
        conn.execute(sql, {**id_list(ids), "before_ms": expiry.before_ms})
        return conn.changes()


def _runs(ack: Ack, digests: list[str]) -> Iterator[tuple[object, ...]]:
    """Its rows in stretches of consecutive ids and sequences, which SQLite unpacks cheaply."""
    ids, seqs = [row.id for row in ack.rows], ack.seqs
    starts = {0}
    for numbers in filter(None, (ids, list(seqs or ()))):
        if numbers != list(range(numbers[0], numbers[0] + len(numbers))):
            starts.update(at for at in range(1, len(ids)) if numbers[at] != numbers[at - 1] + 1)
    identities = [row.identity for row in ack.rows]
    if len(set(identities)) > 1:
        starts.update(at for at in range(1, len(ids)) if identities[at] != identities[at - 1])
    for start, end in pairwise([*sorted(starts), len(ids)] if ids else []):
        first_seq = seqs[start] if seqs else None
        place = ids[start], first_seq, ack.batch_seq, ack.stream, ack.at_ms
        yield *place, digests[start:end], ack.is_duplicate, identities[start]
