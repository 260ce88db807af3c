"""A foreign row as a message: one SQL expression for each producer column of `relay_outbox`."""

import re
from contextlib import suppress
from string import Formatter
from typing import Any

import apsw

from relay.errors import ConfigError, InvalidMessage, NotFound
from relay.outbox.row import HUGE_BYTES
from relay.outbox.subjects import MAX_SUBJECT_BYTES, check_subject
from relay.outbox.wire import MAX_BODY_BYTES
from relay.schema.ddl import literal, quoted
from relay.schema.table import Column, Table
from relay.sources import times
from relay.sources.mapping import Mapping, Spelling, TimeFormat

#: The token for a NULL or empty value in a subject.
NO_VALUE = "_"

_MOST_JSON_COLUMNS = 400
_UUID_PARTS = ((1, 4), (5, 2), (7, 2), (9, 2), (11, 6))

_WRITE_TIME: dict[TimeFormat, str] = {
    "unix_ms": "({ms})",
    "unix": "({ms}) / 1000",
    "text": "strftime('%Y-%m-%d %H:%M:%S', ({ms}) / 1000, 'unixepoch')",
    "iso": "strftime('%Y-%m-%dT%H:%M:%fZ', ({ms}) / 1000.0, 'unixepoch')",
}

_SPEAKS_OF_EVENTS = re.compile(
    r"(?i)event|outbox|message|payload|topic|frame|queue|journal|audit|history|(?<![a-z])logs?\b"
)
# Narrower, since a ticket has an `event_id`, and a comment has a `message`.
_COLUMN_OF_AN_EVENT = re.compile(r"(?i)event_?(type|name|data)|payload.*|originator_version")
_COLUMN_OF_A_THING = re.compile(r"(?i)(last_?|date_?)?(updated|modified)(_?(at|on)(_ms)?)?")

_CONSTANT = re.compile(r"(?ai)null|true|false|-?\d+(\.\d+)?|'[^']*'")

_TABLES = """
SELECT name FROM pragma_table_list
WHERE schema = ? AND type = 'table' AND name NOT GLOB 'sqlite_*' AND name NOT GLOB 'relay_*'
ORDER BY name
"""


class SourceTable(Table):
    """What a source needs to know of the application's table."""

    def __init__(self, conn: apsw.Connection, schema: str, name: str) -> None:
        self._conn = conn
        with suppress(NotFound):
            super().__init__(conn, name, schema)
            if self.kind == "table" and not self.name.startswith("sqlite_"):
                return
        others = ", ".join(other for (other,) in conn.execute(_TABLES, (schema,)))
        raise ConfigError(f"the database has no table {name!r}; its tables are: {others or 'none'}")

    def defaults_as_json(self) -> bytes:
        """What each column would hold in the rows that were there when it was added."""
        known = [c for c in self.columns if _CONSTANT.fullmatch(c.default or "NULL")]
        pairs = ", ".join(f"({literal(c.name)}, {c.default or 'NULL'})" for c in known)
        sql = f"SELECT CAST(json_group_object(column1, column2) AS BLOB) FROM (VALUES {pairs})"
        return bytes(self._conn.execute(sql).get) if known else b"{}"

    def touched_by_updating(self, columns: list[Column]) -> set[str]:
        """The columns that triggers set when those are written, such as an `updated_at`."""
        touched = set()

        def watch(action: int, table: Any, column: Any, _schema: Any, trigger: Any) -> int:
            if action == apsw.SQLITE_UPDATE and table == self.name and trigger:
                touched.add(column)
            return apsw.SQLITE_OK

        # Compiling the statement is enough. If that fails, the first real write says why.
        changes = ", ".join(f"{quoted(column.name)} = NULL" for column in columns)
        self._conn.authorizer = watch
        try:
            with suppress(apsw.SQLError):
                explain = f"EXPLAIN UPDATE {self.sql} SET {changes}"
                self._conn.execute(explain, can_cache=False).fetchall()
        finally:
            self._conn.authorizer = None
        return touched | {column.name for column in self.columns if column.is_generated}


