"""Comparing the relay's tables, indexes and triggers with what `relay schema` prints.

Migration tools dump a schema and load it again, and some lose parts of it on the way. Another
spelling is no drift, nor is an object or a column of the user's own, nor an unused part.
"""

from collections.abc import Iterator
from contextlib import closing, nullcontext
from functools import cache
from typing import Any, NamedTuple

import apsw

from relay.problems import ALTERED, Command, Problem
from relay.schema import ddl
from relay.schema.schema import Definition, definitions, expected, missing, pristine, require_format
from relay.schema.schema import Drifted as Drifted
from relay.schema.table import Column, Index, Table
from relay.sqlite.handle import Connection
from relay.sqlite.transaction import snapshot

#: Matches the id of every row, where a tool has taken the default of `message_id` for text.
LITERAL_ID = "lower(*(*random*))"
# Such rows outlast a default that is put right by hand. A backlog is too long to read at each
# start, so this looks at its two ends.
_END = """
SELECT message_id FROM (
    SELECT message_id FROM main.relay_outbox WHERE status = 'pending' ORDER BY id {} LIMIT 1000
) WHERE message_id GLOB ? LIMIT 1
"""

_ANY_PENDING = "SELECT 1 FROM main.relay_outbox WHERE status = 'pending' LIMIT 1"

_SAMPLES = 16
_CLOCKS_AGREE_MS = 5000


class Drift(NamedTuple):
    #: Of the table, index or trigger.
    name: str
    what: str
    #: Whether messages or records could come out wrong. The rest costs time, or a safeguard.
    harmful: bool = True

    def __str__(self) -> str:
        return f"{self.name} {self.what}"


#: A client that goes on after an error makes this table, with the rest of what it can.
MIXED = Drift("relay_execution_horizon", "shows that the SQL of format 1 was run on this file")


def find(conn: apsw.Connection) -> list[Drift]:
    """Every difference, the harmful first. It parses only what has been respelt."""
    ours, found = expected(), definitions(conn)
    drifts = [
        # A plain index holds nothing of its own, so the daemon can put it back.
        Drift(name, "is missing", harmful=not ours[name].sql.startswith("CREATE INDEX"))
        for name in sorted(missing(conn), key=list(ours).index)
    ]
    if MIXED.name in found:
        drifts.insert(0, MIXED)
    if respelt := [name for name, wanted in ours.items() if found.get(name, wanted) != wanted]:
        with closing(pristine()) as model:
            for name in respelt:
                drifts += _compare(name, model, ours[name], conn, found[name])
    if not any(drift.harmful for drift in drifts) and conn.execute(_ANY_PENDING).get:
        ends = (conn.execute(_END.format(way), (LITERAL_ID,)).get for way in ("ASC", "DESC"))
        if literal := next(filter(None, ends), None):
            drifts.append(Drift("relay_outbox", f"has pending rows with the id '{literal}'"))
    return sorted(drifts, key=lambda drift: not drift.harmful)


def problem(conn: apsw.Connection) -> Problem | None:
    """If there is harmful drift."""
    with nullcontext() if conn.in_transaction else snapshot(conn):
        harmful = [drift for drift in find(conn) if drift.harmful]
    if not harmful:
        return None
    more = f" (and {len(harmful) - 1} more)" if harmful[1:] else ""
    cause = f"the relay's schema was altered: {harmful[0]}{more}"
    return Problem(ALTERED, cause, "to repair it in place, run", Command("init"))


def require_sound(conn: apsw.Connection) -> None:
    require_format(conn)
    if found := problem(conn):
        raise found.error(Drifted, conn.filename)


def wrong_defaults(conn: Connection) -> dict[str, object]:
    """For each column of the outbox whose default has become a wrong constant, that value."""
    if "relay_outbox" not in definitions(conn):
        return {}
    ours, theirs = expected_columns("relay_outbox"), columns(conn, "relay_outbox")
    return {
        name: values.pop()
        for name in theirs.keys() & {"message_id", "status", "created_at_ms"}
        if len(values := set(_samples(theirs[name].default))) == 1
        and values != {None}
        and not acts_alike(ours[name].default, theirs[name].default)
    }


def columns(conn: Connection, table: str) -> dict[str, Column]:
    return {column.name.lower(): column for column in Table(conn, table).columns}


@cache
def expected_columns(table: str) -> dict[str, Column]:
    with closing(pristine()) as model:
        return columns(model, table)


def _samples(default: str | None) -> list[Any]:
    """What a default gives, several times over."""
    default = default or "NULL"
    with closing(apsw.Connection(":memory:")) as scratch:
        try:
            return [scratch.execute(f"SELECT {default}\n").get for _ in range(_SAMPLES)]
        except apsw.SQLError:
            # A word, bare or in double quotes, stands for its text.
            return [default.strip('"')] * _SAMPLES


