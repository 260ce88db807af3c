"""The source for the relay's own table, `relay_outbox`.

Outcomes are written in few statements, each for many rows: apsw gives up the interpreter for every
statement, and waiting to get it back would otherwise lengthen the write lock.
"""

from contextlib import ExitStack
from operator import attrgetter
from typing import Any, cast

import apsw

from relay.clock import now_ms
from relay.outbox.delayed import IS_DELAYED
from relay.outbox.ids import IS_STAMPED
from relay.outbox.outcomes import PADDING_BYTES, acks_json, failures_json, layers, padding_left
from relay.outbox.row import HUGE_BYTES, MESSAGE_ID, Ack, Failure
from relay.outbox.source import Expiry, Outbox, Write, next_autoincrement
from relay.outbox.streams import note_pruning
from relay.outbox.view import DUE_AT_MS, IN_IDS, IS_DUE, Backlog, id_list
from relay.sqlite.large import set_aside
from relay.sqlite.steps import fitting

TABLE = "relay_outbox"

_SHORTEST_RUN = 32
_PRUNE_STEP_ROWS = 2000

_COUNT = "SELECT count(*) FROM main.relay_outbox WHERE status = '{}'"
_BACKLOG = f"""
SELECT ({_COUNT.format("pending")}), ({_COUNT.format("dead")}), (
    SELECT {DUE_AT_MS} FROM main.relay_outbox WHERE status = 'pending' AND {IS_DUE}
    ORDER BY id LIMIT 1)
"""

# With no function and no ABORT in an UPDATE, SQLite need not first copy each page that it changes.
# So the rows are checked apart. An id that was sent has no line end.
_IS_INTACT = """
SELECT count(*) = :last - :first + 1 AND CAST(group_concat(message_id, char(10)) AS BLOB) = :tokens
FROM main.relay_outbox WHERE id BETWEEN :first AND :last AND +status = 'pending'
"""
_MARK_RUN = """
UPDATE {or_fail} main.relay_outbox
SET status = 'published', published_at_ms = :at_ms, retry_at_ms = NULL, stream = :stream,
    stream_seq = :first_seq + (id - :first), batch_seq = :batch_seq, duplicate = :duplicate,
    identity = :identity, padding = :padding
WHERE id BETWEEN :first AND :last AND +status = 'pending'
"""
_HAS_OTHER_TRIGGERS = """
SELECT count(*) FROM main.sqlite_master
WHERE type = 'trigger' AND tbl_name = 'relay_outbox' COLLATE NOCASE
  AND name NOT GLOB 'relay_*'
"""

# A row that was discarded on its way is in the stream all the same.
_MARK_EACH = """
UPDATE main.relay_outbox
SET status = 'published', published_at_ms = value ->> 2, retry_at_ms = NULL, stream = value ->> 3,
    stream_seq = value ->> 4, batch_seq = value ->> 5, duplicate = value ->> 6,
    identity = value ->> 7, padding = zeroblob(value ->> 8)
FROM (SELECT value FROM json_each(?))
WHERE id = value ->> 0 AND +status IN ('pending', 'discarded')
  AND CAST(message_id AS BLOB) = unhex(value ->> 1)
"""

_NOTE_UNMARKED = """
UPDATE main.relay_outbox
SET attempts = attempts + 1, failed_at_ms = value ->> 2, error_code = 'unmarked',
    last_error = 'the broker has it, but a trigger on relay_outbox keeps it pending, so it will be'
        || ' sent again; mend or drop the trigger'
FROM (SELECT value FROM json_each(?))
WHERE id = value ->> 0 AND +status = 'pending' AND CAST(message_id AS BLOB) = unhex(value ->> 1)
"""

