"""One source for as long as the relay is active: its pumps come and go, and its recorder stays."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import NoReturn

import apsw

from relay.broker.catalog import Catalog
from relay.broker.link import Link
from relay.clock import now_ms
from relay.daemon.logs import log
from relay.daemon.metrics import SourceFigures
from relay.daemon.pump import Pump
from relay.daemon.recorder import Recorder
from relay.daemon.runtime import Runtime
from relay.outbox.control import is_paused
from relay.outbox.reader import Stale
from relay.outbox.row import COLUMNS, HUGE_BYTES, Failure, Reason, Setback, decode
from relay.outbox.source import Backlog, Source

# Counting takes as long as the backlog is large, so it is held to a share of the time.
_SURVEY_SHARE = 0.01
_SURVEY_PAUSE_S = (0.5, 10.0)
_PATIENCE_FOR_WRITE_S = 0.1
_RESTART_PAUSE_S = 0.02
_CHEAP_TO_MARK = f"coalesce(octet_length(body), 0) <= {HUGE_BYTES}"


class Feed:
    def __init__(self, runtime: Runtime, source: Source) -> None:
        self.source = source
        self.recorder = Recorder(runtime, source)
        self._runtime = runtime
        self._figures = runtime.metrics.sources[source.name] = SourceFigures()
        self._pump: Pump | None = None

    @property
    def in_flight(self) -> int:
        return 0 if self._pump is None else self._pump.in_flight

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.recorder.run())
            tasks.create_task(self._keep_surveying())

    async def pump(self, link: Link, catalog: Catalog, through: int | None = None) -> None:
        while True:
            # The table must say all that the last pump learned, before the next one reads it.
            await self.recorder.flush()
            await self.begin()
            if self._runtime.vitals.stopping:
                return
            try:
                self._pump = Pump(self._runtime, self.source, self.recorder, link, catalog, through)
                stale = await self._pump.run()
            except Stale as at_once:
                stale = at_once
            finally:
                self._pump = None
            if stale is None:
                return
            log.debug("reading afresh", source=self.source.name, cause=str(stale))
            await asyncio.sleep(_RESTART_PAUSE_S)

    async def begin(self) -> None:
        database = self._runtime.database
        if self.source.is_continuous(database.conn):
            return
        if repair := await database.write(self.source.begin):
            log.warning("the table went backwards", source=self.source.name, effect=repair)

    def stop(self) -> None:
        if self._pump is not None:
            self._pump.stop()

    async def note_outage(self, cause: str, retry_in_s: float) -> None:
        """Charge a failed connection to the oldest row alone, where an operator will look."""
        if self.recorder.unrecorded or is_paused(self._runtime.database.conn):
            return
        await self.begin()
        at_ms = now_ms()
        oldest = partial(self.source.first_due, columns=COLUMNS, where=_CHEAP_TO_MARK)
        if stored := await self._runtime.database.read(
            partial(oldest, now_ms=at_ms, max_payload=0)
        ):
            failure = Failure(Reason.OUTAGE, cause)
            retry_at_ms = at_ms + round(retry_in_s * 1000)
            self.recorder.add([], [Setback(decode(stored, 0), failure, at_ms, retry_at_ms)], {})

    async def _keep_surveying(self) -> NoReturn:
        wakeup, figures = self._runtime.wakeup, self._figures
        shortest_s, longest_s = _SURVEY_PAUSE_S
        surveyed = None
        while True:
            started_s = time.monotonic()
            if self._pump is not None:
                figures.held_keys = self._pump.schedule.held_keys
                figures.delayed = self._pump.schedule.delayed
            # With no change to the table, only the clock can make a delayed row the oldest.
            state = wakeup.changes, figures.delayed
            blind = self._pump is None and figures.backlog.oldest_due_at_ms is None
            if state != surveyed or (blind and figures.backlog.pending):
                surveyed = state
                await self._survey()
            pause_s = (time.monotonic() - started_s) / _SURVEY_SHARE
            await asyncio.sleep(min(longest_s, max(shortest_s, pause_s)))

    async def _survey(self) -> None:
        """Count the backlog, and check that no row was changed by hand behind the pump's cursor."""
        recorder, give_up_at_s = self.recorder, time.monotonic() + _PATIENCE_FOR_WRITE_S
        while recorder.turn % 2 and time.monotonic() < give_up_at_s:
            await asyncio.sleep(0.002)
        pump, turn = self._pump, recorder.turn
        audit = self._audit_of(pump) if pump and turn % 2 == 0 else None

        def count(conn: apsw.Connection) -> tuple[Backlog, bool, bool]:
            for schema in self.source.schemas:
                conn.pragma("schema_version", schema=schema)
            # That has fixed the snapshot, so only a write that began before it spoils the audit.
            disagrees = audit is not None and recorder.turn == turn and not audit(conn)
            return self.source.backlog(conn, now_ms()), is_paused(conn), disagrees

        found = await self._runtime.database.read(count)
        self._figures.backlog, self._runtime.vitals.paused, disagrees = found
        if pump is not None and disagrees:
            pump.distrust("rows were changed behind the cursor")

    def _audit_of(self, pump: Pump) -> Callable[[apsw.Connection], bool]:
        """Whether the table says what the pump believes at this moment."""
        source, schedule, cursor, at_ms = self.source, pump.schedule, pump.reader.cursor, now_ms()
        pending = schedule.open + self.recorder.still_pending
        dead = pump.inherited_dead + self.recorder.deaths
        delayed, first_at_ms = schedule.delayed, schedule.first_delayed_at_ms

        def audit(conn: apsw.Connection) -> bool:
            if (source.count_pending(conn, cursor), source.count(conn, "dead")) != (pending, dead):
                return False
            if first_at_ms is None or first_at_ms <= at_ms:
                return True
            stored, stored_first_at_ms = source.delayed(conn, cursor, at_ms)
            return stored >= delayed and stored_first_at_ms >= first_at_ms

        return audit


async def flush(feeds: list[Feed]) -> None:
    """Return when the tables have every outcome so far."""
    for feed in feeds:
        await feed.recorder.flush()
