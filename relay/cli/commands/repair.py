"""`relay retry`, `edit`, `discard`, `replay`, `prune`, `pause` and `resume`."""

from dataclasses import replace
from itertools import chain
from typing import Any

import apsw
import click

from relay.cli.command import Verb, ask, bulk_options, command, emit, go_ahead, is_dry_run
from relay.cli.databases import Databases
from relay.cli.filters import chosen, source_option, with_selection
from relay.cli.output import hint
from relay.cli.settings import open_store, settings, with_store, with_stores
from relay.clock import now_ms
from relay.errors import ConfigError, NotFound, RelayError
from relay.executions import retention as executions
from relay.features import holds
from relay.outbox import repair
from relay.outbox.control import set_paused
from relay.outbox.report import named, only
from relay.outbox.selection import Selection, in_steps
from relay.outbox.source import Expiry, Outbox
from relay.sources.store import Store, Stores
from relay.sqlite.handle import handle
from relay.sqlite.steps import Plan, run_steps, total_of
from relay.sqlite.transaction import transaction
from relay.text import counted

_UNFINISHED = ["dead", "pending"]


@command("retry --db app.db --subject 'orders.>'")
@with_stores
@with_selection(_UNFINISHED, _UNFINISHED)
@bulk_options
def retry(**given: Any) -> None:
    """Try dead and failing rows again now, with the same message ids.

    Without a filter it takes them all.
    """
    _change(Verb("Retry", "retried", repair.retry), repair.RETRYABLE, "dead or failing", **given)


@command("edit 42 --db app.db --subject orders.paid")
@click.argument("id_", metavar="ID")
@with_store
@source_option
@click.option(
    "--subject",
    is_flag=False,
    flag_value="",
    help="The subject to give it. Without a value, it is asked for.",
)
def edit(id_: str, store: Store, source_name: str | None, subject: str | None) -> None:
    """Correct the subject of a dead or refused row, and try the row again.

    It keeps its message id, and its place among the rows of its key.
    """
    conn, sources = open_store(store, to_write=True)
    # Searching by message id reads the whole table, which the application must not wait for.
    source, row = only(named(conn, chosen(sources, source_name), id_))
    if not subject:
        repair.check_editable(conn, source, row)
        subject = ask("New subject", "--subject SUBJECT")
    with transaction(conn):
        _, row = only(named(conn, [source], str(row["id"])))
        repair.check_editable(conn, source, row)
        repair.edit(conn, source, row["id"], subject)
    result = {"id": row["id"], "subject": subject, "previous_subject": row["subject"]}
    emit(result, f"Row {row['id']} has the subject {subject}, and is pending again.")


@command("discard --db app.db --id 42", "discard --db app.db --status dead")
@with_store
@with_selection(_UNFINISHED, _UNFINISHED, needs_filter=True)
@bulk_options
def discard(**given: Any) -> None:
    """Give up on dead or pending rows, and release their keys."""
    _change(Verb("Discard", "discarded", repair.discard), "1", "pending or dead", **given)


@command("replay --db app.db --key order-42 --since 2h")
@with_store
@with_selection(["published", "discarded"], ["published"], needs_filter=True)
@bulk_options
def replay(**given: Any) -> None:
    """Send published rows again, as new messages.

    Each copy has a new message id, and the old one in its Relay-Original-Id header.
    """
    _change(Verb("Replay", "replayed", repair.replay), repair.REPLAYABLE, "published", **given)


def _change(
    verb: Verb,
    condition: str,
    fits: str,
    store: Store | Stores,
    selection: Selection,
    source_name: str | None,
) -> None:
    """`fits` puts the condition in words, for one who names a row that does not meet it."""
    databases, selection = Databases(store), replace(selection, condition=condition)

    def count(_name: str, conn: apsw.Connection, sources: list[Outbox]) -> int:
        counts = {s: selection.query(conn, s, "id").count() for s in chosen(sources, source_name)}
        names = [source.name for source in counts if counts[source]]
        if selection.ids and len(names) > 1:
            both = " and ".join(names)
            raise RelayError(f"{both} each have such a row id; choose one with --source")
        return sum(counts.values())

    def plan(_name: str, conn: apsw.Connection, sources: list[Outbox]) -> Plan:
        # Copies go into the relay's own table, so that is read before anything is added to it.
        for source in chosen(sources, source_name):
            yield from repair.plan(source, in_steps(conn, source, selection), verb.change)

    counts = databases.connect("Count", count, to_write=databases.prepares_first)
    counts = {name: rows for name, rows in counts.items() if rows}
    if selection.ids and len(counts) > 1:
        raise RelayError(f"{len(counts):,} databases have such a row id; choose one with --db")
    if not counts and (selection.ids or selection.message_ids):
        databases.name_failures(hint)
        raise NotFound(f"no {fits} row matches that id; `relay show ID` gives its state")
    _carry_out(databases, counts, verb.do, Verb(verb.do, verb.done, plan))


