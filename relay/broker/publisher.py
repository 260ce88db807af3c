"""What the pipeline asks of each way to publish."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct

from relay.broker.scan import Stored
from relay.broker.stream import Stream
from relay.jobs import alongside
from relay.outbox.row import Ack, Cause, Row

if TYPE_CHECKING:
    from relay.broker.connection import Broker

#: Whether all of some rows can go in one batch.
Fits = Callable[[list[Row]], bool]


class Queue(Protocol):
    """Where a publisher gets its rows. It gives only those that keep each key in order."""

    def take(self, limit: int) -> list[Row]: ...

    def peek(self, least: int) -> Row | None: ...

    def ration(self, rows: int) -> None: ...

    def take_batch(self, fits: Fits, least: int, limit: int) -> list[Row]: ...


class Results(Struct):
    acks: list[Ack] = []  # msgspec gives each instance its own
    failed: list[tuple[Row, Cause]] = []
    #: The rows of a batch that has ended. Those after the acknowledged ones are to be sent again.
    batch: list[Row] = []
    #: How many of those must go one by one, each to its own answer, before the next batch.
    singly: int = 0
    #: Whether the stream may have those, as it did not answer.
    is_unknown: bool = False


class Guard(Protocol):
    """Knows what one source has sent, and keeps rows from a stream that has yet to be checked."""

    async def check(self, broker: "Broker") -> None:
        """Awaited before each pipeline starts."""

    def watch(self, broker: "Broker", tasks: alongside) -> None:
        """The tasks last for as long as the pipelines send over one connection."""

    def abandon(self) -> None:
        """A pipeline has ended, and no more answers will be heard."""

    @property
    def must_wait(self) -> bool:
        """Whether nothing may be sent for a moment. The pipeline is woken when that ends."""

    def objection(self, subject: str) -> Cause | None: ...

    def sending(self, rows: list[Row]) -> None:
        """Each leaves now. The first row of a batch stands for all."""

    def answered(self, results: Results) -> None: ...

    async def never_sent(self, rows: list[Row]) -> list[Row]:
        """Those whose ids this database cannot have sent before, although another may have."""

    async def own(self, stream: Stream, messages: Collection[Stored]) -> dict[int, int]:
        """By sequence, when each of those that are rows of this database was due."""


class Publisher(ABC):
    """Each row that `send` takes turns up once in `collect`, unless the link is lost first."""

    #: Rows taken and not yet collected.
    in_flight = 0

    @property
    def needs_loop(self) -> bool:
        """Whether the loop should do no other work for a moment. It says when that ends."""
        return False

    @abstractmethod
    async def send(self, queue: Queue, room: int) -> None:
        """Take up to so many rows, and queue them. It never waits for the network."""

    @abstractmethod
    def collect(self) -> Results: ...
