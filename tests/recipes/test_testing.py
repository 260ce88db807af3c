"""`relay.testing`, and the examples of docs/testing.md."""

import asyncio
import sqlite3
from contextlib import closing
from datetime import UTC, datetime

import pytest
import sqlalchemy
from sqlalchemy.orm import Session

import relay
from relay import inbox, testing
from relay.testing.plugin import running
from tests.support import outbox
from tests.support.docs import code_block
from tests.support.nats_server import binaries, newest


@pytest.mark.slow
def test_the_page_passes_and_the_fixture_is_only_for_those_who_ask(tmp_path, python):
    for name in ("shop.py", "conftest.py", "test_orders.py", "test_live.py"):
        (tmp_path / name).write_text(code_block("docs/testing.md", f"# {name}\n"))
    env = {"NATS_SERVER": binaries()[newest()], "RELAY_CONFIG": tmp_path / "missing.toml"}
    assert "3 passed" in python("-m", "pytest", **env)

    (tmp_path / "conftest.py").unlink()
    (tmp_path / "test_alone.py").write_text(
        "import sys\ndef test(): assert 'relay' not in sys.modules"
    )
    assert "1 passed" in python("-m", "pytest", "test_alone.py")


@pytest.mark.slow
def test_a_live_relay_says_why_it_has_not_published(db, conn, tmp_path, monkeypatch):
    monkeypatch.setenv("NATS_SERVER", binaries()[newest()])
    with pytest.raises(relay.ConfigError, match="in memory"):
        running(":memory:", "ORDERS", "orders.>", tmp_path).__enter__()
    with running(db, "ORDERS", "orders.>", tmp_path) as live:
        outbox.insert(conn, "elsewhere")
        outbox.insert(conn)
        assert len(live.published(1)) == 1
        with pytest.raises(AssertionError, match=r"(?s)1 of 2 messages.*elsewhere"):
            live.published(2, timeout=2)
        with pytest.raises(relay.RelayError, match="No such command"):
            live.run("publish")


def test_messages_are_as_they_would_be_sent(conn):
    at = datetime(2030, 1, 1, tzinfo=UTC)
    options = {"key": "é 1", "headers": {"N": 1}, "message_id": "m", "deliver_at": at}
    relay.enqueue(conn, "a", {"b": 1}, standalone=True, **options)
    outbox.insert(conn, "b", None, message_id="plain")
    outbox.insert(conn, "c", status="discarded")
    assert testing.messages(conn) == [
        testing.Enqueued("m", "a", "é 1", {"N": "1"}, b'{"b":1}', at),
        testing.Enqueued("plain", "b", None, {}, b"", None),
    ]
    seen = []
    testing.deliver(conn, "billing", lambda _, m: seen.append(m), testing.messages(conn))
    assert [(m.id, m.key, m.headers.get("N")) for m in seen] == [
        ("m", "é 1", "1"),
        ("plain", None, None),
    ]


def test_listing_leaves_no_transaction_for_a_later_write_to_join(tmp_path):
    engine = sqlalchemy.create_engine(f"sqlite:///{tmp_path}/own.db", poolclass=sqlalchemy.NullPool)
    with Session(engine) as session:
        relay.migrate(session)
        assert testing.messages(session) == []
        relay.enqueue(session, "a", 1, standalone=True)
    with closing(sqlite3.connect(tmp_path / "own.db")) as witness:
        assert [message.json() for message in testing.messages(witness)] == [1]


def test_a_handler_that_raises_is_rolled_back_and_can_be_tried_again(conn):
    def rejecting(conn, _message):
        relay.enqueue(conn, "undone", 1)
        raise inbox.Reject

    async def forwarding(conn, message):
        relay.enqueue(conn, "forwarded", message.body)

    outbox.insert(conn)
    sent = testing.messages(conn)
    with pytest.raises(inbox.Reject):
        testing.deliver(conn, "billing", rejecting, sent)
    with pytest.raises(relay.InvalidArgument, match="deliver_async"):
        testing.deliver(conn, "billing", forwarding, sent)
    with pytest.raises(relay.InvalidArgument, match="generator"):
        testing.deliver(conn, "billing", lambda *_: (yield), sent)
    asyncio.run(testing.deliver_async(conn, "billing", forwarding, sent * 2))
    assert [m.subject for m in testing.messages(conn)] == ["orders.created", "forwarded"]
