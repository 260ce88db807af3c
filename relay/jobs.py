"""Background work on the event loop: signals, periodic jobs, and running tasks side by side."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, Self

from relay.errors import BrokerError

Work = Callable[[], Awaitable[object]]

_LONGEST_REST_S = 10.0
_CANCEL_AGAIN_S = 1.0


class Signal:
    """Tells its listeners, on the loop, that something has happened."""

    def __init__(self) -> None:
        self._listeners: list[Callable[..., None]] = []
        #: How often it has fired.
        self.count = 0

    def fire(self, *details: object) -> None:
        self.count += 1
        for listener in self._listeners:
            listener(*details)

    async def since(self, count: int) -> None:
        """Return when it has fired since it had that count."""
        if self.count == count:
            with self.calling((fired := asyncio.Event()).set):
                await fired.wait()

    @contextmanager
    def calling(self, listener: Callable[..., None]) -> Iterator[None]:
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)


@dataclass(frozen=True)
class Job:
    """Work that is done now, and then again after a time or a signal."""

    #: One pass. It may return the seconds until the next, in place of `every_s`.
    work: Callable[[], Awaitable[float | None]]
    every_s: float | None = None
    #: Brings the next pass forward, to no sooner than `gap_s` after the last.
    after: Signal | None = None
    gap_s: float = 0.0
    #: The largest share of the time that it may take, for work that grows with the backlog.
    share: float = 1.0
    #: Whether `relay run --once` makes one pass too.
    once: bool = False
    #: Whether it can wait, while a database is open only to send a few rows.
    upkeep: bool = False

    async def run(self, delay_s: float = 0.0) -> NoReturn:
        if delay_s:
            await asyncio.sleep(delay_s)
        after = self.after or Signal()
        while True:
            count, started_s = after.count, time.monotonic()
            wait_s = await self.work()
            now_s = time.monotonic()
            rest_s = min(_LONGEST_REST_S, (now_s - started_s) * (1 / self.share - 1))
            if wait_s is None and self.every_s:
                wait_s = about(rest_s + self.every_s) - rest_s
            with suppress(TimeoutError):
                async with asyncio.timeout(None if wait_s is None else rest_s + wait_s):
                    await after.since(count)
                    await asyncio.sleep(now_s + rest_s + self.gap_s - time.monotonic())


def about(seconds: float) -> float:
    """A routine wait ends on a whole second, so that an idle process wakes once for them all."""
    now_s = time.monotonic()
    return round(now_s + seconds) - now_s if seconds >= 1 else seconds


class alongside:
    """Run tasks until the block ends. One that fails ends it, and its error comes out bare.

    A database may be open for one row alone, so work that it may never need starts `on_demand`.
    """

    def __init__(self, *tasks: Coroutine[Any, Any, object]) -> None:
        self._first = tasks
        self._group, self._stack = asyncio.TaskGroup(), ExitStack()
        #: Enters a context for the rest of the block.
        self.enter = self._stack.enter_context
        self._running: dict[object, asyncio.Task[object]] = {}
        #: With the timer of each that waits out its delay.
        self._wanted: dict[Work, asyncio.TimerHandle | None] = {}
        self._context, self._is_over = copy_context(), False
        self._again: asyncio.TimerHandle | None = None

    async def __aenter__(self) -> Self:
        await self._group.__aenter__()
        self._running = {task: self._group.create_task(task) for task in self._first}
        return self

    async def __aexit__(self, *raised: Any) -> None:
        self._is_over = True
        self._stack.close()
        for timer in filter(None, self._wanted.values()):
            timer.cancel()
        # After an error the group cancels them, and to do so twice would cut their clean-up short.
        self._cancel(now=raised[0] is None)
        try:
            await self._group.__aexit__(*raised)
        except ExceptionGroup as errors:
            # Losing the broker is routine, and must not hide an error that came with it.
            error: BaseException = errors.split(BrokerError)[1] or errors
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            raise error from error.__cause__
        finally:
            if self._again:
                self._again.cancel()

    def on_demand(self, work: Work, delay_s: float = 0.0) -> Callable[[], None]:
        """What has the work begin after the delay, or begin again if it is under way."""
        return partial(self._want, work, delay_s)

    async def finished(self) -> None:
        """Return when the tasks that it began with have ended."""
        await asyncio.wait([self._running[task] for task in self._first])

    def _want(self, work: Work, delay_s: float) -> None:
        if work not in self._wanted and not self._is_over:
            start = partial(self._start, work, delay_s)
            self._wanted[work] = None
            if work in self._running:
                return
            if delay_s:
                self._wanted[work] = asyncio.get_running_loop().call_later(delay_s, start)
            else:
                start()

    def _start(self, work: Work, delay_s: float) -> None:
        async def run() -> None:
            del self._wanted[work]
            await work()
            del self._running[work]
            if self._wanted.pop(work, False) is None:
                self._want(work, delay_s)

        try:
            self._running[work] = self._group.create_task(task := run(), context=self._context)
        except RuntimeError:
            # Another task has failed, and the block is about to end.
            task.close()

    def _cancel(self, now: bool = True) -> None:
        # nats-py, and `wait_for` in Python 3.11, can swallow a cancellation.
        if not now or sum([task.cancel() for task in self._running.values()]):
            self._again = asyncio.get_running_loop().call_later(_CANCEL_AGAIN_S, self._cancel)


async def all_of(first: Coroutine[Any, Any, object], *others: Coroutine[Any, Any, object]) -> None:
    """Run them side by side to their ends, or to the first error. One alone needs no task."""
    if not others:
        await first
        return
    async with alongside(*others) as tasks:
        await first
        await tasks.finished()
