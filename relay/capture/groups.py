"""Events in the outbox, followed until they are finished.

Those of one write have consecutive ids, and one row of `relay_capture_groups`. It goes when none of
them is pending or dead. So the groups say when a `t` may go, how far a scan is ahead of the
broker, and whether an event has ended in any way but being published.
"""

import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from itertools import accumulate
from typing import Any, NamedTuple

import apsw
from msgspec import json

from relay.capture.events import Events
from relay.capture.registry import Capture
from relay.outbox.ids import STAMP
from relay.sqlite.handle import Connection, handle

#: A scan's event counts once, and once more for each so many bytes.
_WEIGHT_BYTES = 2048
MOST_SETTLED = 512

#: Until its group has seen it, a published event must not be pruned, or it would seem lost.
IS_HELD = """
EXISTS (SELECT 1 FROM relay_capture_groups
        WHERE last_id = (SELECT min(last_id) FROM relay_capture_groups
                         WHERE last_id >= relay_outbox.id)
          AND first_id <= relay_outbox.id)
"""

# One statement, since the writer's thread waits for the interpreter after each. Message ids
# have one length, or the pipeline would mark the rows one by one, and hold the lock for longer.
_INSERT = """
INSERT INTO main.relay_outbox (subject, message_id, id_stamp, key, created_at_ms, body)
SELECT :subject, printf('%s%04d', :token, key), :stamp, :prefix || (value ->> 0), value ->> 1,
       CAST(substr(:bodies, value ->> 2, value ->> 3) AS TEXT)
FROM json_each(:index);
INSERT INTO main.relay_capture_groups (last_id, token, first_id, subject, weight)
VALUES (last_insert_rowid(), :token, last_insert_rowid() - :count + 1, :subject, :weight)
"""


def _among(status: str) -> str:
    return f"FROM relay_outbox WHERE status = '{status}' AND id BETWEEN first_id AND last_id"


_OURS = "substr(message_id, 1, length(token)) = token"

_FINISHED = f"""
SELECT json_group_array(json_array(last_id, token, subject, discarded, size - sent - discarded))
FROM (SELECT *, last_id - first_id + 1 AS size,
             (SELECT count(*) {_among("published")} AND {_OURS}) AS sent,
             (SELECT count(*) {_among("discarded")} AND {_OURS}) AS discarded
      FROM relay_capture_groups
      WHERE NOT EXISTS (SELECT 1 {_among("pending")}) AND NOT EXISTS (SELECT 1 {_among("dead")})
      LIMIT {MOST_SETTLED})
"""

_REMOVE = """
DELETE FROM main.relay_capture_groups
WHERE (last_id, token) IN (SELECT value ->> 0, value ->> 1 FROM json_each(?))
"""

_AHEAD = f"""
SELECT total(weight * (SELECT count(*) {_among("pending")}) + (SELECT count(*) {_among("dead")}))
FROM relay_capture_groups WHERE subject = ? AND weight > 0
"""

_DEAD = (
    f"SELECT total((SELECT count(*) {_among('dead')})) FROM relay_capture_groups WHERE subject = ?"
)

_SPANS = """
SELECT json_group_array(json_array(first_id, last_id)) FROM main.relay_capture_groups
WHERE last_id BETWEEN :low
  AND coalesce((SELECT min(last_id) FROM main.relay_capture_groups WHERE last_id >= :high), :high)
"""


def writes(capture: Capture, events: Events, *, is_scan: bool) -> list[tuple[str, dict[str, Any]]]:
    """The statement that puts the events in the outbox, if there are any."""
    if not (ordered := events.in_order()):
        return []
    keys, times_ms, bodies = zip(*ordered, strict=True)
    sizes = list(map(len, bodies))
    index = list(zip(keys, times_ms, accumulate(sizes, initial=1), sizes, strict=False))
    values = {
        "subject": capture.subject,
        # A key has a lower limit than a subject's and a row's name together.
        "prefix": capture.subject[:128],
        "token": (token := capture.salt + secrets.token_hex(10)),
        "stamp": token[STAMP],
        "bodies": b"".join(bodies),
        "index": json.encode(index).decode(),
        "count": len(sizes),
        "weight": 1 + sum(sizes) // len(sizes) // _WEIGHT_BYTES if is_scan else 0,
    }
    return [(_INSERT, values)]


class Finished(NamedTuple):
    last_id: int
    token: str
    subject: str
    discarded: int
    #: Events that somebody deleted from the outbox.
    missing: int


def finished(conn: apsw.Connection) -> list[Finished]:
    return json.decode(conn.execute(_FINISHED).get, type=list[Finished])


def remove(conn: apsw.Connection, groups: list[Finished]) -> None:
    conn.execute(_REMOVE, (json.encode(groups).decode(),))


def any_open(conn: Connection, subject: str | None = None) -> bool:
    where, values = ("", ()) if subject is None else ("WHERE subject = ?", (subject,))
    return bool(handle(conn).execute(f"SELECT 1 FROM relay_capture_groups {where} LIMIT 1", values))


def scan_ahead(conn: apsw.Connection, subject: str) -> int:
    """The weight of a backfill's or a check's events that are not finished."""
    return int(conn.execute(_AHEAD, (subject,)).get)


def dead(conn: apsw.Connection, subject: str) -> int:
    return int(conn.execute(_DEAD, (subject,)).get)


def strays(conn: apsw.Connection, ids: Iterable[int]) -> list[int]:
    """Those that are in no group: old events that were sent again.

    It runs under the write lock with each batch of marks, so it looks up groups and not rows.
    """
    left = sorted(ids)
    spans = conn.execute(_SPANS, {"low": left[0], "high": left[-1]}).get if left else "[]"
    for first_id, last_id in json.decode(spans):
        del left[bisect_left(left, first_id) : bisect_right(left, last_id)]
    return left


def is_in_outbox(conn: apsw.Connection, id_: int, message_id: bytes) -> bool:
    sql = "SELECT CAST(message_id AS BLOB) FROM main.relay_outbox WHERE id = ?"
    return bool(conn.execute(sql, (id_,)).get == message_id)
