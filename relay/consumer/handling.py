"""Applying one message to a consumer's database: its record and its effect, or neither."""

import asyncio
import inspect
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar
from urllib.parse import unquote
from weakref import WeakValueDictionary

from relay.consumer.record import first_time
from relay.consumer.write_lock import Unusable, check_no_transaction, keep_trying, locking
from relay.outbox.tracing import continued_trace
from relay.outbox.wire import KEY_HEADER
from relay.schema.schema import require_format
from relay.sqlite import awaiting
from relay.sqlite.handle import Connection, handle, is_django
from relay.sqlite.transaction import transaction

_T = TypeVar("_T")

_NEEDS_ASYNC = "the connection is asynchronous; use an async def handler"
_NEEDS_PLAIN = "Django has no asynchronous transactions; use a plain def handler"

#: Consumers of one file on one loop queue here. SQLite's lock has no queue, so a consumer with a
#: backlog would keep it from the others.
_queues: WeakValueDictionary[tuple[object, str], asyncio.Lock] = WeakValueDictionary()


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

    @property
    def key(self) -> str | None:
        """None if it has none, or the relay runs with `--no-key-header`."""
        sent = self.headers.get(KEY_HEADER)
        return None if sent is None else unquote(sent)

    def json(self) -> Any:
        return json.loads(self.body)


class Reject(Exception):
    """Raise it in a handler to make the delivery an `error` now. Its text goes in the ledger."""


Handler = Callable[[Connection, Received], object]
Apply = Callable[[Received], Awaitable[None]]


def applying(
    conn: Connection, channel: str, handler: Handler, keep: float
) -> AbstractAsyncContextManager[Apply]:
    """Gives the function that returns once a message's effect is committed."""
    if inspect.isgeneratorfunction(handler) or inspect.isasyncgenfunction(handler):
        raise Unusable("the handler is a generator, which a call does not run; remove its yield")
    return (_on_a_thread if is_django(conn) else _on_the_loop)(conn, channel, handler, keep)


@asynccontextmanager
async def _on_the_loop(
    source: Connection, channel: str, handler: Handler, keep: float
) -> AsyncIterator[Apply]:
    locked = locking(source)
    async with locked() as conn:
        is_async = awaiting.is_async(conn)
        file = await awaiting.run_sync(conn, _checked_file) if is_async else _checked_file(conn)
    queue = _queues.setdefault((asyncio.get_running_loop(), file), asyncio.Lock())

    async def apply(message: Received) -> None:
        with continued_trace(f"process {channel}", message.headers):
            async with queue, locked() as conn:
                if not is_async:
                    if first_time(conn, channel, message.id, keep=keep):
                        with handle(conn).without_commits():
                            if inspect.isawaitable(result := handler(conn, message)):
                                await result
                elif await awaiting.run_sync(conn, first_time, channel, message.id, keep=keep):
                    async with awaiting.without_commits(conn):
                        if not inspect.isawaitable(result := handler(conn, message)):
                            # Its statements were never awaited, so it would have no effect.
                            raise Unusable(_NEEDS_ASYNC)
                        await result

    yield apply


@asynccontextmanager
async def _on_a_thread(
    conn: Connection, channel: str, handler: Handler, keep: float
) -> AsyncIterator[Apply]:
    """Django refuses to work on a thread that runs an event loop, and has a connection for each."""
    if inspect.iscoroutinefunction(handler):
        raise Unusable(_NEEDS_PLAIN)
    from django.db import connections

    alias = conn.alias

    async def in_thread(work: Callable[[Connection], _T]) -> _T:
        return await asyncio.wrap_future(thread.submit(lambda: work(connections[alias])))

    def attempt(message: Received, own: Connection) -> Exception | None:
        """It raises only if it cannot begin, as a handler's own "locked" is no reason to wait."""
        check_no_transaction(own)
        has_begun = False
        try:
            with continued_trace(f"process {channel}", message.headers), transaction(own):
                has_begun = True
                if first_time(own, channel, message.id, keep=keep):
                    with handle(own).without_commits():
                        if inspect.isawaitable(handler(own, message)):
                            raise Unusable(_NEEDS_PLAIN)
        except Exception as error:
            if not has_begun:
                raise
            return error
        return None

    async def apply(message: Received) -> None:
        if failure := await keep_trying(partial(in_thread, partial(attempt, message))):
            raise failure

    with ThreadPoolExecutor(1, "inbox") as thread:
        try:
            await in_thread(check_no_transaction)
            await in_thread(_checked_file)
            yield apply
        finally:
            # The loop goes on while a handler that is running ends.
            await in_thread(lambda own: own.close())


def _checked_file(conn: Connection) -> str:
    """The path of the database, once it is known to have the relay's tables."""
    require_format(db := handle(conn))
    return db.file