class Projection:
    """Making one checks every name in the mapping against the table."""

    def __init__(self, table: SourceTable, mapping: Mapping) -> None:
        self.table = table
        self.mapping = mapping
        self._written = [table.column(name) for name in mapping.written_columns]
        self._excluded = [table.column(name) for name in mapping.excluded_columns]
        self._read: set[str] = set()
        rowid = next((f"t.{name}" for name in table.rowid_names), None)
        self.id = self._order(rowid)
        self.is_by_rowid = self.id == rowid
        #: Whether rows have a primary key other than their id, which may then move.
        self.is_keyed_apart = self.is_by_rowid and bool(table.key)
        #: For each status, the values that the table has for it.
        self.spellings = self._spellings()
        #: By the name that each has in `relay_outbox`. The message id is NULL where none is given.
        self.message = {
            "subject": self._subject(),
            "body": self._use(mapping.body) if mapping.body else self._row_as_json(),
            "key": _as_text(self._use(mapping.key)),
            "headers": self._use(mapping.headers),
            "message_id": _as_message_id(self._use(mapping.message_id)),
            "created_at_ms": self.read_time(mapping.created_at),
            "deliver_at_ms": self.read_time(mapping.deliver_at, must_be_known=True),
        }
        self._use(mapping.created_at)
        if mapping.preset == "babelqueue":
            self.message["headers"] = f"relay_envelope_headers({self._envelope})"
        plain = {"NULL", *(column.sql for column in table.columns), self.message["key"]}
        #: The parts of a message that take a function or JSON. A derived id is one.
        self.computed = {"message_id"} | {n for n, sql in self.message.items() if sql not in plain}
        if both := [column.name for column in self._written if column.name in self._read]:
            raise ConfigError(
                f"source {mapping.name} both sends and writes {both[0]}; map it to one purpose"
            )
        keys = {column.name for column in table.key}
        touched = set() if mapping.has_cursor else table.touched_by_updating(self._written)
        #: The columns that may change while a row stays the same.
        self.unstable = touched | ({column.name for column in self._excluded} - keys)
        #: The columns that tell one row from another, and stay the same between its tries.
        self.stable = sorted({*keys, *self._read} - self.unstable)

    @property
    def _envelope(self) -> str:
        body = self.message["body"]
        return f"iif(octet_length({body}) <= {HUGE_BYTES}, CAST({body} AS BLOB), NULL)"

    def use_envelope_ids(self, through: int) -> None:
        """For the BabelQueue rows that the broker may have under those ids."""
        queue = f"CAST(substr({self.message['subject']}, -9) AS BLOB)"
        given = f"relay_envelope_id({self._envelope}, {queue})"
        self.message["message_id"] = f"iif({self.id} <= {through}, {given}, NULL)"

    @property
    def looks_like_business(self) -> bool:
        """Whether its rows seem to be things, which change, rather than a record of events."""
        names = [column.name for column in self.table.columns if column not in self._excluded]
        has_events = any(map(_COLUMN_OF_AN_EVENT.fullmatch, names))
        is_updated = any(map(_COLUMN_OF_A_THING.fullmatch, names))
        is_named_so = _SPEAKS_OF_EVENTS.search(self.table.name) and not is_updated
        is_bare = self.mapping.has_cursor and not (self.mapping.body or self.mapping.message_id)
        return is_bare and not (has_events or is_named_so)

    def _use(self, name: str | None) -> str:
        if name is None:
            return "NULL"
        column = self.table.column(name)
        self._read.add(column.name)
        return column.sql

    def _order(self, rowid: str | None) -> str:
        """The integer that orders the rows: their key if it is one, or else their rowid."""
        table = self.table
        key = table.key[0] if len(table.key) == 1 and table.key[0].is_integer else None
        named = table.column(self.mapping.id) if self.mapping.id else key
        if named is not None:
            self._use(named.name)
        if key is not None and named == key:
            return key.sql
        if rowid is None:
            raise ConfigError(
                f"table {table.name} has neither an integer primary key nor rowids, so its rows"
                " have no order; publish its changes with `relay capture`"
            )
        if key is not None and self.mapping.has_cursor:
            raise ConfigError(
                f"source {self.mapping.name} needs its id to be the integer primary key;"
                f" give id = {key.name!r}, or leave it out"
            )
        return rowid

    def _spellings(self) -> dict[str, list[Spelling]]:
        mapping = self.mapping
        numeric = mapping.status and self.table.column(mapping.status).is_integer
        usual: tuple[Spelling, Spelling] = (0, 1) if numeric else ("pending", "published")
        pending = usual[0] if mapping.pending in (None, []) else mapping.pending
        assert pending is not None
        found = {
            "pending": pending if isinstance(pending, list) else [pending],
            "published": [usual[1] if mapping.published is None else mapping.published],
            "dead": [] if mapping.dead is None else [mapping.dead],
            "discarded": [] if mapping.discarded is None else [mapping.discarded],
        }
        values = [literal(value).strip("'") for values in found.values() for value in values]
        if len(set(values)) < len(values):
            raise ConfigError(f"source {mapping.name} spells two statuses alike; give each its own")
        return found

    def _subject(self) -> str:
        mapping = self.mapping
        text = mapping.subject or ""
        if mapping.subject and (self.table.has(text) or not re.search("[.{]", text)):
            try:
                return self._use(text)
            except ConfigError as error:
                raise ConfigError(f"{error} (a fixed subject goes in subject_constant)") from None
        try:
            constant = mapping.subject_constant or "", None, "", None
            parts = list(Formatter().parse(text)) or [constant]
            check_subject("".join(fixed + "x" * (name is not None) for fixed, name, *_ in parts))
        except (ValueError, InvalidMessage) as error:
            raise ConfigError(f"source {mapping.name} has a bad subject: {error}") from None
        return " || ".join(
            literal(fixed) + ("" if name is None else f" || {_as_token(self._use(name))}")
            for fixed, name, *_ in parts
        )

    def _row_as_json(self) -> str:
        left_out = [*self._written, *self._excluded]
        columns = [column for column in self.table.columns if column not in left_out]
        if len(columns) > _MOST_JSON_COLUMNS:
            raise ConfigError(
                f"table {self.table.name} has over {_MOST_JSON_COLUMNS} columns; name one as body"
            )
        pairs = ", ".join(f"{literal(c.name)}, {_as_json(self._use(c.name))}" for c in columns)
        size = " + ".join(f"coalesce(octet_length({c.sql}), 0)" for c in columns) or "0"
        # Zeros take no memory, and their size is enough to make the row dead.
        return f"iif({size} > {MAX_BODY_BYTES}, zeroblob({size}), json_object({pairs}))"

    def read_time(self, name: str | None, *, must_be_known: bool = False) -> str:
        if name is None:
            return "NULL"
        column = self.table.column(name)
        if self.table.name == "relay_outbox":
            return column.sql
        return times.reading(column.sql, literal(column.name), must_be_known=must_be_known)

    def write_time(self, name: str, unix_ms: str) -> str:
        column = self.table.column(name)
        usual: TimeFormat = "unix" if re.search("INT|REAL|FLOA|DOUB", column.type) else "text"
        if column.name.lower().endswith("_ms"):
            usual = "unix_ms"
        return _WRITE_TIME[self.mapping.time_format or usual].format(ms=unix_ms)

    def material(self, salt: str, names: list[str]) -> str:
        """The bytes from which a row's digest is made. A huge value counts by its size alone."""
        # Rows that are alike in every column are still so many messages.
        # A key that is no integer can be NULL in several.
        keyless = " OR ".join(f"{column.sql} IS NULL" for column in self.table.key) or "true"
        parts = [
            literal(salt),
            f"iif({keyless}, {self.id} || ':', '')" if self.is_by_rowid else "''",
        ]
        for value in (self.table.column(name).sql for name in names):
            size = f"octet_length({value})"
            content = f"iif({size} > {HUGE_BYTES}, '', CAST({value} AS BLOB))"
            parts.append(f"coalesce({size} || ':' || {content}, '-')")
        return f"CAST(concat({', '.join(parts)}) AS BLOB)"


def _as_json(value: str) -> str:
    is_other_blob = f"typeof({value}) = 'blob' AND length({value}) <> 16"
    return f"iif({is_other_blob}, lower(hex({value})), {_as_text(value)})"


def _as_text(value: str) -> str:
    """The value, but a BLOB of 16 bytes as the text of a UUID."""
    uuid = " || '-' || ".join(f"hex(substr({value}, {at}, {size}))" for at, size in _UUID_PARTS)
    return f"iif(typeof({value}) = 'blob' AND length({value}) = 16, lower({uuid}), {value})"


def _as_message_id(value: str) -> str:
    return value if value == "NULL" else f"nullif(CAST({_as_text(value)} AS TEXT), '')"


def _as_token(value: str) -> str:
    # One that is too long is cut to a length that still makes the row dead.
    text = f"substr(CAST({_as_json(value)} AS BLOB), 1, {MAX_SUBJECT_BYTES + 1})"
    return f"iif(octet_length({value}) > 0, relay_token({text}), '{NO_VALUE}')"
