"""`relay status`."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

import click

from relay.cli.command import command, emit, is_set
from relay.cli.given import commands_for
from relay.cli.output import print_fields, print_table, say
from relay.cli.settings import open_store, with_store
from relay.db.transaction import snapshot
from relay.monitor import remedies
from relay.monitor.overview import Overview, overview
from relay.outbox.store import Store
from relay.outbox.view import STATUSES
from relay.text import counted, span

_AGE = "oldest_pending_age_seconds"


@command("status --db app.db", "status --db app.db --json --quick")
@with_store
@click.option(
    "--exact/--quick",
    default=None,
    help="Read every row, or give bounds on a large table. Only --json is exact by default.",
)
def status(store: Store, exact: bool | None) -> None:
    """Count the rows, and say what is not moving."""
    conn, sources = open_store(store)
    # A program that does not know of `bounds` would take a bound for a count.
    exact = is_set("--json") if exact is None else exact
    with snapshot(conn):
        found = overview(conn, sources, commands_for(store), exact=exact)
    emit(found.report, lambda _: _print(found))


def _print(found: Overview) -> None:
    report = found.report
    several = sum(any(map(totals.get, STATUSES)) for totals in report["sources"]) > 1
    _print_counts(found, several)
    for finding in report["verdict"]:
        say()
        say(f"{finding['headline']}. {finding['detail']}")
        _print_steps(finding["steps"])
    for row in report["problems"]:
        where = f" of {row['source']}" if several else ""
        tries = counted(row["attempts"], "time") if isinstance(row["attempts"], int) else "before"
        what = "is dead" if row["status"] == "dead" else f"failed {tries}"
        say()
        say(f"Row {row['id']}{where} {what}: {row['last_error']}")
        _print_steps(map(asdict, remedies.for_row(row, found.state, found.commands)))


def _print_counts(found: Overview, several: bool) -> None:
    report = found.report
    state = "running" if report["active"] else "not running"
    details = [f"{_count(report, name)} {name}" for name in ("failing", "delayed") if report[name]]
    if report[_AGE]:
        details.append(f"oldest due for {span(report[_AGE])}")
    print_fields(
        {
            "relay": f"{state}, paused until `relay resume`" if report["paused"] else state,
            "pending": f"{report['pending']:,}" + (f" ({', '.join(details)})" if details else ""),
            **{name: _count(report, name) for name in ("published", "dead", "discarded")},
            "held keys": _count(report, "held_keys") if report["held_keys"] else None,
        }
    )
    if several:
        say()
        rows = [[t["name"], *(_count(t, name) for name in STATUSES)] for t in report["sources"]]
        print_table(["source", *STATUSES], rows)
    lines = ["Only the oldest rows were read; --exact reads them all."] if report["bounds"] else []
    lines += [
        f"The application may delete rows of {totals['name']} up to id {through}."
        for totals in report["sources"]
        if (through := totals.get("may_delete_through_id")) is not None
    ]
    lines += [f"Warning: {each}." for totals in report["sources"] for each in totals["warnings"]]
    for each in found.state.captures:
        waiting = f", with {counted(each.waiting, 'change')} waiting" if each.waiting else ""
        lines.append(f"Capture of {each.table} is {each.in_words}{waiting}.")
    for channel in report["channels"]:
        errors = f", and {channel['errors']:,} in error" if channel["errors"] else ""
        lines.append(f"Channel {channel['name']} has {channel['created']:,} to settle{errors}.")
    for line in ["", *lines] if lines else []:
        say(line)


def _count(totals: Mapping[str, Any], name: str) -> str:
    bound = totals["bounds"].get(name, "").replace("_", " ")
    return "not counted" if bound and not totals[name] else f"{bound} {totals[name]:,}".strip()


def _print_steps(steps: Iterable[Mapping[str, Any]]) -> None:
    for step in steps:
        say(f"  {step['advice']}")
        if step["command"]:
            say(f"    {step['command']}")
