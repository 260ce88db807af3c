"""The sources that a database or a state file was last told of."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import apsw
import msgspec

from relay.errors import ConfigError
from relay.outbox.foreign.mapping import Mapping
from relay.outbox.foreign.projection import Projection
from relay.outbox.view import START

_REGISTER = """
INSERT INTO relay_sources (name, mapping, database, served, salt, digested, cursor)
VALUES (:name, :mapping, :database, :served, lower(hex(randomblob(8))), :digested, :cursor)
ON CONFLICT (name) DO UPDATE
SET mapping = :mapping, database = :database, digested = :digested, served = :served
"""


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

    @property
    def first_cursor(self) -> int:
        return START if self.mapping.start_after is None else self.mapping.start_after

    def is_current(self, projection: Projection, database: Path) -> bool:
        return self.served and self.database == database and self == fitted(self, projection)


def registrations(conn: apsw.Connection) -> dict[str, Registration]:
    sql = (
        "SELECT name, id, mapping, database, salt, digested, served FROM relay_sources ORDER BY id"
    )
    return {
        name: Registration(
            number,
            msgspec.json.decode(mapping, type=Mapping),
            Path(os.fsdecode(database)),
            salt,
            json.loads(digested),
            bool(served),
        )
        for name, number, mapping, database, salt, digested, served in conn.execute(sql)
    }


def served(conn: apsw.Connection) -> list[Registration]:
    return [known for known in registrations(conn).values() if known.served]


def fitted(known: Registration | None, projection: Projection) -> Registration:
    """The registration as it would be with this mapping."""
    mapping = projection.mapping
    if known is None:
        return Registration(0, mapping, Path(), "", projection.stable, served=False)
    had = known.mapping
    if had.table.lower() != mapping.table.lower() or had.has_cursor != mapping.has_cursor:
        raise ConfigError(
            f"source {mapping.name} was for table {had.table}"
            f" {'with' if had.has_cursor else 'without'} a cursor, and what is remembered of it"
            " would not fit; give this source another name"
        )
    still_fit = all(map(projection.table.has, known.digested))
    still_fit = still_fit and not projection.touched & set(known.digested)
    digested = known.digested if still_fit else projection.stable
    return replace(known, mapping=mapping, digested=digested)


def register(conn: apsw.Connection, projection: Projection, database: Path, served: bool) -> bool:
    """Record the mapping. Says whether rows have other digests from now on, or their first."""
    known = registrations(conn).get(projection.mapping.name)
    new = fitted(known, projection)
    values: dict[str, Any] = {
        "name": new.mapping.name,
        "mapping": msgspec.json.encode(new.mapping).decode(),
        "database": os.fsencode(database),
        "served": served,
        "digested": json.dumps(new.digested),
        "cursor": new.first_cursor,
    }
    conn.execute(_REGISTER, values)
    return known is None or known.digested != new.digested


def retire(conn: apsw.Connection, name: str) -> None:
    """Serve it no more, and keep its state in case it returns."""
    conn.execute("UPDATE relay_sources SET served = 0 WHERE name = ?", (name,))
