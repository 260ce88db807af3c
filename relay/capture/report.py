"""How each captured table stands. The commands, the log, the metrics and the page all show this."""

from dataclasses import dataclass
from typing import Literal

import apsw

from relay.capture import groups, registry
from relay.capture.diagnosis import diagnose
from relay.capture.names import command
from relay.capture.registry import Capture, Phase
from relay.text import counted

State = Literal["live", "backfilling", "resetting", "stopped"]


@dataclass(frozen=True)
class TableState:
    table: str
    subject: str
    state: State
    #: Changes that are noted, and are not yet events in the outbox.
    waiting: int
    dead: int
    backfilled: int
    backfill_total: int | None
    columns: tuple[str, ...] | None
    exclude: tuple[str, ...]
    #: The cause and the remedy, if it is stopped or a consumer's copy may be wrong.
    problem: str | None

    @property
    def backfill_remaining(self) -> int:
        total = self.backfill_total if self.state == "backfilling" else None
        return max(0, (total or 0) - self.backfilled)

    @property
    def in_words(self) -> str:
        if self.state != "backfilling":
            return self.state
        total = "" if self.backfill_total is None else f" of about {self.backfill_total:,}"
        return f"backfilling, {self.backfilled:,}{total} rows"


def states(conn: apsw.Connection) -> list[TableState]:
    return [_state(conn, capture) for capture in registry.everything(conn)]


def _state(conn: apsw.Connection, capture: Capture) -> TableState:
    found, table, definition = diagnose(conn, capture), capture.table, capture.definition
    waiting = f"SELECT max(id) - min(id) + 1 FROM main.{capture.notes} WHERE id > 0"
    dead = groups.dead(conn, capture.subject)
    state: State = "backfilling" if capture.phase is Phase.BACKFILL else "live"
    problem = None
    if capture.doubt:
        remedy = f"to put it right, run {command('backfill', table, '--reset')}"
        problem = f"a copy of {table} may be wrong, because {capture.doubt}; {remedy}"
    if found.gap:
        problem = f"changes to {table} may be missed, because {found.gap}; a running relay mends it"
    if found.gap or capture.phase.is_resetting:
        state = "resetting"
    if dead:
        effect = "cannot reset with" if state == "resetting" else "has"
        remedy = "see `relay list --status dead`, then `relay retry` or `relay discard`"
        problem = f"{table} {effect} {counted(dead, 'dead event')}; {remedy}"
    if capture.error:
        remedy = "correct the row, or --exclude the column"
        state, problem = "stopped", f"{table} cannot be read: {capture.error}; {remedy}"
    if found.stop:
        state, problem = "stopped", found.stop
    return TableState(
        table,
        capture.subject,
        state,
        (found.has_notes and conn.execute(waiting).get) or 0,
        dead,
        capture.backfilled,
        capture.backfill_total,
        definition.columns,
        definition.exclude,
        problem,
    )
