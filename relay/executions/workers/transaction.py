"""Keeping all that a handler writes in one transaction, which only the worker can commit.

It begins just before the first write, so a handler takes no lock while it reads or waits. The
handler's own BEGIN, COMMIT and ROLLBACK become savepoints inside it.

apsw has hooks for this. sqlite3's cannot raise, and deadlock when two threads share a connection,
so its connection is wrapped.
"""

import re
import sqlite3
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

import apsw

from relay.errors import InvalidArgument, LeaseLost
from relay.executions.workers.wrapped import WrappedConnection
from relay.sqlite.handle import Connection, ended_early, handle

_COMMENT = r"--[^\n]*|/\*.*?(?:\*/|\Z)"
# SQLite takes a byte order mark for a space, and a script that is read from a file may have one.
_FIRST_WORD = re.compile(rf"(?:[\s;\ufeff]|{_COMMENT})*+(\w*)", re.DOTALL)
_TOKEN = re.compile(
    rf"""{_COMMENT}|('[^']*'|"[^"]*"|`[^`]*`|\[[^]]*]|replace\s*\(|\w+|=|\()""", re.S
)

_QUOTES = "'\"`[]"
_READS = {"", "select", "values", "explain", "attach", "detach", "vacuum"}
_CHANGES = {"insert", "update", "delete", "replace"}
_STORED_PRAGMAS = {"user_version", "application_id"}

_HANDLERS = "relay_handler"
_INTERRUPT_EVERY_S = 0.02

#: The name of the step that is at work. A thread that the step has started may not know it.
current_step: ContextVar[str | None] = ContextVar("relay_step", default=None)


def in_background(name: str, function: Callable[[], object]) -> None:
    """In a thread that does not keep the process from exiting."""
    threading.Thread(target=function, name=f"relay-{name}", daemon=True).start()


def _tokens(sql: str) -> list[str]:
    return list(filter(None, _TOKEN.findall(sql.lower())))


def _writes(word: str, sql: str) -> bool:
    if word == "with":
        return not _CHANGES.isdisjoint(_tokens(sql))
    if word == "pragma":
        return not _STORED_PRAGMAS.isdisjoint(each.strip(_QUOTES) for each in _tokens(sql)[:-1])
    return word not in _READS


