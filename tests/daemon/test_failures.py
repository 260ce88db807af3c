"""The three kinds of failure: an outage, a refusal and an invalid row."""

import pytest

from tests.support import outbox
from tests.support.client import Client
from tests.support.nats_server import NatsServer, permissions
from tests.support.processes import cli
from tests.support.waiting import until


def bodies(client, stream="ORDERS"):
    return [message.data.decode() for message in client.messages(stream)]


def test_outage_is_charged_to_the_oldest_row_and_kills_none(conn, server, client, relay_to_orders):
    server.kill()
    outbox.fill(conn, 3)
    daemon = relay_to_orders("--max-attempts", 1)
    until(lambda: outbox.row(conn, 1)["attempts"] >= 3)
    assert "cannot connect" in outbox.row(conn, 1)["last_error"]
    assert (outbox.count(conn, "pending"), outbox.row(conn, 2)["attempts"]) == (3, 0)
    assert (daemon.get("/healthz")[0], daemon.get("/readyz")[0]) == (200, 503)
    assert daemon.metric("relay_broker_connected") == 0
    assert daemon.metric("relay_publish_failures_total", reason="outage") >= 3
    until(lambda: daemon.metric("relay_pending_messages") == 3)
    assert daemon.metric("relay_oldest_pending_age_seconds") > 0
    server.start()
    until(lambda: outbox.count(conn, "published") == 3)
    assert bodies(client) == ["0", "1", "2"]


def test_row_without_a_stream_holds_its_key_until_there_is_one(conn, client, relay_to_orders):
    outbox.insert(conn, "invoices.sent", "first", key="k")
    outbox.insert(conn, "orders.created", "second", key="k")
    outbox.insert(conn, "orders.created", "free")
    daemon = relay_to_orders()
    until(lambda: outbox.row(conn, 1)["attempts"] >= 2)
    refused = outbox.row(conn, 1)
    assert (refused["status"], refused["refusals"]) == ("pending", refused["attempts"])
    assert "no stream takes invoices.sent" in refused["last_error"]
    assert 0 < refused["retry_at_ms"] - refused["failed_at_ms"] <= 30_000
    assert bodies(client) == ["free"]
    until(lambda: daemon.metric("relay_held_keys") == 1)
    client.update_stream("ORDERS", subjects=["orders.>", "invoices.>"])
    until(lambda: outbox.count(conn, "published") == 3)
    assert bodies(client) == ["free", "first", "second"]


@pytest.mark.parametrize("junk", [None, b"hello", b"", b'{"stream":"X","seq":0,"duplicate":true}'])
def test_plain_subscriber_is_no_stream(conn, client, relay_to_orders, junk):
    client.listen("invoices.>", reply=junk)
    outbox.insert(conn, "invoices.sent")
    relay_to_orders("--ack-timeout", "0.5s", "--max-attempts", 1)
    until(lambda: "no ack in 0.5 s" in (outbox.row(conn, 1)["last_error"] or ""))
    assert (outbox.row(conn, 1)["status"], outbox.row(conn, 1)["refusals"]) == ("pending", 0)


def test_max_attempts_counts_refusals(conn, relay_to_orders):
    outbox.insert(conn, "homeless")
    outbox.insert(conn, "homeless")
    relay_to_orders("--max-attempts", 2)
    until(lambda: outbox.count(conn, "dead") == 2)
    assert [outbox.row(conn, id_)["refusals"] for id_ in (1, 2)] == [2, 2]


def test_backoff_goes_on_where_an_earlier_relay_left_it(conn, relay_to_orders):
    outbox.insert(conn, "homeless", attempts=10, refusals=10)
    relay_to_orders()
    tried = until(lambda: (row := outbox.row(conn, 1))["attempts"] > 10 and row)
    assert tried["retry_at_ms"] - tried["failed_at_ms"] >= 15_000


@pytest.mark.parametrize("on_dead", ["hold", "skip"])
def test_dead_row_holds_its_key_unless_told_to_skip(db, conn, server, client, on_dead):
    client.add_stream("ORDERS", ["orders.>"])
    outbox.insert(conn, body="before", key="k")
    outbox.insert(conn, headers="[1]", key="k")
    outbox.insert(conn, body="after", key="k")
    once = ("run", "--db", db, "--nats", server.url, "--once", "--on-dead", on_dead)
    cli(*once, expect=1)
    cli(*once, expect=1 if on_dead == "hold" else 0)
    assert bodies(client) == ["before"] + ["after"] * (on_dead == "skip")


