"""`relay delivery`. These commands need only the database: the daemon does any sending."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, wraps
from typing import Any, TypeVar

import apsw
import click

from relay.channels import deliveries, registry
from relay.channels.deliveries import Filter
from relay.channels.model import STATUSES, UNSETTLED_STATUSES
from relay.cli.command import (
    Function,
    Verb,
    bulk_options,
    command,
    emit_list,
    go_ahead,
    group,
    is_dry_run,
    limit_option,
    require_filter,
    stacked,
)
from relay.cli.databases import Databases
from relay.cli.output import hint, print_table, say
from relay.cli.settings import with_files
from relay.cli.values import INSTANT
from relay.errors import IllegalTransition, NotFound
from relay.outbox.view import END
from relay.sources.store import Store, Stores
from relay.sqlite.steps import run_steps, total_of
from relay.text import instant

T = TypeVar("T")

_WHICH = "deliveries, with ids, --channel, --message, --key, --execution, --since or --status"


@group("delivery list --db app.db --channel billing --status error")
def delivery() -> None:
    """See and repair what each service has done with each message."""


def _with_filter(
    statuses: Sequence[str], default: Sequence[str], *, needs_filter: bool = False
) -> Callable[[Function], Function]:
    """Add the database and the filters to a command, which gets those as `chosen`."""
    id_ = click.IntRange(1, END)
    options: list[Callable[[Function], Function]] = [
        click.argument("ids", nargs=-1, type=id_, metavar="[ID]..."),
        with_files,
        click.option("--id", "more", multiple=True, type=id_, metavar="ID", help="Only this one."),
        click.option("--channel", metavar="NAME", help="Only this channel."),
        click.option("--status", multiple=True, type=click.Choice(statuses), help="Only these."),
        click.option("--message", metavar="ID", help="Only this message id."),
        click.option("--key", help="Only messages with this key."),
        click.option("--execution", metavar="ID", help="Only this execution's events and frames."),
        click.option("--since", type=INSTANT, help="Events since: 2h, or 2026-01-31T09:00."),
    ]

    def add(command: Function) -> Function:
        @wraps(command)
        def gathered(**others: Any) -> Any:
            chosen = Filter(
                (given := others.pop("status")) or default,
                others.pop("ids") + others.pop("more"),
                *map(others.pop, ("channel", "message", "execution", "since", "key")),
            )
            if chosen.ids and isinstance(others["store"], Stores):
                raise click.UsageError("each database has its own ids; give --db FILE with them")
            require_filter(needs_filter and chosen.is_everything and not given, _WHICH)
            return command(chosen=chosen, **others)

        return stacked(options, gathered)

    return add


def _in_each(
    databases: Databases, chosen: Filter, work: Callable[[apsw.Connection], T]
) -> dict[str, T]:
    has_channel = chosen.channel is None

    def visit(_name: str, conn: apsw.Connection, _sources: object) -> T:
        nonlocal has_channel
        has_channel = has_channel or bool(
            registry.find(conn, chosen.channel or "")
            or Filter(channel=chosen.channel).any_ids(conn, 1)
        )
        return work(conn)

    found = databases.connect("Reading", visit)
    # A mistyped name must not look like a channel with nothing to show.
    if chosen.channel is not None and not (has_channel or databases.failures):
        raise registry.no_such_channel(chosen.channel)
    return found


@command(
    "delivery list --db app.db --channel billing --since 2h",
    "delivery list --databases 'tenants/*.db' --key order-17",
    name="list",
    group=delivery,
)
@_with_filter(STATUSES, STATUSES)
@limit_option(10**6)
@click.option("--newest", is_flag=True, help="The newest deliveries, and not the oldest.")
def list_deliveries(store: Store | Stores, chosen: Filter, limit: int, newest: bool) -> None:
    """List deliveries by channel, status, message, key and execution."""
    databases, found = Databases(store), []
    columns = ["id", "channel", "status", "retry_times", "message_id", "subject", "key"]
    read = partial(chosen.report, limit=limit + 1, newest=newest)
    for name, some in _in_each(databases, chosen, read).items():
        found += [{"database": name, **one} for one in some] if databases.are_many else some
    if databases.are_many:
        found.sort(key=lambda one: one["created_at_ms"])
        columns.insert(0, "database")
    databases.name_failures(hint)
    emit_list(found, limit, "delivery", partial(_print, columns), newest)
    databases.raise_for_failures()


def _print(columns: list[str], found: Sequence[dict[str, Any]]) -> None:
    rows = [
        [*(one[name] for name in columns), instant(one["updated_at_ms"]), one["reason"]]
        for one in found
    ]
    print_table([*columns, "updated", "reason"], rows)


_RESEND = Verb("Resend", "resent", deliveries.resend)


def _bulk(
    statuses: Sequence[str], default: Sequence[str], *examples: str, needs_filter: bool = True
) -> Callable[[Function], Function]:
    filters = _with_filter(statuses, default, needs_filter=needs_filter)
    return partial(stacked, [command(*examples, group=delivery), filters, bulk_options])


@_bulk((*UNSETTLED_STATUSES, "closed"), UNSETTLED_STATUSES, "delivery ack 17 --db app.db")
def ack(store: Store | Stores, chosen: Filter) -> None:
    """Record deliveries as done. The broker is not told, and may still deliver them."""
    _change(Verb("Ack", "acked", partial(deliveries.settle, to="acked")), store, chosen)


@_bulk(
    (*UNSETTLED_STATUSES, "closed"),
    UNSETTLED_STATUSES,
    "delivery retry 17 --db app.db",
    "delivery retry --db app.db --channel billing --status error --since 2h",
)
def retry(store: Store | Stores, chosen: Filter) -> None:
    """Resend deliveries now, each to its own channel alone. A closed one needs --status closed."""
    _change(_RESEND, store, chosen)


@_bulk(["error"], ["error"], "delivery redo --db app.db --channel billing", needs_filter=False)
def redo(store: Store | Stores, chosen: Filter) -> None:
    """Resend the deliveries that are in error, each to its own channel alone."""
    _change(_RESEND, store, chosen)


@_bulk(["error"], ["error"], "delivery clear --db app.db --channel billing", needs_filter=False)
def clear(store: Store | Stores, chosen: Filter) -> None:
    """Delete the deliveries that are in error from the ledger."""
    _change(Verb("Clear", "cleared", deliveries.clear), store, chosen)


@_bulk(UNSETTLED_STATUSES, UNSETTLED_STATUSES, "delivery close --db app.db --execution report-7")
def close(store: Store | Stores, chosen: Filter) -> None:
    """End deliveries that no longer matter, and keep them in the ledger."""
    _change(Verb("Close", "closed", partial(deliveries.settle, to="closed")), store, chosen)


def _change(verb: Verb, store: Store | Stores, chosen: Filter) -> None:
    def count(conn: apsw.Connection) -> tuple[int, list[dict[str, Any]], str | None]:
        total = chosen.count(conn)
        others = replace(chosen, statuses=STATUSES).report(conn, 1, False) if is_exact else []
        return total, others, _why_not_resendable(conn, chosen) if verb is _RESEND else None

    def change(name: str, conn: apsw.Connection, _sources: object) -> int:
        step = partial(verb.change, statuses=chosen.statuses)
        plan = (partial(step, ids=ids) for ids in chosen.in_steps(conn))
        return total_of(run_steps(conn, plan), databases.progress(verb.do, totals[name]))

    databases, is_exact = Databases(store), chosen.ids or chosen.message_id is not None
    found = _in_each(databases, chosen, count)
    totals = {name: total for name, (total, _, _) in found.items() if total}
    if is_exact and not (totals or databases.failures):
        _explain_no_match(chosen, [one for _, others, _ in found.values() for one in others])
    for refusal in filter(None, (refusal for _, _, refusal in found.values())):
        raise IllegalTransition(refusal)
    within = databases.within(len(totals))
    if totals and go_ahead(f"{verb.do} {_counted(sum(totals.values()))}{within}?"):
        totals = databases.connect(verb.do, change, totals)
    total, did = sum(totals.values()), f"Would {verb.do.lower()}" if is_dry_run() else verb.done
    each = {name: {verb.done: count} for name, count in totals.items()}
    words = f"{did.capitalize()} {_counted(total)}{within}."
    databases.report({verb.done: total, "dry_run": is_dry_run()}, words, each)
    is_sent = verb is _RESEND and not is_dry_run()
    if is_sent and any(not Store(databases.paths[name]).is_served() for name in totals):
        hint("No relay is running; `relay run` will do the sending.")


def _explain_no_match(chosen: Filter, others: list[dict[str, Any]]) -> None:
    for other in others:
        remedy = "add --status closed to `ack` or `retry` it"
        if other["status"] != "closed":
            remedy = "`relay delivery list` shows the others"
        raise IllegalTransition(
            f"delivery {other['id']} is {other['status']}, not {' or '.join(chosen.statuses)};"
            f" {remedy}"
        )
    raise NotFound("no delivery matches that id; `relay delivery list` shows those there are")


def _why_not_resendable(conn: apsw.Connection, chosen: Filter) -> str | None:
    for name in chosen.channels(conn):
        if not (channel := registry.find(conn, name)):
            return str(registry.no_such_channel(name))
        if not channel.resends:
            return (
                f"channel {name} was added with --no-resend; choose another with --channel,"
                " or send to every service again with `relay replay`"
            )
    return None


def _counted(count: int) -> str:
    return f"{count:,} {'delivery' if count == 1 else 'deliveries'}"


def print_deliveries(found: list[dict[str, Any]]) -> None:
    """The end of `relay show`: nothing where there are none."""
    if found:
        say()
        named = [{**one, "delivery": one["id"]} for one in found]
        _print(["channel", "status", "retry_times", "delivery"], named)
