"""`relay retry`, `discard`, `replay`, `prune`, `pause` and `resume`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import click

from relay.cli.bulk import bulk_options, confirm, report, require_filter
from relay.cli.filters import chosen, with_selection
from relay.cli.output import json_option, print_json, say
from relay.cli.progress import progress
from relay.cli.settings import open_store, settings, with_store
from relay.clock import now_ms
from relay.db.steps import run_steps, total_of
from relay.errors import ConfigError, NotFound, RelayError
from relay.outbox import repair
from relay.outbox.control import set_paused
from relay.outbox.selection import Selection, in_steps
from relay.outbox.source import Expiry
from relay.outbox.store import Store
from relay.text import counted


@dataclass(frozen=True)
class _Verb:
    do: str
    done: str
    change: repair.Change
    condition: str = "1"
    #: The rows that it applies to, for one who names another.
    fits: str = "pending or dead"


def _bulk(statuses: Sequence[str], default: Sequence[str]) -> Callable[[Any], click.Command]:
    def add(command: Any) -> click.Command:
        command = bulk_options(command)
        return click.command()(with_store(with_selection(statuses, default)(command)))

    return add


@_bulk(["dead", "pending"], default=["dead", "pending"])
def retry(**arguments: Any) -> None:
    """Try dead and failing rows again now, with the same message ids.

    Without a filter it takes them all.

    \b
    Example:
      relay retry --db app.db --subject 'orders.>'
    """
    verb = _Verb("Retry", "retried", repair.retry, repair.RETRYABLE, "dead or failing")
    _change(verb, **arguments)


@_bulk(["dead", "pending"], default=["dead", "pending"])
def discard(**arguments: Any) -> None:
    """Give up on dead or pending rows, and release their keys.

    \b
    Example:
      relay discard --db app.db --id 42
      relay discard --db app.db --status dead
    """
    _require_filter(arguments["selection"])
    _change(_Verb("Discard", "discarded", repair.discard), **arguments)


@_bulk(["published", "discarded"], default=["published"])
def replay(**arguments: Any) -> None:
    """Send published rows again, as new messages.

    Each copy has a new message id, and the old one in its Relay-Original-Id header.

    \b
    Example:
      relay replay --db app.db --key order-42 --since 2h
    """
    _require_filter(arguments["selection"])
    _change(_Verb("Replay", "replayed", repair.replay, repair.REPLAYABLE, "published"), **arguments)


def _require_filter(selection: Selection) -> None:
    require_filter(
        selection.is_everything, "rows, with --id, --subject, --key, --since or --status"
    )


def _change(
    verb: _Verb,
    store: Store,
    selection: Selection,
    source_name: str | None,
    dry_run: bool,
    yes: bool,
    as_json: bool,
) -> None:
    conn, sources = open_store(store, to_write=not dry_run)
    selection = replace(selection, condition=verb.condition)
    counts = {s: selection.query(conn, s, "id").count() for s in chosen(sources, source_name)}
    sources, total = [source for source, count in counts.items() if count], sum(counts.values())
    if selection.ids and len(sources) > 1:
        names = " and ".join(source.name for source in sources)
        raise RelayError(f"{names} each have such a row id; choose one with --source")
    if not total and (selection.ids or selection.message_ids):
        raise NotFound(f"no {verb.fits} row matches that id; `relay show ID` gives its state")
    if total and not dry_run:
        confirm(f"{verb.do} {counted(total, 'row')}?", yes=yes)
        # Copies go into the relay's own table, so that is read before anything is added to it.
        plans = (repair.plan(s, in_steps(conn, s, selection), verb.change) for s in sources)
        total = total_of(run_steps(conn, chain.from_iterable(plans)), progress(verb.do, total))
    report(verb.do, verb.done, total, counted(total, "row"), dry_run, as_json)


@click.command()
@with_store
@with_selection(["published", "discarded"], ["published", "discarded"])
@settings("retention")
@bulk_options
def prune(
    store: Store,
    selection: Selection,
    retention: float | None,
    source_name: str | None,
    dry_run: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """Remove old published and discarded rows. Pending and dead ones always stay.

    A row goes if it was finished before --older-than, or else before the retention, and meets
    the other filters.

    \b
    Example:
      relay prune --db app.db --older-than 24h
    """
    from relay.daemon.tenant import HOLDS

    older_than = selection.before_ms
    if older_than is None:
        if retention is None:
            raise ConfigError("the retention is forever; say what to prune with --older-than")
        older_than = now_ms() - round(retention * 1000)
    conn, sources = open_store(store, to_write=not dry_run)
    sources = chosen(sources, source_name)
    others, expiry = replace(selection, before_ms=None), Expiry(older_than, HOLDS)
    groups = chain.from_iterable(repair.expired(conn, s, expiry, others) for s in sources)
    total = total_of(map(len, groups), progress("Count"))
    if total and not dry_run:
        confirm(f"Remove {counted(total, 'row')}?", yes=yes)
        plan = repair.prune(conn, expiry, sources, others)
        total = total_of(run_steps(conn, plan), progress("Prune", total))
    report("Prune", "pruned", total, counted(total, "row"), dry_run, as_json)


@click.command()
@with_store
@json_option
def pause(store: Store, as_json: bool) -> None:
    """Stop sending, across restarts too, until `relay resume`.

    \b
    Example:
      relay pause --db app.db
    """
    set_paused(open_store(store, to_write=True)[0], True)
    print_json({"paused": True}) if as_json else say("Paused. Rows wait until `relay resume`.")


@click.command()
@with_store
@json_option
def resume(store: Store, as_json: bool) -> None:
    """Send again after `relay pause`.

    \b
    Example:
      relay resume --db app.db
    """
    set_paused(open_store(store, to_write=True)[0], False)
    print_json({"paused": False}) if as_json else say("Resumed.")
