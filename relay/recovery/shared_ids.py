"""Telling a database's own messages from those of another, which may have chosen the same ids."""

from collections import Counter
from collections.abc import Collection, Generator, Sequence
from contextlib import closing
from typing import Any

import apsw

from relay.broker.scan import Stored
from relay.broker.stream import Stream
from relay.outbox import eras
from relay.outbox.view import DUE_AT_MS, View

_MESSAGE = f"CAST(subject AS BLOB), coalesce(CAST(body AS BLOB), x''), {DUE_AT_MS}"
_WITH_IDS = """
SELECT CAST({sent_id} AS BLOB), {more}
FROM ({rows}) WHERE CAST({sent_id} AS BLOB) IN ({ids}) ORDER BY id DESC
"""


def own(
    sources: Sequence[View], stream: Stream, messages: Collection[Stored], conn: apsw.Connection
) -> dict[int, int]:
    """By sequence, when each of those that are its rows was due. 0 if the table has no time."""
    wanted, found = {(m.message_id, m.body): m for m in messages}, {}
    history = eras.History(conn)
    with closing(_rows(conn, sources, [id_ for id_, _ in wanted], _MESSAGE)) as rows:
        for id_, subject, body, due_at_ms in rows:
            if message := wanted.get((id_, body)):
                text = (subject or b"").decode(errors="replace")
                if history.may_have_sent(text, message.subject) or stream.config.subject_transform:
                    found[wanted.pop((id_, body)).seq] = due_at_ms
            if not wanted:
                break
    return found


def used(
    sources: Sequence[View], ids: Collection[bytes], times: int, conn: apsw.Connection
) -> set[bytes]:
    """Those that so many of its rows have."""
    counts, lacking = Counter[bytes](), set(ids)
    with closing(_rows(conn, sources, ids, "NULL")) as rows:
        for id_, _ in rows:
            counts[id_] += 1
            if counts[id_] == times:
                lacking.remove(id_)
            if not lacking:
                break
    return set(ids) - lacking


def _rows(
    conn: apsw.Connection, sources: Sequence[View], ids: Collection[bytes], more: str
) -> Generator[Any, None, None]:
    """No index leads to an id, so the newest come first, and the caller stops when it can."""
    parts = {"sent_id": eras.sent_id(conn), "ids": ", ".join(f"x'{id_.hex()}'" for id_ in ids)}
    for source in sources:
        with closing(conn.execute(_WITH_IDS.format(rows=source.rows, more=more, **parts))) as rows:
            yield from rows
