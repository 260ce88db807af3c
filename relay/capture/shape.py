"""What capture needs to know of a table: its key, and how its rows can displace one another."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from relay.errors import InvalidArgument
from relay.schema.ddl import fold, literal, quoted, unquoted
from relay.schema.schema import expected
from relay.schema.table import Column, Index, Table
from relay.sqlite.handle import Handle

_KINDS = {
    "view": "a view, which has no rows of its own; capture the tables that it reads",
    "virtual": "a virtual table, which cannot have triggers; capture the table that feeds it",
    "shadow": "part of a virtual table; capture the table that feeds that one",
}


class Term(NamedTuple):
    """One part of an index, as SQL that a trigger can use."""

    #: None for an expression.
    column: str | None
    sql: str
    collation: str = "BINARY"
    descends: bool = False


class Unique(NamedTuple):
    terms: tuple[Term, ...]
    #: The condition of a partial index, as SQL.
    where: str = ""
    #: Every column that its terms and its condition use.
    columns: Sequence[Column] = ()
    #: Whether the condition uses the rowid, which a row has only once it is inserted.
    where_uses_rowid: bool = False


class Shape:
    def __init__(self, db: Handle, name: str) -> None:
        """Raises the reason if the table cannot be captured."""
        if fold(name) in expected() or fold(name).startswith(("relay_capture_", "sqlite_")):
            raise InvalidArgument(
                f"{name} belongs to SQLite or the relay; name a table of your own"
            )
        table = self.table = Table(db, name)
        if table.kind in _KINDS:
            raise InvalidArgument(f"{table.name} is {_KINDS[table.kind]}")
        if not table.key:
            raise InvalidArgument(
                f"{table.name} has no primary key, so its events could not say which row changed;"
                " give it one, since a rowid alone can change in a VACUUM"
            )
        self.sql = quoted(table.name)
        first, rowids = table.key[0].name, table.rowid_names
        self._rowids = rowids if table.key_index else [*rowids, fold(first)]
        #: The ways in which a row can collide with one whose key is not exactly its own.
        self.uniques = [self._unique(index) for index in table.indexes if index.is_unique]
        self.key: tuple[Term, ...] = (Term(first, quoted(first)),)
        if table.key_index:
            self.key = self._unique(table.key_index).terms
            # A statement can still give a rowid, and displace by it.
            self.uniques += [Unique((Term(rowid, rowid),)) for rowid in rowids[:1]]
        self.key_names = tuple(str(term.column) for term in self.key)

    def _unique(self, index: Index) -> Unique:
        names = {*map(fold, self.table.names), *self._rowids}
        terms = tuple(
            Term(term.column, _portable(term.tokens, names), term.collation, term.descends)
            for term in index.terms
        )
        used = [*(token for term in index.terms for token in term.tokens), *index.where]
        uses_rowid = any(fold(unquoted(token)) in self._rowids for token in index.where)
        return Unique(
            terms, _portable(index.where, names), self.table.mentioned_in(used), uses_rowid
        )


def _portable(tokens: Sequence[str], names: Collection[str]) -> str:
    """An expression with no table's name, and no text in double quotes, which drivers refuse."""
    words = []
    for before, token, after in zip(["", *tokens], tokens, [*tokens[1:], ""], strict=False):
        if "." not in (token, after):
            is_name = fold(unquoted(token)) in names or after == "("
            is_name |= fold(before) in ("collate", "as")
            words.append(literal(unquoted(token)) if token[0] == '"' and not is_name else token)
    return " ".join(words)
