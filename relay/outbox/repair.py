"""An operator's changes to rows. Each is made in small transactions, and reports as it goes."""

from collections.abc import Callable, Iterable, Iterator

import apsw

from relay.db.transaction import considerate_transaction
from relay.outbox.control import announce_change
from relay.outbox.selection import Selection
from relay.outbox.source import END, IN_IDS, START, Source, id_list
from relay.outbox.wire import ORIGINAL_ID_HEADER

#: A pending row that has never failed has nothing to retry.
RETRYABLE = "status = 'dead' OR attempts > 0"
#: A resend to one channel is the ledger's to repeat.
REPLAYABLE = "resend_of IS NULL"

_REPLAY = f"""
INSERT INTO main.relay_outbox (subject, key, body, headers)
SELECT subject, key, body, json_set(
    iif(json_valid(CAST(headers AS TEXT)), iif(json_type(CAST(headers AS TEXT)) = 'object',
        CAST(headers AS TEXT), '{{}}'), '{{}}'),
    '$."{ORIGINAL_ID_HEADER}"', CAST(message_id AS TEXT))
FROM ({{rows}}) WHERE id {IN_IDS} ORDER BY id
"""

Change = Callable[[apsw.Connection, Source, list[int]], None]


def retry(conn: apsw.Connection, source: Source, ids: list[int]) -> None:
    source.retry(conn, ids)
    announce_change(conn)


def discard(conn: apsw.Connection, source: Source, ids: list[int]) -> None:
    source.discard(conn, ids)
    announce_change(conn)


def resend(conn: apsw.Connection, source: Source, ids: list[int]) -> None:
    source.resend(conn, ids)
    announce_change(conn)


def replay(conn: apsw.Connection, source: Source, ids: list[int]) -> None:
    conn.execute(_REPLAY.replace("{rows}", source.rows), id_list(ids))


def apply(
    conn: apsw.Connection, source: Source, steps: Iterable[list[int]], change: Change
) -> Iterator[int]:
    """Yields how many rows each step changed."""
    for ids in steps:
        with considerate_transaction(conn):
            change(conn, source, ids)
        yield len(ids)


def prune(
    conn: apsw.Connection, source: Source, selection: Selection, before_ms: int, dry_run: bool
) -> Iterator[int]:
    """Yields how many rows each step removed, or would."""
    after: int | None = START
    while after is not None:
        ids, after = source.expired(conn, before_ms, after)
        if ids and not (selection.is_everything and len(selection.statuses) > 1):
            chosen = selection.query(conn, source, "id").page(END, ids[0] - 1, ids[-1])
            ids = sorted(set(ids) & {id_ for (id_,) in chosen})
        removed = len(ids)
        if ids and not dry_run:
            with considerate_transaction(conn):
                removed = source.remove(conn, ids, before_ms)
        yield removed
