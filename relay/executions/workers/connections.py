"""A worker's connections: opened through `sqlite3` or the user's function, and nothing else.

Handlers may use Django or SQLAlchemy, and a second SQLite library would drop the first's locks.
"""

import os
import resource
import sqlite3
import threading
from collections.abc import Callable, Iterator, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import apsw

from relay.errors import ConfigError, RelayError
from relay.executions.access import commits_with_handler
from relay.executions.workers.definition import Handler, Plan, positional_parameters
from relay.executions.workers.transaction import HandlerTransaction
from relay.files.access import check_access, init_command
from relay.schema import schema
from relay.schema.opening import BUSY_TIMEOUT_MS
from relay.sqlite import frameworks
from relay.sqlite.awaiting import is_async
from relay.sqlite.handle import Connection, Driver, damaged, handle, is_damaged, is_locked
from relay.sqlite.transaction import before_writes

_T = TypeVar("_T")


class NoConnection(RelayError):
    """The worker could not get a connection for a handler."""


class Connections:
    """Any thread may open one. Those that handlers are done with are kept for their next calls."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        #: For handlers. Each takes two descriptors, and the rest are for databases and sockets.
        self.most = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 6
        #: Oldest first. A handler may have set its connection up in its own way.
        self._idle: list[tuple[Path, Handler, Connection]] = []
        self._lock = threading.Lock()

    def open(self, path: Path) -> Connection:
        if (connect := self._plan.connect) is None:
            return _open_sqlite3(path)
        return connect(*[str(path)][: positional_parameters(connect)])

    @contextmanager
    def checked(self, path: Path) -> Iterator[Driver]:
        """A connection for the worker itself, which never waits for a lock."""
        check_access(path, writable=True)
        with ExitStack() as stack:
            try:
                db = self._own(path, stack)
                db.execute("PRAGMA busy_timeout = 0")
                if db.execute("PRAGMA journal_mode") != [("wal",)]:
                    raise ConfigError(f"{path} is not in WAL mode; run {init_command(path)}")
                schema.require_format(db)
                # A group's statement journal need not touch the disk. But the change would drop
                # any temporary objects that the user's `connect` has made.
                if all(name != "temp" for _, name, _ in db.execute("PRAGMA database_list")):
                    db.execute("PRAGMA temp_store = MEMORY")
            except Exception as error:
                if isinstance(error, RelayError) or is_locked(error):
                    raise
                if is_damaged(error):
                    raise damaged(path) from None
                remedy = "check the Worker's connect" if self._plan.connect else "check the path"
                raise ConfigError(f"cannot open {path}: {error}; {remedy}") from None
            stack.callback(self._close_idle, lambda: [e for e in self._idle if e[0] is path])
            yield db

    def _own(self, path: Path, stack: ExitStack) -> Driver:
        conn = self.open(path)
        handlers = [handler for handler in self._plan.handlers if handler.takes_connection]
        if is_async(conn):
            if not hasattr(conn, "sync_session"):
                raise ConfigError("an asynchronous connect must be an async_sessionmaker; pass one")
            _refuse([h for h in handlers if not h.may_be_async], "an AsyncSession", "make it async")
            _require_same(conn.sync_session.get_bind().url.database, path)
            return handle(stack.enter_context(closing(_open_sqlite3(path)))).driver
        stack.callback(conn.close)
        adapter = handle(conn)
        if isinstance(adapter, frameworks.Django):
            remedy = "make it a plain function, as Django runs no query on an event loop"
            _refuse([h for h in handlers if h.may_be_async], "Django's connection", remedy)
        elif isinstance(adapter, frameworks.SQLAlchemy):
            # No handler must get it from the pool, with no busy timeout.
            adapter._core().detach()
        db = adapter.driver
        db.commit()
        _require_same(db.file, path)
        if self._plan.connect and handlers and _is_tied_to_its_thread(db.conn):
            remedy = "pass check_same_thread=False, so that the worker can free its write lock"
            _refuse(handlers, "a connection that is tied to its thread", remedy)
        return db

    def take(self, path: Path, handler: Handler) -> Connection:
        with self._lock:
            for at in reversed(range(len(self._idle))):
                if self._idle[at][1] is handler and self._idle[at][0] is path:
                    return self._idle.pop(at)[2]
        # The new one takes the descriptors of an idle one, if there is any.
        self._close_idle(lambda: self._idle[:1] if len(self._idle) > self.most // 8 else [])
        try:
            return self.open(path)
        except Exception as error:
            raise NoConnection(f"the worker cannot open a connection: {error}") from error

    def keep(self, path: Path, handler: Handler, conn: Connection) -> None:
        with self._lock:
            self._idle.append((path, handler, conn))

    def _close_idle(self, choose: Callable[[], list[Any]]) -> None:
        with self._lock:
            for entry in choose():
                self._idle.remove(entry)
                entry[2].close()


def _open_sqlite3(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(
        f"{path.as_uri()}?mode=rw",
        uri=True,
        timeout=BUSY_TIMEOUT_MS / 1000,
        check_same_thread=False,
        # A group's statements differ with its size.
        cached_statements=1024,
    )


def _require_same(opened: str | None, path: Path) -> None:
    if not (opened and os.path.exists(opened) and os.path.samefile(opened, path)):
        raise ConfigError(
            f"the Worker's connect opened {opened or 'a database in memory'} in place of {path};"
            " make them the same file, with a connect that takes the path if there are many"
        )


def _refuse(handlers: list[Handler], what: str, remedy: str) -> None:
    if handlers:
        raise ConfigError(f"the handler {handlers[0].name} cannot be given {what}; {remedy}")


def _is_tied_to_its_thread(conn: Connection) -> bool:
    with ThreadPoolExecutor(1) as other:
        return isinstance(other.submit(conn.cursor).exception(), sqlite3.ProgrammingError)


class BorrowedConnection:
    """A handler's `conn` for one attempt, with its framework kept in step with the transaction."""

    def __init__(
        self,
        conn: Connection,
        on_writing: Callable[[bool], None],
        keep: Callable[[Connection], None] | None,
        *,
        is_pooled: bool = True,
    ) -> None:
        """`keep` gets a connection that can be used again. It is None for a test's own.

        Without `is_pooled`, SQLAlchemy's pool keeps none open for a database that is one of many.
        """
        self.conn, self.is_async = conn, is_async(conn)
        self.transaction = HandlerTransaction(on_writing, nests=keep is None)
        self._keep, self._is_pooled = keep, is_pooled
        self._db = db = handle(conn.sync_session if self.is_async else conn)
        self._undo = ExitStack()
        self._is_reusable = False
        #: For Django, each call of `on_commit` that waits for the real commit.
        self._hooks: list[Callable[[], None]] = []
        if isinstance(db, frameworks.SQLAlchemy):
            self._borrow_sqlalchemy()
        elif isinstance(db, frameworks.Django):
            self._borrow_django()
        else:
            self._undo.callback(lambda: self._is_reusable and keep and keep(conn))
            self.conn = self.transaction.attach(conn)
            self._db = db = handle(self.conn)
        commits_with_handler.set(db.conn)
        if not isinstance(db, frameworks.SQLAlchemy) and db.driver.autocommits:
            before_writes[id(db.conn)] = self.transaction.begin_writing
            self._undo.callback(before_writes.pop, id(db.conn))

    def _borrow_django(self) -> None:
        """Its `atomic` blocks become savepoints, so `on_commit` must wait for longer."""
        conn, driver = self._db.conn, self._db.driver.conn
        on_commit, mode = conn.on_commit, getattr(conn, "transaction_mode", None)
        self._test_hooks = len(conn.run_on_commit)

        def defer(func: Callable[[], object], robust: bool = False) -> None:
            on_commit(partial(self._hooks.append, partial(on_commit, func, robust)))

        def restore() -> None:
            del conn.close, conn.on_commit, conn.run_on_commit[self._test_hooks :]
            conn.transaction_mode, conn.needs_rollback = mode, False
            conn.connection = driver if self._is_reusable else None
            if self._keep:
                conn.close()

        conn.connection, conn.transaction_mode = self.transaction.attach(driver), "IMMEDIATE"
        conn.close = lambda: None
        # The `atomic` block of a test keeps them waiting by itself.
        conn.on_commit = on_commit if conn.in_atomic_block else defer
        self._undo.callback(restore)

    def _borrow_sqlalchemy(self) -> None:
        """A session is bound to one connection, so that its `commit` gives none back to a pool."""
        conn, is_session = self._db.conn, isinstance(self._db, frameworks.Session)
        if self._keep is None or not is_session:
            self._attach(conn.connection() if is_session else conn)
            if self._keep is None:
                conn.commit = self._db.flush
                self._undo.callback(delattr, conn, "commit")
            return
        get_bind, engine, bound = conn.get_bind, conn.get_bind(), list[Connection]()

        def bind(*arguments: Any, **options: Any) -> Any:
            if (found := get_bind(*arguments, **options)) is not engine:
                return found
            if not bound:
                try:
                    bound.append(engine.engine.connect())
                except Exception as error:
                    raise NoConnection(f"the worker cannot open a connection: {error}") from error
                self._attach(bound[0])
            return bound[0]

        conn.get_bind = bind
        self._undo.callback(delattr, conn, "get_bind")

    def _attach(self, core: Connection) -> None:
        owner, name = core.connection, "dbapi_connection"
        if self.is_async:
            owner, name = owner.driver_connection, "_connection"
        driver = getattr(owner, name)
        if self.is_async and _is_tied_to_its_thread(driver):
            raise ConfigError(
                "a handler cannot be given this AsyncSession, as its connection is tied to its"
                ' thread; give the engine connect_args={"check_same_thread": False}'
            )

        def restore() -> None:
            if self._is_reusable:
                setattr(owner, name, driver)
            if self._keep:
                if not (self._is_reusable and self._is_pooled):
                    core.detach()
                self._db.conn.close()
                core.close()

        self._undo.callback(restore)
        setattr(owner, name, self.transaction.attach(driver))

    def is_given(self, conn: Connection) -> bool:
        return handle(conn).conn is self._db.conn

    @property
    def has_writes(self) -> bool:
        """In the database, or in a session's memory."""
        conn = self._db.conn
        is_dirty = isinstance(self._db, frameworks.Session) and (
            conn.new or conn.deleted or any(map(conn.is_modified, conn.dirty))
        )
        return bool(self.transaction.is_writing or is_dirty)

    def has_writes_of(self, steps: Set[str]) -> bool:
        """Whether any may be theirs. A session does not tell who has changed its objects."""
        if isinstance(self._db, frameworks.Session):
            return bool(steps) and self.has_writes
        return bool(steps) and not self.transaction.writers.isdisjoint({*steps, None})

    async def run(self, function: Callable[[], _T]) -> _T:
        """Where an AsyncSession can be used without `await`."""
        return await self.conn.run_sync(lambda _: function()) if self.is_async else function()

    def flush(self) -> None:
        self._db.flush()
        if isinstance(self._db, frameworks.Django):
            self._db.conn.validate_no_broken_transaction()

    def commit(self) -> None:
        self.transaction.commit()
        while self._hooks:
            self._hooks.pop(0)()
            self.transaction.commit()
        if isinstance(self._db, frameworks.Django):
            self._test_hooks = len(self._db.conn.run_on_commit)

    def rollback(self, *, for_good: bool = False) -> None:
        conn = self._db.conn
        self._hooks.clear()
        if isinstance(self._db, frameworks.Django):
            conn.needs_rollback = False
            del conn.run_on_commit[self._test_hooks :]
        elif isinstance(self._db, frameworks.Session) and self._keep is None:
            conn.expunge_all()
        elif isinstance(self._db, frameworks.Session):
            conn.rollback()
        self.transaction.rollback(for_good=for_good)

    def release(self) -> None:
        """What is not committed is rolled back."""
        if self.has_writes and self._keep is None:
            self.rollback()
        self._is_reusable = self.transaction.release()
        with suppress(apsw.Error, sqlite3.Error):
            self._undo.close()
