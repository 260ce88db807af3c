"""The broker loses what it acknowledged: the daemon says so, and `reconcile` resends only that."""

from contextlib import closing

import pytest

from relay.outbox import streams
from relay.outbox.own import OwnTable
from relay.outbox.row import Ack
from relay.outbox.selection import Selection
from relay.recovery.acks import AckHistory
from relay.recovery.comparison import Comparison, StreamFacts
from tests.channels.helpers import serve
from tests.executions.helpers import steps
from tests.support import outbox
from tests.support.nats_server import require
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


def test_stream_made_again(db, conn, server, client, relay_to_orders, reconcile):
    outbox.fill(conn, 500, keys=5)
    daemon = relay_to_orders()
    until(lambda: outbox.count(conn, "published") == 500)
    client.delete_stream("ORDERS")
    assert reconcile(expect=1)["no_stream"] == 500
    told = cli("reconcile", "--db", db, "--nats", server.url, expect=1).stdout
    assert "It has no stream for 500 rows." in told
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
@pytest.mark.slow
def test_store_rolled_back_and_overtaken_by_new_rows(
    db, conn, server, client, once, reconcile, lost
):
    outbox.fill(conn, 300)
    once()
    client.update_stream("ORDERS", max_msgs=2000)
    client.api("STREAM.PURGE.ORDERS", {"seq": 101})
    server.roll_back_after(lambda: (outbox.fill(conn, lost, first=300), once()))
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
    server.roll_back_after(lambda: (outbox.fill(conn, 300, first=10), once()))
    until(lambda: client.count("ORDERS") == 8)
    for _ in range(400):
        client.run(client.nc.jetstream().publish("orders.other", b"-1"))
    found = reconcile()
    assert (found["removed"], found["lost"]) == (2, 300)


def test_the_cost_of_judging_overtaken_rows_grows_only_with_their_number(conn):
    def cost_with_more(rows):
        outbox.fill(conn, rows)
        conn.execute(
            "UPDATE relay_outbox"
            " SET status = 'published', stream = 'S', stream_seq = id, published_at_ms = 10"
        )
        with closing(Comparison()) as comparison:
            count = sum(comparison.add_published("", conn, OwnTable(), Selection(["published"])))
            assert comparison.streams("") == ["S"]
            comparison.add_stored([(seq, b"another", 20) for seq in range(1, count + 1)])
            facts = StreamFacts("", "S", 0, 0, count, never_removed_any=False, expired_before_ms=0)
            cost = steps(comparison._scratch, lambda: comparison.judge([facts]))
            assert comparison.verdicts("")["lost"] == count
        return cost

    few, twice_as_many = cost_with_more(200), cost_with_more(200)
    assert twice_as_many < 2.2 * few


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
    client.remake_stream("ORDERS", ["orders.>"])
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


def publish_as_a_stranger(client, count):
    for _ in range(count):
        client.run(client.nc.jetstream().publish("orders.other", b"-1"))


@pytest.mark.parametrize("strangers", [0, 25])
def test_stream_made_again_between_two_listings(
    db, conn, server, client, start_relay, reconcile, strangers
):
    daemon = start_relay("--db", db, "--nats", server.url).ready()
    client.add_stream("ORDERS", ["orders.>"])
    outbox.fill(conn, 20)
    until(lambda: outbox.count(conn, "published") == 20)
    client.remake_stream("ORDERS", ["orders.>"])
    publish_as_a_stranger(client, strangers)
    outbox.fill(conn, 30, first=20)
    until(lambda: outbox.count(conn, "published") == 50 and daemon.metric("relay_stream_losses"))
    assert [event["kind"] for event in daemon.events("a stream has lost messages")] == ["recreated"]
    assert reconcile()["resent"] == 20


def test_stream_made_again_before_the_first_row_is_no_loss(db, conn, server, client, start_relay):
    client.add_stream("ORDERS", ["orders.>"])
    daemon = start_relay("--db", db, "--nats", server.url).ready()
    client.remake_stream("ORDERS", ["orders.>"])
    outbox.fill(conn, 5)
    created = client.info("ORDERS")["created"]
    until(lambda: conn.execute("SELECT created FROM relay_streams").get == created)
    assert not daemon.events("a stream has lost messages")


@pytest.mark.slow
def test_stream_deleted_while_idle(db, conn, client, relay_to_orders, reconcile):
    outbox.fill(conn, 5)
    daemon = relay_to_orders()
    until(lambda: conn.execute("SELECT created FROM relay_streams").get)
    client.delete_stream("ORDERS")
    until(lambda: daemon.metric("relay_stream_losses") == 1)
    assert "relay reconcile" in cli("status", "--db", db).stdout
    client.add_stream("ORDERS", ["orders.>"])
    assert reconcile()["resent"] == 5
    until(lambda: client.count("ORDERS") == 5 and not daemon.metric("relay_stream_losses"))
    assert len(daemon.events("a stream has lost messages")) == 1


def test_sequence_that_is_given_out_twice_is_a_loss_that_no_listing_shows(conn):
    def ack(at_ms, *seqs, **more):
        return Ack([], "S", seqs, at_ms=at_ms, **more)

    history = AckHistory({})
    innocent = [ack(1000, 5, 9), ack(1001, 8), ack(2000, 3, duplicates=1)]
    for source, acks in [("a", innocent), ("a", innocent), ("b", [ack(3000, 7)])]:
        streams.record_acks(conn, history.add(conn, source, acks))
    assert history.survived == {}
    history.add(conn, "a", [ack(4000, 4, 30)])
    assert history.survived == {"S": 3}


@pytest.mark.parametrize("pruned", [False, True])
def test_finished_jobs_of_a_batch_are_not_resent(db, conn, new_server, new_client, pruned):
    require((2, 14))
    flags = ("--db", db, "--nats", new_server.url)
    new_client.add_stream("JOBS", ["s.*"], retention="workqueue", allow_batched=True)
    config = {"durable_name": "a", "ack_policy": "explicit", "filter_subject": "s.a"}
    new_client.api("CONSUMER.CREATE.JOBS.a", {"stream_name": "JOBS", "config": config})
    outbox.fill(conn, 40, "s.a")
    outbox.fill(conn, 260, "s.b")
    cli("run", "--once", *flags)
    assert outbox.row(conn, 1)["batch_seq"] > 40
    serve(new_client, "a", 40, stream="JOBS")
    until(lambda: new_client.count("JOBS") == 260)
    if pruned:
        conn.execute("DELETE FROM relay_outbox WHERE subject = 's.b'")
    found = cli_json("reconcile", "--subject", "s.a", *flags)
    assert (found["removed"], found["lost"]) == (40, 0)
