"""The one interface over the connections that callers bring.

A process must not open one file with two SQLite libraries, because neither sees the other's locks.
So every call runs on the caller's own connection, whichever library made it.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from operator import attrgetter
from typing import Any

from relay.errors import ConfigError, InvalidArgument, NotInTransaction
from relay.problems import NOT_SERVED, Problem

#: An apsw, sqlite3 or Django connection, or a SQLAlchemy connection or session.
Connection = Any
Parameters = Sequence[Any] | Mapping[str, Any]
#: Commits a block, or rolls it back if it is given the error that ended it.
End = Callable[[BaseException | None], None]

MIGRATE = "call relay.migrate(conn) or run `relay init`"

_NO_SUCH_TABLE = re.compile(r"no such table: (?:main\.)?(relay_\w+)")


def ended_early() -> NotInTransaction:
    return NotInTransaction(
        "the transaction ended before its block did, by a commit, a rollback or an error that rolls"
        " it back, such as ON CONFLICT ROLLBACK; let such an error leave the block, leave COMMIT to"
        " the relay, and use a nested relay.transaction to undo a part"
    )


class Handle(ABC):
    """A connection's adapter. Making one has no effect on the connection."""

    __slots__ = ("conn",)

    #: How its users open a transaction, for an error's remedy.
    how_to_begin = "use `with relay.transaction(conn):`"
    #: Whether threads may take turns with it. If not, whoever is given it is its only user.
    is_shareable = False

    def __init__(self, conn: Connection) -> None:
        self.conn = conn

    @property
    @abstractmethod
    def driver(self) -> "Driver":
        """The adapter of SQLite's own connection, beneath any framework. SQLAlchemy then begins."""

    @abstractmethod
    def begin(self, may_take_over: bool) -> tuple["Driver", End]:
        """Start a transaction, or a savepoint in one.

        With `may_take_over`, one that the library began by itself and that has only read counts as
        none, so the block commits it.
        """

    def join(self) -> "Driver":
        """The driver, for a write that the caller's own commit or rollback is to settle."""
        return self.driver

    def without_commits(self) -> AbstractContextManager[None]:
        """Keep a caller's code from ending the transaction that is open.

        A library's `commit()` does nothing meanwhile. If the block ends the transaction in any
        other way, it raises, and nothing that it wrote is committed.
        """
        return self.driver.without_commits()

    def execute(self, sql: str, parameters: Parameters = ()) -> list[Any]:
        """Run one statement to its end and return its rows as tuples."""
        return self.driver.execute(sql, parameters)

    def executemany(self, sql: str, rows: Iterable[Parameters]) -> None:
        self.driver.executemany(sql, rows)

    @property
    def in_transaction(self) -> bool:
        """Whether SQLite has a transaction open."""
        return bool(self.driver.in_transaction)

    @property
    def is_idle(self) -> bool:
        """Whether neither SQLite nor a framework has a transaction open."""
        return not self.in_transaction

    @property
    def commits_each_write(self) -> bool:
        """Whether a write made now would commit by itself."""
        with self.borrowed() as driver:
            return not driver.in_transaction and driver.autocommits

    def borrowed(self) -> AbstractContextManager["Driver"]:
        """The driver, leaving no framework's transaction for a later write to join unawares."""
        return nullcontext(self.driver)

    def flush(self) -> None:  # noqa: B027
        """Write the changes that an ORM holds in memory."""

    def commit(self) -> None:
        if self.in_transaction:
            self.execute("COMMIT")

    def rollback(self) -> None:
        if self.in_transaction:
            self.execute("ROLLBACK")

    @property
    def file(self) -> str:
        """Empty for a database in memory."""
        with self.borrowed() as driver:
            return str(driver.execute("PRAGMA database_list")[0][2])


class Driver(Handle):
    """The adapter of a connection that is SQLite's own."""

    __slots__ = ()

    is_shareable = True
    #: Whether the relay opened it, and so looks after its locks.
    is_ours = False
    #: How to wait, where `time.sleep` would stop an event loop.
    sleep: Callable[[float], None] | None = None

    # Each message uses these two, and a call through Python would show in its cost.
    in_transaction: Any = property(attrgetter("conn.in_transaction"))
    #: `execute`, for a statement with no rows.
    write: Any = property(attrgetter("conn.execute"))

    @property
    def driver(self) -> "Driver":
        return self

    def join(self) -> "Driver":
        return self

    @property
    @abstractmethod
    def autocommits(self) -> bool:
        """Whether a write outside a transaction commits by itself. If not, it begins one."""

    @abstractmethod
    def check_locks(self) -> None:
        """Raise if a commit would be lost, as this process has lost its locks on the file."""

    @abstractmethod
    def without_commits(self, *, is_pooled: bool = False) -> AbstractContextManager[None]: ...


def handle(conn: Connection) -> Handle:
    """The adapter for a caller's connection. A handle is its own handle."""
    # Unlike `type`, this sees through a tracing library's proxy.
    return _adapter_for(conn.__class__)(conn)


@cache
def _adapter_for(kind: type) -> Callable[[Connection], Handle]:
    """It goes by names, so that no library is imported that the application does not use."""
    from relay.sqlite import drivers, frameworks

    if issubclass(kind, Handle):
        return lambda db: db
    adapters = drivers.ADAPTERS | frameworks.ADAPTERS
    for base in kind.__mro__:
        if adapter := adapters.get(f"{base.__module__.partition('.')[0]}.{base.__name__}"):
            return adapter
    raise InvalidArgument(
        f"{kind.__name__} is not a SQLite connection; pass one from relay.connect, apsw, sqlite3 or"
        " Django, or a SQLAlchemy connection or session, and use relay.aio with an asynchronous one"
    )


def is_django(conn: Connection) -> bool:
    return hasattr(conn, "in_atomic_block")


def is_locked(error: Exception) -> bool:
    # Each library has an exception of its own, and they share only SQLite's words.
    return "database is locked" in str(error)


def is_damaged(error: Exception) -> bool:
    return "file is not a database" in str(error) or "malformed" in str(error)


def damaged(path: object) -> ConfigError:
    cause = f"{path} is not a SQLite database, or is damaged"
    remedy = "restore it from a backup, or move it away if it never was one"
    return Problem(NOT_SERVED, cause, remedy).error(ConfigError)


class _ExplainMissingTable(AbstractContextManager[None]):
    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is not None and (found := _NO_SUCH_TABLE.search(str(error))):
            raise ConfigError(
                f"the database has no relay tables, or lacks {found[1]}; {MIGRATE}"
            ) from None


#: Raises the remedy if the block fails because one of the relay's tables is missing.
explain_missing_table = _ExplainMissingTable()
