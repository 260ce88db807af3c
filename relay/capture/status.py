"""How each captured table stands, as the commands, the page and the metrics all show it."""

from collections.abc import Iterator
from typing import Any, Literal

import apsw

from relay.capture import groups, registry
from relay.capture.diagnosis import STOPPED, Diagnosis, diagnose
from relay.capture.registry import Capture, Phase
from relay.figures import Column, Table
from relay.pipeline.feature import Report, Summary
from relay.problems import Code, Command, Problem, Step
from relay.sqlite.handle import handle
from relay.text import counted, instant, some

INCOMPLETE = Code("capture_incomplete", "A captured table's events are incomplete")
WITHHELD = Code("capture_withheld", "A captured table has a column that is withheld")

CAPTURES = Table(
    "Captured tables",
    "table",
    {
        "subject": Column("Subject", "text"),
        "state": Column("State", "text"),
        "waiting": Column(
            "Waiting", "sum", "capture_waiting_changes", "Noted, and not yet in the outbox."
        ),
        "remaining": Column("", "sum", "capture_backfill_remaining_rows", "An estimate."),
        "checked": Column(
            "Last checked", "age", "capture_check_age_seconds", "Since the last whole check began."
        ),
        "unexplained": Column(
            "Unexplained",
            "sum",
            "capture_unexplained_rows",
            "Found by a check that followed no DDL.",
        ),
        "migration": Column("Last migration", "text"),
    },
)

State = Literal["live", "checking", "backfilling", "resetting", "stopped"]


class TableState:
    """Its attributes, but for `problems`, are the keys of the commands' JSON."""

    def __init__(self, conn: apsw.Connection, capture: Capture) -> None:
        found = diagnose(handle(conn), capture)
        waiting = f"SELECT max(id) - min(id) + 1 FROM main.{capture.notes}"
        self.table, self.subject = capture.table, capture.subject
        self.state = _state(capture, found, conn.pragma("schema_version"))
        #: Changes that are noted, and are not yet events in the outbox.
        self.waiting: int = (found.has_notes and conn.execute(waiting).get) or 0
        self.dead = groups.dead(conn, capture.subject)
        self.backfilled, self.backfill_total = capture.backfilled, capture.backfill_total
        self.columns, self.exclude = capture.definition.columns, capture.definition.exclude
        self.withheld = found.definition.withheld
        self.checked_at_ms = capture.checked_at_ms
        self.differences, self.unexplained = capture.differences, capture.unexplained
        self.migrated_at_ms = capture.migrated_at_ms
        self.migration_events = capture.migration_events
        self.problems = list(_problems(capture, found, self.dead))
        #: The cause and the remedy of the worst of those.
        self.problem = str(self.problems[0]) if self.problems else None

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "problems"}

    @property
    def in_words(self) -> str:
        if self.state != "backfilling":
            return self.state
        total = "" if self.backfill_total is None else f" of about {self.backfill_total:,}"
        return f"backfilling, {self.backfilled:,}{total} rows"

    @property
    def migration(self) -> str | None:
        at = instant(self.migrated_at_ms)
        return at and f"{at}: {counted(self.migration_events, 'row')} sent"


def survey(conn: apsw.Connection) -> list[TableState]:
    return [TableState(conn, capture) for capture in registry.everything(handle(conn))]


def _state(capture: Capture, found: Diagnosis, version: int) -> State:
    if found.stop or capture.error:
        return "stopped"
    if capture.phase.is_resetting:
        return "resetting"
    if capture.phase is Phase.BACKFILL:
        return "backfilling"
    is_stale = capture.checked_version not in (None, version)
    return "checking" if is_stale or found.needs_repair or capture.phase.is_checking else "live"


def _problems(capture: Capture, found: Diagnosis, dead: int) -> Iterator[Problem]:
    table = capture.table
    if found.stop:
        yield found.stop
    elif capture.error:
        cause = f"{table} cannot be read: {capture.error}"
        yield Problem(STOPPED, cause, "correct the row, or --exclude the column")
    elif not found.is_watched:
        cause = f"{table} has lost its triggers, so its changes wait for a check"
        remedy = "a running relay puts them back, and so does adding it again"
        yield Problem(INCOMPLETE, cause, remedy, Command("capture add", (), [table]))
    if dead:
        effect = "cannot reset with" if capture.phase.is_resetting else "has"
        which = ["--status", "dead", "--subject", capture.subject]
        more = [Step("Or give them up:", Command("discard", which))]
        cause, retry = f"{table} {effect} {counted(dead, 'dead event')}", Command("retry", which)
        yield Problem(INCOMPLETE, cause, "put the cause right, and retry", retry, more=more)
    if capture.doubt:
        cause = f"a copy of {table} may be wrong, because {capture.doubt}"
        reset = Command("capture backfill", ["--reset"], [table])
        yield Problem(INCOMPLETE, cause, "send a `t` event and every row", reset)
    if found.rows and (withheld := found.definition.withheld):
        exclude, include = (
            Command("capture add", [word for name in withheld for word in (flag, name)], [table])
            for flag in ("--exclude", "--include")
        )
        names = some(withheld)
        cause = f"the events of {table} lack {names}, which may hold what is kept out of them"
        more = [Step("Or, if it is no secret, send it:", include)]
        yield Problem(WITHHELD, cause, "keep it out for good", exclude, more=more)


def read(conn: apsw.Connection) -> Report:
    found = survey(conn)
    figures = [
        CAPTURES.row(
            each.table,
            subject=each.subject,
            state=each.in_words,
            waiting=each.waiting,
            remaining=max(0, (each.backfill_total or 0) - each.backfilled)
            * (each.state == "backfilling"),
            checked=each.checked_at_ms,
            unexplained=each.unexplained,
            migration=each.migration,
        )
        for each in found
    ]
    return Report([problem for each in found for problem in each.problems], figures)


def summary(conn: apsw.Connection) -> Summary:
    tables, lines = survey(conn), []
    for each in tables:
        waiting = f", with {counted(each.waiting, 'change')} waiting" if each.waiting else ""
        lines.append(f"Capture of {each.table} is {each.in_words}{waiting}.")
    return Summary({"captures": [each.as_json() for each in tables]}, lines)
