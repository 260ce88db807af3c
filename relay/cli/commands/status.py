"""`relay status`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import click

from relay.cli.command import command, emit, is_set
from relay.cli.databases import Databases, print_worst
from relay.cli.given import commands_for, is_given
from relay.cli.output import print_fields, print_table, say
from relay.cli.settings import settings, with_stores
from relay.outbox.view import STATUSES
from relay.problems import Problem, Step
from relay.sources.store import Store, Stores
from relay.sqlite.transaction import snapshot
from relay.status.commands import Commands
from relay.status.model import Database, Standing
from relay.status.report import Found, as_json, find, problem_as_json
from relay.status.verdict import judge_many, row_steps
from relay.text import counted, sentence, span

_AGE = "oldest_pending_age_seconds"
_SUMMED = (*STATUSES, "failing", "delayed", "held_keys", "active", "paused")
_ONLY_OLDEST = "Only the oldest rows were read; --exact reads them all."


class _Read(NamedTuple):
    found: Found
    report: dict[str, Any]


@command(
    "status --db app.db", "status --db app.db --json --quick", "status --databases 'tenants/*.db'"
)
@with_stores
@settings("nats", help="The broker to name in the commands that it prints, if no relay runs.")
@click.option(
    "--exact/--quick",
    default=None,
    help="Read every row, or give bounds on a large table. Only --json is exact by default.",
)
def status(store: Store | Stores, nats: str, exact: bool | None) -> None:
    """Count the rows, and say what is not moving."""
    # A program that does not know of `bounds` would take a bound for a count.
    reads_all = is_set("--json") if exact is None else exact
    databases, commands = Databases(store), commands_for(store, _given_urls(nats))

    def read(name: str, one: Store) -> _Read:
        with one.connect() as (conn, sources), snapshot(conn):
            found = find(name, conn, sources, commands.on(one), exact=reads_all)
            return _Read(found, as_json(conn, sources, found, exact=reads_all))

    results = databases.visit("Read databases", read)
    if databases.are_many:
        _report_many(databases, results, commands)
    else:
        emit(results[""].report, lambda _: _print(*results[""]))


def _given_urls(nats: str) -> list[str]:
    """The default is only a guess at the relay's broker."""
    if not is_given("nats"):
        return []
    from relay.broker.options import parse_servers

    return [server.url for server in parse_servers(nats)]


def _report_many(databases: Databases, results: dict[str, _Read], commands: Commands) -> None:
    found = [each.found for each in results.values()]
    served = next((each for each in found if each.health), None)
    unread = [Database.refused(name, path, cause) for path, (name, cause) in databases.failed()]
    every = [*(each.database for each in found), *unread]
    verdict = judge_many(every, served.health if served else None)
    # They have the daemon's own options.
    commands = served.commands.on_all() if served else commands
    cases = (each for each in verdict.cases if each.database.standing is not Standing.FAILED)
    own = {case.database.name: case.problems for case in cases}
    reports = {name: results[name].report for name in (*own, *results)}
    total: dict[str, Any] = {name: sum(r[name] for r in reports.values()) for name in _SUMMED}
    total[_AGE] = max((report[_AGE] for report in reports.values()), default=0.0)
    total["bounds"] = {name: bound for r in reports.values() for name, bound in r["bounds"].items()}
    total["in_trouble"], total["page"] = len(verdict.cases), served and served.link
    total["verdict"] = [problem_as_json(each, commands) for each in verdict.problems]

    def tell_of(name: str) -> None:
        for problem in own[name]:
            _print_problem(problem, results[name].found.commands, f"{name}: ")
        for row in reports[name]["problems"][:1]:
            _print_text(f"  Row {row['id']}: {row['last_error']}")

    def tell() -> None:
        print_worst(list(own), tell_of)
        states = {"in trouble": "in_trouble", "with a relay": "active", "paused": "paused"}
        details = ", ".join(f"{total[name]:,} {words}" for words, name in states.items())
        print_fields({"databases": f"{len(every):,} ({details})", **_counts(total)})
        if total["bounds"]:
            say()
            say(_ONLY_OLDEST)
        if unread:
            say()
            say(f"The counts leave out {counted(len(unread), 'database')} that could not be read.")
        for problem in verdict.problems:
            say()
            _print_problem(problem, commands)

    databases.report(total, tell, reports)


def _print(found: Found, report: dict[str, Any]) -> None:
    several = sum(any(map(totals.get, STATUSES)) for totals in report["sources"]) > 1
    _print_counts(report, several)
    told: list[Step] = []
    for problem in found.verdict.problems:
        say()
        told += _print_problem(problem, found.commands)
    for stuck in found.first_stuck:
        row = stuck.row
        where = f" of {row['source']}" if several else ""
        tries = counted(row["attempts"], "time") if isinstance(row["attempts"], int) else "before"
        what = "is dead" if stuck.is_dead else f"failed {tries}"
        say()
        _print_text(f"Row {row['id']}{where} {what}: {row['last_error']}")
        steps = found.commands.lines(row_steps(stuck, found.database.status, found.health))
        _print_steps(each for each in steps if each not in told)


def _print_problem(problem: Problem, commands: Commands, prefix: str = "") -> Sequence[Step]:
    _print_text(f"{prefix}{problem.code.title}. {sentence(problem.cause)}")
    _print_steps(steps := commands.steps(problem))
    return steps


def _print_text(text: str) -> None:
    """Further lines are set in, so that a row's error cannot pass for a command."""
    first, *others = re.split(r"\r?\n(?=.)", text, flags=re.DOTALL)
    for line in first, *(f"  | {each}" for each in others):
        say(line)


def _counts(report: dict[str, Any]) -> dict[str, str | None]:
    details = [f"{_count(report, name)} {name}" for name in ("failing", "delayed") if report[name]]
    if report[_AGE]:
        details.append(f"oldest due for {span(report[_AGE])}")
    return {
        "pending": f"{report['pending']:,}" + (f" ({', '.join(details)})" if details else ""),
        **{name: _count(report, name) for name in ("published", "dead", "discarded")},
        "held keys": _count(report, "held_keys") if report["held_keys"] else None,
        "page": report["page"],
    }


def _print_counts(report: dict[str, Any], several: bool) -> None:
    state = "running" if report["active"] else "not running"
    state += ", paused until `relay resume`" * report["paused"]
    print_fields({"relay": state, **_counts(report)})
    if several:
        say()
        rows = [[t["name"], *(_count(t, name) for name in STATUSES)] for t in report["sources"]]
        print_table(["source", *STATUSES], rows)
    lines = [_ONLY_OLDEST] if report["bounds"] else []
    lines += [
        f"The application may delete rows of {totals['name']} up to id {through}."
        for totals in report["sources"]
        if (through := totals.get("may_delete_through_id")) is not None
    ]
    lines += [f"Warning: {each}." for totals in report["sources"] for each in totals["warnings"]]
    lines += report["notes"]
    for line in ["", *lines] if lines else []:
        say(line)


def _count(totals: Mapping[str, Any], name: str) -> str:
    bound = totals["bounds"].get(name, "").replace("_", " ")
    return "not counted" if bound and not totals[name] else f"{bound} {totals[name]:,}".strip()


def _print_steps(steps: Iterable[Step]) -> None:
    for step in steps:
        say(f"  {step.advice}")
        if step.command:
            say(f"    {step.command}")
