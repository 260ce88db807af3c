"""Calling handlers: plain ones in threads, and `async` ones on one event loop."""

import asyncio
import inspect
import threading
import types
from collections import defaultdict
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, cast

import uvloop

from relay.errors import InvalidArgument
from relay.executions import checks
from relay.executions.access import has_open_transaction
from relay.executions.ending import commit_with_completion, end_transaction
from relay.executions.workers.attempts import Attempt, Ending, Outcome
from relay.executions.workers.connections import Loan, Opener
from relay.executions.workers.definition import Handler

#: Called in the handler's thread, once the handler has returned or raised.
Report = Callable[[Ending], None]
#: Idle connections, by the `id` of the handler that used them, and may have set them up its way.
_Spare = defaultdict[int, list[Loan]]


def in_background(name: str, function: Callable[[], object]) -> threading.Thread:
    """In a thread that does not keep the process from exiting."""
    thread = threading.Thread(target=function, name=f"relay-{name}", daemon=True)
    thread.start()
    return thread


class _Call:
    """What comes before and after the handler, in either kind of runner."""

    __slots__ = ("_attempt", "_loan", "_spare")

    def __init__(self, attempt: Attempt, spare: list[Loan]) -> None:
        self._attempt = attempt
        self._spare = spare
        self._loan: Loan | None = None

    def start(self, handler: Handler, opener: Opener) -> Any:
        if not handler.takes_connection:
            return handler.function(self._attempt.lease)
        self._loan = self._spare.pop() if self._spare else Loan(opener.open())
        return handler.function(self._attempt.lease, self._loan.conn)

    def returned(self, value: object) -> Ending:
        try:
            result = checks.body(value, "result")
        except InvalidArgument as error:
            # Another attempt would repeat the work and end the same way.
            return self.raised(error, permanent=True)
        if self._loan is not None and not self._loan.is_closed():
            commit_with_completion(self._loan.conn, self._attempt.lease, result)
            self._return_loan(reusable=True)
        return Ending(self._attempt, Outcome.COMPLETED, result)

    def raised(self, error: BaseException, permanent: bool = False) -> Ending:
        if self._loan is not None:
            with suppress(Exception):
                end_transaction(self._loan.conn, commit=False)
            self._return_loan(reusable=False)
        return Ending.failure(self._attempt, error, permanent)

    def has_open_transaction(self) -> bool:
        with suppress(Exception):
            return self._loan is not None and has_open_transaction(self._loan.conn)
        return False

    def roll_back_for_good(self) -> None:
        if (loan := self._loan) is not None:
            loan.roll_back_for_good()

    def _return_loan(self, reusable: bool) -> None:
        loan, self._loan = self._loan, None
        assert loan is not None
        # Asked after `_loan` is cleared, so that no rollback can reach the next borrower.
        if reusable and not self._attempt.lease.should_stop:
            self._spare.append(loan)
        else:
            loan.close()


class Threads:
    """As many as there are handlers at work, so one that is stuck takes nobody's place."""

    def __init__(self, opener: Opener, report: Report) -> None:
        self._opener = opener
        self._report = report
        self._queue: SimpleQueue[tuple[Attempt, Handler]] = SimpleQueue()
        #: One token for each thread that is free. Threads add them, and only `start` takes them.
        self._free: list[None] = []

    def start(self, attempt: Attempt, handler: Handler) -> None:
        self._queue.put((attempt, handler))
        if self._free:
            self._free.pop()
        else:
            in_background("handler", self._serve)

    def _serve(self) -> None:
        spare: _Spare = defaultdict(list)
        while True:
            self._run(*self._queue.get(), spare)

    def _run(self, attempt: Attempt, handler: Handler, spare: _Spare) -> None:
        call = _Call(attempt, spare[id(handler)])
        if handler.takes_connection:
            # The rollback waits for any statement that the handler is running.
            attempt.interrupt = partial(in_background, "rollback", call.roll_back_for_good)
        try:
            value = call.start(handler, self._opener)
            # A decorator can hide that a handler is `async`.
            ending = call.returned(asyncio.run(value) if inspect.iscoroutine(value) else value)
        except BaseException as error:
            ending = call.raised(error)
        attempt.interrupt = None
        self._free.append(None)
        self._report(ending)


class EventLoop:
    """It has a thread of its own, so a handler that blocks it holds up no lease or timeout."""

    def __init__(self, opener: Opener, report: Report) -> None:
        self._opener = opener
        self._report = report
        self._spare: _Spare = defaultdict(list)
        self._tasks: dict[Attempt, tuple[asyncio.Task[None], _Call]] = {}
        self._writer: _Call | None = None
        self._no_writer = asyncio.Event()
        self._loop = uvloop.new_event_loop()
        in_background("async", self._loop.run_forever)

    def start(self, attempt: Attempt, handler: Handler) -> None:
        attempt.interrupt = partial(self._loop.call_soon_threadsafe, self._cancel, attempt)
        self._loop.call_soon_threadsafe(self._spawn, attempt, handler)

    def _spawn(self, attempt: Attempt, handler: Handler) -> None:
        call = _Call(attempt, self._spare[id(handler)])
        self._tasks[attempt] = self._loop.create_task(self._run(attempt, handler, call)), call

    def _cancel(self, attempt: Attempt) -> None:
        if attempt in self._tasks:
            task, call = self._tasks[attempt]
            call.roll_back_for_good()
            # After the task's first step, or it would end without a report.
            self._loop.call_soon(task.cancel)

    async def _run(self, attempt: Attempt, handler: Handler, call: _Call) -> None:
        work = self._call(handler, call)
        try:
            ending = await (self._in_turn(work, call) if handler.takes_connection else work)
        except asyncio.CancelledError as error:
            # It was still waiting for its first turn.
            ending = call.raised(error)
        del self._tasks[attempt]
        attempt.interrupt = None
        self._report(ending)

    async def _call(self, handler: Handler, call: _Call) -> Ending:
        try:
            return call.returned(await call.start(handler, self._opener))
        except BaseException as error:
            return call.raised(error)

    @types.coroutine
    def _in_turn(
        self, work: Coroutine[Any, Any, Ending], call: _Call
    ) -> Generator[Any, Any, Ending]:
        """Run each step of the work only while no other handler has a transaction open.

        Otherwise its write would block the loop, which the other needs in order to commit.
        """
        thrown: BaseException | None = None
        while True:
            try:
                while self._writer not in (None, call):
                    yield from self._no_writer.wait().__await__()
            except asyncio.CancelledError as error:
                thrown = error
                continue
            try:
                awaited = work.throw(thrown) if thrown else work.send(None)
            except StopIteration as done:
                return cast(Ending, done.value)
            finally:
                self._writer = call if call.has_open_transaction() else None
                (self._no_writer.clear if self._writer else self._no_writer.set)()
            try:
                thrown = yield awaited
            except BaseException as error:
                thrown = error
