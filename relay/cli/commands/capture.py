"""`relay capture`."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import apsw
import click

from relay.capture import copier, digests, manage, registry, status
from relay.capture.definition import DEFAULT_PREFIX, Choice
from relay.capture.registry import Phase
from relay.capture.status import TableState
from relay.cli.command import command, emit, group
from relay.cli.output import hint, print_table, progress, say
from relay.cli.settings import open_store, refuse_state_file, with_conn, with_db
from relay.cli.values import Parsed
from relay.errors import IllegalTransition
from relay.outbox.subjects import check_subject
from relay.schema.opening import initialise, open_in_any_mode
from relay.sources.store import Store
from relay.sqlite.handle import handle
from relay.sqlite.steps import run_steps, total_of, until_done
from relay.sqlite.transaction import snapshot
from relay.status.commands import Commands
from relay.text import counted, instant

_PREFIX = f"Events go to PREFIX.TABLE (default {DEFAULT_PREFIX})."
_COLUMNS = "Send only these columns and the key. Repeat it, or use commas."
_EXCLUDE = "Never send these columns. Repeat it, or use commas."
_INCLUDE = "Send these columns, which are kept out or withheld so far. Repeat it, or use commas."
_RESET = "First send a `t` event, which tells consumers to empty their copies."


def _name(text: str) -> str:
    """An argument need not be UTF-8, and SQLite takes nothing else."""
    return text.encode(errors="replace").decode()


_tables = click.argument("tables", nargs=-1, required=True, type=Parsed("table", _name))


@group("capture add orders customers --db app.db --backfill")
def capture() -> None:
    """Publish every change to the application's own tables."""


@command(
    "capture add orders customers --db app.db --backfill",
    "capture add users --db app.db --exclude password",
    group=capture,
)
@_tables
@with_db
@click.option("--backfill", is_flag=True, help="Also send the rows that exist.")
@click.option("--columns", multiple=True, metavar="NAMES", help=_COLUMNS)
@click.option("--exclude", multiple=True, metavar="NAMES", help=_EXCLUDE)
@click.option("--include", multiple=True, metavar="NAMES", help=_INCLUDE)
@click.option("--prefix", type=Parsed("prefix", check_subject), help=_PREFIX)
def add(tables: tuple[str, ...], db: Path, backfill: bool, **given: Any) -> None:
    """Put triggers on tables, so that `relay run` publishes their changes.

    It does what `relay init` does, and is safe to repeat. A table that is already captured keeps
    its prefix unless you give another. A column that is kept out stays so, until you name it in
    --include or --columns. In a table with exclusions, a new column is withheld until you name it.
    """
    choice = Choice(**given)
    if choice.columns and choice.exclude:
        raise click.UsageError("--columns and --exclude both choose the columns; give one")
    refuse_state_file("captures nothing; relay this database without a state file")
    with closing(open_in_any_mode(db, writable=True)) as conn:
        choice = manage.validate(handle(conn), tables, choice)
    initialise(db)
    conn = _open(db)
    _each(conn, tables, partial(manage.add, choice=choice, backfill=backfill))
    _emit_states(conn, tables)


@command("capture backfill orders --db app.db", group=capture)
@_tables
@with_db
@click.option("--reset", is_flag=True, help=_RESET)
def backfill(tables: tuple[str, ...], db: Path, reset: bool) -> None:
    """Have the relay send every row of tables again. `relay capture list` shows its progress."""
    conn = _open(db, tables)
    _each(conn, tables, partial(manage.restart, phase=Phase.RESET if reset else Phase.BACKFILL))
    _emit_states(conn, tables)


