"""Stream checkpoints, as the daemon knows them."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from relay.jobs import Job
from relay.outbox import eras, streams
from relay.pipeline.feature import Context, FastPathHook, Feature, Managed, OpenFeature, Probe
from relay.pipeline.reader import Stale
from relay.recovery import status
from relay.recovery.checkpoint import Knowledge, examine, suspicion, tip_of

if TYPE_CHECKING:
    import apsw

    from relay.broker.catalog import Catalog
    from relay.broker.connection import Broker
    from relay.outbox.row import Ack, Row
    from relay.outbox.source import Source

_WHILE_PROBING_S = 0.25
#: Each check is a round trip. One at a time, they would fall far behind the probes of a start.
_AT_ONCE = 16


class RecoveryFeature(Feature):
    holds: ClassVar = dict.fromkeys(("relay_outbox", "relay_source_rows"), streams.ROW_IS_HELD)
    tables = (status.LOSSES,)
    events: ClassVar = {
        "read_back": "Rows that were found in their stream, and marked without being sent again.",
        "repaired": "Rows that were sent again because their stream had been rolled back.",
    }
    read = staticmethod(status.read)
    checks = staticmethod(status.checks)
    summary = staticmethod(status.summary)

    def __init__(self) -> None:
        #: The names of those whose checkpoints are to be checked. Any thread may add one.
        self._unverified: set[str] = set()

    def due_ms(self, probe: Probe) -> float:
        conn, broker = probe.conn, probe.broker
        known = Knowledge.of_closed(probe.memory, streams.checkpoints(conn))
        if known.unread and not any(source.has_due(conn, probe.now_ms) for source in probe.sources):
            known.unread, known.restored_at_ms = {}, 0
        if broker is None or broker.publishing.core or not broker.catalog.listed.count:
            self._unverified.add(probe.name or "")
            return math.inf
        catalog = broker.catalog
        if unverified := known.unverified(catalog):
            self._unverified.add(probe.name or "")
        is_due = (
            known.is_suspect
            or known.with_new_holes(catalog)
            or any(suspicion(catalog, name, known.checkpoints[name]) for name in unverified)
        )
        return max(probe.now_ms, known.retry_at_ms) if is_due else math.inf

    def fast_path(self, probe: Probe, rows: list[Row]) -> list[FastPathHook] | None:
        """Only if no check is due, and each row's stream has a checkpoint that has held."""
        known, broker = Knowledge.kept(probe.memory), probe.broker
        if not (known and broker):
            return None
        takers = {(s := broker.catalog.stream_for(row.subject)) and s.name for row in rows}
        if known.unread or known.unverified(broker.catalog) or takers - known.checkpoints.keys():
            return None
        if known.lacks_ack_since(eras.current(probe.conn).restored_at_ms or 0):
            return None
        return [_Advancing(known, broker.catalog)]

    def open(self, context: Context) -> list[OpenFeature]:
        from relay.recovery.checker import Checker

        checkpoints = streams.checkpoints(context.database.conn)
        return [Checker(context, Knowledge.of_closed(context.memory, checkpoints))]

    async def run(self, broker: Broker, databases: Mapping[str, Managed]) -> None:
        """Check the closed databases from memory. Only one that may have lost rows is opened."""
        catalog, seen = broker.catalog, None

        async def check() -> float | None:
            nonlocal seen
            names = list(self._unverified)
            self._unverified.difference_update(names)
            state = catalog.names, {**catalog.breaks}, [s.holes for s in catalog.streams.values()]
            if state != seen:
                seen, names = state, list(databases)
            done: list[bool] = []
            for start in range(0, len(names), _AT_ONCE):
                done += await asyncio.gather(*map(verify, names[start : start + _AT_ONCE]))
            # At a start, more are being probed.
            return _WHILE_PROBING_S if any(done) else None

        async def verify(name: str) -> bool:
            """Whether it has been done."""
            # The one database of --db has no name, and checks for itself.
            database = databases.get(name) if name else None
            if not (database and (known := Knowledge.kept(database.memory))):
                return False
            if await self._fails(broker, name, known):
                database.wake()
            return name not in self._unverified

        await catalog.listed.since(0)
        await Job(check, after=catalog.listed).run()

    async def _fails(self, broker: Broker, database: str, known: Knowledge) -> bool:
        from relay.broker.link import ApiError, Unavailable

        for name in known.unverified(broker.catalog):
            number = known.break_number(broker.catalog, name)
            try:
                # With rows on their way, its checkpoint is not yet what it will be.
                if known.has_unmarked:
                    self._unverified.add(database)
                elif await examine(broker, name, known.checkpoints[name]):
                    known.is_suspect = True
                else:
                    known.verified[name] = number
            except (ApiError, Unavailable):
                self._unverified.add(database)
        return known.is_suspect or bool(known.with_new_holes(broker.catalog))


@dataclass
class _Advancing(FastPathHook):
    _known: Knowledge
    _catalog: Catalog

    def sending(self) -> None:
        self._known.has_unmarked = True

    def on_published(self, conn: apsw.Connection, source: Source, acks: list[Ack]) -> None:
        known = self._known
        # An ack from after a break could carry the checkpoint past a loss.
        if known.unverified(self._catalog) or {a.stream for a in acks} - known.checkpoints.keys():
            raise Stale("a stream must be checked")
        tips = [tip_of(self._catalog, ack) | {"marked_seq": ack.last_seq} for ack in acks]
        streams.advance(conn, tips)
        known.checkpoints = streams.checkpoints(conn)

    def marked(self) -> None:
        self._known.has_unmarked = False