class HandlerTransaction:
    """One attempt's use of one connection of apsw or sqlite3."""

    def __init__(self, on_writing: Callable[[bool], None], *, nests: bool) -> None:
        """With `nests`, a transaction that the connection has open stays open around this one."""
        self._on_writing = on_writing
        self._nests = nests
        self._driver: Connection = None
        #: What the handler's statements must go through.
        self.conn: Connection = None
        #: Held for each use of a sqlite3 connection. Closing one under a thread crashes Python.
        self.lock = threading.RLock()
        self.cursors: WeakSet[Any] = WeakSet()
        self.is_writing = False
        #: The `current_step` of each write that is not committed.
        self.writers: set[str | None] = set()
        #: The attempt failed, if it did, because another connection kept the write lock.
        self.was_locked_out = False
        self._is_open = self._is_ours = self.is_over = self._is_upkeep = False
        #: The handler's open savepoints, and whether the first has all that was written.
        self._savepoints: list[str] = []
        self._first_has_all = False
        self._ending = threading.Lock()

    def attach(self, driver: Connection) -> Connection:
        with self._ending:
            self._require_live()
            self._driver = driver
        self._was_open = driver.in_transaction
        self._nests &= self._was_open
        if self._was_open and not self._nests:
            self._run("COMMIT")
        if isinstance(driver, apsw.Connection):
            self._hooks = driver.exec_trace, driver.authorizer
            driver.exec_trace, driver.authorizer = self._trace, self._authorize
            driver.set_commit_hook(self._on_commit, id=self)
            self.conn = driver
        else:
            self.conn = WrappedConnection(driver, self)
        return self.conn

    def admits(self, sql: str) -> bool:
        """Call it before each statement of the handler's. False if it has been dealt with."""
        self._require_live()
        if self._is_open and not self._driver.in_transaction:
            raise ended_early()
        word = _FIRST_WORD.match(sql)[1].lower()  # type: ignore[index]
        self._is_upkeep = word in ("pragma", "vacuum")
        if word == "begin":
            self._begin_block(is_write=not {"immediate", "exclusive"}.isdisjoint(_tokens(sql)))
        elif word in ("commit", "end", "rollback") and "to" not in _tokens(sql):
            self._end_block(keep=word != "rollback")
        elif word in ("savepoint", "release", "rollback"):
            self._follow_savepoint(word, _tokens(sql)[-1].strip(_QUOTES))
            return True
        else:
            if _writes(word, sql):
                if not self._savepoints and not handle(self.conn).driver.autocommits:
                    self._begin_block(is_write=True)
                self.begin_writing()
            return True
        return False

    def begin_writing(self) -> None:
        if not self.is_writing:
            self._require_live()
            self._on_writing(True)
            try:
                self._take_write_lock()
            except BaseException as error:
                self.was_locked_out = not isinstance(error, InvalidArgument)
                self._on_writing(False)
                raise
            self.is_writing, self.was_locked_out = True, False
        self.writers.add(current_step.get())

    def _take_write_lock(self) -> None:
        """A query with rows left keeps its snapshot, which another's commit makes too old."""
        try:
            self._open("BEGIN IMMEDIATE")
        except sqlite3.OperationalError:
            if not sum(cursor.read_ahead() for cursor in self.cursors):
                raise
            self._open("BEGIN IMMEDIATE")
        except apsw.BusyError:
            if self._driver.txn_state("main") != apsw.SQLITE_TXN_READ:
                raise
            raise InvalidArgument(
                "the handler writes while a query of its own has rows left, and another connection"
                " has written since that began; call fetchall() on the query first"
            ) from None

    def commit(self) -> None:
        if self._is_open:
            self._require_live()
            self._run("RELEASE relay_attempt" if self._nests else "COMMIT")
        self._closed()

    def rollback(self, *, for_good: bool = False) -> None:
        """After one `for_good`, every statement fails, and so does the completion."""
        if self._is_open and self._driver.in_transaction:
            self._run("ROLLBACK TO relay_attempt" if self._nests else "ROLLBACK")
            if self._nests:
                self._run("RELEASE relay_attempt")
        self._closed()
        self._is_open = self.is_writing = for_good

    def release(self) -> bool:
        """Roll back, and leave the connection as it was. If that fails, it is closed instead."""
        with self._ending:
            is_ours = not self.is_over and self.lock.acquire(blocking=False)
            self.is_over |= is_ours
        if not is_ours:
            self.abandon()
            return False
        try:
            if self._driver is not None:
                self._detach()
        except Exception:
            self._close()
            return False
        finally:
            self.lock.release()
        return True

    def abandon(self) -> None:
        """Stop any statement, free the write lock and close. Any thread may, and does not wait."""
        with self._ending:
            if not self.is_over and self._driver is not None:
                in_background("rollback", self._close)
            self.is_over = True

    def _require_live(self) -> None:
        if self.is_over:
            raise LeaseLost("the attempt is over, and its connection with it; stop working on it")

    def _open(self, begin: str) -> None:
        if not self._is_open:
            self._run("SAVEPOINT relay_attempt" if self._nests else begin)
            self._is_open = True

    def _closed(self) -> None:
        self._is_open = self.is_writing = False
        self._savepoints.clear()
        self.writers.clear()
        self._on_writing(False)

    def _begin_block(self, is_write: bool) -> None:
        if not self._savepoints:
            self._first_has_all = not self.is_writing
        self.begin_writing() if is_write else self._open("BEGIN")
        if not self._savepoints:
            self._run(f"SAVEPOINT {_HANDLERS}")
            self._savepoints.append(_HANDLERS)

    def _end_block(self, keep: bool) -> None:
        if not self.is_writing or (self._savepoints and self._first_has_all and not keep):
            self.rollback()
        elif self._savepoints:
            if not keep:
                self._run(f'ROLLBACK TO "{self._savepoints[0]}"')
            self._run(f'RELEASE "{self._savepoints[0]}"')
            self._savepoints.clear()

    def _follow_savepoint(self, word: str, name: str) -> None:
        names = self._savepoints
        if word == "savepoint":
            self._first_has_all = self._first_has_all if names else not self.is_writing
            self.begin_writing()
            names.append(name)
        elif name in names:
            del names[len(names) - names[::-1].index(name) - (word == "release") :]

    def _run(self, sql: str) -> None:
        # The comment keeps apsw from taking a handler's statement of the same text from its cache.
        with self.lock:
            self._is_ours = True
            try:
                self._driver.execute(f"{sql} -- relay")
            finally:
                self._is_ours = False

    def _trace(self, cursor: apsw.Cursor, sql: str, values: Any) -> bool:
        with self.lock:
            if self._is_ours:
                return True
            self.admits(sql)
        return self._hooks[0] is None or self._hooks[0](cursor, sql, values)

    def _authorize(self, action: int, *names: Any) -> int:
        if action == apsw.SQLITE_TRANSACTION:
            return apsw.SQLITE_OK if self._is_ours else apsw.SQLITE_IGNORE
        return self._hooks[1](action, *names) if self._hooks[1] else apsw.SQLITE_OK

    def _on_commit(self) -> bool:
        """apsw does not trace `blob_open`, so no transaction is begun for it."""
        if not (self._is_ours or self._is_upkeep):
            raise InvalidArgument(
                "the handler's first write would commit apart from its completion;"
                " put blob_open in `with relay.transaction(conn):`"
            )
        return False

    def _detach(self) -> None:
        driver = self._driver
        # One that is not at its end would keep a snapshot, in which no later write can begin.
        for cursor in self.cursors:
            sqlite3.Cursor.close(cursor)
        self.rollback()
        if self._was_open and not self._nests:
            self._run("BEGIN")
        if isinstance(driver, apsw.Connection):
            # Only a new authorizer expires the statements that this one has emptied.
            driver.authorizer = self._authorize
            driver.exec_trace, driver.authorizer = self._hooks
            driver.set_commit_hook(None, id=self)

    def _close(self) -> None:
        while True:
            with suppress(Exception):
                self._driver.interrupt()
            if self.lock.acquire(timeout=_INTERRUPT_EVERY_S):
                try:
                    for cursor in self.cursors:
                        sqlite3.Cursor.close(cursor)
                    self._driver.close()
                    return self._on_writing(False)
                except apsw.ThreadingViolationError:
                    continue
                finally:
                    self.lock.release()
