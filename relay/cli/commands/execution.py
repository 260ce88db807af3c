"""`relay execution`."""

import json
import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from datetime import datetime
from functools import partial, wraps
from itertools import islice
from typing import Any, BinaryIO

import apsw
import click

from relay import executions, frames
from relay.cli.command import (
    Function,
    Verb,
    bulk_options,
    command,
    emit,
    emit_list,
    go_ahead,
    group,
    is_dry_run,
    limit_option,
    report,
    stacked,
)
from relay.cli.commands.execution_text import body_fields, list_line, print_execution, print_frame
from relay.cli.databases import Databases
from relay.cli.output import hint, print_table, progress
from relay.cli.settings import with_conn, with_files
from relay.cli.values import INSTANT, LATER, TAG
from relay.clock import from_ms
from relay.executions import Event, Retry, State, rows
from relay.executions.access import reading
from relay.executions.checks import MAX_LIMIT
from relay.executions.creation import EVENTS
from relay.executions.model import Overview
from relay.executions.operations import delete, for_each
from relay.executions.queries import Search, overview, tracebacks
from relay.executions.steps import stored_steps
from relay.outbox.wire import MAX_BODY_BYTES
from relay.sources.store import Store, Stores
from relay.sqlite.handle import handle
from relay.sqlite.steps import run_steps, total_of
from relay.sqlite.transaction import snapshot, transaction
from relay.text import counted

_SHOWN_EVENTS = 100

_id_argument = click.argument("execution_id", metavar="ID")

_ENDED = [state for state in State if state.is_terminal]
_NOT_ENDED = [state for state in State if not state.is_terminal]


def _tag_option(help: str) -> Callable[[Function], Function]:
    return click.option("--tag", "tags", type=TAG, multiple=True, help=help)


def _with_filters(*states: State) -> Callable[[Function], Function]:
    """The command gets those that are given as `filters`, by the names that `Search` has."""
    choice = click.Choice([state.value for state in states], case_sensitive=False)
    options = [
        click.option("--lane", metavar="NAME", help="Only this lane."),
        click.option("--namespace", metavar="NAME", help="Only this namespace."),
        click.option("--state", type=choice, multiple=True, help="Only these states."),
        _tag_option("Only those with these tags."),
        click.option("--concurrency-key", metavar="KEY", help="Only those with this key."),
        click.option("--since", type=INSTANT, help="Created since: 2h, or 2026-01-31T09:00."),
        click.option("--older-than", type=INSTANT, help="Created before, written likewise."),
    ]

    def add(command: Function) -> Function:
        @wraps(command)
        def gathered(since: int | None, older_than: int | None, **others: Any) -> Any:
            given = {name: others.pop(name) for name in ("lane", "namespace", "concurrency_key")}
            given["state"] = others.pop("state") or None
            given["tags"] = dict(others.pop("tags")) or None
            given["created_since"], given["created_before"] = map(_when, (since, older_than))
            filters = {name: value for name, value in given.items() if value is not None}
            return command(filters=filters, **others)

        return stacked(options, gathered)

    return add


def _one_or_many(states: list[State]) -> Callable[[Function], Function]:
    optional_id = click.argument("execution_id", metavar="[ID]", required=False)
    return partial(stacked, [optional_id, with_conn, _with_filters(*states)])


def _when(unix_ms: int | None) -> datetime | None:
    try:
        return None if unix_ms is None else from_ms(unix_ms)
    except OverflowError:
        raise click.UsageError("a time is outside the years 1 to 9999") from None


@group("execution list --db app.db --state failed")
def execution() -> None:
    """Create, inspect, steer and follow executions."""


