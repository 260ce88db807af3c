"""The named pieces of SQL that differ from one foreign table to the next.

The statements of this package are written whole, with `{name}` where such a piece goes. In each,
`t` is the table, and `n` is a row's state row in `relay_source_rows`.
"""

from relay.outbox.view import IN_IDS, STATUSES
from relay.schema.ddl import literal
from relay.schema.table import Column
from relay.sources.projection import Projection
from relay.sources.registry import Registration

#: The characters of a digest. A derived message id starts with one.
DIGEST_CHARS = 32

# A primary key as the id of a state row: a JSON array, which has text and BLOBs in hex.
_KEY_PART = """CASE typeof({column}) WHEN 'text' THEN 't' || hex({column})
    WHEN 'blob' THEN 'b' || hex({column}) WHEN 'null' THEN 'n' || {id} ELSE {column} END"""
_IS_KEY_PART = """{column} IS CASE substr({part}, 1, 1)
    WHEN 't' THEN CAST(unhex(substr({part}, 2)) AS TEXT) WHEN 'b' THEN unhex(substr({part}, 2))
    WHEN 'n' THEN NULL ELSE {part} END"""


class Terms(dict[str, str]):
    def __init__(self, projection: Projection, registration: Registration) -> None:
        material = projection.material(registration.salt, registration.digested)
        super().__init__(
            source=str(registration.number),
            table=f"{projection.table.sql} AS t",
            id=projection.id,
            in_ids=IN_IDS,
            material=material,
            digest=f"relay_digest({material})",
            state_id=projection.id,
            **{f"says_{status}": _says(projection, status) for status in STATUSES},
        )
        self.define(
            its_state="n.source = {source} AND n.id = {id}",
            its_row="{its_state}",
            last_id="(SELECT max({id}) FROM {table} WHERE {id} <= 9e18)",
        )

    def define(self, **templates: str) -> None:
        """Each may use those before it."""
        for name, template in templates.items():
            self[name] = self.fill(template)

    def fill(self, template: str, **more: str) -> str:
        return template.format_map(self | more if more else self)

    def select(self, columns: dict[str, str], rest: str) -> str:
        """The columns are finished SQL, and the rest is a template."""
        named = ", ".join(f"{sql} AS {name}" for name, sql in columns.items())
        return f"SELECT {named} {self.fill(rest)}"

    def keep_state_by(self, key: list[Column]) -> None:
        """Find state rows by the primary key, which stays when a rebuild moves the rowids."""
        parts = [self.fill(_KEY_PART, column=column.sql) for column in key]
        found = [
            self.fill(_IS_KEY_PART, column=column.sql, part=f"(n.id ->> {place})")
            for place, column in enumerate(key)
        ]
        self.update(state_id=f"json_array({', '.join(parts)})", has_key=" AND ".join(found))
        self.define(
            its_state="n.source = {source} AND n.id = {state_id}",
            its_row="{its_state} AND {has_key}",
        )


def _says(projection: Projection, status: str) -> str:
    """Whether the table itself gives a row that status. It is never NULL."""
    mapping, table = projection.mapping, projection.table
    if mapping.status:
        column = table.column(mapping.status)
        tests = " OR ".join(f"{column.sql} = {literal(v)}" for v in projection.spellings[status])
        if status == "pending" and column.may_be_left_null:
            return f"({column.sql} IS NULL OR {tests})"
        return f"({column.sql} IS NOT NULL AND ({tests}))" if tests else "0"
    if mapping.published_at and status in ("pending", "published"):
        test = "IS NULL" if status == "pending" else "IS NOT NULL"
        return f"({table.column(mapping.published_at).sql} {test})"
    return "1" if status == "pending" else "0"
