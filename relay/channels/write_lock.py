"""A consumer's transaction, begun without making the event loop wait for the write lock.

Whoever has the lock may be a task on the same loop, which could then never let it go.
"""

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager

from relay.backoff import Backoff
from relay.db import awaiting
from relay.db.handle import Connection, Handle, handle, is_django, is_sqlalchemy, session_of
from relay.db.transaction import transaction
from relay.errors import ConfigError

log = logging.getLogger("relay.inbox")

_RETRY = Backoff(first_s=0.001, cap_s=0.025)
_LOG_WAIT_EVERY_S = 30.0


class Unusable(ConfigError):
    """The connection is in a state in which no message can be applied."""


@asynccontextmanager
async def locked(source: Connection) -> AsyncIterator[Connection]:
    """Gives a connection in a transaction of its own. `source` is one, or a factory of them."""
    async with AsyncExitStack() as stack:
        conn = source() if _is_factory(source) else source
        if conn is not source:
            is_awaited = hasattr(conn, "__aenter__")
            conn = (
                await stack.enter_async_context(conn) if is_awaited else stack.enter_context(conn)
            )
        logged_at_s = time.monotonic()
        for tries in itertools.count(1):
            if await _try_to_begin(conn, stack):
                break
            if time.monotonic() - logged_at_s > _LOG_WAIT_EVERY_S:
                logged_at_s = time.monotonic()
                log.warning("a consumer is waiting for another writer of its database to commit")
            await asyncio.sleep(_RETRY.delay_s(tries))
        yield conn


def check_no_transaction(conn: Connection) -> None:
    """Inside somebody's transaction ours would be a savepoint, and be acked before its commit."""
    if session_of(conn).in_transaction() if is_sqlalchemy(conn) else handle(conn).in_transaction:
        raise Unusable(
            "the connection has a transaction open, so a message could be acknowledged before it is"
            " committed; give each consumer a connection of its own, in autocommit mode"
        )


def _is_factory(source: Connection) -> bool:
    # A sqlite3 connection and a scoped session are callable too.
    return callable(source) and not hasattr(source, "execute") and not is_django(source)


async def _try_to_begin(conn: Connection, stack: AsyncExitStack) -> bool:
    try:
        if awaiting.is_async(conn):
            await awaiting.run_sync(conn, check_no_transaction)
            await stack.enter_async_context(awaiting.transaction(conn))
        else:
            check_no_transaction(conn)
            stack.enter_context(_at_once(conn))
    except Exception as error:
        # Each library has an exception of its own, and they share only SQLite's words.
        if "database is locked" not in str(error):
            raise
        return False
    return True


@contextmanager
def _at_once(conn: Connection) -> Iterator[None]:
    """A transaction that fails to begin if it would have to wait."""
    with ExitStack() as stack:
        if not is_sqlalchemy(conn):
            with _no_busy_timeout(handle(conn)):
                stack.enter_context(transaction(conn))
        else:
            # An engine's `begin` event may take the lock, so the driver's connection is prepared
            # before a session is given it.
            session = session_of(conn)
            core = session.get_bind() if hasattr(session, "get_bind") else session
            if not hasattr(core, "exec_driver_sql"):
                core = stack.enter_context(core.connect())
            with _no_busy_timeout(handle(core.connection.dbapi_connection)):
                stack.enter_context(session.begin())
                if session is not core:
                    session.connection(bind_arguments={"bind": core})
                stack.enter_context(transaction(session))
        yield


@contextmanager
def _no_busy_timeout(db: Handle) -> Iterator[None]:
    [(timeout_ms,)] = db.execute("PRAGMA busy_timeout")
    if not timeout_ms:
        # The connection may have a busy handler of its own, which the pragma would remove.
        yield
        return
    db.execute("PRAGMA busy_timeout = 0")
    try:
        yield
    finally:
        db.execute(f"PRAGMA busy_timeout = {timeout_ms}")
