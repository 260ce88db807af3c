"""`relay execution`."""

import base64
import json
import os
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import apsw
import click

from relay import executions, frames
from relay.cli.command import command, emit, emit_list, group, limit_option
from relay.cli.output import hint, print_fields, print_table, say
from relay.cli.settings import with_conn
from relay.db.transaction import snapshot, transaction
from relay.executions import Event, State
from relay.executions.checks import MAX_LIMIT
from relay.executions.model import Overview
from relay.executions.queries import newest
from relay.outbox.wire import to_json
from relay.text import counted, instant

_SHOWN_EVENTS = 100
_SHOWN_BYTES = 500

_id_argument = click.argument("execution_id", metavar="ID")


@group("execution list --db app.db --state failed")
def execution() -> None:
    """Inspect, steer and follow executions."""


@command("execution list --db app.db --lane emails --state failed", name="list", group=execution)
@with_conn
@click.option("--lane", metavar="NAME", help="Only this lane.")
@click.option("--namespace", metavar="NAME", help="Only this namespace.")
@click.option("--state", type=click.Choice([s.value for s in State]), help="Only this state.")
@limit_option(MAX_LIMIT)
def list_executions(
    conn: apsw.Connection, lane: str | None, namespace: str | None, state: str | None, limit: int
) -> None:
    """List executions, newest first."""
    found = newest(conn, lane=lane, namespace=namespace, state=state, limit=limit + 1)
    heads = ["id", "namespace", "lane", "state", "attempt", "priority", "created", "detail"]

    def table(_: object) -> None:
        print_table(heads, map(_line, found[:limit]))

    emit_list([asdict(one) for one in found], limit, "execution", table, newest=False)


def _line(one: Overview) -> list[object]:
    names = [one.id, one.namespace, one.lane, one.state]
    return [*names, one.attempt, one.priority, instant(one.created_at_ms), _detail(one)]


def _detail(one: Overview) -> str | None:
    """What it waits for, who has it, or why it failed."""
    match one.state:
        case State.WAITING if one.due_at_ms is not None:
            return f"due {instant(one.due_at_ms)}"
        case State.WAITING if one.capabilities:
            return f"needs {', '.join(one.capabilities)}"
        case State.RUNNING:
            return f"worker {one.worker}"
        case State.SUSPENDED:
            return f"at {one.waitpoint}"
        case State.FAILED:
            return (one.last_failure or "").partition("\n")[0][:100]
    return None


@command("execution show receipt-42 --db app.db", group=execution)
@_id_argument
@with_conn
def show(execution_id: str, conn: apsw.Connection) -> None:
    """Show one execution, with its summary and its latest events."""
    with snapshot(conn):
        found = executions.get(conn, execution_id)
        summary = frames.summary(conn, execution_id, found.attempt)
        events = _latest_events(conn, execution_id)
    bodies = _as_json("payload", found.payload) | _as_json("result", found.result)
    listed = [{"name": event.name, **asdict(event)} for event in events]
    result = {**asdict(found), **bodies, "summary": summary and asdict(summary), "events": listed}
    emit(result, lambda _: _print_execution(found, summary, events))


def _latest_events(conn: apsw.Connection, execution_id: str) -> deque[Event]:
    latest: deque[Event] = deque(maxlen=_SHOWN_EVENTS)
    page = executions.events(conn, execution_id=execution_id)
    while page.events:
        latest += page.events
        page = executions.events(conn, execution_id=execution_id, after=page.cursor)
    return latest


def _event_detail(event: Event) -> str | None:
    told = (event.details.get(name) for name in ("reason", "waitpoint", "worker"))
    return next((text.partition("\n")[0][:100] for text in told if text), None)


def _print_execution(
    found: executions.Execution, summary: frames.Summary | None, events: Sequence[Event]
) -> None:
    progress = found.progress or executions.Progress(None, None)
    percent = None if progress.percent is None else f"{progress.percent:g}%"
    document = None if summary is None else to_json(summary.document).encode()
    print_fields(
        {
            "execution": found.id,
            "namespace": found.namespace,
            "lane": found.lane,
            "state": found.state,
            "attempt": found.attempt,
            "retries left": found.retries_left,
            "priority": found.priority,
            "capabilities": ", ".join(found.capabilities),
            "tags": ", ".join(f"{name}={value}" for name, value in found.tags.items()),
            "worker": found.worker,
            "lease expires": instant(found.lease_expires_at_ms),
            "waitpoint": found.waitpoint,
            "times out": instant(found.timeout_at_ms),
            "due": instant(found.due_at_ms),
            "deadline": instant(found.deadline_at_ms),
            "progress": " ".join(filter(None, (percent, progress.message))),
            "last failure": found.last_failure,
            "payload": _excerpt(found.payload),
            "result": _excerpt(found.result),
            "summary": _excerpt(document),
            "created": instant(found.created_at_ms),
            "started": instant(found.started_at_ms),
            "finished": instant(found.finished_at_ms),
        }
    )
    if events:
        say()
        lines = [[instant(e.occurred_at_ms), e.attempt, e.name, _event_detail(e)] for e in events]
        print_table(["time", "attempt", "event", "detail"], lines)


