"""Comparing a captured table with its triggers, after whatever the application has migrated.

It does not matter what they have missed meanwhile: a check follows any DDL, and finds that.
"""

import re
from dataclasses import dataclass

from msgspec.structs import replace

from relay.capture import triggers
from relay.capture.definition import Definition, fit
from relay.capture.registry import Capture, Undigested
from relay.capture.rows import Rows
from relay.capture.shape import Shape
from relay.errors import InvalidArgument, NotFound
from relay.problems import Code, Command, Problem, Step
from relay.schema.ddl import clauses, fold
from relay.sqlite.handle import Handle

STOPPED = Code("capture_stopped", "A captured table is stopped", "bad")

# In the order in which they were made, which a VACUUM keeps.
_OBJECTS = """
SELECT type, name, tbl_name, sql FROM main.sqlite_master
WHERE (type IN ('table', 'trigger') OR sql GLOB 'CREATE UNIQUE *')
  AND (name GLOB ? OR tbl_name = ? COLLATE NOCASE) ORDER BY rowid
"""
_ENDS_EARLY = re.compile(r"(?is)\bAFTER\b.*\bRAISE\s*\(\s*(IGNORE|FAIL)")


@dataclass
class Diagnosis:
    #: The one that fits the table as it is.
    definition: Definition
    #: By part, the triggers that it has, and those that it should have.
    installed: dict[str, str]
    wanted: dict[str, str]
    #: The table that its triggers are on.
    host: str | None = None
    has_notes: bool = False
    #: Whether rows that were sent with no digest may have changed unseen. No check can tell.
    is_beyond_checking: bool = False
    #: SQLite runs the newest trigger first, and one that fails or ends early skips the others.
    is_preceded: bool = False
    #: Whether `relay_captures` has been emptied, and only a trigger remembers it.
    is_forgotten: bool = False
    #: It has either the one or the other.
    rows: Rows | None = None
    stop: Problem | None = None

    @property
    def is_watched(self) -> bool:
        """Whether its triggers note every ordinary write."""
        is_on_table = fold(self.host or "") == fold(self.definition.table)
        return is_on_table and self.has_notes and self.installed.keys() >= set(triggers.ESSENTIAL)

    @property
    def needs_repair(self) -> bool:
        is_stale = self.has_notes if self.stop else self.is_preceded or not self.is_watched
        is_stale |= self.is_beyond_checking and not self.stop
        return is_stale or self.is_forgotten or self.wanted != self.installed


def diagnose(db: Handle, capture: Capture) -> Diagnosis:
    found, table = installed(db, capture), capture.table
    found.is_forgotten = not capture.revision
    # A table that is stopped keeps the trigger that follows its hidden columns.
    found.wanted = {part: sql for part, sql in found.installed.items() if part == "hidden"}
    remove = Command("capture remove", arguments=[table])
    try:
        shape = Shape(db, table)
        fitted = replace(capture, definition=fitted_to(shape, found))
        found.rows = reader(db, fitted, shape)
    except NotFound:
        cause = f"{table} was dropped or renamed"
        found.stop = Problem(STOPPED, cause, "bring it back, or stop capturing it", remove)
        if host := found.host:
            found.wanted |= triggers.renamed(capture, host)
            follow, more = Command("capture add", arguments=[host]), [Step("Or stop:", remove)]
            cause = f"{table} was renamed to {host}"
            found.stop = Problem(STOPPED, cause, "capture it by that name", follow, more=more)
    except InvalidArgument as refusal:
        found.stop = Problem.of(refusal, STOPPED)
        if not found.stop.command:
            found.stop = Problem(STOPPED, str(refusal), "or stop capturing it", remove)
    else:
        found.definition, found.wanted = fitted.definition, triggers.triggers(fitted, shape)
    return found


def installed(db: Handle, capture: Capture) -> Diagnosis:
    """What `sqlite_master` says."""
    found = Diagnosis(capture.definition, {}, {})
    parts = {capture.name_of(part): part for part in triggers.PARTS}
    is_changed = False
    for kind, name, host, sql in db.execute(_OBJECTS, (capture.name_of("*"), capture.table)):
        if name == capture.notes:
            found.has_notes = True
        elif kind == "table":
            # One that is newer than its notes has been rebuilt.
            is_changed |= found.has_notes or _is_altered(capture.inherited_sql or sql, sql)
        elif name in parts:
            found.installed[parts[name]], found.host = sql, host
        elif found.installed and not name.startswith("relay_capture_"):
            found.is_preceded |= kind == "trigger"
            is_changed |= kind == "index" or bool(_ENDS_EARLY.search(sql))
    if capture.undigested is Undigested.SENT:
        found.is_beyond_checking = is_changed or not found.is_watched
    return found


def _is_altered(before: str, now: str) -> bool:
    """In any way but by new columns, which have every row sent again."""
    return now != before and not set(clauses(before)) < set(clauses(now))


def fitted_to(shape: Shape, found: Diagnosis) -> Definition:
    return fit(found.definition, shape, triggers.hidden_in(found.installed.get("hidden", "")))


def reader(db: Handle, capture: Capture, shape: Shape) -> Rows:
    """Raises the reason if the table's events cannot be made."""
    table, shown = shape.table.name, capture.definition.shown
    if secret := [name for name in shape.key_names if name not in shown]:
        cause = f"{secret[0]} is in the primary key of {table}, which every event carries"
        remedy = "take it out of --exclude, or --include it"
        include = Command("capture add", ["--include", secret[0]], [table])
        raise Problem(STOPPED, cause, remedy, include).error(InvalidArgument)
    rows = Rows(capture.notes, shape, shown)
    try:
        db.execute(rows.probe)
    except Exception as error:
        # Each library has an exception of its own, and they share only SQLite's words.
        if "function" not in str(error) and "collation" not in str(error):
            raise
        raise InvalidArgument(
            f"{table} needs something that only the application's SQLite has ({error});"
            " --exclude the generated column that uses it, or give the key a built-in collation"
        ) from None
    return rows
