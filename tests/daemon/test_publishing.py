"""The main job, on each nats-server."""

import subprocess
import sys

import pytest

from relay.clock import now_ms
from tests.support import outbox
from tests.support.client import Client
from tests.support.nats_server import NatsServer
from tests.support.processes import cli, cli_json, environment
from tests.support.waiting import until

PRODUCER = r"""
import sqlite3, sys
conn = sqlite3.connect(sys.argv[1])
insert = "INSERT INTO relay_outbox (subject, body, headers) VALUES ('orders.created', ?, ?)"
conn.execute(insert, ('{"é":  1}\r\n', '{"Trace-Id": "é b", "Count": 1.50, "Ok": true}'))
conn.commit()
conn.execute(insert, ("rolled back", None))
conn.rollback()
for body in (bytes(range(256)), "", b"", None, 42):
    conn.execute(insert, (body, None))
    conn.commit()
"""


def test_bodies_from_another_process_arrive_byte_for_byte(db, conn, client, relay_to_orders):
    relay_to_orders().ready()
    subprocess.run([sys.executable, "-c", PRODUCER, db], check=True)
    until(lambda: outbox.count(conn, "published") == 6)
    messages = client.messages("ORDERS")
    bodies = ['{"é":  1}\r\n'.encode(), bytes(range(256)), b"", b"", b"", b"42"]
    assert [message.data for message in messages] == bodies
    first = outbox.row(conn, 1)
    assert messages[0].headers == {
        "Nats-Msg-Id": first["message_id"],
        "Trace-Id": "é b",
        "Count": "1.50",
        "Ok": "true",
    }
    assert (first["attempts"], first["last_error"]) == (0, None)
    assert first["published_at_ms"] >= first["created_at_ms"]
    marks = conn.execute("SELECT message_id, stream, stream_seq FROM relay_outbox").fetchall()
    assert marks == [(message.message_id, "ORDERS", message.seq) for message in messages]


@pytest.mark.parametrize("keys", [None, 1, 50])
def test_backlog_arrives_once_with_keys_in_order(conn, client, relay_to_orders, keys):
    outbox.fill(conn, 3000, keys=keys)
    daemon = relay_to_orders()
    until(lambda: outbox.count(conn, "published") == 3000)
    messages = client.messages("ORDERS")
    outbox.assert_once_and_in_order(messages, 3000, keys or 1)
    landed = {message.message_id: message.seq for message in messages}
    for message_id, seq in conn.execute("SELECT message_id, stream_seq FROM relay_outbox"):
        assert seq in (None, landed[message_id])
    until(lambda: daemon.metric("relay_messages_published_total") == 3000)
    assert daemon.metric("relay_publish_latency_seconds_count") == 3000


def test_commit_wakes_the_relay_without_a_poll(conn, client, relay_to_orders):
    relay_to_orders("--poll-interval", "1h").ready()
    conn.pragma("synchronous", "FULL")
    for number in range(1, 21):
        outbox.insert(conn)
        until(lambda number=number: client.count("ORDERS") == number)


def test_delayed_row_waits_without_holding_its_key(conn, client, relay_to_orders):
    relay_to_orders().ready()
    due_at_ms = now_ms() + 1500
    outbox.insert(conn, body="later", key="k", deliver_at_ms=due_at_ms)
    outbox.insert(conn, body="never", key="k", deliver_at_ms=due_at_ms + 3_600_000)
    outbox.insert(conn, body="now", key="k")
    until(lambda: outbox.count(conn, "published") == 2)
    assert {message.data for message in client.messages("ORDERS")} == {b"now", b"later"}
    assert outbox.row(conn, 1)["published_at_ms"] >= due_at_ms


@pytest.mark.parametrize("count", [2, 1000])
def test_repeated_message_id_is_dropped_and_counted(conn, client, relay_to_orders, count):
    outbox.fill(conn, count)
    conn.execute("UPDATE relay_outbox SET message_id = 'twice' WHERE id <= 2")
    daemon = relay_to_orders()
    until(lambda: daemon.metric("relay_messages_published_total") == count)
    assert client.count("ORDERS") == count - 1
    assert daemon.metric("relay_duplicate_messages_total") == 1


