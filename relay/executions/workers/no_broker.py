"""With no broker there is no relay, so a worker sees to events, frames and retention itself."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from relay import clock
from relay.executions import retention
from relay.executions.rows import PART, places
from relay.logs import Alarm
from relay.outbox.source import Expiry
from relay.schema.opening import BUSY_TIMEOUT_MS
from relay.schema.schema import has_part
from relay.sqlite.handle import Connection, Handle
from relay.sqlite.pragmas import pragma
from relay.sqlite.steps import Plan, fitting, run_steps

_STEP_ROWS = 500

# The application's own messages are left as they are.
_OURS = """(
    EXISTS (SELECT 1 FROM relay_execution_events WHERE outbox_id = id)
    OR key GLOB 'frames:*' AND subject GLOB 'frames.*'
)"""

_PENDING = f"""
SELECT coalesce(length(body), 0), id, {_OURS} FROM relay_outbox
WHERE status = 'pending' AND id > :after ORDER BY id LIMIT {_STEP_ROWS}
"""

_DISCARD = """
UPDATE relay_outbox
SET status = 'discarded', retry_at_ms = NULL, failed_at_ms = {at_ms},
    last_error = 'there is no broker'
WHERE status = 'pending' AND id IN ({ids})
"""

# Ids follow time, so the walk can end at the first young row.
_OLD = f"""
SELECT size, id, is_ours FROM (
    SELECT coalesce(length(body), 0) AS size, id, created_at_ms,
        status = 'discarded' AND {_OURS} AS is_ours
    FROM relay_outbox WHERE id > :after ORDER BY id LIMIT {_STEP_ROWS}
) WHERE created_at_ms <= :before_ms ORDER BY id
"""

_DELETE = "DELETE FROM relay_outbox WHERE status = 'discarded' AND id IN ({ids})"


class Housekeeper:
    def __init__(
        self,
        is_served: Callable[[Path], bool],
        retention_s: float | None,
        holds: Callable[[Connection], Mapping[str, str]],
    ) -> None:
        self._is_served = is_served
        self._retention_s = retention_s
        self._holds = holds
        self._relay_is_active = Alarm("--no-broker is ignored", "--no-broker applies again")
        self._cannot_tidy = Alarm("cannot discard events or apply retention", "retention works")
        #: For a database that is closed.
        self.every_s = math.inf if retention_s is None else max(2.0, retention_s / 10)

    def tidy(self, path: Path, connect: Callable[[], AbstractContextManager[Handle]]) -> None:
        """Discard the pending events and frames, and remove what is older than retention."""
        if self._is_served(path):
            self._relay_is_active.report("a relay is active on this database, and sends its rows")
            return
        self._relay_is_active.end()
        try:
            with (
                connect() as db,
                pragma(db, "busy_timeout", BUSY_TIMEOUT_MS),
                pragma(db, "secure_delete", 1),
            ):
                sum(run_steps(db.conn, self._plan(db)))
        except Exception as error:
            self._cannot_tidy.report(str(error))
        else:
            self._cannot_tidy.end()

    def _plan(self, db: Handle) -> Plan:
        if not has_part(db, PART):
            return
        now_ms = clock.now_ms()
        yield from _walk(db, _PENDING, now_ms, _DISCARD)
        if self._retention_s is not None:
            before_ms = now_ms - round(self._retention_s * 1000)
            yield from _walk(db, _OLD, before_ms, _DELETE)
            yield from retention.prune(db, Expiry(before_ms, self._holds(db)))


def _walk(db: Handle, page: str, at_ms: int, change: str) -> Plan:
    after = 0
    while found := db.execute(page, {"after": after, "before_ms": at_ms}):
        found = found[: fitting(size for size, _, _ in found)]
        after = found[-1][1]
        if ids := [id_ for _, id_, is_ours in found if is_ours]:
            sql = change.format(ids=places(len(ids)), at_ms=at_ms)
            yield partial(retention.count_rows, sql=sql, values=ids)
