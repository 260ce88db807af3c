"""Choosing deliveries, and an operator's changes to them.

A change runs in the caller's transaction, and returns how many deliveries it changed: one whose
status has moved on since it was chosen is left alone.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from os import fsencode
from typing import Any

import apsw

from relay.channels.model import OPEN, STATUSES, Why
from relay.clock import now_ms
from relay.outbox import eras
from relay.outbox.control import announce_change
from relay.outbox.subjects import REDO_PREFIX
from relay.outbox.view import IN_IDS, id_list
from relay.outbox.wire import ORIGINAL_ID_HEADER, ORIGINAL_SUBJECT_HEADER
from relay.schema.schema import has_part, pristine
from relay.sqlite.steps import fitting

#: SQL for the id that the broker has for a delivery `d` of the row `o`.
SENT_ID = "(coalesce(o.identity, '') || d.message_id)"

_STEP_ROWS = 500
_MOST_EXPIRED_IDS = 20

_REPORTED = """
id, message_id, channel, pattern, status, retry_times, reason, execution_id, outbox_id, stream_seq,
resend_id, event_at_ms, created_at_ms, updated_at_ms
"""

_OF_ROW = "(SELECT {} FROM relay_outbox WHERE relay_outbox.id = outbox_id)"

_COUNT = f"SELECT count(*) FROM relay_deliveries WHERE status = ? AND channel = ? AND {OPEN}"

_EXPIRED = f"""
SELECT id FROM relay_deliveries INDEXED BY relay_deliveries_open
WHERE status = 'closed' AND channel = ? AND reason = '{Why.DROPPED}'
"""

_CHOSEN = f"""
SELECT id FROM relay_deliveries
WHERE id {IN_IDS} AND status <> 'acked' AND instr(:statuses, status)
"""

_WITHDRAW_RESENDS = f"""
UPDATE relay_outbox SET status = 'discarded', retry_at_ms = NULL, failed_at_ms = :now_ms
WHERE id IN (SELECT resend_id FROM relay_deliveries WHERE id {IN_IDS})
  AND +status IN ('pending', 'dead')
"""

_SETTLE = f"""
UPDATE relay_deliveries SET status = :status, reason = :reason, updated_at_ms = :now_ms
WHERE id {IN_IDS}
"""

_DELETE = f"DELETE FROM relay_deliveries WHERE id {IN_IDS}"

_TOP = "SELECT coalesce(max(id), 0) FROM relay_outbox"

# It has no key, so it neither waits for the message's successors nor holds them.
# A row that is pending again, after a rollback, is already on its way to the channel.
_RESEND = f"""
INSERT INTO relay_outbox (resend_of, subject, body, headers)
SELECT d.id, '{REDO_PREFIX}' || c.stream || '.' || c.name, o.body, json_set(
    iif(json_valid(CAST(o.headers AS TEXT)) AND instr(CAST(o.headers AS TEXT), '{{'),
        CAST(o.headers AS TEXT), '{{}}'),
    '$."{ORIGINAL_ID_HEADER}"', {SENT_ID},
    '$."{ORIGINAL_SUBJECT_HEADER}"', <subject>)
FROM relay_deliveries AS d
CROSS JOIN relay_channels AS c ON c.name = d.channel AND c.resends
CROSS JOIN relay_outbox AS o ON o.id = d.outbox_id AND o.status <> 'pending'
WHERE d.id {IN_IDS} ORDER BY d.id
"""

# The sequence of one that is closed or in doubt may be another message's by now.
_AWAIT_RESENDS = """
UPDATE relay_deliveries
SET status = 'created', retry_times = 0, reason = NULL, updated_at_ms = :now_ms,
    stream_seq = iif(status = 'closed' OR until_ms, NULL, stream_seq), until_ms = NULL,
    resend_id = resend.row_id, resend_seq = NULL
FROM (SELECT id AS row_id, resend_of FROM relay_outbox WHERE id > :top) AS resend
WHERE id = resend.resend_of
"""

_REFUSE = f"""
UPDATE relay_outbox SET status = 'discarded', last_error = :reason, failed_at_ms = :now_ms
WHERE id {IN_IDS} AND +status = 'pending';

UPDATE relay_deliveries SET status = 'error', reason = :reason, updated_at_ms = :now_ms
WHERE id IN (SELECT resend_of FROM relay_outbox WHERE id {IN_IDS})
  AND +status = 'created' AND +resend_id {IN_IDS}
