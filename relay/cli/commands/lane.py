"""`relay lane`."""

from itertools import chain, groupby
from typing import Any

import click

from relay.cli.command import command, emit, group
from relay.cli.databases import Databases
from relay.cli.output import hint, print_table
from relay.cli.settings import with_files
from relay.executions import checks
from relay.executions.operations import set_paused
from relay.executions.status import STATES, Lane, lanes_of
from relay.sources.store import Store, Stores
from relay.text import instant


@group("lane pause emails --db app.db")
def lane() -> None:
    """List, pause and resume the lanes of executions."""


@command("lane list --db app.db", name="list", group=lane)
@with_files
def list_lanes(store: Store | Stores) -> None:
    """List the lanes, with their executions in each state. Many databases are added up."""
    databases = Databases(store)
    found = databases.connect("Read", lambda _, conn, __: lanes_of(conn))
    lanes = sorted(chain(*found.values()), key=lambda each: each.name)

    def total(name: str, parts: list[Lane]) -> dict[str, Any]:
        paused_in = sum(part.paused for part in parts)
        return {
            "lane": name,
            "paused": paused_in == len(found),
            "paused_in": paused_in,
            "due_at_ms": min((part.due_at_ms for part in parts if part.due_at_ms), default=None),
            **{state: sum(part.counts[state] for part in parts) for state in STATES},
        }

    def table(totals: list[dict[str, Any]]) -> None:
        lines = []
        for name, paused, some, due_at_ms, *counts in map(dict.values, totals):
            in_some = f"in {some} of {len(found)}" if some else None
            lines.append([name, "yes" if paused else in_some, instant(due_at_ms), *counts])
        print_table(["lane", "paused", "next due", *STATES], lines)

    databases.name_failures(hint)
    totals = [total(name, list(parts)) for name, parts in groupby(lanes, lambda each: each.name)]
    emit(totals, table if totals else lambda _: hint("No lane is in use."))
    databases.raise_for_failures()


@command("lane pause emails --db app.db", group=lane)
@click.argument("name", metavar="LANE")
@with_files
def pause(name: str, store: Store | Stores) -> None:
    """Start nothing in a lane, across restarts too. What is running goes on."""
    _set_paused(store, name, True)


@command("lane resume emails --db app.db", group=lane)
@click.argument("name", metavar="LANE")
@with_files
def resume(name: str, store: Store | Stores) -> None:
    """Start executions in a paused lane again."""
    _set_paused(store, name, False)


def _set_paused(store: Store | Stores, name: str, paused: bool) -> None:
    name, databases = checks.token(name, "lane"), Databases(store)
    doing, result = "Pause" if paused else "Resume", {"lane": name, "paused": paused}
    known = databases.connect(doing, lambda _, conn, __: set_paused(conn, name, paused))
    if not any(known.values()):
        hint(f"The lane {name} has had no execution; `relay lane list` shows those that have.")
    said = f"{doing}d {name}{databases.within(len(known))}."
    databases.report(result, said, dict.fromkeys(known, result))
