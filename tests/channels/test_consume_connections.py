"""`inbox.consume` beside other writers, on each kind of connection. A file has one library."""

import asyncio
import sqlite3
import time
from contextlib import AsyncExitStack, closing, suppress
from functools import partial

import aiosqlite
import apsw
import pytest
import sqlalchemy
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine
from sqlalchemy.orm import Session, sessionmaker

import relay
from relay import inbox, testing
from tests.channels.helpers import STREAM
from tests.support.docs import code_block

SYNCHRONOUS = ["apsw", "sqlite3", "core", "session", "session-own-begin", "session-autocommit"]
SYNCHRONOUS += ["sessionmaker"]
ASYNCHRONOUS = ["aiosqlite", "async-session", "async-sessionmaker"]
BUSY_TIMEOUT_S = 20


async def open_as(kind, path, stack):
    if kind in ("apsw", "sqlite3"):
        connect = (
            relay.connect if kind == "apsw" else partial(sqlite3.connect, timeout=BUSY_TIMEOUT_S)
        )
        conn = connect(path)
        return stack.enter_context(closing(conn))
    if kind == "aiosqlite":
        return await stack.enter_async_context(aiosqlite.connect(path, timeout=0.01))
    if kind.startswith("async"):
        engine = create_async_engine(f"sqlite+aiosqlite:///{path}")
        stack.push_async_callback(engine.dispose)
        return async_sessionmaker(engine) if kind.endswith("maker") else AsyncSession(engine)
    options = {"isolation_level": "AUTOCOMMIT"} if "autocommit" in kind else {}
    waits = {"timeout": BUSY_TIMEOUT_S}
    engine = sqlalchemy.create_engine(f"sqlite:///{path}", connect_args=waits, **options)
    stack.callback(engine.dispose)
    if "own-begin" in kind:
        listen = sqlalchemy.event.listen
        listen(engine, "connect", lambda driver, _: setattr(driver, "isolation_level", None))
        listen(engine, "begin", lambda conn: conn.exec_driver_sql("BEGIN IMMEDIATE"))
    if kind == "sessionmaker":
        return sessionmaker(engine)
    return stack.enter_context(engine.connect() if kind == "core" else Session(engine))


async def execute(conn, sql):
    result = conn.execute(sqlalchemy.text(sql) if hasattr(conn, "begin_nested") else sql)
    return await result if hasattr(result, "__await__") else result


@pytest.fixture
def channels(broker, new_server):
    for name in ("billing", "mail"):
        config = {"durable_name": name, "ack_policy": "explicit"}
        broker.api(f"CONSUMER.CREATE.{STREAM}.{name}", {"stream_name": STREAM, "config": config})
    for n in range(5):
        broker.run(broker.nc.jetstream().publish("orders.x", b'{"id": %d, "total": 1}' % n))
    return {"nats": new_server.url, "stream": STREAM, "retry_delay": 0.01}


async def prepared(kind, path, stack):
    conn = await open_as("apsw" if kind == "apsw" else "sqlite3", path, stack)
    conn.execute("PRAGMA journal_mode = WAL").fetchall()
    relay.migrate(conn)
    conn.execute("CREATE TABLE invoices (order_id, total)")
    return conn


async def until_invoiced(count, witness, *tasks):
    try:
        async with asyncio.timeout(60):
            while witness.execute("SELECT count(*) FROM invoices").fetchall()[0][0] < count:
                await asyncio.sleep(0.01)
    finally:
        for task in tasks:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task


@pytest.mark.parametrize("kind", SYNCHRONOUS + ASYNCHRONOUS)
def test_two_async_handlers_and_another_writer_share_a_file_and_a_loop(kind, channels, tmp_path):
    path, failed = tmp_path / "own.db", set()

    async def handler(conn, message):
        await execute(conn, f"INSERT INTO invoices VALUES ({message.json()['id']}, 1)")
        await asyncio.sleep(0.002)
        if kind in SYNCHRONOUS:
            [(timeout_ms,)] = await execute(conn, "PRAGMA busy_timeout")
            assert timeout_ms >= BUSY_TIMEOUT_S * 1000
        if message.id not in failed:
            failed.add(message.id)
            raise KeyError

    async def main():
        async with AsyncExitStack() as stack:
            other = await prepared(kind, path, stack)
            other.execute("BEGIN IMMEDIATE")
            tasks = [
                asyncio.create_task(
                    inbox.consume(await open_as(kind, path, stack), name, handler, **channels)
                )
                for name in ("billing", "mail")
            ]
            began_at_s = time.monotonic()
            await asyncio.sleep(0.05)
            assert time.monotonic() - began_at_s < BUSY_TIMEOUT_S
            other.execute("COMMIT")
            await until_invoiced(10, other, *tasks)
            return sorted(id_ for id_, _ in other.execute("SELECT * FROM invoices"))

    assert asyncio.run(main()) == sorted([*range(5)] * 2)


def test_the_manuals_session_factory_and_a_handler_that_cannot_use_it(channels, tmp_path):
    path = tmp_path / "own.db"
    page = {"inbox": inbox, "text": sqlalchemy.text, "async_sessionmaker": async_sessionmaker}
    exec(code_block("docs/reference/inbox.md", "async_sessionmaker"), page)

    async def main():
        async with AsyncExitStack() as stack:
            witness = await prepared("sqlite3", path, stack)
            sessions = await open_as("async-sessionmaker", path, stack)
            with pytest.raises(inbox.Unusable, match="async def"):
                await inbox.consume(sessions, "mail", lambda *_: None, **channels)
            assert witness.execute("SELECT * FROM relay_inbox").fetchall() == []
            billing = page["run_billing"](sessions.kw["bind"], channels["nats"])
            await until_invoiced(5, witness, asyncio.create_task(billing))
            return [id_ for id_, _ in witness.execute("SELECT * FROM invoices")]

    assert asyncio.run(main()) == [*range(5)]


def test_a_connection_keeps_a_busy_handler_of_its_own(conn, db):
    calls = []
    conn.set_busy_handler(lambda count: bool(calls.append(count)))
    asyncio.run(testing.deliver_async(conn, "billing", print, []))
    with (
        closing(relay.connect(db)) as other,
        relay.transaction(other),
        pytest.raises(apsw.BusyError),
    ):
        conn.execute("BEGIN IMMEDIATE")
    assert calls


@pytest.mark.parametrize("kind", [k for k in SYNCHRONOUS + ASYNCHRONOUS if "autocommit" not in k])
def test_a_handler_that_commits_and_then_fails_is_rejected_and_can_be_redone(kind, tmp_path):
    path, message = tmp_path / "own.db", testing.Enqueued("a", "orders.x", None, {}, b"", None)

    async def invoice(conn, _message):
        await execute(conn, "INSERT INTO invoices VALUES (1, 1)")

    async def commit_and_fail(conn, message):
        await invoice(conn, message)
        done = conn.execute("COMMIT") if kind == "apsw" else conn.commit()
        if kind in ASYNCHRONOUS:
            await done
        raise KeyError

    async def main():
        async with AsyncExitStack() as stack:
            witness, conn = await prepared(kind, path, stack), await open_as(kind, path, stack)
            with pytest.raises(inbox.Reject, match="committed and then raised KeyError"):
                await testing.deliver_async(conn, "billing", commit_and_fail, [message])
            await testing.deliver_async(conn, "billing", invoice, [message] * 2)
            assert witness.execute("SELECT count(*) FROM invoices").fetchall() == [(2,)]

    asyncio.run(main())
