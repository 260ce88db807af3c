"""Finding and repairing rows, with the daemon running."""

import os
import pty
import subprocess

import pytest

from relay.clock import now_ms
from tests.support import outbox
from tests.support.nats_server import newest
from tests.support.processes import RELAY, cli, cli_json, environment
from tests.support.waiting import until, until_shown


@pytest.fixture
def nats_version():
    return newest()


def test_status_counts_rows_and_names_what_is_wrong(db, conn):
    outbox.insert(
        conn, created_at_ms=now_ms() - 90_000, attempts=2, last_error="no stream", key="a"
    )
    outbox.insert(conn, deliver_at_ms=now_ms() + 10**7, created_at_ms=0)
    for status in ("published", "published", "dead", "discarded"):
        outbox.insert(conn, status=status, key="b")
    found = cli_json("status", "--db", db)
    counts = {"pending": 2, "published": 2, "dead": 1, "delayed": 1, "failing": 1, "held_keys": 2}
    assert found.items() >= {**counts, "active": False, "paused": False}.items()
    assert 90 <= found["oldest_pending_age_seconds"] < 300
    assert "Row 1 failed 2 times: no stream" in cli("status", "--db", db).stdout


def test_show_says_where_an_event_is_and_what_holds_it(db, conn, relay_to_orders):
    def held(id_):
        hold = cli_json("show", id_, "--db", db)["held_by"]
        return hold["kind"], hold["id"]

    outbox.insert(conn, message_id="sent")
    outbox.insert(conn, "not valid", key="a")
    outbox.insert(conn, key="a")
    outbox.insert(conn, "homeless", key="b")
    outbox.insert(conn, key="b")
    outbox.insert(conn, "homeless")
    outbox.insert(conn, deliver_at_ms=now_ms() + 10**7)
    assert held(1) == ("no_relay", None)
    relay_to_orders()
    until(lambda: outbox.row(conn, 4)["attempts"] and outbox.count(conn, "published"))
    until(lambda: outbox.count(conn, "dead"))
    assert "ORDERS, sequence 1" in cli("show", "sent", "--db", db).stdout
    assert list(map(held, (3, 4, 5, 6, 7))) == [
        ("dead_row", 2),
        ("failing", None),
        ("key", 4),
        ("subject", 4),
        ("delayed", None),
    ]
    assert "is a key" in cli("show", "b", "--db", db, expect=1).stderr
    assert "never committed" in cli("show", 99, "--db", db, expect=1).stderr


def test_list_filters(db, conn):
    outbox.insert(conn, "orders.created", key=1, created_at_ms=now_ms() - 7_200_000)
    outbox.insert(conn, "orders.paid.card", key=2, status="dead", message_id="m")
    outbox.insert(conn, "invoices.sent", key=1, status="published", message_id="1001")

    def ids(*filters):
        return [row["id"] for row in cli_json("list", "--db", db, *filters)]

    assert ids() == [1, 2, 3]
    assert ids("--status", "dead", "--status", "pending") == ids("--subject", "orders.>") == [1, 2]
    assert ids("--subject", "*.*") == ids("--key", 1) == [1, 3]
    assert (
        ids("--since", "1h")
        == ids("--id", 3, "--id", "m")
        == ids("--newest", "--limit", 2)
        == [2, 3]
    )
    assert ids("--message", "1001") == [3]
    assert ids("--older-than", "1h") == [1]
    assert ids("--key", "1' OR '1'='1") == []


def test_row_text_stays_text(db, conn):
    nasty = "\x1b]0;x\x07[bold]\u202e\x9b\n"
    outbox.insert(conn, nasty, key=nasty, headers=nasty, message_id=nasty, last_error=nasty)
    conn.execute("UPDATE relay_outbox SET attempts = 1, created_at_ms = ?", (nasty,))
    for command in (["list"], ["show", 1], ["status"]):
        text = cli(*command, "--db", db).stdout
        assert "\\x1b]0;x\\x07[bold]\\u202e\\x9b\\n" in text
        assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize("verb", ["retry", "discard"])
