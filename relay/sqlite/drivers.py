"""The adapters of apsw, sqlite3 and aiosqlite."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import copy_context
from functools import partial
from typing import Any, NoReturn, TypeVar

import apsw

from relay.files import process_locks
from relay.sqlite.handle import Connection, Driver, End, Handle, Parameters, ended_early

_T = TypeVar("_T")

#: `sqlite3.LEGACY_TRANSACTION_CONTROL`, which is the only kind before Python 3.12.
_LEGACY = -1


class Apsw(Driver):
    """Its hooks have ids, and so stand beside any that the application has set."""

    __slots__ = ()

    autocommits = True

    @property
    def file(self) -> str:
        return str(self.conn.filename)

    def execute(self, sql: str, parameters: Parameters = ()) -> list[Any]:
        cursor = self.conn.cursor()
        if self.conn.row_trace is not None:
            cursor.row_trace = lambda _cursor, row: row
        return cursor.execute(sql, parameters).fetchall()  # type: ignore[no-any-return]

    def executemany(self, sql: str, rows: Iterable[Parameters]) -> None:
        self.conn.executemany(sql, rows).fetchall()

    def check_locks(self) -> None:
        _check_locks(self, "apsw", lambda: self.conn.txn_state("main") == apsw.SQLITE_TXN_WRITE)

    def begin(self, may_take_over: bool) -> tuple[Driver, End]:
        conn = self.conn
        if conn.in_transaction:
            conn.execute("SAVEPOINT relay")
            hook = object()
            conn.set_commit_hook(_refuse_commit, id=hook)
            return self, partial(self._end_nested, hook)
        conn.execute("BEGIN IMMEDIATE")
        # After an error that rolls back, each later write would commit by itself.
        conn.set_commit_hook(_refuse_commit, id=Apsw)
        return self, self._end

    def _end(self, error: BaseException | None) -> None:
        conn = self.conn
        conn.set_commit_hook(None, id=Apsw)
        try:
            if error is None:
                if not conn.in_transaction:
                    raise ended_early()
                conn.execute("COMMIT")
        finally:
            if conn.in_transaction:
                conn.execute("ROLLBACK")

    def _end_nested(self, hook: object, error: BaseException | None) -> None:
        self.conn.set_commit_hook(None, id=hook)
        _end_savepoint(self, error)

    @contextmanager
    def without_commits(self, *, is_pooled: bool = False) -> Iterator[None]:
        conn, hook, rollbacks = self.conn, object(), []
        conn.set_commit_hook(_refuse_commit, id=hook)
        conn.set_rollback_hook(lambda: rollbacks.append(True), id=hook)
        try:
            yield
        finally:
            conn.set_commit_hook(None, id=hook)
            conn.set_rollback_hook(None, id=hook)
        if rollbacks:
            raise ended_early()


def _refuse_commit() -> NoReturn:
    raise ended_early()


class _OwnApsw(Apsw):
    __slots__ = ()

    is_ours = True


class Sqlite3(Driver):
    __slots__ = ()

    @property
    def autocommits(self) -> bool:
        mode = getattr(self.conn, "autocommit", _LEGACY)
        return bool(self.conn.isolation_level is None if mode == _LEGACY else mode)

    def execute(self, sql: str, parameters: Parameters = ()) -> list[Any]:
        conn = self.conn
        cursor = conn.cursor()
        cursor.row_factory = None
        text_factory, conn.text_factory = conn.text_factory, str
        try:
            return list(cursor.execute(sql, parameters))
        finally:
            conn.text_factory = text_factory

    def executemany(self, sql: str, rows: Iterable[Parameters]) -> None:
        self.conn.executemany(sql, rows)

    def check_locks(self) -> None:
        _check_locks(self, "sqlite3", lambda: self.in_transaction and has_written(self))

    def begin(self, may_take_over: bool) -> tuple[Driver, End]:
        conn = self.conn
        # With `autocommit=False` a transaction is always open.
        is_always_open = getattr(conn, "autocommit", None) is False
        if conn.in_transaction and not (is_always_open and may_take_over and not has_written(self)):
            conn.execute("SAVEPOINT relay")
            return self, partial(_end_savepoint, self)
        self.rollback()
        restore = self._begin_before_writes()
        try:
            conn.execute("BEGIN IMMEDIATE")
            # After an error that rolls back, a write begins a transaction that lacks this.
            conn.execute("SAVEPOINT relay")
        except BaseException as error:
            self._end(restore, error)
            raise
        return self, partial(self._end, restore)

    def _end(self, restore: Callable[[], None], error: BaseException | None) -> None:
        try:
            if error is None:
                _end_savepoint(self, None)
                self.conn.execute("COMMIT")
        finally:
            self.rollback()
            restore()

    def _begin_before_writes(self) -> Callable[[], None]:
        """Let no write commit by itself. Returns the way back, which may commit."""
        conn = self.conn
        level, mode = conn.isolation_level, getattr(conn, "autocommit", _LEGACY)
        conn.isolation_level = level or "IMMEDIATE"
        if mode != _LEGACY:
            conn.autocommit = _LEGACY

        def restore() -> None:
            conn.isolation_level = level
            if mode != _LEGACY:
                conn.autocommit = mode

        return restore

    @contextmanager
    def without_commits(self, *, is_pooled: bool = False) -> Iterator[None]:
        """The module has no commit hook, so an authorizer turns the statements into nothing.

        A library that saw its commit succeed would give a pooled connection to its next user.
        """
        conn, has_rolled_back = self.conn, False

        def authorize(action: int, word: str | None, *_: object) -> int:
            nonlocal has_rolled_back
            if has_rolled_back and is_pooled:
                return apsw.SQLITE_OK
            if action != apsw.SQLITE_TRANSACTION:
                return apsw.SQLITE_OK if conn.in_transaction else apsw.SQLITE_DENY
            if word == "ROLLBACK":
                has_rolled_back = True
                return apsw.SQLITE_OK if is_pooled else apsw.SQLITE_IGNORE
            return apsw.SQLITE_DENY if is_pooled or word == "BEGIN" else apsw.SQLITE_IGNORE

        # After an error that rolls back, even a cached write then needs a BEGIN, which is denied.
        restore = self._begin_before_writes()
        conn.set_authorizer(authorize)
        try:
            yield
            if has_rolled_back or not conn.in_transaction:
                raise ended_early()
        finally:
            # A pool may have closed the connection that it got back.
            with suppress(conn.ProgrammingError):
                # A new authorizer also expires the statements that were emptied.
                conn.set_authorizer(lambda *_: apsw.SQLITE_IGNORE)
                restore()
                conn.set_authorizer(None)


class InRunSync(Driver):
    """SQLAlchemy's wrapper of aiosqlite, whose `run_async` lets the event loop go on meanwhile."""

    __slots__ = ()

    def _call(self, use: Callable[[Driver], _T]) -> _T:
        result: _T = self.conn.run_async(
            lambda conn: on_its_thread(conn, lambda inner: use(Sqlite3(inner)))
        )
        return result

    @property
    def in_transaction(self) -> bool:
        return bool(self.conn.driver_connection.in_transaction)

    @property
    def autocommits(self) -> bool:
        return self._call(lambda db: db.autocommits)

    def execute(self, sql: str, parameters: Parameters = ()) -> list[Any]:
        return self._call(lambda db: db.execute(sql, parameters))

    def executemany(self, sql: str, rows: Iterable[Parameters]) -> None:
        self._call(lambda db: db.executemany(sql, rows))

    write = execute

    def check_locks(self) -> None:
        self._call(lambda db: db.check_locks())

    def begin(self, may_take_over: bool) -> tuple[Driver, End]:
        _, end = self._call(lambda db: db.begin(may_take_over))
        return self, lambda error: self._call(lambda _: end(error))

    @contextmanager
    def without_commits(self, *, is_pooled: bool = False) -> Iterator[None]:
        guard = self._call(lambda db: db.without_commits(is_pooled=is_pooled))
        end = self._call(lambda _: entered(guard)[1])
        try:
            yield
        except BaseException as error:
            self._call(partial(lambda raised, _: end(raised), error))
            raise
        self._call(lambda _: end(None))

    def sleep(self, seconds: float) -> None:
        import asyncio

        self.conn.run_async(lambda _: asyncio.sleep(seconds))