_MARK_FAILED = f"""
UPDATE main.relay_outbox
SET attempts = attempts + 1, refusals = refusals + (value ->> 2), last_error = value ->> 3,
    failed_at_ms = value ->> 4, retry_at_ms = value ->> 5, error_code = value ->> 6,
    status = iif(value ->> 5 IS NULL, 'dead', 'pending')
FROM (SELECT value FROM json_each(?))
WHERE id = value ->> 0 AND +status = 'pending'
  AND CAST({MESSAGE_ID} AS BLOB) = unhex(value ->> 1)
"""

_STILL_HUGE = f"""
SELECT id FROM main.relay_outbox WHERE id {IN_IDS} AND octet_length(body) > {HUGE_BYTES}
"""

_RETRY = f"""
UPDATE main.relay_outbox SET status = 'pending', retry_at_ms = NULL, refusals = 0
WHERE id {IN_IDS} AND status IN ('pending', 'dead')
"""

_DISCARD = f"""
UPDATE main.relay_outbox SET status = 'discarded', retry_at_ms = NULL, failed_at_ms = :now_ms
WHERE id {IN_IDS} AND status IN ('pending', 'dead')
"""

_RESEND = f"""
UPDATE main.relay_outbox
SET status = 'pending', refusals = 0, published_at_ms = NULL, stream = NULL, stream_seq = NULL,
    batch_seq = NULL, duplicate = NULL, identity = NULL, padding = zeroblob({PADDING_BYTES})
WHERE id {IN_IDS} AND status = 'published'
"""

_PRUNE_CANDIDATES = """
SELECT id, coalesce(octet_length(body), 0), CAST(created_at_ms AS INTEGER) > :before_ms AS young,
    {expired} AS expired
FROM main.relay_outbox WHERE id > :after ORDER BY id LIMIT +:limit
"""

_EXPIRED = """
status IN ('published', 'discarded')
AND coalesce(iif(status = 'published', published_at_ms, failed_at_ms), created_at_ms) <= :before_ms
"""

# Without the holds, which are slow to compile for each of many databases.
_ANY_OLD = f"""
SELECT 1 FROM ({_PRUNE_CANDIDATES.format(expired=_EXPIRED)}) WHERE expired OR young IS NOT 1 LIMIT 1
"""

_id, _token, _identity = attrgetter("id"), attrgetter("token"), attrgetter("identity")


