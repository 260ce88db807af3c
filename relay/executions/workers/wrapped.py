"""The sqlite3 connection that a handler gets, which shows each statement to its transaction."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from relay.executions.workers.transaction import HandlerTransaction


class WrappedConnection:
    """It passes for the sqlite3 connection that it wraps."""

    _driver: sqlite3.Connection
    _transaction: HandlerTransaction

    def __init__(self, driver: sqlite3.Connection, transaction: HandlerTransaction) -> None:
        vars(self).update(_driver=driver, _transaction=transaction)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._driver)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._driver, name)

    def __setattr__(self, name: str, value: object) -> None:
        # Setting either of these on the driver can commit.
        if name in ("isolation_level", "autocommit"):
            vars(self)[name] = value
        else:
            setattr(self._driver, name, value)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self.commit() if kind is None else self.rollback()

    def cursor(self, factory: type[sqlite3.Cursor] = sqlite3.Cursor) -> Any:
        with self._transaction.lock:
            self._transaction.admits("")
            cursor = self._driver.cursor(_cursor_class(factory))
            vars(cursor).update(connection=self, _transaction=self._transaction)
            self._transaction.cursors.add(cursor)
            return cursor

    def execute(self, *arguments: Any) -> Any:
        return self.cursor().execute(*arguments)

    def executemany(self, *arguments: Any) -> Any:
        return self.cursor().executemany(*arguments)

    def executescript(self, script: str) -> Any:
        return self.cursor().executescript(script)

    def blobopen(self, *arguments: Any, readonly: bool = False, **options: Any) -> sqlite3.Blob:
        self._transaction.admits("" if readonly else "UPDATE")
        return self._driver.blobopen(*arguments, readonly=readonly, **options)

    def commit(self) -> None:
        self.execute("COMMIT")

    def rollback(self) -> None:
        # A library's clean-up after an attempt must neither fail nor wait.
        if not self._transaction.is_over:
            self.execute("ROLLBACK")

    close = rollback


class _Cursor(sqlite3.Cursor):
    """It stands in front of whichever class of cursor the handler asks for."""

    connection: Any = None
    _transaction: HandlerTransaction
    #: The rest of its rows, if they have been read ahead.
    _ahead: Iterator[Any] | None = None

    def _run(self, method: Callable[..., Any], sql: str, *arguments: Any, **options: Any) -> Any:
        with self._transaction.lock:
            is_admitted, self._ahead = self._transaction.admits(sql), None
            return method(sql, *arguments, **options) if is_admitted else self

    def execute(self, *arguments: Any, **options: Any) -> Any:
        return self._run(super().execute, *arguments, **options)

    def executemany(self, *arguments: Any, **options: Any) -> Any:
        return self._run(super().executemany, *arguments, **options)

    def executescript(self, script: str) -> Any:
        """sqlite3's own commits first, and shows no statement."""
        statement = ""
        for piece in f"{script}\n".split(";"):
            if sqlite3.complete_statement(statement := f"{statement}{piece};"):
                self.execute(statement).fetchall()
                statement = ""
        return self.execute(statement)

    def __next__(self) -> Any:
        with self._transaction.lock:
            return next(self._ahead) if self._ahead else super().__next__()

    def fetchone(self) -> Any:
        with self._transaction.lock:
            return next(self._ahead, None) if self._ahead else super().fetchone()

    def fetchmany(self, size: int | None = None) -> list[Any]:
        size = self.arraysize if size is None else size
        with self._transaction.lock:
            return list(islice(self._ahead, size)) if self._ahead else super().fetchmany(size)

    def fetchall(self) -> list[Any]:
        with self._transaction.lock:
            return list(self._ahead) if self._ahead else super().fetchall()

    def close(self) -> None:
        with self._transaction.lock:
            super().close()

    def read_ahead(self) -> bool:
        """End its query, and keep the rest of the rows. Returns whether there were any."""
        with self._transaction.lock, suppress(sqlite3.ProgrammingError):
            if rows := super().fetchall():
                self._ahead = iter(rows)
                return True
        return False


@cache
def _cursor_class(base: type) -> type[_Cursor]:
    return type(base.__name__, (_Cursor, base), {})
