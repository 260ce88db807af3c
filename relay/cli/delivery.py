"""`relay delivery`. These commands need only the database: the daemon does any sending."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, wraps
from pathlib import Path
from typing import Any

import apsw
import click

from relay.channels import operations, registry
from relay.channels.deliveries import Filter
from relay.channels.model import STATUSES, UNSETTLED_STATUSES
from relay.cli.bulk import Command, bulk_options, confirm, report, require_filter, stacked
from relay.cli.output import hint, json_option, print_json, print_table, say
from relay.cli.progress import progress
from relay.cli.settings import open_store, with_db
from relay.cli.values import Instant
from relay.db.steps import run_steps, total_of
from relay.errors import IllegalTransition, NotFound
from relay.outbox.store import Store
from relay.outbox.view import END
from relay.text import instant

_MOST_SHOWN = 1000


@click.group()
def delivery() -> None:
    """See and repair what each service has done with each message.

    \b
    Example:
      relay delivery list --db app.db --channel billing --status error
    """


def _with_filter(statuses: Sequence[str], default: Sequence[str]) -> Callable[[Command], Command]:
    """Add the database and the filters to a command, which gets those as `chosen`."""
    delivery_id = click.IntRange(1, END)
    options: list[Callable[[Command], Command]] = [
        click.argument("ids", nargs=-1, type=delivery_id, metavar="[ID]..."),
        with_db,
        click.option(
            "--id",
            "more_ids",
            multiple=True,
            type=delivery_id,
            metavar="ID",
            help="Only this delivery.",
        ),
        click.option("--channel", metavar="NAME", help="Only this channel."),
        click.option("--status", multiple=True, type=click.Choice(statuses), help="Only these."),
        click.option("--message", metavar="ID", help="Only this message id, from `relay show`."),
        click.option("--execution", metavar="ID", help="Only this execution's events and frames."),
        click.option("--since", type=Instant(), help="Events since: 2h, or 2026-01-31T09:00."),
    ]

    def add(command: Command) -> Command:
        @wraps(command)
        def gathered(**others: Any) -> Any:
            chosen = Filter(
                others.pop("status") or default,
                others.pop("ids") + others.pop("more_ids"),
                *map(others.pop, ("channel", "message", "execution", "since")),
            )
            return command(chosen=chosen, **others)

        return stacked(options, gathered)

    return add


def _check_channel(conn: apsw.Connection, chosen: Filter) -> None:
    """A mistyped name must not look like a channel with nothing to show."""
    name = chosen.channel
    if name is None or registry.find(conn, name):
        return
    if not Filter(channel=name).any_ids(conn, 1):
        registry.require(conn, name)


@delivery.command("list")
@_with_filter(STATUSES, STATUSES)
@click.option("--limit", type=click.IntRange(1, 10**6), default=100, help="At most (default 100).")
@click.option("--newest", is_flag=True, help="The newest deliveries, and not the oldest.")
@json_option
def list_deliveries(db: Path, chosen: Filter, limit: int, newest: bool, as_json: bool) -> None:
    """List deliveries by channel, status, message and execution.

    \b
    Example:
      relay delivery list --db app.db --channel billing --since 2h
    """
    conn, _ = open_store(Store(db))
    _check_channel(conn, chosen)
    found = chosen.report(conn, limit + 1, newest)
    shown = found[-limit:] if newest else found[:limit]
    if as_json:
        print_json(shown)
    elif shown:
        _print(shown, "id", "channel", "status", "retry_times", "message_id", "subject")
    else:
        hint("No delivery matches.")
    if len(found) > limit:
        hint(f"There are more than these {limit:,}; raise --limit, or add a filter.")


def _print(deliveries: list[dict[str, Any]], *columns: str) -> None:
    rows = [
        [*(one[name] for name in columns), instant(one["updated_at_ms"]), one["reason"]]
        for one in deliveries
    ]
    print_table([*columns, "updated", "reason"], rows)


@dataclass(frozen=True)
class _Verb:
    do: str
    done: str
    change: Callable[..., int]


_RESEND = _Verb("Resend", "resent", operations.resend)


def _bulk(statuses: Sequence[str], default: Sequence[str]) -> Callable[[Command], click.Command]:
    def add(command: Command) -> click.Command:
        command = bulk_options(command)
        return delivery.command()(_with_filter(statuses, default)(command))

    return add


@_bulk((*UNSETTLED_STATUSES, "closed"), UNSETTLED_STATUSES)
def ack(**arguments: Any) -> None:
    """Record deliveries as done. The broker is not told, and may still deliver them.

    \b
    Example:
      relay delivery ack 17 --db app.db
    """
    _require_filter(arguments["chosen"])
    _change(_Verb("Ack", "acked", operations.ack), **arguments)


@_bulk((*UNSETTLED_STATUSES, "closed"), UNSETTLED_STATUSES)
def retry(**arguments: Any) -> None:
    """Resend deliveries now, each to its own channel alone. A closed one needs --status closed.

    \b
    Example:
      relay delivery retry 17 --db app.db
      relay delivery retry --db app.db --channel billing --status error --since 2h
    """
    _require_filter(arguments["chosen"])
    _change(_RESEND, **arguments)


@_bulk(["error"], ["error"])
def redo(**arguments: Any) -> None:
    """Resend the deliveries that are in error, each to its own channel alone.

    \b
    Example:
      relay delivery redo --db app.db --channel billing
    """
    _change(_RESEND, **arguments)


@_bulk(["error"], ["error"])
def clear(**arguments: Any) -> None:
    """Delete the deliveries that are in error from the ledger.

    \b
    Example:
      relay delivery clear --db app.db --channel billing
    """
    _change(_Verb("Clear", "cleared", operations.clear), **arguments)


@_bulk(UNSETTLED_STATUSES, UNSETTLED_STATUSES)
def close(**arguments: Any) -> None:
    """End deliveries that no longer matter, and keep them in the ledger.

    \b
    Example:
      relay delivery close --db app.db --execution report-7
    """
    _require_filter(arguments["chosen"])
    _change(_Verb("Close", "closed", operations.close), **arguments)


def _require_filter(chosen: Filter) -> None:
    which = "deliveries, with ids, --channel, --message, --execution, --since or --status"
    require_filter(chosen.is_everything, which)


def _change(verb: _Verb, db: Path, chosen: Filter, dry_run: bool, yes: bool, as_json: bool) -> None:
    conn, _ = open_store(Store(db))
    _check_channel(conn, chosen)
    total = chosen.count(conn)
    if not total and (chosen.ids or chosen.message_id is not None):
        _explain_no_match(conn, chosen)
    if verb is _RESEND:
        _check_resendable(conn, chosen)
    if total and not dry_run:
        confirm(f"{verb.do} {_counted(total)}?", yes=yes)
        change = partial(verb.change, statuses=chosen.statuses)
        plan = (partial(change, ids=ids) for ids in chosen.in_steps(conn))
        total = total_of(run_steps(conn, plan), progress(verb.do, total))
    report(verb.do, verb.done, total, _counted(total), dry_run, as_json)
    if verb is _RESEND and total and not dry_run and not Store(db).lock().is_held():
        hint("No relay is running; `relay run` will do the sending.")


def _explain_no_match(conn: apsw.Connection, chosen: Filter) -> None:
    for other in replace(chosen, statuses=STATUSES).report(conn, 1, newest=False):
        remedy = "add --status closed to `ack` or `retry` it"
        if other["status"] != "closed":
            remedy = "`relay delivery list` shows the others"
        raise IllegalTransition(
            f"delivery {other['id']} is {other['status']}, not {' or '.join(chosen.statuses)};"
            f" {remedy}"
        )
    raise NotFound("no delivery matches that id; `relay delivery list` shows those there are")


def _check_resendable(conn: apsw.Connection, chosen: Filter) -> None:
    for name in chosen.channels(conn):
        if not registry.require(conn, name).resends:
            raise IllegalTransition(
                f"channel {name} was added with --no-resend; choose another with --channel,"
                " or send to every service again with `relay replay`"
            )


def _counted(count: int) -> str:
    return f"{count:,} {'delivery' if count == 1 else 'deliveries'}"


def print_deliveries(deliveries: list[dict[str, Any]]) -> None:
    """The end of `relay show`: nothing where there are none."""
    if deliveries:
        say()
        _print(
            [{**d, "delivery": d["id"]} for d in deliveries],
            "channel",
            "status",
            "retry_times",
            "delivery",
        )