def _carry_out(
    databases: Databases,
    counts: dict[str, int],
    question: str,
    verb: Verb,
    ended: dict[str, int] | None = None,
) -> None:
    """Ask once, follow the verb's plan in each database that has rows for it, and report.

    `ended` has the executions that go too.
    """

    def in_words() -> str:
        also = f" and {counted(n, 'execution')}" if ended and (n := sum(ended.values())) else ""
        return counted(sum(counts.values()), "row") + also + databases.within(len(counts))

    def change(name: str, conn: apsw.Connection, sources: list[Outbox]) -> int:
        steps = run_steps(conn, verb.change(name, conn, sources))
        return total_of(steps, databases.progress(verb.do, counts[name]))

    if counts and go_ahead(f"{question} {in_words()}?"):
        counts = databases.connect(verb.do, change, counts, to_write=True)
    did = f"Would {verb.do.lower()}" if is_dry_run() else verb.done.capitalize()
    total = {verb.done: sum(counts.values()), "dry_run": is_dry_run()}
    total |= {} if ended is None else {"executions_pruned": sum(ended.values())}
    each = {name: {verb.done: counts[name]} for name in sorted(counts, key=lambda n: -counts[n])}
    databases.report(total, f"{did} {in_words()}.", each)


@command("prune --db app.db --older-than 24h")
@with_stores
@with_selection(["published", "discarded"], ["published", "discarded"])
@settings("retention")
@bulk_options
def prune(
    store: Store | Stores, selection: Selection, retention: float | None, source_name: str | None
) -> None:
    """Remove old published and discarded rows. Pending and dead ones always stay.

    A row goes if it was finished before --older-than, or else before the retention, and meets
    the other filters. With no other filter, so do the executions that ended before then.
    """
    older_than = selection.before_ms
    if older_than is None:
        if retention is None:
            raise ConfigError("the retention is forever; say what to prune with --older-than")
        older_than = now_ms() - round(retention * 1000)
    databases = Databases(store)
    others = replace(selection, before_ms=None)
    has_filter = source_name or click.get_current_context().params["status"]
    is_all = others.is_everything and not has_filter

    ended: dict[str, int] = {}

    def count(name: str, conn: apsw.Connection, sources: list[Outbox]) -> int:
        expiry = Expiry(older_than, holds(conn))
        ended[name] = sum(map(len, executions.expired(handle(conn), expiry))) if is_all else 0
        each = (repair.expired(conn, s, expiry, others) for s in chosen(sources, source_name))
        return total_of(map(len, chain.from_iterable(each)), databases.progress("Count"))

    def plan(name: str, conn: apsw.Connection, sources: list[Outbox]) -> Plan:
        expiry = Expiry(older_than, holds(conn))
        if ended[name]:
            ended[name] = sum(run_steps(conn, executions.prune(conn, expiry)))
        return repair.prune(conn, expiry, chosen(sources, source_name), others)

    counts = databases.connect("Count", count, to_write=databases.prepares_first)
    counts = {name: rows for name, rows in counts.items() if rows or ended[name]}
    _carry_out(databases, counts, "Remove", Verb("Prune", "pruned", plan), ended)


@command("pause --db app.db")
@with_stores
def pause(store: Store | Stores) -> None:
    """Stop sending, across restarts too, until `relay resume`."""
    _set_paused(store, True, "Pause", "Paused{}. Rows wait until `relay resume`.")


@command("resume --db app.db")
@with_stores
def resume(store: Store | Stores) -> None:
    """Send again after `relay pause`."""
    _set_paused(store, False, "Resume", "Resumed{}.")


def _set_paused(store: Store | Stores, paused: bool, doing: str, said: str) -> None:
    databases, result = Databases(store), {"paused": paused}
    done = databases.connect(doing, lambda _, conn, __: set_paused(conn, paused), to_write=True)
    databases.report(result, said.format(databases.within(len(done))), dict.fromkeys(done, result))