def acts_alike(ours: str | None, theirs: str | None) -> bool:
    """Whether two defaults are both random, both the time, or the same value."""
    if ddl.tokens(ours or "") == ddl.tokens(theirs or ""):
        return True
    wanted, got = _samples(ours), _samples(theirs)
    if len(set(wanted)) == _SAMPLES:
        return len(set(got) - {None}) == _SAMPLES
    if "'now'" in ddl.words(ours or "") and isinstance(wanted[0], int):
        return isinstance(got[0], int | float) and abs(got[0] - wanted[0]) < _CLOCKS_AGREE_MS
    return str(wanted[0]) == str(got[0]).removesuffix(".0") or wanted[0] == got[0]


def _compare(
    name: str, model: apsw.Connection, ours: Definition, conn: apsw.Connection, theirs: Definition
) -> Iterator[Drift]:
    if (theirs.kind, theirs.table) != (ours.kind, ours.table):
        yield Drift(name, f"is not the {ours.kind} that it should be")
    elif ours.kind == "table":
        yield from _compare_columns(name, expected_columns(name), columns(conn, name))
        if lost := _keys(Table(model, name)) - _keys(Table(conn, name)):
            yield Drift(name, f"has lost its key on {min(lost)}")
        yield from _compare_safeguards(name, ours.sql, theirs.sql)
    elif ours.kind == "index":
        wanted, got = _index(model, ours.table, name), _index(conn, ours.table, name)
        unique = wanted.is_unique
        where, their_where = ddl.after("where", ours.sql), ddl.after("where", theirs.sql)
        if got.is_unique != unique:
            yield Drift(name, "is no longer unique" if unique else "has become unique")
        elif _terms(got) != _terms(wanted):
            yield Drift(name, "has other columns, or another order", harmful=unique)
        if where and not their_where:
            yield Drift(name, "has lost its WHERE", harmful=unique)
        elif where != their_where:
            yield Drift(name, "has another WHERE")
    elif ddl.after(name, ours.sql) != ddl.after(name, theirs.sql):
        yield Drift(name, "has been rewritten")


def _compare_columns(
    table: str, ours: dict[str, Column], theirs: dict[str, Column]
) -> Iterator[Drift]:
    for name, wanted in ours.items():
        if (got := theirs.get(name)) is None:
            yield Drift(table, f"has lost its column {name}")
            continue
        if not acts_alike(wanted.default, got.default):
            what = f"has {got.default or 'NULL'} as the default of {name}"
            is_for_speed = name in ("padding", "id_stamp")
            yield Drift(table, what, harmful=wanted.default is not None and not is_for_speed)
        if (got.affinity, got.collation) != (wanted.affinity, wanted.collation):
            yield Drift(table, f"has another type or collation for {name}")
        if got.not_null != wanted.not_null and not wanted.place_in_key:
            yield Drift(table, f"has {'gained' if got.not_null else 'lost'} NOT NULL on {name}")
        if wanted.autoincrement and not got.autoincrement:
            yield Drift(table, "has lost AUTOINCREMENT")
    # Producers name the outbox's columns. The library inserts into other tables by position.
    if [name for name in theirs if name in ours] != [name for name in ours if name in theirs]:
        yield Drift(table, "has its columns in another order", harmful=table != "relay_outbox")


def _index(conn: apsw.Connection, table: str, name: str) -> Index:
    return next(index for index in Table(conn, table).indexes if index.name.lower() == name)


def _terms(index: Index) -> list[tuple[str, str, bool]]:
    return [((term.column or "").lower(), term.collation, term.descends) for term in index.terms]


def _keys(table: Table) -> set[str]:
    """Its primary key and UNIQUE constraints, in words."""
    constraints = (index for index in table.indexes if index.origin != "c")
    keys = {", ".join(name for name, *_ in _terms(index)) for index in constraints}
    if not table.key_index:
        # A primary key with no index is the rowid, which SQLite fills in.
        keys |= {f"{column.name.lower()}, the rowid" for column in table.key}
    return keys


def _compare_safeguards(table: str, ours: str, theirs: str) -> Iterator[Drift]:
    if "strict" in set(ddl.words(ours)[-3:]).difference(ddl.words(theirs)[-3:]):
        yield Drift(table, "has lost STRICT", harmful=False)
    if ddl.checks(ours) - ddl.checks(theirs):
        yield Drift(table, "has lost a CHECK", harmful=False)
    # Without it, an insert of NULL fails in the application, which therefore knows.
    if lost := _replacing_null(ours) - _replacing_null(theirs):
        yield Drift(table, f"has lost ON CONFLICT REPLACE on {min(lost)}", harmful=False)


def _replacing_null(sql: str) -> set[str]:
    return {
        ddl.column_of(clause) or ""
        for clause in ddl.clauses(sql)
        if "null on conflict replace" in " ".join(ddl.words(clause))
    }
