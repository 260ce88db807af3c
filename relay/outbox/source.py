"""What a kind of outbox table brings beside its `View`: its writes, for two different callers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import apsw

from relay.outbox.row import Ack, Failure
from relay.outbox.view import View
from relay.sqlite.steps import Plan

Write = Callable[[apsw.Connection], None]


@dataclass(frozen=True)
class Expiry:
    """What retention may remove."""

    before_ms: int
    #: By table, an SQL condition that keeps a row all the same.
    holds: Mapping[str, str]

    def held(self, table: str) -> str:
        return f"({self.holds.get(table, '0')})"


class Source(View, ABC):
    """A table as the pipeline sees it."""

    #: Whether a row is pending from its insert, and has a higher id than any before it.
    only_appends = False

    @abstractmethod
    def prepare(self, acks: list[Ack], failures: list[Failure]) -> list[Write]:
        """Do all that needs no lock, and return what writes these outcomes, a transaction each.

        They change only rows that are still pending and have the same token.
        """

    @abstractmethod
    def next_id(self, conn: apsw.Connection) -> int | None:
        """The least id that a new row can get, where AUTOINCREMENT keeps count."""

    def refit(self, conn: apsw.Connection) -> object:
        """Make its SQL fit the table's present definition. Returns a value that any DDL changes."""
        return None

    def recover(self, conn: apsw.Connection) -> Plan:
        """The writes that bring back into `pending` any row that is behind the source's cursor."""
        return ()

    def has_writer(self, conn: apsw.Connection) -> bool:
        """Whether its file is being written, where the relay's own writes do not wait for that."""
        return False

    def is_continuous(self, conn: apsw.Connection) -> bool:
        """Whether the table is still the one that the source's own state describes."""
        return True

    def rewind(self, conn: apsw.Connection) -> str | None:
        """Make that state fit a table that is not continuous, and say what comes of it."""
        return None


class Repairable(View, ABC):
    """A table as an operator and retention see it."""

    @abstractmethod
    def retry(self, conn: apsw.Connection, ids: list[int]) -> None:
        """Make dead rows pending again."""

    @abstractmethod
    def discard(self, conn: apsw.Connection, ids: list[int]) -> None:
        """Give up on pending or dead rows."""

    @abstractmethod
    def resend(self, conn: apsw.Connection, ids: list[int]) -> None:
        """Have published rows sent again, with the same message ids."""

    @abstractmethod
    def forget_places(self, conn: apsw.Connection, ids: list[int]) -> None:
        """Leave rows published, with no sequence at which to look for them."""

    @abstractmethod
    def expired(
        self, conn: apsw.Connection, expiry: Expiry, after: int
    ) -> tuple[list[int], int | None]:
        """The ids that one small step of retention may remove, and where to go on, if it may."""

    def row_ids(self, conn: apsw.Connection, expired: list[int]) -> dict[int, int]:
        """For what `expired` gave, the ids of the rows, where it is only their state that goes."""
        return dict(zip(expired, expired, strict=True))

    @abstractmethod
    def remove(self, conn: apsw.Connection, ids: list[int], expiry: Expiry) -> int:
        """Remove those of the ids that are still expired, and say how many."""

    def warnings(self, conn: apsw.Connection) -> list[str]:
        """What looks wrong with how the source is set up, each as "cause; remedy"."""
        return []

    def deletable_through(self, conn: apsw.Connection) -> int | None:
        """Where the table does not show it: up to which id the application may delete rows."""
        return None


class Outbox(Source, Repairable):
    """Every kind of table is both."""


def next_autoincrement(conn: apsw.Connection, schema: str, table: str) -> int | None:
    if not conn.table_exists(schema, "sqlite_sequence"):
        return None
    sql = f"SELECT max(seq) + 1 FROM {schema}.sqlite_sequence WHERE name = ?"
    next_id: int | None = conn.execute(sql, (table,)).get
    return next_id
