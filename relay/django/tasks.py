"""A backend for `django.tasks`, in which a task is an execution and a queue is a lane."""

import json
from collections.abc import Iterable
from datetime import datetime
from functools import partial
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import connections
from django.tasks import Task, TaskContext, TaskResult, TaskResultStatus, signals, task_backends
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.base import TASK_MAX_PRIORITY, TASK_MIN_PRIORITY, TaskError
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist
from django.utils import timezone
from django.utils.json import normalize_json
from django.utils.module_loading import import_string

from relay import clock, executions
from relay.errors import InvalidArgument, LeaseLost, NotFound
from relay.executions import Lease, Retry, RetryAfter, State, Worker, rows
from relay.executions.access import reading
from relay.executions.leases import traceback_of
from relay.executions.queries import describe, tracebacks
from relay.executions.steps import Unstorable
from relay.executions.workers.attempts import after_rollback, is_given_back

__all__ = ["RelayBackend", "worker"]

_TAG = "django-task"
_OPTIONS: dict[str, Any] = {"database": "default", "retry": Retry(), "events": "all", "lanes": {}}
_STATUSES = {
    State.WAITING: TaskResultStatus.READY,
    State.SUSPENDED: TaskResultStatus.READY,
    State.RUNNING: TaskResultStatus.RUNNING,
    State.COMPLETED: TaskResultStatus.SUCCESSFUL,
}


class RelayBackend(BaseTaskBackend):  # type: ignore[misc]
    supports_defer = supports_async_task = supports_get_result = supports_priority = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        options: dict[str, Any] = {
            name.lower(): value for name, value in params.get("OPTIONS", {}).items()
        }
        if unknown := options.keys() - _OPTIONS.keys():
            raise ImproperlyConfigured(
                f"TASKS[{alias!r}] has the option {min(unknown)}; keep to {', '.join(_OPTIONS)}"
            )
        self.options: dict[str, Any] = _OPTIONS | options
        if self.queues and (unknown := self.options["lanes"].keys() - self.queues):
            raise ImproperlyConfigured(
                f"TASKS[{alias!r}] has options for the lane {min(unknown)}; add it to QUEUES"
            )

    @property
    def connection(self) -> Any:
        return connections[self.options["database"]]

    def enqueue(self, task: Any, args: Any, kwargs: Any) -> Any:
        self.validate_task(task)
        after = task.run_after
        call = {"args": args, "kwargs": kwargs, "run_after": after and after.isoformat()}
        made = executions.create(
            self.connection,
            task.queue_name,
            normalize_json(call),
            priority=int(task.priority),
            tags={_TAG: task.module_path},
            run_at=timezone.make_aware(after) if after and timezone.is_naive(after) else after,
            retry=self.options["retry"],
            events=self.options["events"],
        )
        result = self._result(made, task)
        signals.task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> Any:
        try:
            with reading(self.connection) as db:
                found = describe(db, row := rows.load(db, result_id))
                failures = tracebacks(db, row)
                events = executions.events(db, execution_id=found.id).events
        except (NotFound, InvalidArgument):
            raise TaskResultDoesNotExist(result_id) from None
        if _TAG not in found.tags:
            raise TaskResultDoesNotExist(result_id)
        result = self._result(found, self._task(found))
        result.errors.extend(_error(each.kind, each.text) for each in failures)
        is_explained = failures and failures[-1].attempt == found.attempt
        if result.status == TaskResultStatus.FAILED and not is_explained:
            result.errors.append(_error(None, found.last_failure or f"it is {found.state}"))
        # Only the events, which may be off or pruned, tell of the attempts before the last.
        claims = {e.details["lease_epoch"]: e for e in events if e.name == "lease.acquired"}
        workers = {n: e.details["worker"] for n, e in claims.items()} | {
            row.lease_epoch: row.worker
        }
        result.worker_ids.extend(workers.get(n + 1, "unknown") for n in range(row.lease_epoch))
        if last := claims.get(row.lease_epoch):
            _set(result, last_attempted_at=_instant(last.occurred_at_ms))
        elif row.lease_epoch == 1:
            _set(result, last_attempted_at=result.started_at)
        return result

    def _task(self, found: executions.Execution) -> Any:
        if not isinstance(task := import_string(path := found.tags[_TAG]), Task):
            raise InvalidTask(f"{path} is no longer a task; put its @task back")
        after = json.loads(found.payload)["run_after"]
        return task.using(
            # An operator can give an execution a priority that Django would refuse.
            priority=max(TASK_MIN_PRIORITY, min(found.priority, TASK_MAX_PRIORITY)),
            queue_name=found.lane,
            run_after=after and datetime.fromisoformat(after),
            backend=self.alias,
        )

    def _result(self, found: executions.Execution, task: Any) -> Any:
        call = json.loads(found.payload)
        result = TaskResult(
            task=task,
            id=found.id,
            status=_STATUSES.get(found.state, TaskResultStatus.FAILED),
            enqueued_at=_instant(found.created_at_ms),
            started_at=_instant(found.started_at_ms),
            finished_at=_instant(found.finished_at_ms),
            last_attempted_at=None,
            args=call["args"],
            kwargs=call["kwargs"],
            backend=self.alias,
            errors=[],
            worker_ids=[],
        )
        _set(result, _return_value=json.loads(found.result or "null"))
        return result

    def _run(self, lease: Lease, conn: Any) -> str:
        result, sender = self.get_result(lease.execution_id), type(self)
        is_last = executions.get(conn, lease.execution_id).retries_left <= 0
        finish = partial(signals.task_finished.send_robust, sender, task_result=result)
        signals.task_started.send(sender, task_result=result)
        context = [TaskContext(task_result=result)] if result.task.takes_context else []
        try:
            value = _as_json(result.task.call(*context, *result.args, **result.kwargs))
            if lease.should_stop:
                raise LeaseLost("the worker gave up on the task before it returned")
        except Exception as error:
            is_last |= isinstance(error, Unstorable)
            is_excused = RetryAfter.within(error) or is_given_back(lease)
            if is_last and not is_excused and (failure := traceback_of(error)):
                result.errors.append(_error(failure.kind, failure.text))
                _set(result, status=TaskResultStatus.FAILED, finished_at=timezone.now())
                with after_rollback(lease):
                    finish()
            raise
        _set(result, status=TaskResultStatus.SUCCESSFUL, finished_at=timezone.now())
        _set(result, _return_value=value)
        finish()
        return json.dumps(value)