def test_each_invalid_row_is_dead_with_its_cause(conn, client, relay_to_orders):
    client.add_stream("VICTIM", ["victim"])
    invalid = [
        ("subject", {"subject": "$JS.API.STREAM.DELETE.VICTIM"}),
        ("subject", {"subject": "orders.>"}),
        ("subject", {"subject": "orders.a b"}),
        ("subject", {"subject": "_relay.redo.ORDERS.billing"}),
        ("subject", {"subject": None}),
        ("subject", {"subject": "orders." + "x" * 4000}),
        ("headers", {"headers": '{"nats-expected-last-msg-id": "x"}'}),
        ("headers", {"headers": '{"A": "x\\r\\nNats-Rollup: all"}'}),
        ("headers", {"headers": "[" * 60_000}),
        ("headers", {"headers": '{"A": "%s"}' % ("x" * 70_000)}),
        ("message_id", {"message_id": "a\nb"}),
        ("message_id", {"message_id": ""}),
        ("key", {"key": "k" * 2000}),
        ("deliver_at_ms", {"deliver_at_ms": "tomorrow"}),
        ("max_payload", {"body": b"x" * (1024 * 1024 - 5)}),
    ]
    for _, columns in invalid:
        outbox.insert(conn, **columns)
        outbox.insert(conn)
    daemon = relay_to_orders()
    until(lambda: outbox.count(conn, "pending") == 0)
    dead = conn.execute("SELECT last_error FROM relay_outbox WHERE status = 'dead' ORDER BY id")
    for (named, _), (error,) in zip(invalid, dead.fetchall(), strict=True):
        assert named in error
        assert len(error) <= 500
    assert client.count("ORDERS") == len(invalid)
    assert "error" not in client.info("VICTIM")
    assert daemon.metric("relay_broker_connects_total") == 1


def test_header_that_mentions_the_id_does_not_defeat_deduplication(conn, client, relay_to_orders):
    for _ in range(2):
        outbox.insert(conn, message_id="same", headers='{"A": "about Nats-Msg-Id"}')
    relay_to_orders()
    until(lambda: outbox.count(conn, "published") == 2)
    assert client.count("ORDERS") == 1


@pytest.mark.parametrize("mode", [("--stream", "ORDERS", "--subjects", "orders.>"), ("--core",)])
def test_denied_subject_waits_for_permission(db, conn, tmp_path, nats_version, start_relay, mode):
    with NatsServer(tmp_path, nats_version, permissions('"orders.Secret"')) as server:
        outbox.fill(conn, 300, first=0)
        outbox.insert(conn, "orders.Secret")
        outbox.fill(conn, 300, first=300)
        login = ("--user", "relay", "--password", "p")
        start_relay("--db", db, "--nats", server.url, *login, *mode)
        until(lambda: outbox.count(conn, "published") == 600)
        until(lambda: "permission denied" in (outbox.row(conn, 301)["last_error"] or ""))
        assert outbox.row(conn, 301)["status"] == "pending"
        server.reload(permissions())
        until(lambda: outbox.count(conn, "published") == 601)


def test_denied_inbox_is_an_outage_that_names_the_remedy(db, conn, tmp_path, nats_version):
    config = permissions(subscribe_deny='"_INBOX.>"')
    with NatsServer(tmp_path, nats_version, config) as server:
        with Client(server.url, user="admin", password="p") as client:
            client.add_stream("ORDERS", ["orders.>"])
        outbox.insert(conn)
        once = ("run", "--db", db, "--nats", server.url, "--user", "relay", "--password", "p")
        assert "--inbox-prefix" in cli(*once, "--once", expect=1).stderr
        assert "--inbox-prefix" in outbox.row(conn, 1)["last_error"]
        cli(*once, "--once", "--inbox-prefix", "_INBOX_relay")


def test_user_without_the_jetstream_api_can_still_publish(db, conn, tmp_path, nats_version):
    with NatsServer(tmp_path, nats_version, permissions('"$JS.API.>"')) as server:
        with Client(server.url, user="admin", password="p") as client:
            client.add_stream("ORDERS", ["orders.>"])
        outbox.fill(conn, 500)
        cli("run", "--db", db, "--nats", server.url, "--user", "relay", "--password", "p", "--once")
    assert outbox.count(conn, "published") == 500


def test_row_over_its_accounts_limit_is_dead_and_no_outage(db, conn, tmp_path, nats_version):
    account = "jetstream: enabled, users: [{user: u, password: p}], limits: {max_payload: 4096}"
    with NatsServer(tmp_path, nats_version, f"accounts {{ A: {{ {account} }} }}") as server:
        for size in (10, 10_000, 10):
            outbox.insert(conn, body="x" * size)
        login, stream = (
            ("--user", "u", "--password", "p"),
            ("--stream", "O", "--subjects", "orders.>"),
        )
        cli("run", "--db", db, "--nats", server.url, *login, *stream, "--once", expect=1)
    assert (outbox.count(conn, "published"), outbox.row(conn, 2)["status"]) == (2, "dead")
    assert "4096" in outbox.row(conn, 2)["last_error"]


def test_outage_is_not_charged_to_a_row_that_a_dead_one_holds(conn, server, relay_to_orders):
    server.kill()
    outbox.insert(conn, key="a", status="dead")
    held, free = outbox.insert(conn, key="a"), outbox.insert(conn)
    relay_to_orders()
    until(lambda: outbox.row(conn, free)["attempts"])
    assert not outbox.row(conn, held)["attempts"]
    server.start()