def test_stream_that_exists_is_never_altered(conn, client, relay_to_orders):
    client.add_stream("ORDERS", ["orders.created"], max_msgs=7)
    before = client.info("ORDERS")["config"]
    daemon = relay_to_orders().ready()
    assert client.info("ORDERS")["config"] == before
    assert daemon.events("the stream lacks a subject")[0]["subject"] == "orders.>"


def test_subjects_can_be_repeated(db, server, client):
    once = ("run", "--db", db, "--nats", server.url, "--once", "--stream")
    cli(*once, "A", "--subjects", "a.>,b", "--subjects", "c")
    cli(*once, "B", env={"RELAY_SUBJECTS": "d, e"})
    assert [client.info(name)["config"]["subjects"] for name in "AB"] == [
        ["a.>", "b", "c"],
        ["d", "e"],
    ]


def test_retention_removes_only_what_is_finished(conn, client, relay_to_orders):
    outbox.fill(conn, 1200)
    outbox.insert(conn, subject="not valid")
    outbox.insert(conn, subject="homeless")
    outbox.insert(conn, status="discarded")
    relay_to_orders("--retention", "1s")
    left = "SELECT status FROM relay_outbox ORDER BY id"
    until(lambda: conn.execute(left).fetchall() == [("dead",), ("pending",)])
    assert client.count("ORDERS") == 1200


def test_core_needs_no_jetstream(db, conn, tmp_path, nats_version):
    with (
        NatsServer(tmp_path, nats_version, jetstream=False) as server,
        Client(server.url) as client,
    ):
        outbox.fill(conn, 500, keys=3)
        cli("run", "--db", db, "--nats", server.url, "--once", expect=1)
        assert "--core" in outbox.row(conn, 1)["last_error"]
        heard = client.listen("orders.>")
        cli("run", "--db", db, "--nats", server.url, "--once", "--core")
        until(lambda: len(heard) == 500)
    outbox.assert_once_and_in_order(heard, 500, 3)
    assert (outbox.count(conn, "published"), outbox.row(conn, 1)["stream_seq"]) == (500, None)


GATHERING_FOR_AN_HOUR = """
import runpy
from relay.pipeline import recorder
recorder._GATHER_S = 3600, 3600
runpy.run_module("relay", run_name="__main__")
"""


def test_end_of_a_backlog_is_marked_without_waiting_for_more(db, conn, new_server, new_client):
    new_client.add_stream("ORDERS", ["orders.>"])
    # Large rows fill a group of marks early, so that the last acks make several groups.
    outbox.fill(conn, 101, size=100_000)
    once = ("run", "--db", db, "--nats", new_server.url, "--once")
    command = [sys.executable, "-c", GATHERING_FOR_AN_HOUR, *once]
    subprocess.run(command, env=environment(), check=True, timeout=120)
    assert outbox.count(conn, "published") == 101


def test_once_sends_what_is_due_and_says_whether_all_went(db, conn, server, client):
    client.add_stream("ORDERS", ["orders.>"])
    once = ("run", "--db", db, "--nats", server.url, "--once")
    assert cli_json(*once) == {"published": 0, "unsent": 0}
    outbox.fill(conn, 2500, keys=2)
    outbox.insert(conn, deliver_at_ms=now_ms() + 3_600_000)
    assert cli_json(*once) == {"published": 2500, "unsent": 0}
    outbox.insert(conn, subject="homeless")
    outbox.insert(conn, subject="not valid")
    outbox.insert(conn)
    assert cli_json(*once, expect=1) == {"published": 1, "unsent": 2}
    server.kill()
    assert "cannot connect" in cli(*once, expect=1).stderr
    assert outbox.row(conn, 2502)["attempts"] == 2
