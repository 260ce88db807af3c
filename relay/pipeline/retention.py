"""Removing what is finished, once it is old."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import apsw

from relay.clock import now_ms
from relay.jobs import Job
from relay.outbox import repair
from relay.outbox.row import Row
from relay.outbox.selection import Selection
from relay.outbox.source import Expiry, Outbox
from relay.pipeline.database import Database
from relay.pipeline.feature import Context, FastPathHook, Feature, OpenFeature, Probe
from relay.sqlite.steps import Plan

Planner = Callable[[apsw.Connection, Expiry], Plan]

_LONGEST_PAUSE_S = 60.0
#: A closed database's finished rows outlast their retention by up to this share of it.
_LATE_WHILE_CLOSED = 0.1


@dataclass(frozen=True)
class Retention:
    #: None keeps everything for ever.
    seconds: float | None
    holds: Mapping[str, str]

    def jobs(self, database: Database, planner: Planner, event: str) -> list[Job]:
        """What the planner's steps remove is counted as that event."""
        if (seconds := self.seconds) is None:
            return []

        async def prune() -> None:
            expiry = Expiry(now_ms() - round(seconds * 1000), self.holds)
            await database.run_steps(lambda conn: planner(conn, expiry), event)

        return [Job(prune, min(_LONGEST_PAUSE_S, max(1.0, seconds / 2)), once=True, upkeep=True)]

    def due_ms(
        self, probe: Probe, planner: Planner, event: str, has_rows: Callable[[], object]
    ) -> float:
        """When a closed database is next to be pruned. Until then, probes do not look again."""
        at_ms: float = probe.memory.get(event, 0)
        if self.seconds is None or (at_ms <= probe.now_ms and not has_rows()):
            return math.inf
        expiry = Expiry(probe.now_ms - round(self.seconds * 1000), self.holds)
        if at_ms <= probe.now_ms and not any(planner(probe.conn, expiry)):
            late_s = max(1.0, self.seconds * _LATE_WHILE_CLOSED)
            at_ms = probe.memory[event] = probe.now_ms + late_s * 1000
        return at_ms


class Pruning(Feature):
    """Retention of the sources' own rows."""

    def due_ms(self, probe: Probe) -> float:
        def has_rows() -> bool:
            return any(probe.conn.execute(each.top).get is not None for each in probe.sources)

        return probe.retention.due_ms(probe, _planner(probe.sources), "pruned", has_rows)

    def fast_path(self, probe: Probe, rows: list[Row]) -> list[FastPathHook]:
        return []

    def open(self, context: Context) -> list[OpenFeature]:
        return [_OpenPruning(context)]


@dataclass
class _OpenPruning(OpenFeature):
    _context: Context

    def jobs(self) -> list[Job]:
        context = self._context
        return context.retention.jobs(context.database, _planner(context.sources), "pruned")


def _planner(sources: Sequence[Outbox]) -> Planner:
    return partial(repair.prune, sources=sources, selection=Selection())
