"""The process of `relay worker`: signals, systemd, logs and metrics, around a `Dispatcher`."""

import asyncio
import gc
import io
import logging
import os
import resource
import signal
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import uvloop

from relay.daemon import signals, systemd
from relay.daemon.discovery import DatabaseSet
from relay.daemon.slots import Slots
from relay.daemon.worked import WorkedDatabase
from relay.errors import DatabaseError, RelayError
from relay.executions.workers.attempts import Ending, Outcome
from relay.executions.workers.definition import Plan
from relay.executions.workers.dispatcher import Dispatcher
from relay.executions.workers.no_broker import Housekeeper
from relay.executions.workers.transaction import in_background
from relay.files.globs import Globs
from relay.logs import log
from relay.status.failures import explain
from relay.status.worker import WorkerMonitor
from relay.stderr import stderr
from relay.text import counted
from relay.version import __version__

#: After the drain, how long it tries for the write lock to give executions back.
_GIVE_BACK_S = 5.0
#: How long Python's own exit may take, which waits for every thread that a handler has started.
_EXIT_S = 2.0
_WAITING_OPEN = 16
_TICK_S, _POLL_S = 0.05, 1.0
_QUIET_OUTCOMES = (Outcome.COMPLETED, Outcome.SUSPENDED, Outcome.POSTPONED)


@dataclass(frozen=True)
class WorkerSettings:
    drain_timeout_s: float
    until_idle: bool
    listen: tuple[str, int] | None
    #: Only where there is no broker.
    housekeeper: Housekeeper | None


class WorkerProcess:
    """The main thread only waits, so it hears a signal whatever the others are stuck in."""

    def __init__(self, plan: Plan, where: Path | Globs, settings: WorkerSettings) -> None:
        self._settings, self._where = settings, where
        folder = min(where.roots) if isinstance(where, Globs) else None
        self._dispatcher = Dispatcher(
            plan, self._on_end, until_idle=settings.until_idle, folder=folder
        )
        self._monitor = WorkerMonitor(plan, self._dispatcher)
        # A database takes three descriptors. The rest are for handlers and their connections.
        spare = resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 2 // 3
        # More than can run would only wait open, and lengthen each turn of the dispatcher.
        most = sum(self._dispatcher.places.values()) + _WAITING_OPEN
        self._set: DatabaseSet[WorkedDatabase] = DatabaseSet(
            where,
            partial(WorkedDatabase, self._dispatcher, settings.housekeeper),
            Slots.within_limit(3, spare, most) if folder else Slots(1),
            _POLL_S,
            ("waiting for the relay's tables", "the relay's tables are ready"),
        )

    def run(self) -> None:
        # A handler's thread may have the interpreter while the dispatcher has the write lock.
        sys.setswitchinterval(0.0005)
        gc.freeze()
        # What handlers print would be lost in the buffer if a stuck thread forces the exit.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)
        for number in (signal.SIGTERM, signal.SIGINT):
            signals.hear(number, self._on_signal)
        status = 1
        try:
            with ExitStack() as stack:
                if self._settings.listen:
                    stack.enter_context(closing(self._monitor.serve(self._settings.listen)))
                serving = _in_thread("databases", lambda: uvloop.run(self._serve()))
                serving.add_done_callback(lambda _: self._dispatcher.stop(0))
                if self._wait_for(_in_thread("dispatcher", self._dispatcher.run)):
                    for done in wait([serving], _EXIT_S).done:
                        _raise_for(done)
            log.info("stopped", **self._monitor.totals)
            status = 0
        finally:
            in_background("exit", partial(_exit_soon, status))

    async def _serve(self) -> None:
        databases, is_announced = self._set, False
        async with databases.running():
            while not (databases.is_over.is_set() or self._dispatcher.is_stopping):
                if databases.is_ready.is_set() and not is_announced:
                    is_announced = self._announce()
                each = databases.databases.values()
                if self._settings.until_idle and all(one.is_settled for one in each):
                    self._raise_for_failures()
                    break
                databases.check_clock()
                await asyncio.sleep(_TICK_S)

    def _announce(self) -> bool:
        where, about = self._where, {"version": __version__, "lanes": self._dispatcher.places}
        if isinstance(where, Globs):
            found = len(self._set.databases)
            log.info("started", databases=list(where.patterns), found=found, **about)
        else:
            log.info("started", db=str(where), **about)
        systemd.notify("READY=1")
        return True

    def _raise_for_failures(self) -> None:
        if self._set.only and self._set.only.error:
            raise self._set.only.error
        failed = {name: explain(d.error) for name, d in self._set.databases.items() if d.error}
        if failed := failed | {each.name: each.cause for each in self._set.refused}:
            name, cause = min(failed.items())
            raise RelayError(f"{counted(len(failed), 'database')} failed, first {name}: {cause}")

    def _wait_for(self, dispatching: Future[None]) -> bool:
        """False if it gave up."""
        dispatcher, told = self._dispatcher, False
        beat_s = min(0.2, (systemd.watchdog_s() or 1) / 3)
        while not wait([dispatching], beat_s).done:
            if systemd.watchdog_s() and self._monitor.is_healthy():
                systemd.notify("WATCHDOG=1")
            if dispatcher.is_stopping and not told:
                told = True
                log.info("stopping", running=len(dispatcher.running))
            if time.monotonic() > dispatcher.give_back_at_s + _GIVE_BACK_S:
                leases = dispatcher.leases
                log.warning("the database stayed locked, so these leases will lapse", leases=leases)
                return False
        _raise_for(dispatching)
        return True

    def _on_signal(self) -> None:
        """A second signal ends the drain."""
        systemd.notify("STOPPING=1")
        self._dispatcher.stop(0 if self._dispatcher.is_stopping else self._settings.drain_timeout_s)

    def _on_end(self, endings: list[Ending]) -> None:
        self._monitor.count(endings)
        is_verbose = log.is_enabled_for(logging.DEBUG)
        for ending in endings:
            if ending.outcome not in _QUIET_OUTCOMES:
                log.warning("attempt ended", **_fields(ending))
            elif is_verbose:
                log.debug("attempt ended", **_fields(ending))


