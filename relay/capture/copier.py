"""Choosing each table's next step, and when a check is due."""

import math
from collections.abc import Iterator

import apsw
from msgspec.structs import replace

from relay.capture import manage, registry
from relay.capture.diagnosis import Diagnosis, diagnose
from relay.capture.registry import Capture, Phase
from relay.capture.rows import Rows
from relay.capture.steps import Step
from relay.clock import now_ms
from relay.errors import IllegalTransition
from relay.schema.ddl import fold
from relay.sqlite.handle import handle
from relay.sqlite.steps import Plan
from relay.sqlite.transaction import snapshot, transaction

_CHECK_EVERY_MS = 24 * 3600 * 1000
_BY_TABLE = "SELECT lower(tbl_name), group_concat(rowid || sql) FROM main.sqlite_master GROUP BY 1"


def check_due_ms(capture: Capture, version: int) -> float:
    """Any DDL counts: one that drops a column and adds it again leaves no other trace."""
    if capture.phase is not Phase.LIVE:
        return 0 if capture.phase.is_checking else math.inf
    is_trusted = capture.checked_version == version and capture.checked_at_ms
    return (capture.checked_at_ms or 0) + _CHECK_EVERY_MS if is_trusted else 0


def _begin_check(capture: Capture, version: int) -> Capture:
    began = replace(capture, check_began_ms=now_ms(), check_version=version, differences=0)
    return replace(began, phase=Phase.CHECK_DIGESTS, position=None)


class Copier:
    """It remembers what is costly to find out. Call each method within one snapshot."""

    def __init__(self) -> None:
        self.version = -1
        self._installed: list[int] = []
        self._fingerprints: dict[str, int] = {}
        self._diagnoses: dict[int, tuple[object, Diagnosis]] = {}

    def ids(self, conn: apsw.Connection) -> list[int]:
        self._follow_schema(conn)
        return sorted({*registry.stored_ids(handle(conn)), *self._installed})

    def inspect(self, conn: apsw.Connection, id_: int) -> tuple[Capture, Diagnosis] | None:
        self._follow_schema(conn)
        if not (capture := registry.get(handle(conn), id_)):
            return None
        tables = fold(capture.table), capture.notes
        stored = capture.definition, capture.undigested, not capture.revision
        basis = *stored, *map(self._fingerprints.get, tables)
        if self._diagnoses.get(id_, (None,))[0] != basis:
            self._diagnoses[id_] = basis, diagnose(handle(conn), capture)
        return capture, self._diagnoses[id_][1]

    def is_urgent(self, capture: Capture) -> bool:
        """Whether it is in a check that is no routine."""
        is_suspect = capture.checked_version != self.version or capture.differences > 0
        return capture.phase.is_checking and is_suspect

    def next_step(
        self, conn: apsw.Connection, rows: Rows, stored: Capture, start: Capture, may_check: bool
    ) -> Step:
        """`start` is further on in a check than `stored`, or the same."""
        may_check = may_check or self.is_urgent(start) or bool(start.error)
        is_due = start.phase is Phase.LIVE and check_due_ms(start, self.version) <= now_ms()
        begun = _begin_check(start, self.version) if may_check and is_due else start
        step = Step(conn, rows, stored)
        try:
            step.read(begun, may_check)
        except (apsw.SQLError, apsw.TooBigError) as error:
            # A generated column can fail on one row, and the other tables must go on.
            step = Step(conn, rows, stored)
            step.after = replace(start, error=str(error))
        return step

    def _follow_schema(self, conn: apsw.Connection) -> None:
        if (version := conn.pragma("schema_version")) != self.version:
            self.version, self._installed = version, registry.installed_ids(handle(conn))
            self._fingerprints = {table: hash(sql) for table, sql in conn.execute(_BY_TABLE)}


def verify(conn: apsw.Connection, table: str) -> Plan:
    """Check a table now. It ends early if the differences have to wait for the broker."""
    with transaction(conn) as db:
        capture, found = manage.repair(db, manage.require(db, table))
        if found.stop:
            raise found.stop.error(IllegalTransition)
        if capture.phase is not Phase.LIVE and not capture.phase.is_checking:
            raise IllegalTransition(
                f"every row of {table} is still to be sent, so there is nothing to compare;"
                " let the relay finish that first"
            )
        registry.save(db, _begin_check(capture, conn.pragma("schema_version")))
    return (step.write for step in _steps_of_check(conn, capture.id))


def _steps_of_check(conn: apsw.Connection, id_: int) -> Iterator[Step]:
    copier = Copier()
    while True:
        with snapshot(conn):
            if not (inspected := copier.inspect(conn, id_)):
                return
            capture, found = inspected
            if not capture.phase.is_checking or found.needs_repair or not found.rows:
                return
            step = copier.next_step(conn, found.rows, capture, capture, True)
        if step.is_empty:
            return
        yield step
