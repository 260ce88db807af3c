"""Undoing drift, in the schema and in the rows that were written under it."""

import glob
from typing import NamedTuple

import apsw

from relay.errors import ConfigError
from relay.schema import ddl, drift, format2, schema
from relay.schema.drift import Drift
from relay.schema.rebuild import Rebuild, old
from relay.schema.schema import definitions, expected, migrate, parts_of
from relay.sqlite.handle import handle
from relay.sqlite.steps import Progress
from relay.sqlite.transaction import transaction

_OUTBOX = "relay_outbox"

# The broker keeps one message for an id. Which one is unknown, as another database with the same
# drift may have sent it, so all of these go again.
_RESEND = """
UPDATE relay_outbox SET status = 'pending', refusals = 0, published_at_ms = NULL,
    stream = NULL, stream_seq = NULL, batch_seq = NULL, duplicate = NULL, identity = NULL
WHERE message_id GLOB ? AND status = 'published'
"""

_STATUSES = "('pending', 'published', 'dead', 'discarded')"
_SPELT = "lower(trim(coalesce(status, 'pending')))"
_SPELL_STATUS = f"""
UPDATE relay_outbox SET status = iif({_SPELT} IN {_STATUSES}, {_SPELT}, 'dead'),
    last_error = iif({_SPELT} IN {_STATUSES}, last_error,
        'its status was ' || quote(status) || '; retry it or discard it')
WHERE coalesce(status, '') NOT IN {_STATUSES}
"""
#: Which rows surely got each column by default.
_DEFAULTED = {"status": "published_at_ms IS NULL AND failed_at_ms IS NULL", "created_at_ms": "1"}


class Repaired(NamedTuple):
    drifts: list[Drift]
    #: Rows that were marked as published under one shared message id, and are pending again.
    resent: int


def add_missing(conn: apsw.Connection) -> None:
    """Put back a plain index that was dropped. It takes no write lock if nothing is missing."""
    if schema.missing(conn):
        with transaction(conn):
            # A table that has been dropped, even just now, must not come back empty in silence.
            drift.require_sound(conn)
            migrate(conn)


def repair(conn: apsw.Connection, progress: Progress | None = None) -> Repaired:
    """Do what `migrate` does, and undo all drift, in one transaction."""
    try:
        with transaction(conn) as db:
            version, wrong = schema.format_version(conn), drift.wrong_defaults(conn)
            _undo_defaults(conn, wrong)
            drifts: list[Drift] = []
            if version == 1:
                _spell_statuses(conn)
                format2.upgrade(db, progress)
            elif drift.MIXED.name in definitions(conn):
                drifts.append(drift.MIXED)
                format2.drop_format_1(db)
            if definitions(conn).keys() & expected():
                drifts += drift.find(conn)
                _undo(conn, {each.name for each in drifts}, progress)
            migrate(conn)
            for part in parts_of(conn) if drifts else ():
                conn.execute(schema.catch_up_sql(part))
            if not (wrong or any(each.name == _OUTBOX for each in drifts)):
                return Repaired(drifts, 0)
            shared = (
                glob.escape(str(wrong["message_id"])) if "message_id" in wrong else drift.LITERAL_ID
            )
            return Repaired(drifts, _part_ids(conn, shared))
    except (apsw.ConstraintError, apsw.MismatchError, apsw.SQLError) as error:
        raise ConfigError(
            f"the relay's tables cannot be repaired as they are: {error}, and nothing was changed;"
            " correct the rows or the objects that this names, and run `relay init` again"
        ) from None


def _undo(conn: apsw.Connection, names: set[str], progress: Progress | None) -> None:
    """Drop the indexes and triggers that were altered, and make such tables anew."""
    found = definitions(conn)
    tables = [name for name in found if name in names and found[name].kind == "table"]
    for name in names.intersection(found).difference(tables):
        conn.execute(f"DROP {found[name].kind} main.{name}")
    if _OUTBOX in tables:
        _spell_statuses(conn)
    columns = {table: list(drift.expected_columns(table)) for table in tables}
    rebuild = Rebuild(handle(conn), columns, expected(), progress)
    with rebuild.replacing(tables, tables):
        for table in tables:
            _copy(rebuild, table)


def _copy(rebuild: Rebuild, table: str) -> None:
    ours, theirs = drift.expected_columns(table), drift.columns(rebuild.db, old(table))
    lost, unknown = sorted(ours.keys() - theirs), sorted(theirs.keys() - ours)
    if lost and unknown and rebuild.db.execute(f"SELECT 1 FROM main.{old(table)} LIMIT 1"):
        raise ConfigError(
            f"{table} lacks the column {lost[0]} and has {unknown[0]}, so one may have been"
            f" renamed; rename it back or add {lost[0]}, and run `relay init` again"
        )
    values = {
        name: f"coalesce({ddl.quoted(name)}, {column.default or 'NULL'})"
        for name, column in ours.items()
        if column.not_null and name in theirs
    }
    # Where the key was not the rowid it may be NULL. Those rows get the ids after all the others.
    key = next((name for name in theirs if name in ours and ours[name].place_in_key), "1")
    rebuild.copy(table, f"{key} IS NOT NULL", **values)
    rebuild.copy(table, f"{key} IS NULL", **values)


def _undo_defaults(conn: apsw.Connection, wrong: dict[str, object]) -> None:
    """Correct the outbox's rows that got a wrong status or time of creation by default."""
    for name in wrong.keys() & _DEFAULTED:
        update = f"UPDATE {_OUTBOX} SET {name} = {drift.expected_columns(_OUTBOX)[name].default}"
        conn.execute(f"{update} WHERE {name} = ? AND {_DEFAULTED[name]}", (str(wrong[name]),))


def _spell_statuses(conn: apsw.Connection) -> None:
    if _OUTBOX in definitions(conn) and {"status", "last_error"} <= {*drift.columns(conn, _OUTBOX)}:
        conn.execute(_SPELL_STATUS)


def _part_ids(conn: apsw.Connection, pattern: str) -> int:
    """Give each row that has such an id one of its own. Returns how many go out again."""
    values = (pattern,)
    conn.execute(_RESEND, values)
    resent = conn.changes()
    if "channels" in parts_of(conn):
        # The ledger tracks such a row afresh when it is published.
        rows = "SELECT id FROM relay_outbox WHERE message_id GLOB ?"
        conn.execute(f"DELETE FROM relay_deliveries WHERE outbox_id IN ({rows})", values)
    # NULL is replaced by the default.
    conn.execute("UPDATE relay_outbox SET message_id = NULL WHERE message_id GLOB ?", values)
    return resent