def _raise_for(done: Future[None]) -> None:
    if (error := done.exception()) is None:
        return
    if isinstance(error, RelayError):
        raise error
    raise DatabaseError(
        f"the worker failed: {error!r}; check the disk, and run `relay doctor`"
    ) from error


def _fields(ending: Ending) -> dict[str, object]:
    lease, exception = ending.attempt.lease, ending.traceback and ending.traceback.text
    told = {"database": lease.database, "cause": ending.reason, "exception": exception}
    return {
        "outcome": ending.outcome.value,
        "lane": lease.lane,
        "execution_id": lease.execution_id,
        "attempt": lease.attempt,
        "seconds": round(time.monotonic() - ending.attempt.started_at_s, 3),
        **{name: text for name, text in told.items() if text},
    }


def forward_logging(level: str) -> None:
    """Make what handlers say through `logging` part of the worker's log, whole."""
    logging.basicConfig(handlers=[_FromHandlers()], level=level.upper(), force=True)


class _FromHandlers(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = min(logging.CRITICAL, max(logging.DEBUG, record.levelno // 10 * 10))
        try:
            log.log(level, record.getMessage(), logger=record.name, exc_info=record.exc_info)
        except Exception:
            self.handleError(record)


def _in_thread(name: str, function: Callable[[], None]) -> Future[None]:
    """An executor's thread would keep the process from exiting."""
    future: Future[None] = Future()

    def call() -> None:
        try:
            function()
            future.set_result(None)
        except BaseException as error:
            future.set_exception(error)

    in_background(name, call)
    return future


def _exit_soon(status: int) -> None:
    time.sleep(_EXIT_S)
    stderr.flush()
    os._exit(status)
