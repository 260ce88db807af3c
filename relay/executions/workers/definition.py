"""`Worker`: which function runs which lane, and on what schedule. It opens and starts nothing."""

import inspect
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar

from relay.errors import InvalidArgument, NotFound
from relay.executions import checks
from relay.executions.claiming import Claimant
from relay.executions.model import Lease, Retry
from relay.executions.steps import is_async
from relay.executions.workers.rate import Rate
from relay.executions.workers.schedules import TAG, Schedule
from relay.sqlite.handle import Connection

F = TypeVar("F", bound=Callable[..., Any])

MAX_CONCURRENCY = 10_000

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@dataclass(frozen=True)
class Handler:
    function: Callable[..., Any]
    name: str
    timeout_s: float
    takes_connection: bool
    is_async: bool
    #: It is, or it wraps a function that is.
    may_be_async: bool


@dataclass
class Lane:
    name: str
    concurrency: int = 1
    capabilities: list[str] = field(default_factory=list)
    ttl_s: float = 30.0
    rate: Rate | None = None
    handler: Handler | None = None
    #: By the name of their schedule.
    scheduled: dict[str, Handler] = field(default_factory=dict)

    @property
    def handlers(self) -> list[Handler]:
        return list(filter(None, (self.handler, *self.scheduled.values())))

    def handler_for(self, lease: Lease) -> Handler:
        if TAG in lease.tags:
            return self.scheduled.get(str(lease.tags[TAG]), _MISSING)
        return self.handler or (self.handlers[0] if len(self.scheduled) == 1 else _MISSING)

    def claimant(self, database: str | None = None) -> Claimant:
        return Claimant(
            self.name,
            None,
            self.capabilities,
            self.ttl_s,
            holds_keys=True,
            rate_period_s=self.rate.period_s if self.rate else 0,
            database=database,
        )


class Worker:
    """The handlers that `relay worker MODULE:NAME` runs.

    `connect` opens the database in place of `sqlite3`. It is called in each thread that needs a
    connection, with the database's path if it takes an argument.
    """

    def __init__(self, *, connect: Callable[..., Connection] | None = None) -> None:
        if connect is not None and not callable(connect):
            raise InvalidArgument("connect must be a function that returns a new connection")
        self._plan = Plan(connect)

    def lane(
        self,
        name: str,
        *,
        concurrency: int = 1,
        timeout: float | None = None,
        capabilities: Iterable[str] | None = None,
        ttl: float = 30.0,
        rate: str | None = None,
    ) -> Callable[[F], F]:
        """Run the lane's executions with the decorated function, `concurrency` at a time.

        It is plain or `async`, and takes the lease and, if it likes, a connection. An attempt
        fails after `timeout` seconds. With a `rate` such as "5/s", no more than that many start in
        any such period, over all workers.
        """
        if callable(name):
            raise InvalidArgument('the lane has no name; write @worker.lane("emails")')
        name, offered = checks.token(name, "lane"), checks.capabilities(capabilities)
        concurrency = checks.integer(concurrency, "concurrency", 1, MAX_CONCURRENCY)
        ttl_s = checks.ttl_ms(ttl) / 1000
        limit = None if rate is None else Rate.parse(rate)

        def register(function: F) -> F:
            earlier = self._plan.lanes.get(name, Lane(name))
            if earlier.handler is not None:
                raise InvalidArgument(f"the lane {name} has a handler already; use another lane")
            handler = _handler(function, timeout)
            lane = Lane(name, concurrency, offered, ttl_s, limit, handler, earlier.scheduled)
            self._plan.lanes[name] = lane
            return function

        return register

    def every(
        self,
        cron: str,
        *,
        lane: str,
        timezone: str = "UTC",
        name: str | None = None,
        timeout: float | None = None,
        retry: Retry | None = None,
        concurrency_key: str | None = None,
        events: str = "all",
    ) -> Callable[[F], F]:
        """Make one execution at each tick of `cron`, and run it with the decorated function.

        `name` tells the schedule from the others in its lane. By default it is the function's.
        """

        def register(function: F) -> F:
            called = checks.as_token(getattr(function, "__name__", lane)) if name is None else name
            schedule = Schedule(
                called,
                lane,
                cron,
                timezone,
                retry=retry,
                concurrency_key=concurrency_key,
                events=events,
            )
            handler = _handler(function, timeout)
            home = self._plan.lanes.setdefault(schedule.lane, Lane(schedule.lane))
            if home.scheduled.setdefault(schedule.name, handler) != handler:
                raise InvalidArgument(
                    f"the lane {lane} has a schedule named {called} already; pass another name="
                )
            self._plan.schedules.append(schedule)
            return function

        return register


@dataclass(frozen=True)
class Plan:
    connect: Callable[..., Connection] | None
    lanes: dict[str, Lane] = field(default_factory=dict)
    schedules: list[Schedule] = field(default_factory=list)

    @property
    def handlers(self) -> list[Handler]:
        return [handler for lane in self.lanes.values() for handler in lane.handlers]

    def places(self, connections: int) -> dict[str, int]:
        """By lane, how many attempts can run at once, if handlers may have so many connections."""
        places = {name: lane.concurrency for name, lane in self.lanes.items()}
        needy = [n for n in places if any(h.takes_connection for h in self.lanes[n].handlers)]
        for served, name in enumerate(sorted(needy, key=places.__getitem__)):
            places[name] = max(1, min(places[name], connections // (len(needy) - served)))
            connections -= places[name]
        return places


def plan_of(worker: Worker) -> Plan:
    return worker._plan


def positional_parameters(function: Callable[..., Any]) -> int:
    """A function of C that keeps its parameters to itself counts as having one."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return 1
    return sum(parameter.kind in _POSITIONAL for parameter in parameters)


def _handler(function: Callable[..., Any], timeout: float | None) -> Handler:
    timeout_s = (
        math.inf if timeout is None else checks.duration_ms(timeout, "timeout", 0.001) / 1000
    )
    name = str(getattr(function, "__name__", function))
    try:
        takes_connection = positional_parameters(function) > 1
        inspect.signature(function).bind(*[None] * (1 + takes_connection))
    except (TypeError, ValueError):
        raise InvalidArgument(
            f"{name} cannot be a handler; write a function of (lease) or of (lease, conn)"
        ) from None
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise InvalidArgument(
            f"{name} yields, so calling it would run none of it; return the result, and send"
            " output with frames.append"
        )
    may_be_async = is_async(inspect.unwrap(function, stop=is_async))
    return Handler(function, name, timeout_s, takes_connection, is_async(function), may_be_async)


def _missing(lease: Lease) -> NoReturn:
    raise NotFound(f"the worker has no handler for it; add one to the lane {lease.lane}")


_MISSING = _handler(_missing, None)
