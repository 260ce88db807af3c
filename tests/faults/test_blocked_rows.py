"""Rows that cannot go must cost the others nothing, and the machine little."""

import hashlib
from pathlib import Path

import pytest

from relay.clock import now_ms
from tests.support import outbox
from tests.support.nats_server import newest
from tests.support.waiting import until

MANY = 100_000


@pytest.fixture
def nats_version():
    return newest()


def bytes_read(daemon):
    """The work that a rescan would show in, counted and not timed."""
    return int(Path(f"/proc/{daemon.process.pid}/io").read_text().split()[1])


def writes(daemon):
    return daemon.metric("relay_write_lock_seconds_count")


def test_invalid_rows_beyond_any_window_do_not_hold_good_ones(conn, client, relay_to_orders):
    outbox.fill(conn, 40_000, subject="not valid")
    outbox.fill(conn, 10)
    daemon = relay_to_orders()
    until(lambda: outbox.count(conn, "pending") == 0)
    assert conn.execute("SELECT max(attempts), count(last_error) FROM relay_outbox").get == (
        1,
        40_000,
    )
    assert (client.count("ORDERS"), daemon.metric("relay_broker_connects_total")) == (10, 1)
    assert len(daemon.events("a row is dead")) <= 2


@pytest.mark.parametrize("cause", ["dead row", "refused row", "no stream", "delayed"])
@pytest.mark.no_fork
@pytest.mark.slow
def test_many_blocked_rows_are_read_once(conn, client, relay_to_orders, cause):
    if cause.endswith("row"):
        outbox.insert(conn, "not valid" if cause == "dead row" else "homeless", key="key-0")
    subject = "homeless" if cause == "no stream" else "orders.created"
    outbox.fill(conn, MANY, subject, keys=1000 if cause == "no stream" else 1, size=200)
    if cause == "delayed":
        conn.execute("UPDATE relay_outbox SET deliver_at_ms = ?", (now_ms() + 3_600_000,))
    daemon = relay_to_orders()
    outbox.insert(conn)
    until(lambda: client.count("ORDERS") == 1)
    first_pass = bytes_read(daemon)
    for sent in range(2, 52):
        outbox.insert(conn)
        until(lambda sent=sent: client.count("ORDERS") == sent, interval=0.001)
    assert bytes_read(daemon) - first_pass < 5 * first_pass
    assert conn.execute("SELECT count(*) FROM relay_outbox WHERE attempts > 0").get <= 1
    assert daemon.peak_memory_mib() < 100


@pytest.mark.slow
def test_subject_that_gains_its_stream_drains_in_order(conn, client, relay_to_orders):
    outbox.fill(conn, 30_000, "late.created", keys=100)
    relay_to_orders()
    until(lambda: outbox.row(conn, 1)["attempts"])
    client.add_stream("LATE", ["late.>"], allow_batched=True)
    until(lambda: outbox.count(conn, "published") == 30_000)
    outbox.assert_once_and_in_order(client.messages("LATE"), 30_000, 100)


@pytest.mark.slow
def test_oversized_row_is_judged_without_loading_it(conn, client, relay_to_orders):
    conn.execute(
        "INSERT INTO relay_outbox (subject, body) VALUES ('orders.x', randomblob(200000000))"
    )
    digest = hashlib.sha256(outbox.row(conn, 1)["body"]).digest()
    outbox.insert(conn)
    daemon = relay_to_orders()
    until(lambda: outbox.count(conn, "pending") == 0)
    assert hashlib.sha256(outbox.row(conn, 1)["body"]).digest() == digest
    assert "max_payload" in conn.execute("SELECT last_error FROM relay_outbox WHERE id = 1").get
    assert daemon.peak_memory_mib() < 100


@pytest.mark.slow
def test_idle_relay_writes_nothing(conn, client, relay_to_orders):
    outbox.fill(conn, 10)
    outbox.insert(conn, "not valid")
    daemon = relay_to_orders()
    until(lambda: conn.execute("SELECT created FROM relay_streams").get)
    version, listings = conn.pragma("data_version"), client.listen("$JS.API.STREAM.LIST")
    # Between two of these, each of its periodic jobs but retention comes round.
    until(lambda: len(listings) >= 2, timeout=30)
    assert daemon.get("/healthz")[0] == 200
    assert conn.pragma("data_version") == version


def test_deleting_published_rows_causes_no_rescan(conn, relay_to_orders):
    outbox.insert(conn, "homeless")
    daemon = relay_to_orders("--log-level", "debug")
    for _ in range(5):
        outbox.insert(conn)
        until(lambda: outbox.count(conn, "published"))
        conn.execute("DELETE FROM relay_outbox WHERE status = 'published'")
    assert daemon.events("reading afresh") == []


@pytest.mark.slow
def test_row_made_pending_by_hand_goes_while_the_application_is_busy(conn, relay_to_orders):
    outbox.insert(conn, status="discarded")
    outbox.insert(conn, "not valid", key="key-0")
    outbox.fill(conn, MANY, keys=1)
    outbox.insert(conn)
    relay_to_orders()
    until(lambda: outbox.count(conn, "published"))
    conn.execute("UPDATE relay_outbox SET status = 'pending' WHERE id = 1")
    until(lambda: outbox.insert(conn) and outbox.row(conn, 1)["status"] == "published")
