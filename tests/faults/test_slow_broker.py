"""A broker that is slow, and not failing, is given no more than it can answer in time."""

import pytest

from relay.broker.pace import Pace
from tests.support import outbox
from tests.support.client import Client
from tests.support.nats_server import NatsServer, permissions
from tests.support.processes import cli
from tests.support.slow_stream import SlowStream
from tests.support.waiting import until

STREAM = ("--stream", "ORDERS", "--subjects", "orders.>")
LOGIN = ("--user", "relay", "--password", "p")


@pytest.mark.parametrize("way", ["allow_batched", "allow_atomic", None])
@pytest.mark.slow
@pytest.mark.min_nats(2, 15)
def test_slow_disk_fails_no_row(db, conn, new_server, new_client, start_relay, way):
    new_client.add_stream("ORDERS", ["orders.>"], **({way: True} if way else {}))
    # A few quick acks say nothing of what a backlog will meet.
    new_client.add_stream("QUICK", ["quick"])
    outbox.fill(conn, 20, subject="quick")
    with SlowStream(new_server, per_second=60) as slow:
        daemon = start_relay("--db", db, "--nats", slow.url)
        until(lambda: outbox.count(conn, "published") == 20)
        outbox.fill(conn, 900, keys=900)
        until(lambda: outbox.count(conn, "published") == 920, timeout=120)
        daemon.stop()
    outbox.assert_once_and_in_order(stored := new_client.messages("ORDERS"), 900)
    attempts, batched = conn.execute("SELECT sum(attempts), count(batch_seq) FROM relay_outbox").get
    assert attempts == 0
    batched += sum("Nats-Batch-Id" in message.headers for message in stored)
    # A batch that times out leaves its rows to be sent one by one.
    assert batched >= 600 if way else batched == 0


def drain_from_afar(db, server, way):
    """The way there and back takes more than the fifth of the timeout that the pace aims at."""
    with SlowStream(server, per_second=10**6, away_s=0.45) as far:
        cli("run", "--db", db, "--nats", far.url, *STREAM, way, "--ack-timeout", "2s", "--once")
    return far


@pytest.mark.min_nats(2, 14)
@pytest.mark.slow
def test_distance_does_not_keep_batches_small(db, conn, new_server, new_client):
    # With atomic batches too, the delay of the stand-in would decide which kind is used.
    new_client.add_stream("ORDERS", ["orders.>"], allow_batched=True)
    outbox.fill(conn, 2500)
    drain_from_afar(db, new_server, "--batches")
    sizes = "SELECT count(*) AS size FROM relay_outbox WHERE batch_seq GROUP BY batch_seq"
    assert conn.execute(f"SELECT max(size) FROM ({sizes})").get > 400


def test_distance_does_not_keep_few_rows_in_flight(db, conn, new_server):
    outbox.fill(conn, 1500)
    assert drain_from_afar(db, new_server, "--no-batches").most_in_flight > 200


@pytest.fixture
def guarded(tmp_path, cleanup):
    """Makes a server with the stream ORDERS, on which a subject is denied to the relay's user."""

    def start(denied):
        config = permissions(f'"{denied}"')
        server = cleanup.enter_context(NatsServer(tmp_path / "nats", config=config))
        admin = cleanup.enter_context(Client(server.url, user="admin", password="p"))
        admin.add_stream("ORDERS", ["orders.>"])
        return server, admin

    return start


@pytest.mark.parametrize("denied", ["nothing", "$JS.API.>"])
def test_silent_subjects_do_not_crowd_out_other_rows(db, conn, guarded, start_relay, denied):
    server, admin = guarded(denied)
    admin.listen("unheard.>")
    for number in range(500):
        outbox.insert(conn, f"unheard.{number}")
    outbox.insert(conn)
    start_relay("--db", db, "--nats", server.url, *LOGIN, "--ack-timeout", "1h")
    until(lambda: outbox.count(conn, "published") == 1)


def test_stream_that_cannot_be_listed_is_paced_once_it_proves_slow(db, conn, guarded, start_relay):
    server, admin = guarded("$JS.API.>")
    with SlowStream(server, per_second=120) as slow:
        daemon = start_relay("--db", db, "--nats", slow.url, *LOGIN)
        outbox.fill(conn, 300)
        until(lambda: outbox.count(conn, "published") == 300)
        slow.most_in_flight = 0
        outbox.fill(conn, 500, first=300)
        until(lambda: outbox.count(conn, "published") == 800)
        daemon.stop()
    assert slow.most_in_flight < 400
    outbox.assert_once_and_in_order(admin.messages("ORDERS"), 800)


def test_pace_falls_at_once_and_rises_by_what_is_proven():
    pace = Pace(timeout_s=5, most=400)
    sizes = []
    answers = [(1, 0.1), (128, 0.8), (40, 0), (320, 0.01), (400, 8), (0, 5), (16, 0.05)]
    for rows, work_s in answers:
        pace.learn(rows, work_s)
        sizes.append(pace.rows)
    assert sizes == [128, 160, 320, 400, 50, 16, 128]
