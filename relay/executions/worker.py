"""The loop of a worker: wait, claim, run a function under a renewed lease, complete or fail."""

import inspect
import logging
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from relay.db.handle import Connection, handle, is_sqlalchemy, session_of
from relay.errors import InvalidArgument, LeaseLost
from relay.executions import checks, leases, rows
from relay.executions.access import has_open_transaction, reading
from relay.executions.blocking import Waiter
from relay.executions.claiming import Claimant
from relay.executions.model import Lease, State
from relay.executions.renewal import Renewer

log = logging.getLogger("relay.executions")

_T = TypeVar("_T")

_BUSY_PAUSE_S = 0.05


def work(
    conn: Connection,
    lane: str,
    handler: Callable[[Lease], object],
    *,
    worker: str | None = None,
    capabilities: Iterable[str] | None = None,
    ttl: float = 30.0,
    stop: threading.Event | None = None,
    until_idle: bool = False,
) -> int:
    """Call `handler` with the lease of each execution in turn, and return how many calls that was.

    What it returns is the result, and what it raises fails the attempt. It may instead complete,
    fail or suspend the execution itself. The loop ends when `stop` is set or, with `until_idle`,
    when nothing is due.
    """
    if not callable(handler) or inspect.iscoroutinefunction(handler):
        raise InvalidArgument(
            "handler must be a plain function of the lease; run a coroutine with asyncio.run"
        )
    claimant = Claimant(lane, worker, capabilities, ttl)
    stopping = stop or threading.Event()
    if has_open_transaction(conn) or (is_sqlalchemy(conn) and session_of(conn).in_transaction()):
        raise InvalidArgument("a worker commits as it goes; end the open transaction first")

    def seconds_to_look() -> float | None:
        return 0.0 if stopping.is_set() else claimant.seconds_to_next_chance(conn)

    calls = 0
    with Waiter(conn, None) as waiter, Renewer(conn, ttl) as renewer:
        while not stopping.is_set():
            if lease := _despite_locks(partial(claimant.claim, conn), stopping):
                calls += 1
                with renewer.keeping(lease):
                    _run(conn, handler, lease)
            elif until_idle:
                break
            else:
                waiter.until(seconds_to_look)
    return calls


def _run(conn: Connection, handler: Callable[[Lease], object], lease: Lease) -> None:
    try:
        _complete(conn, lease, handler(lease))
    except BaseException as error:
        _end_transaction(conn, commit=False)
        # Also after LeaseLost, which may be about some other lease.
        _fail(conn, lease, error)
        if isinstance(error, LeaseLost):
            log.warning("%s", error)
        elif isinstance(error, Exception):
            log.exception("attempt %d of execution %s failed", lease.attempt, lease.execution_id)
        else:
            raise


def _complete(conn: Connection, lease: Lease, result: object) -> None:
    """Writes that the handler left uncommitted commit with the completion, or not at all."""
    try:
        complete = partial(leases.complete, conn, lease, checks.body(result, "result"))
    except InvalidArgument as error:
        _end_transaction(conn, commit=False)
        log.error("execution %s failed: %s", lease.execution_id, error)
        # Another attempt would repeat the work and end the same way.
        _fail(conn, lease, error, permanent=True)
        return
    if is_sqlalchemy(conn) and hasattr(conn, "flush"):
        conn.flush()
    try:
        if has_open_transaction(conn):
            # No second try: one that read before another writer's commit never gets the lock.
            complete()
        else:
            _end_transaction(conn, commit=True)
            _despite_locks(complete)
    except LeaseLost:
        if not _was_given_up(conn, lease):
            raise
    _end_transaction(conn, commit=True)


def _fail(conn: Connection, lease: Lease, error: BaseException, permanent: bool = False) -> None:
    with suppress(LeaseLost):
        _despite_locks(partial(leases.fail, conn, lease, error, permanent=permanent))


def _was_given_up(conn: Connection, lease: Lease) -> bool:
    """Whether the handler itself ended the lease, as opposed to losing it."""
    with reading(conn) as db:
        row = rows.find(db, lease.execution_id)
    return row is not None and row.lease_id == lease.id and row.state != State.RUNNING


def _end_transaction(conn: Connection, *, commit: bool) -> None:
    if is_sqlalchemy(conn):
        (conn.commit if commit else conn.rollback)()
    elif has_open_transaction(conn):
        handle(conn).execute("COMMIT" if commit else "ROLLBACK")


def _despite_locks(call: Callable[[], _T], stop: threading.Event | None = None) -> _T | None:
    """An application may hold the write lock for longer than the connection's busy timeout."""
    while stop is None or not stop.is_set():
        try:
            return call()
        except Exception as error:
            if not _is_locked(error):
                raise
        time.sleep(_BUSY_PAUSE_S)
    return None


def _is_locked(error: Exception) -> bool:
    # Each library has an exception of its own, and they share only SQLite's words.
    return "database is locked" in str(error)
