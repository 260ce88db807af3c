"""Keeping `async` handlers that share an event loop from blocking each other's commit.

A write waits for the write lock by blocking the loop, which the lock's holder needs in order to
commit. So while one handler has a transaction open, the others that have a connection pause.
"""

import asyncio
import types
from collections.abc import Coroutine, Generator
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar, cast

_T = TypeVar("_T")


class Borrower(Protocol):
    #: Once it is, its tasks that live on have no connection, and so pause for nobody.
    is_over: bool

    def has_open_transaction(self) -> bool: ...


#: Tasks inherit it, as `gather` and `wait_for` may run a handler's writes in tasks of their own.
_borrower: ContextVar[Borrower | None] = ContextVar("borrower", default=None)


class Turns:
    def __init__(self) -> None:
        self._writer: Borrower | None = None
        self._no_writer = asyncio.Event()

    async def take(self, work: Coroutine[Any, Any, _T], borrower: Borrower) -> _T:
        """Run the work, and the tasks that it starts, only while no other has a transaction."""
        _borrower.set(borrower)
        return await self._in_turn(work, borrower)

    def create_task(
        self, loop: asyncio.AbstractEventLoop, work: Any, **options: Any
    ) -> asyncio.Task[Any]:
        """The loop's task factory."""
        borrower = _borrower.get()
        if borrower is None or borrower.is_over:
            return asyncio.Task(work, loop=loop, **options)
        task = asyncio.Task(self.take(work, borrower), loop=loop, **options)
        # A task that is cancelled before its first step would leave the work "never awaited".
        task.add_done_callback(lambda _: work.close())
        return task

    def review(self, borrower: Borrower) -> None:
        """Call it whenever the borrower may have begun or ended a transaction."""
        if self._writer in (None, borrower):
            self._writer = borrower if borrower.has_open_transaction() else None
            (self._no_writer.clear if self._writer else self._no_writer.set)()

    @types.coroutine
    def _in_turn(
        self, work: Coroutine[Any, Any, _T], borrower: Borrower
    ) -> Generator[Any, Any, _T]:
        thrown: BaseException | None = None
        while True:
            try:
                while self._writer not in (None, borrower) and not borrower.is_over:
                    yield from self._no_writer.wait().__await__()
            except asyncio.CancelledError as error:
                thrown = error
                continue
            try:
                awaited = work.throw(thrown) if thrown else work.send(None)
            except StopIteration as done:
                return cast(_T, done.value)
            finally:
                self.review(borrower)
            try:
                thrown = yield awaited
            except BaseException as error:
                thrown = error
