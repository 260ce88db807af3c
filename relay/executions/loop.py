"""The loop of a worker: wait, claim, run a function under a renewed lease, complete or fail."""

import inspect
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import TypeVar

import apsw

from relay.errors import InvalidArgument, LeaseLost
from relay.executions import leases
from relay.executions.access import chances, commits_with_handler
from relay.executions.claiming import Claimant
from relay.executions.model import Lease, RetryAfter
from relay.executions.steps import Unstorable, storable
from relay.sqlite.handle import Connection, handle, is_locked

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
    if not handle(conn).is_idle:
        raise InvalidArgument("a worker commits as it goes; end the open transaction first")

    def next_look_ms() -> float:
        return 0 if stopping.is_set() else claimant.next_chance_ms(conn)

    calls = 0
    with _renewing(conn, ttl) as held:
        for _ in chances(conn, None, next_look_ms):
            while lease := _despite_locks(partial(claimant.claim, conn), stopping):
                calls += 1
                held[:] = [lease]
                _run(conn, handler, lease)
                held.clear()
            if until_idle or stopping.is_set():
                break
    return calls


def _run(conn: Connection, handler: Callable[[Lease], object], lease: Lease) -> None:
    db, token = handle(conn), commits_with_handler.set(conn)
    try:
        result = storable(handler(lease), "result")
        complete = partial(leases.complete_unless_ended, conn, lease, result)
        db.flush()
        # One that read before another writer's commit never gets the lock, however often it tries.
        if db.in_transaction:
            complete()
            db.commit()
        else:
            db.commit()
            _despite_locks(complete)
    except BaseException as error:
        db.rollback()
        permanent = isinstance(error, Unstorable)
        # Also after LeaseLost, which may be about some other lease.
        with suppress(LeaseLost):
            _despite_locks(partial(leases.fail, conn, lease, error, permanent=permanent))
        if isinstance(error, LeaseLost) or RetryAfter.within(error):
            log.warning("execution %s: %s", lease.execution_id, error)
        elif isinstance(error, Exception):
            log.exception("attempt %d of execution %s failed", lease.attempt, lease.execution_id)
        else:
            raise
    finally:
        commits_with_handler.reset(token)


@contextmanager
def _renewing(conn: Connection, ttl_s: float) -> Iterator[list[Lease]]:
    """Renew the leases in the list from a thread, and so outside the handler's transaction."""
    period_s = min(ttl_s / leases.RENEWALS_PER_TTL, 3600.0)
    held: list[Lease] = []
    ended = threading.Event()

    def renew() -> None:
        while not ended.wait(period_s):
            for lease in held[:]:
                try:
                    leases.renew(twin, lease)
                except LeaseLost:
                    pass
                except Exception as error:
                    log.warning("could not renew the lease on %s: %s", lease.execution_id, error)

    with closing(_connect_like(conn, busy_timeout_s=period_s)) as twin:
        thread = threading.Thread(target=renew, name="relay-renewer", daemon=True)
        thread.start()
        try:
            yield held
        finally:
            ended.set()
            thread.join()


def _connect_like(conn: Connection, busy_timeout_s: float) -> Connection:
    """The same file through the same library: two libraries would drop each other's locks."""
    if not (file := handle(conn).file):
        raise InvalidArgument("a worker cannot renew leases in memory; use a database file")
    if isinstance(conn, apsw.Connection):
        twin = apsw.Connection(file, flags=apsw.SQLITE_OPEN_READWRITE)
        twin.set_busy_timeout(round(busy_timeout_s * 1000))
        return twin
    import sqlite3

    return sqlite3.connect(file, busy_timeout_s, isolation_level=None, check_same_thread=False)


def _despite_locks(call: Callable[[], _T], stop: threading.Event | None = None) -> _T | None:
    """An application may hold the write lock for longer than the connection's busy timeout."""
    while stop is None or not stop.is_set():
        try:
            return call()
        except Exception as error:
            if not is_locked(error):
                raise
        time.sleep(_BUSY_PAUSE_S)
    return None
