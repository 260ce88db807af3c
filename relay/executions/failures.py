"""The executions that have failed, as an operator's overview shows them."""

from dataclasses import dataclass

import apsw

_COUNT = "SELECT coalesce(sum(executions), 0) FROM relay_lanes WHERE state = 'failed'"

# Plain SQL can put any value in any column.
_LATEST = """
SELECT CAST(id AS BLOB), CAST(lane AS BLOB), substr(CAST(last_failure AS BLOB), 1, 1000),
       CAST(finished_at_ms AS INTEGER)
FROM relay_executions WHERE state = 'failed' AND finished_at_ms IS NOT NULL
ORDER BY finished_at_ms DESC LIMIT ?
"""


@dataclass(frozen=True)
class FailedExecution:
    id: str
    lane: str
    cause: str
    failed_at_ms: int


def latest_failures(conn: apsw.Connection, limit: int) -> list[FailedExecution]:
    """Newest first. It reads back as far as the last of them."""
    limit = max(0, min(limit, conn.execute(_COUNT).get))
    return [
        FailedExecution(_text(id_), _text(lane), _text(cause), at_ms)
        for id_, lane, cause, at_ms in conn.execute(_LATEST, (limit,))
    ]


def _text(stored: bytes | None) -> str:
    return (stored or b"").decode(errors="backslashreplace")
