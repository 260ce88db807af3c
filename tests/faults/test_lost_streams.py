"""The broker loses what it acknowledged: the daemon says so, and `reconcile` resends only that."""

import shutil

import pytest

from tests.support import outbox
from tests.support.processes import cli, cli_json
from tests.support.waiting import until


@pytest.fixture
def reconcile(db, server):
    def reconcile(*flags, **options):
        return cli_json("reconcile", "--db", db, "--nats", server.url, *flags, **options)

    return reconcile


@pytest.fixture
def once(db, server):
    stream = ("--stream", "ORDERS", "--subjects", "orders.>")
    return lambda: cli("run", "--db", db, "--nats", server.url, *stream, "--once")


def roll_back_after(server, work):
    server.stop()
    shutil.copytree(server.store, server.folder / "snapshot")
    server.start()
    work()
    server.stop()
    shutil.rmtree(server.store)
    (server.folder / "snapshot").rename(server.store)
    server.start()


def test_stream_made_again(db, conn, client, relay_to_orders, reconcile):
    outbox.fill(conn, 500, keys=5)
    daemon = relay_to_orders()
    until(lambda: outbox.count(conn, "published") == 500)
    client.delete_stream("ORDERS")
    assert reconcile(expect=1)["no_stream"] == 500
    client.add_stream("ORDERS", ["orders.>"])
    until(lambda: daemon.metric("relay_stream_losses") == 1)
    assert daemon.events("a stream has lost messages")[0]["stream"] == "ORDERS"
    assert "relay reconcile" in cli("status", "--db", db).stdout
    assert (reconcile("--dry-run")["lost"], outbox.count(conn, "pending")) == (500, 0)
    assert reconcile()["resent"] == 500
    until(lambda: outbox.count(conn, "published") == 500)
    messages = client.messages("ORDERS")
    outbox.assert_once_and_in_order(messages, 500, 5)
    assert messages[0].message_id == outbox.row(conn, int(messages[0].data) + 1)["message_id"]
    until(lambda: daemon.metric("relay_stream_losses") == 0)
    assert reconcile()["present"] == 500


@pytest.mark.parametrize("lost", [20, 600])
def test_store_rolled_back_and_overtaken_by_new_rows(
    db, conn, server, client, once, reconcile, lost
):
    outbox.fill(conn, 300)
    once()
    client.update_stream("ORDERS", max_msgs=2000)
    client.api("STREAM.PURGE.ORDERS", {"seq": 101})
    roll_back_after(server, lambda: (outbox.fill(conn, lost, first=300), once()))
    outbox.fill(conn, 700, first=300 + lost)
    assert "a stream has lost messages" in once().stderr
    [loss] = cli_json("status", "--db", db)["stream_losses"]
    assert (loss["kind"], loss["survived_seq"]) == ("rolled_back", 300)
    found = reconcile()
    assert (found["present"], found["removed"], found["lost"]) == (900, 100, lost)
    assert "lost" not in once().stderr
    assert sorted(int(m.data) for m in client.messages("ORDERS")) == list(range(100, 1000 + lost))


def test_loss_that_no_daemon_saw_is_found_all_the_same(conn, server, client, once, reconcile):
    outbox.fill(conn, 10)
    once()
    client.api("STREAM.PURGE.ORDERS", {"seq": 3})
    roll_back_after(server, lambda: (outbox.fill(conn, 300, first=10), once()))
    until(lambda: client.count("ORDERS") == 8)
    for _ in range(400):
        client.run(client.nc.jetstream().publish("orders.other", b"-1"))
    found = reconcile()
    assert (found["removed"], found["lost"]) == (2, 300)


@pytest.mark.parametrize(
    "limit", [{"max_msgs": 100}, {"max_msgs_per_subject": 1}, {"max_age": 200_000_000}], ids=str
)
def test_what_retention_removed_is_not_resent(conn, client, once, reconcile, limit):
    once()
    client.update_stream("ORDERS", duplicate_window=100_000_000, **limit)
    outbox.fill(conn, 500)
    once()
    until(lambda: client.count("ORDERS") <= 100)
    found = reconcile()
    assert (found["lost"], found["present"] + found["removed"]) == (0, 500)


def test_resent_row_starts_with_no_refusals_against_it(conn, client, once, reconcile):
    outbox.insert(conn, attempts=6, refusals=6)
    once()
    client.delete_stream("ORDERS")
    client.add_stream("ORDERS", ["orders.>"])
    assert reconcile()["resent"] == 1
    resent = outbox.row(conn, 1)
    assert (resent["status"], resent["attempts"], resent["refusals"]) == ("pending", 6, 0)


def test_work_queue_is_compared_without_being_consumed(conn, client, once, reconcile):
    client.add_stream("ORDERS", ["orders.>"], retention="workqueue")
    outbox.fill(conn, 20)
    once()
    client.api("STREAM.MSG.DELETE.ORDERS", {"seq": 1})
    found = reconcile()
    assert (found["present"], found["removed"], client.count("ORDERS")) == (19, 1, 19)


def test_stream_replaced_by_one_of_another_name(conn, client, once, reconcile):
    outbox.fill(conn, 20)
    once()
    client.delete_stream("ORDERS")
    client.add_stream("ORDERS2", ["orders.>"])
    assert reconcile()["resent"] == 20
    assert conn.execute("SELECT name FROM relay_streams").fetchall() == []


def test_update_and_restart_are_no_loss(db, conn, server, client, once, reconcile):
    for _ in range(3):
        outbox.fill(conn, 5)
        once()
        client.update_stream("ORDERS", max_msgs=7)
        server.stop()
        server.start()
    once()
    assert cli_json("status", "--db", db)["stream_losses"] == []
    assert reconcile()["lost"] == 0
