"""Applying one message to a consumer's database: its record and its effect, or neither."""

import asyncio
import inspect
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from relay.channels.inbox import first_time
from relay.db.handle import (
    Connection,
    explain_missing_table,
    handle,
    is_django,
    is_sqlalchemy,
    session_of,
)
from relay.db.transaction import transaction
from relay.errors import ConfigError, InvalidArgument
from relay.outbox.tracing import continued_trace

_TRY_INBOX = "SELECT 1 FROM relay_inbox LIMIT 0"


@dataclass(frozen=True)
class Received:
    """A message as it was first published, also when it comes as a resend."""

    id: str
    subject: str
    body: bytes
    headers: Mapping[str, str]
    #: How many times the broker has delivered this copy, this time included.
    deliveries: int = 1
    #: Whether it comes from `relay delivery retry` or `redo`.
    resent: bool = False

    def json(self) -> Any:
        return json.loads(self.body)


class Reject(Exception):
    """Raise it in a handler to make the delivery an `error` now. Its text goes in the ledger."""


class Unusable(ConfigError):
    """The connection is in a state in which no message can be applied."""


Handler = Callable[[Connection, Received], object]
Apply = Callable[[Received], Awaitable[None]]


@asynccontextmanager
async def applying(
    conn: Connection, channel: str, handler: Handler, keep: float
) -> AsyncIterator[Apply]:
    """Gives the function that returns once a message's effect is committed."""
    if not is_django(conn):
        _check(conn)
        yield partial(_apply, conn, channel, handler, keep)
        return
    if inspect.iscoroutinefunction(handler):
        raise InvalidArgument("Django has no asynchronous transactions; use a plain def handler")
    # Django refuses to work on a thread that runs an event loop, and has a connection per thread.
    from django.db import connections

    alias = conn.alias
    with ThreadPoolExecutor(1, "inbox") as thread:

        async def in_thread(work: Callable[[Connection], object]) -> None:
            await asyncio.wrap_future(thread.submit(lambda: work(connections[alias])))

        def apply(message: Received) -> Awaitable[None]:
            return in_thread(lambda own: _apply_plainly(own, channel, handler, keep, message))

        try:
            await in_thread(_check)
            yield apply
        finally:
            thread.submit(lambda: connections[alias].close())


async def _apply(
    conn: Connection, channel: str, handler: Handler, keep: float, message: Received
) -> None:
    with _once(conn, channel, keep, message) as is_new:
        if is_new and inspect.isawaitable(result := handler(conn, message)):
            await result


def _apply_plainly(
    conn: Connection, channel: str, handler: Handler, keep: float, message: Received
) -> None:
    with _once(conn, channel, keep, message) as is_new:
        if is_new and inspect.isawaitable(handler(conn, message)):
            raise Unusable("Django has no asynchronous transactions; use a plain def handler")


@contextmanager
def _once(conn: Connection, channel: str, keep: float, message: Received) -> Iterator[bool]:
    _check_no_transaction(conn)
    with continued_trace(f"process {channel}", message.headers), transaction(conn):
        yield first_time(conn, channel, message.id, keep=keep)


def _check(conn: Connection) -> None:
    _check_no_transaction(conn)
    with explain_missing_table, transaction(conn) as db:
        db.execute(_TRY_INBOX)


def _check_no_transaction(conn: Connection) -> None:
    """Inside somebody's transaction ours would be a savepoint, and be acked before its commit."""
    if session_of(conn).in_transaction() if is_sqlalchemy(conn) else handle(conn).in_transaction:
        raise Unusable(
            "the connection has a transaction open, so a message could be acknowledged before it is"
            " committed; give each consumer a connection of its own, in autocommit mode"
        )
