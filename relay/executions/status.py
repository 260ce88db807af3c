"""Executions, as `status`, `doctor`, the page and the metrics show them."""

from collections.abc import Iterator
from typing import NamedTuple

import apsw

from relay import clock
from relay.executions.model import State
from relay.executions.rows import PART, decoded
from relay.figures import Column, Table
from relay.pipeline.feature import Report
from relay.problems import Code, Command, Problem, Step
from relay.schema.schema import has_part
from relay.text import some

EXECUTIONS_FAILED = Code("executions_failed", "Some executions have failed", public=True)

LANE_STALLED = Code("lane_stalled", "No worker is running a lane", public=True)
LANE_PAUSED = Code(None, "A lane is paused", "quiet", public=True)
KEY_HELD = Code("key_held", "A handler that should have stopped still has its concurrency key")

#: For so long, an execution must be due with nothing running or starting in its lane.
STALLED_AFTER_MS = 120_000

STATES = [state.value for state in State]

LANES = Table(
    "Executions",
    "lane",
    {
        **{
            state: Column(
                state.capitalize(),
                gauge="executions",
                meaning="In the database.",
                labels={"state": state},
                alarming=state is State.FAILED,
            )
            for state in State
        },
        "due": Column(
            "Oldest due",
            "age",
            "lane_oldest_due_age_seconds",
            "How long the execution at the front of the lane has been due.",
        ),
        "paused": Column("", "max", "lane_paused", "1 if it is paused."),
        "held": Column(
            "", "sum", "lane_held_keys", "Keys held by handlers whose attempts have ended."
        ),
    },
)
FAILED = Table(
    "Failed executions",
    "execution",
    {
        "lane": Column("Lane", "text"),
        "cause": Column("Cause", "text"),
        "failed": Column("Failed", "age"),
        "repair": Column("Run it again", "text"),
    },
    public=False,
)
_MOST_FAILED = 10

_LATEST_FAILED = """
SELECT CAST(id AS BLOB), CAST(lane AS BLOB), CAST(last_failure AS BLOB), finished_at_ms
FROM relay_executions WHERE state = 'failed' AND finished_at_ms IS NOT NULL
ORDER BY finished_at_ms DESC LIMIT +?
"""


# Of those that are due, it reads only the first, so a backlog costs nothing.
_LANES = f"""
SELECT CAST(lane AS BLOB), paused, (
    SELECT min(at_ms) FROM (
        SELECT * FROM (
            SELECT updated_at_ms AS at_ms FROM relay_executions INDEXED BY relay_executions_ready
            WHERE state = 'waiting' AND timer_at_ms IS NULL AND blocked = 0 AND lane = l.lane
            LIMIT 20)
        UNION ALL
        SELECT min(timer_at_ms) FROM relay_executions INDEXED BY relay_executions_delayed
        WHERE state = 'waiting' AND timer_at_ms IS NOT NULL AND blocked = 0 AND lane = l.lane)
), max(served_until_ms, iif(running, (
    SELECT coalesce(max(timer_at_ms), 0) FROM relay_executions INDEXED BY relay_executions_timed
    WHERE state <> 'waiting' AND timer_at_ms IS NOT NULL AND state = 'running' AND lane = l.lane
), 0)), {", ".join(State)}
FROM relay_lanes AS l ORDER BY lane
"""

_HELD = """
SELECT CAST(id AS BLOB), CAST(lane AS BLOB), CAST(concurrency_key AS BLOB), CAST(worker AS BLOB)
FROM relay_executions INDEXED BY relay_executions_held
WHERE held_until_ms > ? AND state <> 'running' AND state <> 'completed' AND state <> 'suspended'
"""


class Lane(NamedTuple):
    name: str
    paused: bool
    #: Of the execution at its front. It may be in the future.
    due_at_ms: int | None
    #: Until then, a lease or a rate explains why nothing starts.
    served_until_ms: int
    #: How many executions are in each state.
    counts: dict[str, int]


def lanes_of(conn: apsw.Connection) -> list[Lane]:
    found = conn.execute(_LANES) if has_part(conn, PART) else ()
    return [
        Lane(decoded(name), bool(paused), due, served, dict(zip(STATES, counts, strict=True)))
        for name, paused, due, served, *counts in found
    ]


def read(conn: apsw.Connection) -> Report:
    lanes, now_ms, figures = lanes_of(conn), clock.now_ms(), []
    held = [tuple(map(decoded, each)) for each in conn.execute(_HELD, (now_ms,))]
    for lane in lanes:
        due = lane.due_at_ms if (lane.due_at_ms or 0) <= now_ms else None
        keys, paused = sum(each[1] == lane.name for each in held), int(lane.paused)
        figures.append(LANES.row(lane.name, **lane.counts, due=due, paused=paused, held=keys))
    # With no more than there are, the search goes back only as far as the last of them.
    if shown := min(_MOST_FAILED, sum(lane.counts["failed"] for lane in lanes)):
        for found in conn.execute(_LATEST_FAILED, (shown,)):
            id_, lane, cause, at_ms = map(decoded, found)
            repair, cause = Command("execution replay", (), [id_]), cause or "(no reason given)"
            figures.append(FAILED.row(id_, lane=lane, cause=cause, failed=at_ms, repair=repair))
    return Report(list(_problems(lanes, held)), figures)


def _problems(lanes: list[Lane], held: list[tuple[str, ...]]) -> Iterator[Problem]:
    ranked = sorted((-lane.counts["failed"], lane.name) for lane in lanes)
    if failed := [f"{-count:,} failed in {name}" for count, name in ranked if count]:
        which = ("--state", "failed")
        replay, why = Command("execution replay", which), Command("execution list", which)
        remedy = "fix the cause, and run them again"
        yield Problem(EXECUTIONS_FAILED, some(failed), remedy, replay, more=[Step("See why:", why)])
    if held:
        holders = [f"{id_} has the key {key}, in worker {by}" for id_, _, key, by in held]
        cause = f"execution {some(holders)}"
        remedy = "wait for the handler or restart that worker, and have it check lease.should_stop"
        yield Problem(KEY_HELD, cause, remedy)
    for lane in lanes:
        if lane.paused:
            resume = Command("lane resume", (), [lane.name])
            yield Problem(LANE_PAUSED, f"nothing starts in {lane.name}", "resume it", resume)
        elif lane.due_at_ms is not None:
            yield Problem(
                LANE_STALLED,
                f"executions in {lane.name} have been due for minutes, and none is running",
                "start `relay worker` with a handler for the lane, and any capabilities they need",
                more=[Step("See them:", Command("execution list", ("--lane", lane.name)))],
                shared=lane.name,
                starts_at_ms=max(lane.due_at_ms, lane.served_until_ms) + STALLED_AFTER_MS,
            )
