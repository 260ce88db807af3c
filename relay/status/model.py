"""The status of a relay and its databases, as values that never change.

`relay status`, `relay doctor`, the health checks, the metrics and the page are all views of these.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from pathlib import Path

from msgspec import Struct

from relay.clock import now_ms
from relay.counters import Counters
from relay.errors import RelayError
from relay.figures import Figures, Totals, add_up
from relay.pipeline.state import SourceState
from relay.problems import NOT_SERVED, Problem
from relay.status.stuck import StuckRows

_STALLED_AFTER_S = 20.0
_FLOWING_FOR_MS = 30_000


@dataclass(frozen=True)
class Live:
    """What only the daemon knows of a database. It holds no text of a row."""

    published_at_ms: int = 0
    #: Why the relay's writes fail, if they do.
    cannot_write: str | None = None
    problems: Sequence[Problem] = ()
    #: What a search of the whole backlog has found, for a reader that stops short of that.
    held: int = 0
    failing_ids: Sequence[int] = ()

    @property
    def is_flowing(self) -> bool:
        return now_ms() - self.published_at_ms < _FLOWING_FOR_MS

    def once_closed(self) -> "Live":
        is_clear = not (self.cannot_write or self.problems)
        return self if is_clear else replace(self, cannot_write=None, problems=())


@dataclass(frozen=True)
class DatabaseStatus:
    """What `read_status` returns."""

    #: By name, the relay's own table first.
    sources: Mapping[str, SourceState] = field(default_factory=dict)
    stuck: StuckRows = field(default_factory=StuckRows)
    #: What the features report.
    problems: Sequence[Problem] = ()
    figures: Sequence[Figures] = ()
    live: Live = field(default_factory=Live)

    @cached_property
    def total(self) -> SourceState:
        return sum(self.sources.values(), SourceState())


#: One value serves thousands of databases that have nothing to count.
IDLE = DatabaseStatus()


class Standing(StrEnum):
    """What the daemon is doing with a database: the `state` of `relay_databases`."""

    OPEN = "open"
    #: Closed, with nothing to do until its next commit or timer.
    IDLE = "idle"
    #: Closed, and waiting to be opened.
    WAITING = "waiting"
    #: Another relay holds its lock.
    STANDBY = "standby"
    #: It cannot be served, and is tried again.
    FAILED = "failed"


class Database(Struct, frozen=True, gc=False):
    #: Empty for the one database of --db.
    name: str
    path: Path
    standing: Standing
    #: For one that is closed, as it was last read.
    status: DatabaseStatus = IDLE
    #: Why it is not served.
    problem: Problem | None = None

    @classmethod
    def refused(cls, name: str, path: Path, cause: str) -> "Database":
        return cls(name, path, Standing.FAILED, problem=Problem(NOT_SERVED, cause))


@dataclass(frozen=True)
class Health:
    """Of the process and its broker."""

    #: Since the main work last went round.
    quiet_s: float = 0.0
    #: False while another relay holds the lock.
    active: bool = False
    #: The URL of the server in use, without credentials.
    connected_to: str | None = None
    stopping: bool = False
    #: Why the broker cannot be reached or the stream created, if so.
    outage: str | None = None
    cannot_create: str | None = None
    #: With --db: why its database is not served, or else what hinders the sending.
    unserved: str | None = None
    hindrance: str | None = None
    #: The `Monitor` adds these: for how long rows have been due with none published, the changes
    #: to streams that would let stuck rows through, and what features report of all databases.
    silent_s: int = 0
    stream_repairs: Sequence[Problem] = ()
    problems: Sequence[Problem] = ()

    def serving_only(self, database: Database) -> "Health":
        status = database.status
        stopped = [
            f"source {n} is stopped: {s.stopped}" for n, s in status.sources.items() if s.stopped
        ]
        hindrance = status.live.cannot_write or "; ".join(stopped) or "paused" * status.total.paused
        unserved = None
        if problem := database.problem:
            # The health checks answer anyone.
            said = str(problem.error(RelayError, database.path))
            unserved = said if problem.code.public else problem.code.title
        return replace(self, unserved=unserved, hindrance=hindrance or None)

    @property
    def healthy(self) -> bool:
        return self.quiet_s < _STALLED_AFTER_S

    @property
    def ready(self) -> bool:
        is_at_work = self.healthy and self.active and not self.stopping
        return is_at_work and self.connected_to is not None and not self.unserved

    @property
    def summary(self) -> str:
        if not self.healthy:
            return f"stalled for {self.quiet_s:.0f} s"
        if self.stopping:
            return "stopping"
        if not self.active:
            return "standby: another relay is active"
        if self.connected_to is None:
            return self.unserved or self.outage or "connecting"
        return self.unserved or self.hindrance or "relaying"


@dataclass(frozen=True)
class Snapshot:
    """The daemon at one moment. To build it is to copy a list: sums wait until they are read."""

    health: Health
    counters: Counters
    databases: Sequence[Database]
    #: What features count for all the databases at once. The `Monitor` adds it.
    shared: Sequence[Figures] = ()

    @cached_property
    def statuses(self) -> list[DatabaseStatus]:
        return [each.status for each in self.databases if each.status is not IDLE]

    @cached_property
    def total(self) -> SourceState:
        """The sums, and the worst of an age."""
        totals = (status.total for status in self.statuses)
        return sum((t for t in totals if t.pending or t.dead or t.paused), SourceState())

    @cached_property
    def has_due(self) -> bool:
        return any(each.total.oldest_due_at_ms and not each.total.paused for each in self.statuses)

    @cached_property
    def standings(self) -> Counter[Standing]:
        return Counter(each.standing for each in self.databases)

    @cached_property
    def figures(self) -> Totals:
        return add_up([*(row for each in self.statuses for row in each.figures), *self.shared])
