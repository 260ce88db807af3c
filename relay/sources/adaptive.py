"""A foreign source for as long as its database is open, while the application alters its table."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import apsw

from relay.errors import ConfigError
from relay.files.ranges import has_writer
from relay.outbox.own import OwnTable
from relay.outbox.row import Ack, Failure
from relay.outbox.source import Expiry, Outbox, Write
from relay.sources import registry
from relay.sources.base import ForeignSource
from relay.sources.followed import FollowedTable
from relay.sources.mapping import Mapping
from relay.sources.marked import MarkedTable, key_state_rows
from relay.sources.projection import Projection, SourceTable
from relay.sqlite.steps import Plan, run_steps
from relay.sqlite.transaction import snapshot, transaction

_DEFINITIONS = """
SELECT CAST(group_concat(rootpage || sql) AS BLOB) FROM {schema}.sqlite_master
WHERE tbl_name = ? COLLATE NOCASE
"""


class _Stopped(Outbox):
    """Stands in for a table that its mapping does not fit: it has no rows, and takes no writes."""

    rows = dead = f"{OwnTable.rows} WHERE false"
    pending = (rows,)
    top = "SELECT NULL"

    def __init__(self, cause: str) -> None:
        self.stopped = cause

    def prepare(self, acks: list[Ack], failures: list[Failure]) -> list[Write]:
        return [lambda _: None]

    def next_id(self, conn: apsw.Connection) -> None:
        return None

    def retry(self, conn: apsw.Connection, ids: list[int]) -> None:
        raise ConfigError(f"the source is stopped: {self.stopped}")

    discard = resend = forget_places = retry

    def expired(self, conn: apsw.Connection, expiry: Expiry, after: int) -> tuple[list[int], None]:
        return [], None

    def remove(self, conn: apsw.Connection, ids: list[int], expiry: Expiry) -> int:
        return 0


class _Fit(NamedTuple):
    source: Outbox
    #: The table's entries in the schema, when the source was made.
    definitions: object
    #: Whether `relay_sources` has what the source's SQL assumes.
    is_registered: bool


def _handed_on(method: str) -> Any:
    return property(attrgetter(f"_fit.source.{method}"))


class AdaptiveSource(Outbox):
    """It hands each call to a source that was made for the table's present definition."""

    with_status = _handed_on("with_status")
    next_id = _handed_on("next_id")
    retry = _handed_on("retry")
    discard = _handed_on("discard")
    resend = _handed_on("resend")
    forget_places = _handed_on("forget_places")
    expired = _handed_on("expired")
    row_ids = _handed_on("row_ids")
    remove = _handed_on("remove")
    warnings = _handed_on("warnings")
    deletable_through = _handed_on("deletable_through")

    def __init__(self, conn: apsw.Connection, schema: str, mapping: Mapping, db: Path) -> None:
        self.name, self.tables = mapping.name, (mapping.table,)
        self.schemas = tuple({"main", schema})
        self._schema, self._mapping, self._db = schema, mapping, db
        self._version: object = None
        with _one_snapshot(conn):
            known = registry.find(conn, self.name)
            # A mapping that has never worked is a mistake in the config, and raises.
            if known is None or known.mapping != mapping:
                self._projection(conn)
            self._adopt(self._fit_to(conn))

    def _projection(self, conn: apsw.Connection) -> Projection:
        return Projection(SourceTable(conn, self._schema, self._mapping.table), self._mapping)

    def _definitions(self, conn: apsw.Connection) -> object:
        """A value that changes when the table, an index or a trigger is altered or rebuilt."""
        return conn.execute(_DEFINITIONS.format(schema=self._schema), (self._mapping.table,)).get

    def _fit_to(self, conn: apsw.Connection) -> _Fit:
        found, known = self._definitions(conn), registry.find(conn, self.name)
        try:
            projection = self._projection(conn)
        except ConfigError as error:
            remedy = "mend the table, or change the source's config and restart the relay"
            return _Fit(_Stopped(f"{error}; {remedy}"), found, is_registered=True)
        fitted = registry.fitted(conn, projection)
        if fitted.envelope_ids_through:
            projection.use_envelope_ids(through=fitted.envelope_ids_through)
        kind = FollowedTable if self._mapping.has_cursor else MarkedTable
        return _Fit(kind(conn, projection, fitted), found, is_registered=fitted == known)

    def _adopt(self, fit: _Fit) -> None:
        self._fit, source = fit, fit.source
        self.rows, self.pending, self.dead = source.rows, source.pending, source.dead
        self.top, self.stride, self.stopped = source.top, source.stride, source.stopped
        self.pages, self.computed, self.timetable = source.pages, source.computed, source.timetable
        self.defaults = source.defaults

    def refit(self, conn: apsw.Connection) -> object:
        with _one_snapshot(conn):
            version = conn.execute(f"PRAGMA {self._schema}.schema_version").get
            if (
                not self._fit.is_registered
                or (version != self._version and self._definitions(conn) != self._fit.definitions)
                # A test suite's cleaner empties the relay's tables.
                or not (self.stopped or registry.has(conn, self.name))
            ):
                self._adopt(self._fit_to(conn))
            self._version = version
        return version

    def register(self, conn: apsw.Connection, *, serving: bool) -> None:
        """Record the mapping. Only the relay that serves a table may replace one."""
        if self.stopped:
            return
        known, projection = registry.find(conn, self.name), self._projection(conn)
        is_ours = known and known.served and known.database == self._db
        if not known or (serving and not (is_ours and known == registry.fitted(conn, projection))):
            with transaction(conn):
                self._register(conn, served=serving)
        if serving and projection.is_keyed_apart and not self._mapping.has_cursor:
            registration = registry.fitted(conn, projection)
            sum(run_steps(conn, key_state_rows(conn, projection, registration)))

    def _register(self, conn: apsw.Connection, *, served: bool) -> Outbox:
        fitted = registry.fitted(conn, self._projection(conn))
        registry.register(conn, fitted, self._db, served=served)
        source = self._fit_to(conn).source
        assert isinstance(source, ForeignSource)
        source.carry_over(conn, fitted.change)
        return source

    def is_continuous(self, conn: apsw.Connection) -> bool:
        with _one_snapshot(conn):
            self.refit(conn)
            return self._fit.is_registered and self._fit.source.is_continuous(conn)

    def rewind(self, conn: apsw.Connection) -> str | None:
        """It registers too, because only here are no outcomes waiting that have old digests."""
        if self._fit_to(conn).source.stopped:
            return None
        return self._register(conn, served=True).rewind(conn)

    def prepare(self, acks: list[Ack], failures: list[Failure]) -> list[Write]:
        fit = self._fit
        writes = fit.source.prepare(acks, failures)

        def write(place: int, conn: apsw.Connection) -> None:
            nonlocal fit, writes
            if self._definitions(conn) != fit.definitions:
                # A later write only adds to the first, and may be lost just as in a crash.
                if place > 0:
                    return
                fit = self._fit_to(conn)
                writes = fit.source.prepare(acks, failures)
            if place < len(writes):
                writes[place](conn)

        return [partial(write, place) for place in range(len(writes))]

    def recover(self, conn: apsw.Connection) -> Plan:
        return self._fit.source.recover(conn)

    def has_writer(self, conn: apsw.Connection) -> bool:
        return has_writer(conn.db_filename(self._schema))


def _one_snapshot(conn: apsw.Connection) -> AbstractContextManager[None]:
    return nullcontext() if conn.in_transaction else snapshot(conn)
