"""Removing executions that ended long ago, and their frames, in steps of bounded size.

A step is planned without the write lock, so that taking it is a few statements.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from relay.channels import execution_is_held
from relay.db.handle import Connection, Handle
from relay.executions.access import reading, writing
from relay.executions.checks import MAX_INTEGER

_STEP_EXECUTIONS = 200
_STEP_FRAMES = 1000
_STEP_BYTES = 4 * 1024 * 1024

# An event gets its deliveries only once it is published, and retention must not get there first.
_MAY_GET_DELIVERIES = """
EXISTS (SELECT 1 FROM relay_channels) AND EXISTS (
    SELECT 1 FROM relay_execution_events CROSS JOIN relay_outbox ON relay_outbox.id = outbox_id
    WHERE execution_id = relay_executions.id AND +status IN ('pending', 'dead')
)
"""

_IS_HELD = f"{execution_is_held('relay_executions.id')} OR ({_MAY_GET_DELIVERIES})"

_ENDED = f"""
SELECT coalesce(length(payload), 0) + coalesce(length(result), 0), finished_at_ms, seq, {_IS_HELD}
FROM relay_executions INDEXED BY relay_executions_finished
LEFT JOIN relay_execution_bodies ON execution = seq
WHERE finished_at_ms <= ? AND (finished_at_ms, seq) > (?, ?)
ORDER BY finished_at_ms, seq LIMIT {_STEP_EXECUTIONS}
"""

_DISOWNED_LOGS = f"""
SELECT coalesce(length(CAST(document AS BLOB)), 0), id
FROM relay_frame_logs LEFT JOIN relay_frame_summaries ON log = id
WHERE execution IS NULL LIMIT {_STEP_EXECUTIONS}
"""

_DISOWNED_FRAMES = f"""
SELECT length(payload), position FROM relay_frame_logs CROSS JOIN relay_frames ON log = id
WHERE execution IS NULL AND id IN ({{}}) LIMIT {_STEP_FRAMES}
"""

# The conditions are checked again, because a replay or a delivery may have come since the plan.
_DELETE_EXECUTIONS = f"""
DELETE FROM relay_executions WHERE seq IN ({{}}) AND +finished_at_ms <= ? AND NOT ({_IS_HELD})
"""

_DELETE_FRAMES = """
DELETE FROM relay_frames
WHERE position IN ({}) AND (SELECT execution IS NULL FROM relay_frame_logs WHERE id = log)
"""

_DELETE_SUMMARIES = """
DELETE FROM relay_frame_summaries
WHERE log IN ({}) AND (SELECT execution IS NULL FROM relay_frame_logs WHERE id = log)
"""

_DELETE_EMPTY_LOGS = """
DELETE FROM relay_frame_logs
WHERE id IN ({}) AND +execution IS NULL AND NOT EXISTS (SELECT 1 FROM relay_frames WHERE log = id)
"""


@dataclass(frozen=True)
class Step:
    before_ms: int
    #: The finish time and `seq` of the last execution looked at, whether or not it is held.
    reached: tuple[int, int] = (-MAX_INTEGER, 0)
    executions: Sequence[int] = ()
    logs: Sequence[int] = ()
    frames: Sequence[int] = ()

    @property
    def has_work(self) -> bool:
        return bool(self.executions or self.logs)


def plan(conn: Connection, previous: Step) -> Step | None:
    """The next step, or None when there is none. Start from `Step(before_ms)`. This only reads."""
    before_ms, reached = previous.before_ms, previous.reached
    with reading(conn) as db:
        if logs := [log for _, log in _fitting(db.execute(_DISOWNED_LOGS))]:
            frames = _fitting(_on_each(db, _DISOWNED_FRAMES, logs))
            return Step(before_ms, reached, logs=logs, frames=[position for _, position in frames])
        ended = _fitting(db.execute(_ENDED, (before_ms, *reached)))
    if not ended:
        return None
    return Step(before_ms, ended[-1][1:3], [seq for _, _, seq, held in ended if not held])


def take(conn: Connection, step: Step) -> int:
    """Returns how many executions it removed. Their frames go in the steps that follow."""
    with writing(conn) as (db, _):
        if step.logs:
            _on_each(db, _DELETE_FRAMES, step.frames)
            _on_each(db, _DELETE_SUMMARIES, step.logs)
            _on_each(db, _DELETE_EMPTY_LOGS, step.logs)
            return 0
        _on_each(db, _DELETE_EXECUTIONS, step.executions, step.before_ms)
        return int(db.execute("SELECT changes()")[0][0])


def _on_each(db: Handle, sql: str, ids: Sequence[int], *parameters: int) -> list[Any]:
    return db.execute(sql.format(", ".join("?" * len(ids))), (*ids, *parameters))


def _fitting(found: list[Any]) -> list[Any]:
    """Of rows that start with a size, those up to the one that fills a step."""
    size = 0
    for count, row in enumerate(found, 1):
        size += row[0]
        if size >= _STEP_BYTES:
            return found[:count]
    return found
