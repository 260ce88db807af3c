"""Comparing a captured table with its triggers, after whatever the application has migrated."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import partial

import apsw
from msgspec.structs import replace

from relay.capture import triggers
from relay.capture.names import command, fold
from relay.capture.registry import Capture, Definition
from relay.capture.rows import Rows
from relay.capture.shape import Shape, describe
from relay.errors import InvalidArgument, NotFound

_OBJECTS = """
SELECT rowid, type, name, tbl_name, sql FROM main.sqlite_master
WHERE type IN ('table', 'trigger') AND (name GLOB :ours OR tbl_name = :table COLLATE NOCASE)
"""
_ENDS_EARLY = re.compile(r"(?is)\bAFTER\b.*\bRAISE\s*\(\s*(IGNORE|FAIL)")


@dataclass(frozen=True)
class Diagnosis:
    #: With the definition that fits the table as it is.
    capture: Capture
    #: By part, the triggers that it should have, and those that it has.
    wanted: dict[str, str]
    installed: dict[str, str]
    has_notes: bool
    #: None while it is stopped.
    rows: Rows | None = None
    #: The cause and the remedy, if it cannot go on.
    stop: str | None = None
    #: Why changes may have been missed.
    gap: str | None = None
    #: Whether events have other columns than before.
    reshaped: bool = False
    #: The table's new name, if it has stopped because it was renamed.
    renamed_to: str | None = None

    @property
    def needs_repair(self) -> bool:
        is_stale = self.has_notes if self.stop else bool(self.gap)
        return is_stale or self.wanted != self.installed


@dataclass
class _Schema:
    """The part of `sqlite_master` that bears on one capture."""

    installed: dict[str, str] = field(default_factory=dict)
    #: The table that its triggers are on.
    host: str | None = None
    has_notes: bool = False
    was_rebuilt: bool = False
    #: A trigger of the application's that runs before ours, and can keep them from running.
    obstacle: str | None = None


def diagnose(conn: apsw.Connection, capture: Capture, cleared: Collection[str] = ()) -> Diagnosis:
    """`cleared` are columns that the user has just ruled on, whatever they were called before."""
    schema = _read_schema(conn, capture)
    installed, table, before = schema.installed, capture.table, capture.definition
    witness = None if schema.was_rebuilt else installed.get("hidden")

    stopped = partial(Diagnosis, capture, installed=installed, has_notes=schema.has_notes)

    try:
        shape = describe(conn, table)
        _check_renames(before, shape, witness, cleared)
        rows = reader(conn, capture, shape)
    except NotFound:
        wanted = {part: sql for part, sql in installed.items() if part == "hidden"}
        wanted |= triggers.renamed(capture, schema.host) if schema.host else {}
        return stopped(wanted, stop=_gone(table, schema.host), renamed_to=schema.host)
    except InvalidArgument as refusal:
        return stopped({"hidden": witness} if witness else {}, stop=str(refusal))
    fitted = replace(capture, definition=fit(before, shape))
    hidden = [name for name in shape.names if name not in rows.columns]
    return Diagnosis(
        fitted,
        triggers.triggers(fitted, shape, hidden),
        installed,
        schema.has_notes,
        rows,
        gap=_gap(conn, capture, shape, schema),
        reshaped=_shown(before, before.known_columns, before.known_key) != list(rows.columns),
    )


def fit(definition: Definition, shape: Shape) -> Definition:
    return replace(definition, known_columns=shape.names, known_key=shape.key_names)


def reader(conn: apsw.Connection, capture: Capture, shape: Shape) -> Rows:
    """Raises the reason if the table's events cannot be made."""
    excluded = set(map(fold, capture.definition.exclude))
    if secret := [name for name in shape.key_names if fold(name) in excluded]:
        raise InvalidArgument(
            f"{secret[0]} is in the primary key of {shape.name}, which every event carries;"
            " take it out of --exclude, or --include it"
        )
    rows = Rows(capture.notes, shape, _shown(capture.definition, shape.names, shape.key_names))
    _check_generated(capture.definition, shape)
    try:
        rows.check(conn)
    except apsw.SQLError as error:
        raise InvalidArgument(
            f"{shape.name} needs something that only the application's SQLite has ({error});"
            " --exclude the generated column that uses it, or give the key a built-in collation"
        ) from None
    return rows


def is_emptied(conn: apsw.Connection, capture: Capture) -> bool:
    return not conn.execute(f"SELECT 1 FROM main.{capture.notes} WHERE id = 0").get


def has_changes(conn: apsw.Connection, capture: Capture) -> bool:
    return bool(conn.execute(f"SELECT max(id) FROM main.{capture.notes}").get)


