"""Rows that wait: for another key, and in greater numbers than the relay keeps in memory."""

import pytest

import relay
from relay.pipeline.schedule import MOST_WAITING
from tests.support import outbox
from tests.support.waiting import until


@pytest.fixture
def start(db, new_server, new_client, start_relay):
    new_client.add_stream("ORDERS", ["orders.>"], allow_batched=True)
    return lambda: start_relay("--db", db, "--nats", new_server.url)


def add_follower(conn, key):
    id_ = outbox.insert(conn, body="-1", key="follower")
    conn.execute("UPDATE relay_outbox SET waits_for = ? WHERE id = ?", (key, id_))
    return id_


def test_row_follows_the_earlier_rows_of_another_key(conn, new_client, start):
    with relay.transaction(conn):
        outbox.fill(conn, 50, keys=1)
        add_follower(conn, "key-0")
    start()
    until(lambda: new_client.count("ORDERS") == 51)
    assert [int(message.data) for message in new_client.messages("ORDERS")] == [*range(50), -1]


@pytest.mark.parametrize("subject", ["homeless", "not valid"])
def test_but_not_one_that_is_dead_or_has_no_stream(conn, start, subject):
    outbox.fill(conn, 3, subject, keys=1)
    follower = add_follower(conn, "key-0")
    start()
    until(lambda: outbox.row(conn, follower)["status"] == "published")


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["no stream", "full stream"])
def test_shelved_rows_go_in_order_once_mended(conn, new_client, start, trouble):
    keys = MOST_WAITING + 2000
    if trouble == "full stream":
        new_client.add_stream("LATE", ["late"], max_bytes=1, discard="new")
    outbox.fill(conn, 2 * keys, "late", keys=keys)
    behind, free = outbox.insert(conn, key=f"key-{keys - 1}"), outbox.insert(conn, key="free")
    daemon = start()
    until(lambda: outbox.row(conn, free)["status"] == "published")
    until(lambda: daemon.metric("relay_held_keys") >= keys - 1024)
    assert outbox.row(conn, behind)["status"] == "pending"
    if trouble == "full stream":
        new_client.update_stream("LATE", max_bytes=-1)
    else:
        new_client.add_stream("LATE", ["late"])
    until(lambda: not outbox.count(conn, "pending"), timeout=120)
    outbox.assert_once_and_in_order(new_client.messages("LATE"), 2 * keys, keys)


@pytest.mark.parametrize("odd", ["", None, "a\0b", "鍵", b"\xff", 7])
def test_any_key_among_shelved_rows_is_held_and_no_other(conn, new_client, start, odd):
    with relay.transaction(conn):
        outbox.fill(conn, 4 * MOST_WAITING, "late", keys=4 * MOST_WAITING)
        outbox.insert(conn, "late", key=odd)
        outbox.insert(conn, key="before")
        outbox.insert(conn, "late", key="before")
        for key in (odd, "a", "b"):
            last = outbox.insert(conn, key=key)
    start()
    until(lambda: outbox.row(conn, last)["status"] == "published")
    sent = conn.execute("SELECT key FROM relay_outbox WHERE status = 'published' ORDER BY id")
    assert [key for (key,) in sent] == ["before", *([] if odd else [odd]), "a", "b"]
