"""What the pipeline asks of each way to publish."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NoReturn, Protocol

from msgspec import Struct

from relay.outbox.row import Ack, Cause, Row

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


class Publisher(ABC):
    """Each row that `send` takes turns up once in `collect`, unless the link is lost first."""

    #: Rows taken and not yet collected.
    in_flight = 0

    @property
    def needs_loop(self) -> bool:
        """Whether the loop should do no other work for a moment. It says when that ends."""
        return False

    @abstractmethod
    async def run(self) -> NoReturn:
        """Look after what was sent. Start it before the first `send`."""

    @abstractmethod
    async def send(self, queue: Queue, room: int) -> None:
        """Take up to so many rows, and queue them. It never waits for the network."""

    @abstractmethod
    def collect(self) -> Results: ...
