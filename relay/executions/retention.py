"""Removing executions that ended long ago, in steps of bounded size.

A step is planned without the write lock, so that taking it is one statement.
"""

import math
from collections.abc import Iterator
from functools import partial

from relay import clock
from relay.executions.rows import PART, places
from relay.outbox.source import Expiry
from relay.schema.schema import has_part
from relay.sqlite.handle import Connection, Handle, handle
from relay.sqlite.steps import Plan, fitting

_STEP_EXECUTIONS = 200
_STEP_FRAMES = 1000

_ENDED = f"""
SELECT (SELECT total(length(body)) FROM relay_execution_data
        WHERE execution = relay_executions.seq),
       finished_at_ms, seq, {{}}
FROM relay_executions INDEXED BY relay_executions_finished
WHERE finished_at_ms <= ? AND (finished_at_ms, seq) > (?, ?)
ORDER BY finished_at_ms, seq LIMIT {_STEP_EXECUTIONS}
"""

# It is checked again in each step, because a replay or a delivery may have come since the plan.
_EXPIRED = "FROM relay_executions WHERE seq IN ({}) AND +finished_at_ms <= {:d} AND NOT {}"

_FRAMES = f"""
SELECT length(payload), position FROM relay_frames
WHERE execution IN (SELECT seq {{}}) LIMIT {_STEP_FRAMES}
"""

_DELETE_FRAMES = "DELETE FROM relay_frames WHERE position IN ({}) AND +execution IN (SELECT seq {})"


def expired(db: Handle, expiry: Expiry) -> Iterator[list[int]]:
    """The `seq` of each execution to remove, in groups that fit in a step. A group may be empty."""
    # The finish time and `seq` of the last execution looked at, whether or not it is held.
    sql, reached = _ENDED.format(_held(expiry)), (-math.inf, 0)
    while has_part(db, PART) and (found := db.execute(sql, (expiry.before_ms, *reached))):
        found = found[: fitting(size for size, *_ in found)]
        reached = found[-1][1:3]
        yield [seq for _, _, seq, is_held in found if not is_held]


def prune(conn: Connection, expiry: Expiry) -> Plan:
    """Each step returns how many executions it removed. Their frames go in the steps before it."""
    db = handle(conn)
    for seqs in expired(db, expiry):
        which = _EXPIRED.format(places(len(seqs)), expiry.before_ms, _held(expiry))
        while frames := db.execute(_FRAMES.format(which), seqs):
            positions = [at for _, at in frames[: fitting(size for size, _ in frames)]]
            sql = _DELETE_FRAMES.format(places(len(positions)), which)
            yield partial(count_rows, sql=sql, values=positions + seqs)
        yield partial(count_rows, sql=f"DELETE {which} RETURNING 1", values=seqs) if seqs else None


def _held(expiry: Expiry) -> str:
    # A worker that has died no longer renews its hold on a key.
    lapsed_ms = min(expiry.before_ms, clock.now_ms())
    return f"(coalesce(held_until_ms, 0) > {lapsed_ms:d} OR {expiry.held('relay_executions')})"


def count_rows(conn: Connection, sql: str, values: list[int]) -> int:
    return len(handle(conn).execute(sql, values))
