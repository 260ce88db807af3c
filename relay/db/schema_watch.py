"""Telling DDL that touches the relay's work from the application's other DDL."""

from collections.abc import Iterable

import apsw

from relay.db.schema import object_names

# A table that is rebuilt under its old definition has another root page.
_DEFINITIONS = """
SELECT lower(tbl_name), name, rootpage, sql FROM {schema}.sqlite_master ORDER BY 1, 2
"""


class SchemaWatch:
    def __init__(self, conn: apsw.Connection) -> None:
        self._conn = conn
        self._schemas = [name for name in conn.db_names() if name != "temp"]
        self._pragmas = [f"PRAGMA {schema}.schema_version" for schema in self._schemas]
        self._versions: list[int] = []
        self._ours = 0
        self._by_table: dict[str, int] = {}

    def check(self, tables: Iterable[str] = ()) -> object:
        """A value that changes when the relay's tables or those named are altered or rebuilt.

        Their indexes and triggers count too. It costs one pragma for each file until somebody runs
        DDL. Call it in the snapshot that reads the rows, so that it speaks for those rows.
        """
        versions = [self._conn.execute(pragma).get for pragma in self._pragmas]
        if versions != self._versions:
            self._read()
            self._versions = versions
        return self._ours, *(self._by_table.get(table.lower()) for table in tables)

    def _read(self) -> None:
        digests: dict[str, int] = {}
        for schema in self._schemas:
            for table, *definition in self._conn.execute(_DEFINITIONS.format(schema=schema)):
                digests[table] = hash((digests.get(table, 0), *definition))
        self._ours = hash(tuple(digests.pop(name, 0) for name in sorted(object_names())))
        self._by_table = digests