"""


@dataclass(frozen=True)
class Filter:
    """The deliveries that meet every condition that is set."""

    statuses: Sequence[str] = STATUSES
    ids: Sequence[int] = ()
    channel: str | None = None
    message_id: str | None = None
    execution_id: str | None = None
    since_ms: int | None = None
    key: str | None = None

    @property
    def is_everything(self) -> bool:
        return self == Filter(self.statuses)

    def count(self, conn: apsw.Connection) -> int:
        return int(self._select(conn, "count(*)").get)

    def channels(self, conn: apsw.Connection) -> list[str]:
        return [name for (name,) in self._select(conn, "DISTINCT channel")]

    def any_ids(self, conn: apsw.Connection, limit: int) -> list[int]:
        return [id_ for (id_,) in self._select(conn, "id", f"LIMIT {limit:d}")]

    def report(self, conn: apsw.Connection, limit: int, newest: bool) -> list[dict[str, Any]]:
        """The oldest or the newest so many, oldest first."""
        of_row = (f"{_OF_ROW.format(f'CAST({c} AS TEXT)')} AS {c}" for c in ("subject", "key"))
        columns = ", ".join([_REPORTED, *of_row])
        rows = self._select(conn, columns, f"ORDER BY id {'DESC' * newest} LIMIT {limit:d}")
        found = [dict(zip(dict(rows.get_description()), row, strict=True)) for row in rows]
        return found[::-1] if newest else found

    def in_steps(self, conn: apsw.Connection) -> Iterator[list[int]]:
        """The ids, oldest first, in lists that one short transaction can copy the bodies of."""
        columns = f"id, {_OF_ROW.format('coalesce(octet_length(body), 0)')}"
        after, last = 0, self._select(conn, "max(id)").get or 0
        while True:
            # By id alone: going through the index of statuses would sort anew for each step.
            rest = f"AND id > {after:d} AND id <= {last:d} ORDER BY id LIMIT {_STEP_ROWS}"
            if not (rows := list(self._select(conn, columns, rest, "NOT INDEXED"))):
                return
            ids = [id_ for id_, _ in rows[: fitting(size or 0 for _, size in rows)]]
            yield ids
            after = ids[-1]

    def _select(
        self, conn: apsw.Connection, columns: str, rest: str = "", index: str = ""
    ) -> apsw.Cursor:
        chosen = [status for status in STATUSES if status in self.statuses]
        terms = ["status IN ('{}')".format("', '".join(chosen))]
        values: dict[str, Any] = {}
        if "acked" not in chosen:
            terms.append(OPEN)
        if self.ids:
            terms.append(f"id {IN_IDS}")
            values |= id_list(self.ids)
        for column in ("channel", "execution_id", "key"):
            if (text := getattr(self, column)) is not None:
                stored = _OF_ROW.format("CAST(key AS TEXT)") if column == "key" else column
                terms.append(f"{stored} = CAST(:{column} AS TEXT)")
                values[column] = fsencode(text)
        if self.message_id is not None:
            # A service knows the id as it was sent, behind the database's identity.
            terms.append("message_id IN (CAST(:sent AS TEXT), CAST(:given AS TEXT))")
            given = eras.given_id(conn, self.message_id) or self.message_id
            values |= {"sent": fsencode(self.message_id), "given": fsencode(given)}
        if self.since_ms is not None:
            terms.append(f"event_at_ms >= {self.since_ms:d}")
        sql = f"SELECT {columns} FROM relay_deliveries {index} WHERE {' AND '.join(terms)} {rest}"
        if not has_part(conn, "channels"):
            conn = _no_deliveries()
        return conn.execute(sql, values)


_no_deliveries = cache(pristine)


def count(conn: apsw.Connection, channel: str, status: str) -> int:
    """Of any status but `acked`."""
    return int(conn.execute(_COUNT, (status, channel)).get)


def expired(conn: apsw.Connection, channel: str) -> tuple[int, list[int]]:
    """How many of its messages left the stream before the service had acknowledged them.

    With the ids of the oldest, if an operator has closed others, which have the same status.
    """
    if not (closed := count(conn, channel, "closed")):
        return 0, []
    total = conn.execute(f"SELECT count(*) FROM ({_EXPIRED})", (channel,)).get
    oldest = f"{_EXPIRED} ORDER BY id LIMIT {_MOST_EXPIRED_IDS * (total < closed)}"
    return total, [id_ for (id_,) in conn.execute(oldest, (channel,))]


def sent_subject(conn: apsw.Connection) -> str:
    """SQL for the subject that the broker has for the row `o`."""
    template = apsw.format_sql_value(eras.current(conn).subject("{subject}"))
    subject = "CAST(o.subject AS TEXT)"
    is_templated = "o.identity <> '' AND o.resend_of IS NULL"
    return f"iif({is_templated}, replace({template}, '{{subject}}', {subject}), {subject})"


def settle(
    conn: apsw.Connection, ids: list[int], statuses: Sequence[str], to: str, why: Why = Why.BY_HAND
) -> int:
    taken = _take(conn, ids, statuses)
    conn.execute(_SETTLE, {**taken, "status": to, "reason": why, "now_ms": now_ms()})
    return conn.changes()


def clear(conn: apsw.Connection, ids: list[int], statuses: Sequence[str]) -> int:
    conn.execute(_DELETE, _take(conn, ids, statuses))
    return conn.changes()


def resend(conn: apsw.Connection, ids: list[int], statuses: Sequence[str]) -> int:
    taken, top = _take(conn, ids, statuses), conn.execute(_TOP).get
    conn.execute(_RESEND.replace("<subject>", sent_subject(conn)), taken)
    conn.execute(_AWAIT_RESENDS, {"top": top, "now_ms": now_ms()})
    return conn.changes()


def refuse_resends(conn: apsw.Connection, ids: list[int], cause: str) -> None:
    """These are the ids of their outbox rows."""
    reason = f"{Why.REFUSED}: {cause}"
    conn.execute(_REFUSE, {**id_list(ids), "reason": reason, "now_ms": now_ms()})


def _take(conn: apsw.Connection, ids: list[int], statuses: Sequence[str]) -> dict[str, str]:
    """Those that still have one of the statuses, with any resend that has not gone withdrawn."""
    found = conn.execute(_CHOSEN, {**id_list(ids), "statuses": " ".join(statuses)})
    taken = id_list([id_ for (id_,) in found])
    conn.execute(_WITHDRAW_RESENDS, {**taken, "now_ms": now_ms()})
    if conn.changes():
        announce_change(conn)
    return taken