@command("execution create emails --db app.db --payload ann@example.com", group=execution)
@click.argument("lane")
@with_conn
@click.option("--payload", help="What the handler gets.")
@click.option("--payload-file", type=click.File("rb"), help="Read it from a file, or - for stdin.")
@click.option("--id", "execution_id", metavar="ID", help="If it is in use, nothing changes.")
@click.option("--namespace", metavar="NAME", help="By default, default.")
@click.option("--priority", type=int, default=0, help="Higher goes first.")
@_tag_option("A tag. Repeat it for more.")
@click.option("--capability", "capabilities", metavar="NAME", multiple=True, help="One it needs.")
@click.option("--concurrency-key", metavar="KEY", help="Those with one key run one at a time.")
@click.option("--debounce-key", metavar="KEY", help="One with it that has not started is updated.")
@click.option("--events", type=click.Choice(EVENTS), default="all", help="Which to publish.")
@click.option("--run-at", type=LATER, help="Not before: 2h from now, or 2026-01-31T09:00.")
@click.option("--deadline", type=LATER, help="It expires then, written likewise.")
@click.option("--retries", type=int, default=Retry.retries, metavar="N", help="By default, 3.")
def create(
    conn: apsw.Connection,
    payload: str | None,
    payload_file: BinaryIO | None,
    retries: int,
    **given: Any,
) -> None:
    """Add an execution, and print its id."""
    if payload is not None and payload_file is not None:
        raise click.UsageError("give --payload or --payload-file, and not both")
    body = None if payload is None else os.fsencode(payload)
    body = payload_file.read(MAX_BODY_BYTES + 1) if payload_file else body
    given |= {name: _when(given[name]) for name in ("run_at", "deadline")}
    given["tags"] = dict(given["tags"])
    # A script goes on as if the execution is safe, so it must survive a power cut.
    conn.pragma("synchronous", "FULL")
    made = executions.create(conn, payload=body, retry=Retry(retries), **given)
    emit({**_outcome(conn, made.id), "created": made.created}, made.id)
    if not made.created:
        is_same = made.id == given["execution_id"] or given["debounce_key"] is None
        did = "nothing has changed" if is_same else "it has the new payload"
        hint(f"{made.id} exists already, and is {made.state}; {did}.")


@command("execution list --db app.db --lane emails --state failed", name="list", group=execution)
@with_files
@_with_filters(*State)
@limit_option(MAX_LIMIT)
def list_executions(store: Store | Stores, filters: dict[str, Any], limit: int) -> None:
    """List executions, newest first."""
    databases, search = Databases(store), Search(**filters)
    found: list[tuple[str, Overview]] = []

    def read(name: str, conn: apsw.Connection, _sources: object) -> None:
        with reading(conn) as db:
            newest = islice(search.rows(db), limit + 1)
            found.extend((name, overview(row, Overview)) for row in newest)
        if databases.are_many:
            found[:] = sorted(found, key=lambda each: -each[1].created_at_ms)[: limit + 1]

    def table(_: object) -> None:
        heads = ["id", "namespace", "lane", "state", "attempt", "priority", "created", "detail"]
        lines = [[name] * databases.are_many + list_line(one) for name, one in found[:limit]]
        print_table(["database"] * databases.are_many + heads, lines)

    databases.connect("Read", read)
    databases.name_failures(hint)
    listed = [({"database": name} if name else {}) | asdict(one) for name, one in found]
    emit_list(listed, limit, "execution", table, newest=False)
    databases.raise_for_failures()


@command("execution show receipt-42 --db app.db", group=execution)
@_id_argument
@with_conn
def show(execution_id: str, conn: apsw.Connection) -> None:
    """Show one execution, with its steps, its summary and its latest events."""
    with snapshot(conn):
        found = executions.get(conn, execution_id)
        summary = frames.summary(conn, execution_id, found.attempt)
        events = _latest_events(conn, execution_id)
        row = rows.load(db := handle(conn), execution_id)
        traceback, steps = [None, *tracebacks(db, row)][-1], list(stored_steps(db, row).values())
    bodies = body_fields("payload", found.payload) | body_fields("result", found.result)
    listed = [{"name": event.name, **asdict(event)} for event in events]
    result = {**asdict(found), **bodies, "summary": summary and asdict(summary), "events": listed}
    result["traceback"] = traceback and {"attempt": traceback.attempt, "text": traceback.text}
    result["steps"] = [
        {"name": name, "result": json.loads(text), "attempt": attempt, "finished_at_ms": at_ms}
        for name, text, _, attempt, at_ms in steps
    ]
    emit(result, lambda _: print_execution(found, summary, steps, events, traceback))


def _latest_events(conn: apsw.Connection, execution_id: str) -> deque[Event]:
    latest: deque[Event] = deque(maxlen=_SHOWN_EVENTS)
    page = executions.events(conn, execution_id=execution_id)
    while page.events:
        latest += page.events
        page = executions.events(conn, execution_id=execution_id, after=page.cursor)
    return latest


