"""How a package adds to the work on a database, without the core knowing of it.

Commands that need no broker load this too, so it imports the NATS client only for its types.
"""

from __future__ import annotations

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

if TYPE_CHECKING:
    from pathlib import Path

    import apsw

    from relay.broker.connection import Broker
    from relay.broker.link import Link
    from relay.figures import Figures, Table
    from relay.files.lock import ActiveLock
    from relay.jobs import Job
    from relay.outbox.envelope import Envelope
    from relay.outbox.row import Ack, Row
    from relay.outbox.source import Outbox, Source
    from relay.pipeline.database import Database
    from relay.pipeline.retention import Retention
    from relay.pipeline.schedule import Policy
    from relay.problems import Problem

#: What features keep of one database while it is closed, each under keys of its own. It is emptied
#: when another file takes the name, or another relay takes the lock.
Memory = dict[str, Any]
#: There, the parts of the schema that the database lacked when it was first opened.
LACKED = "lacked"
#: There, the identity that was last served under its name, if that is known.
LAST_IDENTITY = "last identity"


@dataclass
class Probe:
    """One snapshot of a database that is not being served. It is read in a thread."""

    #: None unless it is one of many.
    name: str | None
    memory: Memory
    conn: apsw.Connection
    sources: Sequence[Outbox]
    retention: Retention
    broker: Broker | None
    now_ms: int
    awaits_broker: bool = False

    def when_connected(self) -> float:
        """The due time of work that needs the broker. In an outage, its end brings a new probe."""
        self.awaits_broker = self.broker is None
        return math.inf if self.awaits_broker else self.now_ms


@dataclass(frozen=True)
class Context:
    """A database that has just been opened."""

    #: None unless it is one of many.
    name: str | None
    memory: Memory
    #: The one that makes this relay the active one.
    lock: ActiveLock
    database: Database
    sources: Sequence[Outbox]
    retention: Retention
    envelope: Envelope
    policy: Policy
    #: Returns when the tables have every outcome so far.
    flush: Callable[[], Awaitable[None]]


class Managed(Protocol):
    """One of the process's databases, open or closed."""

    path: Path
    memory: Memory

    def wake(self) -> None:
        """Have it probed soon, unless it is open."""


@dataclass(frozen=True)
class Report:
    """What a feature reads in a database, for `status`, `doctor`, the page and the metrics."""

    problems: Sequence[Problem] = ()
    figures: Sequence[Figures] = ()


@dataclass(frozen=True)
class Summary:
    """What `relay status` alone prints of a feature: keys of its JSON, and sentences."""

    fields: Mapping[str, Any] = field(default_factory=dict)
    lines: Sequence[str] = ()


class BrokerCheck(Protocol):
    """One of `relay doctor`. Of those that are equal, it runs one. "good" problems are passes."""

    def __call__(self, link: Link) -> AsyncIterator[Problem]: ...


class Reporter:
    """What only the daemon knows, and the file does not show. Any thread may ask.

    Among many databases, whoever can list their folder can read these, so they quote no row.
    """

    def problems(self) -> Sequence[Problem]:
        return ()

    def figures(self) -> Sequence[Figures]:
        return ()


class Feature(Reporter):
    """The process has one of each, and `relay/features.py` lists them."""

    #: Its part of the schema. It is left out of a database that lacks this.
    part: ClassVar[str | None] = None
    #: By table, an SQL condition on the rows that it keeps from retention.
    holds: ClassVar[Mapping[str, str]] = {}

    #: Those that it has figures for.
    tables: ClassVar[Sequence[Table]] = ()
    #: What its keys of `Counters.events` mean. Each is the metric `relay_KEY_total`.
    events: ClassVar[Mapping[str, str]] = {}

    #: Whether the process is `relay run --once`, which visits each database one time.
    once = False

    @staticmethod
    def read(conn: apsw.Connection) -> Report:
        """It is called at each probe, so it must be cheap."""
        return Report()

    @staticmethod
    def summary(conn: apsw.Connection) -> Summary:
        """It is called for a database that lacks its part too."""
        return Summary()

    @staticmethod
    def checks(conn: apsw.Connection) -> Sequence[BrokerCheck]:
        return ()

    @staticmethod
    def on_lost(conn: apsw.Connection, ids: list[int]) -> None:
        """In the transaction in which an operator lets these published rows of the outbox go."""

    def due_ms(self, probe: Probe) -> float:
        """When the database must next be open for its sake. Any commit brings a new probe."""
        return math.inf

    def fast_path(self, probe: Probe, rows: list[Row]) -> list[FastPathHook] | None:
        """Its part in sending these rows with no `OpenFeature`, or None if it must be opened.

        Nothing has been committed since the probe, at which it was not due.
        """
        return None

    def open(self, context: Context) -> list[OpenFeature]:
        """It is called in a thread, hundreds of times a second, so it must be cheap."""
        return []

    async def run(self, broker: Broker, databases: Mapping[str, Managed]) -> None:
        """Work for all databases. It runs anew for each connection, until that is lost."""


class FastPathHook:
    """If the fast path gives up, the rest of these calls are left out."""

    def sending(self) -> None:
        """The first row is about to leave."""

    def on_published(self, conn: apsw.Connection, source: Source, acks: list[Ack]) -> None:
        """Called in the transaction that marks these rows. It may raise `Stale` to undo that."""

    def marked(self) -> None:
        """Each row that a stream has stored is marked."""


class OpenFeature(Reporter):
    """A feature's work on one open database. Any error but `LinkLost` closes the database."""

    def jobs(self) -> list[Job]:
        """They run while the database is open, broker or no broker."""
        return []

    async def on_connect(self, broker: Broker) -> None:
        """Awaited before the first row is sent over a connection."""

    async def before_publish(self, broker: Broker, rows: list[Row]) -> None:
        """Awaited with each page of new rows. If it changes one, it raises `Stale`."""

    async def run_connected(self, broker: Broker) -> None:
        """Runs anew for each connection, until that is lost. It starts when the upkeep does."""

    async def before_once(self) -> None:
        """Awaited under `--once` before it picks its rows, so that those written here go too."""

    async def more_once(self) -> bool:
        """Awaited under `--once` after rows are sent. True has the rows that it wrote sent too."""
        return False

    async def run_once(self, broker: Broker) -> None:
        """Runs in place of that under `--once`, after the rows have been sent."""

    def sequenced_streams(self, conn: apsw.Connection) -> Collection[str]:
        """The streams whose rows must each learn their own sequence."""
        return ()

    def on_published(self, conn: apsw.Connection, source: Source, acks: list[Ack]) -> None:
        """Called on the writer's thread, in the transaction that marks these rows."""
