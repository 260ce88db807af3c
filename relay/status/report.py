"""What a command finds: the database as it is now, and what its daemon says, if one runs."""

import shutil
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import apsw

from relay.clock import now_ms
from relay.errors import RelayError
from relay.features import FEATURES
from relay.outbox.source import Outbox
from relay.outbox.totals import QUICK_ROWS, Oldest, totals
from relay.pipeline.state import SourceState
from relay.problems import Code, Problem
from relay.schema import drift
from relay.status.commands import Commands
from relay.status.model import Database, DatabaseStatus, Health, Standing
from relay.status.reading import read_status
from relay.status.status_file import Entry, ask_daemon
from relay.status.stuck import Stuck
from relay.status.verdict import Verdict, judge_one
from relay.text import sentence

_ROWS_OF_A_KIND = 3
_UNKNOWN = Problem(
    Code(None, "The state of the active relay is unknown", "quiet", area="relay"),
    "it is starting, runs with --once, is another version or cannot write its status",
)


@dataclass(frozen=True)
class Found:
    database: Database
    is_served: bool
    #: None where no daemon answers.
    health: Health | None
    #: With the daemon's own options.
    commands: Commands
    #: To the daemon's page.
    link: str | None

    @property
    def verdict(self) -> Verdict:
        return judge_one(self.database, self.health)

    @property
    def first_stuck(self) -> list[Stuck]:
        """A few failing and dead rows of each source."""
        status, found = self.database.status, []
        for kind in product(status.sources, (False, True)):
            rows = [s for s in status.stuck.rows if (s.row["source"], s.is_dead) == kind]
            found += rows[:_ROWS_OF_A_KIND]
        return found


def find(
    name: str,
    conn: apsw.Connection,
    sources: list[Outbox],
    commands: Commands,
    *,
    exact: bool = False,
) -> Found:
    store = commands.store
    is_served, answer = ask_daemon(store)
    daemon, entry = (answer.status, answer.entry) if answer else (None, Entry())
    live, holds_key = entry.live, daemon.dead_holds_key if daemon else True
    if daemon is None and any(map(_is_on_full_disk, filter(Path.exists, store.databases))):
        live = replace(live, cannot_write="the disk is full; free some space")
    status = read_status(conn, sources, live, dead_holds_key=holds_key, exact=exact)
    problem, standing = drift.problem(conn) or entry.problem, Standing.IDLE
    if daemon is None:
        absent = _UNKNOWN if is_served else _not_running(status.total.oldest_due_at_ms is not None)
        status, standing = replace(status, live=replace(live, problems=[absent])), Standing.STANDBY
    else:
        config_flags = commands.config_flags or daemon.config_flags
        commands = replace(commands, config_flags=config_flags, broker_flags=daemon.broker_flags)
    database = Database(name, store.db, standing, status, problem)
    health, link = (answer.status.health, answer.link) if answer else (None, None)
    return Found(database, is_served, health, commands, link)


def _not_running(has_due_rows: bool) -> Problem:
    code = Code(None, "No relay is running", "bad" if has_due_rows else "quiet", area="relay")
    return Problem(code, "rows wait until you start `relay run`", shared="no relay")


def _is_on_full_disk(path: Path) -> bool:
    usage = shutil.disk_usage(path)
    # Some file systems give no sizes at all.
    return usage.total > 0 and usage.free == 0


def as_json(
    conn: apsw.Connection, sources: list[Outbox], found: Found, *, exact: bool
) -> dict[str, Any]:
    """What `relay status --json` prints. It also counts the finished rows, which no index does."""
    status, drifted = found.database.status, drift.problem(conn)
    tables = [_table(conn, source, status, exact) for source in sources]
    followed = [t["may_delete_through_id"] for t in tables if "may_delete_through_id" in t]
    counts = ("pending", "published", "dead", "discarded", "delayed", "failing", "held_keys")
    summaries = [feature.summary(conn) for feature in FEATURES]
    return {
        **{name: sum(table[name] for table in tables) for name in counts},
        "oldest_pending_age_seconds": status.total.oldest_pending_age_s,
        "bounds": {name: bound for table in tables for name, bound in table["bounds"].items()},
        **({"may_delete_through_id": followed[0]} if len(followed) == 1 else {}),
        "active": found.is_served,
        "page": found.link,
        "paused": status.total.paused,
        "schema_drift": drifted and str(drifted.error(RelayError, conn.filename)),
        "verdict": [problem_as_json(each, found.commands) for each in found.verdict.problems],
        "problems": [each.row for each in found.first_stuck],
        "sources": tables,
        **{key: value for each in summaries for key, value in each.fields.items()},
        "notes": [line for each in summaries for line in each.lines],
    }


def problem_as_json(problem: Problem, commands: Commands) -> dict[str, Any]:
    code, steps = problem.code, list(map(asdict, commands.steps(problem)))
    said = {"headline": code.title, "detail": sentence(problem.cause)}
    return {"tone": code.tone, **said, "steps": steps, "kind": code.name}


def _table(
    conn: apsw.Connection, source: Outbox, status: DatabaseStatus, exact: bool
) -> dict[str, Any]:
    state = status.sources.get(source.name, SourceState())
    oldest = None if exact else Oldest(conn, source, QUICK_ROWS)
    known = state, (state.delayed, state.failing, state.held_keys)
    counted = totals(conn, source, now_ms(), oldest, known)
    through = source.deletable_through(conn)
    return {
        **counted.counts,
        "oldest_pending_age_seconds": counted.backlog.oldest_pending_age_s,
        "bounds": counted.bounds,
        "name": source.name,
        "warnings": source.warnings(conn),
        **({} if through is None else {"may_delete_through_id": through}),
    }