def worker(backend: str = "default", queues: Iterable[str] = ()) -> Worker:
    """The `Worker` that runs a backend's tasks: those of all its queues, or of the ones given."""
    found = task_backends[backend]
    if not isinstance(found, RelayBackend):
        raise ImproperlyConfigured(f"set TASKS[{backend!r}]['BACKEND'] to {__name__}.RelayBackend")
    names = set(queues) or found.queues
    if not names or (found.queues and names - found.queues):
        known = f"among {', '.join(sorted(found.queues))}" if found.queues else "with --queue"
        raise ImproperlyConfigured(f"name the queues to run, {known}")
    made = Worker(connect=lambda: found.connection)
    for name in sorted(names):
        made.lane(name, **found.options["lanes"].get(name, {}))(found._run)
    return made


def _as_json(value: object) -> Any:
    try:
        return normalize_json(value)
    except (TypeError, ValueError) as error:
        raise Unstorable(f"the task's result is not JSON: {error}; convert it") from error


def _error(kind: str | None, traceback: str) -> Any:
    return TaskError(exception_class_path=kind or "relay.RelayError", traceback=traceback)


def _instant(ms: int | None) -> datetime | None:
    if ms is None:
        return None
    return clock.from_ms(ms) if settings.USE_TZ else timezone.make_naive(clock.from_ms(ms))


def _set(result: Any, **fields: Any) -> None:
    """A `TaskResult` is frozen to all but its backend."""
    for name, value in fields.items():
        object.__setattr__(result, name, value)