@command(
    "execution cancel receipt-42 --db app.db --reason 'order withdrawn'",
    "execution cancel --db app.db --lane emails --tag tenant=acme --dry-run",
    group=execution,
)
@_one_or_many(_NOT_ENDED)
@click.option("--reason", help="Why, for the event.")
@bulk_options
def cancel(reason: str | None, **which: Any) -> None:
    """End one execution that has not ended, or all that match. A worker loses its lease."""
    verb = Verb("Cancel", "cancelled", partial(executions.cancel, reason=reason))
    # Newest first, so that none is released from behind its key just before it is cancelled.
    _change(verb, "Cancelled {id}.", _NOT_ENDED, **which)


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
    execution_id: str, waitpoint: str, conn: apsw.Connection, payload: str | None, **given: Any
) -> None:
    """Resume an execution at a waitpoint, now or when it gets there."""
    body = None if payload is None else os.fsencode(payload)
    with transaction(conn):
        waited_there = executions.get(conn, execution_id).waitpoint == waitpoint
        delivered = executions.signal(conn, execution_id, waitpoint, body, **given)
        outcome = _outcome(conn, execution_id)
    words = f"Kept the signal until {execution_id} waits at {waitpoint}."
    if not delivered:
        words = f"Ignored: {execution_id} has had the signal {given['signal_id']} before."
    elif waited_there:
        words = f"Resumed {execution_id}."
    emit({**outcome, "delivered": delivered, "resumed": delivered and waited_there}, words)


@command(
    "execution replay receipt-42 --db app.db",
    "execution replay --db app.db --lane emails --since 2h",
    group=execution,
)
@_one_or_many(_ENDED)
@bulk_options
def replay(**which: Any) -> None:
    """Run one execution that has ended once more, or all that match.

    Filters take only failed executions, unless --state says otherwise.
    """
    verb = Verb("Replay", "replayed", executions.replay)
    words = "Replayed {id}: attempt {attempt} is waiting."
    # Those with one concurrency key keep their order.
    _change(verb, words, [State.FAILED], oldest_first=True, **which)


@command(
    "execution delete receipt-42 --db app.db",
    "execution delete --db app.db --state failed --older-than 24h",
    name="delete",
    group=execution,
)
@_one_or_many(_ENDED)
@bulk_options
def delete_ended(**which: Any) -> None:
    """Remove one execution that has ended, or all that match, with payloads and frames."""
    _change(Verb("Delete", "deleted", delete), "Deleted {id}.", _ENDED, **which)


def _change(
    verb: Verb,
    words: str,
    states: list[State],
    conn: apsw.Connection,
    execution_id: str | None,
    filters: dict[str, Any],
    oldest_first: bool = False,
) -> None:
    """`words` tell of the change to one. Filters take those `states`, unless they name others."""
    if (execution_id is None) == (not filters):
        raise click.UsageError("give either an ID, or filters such as --lane and --state")
    if execution_id is not None:
        return _change_one(conn, verb, execution_id, words)
    search = Search(**{"state": states, **filters})
    seqs = sorted((row.seq for row in search.rows(handle(conn))), reverse=not oldest_first)
    total, plan = len(seqs), for_each(search, seqs, verb.change)
    if total and go_ahead(f"{verb.do} {counted(total, 'execution')}?"):
        total = total_of(run_steps(conn, plan), progress(verb.do, total))
    return report(verb.do, verb.done, total, counted(total, "execution"))


class _Undo(Exception):
    """Ends a dry run's transaction, once the change has been refused if it would be."""


def _change_one(conn: apsw.Connection, verb: Verb, execution_id: str, words: str) -> None:
    with suppress(_Undo), transaction(conn):
        verb.change(conn, execution_id)
        is_gone = verb.change is delete
        outcome = {"id": execution_id, "deleted": 1} if is_gone else _outcome(conn, execution_id)
        if is_dry_run():
            raise _Undo
    if is_dry_run():
        report(verb.do, verb.done, 1, execution_id)
    else:
        emit(outcome, words.format_map(outcome))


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
            print_frame(frame, as_json)
        if found.ended or not found.frames:
            break
        after = found.cursor
    if found.ended and not as_json:
        state = executions.get(conn, execution_id).state
        hint(f"Attempt {attempt} has ended, and {execution_id} is {state}.")