def _excerpt(data: bytes | None) -> str | None:
    if data is None:
        return None
    text = data[:_SHOWN_BYTES].decode(errors="backslashreplace")
    return text if len(data) <= _SHOWN_BYTES else f"{text}... ({counted(len(data), 'byte')})"


def _as_json(name: str, data: bytes | None) -> dict[str, str | None]:
    """Text where the bytes are UTF-8, and otherwise null beside their Base64."""
    if data is None:
        return {name: None}
    try:
        return {name: data.decode()}
    except UnicodeDecodeError:
        return {name: None, f"{name}_base64": base64.b64encode(data).decode()}


@command("execution cancel receipt-42 --db app.db --reason 'order withdrawn'", group=execution)
@_id_argument
@with_conn
@click.option("--reason", help="Why, for the event.")
def cancel(execution_id: str, conn: apsw.Connection, reason: str | None) -> None:
    """End an execution that has not ended. Its worker loses the lease."""
    with transaction(conn):
        executions.cancel(conn, execution_id, reason)
        outcome = _outcome(conn, execution_id)
    emit(outcome, f"Cancelled {execution_id}.")


@command(
    "execution signal refund-42 approval --db app.db --payload '{\"ok\": true}'", group=execution
)
@_id_argument
@click.argument("waitpoint")
@with_conn
@click.option("--payload", help="What the worker gets with the signal.")
@click.option("--signal-id", metavar="ID", help="A signal whose id came before is ignored.")
@click.option("--source", metavar="NAME", default="cli", help="Who sends it (default cli).")
def signal(
    execution_id: str,
    waitpoint: str,
    conn: apsw.Connection,
    payload: str | None,
    signal_id: str | None,
    source: str,
) -> None:
    """Resume an execution at a waitpoint, now or when it gets there."""
    body = None if payload is None else os.fsencode(payload)
    with transaction(conn):
        waited_there = executions.get(conn, execution_id).waitpoint == waitpoint
        delivered = executions.signal(
            conn, execution_id, waitpoint, body, signal_id=signal_id, source=source
        )
        outcome = _outcome(conn, execution_id)
    words = f"Kept the signal until {execution_id} waits at {waitpoint}."
    if not delivered:
        words = f"Ignored: {execution_id} has had the signal {signal_id} before."
    elif waited_there:
        words = f"Resumed {execution_id}."
    emit({**outcome, "delivered": delivered, "resumed": delivered and waited_there}, words)


@command("execution replay receipt-42 --db app.db", group=execution)
@_id_argument
@with_conn
def replay(execution_id: str, conn: apsw.Connection) -> None:
    """Run an execution that has ended once more, as a new attempt."""
    with transaction(conn):
        executions.replay(conn, execution_id)
        outcome = _outcome(conn, execution_id)
    words = f"Replayed {execution_id}: attempt {outcome['attempt']} is waiting."
    emit(outcome, words)


def _outcome(conn: apsw.Connection, execution_id: str) -> dict[str, Any]:
    found = executions.get(conn, execution_id)
    return {"id": found.id, "state": found.state, "attempt": found.attempt}


@command("execution tail receipt-42 --db app.db", group=execution, as_json=False)
@_id_argument
@with_conn
@click.option("--attempt", type=click.IntRange(min=0), metavar="N", help="By default, the latest.")
@click.option("--after", metavar="FRAME", help="Start after this frame id.")
@click.option("--best-effort/--no-best-effort", default=True, help="Show best-effort frames too.")
@click.option("--wait/--no-wait", default=True, help="Wait for frames until the attempt ends.")
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON for each frame.")
def tail(
    execution_id: str,
    conn: apsw.Connection,
    attempt: int | None,
    after: str | None,
    best_effort: bool,
    wait: bool,
    as_json: bool,
) -> None:
    """Print an attempt's frames as they come, until it ends."""
    if attempt is None:
        attempt = executions.get(conn, execution_id).attempt
    read = partial(frames.tail, conn, execution_id, attempt, best_effort=best_effort, limit=100)
    while True:
        found = read(after=after, timeout=None if wait else 0)
        for frame in found.frames:
            _print_frame(frame, as_json)
        if found.ended or not found.frames:
            break
        after = found.cursor
    if found.ended and not as_json:
        state = executions.get(conn, execution_id).state
        hint(f"Attempt {attempt} has ended, and {execution_id} is {state}.")


def _print_frame(frame: frames.Frame, as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps({**asdict(frame), **_as_json("payload", frame.payload)}))
        return
    text = frame.payload.decode(errors="backslashreplace").replace("\r\n", "\n")
    for line in text.removesuffix("\n").split("\n"):
        say(line.expandtabs())