ADAPTERS: dict[str, Callable[[Connection], Handle]] = {
    "apsw.Connection": Apsw,
    "relay.OwnConnection": _OwnApsw,
    "sqlite3.Connection": Sqlite3,
    "sqlalchemy.AsyncAdapt_aiosqlite_connection": InRunSync,
}


async def on_its_thread(conn: Connection, function: Callable[[Connection], _T]) -> _T:
    """Call a function with aiosqlite's sqlite3 connection. aiosqlite has no public way to."""
    result: _T = await conn._execute(copy_context().run, function, conn._conn)
    return result


def entered(block: AbstractContextManager[_T]) -> tuple[_T, End]:
    """Enter a `with` block, which another call is to leave."""

    def end(error: BaseException | None) -> None:
        block.__exit__(error and type(error), error, error and error.__traceback__)  # type: ignore[arg-type]

    return block.__enter__(), end


def has_written(db: Driver) -> bool:
    """Whether the open transaction has.

    sqlite3 cannot ask. But SQLite ignores a change of journal mode once a page has changed.
    """
    [(mode,)] = db.execute("PRAGMA main.journal_mode")
    other = "memory" if mode == "off" else "off"
    try:
        if db.execute(f"PRAGMA main.journal_mode = {other}") == [(mode,)]:
            return True
    except Exception as error:
        if "cannot change out of wal mode" not in str(error):
            raise
    else:
        db.execute(f"PRAGMA main.journal_mode = {mode}")
    return False


def _end_savepoint(db: Driver, error: BaseException | None) -> None:
    try:
        if error is not None:
            db.write("ROLLBACK TO relay")
        db.write("RELEASE relay")
    except Exception as failure:
        db.rollback()
        # Some errors, such as a full disk, roll the whole transaction back by themselves.
        if "no such savepoint" not in str(failure):
            raise
        if error is None:
            raise ended_early() from None


def _check_locks(db: Driver, library: str, is_writing: Callable[[], bool]) -> None:
    if file := db.file:
        locks = process_locks.on(file, library)
        if not locks.are_held() and db.execute("PRAGMA journal_mode") == [("wal",)]:
            locks.take_again(is_writing=is_writing())