def _shown(definition: Definition, names: tuple[str, ...], key: tuple[str, ...]) -> list[str]:
    """The columns that events carry."""
    wanted = set(map(fold, names if definition.columns is None else definition.columns))
    wanted -= set(map(fold, definition.exclude))
    return [name for name in names if name in key or fold(name) in wanted]


def _read_schema(conn: apsw.Connection, capture: Capture) -> _Schema:
    schema, parts = _Schema(), {capture.name_of(part): part for part in triggers.PARTS}
    values = {"ours": capture.name_of("*"), "table": capture.table}
    for _, kind, name, host, sql in sorted(conn.execute(_OBJECTS, values)):
        if name == capture.notes:
            schema.has_notes = True
        elif kind == "table":
            # Tables are listed in the order in which they were made, even after a VACUUM.
            schema.was_rebuilt |= schema.has_notes
        elif name in parts:
            schema.installed[parts[name]] = sql
            schema.host = host
            schema.was_rebuilt |= fold(host) != fold(capture.table)
        elif schema.installed and _ENDS_EARLY.search(sql):
            schema.obstacle = name
    return schema


def _gone(table: str, host: str | None) -> str:
    remove = command("remove", table)
    if host:
        return (
            f"{table} was renamed to {host}; run {command('add', host)} to follow it, or {remove}"
        )
    return f"{table} was dropped or renamed; bring it back, or run {remove}"


def _gap(conn: apsw.Connection, capture: Capture, shape: Shape, schema: _Schema) -> str | None:
    if schema.was_rebuilt:
        return "the table was rebuilt"
    if not all(part in schema.installed for part in triggers.ESSENTIAL):
        return "its triggers were gone"
    if not schema.has_notes or is_emptied(conn, capture):
        return f"{capture.notes} was dropped or emptied"
    if shape.key_names != capture.definition.known_key:
        return "its primary key has other columns"
    if schema.obstacle:
        return f"the trigger {schema.obstacle} could keep ours from running"
    # Whatever displaces a row leaves a note of its own, so with none, nothing was missed.
    if not triggers.watch_every_unique(shape, schema.installed) and has_changes(conn, capture):
        return "it was written to with a unique index that its triggers did not know"
    return None


def _check_generated(definition: Definition, shape: Shape) -> None:
    """Raise if a column that the user has not asked for would give away an excluded one."""
    excluded = set(map(fold, definition.exclude))
    ruled_on = excluded | set(map(fold, definition.include))
    leaks = {
        column.name: source
        for column in shape.columns
        for source in column.sources
        if fold(source) in excluded and fold(column.name) not in ruled_on
    }
    if leaks:
        name, source = next(iter(leaks.items()))
        raise InvalidArgument(
            f"{name} is generated from {source}, which is kept out of the events of {shape.name};"
            f" {_ruling(shape, leaks)}"
        )


def _ruling(shape: Shape, columns: Iterable[str]) -> str:
    flags = (word for name in dict.fromkeys(columns) for word in ("--exclude", name))
    return f"run {command('add', shape.name, *flags)}, with --include for a column that may be sent"


def _check_renames(
    definition: Definition, shape: Shape, witness: str | None, cleared: Collection[str]
) -> None:
    """Raise if a column that the user has listed, or hidden, may be there under another name."""
    known, names = list(map(fold, definition.known_columns)), list(map(fold, shape.names))
    shown = set(map(fold, _shown(definition, shape.names, shape.key_names)))
    ruled_on = set(map(fold, cleared))
    added = [name for name in shape.names if fold(name) not in known]
    excluded = [name for name in definition.exclude if fold(name) in known]
    if witness is not None:
        suspects = triggers.hidden_in(witness)
    else:
        # After a rebuild, only names and places can tell. A column that is added comes last.
        suspects = []
        for name in map(fold, excluded):
            place = known.index(name)
            if name not in names:
                suspects += added
            elif names.index(name) > place and shape.names[place] in added:
                suspects.append(shape.names[place])
    if leaks := [name for name in suspects if fold(name) in shown - ruled_on]:
        verb = "may have been" if witness is None else "was"
        raise InvalidArgument(
            f"a column of {shape.name} that is kept out of events {verb} renamed to {leaks[0]};"
            f" {_ruling(shape, leaks)}"
        )
    gone = [n for n in definition.columns or () if fold(n) in known and fold(n) not in names]
    if gone and added and ruled_on.isdisjoint(map(fold, added)):
        raise InvalidArgument(
            f"{gone[0]} is in the --columns of {shape.name}, and may have been renamed to"
            f" {added[0]}; {_ruling(shape, added)}"
        )
