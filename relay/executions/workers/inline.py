"""Running a worker's handlers in the caller's own thread and transaction, as a test needs."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextvars import copy_context
from typing import Any

from relay.errors import InvalidArgument
from relay.executions import leases, rows
from relay.executions.access import writing
from relay.executions.claiming import Claim
from relay.executions.model import Execution, Lease, RetryAfter
from relay.executions.queries import get
from relay.executions.steps import Step, insert_step
from relay.executions.workers.attempts import Attempt, settle
from relay.executions.workers.connections import BorrowedConnection
from relay.executions.workers.definition import Lane, Worker, plan_of
from relay.sqlite import frameworks
from relay.sqlite.handle import Connection, handle


def run_jobs(conn: Connection, worker: Worker) -> int:
    """Run executions until none is due, and return how many attempts that was.

    A handler's error is recorded, and then raised. Rates and timeouts do not apply.
    """
    total, before = 0, -1
    while total > before:
        before = total
        for lane in plan_of(worker).lanes.values():
            if claim := lane.claimant().next(conn):
                total += 1
                copy_context().run(_run, conn, lane, claim)
    return total


def tick(conn: Connection, worker: Worker, name: str) -> Execution:
    """Make an execution of the schedule, and run it unless its key is taken."""
    plan = plan_of(worker)
    found = {each.lane: each for each in plan.schedules if name in (each.name, each.full_name)}
    if len(found) != 1:
        names = ", ".join(sorted({each.full_name for each in plan.schedules})) or "none"
        raise InvalidArgument(f"{name!r} does not name one schedule; the worker has {names}")
    [(lane, schedule)] = found.items()
    with writing(conn) as (db, now_ms):
        row = rows.load(db, schedule.make(db, now_ms).id)
        claims = [] if row.blocked else plan.lanes[lane].claimant().acquire(db, [row], now_ms)
    for claim in claims:
        copy_context().run(_run, conn, plan.lanes[lane], claim)
    return get(conn, row.id)


def _run(conn: Connection, lane: Lane, claim: Claim) -> None:
    adapter, raised = handle(conn), None
    run: Callable[[Awaitable[Any]], Any] = _in_new_loop
    given = conn
    if isinstance(adapter, frameworks.Django):
        from asgiref.sync import async_to_sync

        # Django's queries then come back to this thread, and so to this connection.
        run = async_to_sync(_awaited)
    elif isinstance(adapter, frameworks.Session):
        with adapter.borrowed() as driver:
            if driver.sleep:
                from sqlalchemy.ext.asyncio import async_session
                from sqlalchemy.util import await_only

                run, given = await_only, async_session(conn)

    later: list[Step] = []

    def submit(_lease: Lease, step: Step) -> Future[None]:
        later.append(step)
        (stored := Future[None]()).set_result(None)
        return stored

    handler = lane.handler_for(claim.lease)
    attempt = Attempt(claim, handler, submit, lambda _, on: BorrowedConnection(given, on, None))
    try:
        value = attempt.call(lambda _: None)
        ending = attempt.returned(run(value) if inspect.isawaitable(value) else value)
    except BaseException as error:
        ending, raised = attempt.raised(error, is_alone=True), error
    with writing(conn) as (db, now_ms):
        for step in later:
            insert_step(db, rows.load(db, claim.lease.execution_id), step, now_ms)
        leases.release_keys(db, [claim.lease])
        settle(db, [ending], now_ms)
    if raised and not RetryAfter.within(raised):
        raise raised


def _in_new_loop(work: Awaitable[Any]) -> Any:
    return asyncio.run(_awaited(work))


async def _awaited(work: Awaitable[Any]) -> Any:
    return await work
