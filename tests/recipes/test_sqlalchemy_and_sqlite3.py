"""Transactions on connections of the standard library. apsw never opens these tests' files."""

import sqlite3
from contextlib import closing, suppress

import pytest
import sqlalchemy
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, scoped_session

import relay


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "own.db"
    with closing(sqlite3.connect(path)) as conn:
        conn.execute("PRAGMA journal_mode = WAL")
        conn.execute("CREATE TABLE orders (id INTEGER PRIMARY KEY)")
        relay.migrate(conn)
    return path


def committed(path):
    """The orders, and the messages that announce them."""
    queries = ("SELECT id FROM orders", "SELECT CAST(body AS INTEGER) FROM relay_outbox")
    with closing(sqlite3.connect(path)) as conn:
        return [[value for (value,) in conn.execute(sql)] for sql in queries]


def is_locked(path):
    with closing(sqlite3.connect(path, timeout=0)) as other:
        try:
            other.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError:
            return True
    return False


def engine_for(path, cleanup, **options):
    engine = sqlalchemy.create_engine(f"sqlite:///{path}", **options)
    cleanup.callback(engine.dispose)
    return engine


def open_connection(kind, path, cleanup):
    if kind.startswith("sqlite3"):
        level = None if "autocommit" in kind else ""
        return cleanup.enter_context(closing(sqlite3.connect(path, isolation_level=level)))
    options = {"isolation_level": "AUTOCOMMIT"} if "autocommit" in kind else {}
    engine = engine_for(path, cleanup, **options)
    if "own-begin" in kind:
        listen = sqlalchemy.event.listen
        listen(engine, "connect", lambda driver, _: setattr(driver, "isolation_level", None))
        listen(engine, "begin", lambda conn: conn.exec_driver_sql("BEGIN IMMEDIATE"))
    if kind.startswith("core"):
        return cleanup.enter_context(engine.connect())
    session = cleanup.enter_context(Session(engine))
    return scoped_session(lambda: session) if kind == "scoped" else session


JOINING = ["sqlite3", "core", "core-own-begin", "session", "session-own-begin", "scoped"]
AUTOCOMMIT = ["sqlite3-autocommit", "core-autocommit", "session-autocommit"]


@pytest.fixture(params=JOINING + AUTOCOMMIT)
def own(request, path, cleanup):
    return open_connection(request.param, path, cleanup)


def place(conn, number):
    if isinstance(conn, sqlite3.Connection):
        conn.execute("INSERT INTO orders VALUES (?)", (number,))
    elif isinstance(conn, sqlalchemy.Connection):
        conn.execute(sqlalchemy.insert(Order).values(id=number))
    else:
        conn.add(Order(id=number))
    relay.enqueue(conn, "orders.created", number)


def test_a_block_takes_the_lock_first_and_commits_at_its_end(own, path):
    with relay.transaction(own):
        assert is_locked(path)
        place(own, 1)
        assert committed(path) == [[], []]
    assert committed(path) == [[1], [1]]
    assert not is_locked(path)


def test_a_block_that_raises_leaves_nothing_for_the_next_one_to_commit(own, path):
    with suppress(KeyError), relay.transaction(own):
        place(own, 1)
        raise KeyError
    with relay.transaction(own):
        place(own, 2)
    assert committed(path) == [[2], [2]]


def test_an_inner_block_takes_back_its_orders_with_its_messages(own, path):
    with relay.transaction(own):
        place(own, 1)
        with suppress(KeyError), relay.transaction(own):
            place(own, 2)
            raise KeyError
        with relay.transaction(own):
            place(own, 3)
        assert committed(path) == [[], []]
    assert committed(path) == [[1, 3], [1, 3]]


@pytest.mark.parametrize("kind", JOINING)
def test_messages_follow_the_librarys_own_commit_and_rollback(kind, path, cleanup):
    conn = open_connection(kind, path, cleanup)
    relay.enqueue_many(conn, [("orders.created", 7), ("orders.created", 8)])
    place(conn, 1)
    conn.rollback()
    relay.enqueue_many(conn, [("orders.created", 9)])
    place(conn, 2)
    assert committed(path) == [[], []]
    conn.commit()
    assert committed(path) == [[2], [9, 2]]


@pytest.mark.parametrize("kind", AUTOCOMMIT)
def test_a_message_that_would_commit_by_itself_is_refused(kind, path, cleanup):
    conn = open_connection(kind, path, cleanup)
    with pytest.raises(relay.NotInTransaction):
        relay.enqueue(conn, "orders.created", 1)
    with pytest.raises(relay.NotInTransaction):
        relay.enqueue_many(conn, [("orders.created", 1)])
    assert committed(path) == [[], []]


def test_a_standalone_message_commits_by_itself(own, path):
    relay.enqueue(own, "orders.created", 1, standalone=True)
    assert committed(path) == [[], [1]]


def test_enqueue_flushes_no_object_that_is_still_being_built(path, cleanup):
    session = open_connection("session", path, cleanup)
    session.add(order := Order(id=1))
    relay.enqueue(session, "orders.created", 1)
    relay.enqueue_many(session, [("orders.created", 1)])
    assert order in session.new


def test_what_is_no_connection_is_refused_by_name(path, cleanup):
    for wrong in (engine_for(path, cleanup), AsyncSession(), str(path)):
        name = type(wrong).__name__
        with pytest.raises(relay.InvalidArgument, match=f"{name} is not a SQLite connection"):
            relay.enqueue(wrong, "orders.created", 1)
        with pytest.raises(relay.InvalidArgument, match=name):
            relay.migrate(wrong)


def test_a_database_without_the_tables_says_how_to_get_them(cleanup):
    conn = cleanup.enter_context(closing(sqlite3.connect(":memory:")))
    with pytest.raises(relay.ConfigError, match=r"relay\.migrate"):
        relay.enqueue(conn, "orders.created", 1)
