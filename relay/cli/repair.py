"""`relay retry`, `edit`, `discard`, `replay`, `prune`, `pause` and `resume`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import click

from relay.cli.command import (
    Function,
    Verb,
    bulk_options,
    command,
    emit,
    go_ahead,
    is_dry_run,
    report,
    require_filter,
    stacked,
)
from relay.cli.filters import chosen, source_option, with_selection
from relay.cli.output import progress
from relay.cli.settings import open_store, settings, with_store
from relay.clock import now_ms
from relay.db.steps import run_steps, total_of
from relay.db.transaction import transaction
from relay.errors import ConfigError, NotFound, RelayError
from relay.outbox import repair
from relay.outbox.control import set_paused
from relay.outbox.report import named, only
from relay.outbox.selection import Selection, in_steps
from relay.outbox.source import Expiry
from relay.outbox.store import Store
from relay.text import counted


def _bulk(
    statuses: Sequence[str], default: Sequence[str], *examples: str
) -> Callable[[Function], Function]:
    options = [command(*examples), with_store, with_selection(statuses, default), bulk_options]
    return partial(stacked, options)


@_bulk(["dead", "pending"], ["dead", "pending"], "retry --db app.db --subject 'orders.>'")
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
    required=True,
    prompt="New subject",
    prompt_required=False,
    help="The subject to give it. Without a value, it is asked for.",
)
def edit(id_: str, store: Store, source_name: str | None, subject: str) -> None:
    """Correct the subject of a dead row, and try the row again.

    It keeps its message id, and its place among the rows of its key.
    """
    conn, sources = open_store(store, to_write=True)
    # Searching by message id reads the whole table, which the application must not wait for.
    source, row = only(named(conn, chosen(sources, source_name), id_))
    with transaction(conn):
        _, row = only(named(conn, [source], str(row["id"])))
        repair.check_editable(conn, source, row)
        repair.edit(conn, source, row["id"], subject)
    result = {"id": row["id"], "subject": subject, "previous_subject": row["subject"]}
    emit(result, f"Row {row['id']} has the subject {subject}, and is pending again.")


@_bulk(
    ["dead", "pending"],
    ["dead", "pending"],
    "discard --db app.db --id 42",
    "discard --db app.db --status dead",
)
def discard(**given: Any) -> None:
    """Give up on dead or pending rows, and release their keys."""
    _require_filter(given["selection"])
    _change(Verb("Discard", "discarded", repair.discard), "1", "pending or dead", **given)


@_bulk(["published", "discarded"], ["published"], "replay --db app.db --key order-42 --since 2h")
def replay(**given: Any) -> None:
    """Send published rows again, as new messages.

    Each copy has a new message id, and the old one in its Relay-Original-Id header.
    """
    _require_filter(given["selection"])
    _change(Verb("Replay", "replayed", repair.replay), repair.REPLAYABLE, "published", **given)


def _require_filter(selection: Selection) -> None:
    which = "rows, with --id, --subject, --key, --since or --status"
    require_filter(selection.is_everything, which)


def _change(
    verb: Verb,
    condition: str,
    fits: str,
    store: Store,
    selection: Selection,
    source_name: str | None,
) -> None:
    """`fits` puts the condition in words, for one who names a row that does not meet it."""
    conn, sources = open_store(store, to_write=not is_dry_run())
    selection = replace(selection, condition=condition)
    counts = {s: selection.query(conn, s, "id").count() for s in chosen(sources, source_name)}
    sources, total = [source for source, count in counts.items() if count], sum(counts.values())
    if selection.ids and len(sources) > 1:
        names = " and ".join(source.name for source in sources)
        raise RelayError(f"{names} each have such a row id; choose one with --source")
    if not total and (selection.ids or selection.message_ids):
        raise NotFound(f"no {fits} row matches that id; `relay show ID` gives its state")
    if total and go_ahead(f"{verb.do} {counted(total, 'row')}?"):
        # Copies go into the relay's own table, so that is read before anything is added to it.
        plans = (repair.plan(s, in_steps(conn, s, selection), verb.change) for s in sources)
        total = total_of(run_steps(conn, chain.from_iterable(plans)), progress(verb.do, total))
    report(verb.do, verb.done, total, counted(total, "row"))


@command("prune --db app.db --older-than 24h")
@with_store
@with_selection(["published", "discarded"], ["published", "discarded"])
@settings("retention")
@bulk_options
def prune(
    store: Store, selection: Selection, retention: float | None, source_name: str | None
) -> None:
    """Remove old published and discarded rows. Pending and dead ones always stay.

    A row goes if it was finished before --older-than, or else before the retention, and meets
    the other filters.
    """
    from relay.daemon.tenant import HOLDS

    older_than = selection.before_ms
    if older_than is None:
        if retention is None:
            raise ConfigError("the retention is forever; say what to prune with --older-than")
        older_than = now_ms() - round(retention * 1000)
    conn, sources = open_store(store, to_write=not is_dry_run())
    sources = chosen(sources, source_name)
    others, expiry = replace(selection, before_ms=None), Expiry(older_than, HOLDS)
    groups = chain.from_iterable(repair.expired(conn, s, expiry, others) for s in sources)
    total = total_of(map(len, groups), progress("Count"))
    if total and go_ahead(f"Remove {counted(total, 'row')}?"):
        plan = repair.prune(conn, expiry, sources, others)
        total = total_of(run_steps(conn, plan), progress("Prune", total))
    report("Prune", "pruned", total, counted(total, "row"))


@command("pause --db app.db")
@with_store
def pause(store: Store) -> None:
    """Stop sending, across restarts too, until `relay resume`."""
    set_paused(open_store(store, to_write=True)[0], True)
    emit({"paused": True}, "Paused. Rows wait until `relay resume`.")


@command("resume --db app.db")
@with_store
def resume(store: Store) -> None:
    """Send again after `relay pause`."""
    set_paused(open_store(store, to_write=True)[0], False)
    emit({"paused": False}, "Resumed.")
