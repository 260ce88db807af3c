"""The sources that a database or a state file was last told of."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import apsw
import msgspec

from relay.errors import ConfigError
from relay.outbox.foreign.mapping import Mapping
from relay.outbox.foreign.projection import Projection
from relay.outbox.source import START

_REGISTER = """
INSERT INTO relay_sources (name, mapping, database, salt, digested, cursor)
VALUES (:name, :mapping, :database, lower(hex(randomblob(8))), :digested, :cursor)
ON CONFLICT (name) DO UPDATE
SET mapping = :mapping, database = :database, digested = :digested, served = 1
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


def is_current(known: Registration | None, projection: Projection, database: Path) -> bool:
    return (
        known is not None
        and (known.mapping, known.database, known.served) == (projection.mapping, database, True)
        and all(map(projection.table.has, known.digested))
    )


def register(conn: apsw.Connection, projection: Projection, database: Path) -> bool:
    """Record the mapping. Says whether rows have other digests from now on, or their first."""
    mapping = projection.mapping
    known = registrations(conn).get(mapping.name)
    if known and (
        known.mapping.table.lower() != mapping.table.lower()
        or known.mapping.has_cursor != mapping.has_cursor
    ):
        raise ConfigError(
            f"source {mapping.name} was for table {known.mapping.table}"
            f" {'with' if known.mapping.has_cursor else 'without'} a cursor, and what is"
            " remembered of it would not fit; give this source another name"
        )
    keeps_digests = known is not None and all(map(projection.table.has, known.digested))
    values = {
        "name": mapping.name,
        "mapping": msgspec.json.encode(mapping).decode(),
        "database": os.fsencode(database),
        "digested": json.dumps(known.digested if known and keeps_digests else [*projection.read]),
        "cursor": START if mapping.start_after is None else mapping.start_after,
    }
    conn.execute(_REGISTER, values)
    return not keeps_digests


def retire(conn: apsw.Connection, name: str) -> None:
    """Serve it no more, and keep its state in case it returns."""
    conn.execute("UPDATE relay_sources SET served = 0 WHERE name = ?", (name,))