@command("capture verify --db app.db", "capture verify orders --db app.db", group=capture)
@click.argument("tables", nargs=-1, type=Parsed("table", _name))
@with_db
def verify(tables: tuple[str, ...], db: Path) -> None:
    """Compare tables with what was last sent of them, and put the differences in the outbox.

    With no table, it checks them all. A relay may be running.
    """
    conn = _open(db, tables)
    tables = tables or tuple(each.table for each in registry.everything(handle(conn)))
    checked, refusals = [], []
    for table in tables:
        try:
            total_of(run_steps(conn, copier.verify(conn, table)), progress(f"Checking {table}"))
            checked.append(table)
        except IllegalTransition as refusal:
            refusals.append(refusal)
    if checked or not refusals:
        _emit_states(conn, checked, _print_differences)
    if refusals:
        raise refusals[0]


@command("capture list --db app.db", name="list", group=capture)
@with_conn
def list_captures(conn: apsw.Connection) -> None:
    """List the captured tables, with each one's progress, last check and problems."""
    _emit_states(conn)


@command("capture remove orders --db app.db", group=capture)
@_tables
@with_db
def remove(tables: tuple[str, ...], db: Path) -> None:
    """Stop capturing tables, and drop their triggers.

    Events that are in the outbox are still published. Changes that are only noted are not.
    """
    conn = _open(db, tables)
    found = {each.table: each for each in (manage.require(handle(conn), t) for t in tables)}
    dropped = sum(TableState(conn, each).waiting for each in found.values())
    _each(conn, list(found), manage.remove)
    for each in found.values():
        list(run_steps(conn, until_done(partial(digests.forget_some, each.id))))
    words = f"Stopped capturing {', '.join(sorted(found))}."
    words += f" Changes that will not be sent: {dropped:,}." * bool(dropped)
    emit({"removed": sorted(found), "changes_dropped": dropped}, words)


def _open(db: Path, captured: Sequence[str] = ()) -> apsw.Connection:
    conn, _ = open_store(Store(db), to_write=True)
    for table in captured:
        manage.require(handle(conn), table)
    return conn


def _each(conn: apsw.Connection, tables: Sequence[str], change: Callable[..., object]) -> None:
    """One short transaction for each table."""

    def step(table: str, conn: apsw.Connection) -> int:
        change(handle(conn), table)
        return 1

    list(run_steps(conn, (partial(step, table) for table in tables)))


def _print_states(found: list[TableState]) -> None:
    columns = ["table", "subject", "state", "waiting", "last checked", "last migration", "columns"]
    print_table(columns, list(map(_cells, found)))
    for each in found:
        if each.unexplained:
            rows = counted(each.unexplained, "row")
            say(f"Checks of {each.table} have sent {rows} that no migration explains.")


def _print_differences(found: list[TableState]) -> None:
    for each in found:
        rest = "" if each.state == "live" else " so far; a running relay does the rest"
        say(f"{each.table}: {counted(each.differences, 'difference')}{rest}.")


def _emit_states(
    conn: apsw.Connection,
    tables: Sequence[str] = (),
    show: Callable[[list[TableState]], None] = _print_states,
) -> None:
    with snapshot(conn):
        named = {each.id: each for each in (manage.require(handle(conn), t) for t in tables)}
        found = [TableState(conn, each) for each in named.values()] or status.survey(conn)

    def for_people(_: object) -> None:
        if not found:
            hint("No table is captured; `relay capture add` captures one.")
            return
        show(found)
        for problem in (problem for each in found for problem in each.problems):
            say(f"{problem.cause}.")
            for step in Commands(Store(Path(conn.filename))).steps(problem):
                say(f"  {step.advice} {step.command or ''}".rstrip())

    emit([each.as_json() for each in found], for_people)


def _cells(state: TableState) -> list[str]:
    hidden = [*state.exclude, *state.withheld]
    chosen = f"all but {', '.join(hidden)}" if hidden else "all"
    if state.columns is not None:
        chosen = ", ".join(["the key", *state.columns])
    history = instant(state.checked_at_ms) or "never", state.migration or "none"
    return [state.table, state.subject, state.in_words, f"{state.waiting:,}", *history, chosen]
