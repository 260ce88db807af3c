"""An operator's changes to rows. Each is a plan of short steps."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import apsw

from relay.errors import IllegalTransition
from relay.outbox import eras
from relay.outbox.control import announce_change
from relay.outbox.own import OwnTable
from relay.outbox.report import RowReport, rows
from relay.outbox.row import Reason
from relay.outbox.selection import Selection
from relay.outbox.source import Expiry, Repairable
from relay.outbox.subjects import check_subject
from relay.outbox.view import END, IN_IDS, START, id_list
from relay.outbox.wire import ORIGINAL_ID_HEADER
from relay.sqlite.steps import Plan

#: A pending row that has never failed has nothing to retry.
RETRYABLE = "status = 'dead' OR attempts > 0"
#: A resend to one channel is the ledger's to repeat.
REPLAYABLE = "resend_of IS NULL"

_REFUSALS = {reason for reason in Reason if reason.is_definite}

# Only one row of a subject is tried while the broker refuses that subject.
_AWAITS_REFUSED = f"""
SELECT 1 FROM main.relay_outbox AS waiting, main.relay_outbox AS tried
WHERE waiting.id = ? AND waiting.attempts = 0 AND tried.subject = waiting.subject
  AND tried.status = 'pending' AND tried.refusals
  AND tried.error_code IN ('{Reason.NO_STREAM}', '{Reason.DENIED}') LIMIT 1
"""

_REPLAY = f"""
INSERT INTO main.relay_outbox (subject, key, body, headers)
SELECT subject, key, body, json_set(
    iif(json_valid(CAST(headers AS TEXT)), iif(json_type(CAST(headers AS TEXT)) = 'object',
        CAST(headers AS TEXT), '{{}}'), '{{}}'),
    '$."{ORIGINAL_ID_HEADER}"', CAST({{sent_id}} AS TEXT))
FROM ({{rows}}) WHERE id {IN_IDS} ORDER BY id
"""

Change = Callable[[apsw.Connection, Repairable, list[int]], None]


def retry(conn: apsw.Connection, source: Repairable, ids: list[int]) -> None:
    source.retry(conn, ids)
    announce_change(conn)


def check_editable(conn: apsw.Connection, source: Repairable, row: RowReport) -> None:
    name = f"row {row['id']}"
    if not isinstance(source, OwnTable):
        raise IllegalTransition(
            f"{name} is in the application's table {source.name}, whose messages the relay never"
            " changes; correct the row or the source's `subject`, and then `relay retry` it"
        )
    if row["status"] not in ("pending", "dead"):
        raise IllegalTransition(f"{name} is {row['status']}, so it is too late to edit it")
    is_refused = row["error_code"] in _REFUSALS or row["status"] == "dead"
    if not is_refused and not conn.execute(_AWAITS_REFUSED, (row["id"],)).get:
        # The broker may have it under its present subject, with the ack lost or on its way.
        raise IllegalTransition(
            f"{name} is pending and the broker has not refused it, so it may be stored already;"
            " wait for its next try, or `relay discard` it"
        )
    if not rows(conn, source, Selection(ids=[row["id"]], condition=REPLAYABLE), 1):
        raise IllegalTransition(
            f"{name} is a resend to one channel, and its subject says which;"
            " `relay discard` it, and use `relay delivery retry`"
        )


def edit(conn: apsw.Connection, source: Repairable, id_: int, subject: str) -> None:
    """Give a row that `check_editable` has passed another subject, and another try."""
    sql = "UPDATE main.relay_outbox SET subject = ? WHERE id = ?"
    conn.execute(sql, (check_subject(subject), id_))
    retry(conn, source, [id_])


def discard(conn: apsw.Connection, source: Repairable, ids: list[int]) -> None:
    source.discard(conn, ids)
    announce_change(conn)


def resend(conn: apsw.Connection, source: Repairable, ids: list[int], keep_ids: bool) -> None:
    eras.resend(conn, source, ids, keep_ids)
    announce_change(conn)


def replay(conn: apsw.Connection, source: Repairable, ids: list[int]) -> None:
    sql = _REPLAY.replace("{sent_id}", eras.sent_id(conn)).replace("{rows}", source.rows)
    conn.execute(sql, id_list(ids))


def plan(source: Repairable, groups: Iterable[list[int]], change: Change) -> Plan:
    def step(conn: apsw.Connection, ids: list[int]) -> int:
        change(conn, source, ids)
        return len(ids)

    return (partial(step, ids=ids) for ids in groups)


def expired(
    conn: apsw.Connection, source: Repairable, expiry: Expiry, selection: Selection
) -> Iterator[list[int]]:
    """The selected rows that retention may remove, in groups, of which some may be empty."""
    after: int | None = START
    while after is not None:
        ids, after = source.expired(conn, expiry, after)
        if ids and not (selection.is_everything and len(selection.statuses) > 1):
            row_ids = source.row_ids(conn, ids)
            among = f"({selection.condition}) AND id IN ({', '.join(map(str, row_ids.values()))})"
            chosen = replace(selection, condition=among).query(conn, source, "id").page(END)
            kept = {id_ for (id_,) in chosen}
            ids = [id_ for id_ in ids if row_ids.get(id_) in kept]
        yield ids


def prune(
    conn: apsw.Connection, expiry: Expiry, sources: Sequence[Repairable], selection: Selection
) -> Plan:
    for source in sources:
        for ids in expired(conn, source, expiry, selection):
            yield partial(_remove, source, ids, expiry) if ids else None


def _remove(source: Repairable, ids: list[int], expiry: Expiry, conn: apsw.Connection) -> int:
    removed = source.remove(conn, ids, expiry)
    if isinstance(source, OwnTable) and conn.execute(source.top).get is None:
        # This clears the table's first page, where a producer's SQLite may have left copies.
        conn.execute("DELETE FROM main.relay_outbox")
    return removed