class OwnTable(Outbox):
    name = TABLE
    only_appends = True
    rows = (
        f"SELECT *, NULL AS token, id AS state_id, {IS_STAMPED} AS has_unique_id"
        " FROM main.relay_outbox"
    )
    pending = (f"{rows} WHERE status = 'pending'",)
    dead = f"{rows} WHERE status = 'dead'"
    top = "SELECT max(id) FROM main.relay_outbox"
    timetable = (
        "SELECT id, deliver_at_ms FROM main.relay_outbox INDEXED BY relay_outbox_delayed"
        f" WHERE {IS_DELAYED}"
    )

    # A closed database compiles these at each visit, and through `rows` that takes twice as long.

    def count(self, conn: apsw.Connection, status: str, where: str = "1", **values: int) -> int:
        return int(conn.execute(f"{_COUNT.format(status)} AND {where}", values).get)

    def backlog(self, conn: apsw.Connection, now_ms: int) -> Backlog:
        return Backlog(*conn.execute(_BACKLOG, {"now_ms": now_ms}).get)

    def prepare(self, acks: list[Ack], failures: list[Failure]) -> list[Write]:
        # A row can fail and then succeed within one group, never the other way round.
        statements = [(_MARK_FAILED, failures_json(layer)) for layer in layers(failures)]
        runs, loose = [], []
        for ack in acks:
            if run := _as_run(ack):
                runs.append((ack, run))
            else:
                loose.append(ack)
        if loose:
            statements.append((_MARK_EACH, acks_json(loose)))
        huge = [failure.row.id for failure in failures if failure.row.size > HUGE_BYTES]

        def write(conn: apsw.Connection) -> None:
            with ExitStack() as stack:
                for (id_,) in conn.execute(_STILL_HUGE, id_list(huge)).fetchall() if huge else ():
                    stack.enter_context(set_aside(conn, TABLE, "body", cast(int, id_)))
                for sql, outcomes in statements:
                    conn.execute(sql, (outcomes,))
            has_triggers = acks and conn.execute(_HAS_OTHER_TRIGGERS).get
            for ack, run in runs:
                if conn.execute(_IS_INTACT, run).get:
                    # OR FAIL would override the conflict clauses in an application's trigger.
                    conn.execute(_MARK_RUN.format(or_fail="" if has_triggers else "OR FAIL"), run)
                else:
                    conn.execute(_MARK_EACH, (acks_json([ack]),))
            if has_triggers:
                conn.execute(_NOTE_UNMARKED, (acks_json(acks),))

        return [write]

    def next_id(self, conn: apsw.Connection) -> int | None:
        return next_autoincrement(conn, "main", TABLE)

    def retry(self, conn: apsw.Connection, ids: list[int]) -> None:
        conn.execute(_RETRY, id_list(ids))

    def discard(self, conn: apsw.Connection, ids: list[int]) -> None:
        conn.execute(_DISCARD, {**id_list(ids), "now_ms": now_ms()})

    def resend(self, conn: apsw.Connection, ids: list[int]) -> None:
        conn.execute(_RESEND, id_list(ids))

    def forget_places(self, conn: apsw.Connection, ids: list[int]) -> None:
        sql = f"UPDATE main.relay_outbox SET stream_seq = NULL, batch_seq = NULL WHERE id {IN_IDS}"
        conn.execute(sql, id_list(ids))

    def expired(
        self, conn: apsw.Connection, expiry: Expiry, after: int
    ) -> tuple[list[int], int | None]:
        values = {"before_ms": expiry.before_ms, "after": after, "limit": _PRUNE_STEP_ROWS}
        # Ids follow time, so a step that meets only young rows has passed all the old ones.
        if not conn.execute(_ANY_OLD, values).get:
            return [], None
        sql = _PRUNE_CANDIDATES.format(expired=f"{_EXPIRED} AND NOT {expiry.held(TABLE)}")
        rows = list(conn.execute(sql, values))
        rows = rows[: fitting(size if expired else 0 for _, size, _, expired in rows)]
        return [id_ for id_, _, _, expired in rows if expired], rows[-1][0] if rows else None

    def remove(self, conn: apsw.Connection, ids: list[int], expiry: Expiry) -> int:
        note_pruning(conn, ids)
        conn.execute(
            f"DELETE FROM main.relay_outbox WHERE id {IN_IDS}"
            f" AND {_EXPIRED} AND NOT {expiry.held(TABLE)}",
            {**id_list(ids), "before_ms": expiry.before_ms},
        )
        return conn.changes()


def _as_run(ack: Ack) -> dict[str, Any] | None:
    """The values for one range UPDATE, if ids and sequences are consecutive and all else alike."""
    rows, seqs, first = ack.rows, ack.seqs, ack.rows[0]
    if len(rows) < _SHORTEST_RUN or not _is_run(list(map(_id, rows))):
        return None
    if seqs and not _is_run(list(seqs)):
        return None
    paddings = {padding_left(ack, seqs[at] if seqs else None, first.identity) for at in (0, -1)}
    if len(paddings) > 1 or len(set(map(_identity, rows))) > 1:
        return None
    return {
        "first": first.id,
        "last": rows[-1].id,
        "at_ms": ack.at_ms,
        "stream": ack.stream,
        "first_seq": seqs[0] if seqs else None,
        "batch_seq": ack.batch_seq,
        "duplicate": ack.is_duplicate,
        "identity": first.identity,
        "padding": bytes(paddings.pop()),
        "tokens": b"\n".join(map(_token, rows)),
    }


def _is_run(numbers: list[int]) -> bool:
    return numbers == list(range(numbers[0], numbers[0] + len(numbers)))
