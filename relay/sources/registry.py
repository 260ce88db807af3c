"""The sources that a database or a state file was last told of."""

import json
import os
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from enum import Flag, auto
from pathlib import Path
from typing import Any

import apsw
import msgspec

from relay.errors import ConfigError
from relay.outbox.view import START
from relay.schema.schema import add_part, has_part
from relay.sources.mapping import Mapping
from relay.sources.projection import Projection

_FIND = """
SELECT id, mapping, database, salt, digested, served, columns, root_page, envelope_ids_through
FROM relay_sources WHERE name = ?
"""

_REGISTER = """
INSERT INTO relay_sources (name, mapping, database, served, salt, digested, cursor,
                           columns, root_page)
VALUES (:name, :mapping, :database, :served, lower(hex(randomblob(8))), :digested, :cursor,
        :columns, :root_page)
ON CONFLICT (name) DO UPDATE
SET mapping = :mapping, database = :database, digested = :digested, served = :served,
    columns = :columns, root_page = :root_page, envelope_ids_through = :envelope_ids_through
"""


class Change(Flag):
    """What has happened to a table, or its mapping, since it was registered."""

    NONE = 0
    NEW = auto()
    #: Another name stands in the place of a digested column. If it is a rename, the digests hold.
    RENAMED = auto()
    #: A digested column is gone or excluded, so every row has another digest.
    NARROWED = auto()
    REBUILT = auto()


@dataclass(frozen=True)
class Registration:
    number: int
    mapping: Mapping
    database: Path
    #: Keeps the same row of two databases from getting the same derived message id.
    salt: str
    #: The columns in a row's digest. They outlast a change of mapping, or every row would look new.
    digested: list[str]
    served: bool
    #: The table's columns in order, and its place in the file.
    columns: list[str]
    root_page: int = 0
    #: BabelQueue rows up to this id go by their envelope's id. None stands for the table's last.
    envelope_ids_through: int | None = 0
    change: Change = Change.NONE

    @property
    def first_cursor(self) -> int:
        return START if self.mapping.start_after is None else self.mapping.start_after


def served(conn: apsw.Connection) -> list[tuple[Mapping, Path]]:
    """The sources of the last run, each with its database. It reads a file of any format."""
    sql = "SELECT mapping, database FROM main.relay_sources WHERE served ORDER BY id"
    rows = conn.execute(sql) if conn.table_exists("main", "relay_sources") else ()
    return [(msgspec.json.decode(text, type=Mapping), Path(os.fsdecode(db))) for text, db in rows]


def has(conn: apsw.Connection, name: str) -> bool:
    return bool(conn.execute("SELECT 1 FROM relay_sources WHERE name = ?", (name,)).get)


def find(conn: apsw.Connection, name: str) -> Registration | None:
    if not (row := has_part(conn, "sources") and conn.execute(_FIND, (name,)).get):
        return None
    number, mapping, database, salt, digested, served, columns, *rest = row
    what = msgspec.json.decode(mapping, type=Mapping), Path(os.fsdecode(database)), salt
    digested, columns = json.loads(digested), json.loads(columns)
    return Registration(number, *what, digested, bool(served), columns, *rest)


def fitted(conn: apsw.Connection, projection: Projection) -> Registration:
    """The registration as it would be with this mapping, and the table as it is."""
    mapping, table = projection.mapping, projection.table
    columns = [column.name for column in table.columns]
    if (known := find(conn, mapping.name)) is None:
        new = Registration(0, mapping, Path(), "", projection.stable, False, columns)
        return replace(new, root_page=table.root_page, change=Change.NEW)
    had = known.mapping
    if had.table.lower() != mapping.table.lower() or had.has_cursor != mapping.has_cursor:
        raise ConfigError(
            f"source {mapping.name} was for table {had.table}"
            f" {'with' if had.has_cursor else 'without'} a cursor, and what is remembered of it"
            " would not fit; give this source another name"
        )
    renamed = _renames(known.columns, columns, is_rebuilt=known.root_page != table.root_page)
    digested = [renamed.get(name, name) for name in known.digested]
    change = Change.NONE if digested == known.digested else Change.RENAMED
    if not all(map(table.has, digested)) or projection.unstable.intersection(digested):
        digested, change = projection.stable, Change.NARROWED
    if known.root_page != table.root_page:
        change |= Change.REBUILT
    shape: dict[str, Any] = {"columns": columns, "root_page": table.root_page}
    if known.envelope_ids_through is None:
        last = conn.execute(f"SELECT max({projection.id}) FROM {table.sql} AS t").get
        shape["envelope_ids_through"] = last or 0
    return replace(known, mapping=mapping, digested=digested, change=change, **shape)


def _renames(before: list[str], after: list[str], *, is_rebuilt: bool) -> dict[str, str]:
    """A renamed column keeps its place among the others, and may take a name that another had.

    Only a rebuild can reorder columns, so after one a known name still means the same column.
    """
    return {
        old: new
        for edit, start, end, new_start, new_end in SequenceMatcher(a=before, b=after).get_opcodes()
        if edit == "replace"
        for old, new in zip(before[start:end], after[new_start:new_end], strict=False)
        if not is_rebuilt or (old not in after and new not in before)
    }


def register(conn: apsw.Connection, new: Registration, database: Path, *, served: bool) -> None:
    values: dict[str, Any] = {
        "name": new.mapping.name,
        "mapping": msgspec.json.encode(new.mapping).decode(),
        "database": os.fsencode(database),
        "served": served,
        "digested": json.dumps(new.digested),
        "cursor": new.first_cursor,
        "columns": json.dumps(new.columns),
        "root_page": new.root_page,
        "envelope_ids_through": new.envelope_ids_through,
    }
    add_part(conn, "sources")
    conn.execute(_REGISTER, values)


def serve_only(conn: apsw.Connection, names: list[str]) -> None:
    """The others keep their state, in case they return."""
    if {mapping.name for mapping, _ in served(conn)} != set(names):
        sql = "UPDATE relay_sources SET served = name IN (SELECT value FROM json_each(?))"
        conn.execute(sql, (json.dumps(names),))