def test_retry_and_discard_release_a_key_at_once(db, conn, client, relay_to_orders, verb):
    outbox.insert(conn, "not valid", "first", key="k", message_id="kept")
    outbox.insert(conn, body="second", key="k")
    relay_to_orders("--poll-interval", "1h")
    until(lambda: outbox.count(conn, "dead"))
    conn.execute("UPDATE relay_outbox SET subject = 'orders.mended' WHERE id = 1")
    assert "Would" in cli(verb, "--db", db, "--id", 1, "--dry-run").stdout
    assert outbox.count(conn, "dead") == 1
    cli(verb, "--db", db, "--id", 1)
    until(lambda: outbox.row(conn, 2)["status"] == "published")
    sent = [(message.data, message.message_id == "kept") for message in client.messages("ORDERS")]
    assert sent == [(b"first", True)] * (verb == "retry") + [(b"second", False)]
    assert "no " in cli(verb, "--db", db, "--id", 2, expect=1).stderr


def test_replay_sends_copies_that_name_their_originals(db, conn, client, relay_to_orders):
    outbox.fill(conn, 1200, keys=2)
    conn.execute("""UPDATE relay_outbox SET headers = iif(id = 1, '{"A": 1.50}', '')""")
    relay_to_orders()
    until(lambda: outbox.count(conn, "published") == 1200)
    assert cli_json("replay", "--db", db, "--key", "key-0")["replayed"] == 600
    until(lambda: outbox.count(conn, "published") == 1800)
    messages = client.messages("ORDERS")
    originals = [m for m in messages[:1200] if int(m.data) % 2 == 0]
    copies = [(m.data, m.headers["Relay-Original-Id"]) for m in messages[1200:]]
    assert copies == [(m.data, m.message_id) for m in originals]
    assert messages[1200].headers["A"] == "1.50"


@pytest.mark.parametrize("verb", ["discard", "replay"])
def test_sweeping_change_needs_a_filter(db, verb):
    assert "say which rows" in cli(verb, "--db", db, expect=2).stderr


@pytest.mark.parametrize(
    ("answer", "words", "left"),
    [(b"n\n", b"the answer was no, so nothing was changed", 1), (b"y\n", b"Discard 1 row?", 0)],
)
def test_bulk_change_asks_on_a_terminal(db, conn, answer, words, left):
    outbox.insert(conn, status="dead")
    ours, theirs = pty.openpty()
    os.write(ours, answer)
    command = [*RELAY, "discard", "--db", db, "--status", "dead"]
    subprocess.run(command, stdin=theirs, stderr=theirs, env=environment(), timeout=60)
    until_shown(ours, words)
    assert outbox.count(conn, "dead") == left


def test_prune_keeps_pending_dead_and_young_rows(db, conn):
    old = {"created_at_ms": 1, "published_at_ms": 1, "failed_at_ms": 1}
    for status in ("pending", "dead", "published", "discarded"):
        outbox.insert(conn, status=status, **old)
    outbox.insert(conn, status="published", published_at_ms=now_ms() - 60_000)
    assert cli_json("prune", "--db", db, "--dry-run")["pruned"] == 2
    assert cli_json("prune", "--db", db, "--subject", "other")["pruned"] == 0
    assert cli_json("prune", "--db", db, "--status", "discarded")["pruned"] == 1
    assert cli_json("prune", "--db", db)["pruned"] == 1
    assert cli_json("prune", "--db", db, "--older-than", "0s")["pruned"] == 1
    assert conn.execute("SELECT status FROM relay_outbox").fetchall() == [("pending",), ("dead",)]


def test_pause_outlasts_a_restart(db, conn, client, relay_to_orders):
    daemon = relay_to_orders().ready()
    cli("pause", "--db", db)
    outbox.insert(conn)
    for _ in range(2):
        until(lambda: daemon.metric("relay_paused") and daemon.metric("relay_pending_messages"))
        daemon.stop()
        daemon.start().ready()
    assert client.count("ORDERS") == 0
    assert cli_json("show", 1, "--db", db)["held_by"]["kind"] == "paused"
    cli("resume", "--db", db)
    until(lambda: outbox.count(conn, "published"))
