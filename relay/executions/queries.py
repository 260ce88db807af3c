"""Reading executions."""

import json

from relay.db.handle import Connection, Handle
from relay.executions import checks, flaws, rows
from relay.executions.access import reading
from relay.executions.model import Execution, Overview, Progress, State
from relay.executions.rows import Row

_BODIES = """
SELECT CAST(payload AS BLOB), CAST(result AS BLOB) FROM relay_execution_bodies WHERE execution = ?
"""

_NEWEST = f"""
{rows.SELECT}
WHERE coalesce(lane = :lane, 1) AND coalesce(namespace = :namespace, 1)
  AND coalesce(state = :state, 1)
ORDER BY seq DESC LIMIT :limit
"""

_COUNTS = "SELECT CAST(lane AS BLOB), CAST(state AS BLOB), executions FROM relay_lanes"


def get(conn: Connection, execution_id: str) -> Execution:
    """The execution as it is stored. Raises `NotFound`."""
    with reading(conn) as db:
        return describe(db, rows.load(db, execution_id))


def describe(db: Handle, row: Row) -> Execution:
    [(payload, result)] = db.execute(_BODIES, (row.seq,)) or [(b"", None)]
    return Execution(**vars(_overview(db, row)), payload=payload, result=result)


def newest(
    conn: Connection, *, lane: str | None, namespace: str | None, state: str | None, limit: int
) -> list[Overview]:
    filters = {
        "lane": None if lane is None else checks.token(lane, "lane"),
        "namespace": None if namespace is None else checks.token(namespace, "namespace"),
        "state": state,
        "limit": limit,
    }
    with reading(conn) as db:
        return [_overview(db, row) for row in rows.select(db, _NEWEST, filters)]


def counts(conn: Connection) -> dict[str, dict[State, int]]:
    """For each lane that was ever used, how many executions are in each state."""
    lanes: dict[str, dict[State, int]] = {}
    with reading(conn) as db:
        for lane, state, executions in db.execute(_COUNTS):
            (state,), _ = flaws.mended(["state"], [flaws.as_text(state)])
            lanes.setdefault(flaws.as_text(lane), dict.fromkeys(State, 0))[state] += executions
    return lanes


def _overview(db: Handle, row: Row) -> Overview:
    state = State(row.state)
    running, suspended = state is State.RUNNING, state is State.SUSPENDED
    has_progress = row.percent is not None or row.message is not None
    return Overview(
        id=row.id,
        namespace=row.namespace,
        lane=row.lane,
        state=state,
        attempt=row.attempt,
        priority=row.priority,
        capabilities=tuple(row.needs.split()),
        tags=json.loads(row.tags),
        progress=Progress(row.percent, row.message) if has_progress else None,
        last_failure=flaws.reason(row.flaw) if row.flaw else row.last_failure,
        retries_left=row.retries - row.retries_used,
        worker=row.worker if running else None,
        lease_expires_at_ms=row.timer_at_ms if running else None,
        waitpoint=row.waitpoint if suspended else None,
        timeout_at_ms=row.timer_at_ms if suspended else None,
        due_at_ms=row.timer_at_ms if state is State.WAITING else None,
        deadline_at_ms=row.deadline_at_ms,
        created_at_ms=row.created_at_ms,
        updated_at_ms=row.updated_at_ms,
        started_at_ms=row.started_at_ms,
        finished_at_ms=row.finished_at_ms,
    )
