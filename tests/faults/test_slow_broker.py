"""A broker that is slow, and not failing, is given no more than it can answer in time."""

import pytest

from relay.broker.pace import Pace
from tests.support import outbox
from tests.support.processes import cli
from tests.support.slow_stream import SlowStream
from tests.support.waiting import until


@pytest.mark.parametrize("way", ["--batches", "--no-batches"])
def test_slow_disk_fails_no_row(db, conn, new_server, new_client, way):
    outbox.fill(conn, 1300, keys=1000)
    with SlowStream(new_server, per_second=120) as slow:
        stream = ("--stream", "ORDERS", "--subjects", "orders.>")
        cli("run", "--db", db, "--nats", slow.url, *stream, way, "--once")
    outbox.assert_once_and_in_order(new_client.messages("ORDERS"), 1300, 1000)
    attempts, batched = conn.execute("SELECT sum(attempts), count(batch_seq) FROM relay_outbox").get
    assert attempts == 0
    # A batch that times out leaves its rows to be sent one by one.
    assert batched > 1000 if way == "--batches" else batched == 0


def test_silent_subjects_do_not_crowd_out_other_rows(conn, new_server, new_client, db, start_relay):
    new_client.listen("unheard.>")
    stream = ("--stream", "ORDERS", "--subjects", "orders.>")
    start_relay("--db", db, "--nats", new_server.url, *stream, "--ack-timeout", "1h")
    outbox.insert(conn)
    until(lambda: outbox.count(conn, "published") == 1)
    for number in range(500):
        outbox.insert(conn, f"unheard.{number}")
    outbox.insert(conn)
    until(lambda: outbox.count(conn, "published") == 2)


def test_pace_follows_the_broker_down_and_up():
    pace = Pace(timeout_s=5, least=10, first=100, most=1000)
    sizes = []
    for rows, took_s in [(1, 0.1), (100, 0.01), (1000, 20), (0, 5), (10, 0.05)]:
        pace.learn(rows, took_s)
        sizes.append(pace.rows)
    assert sizes == [100, 1000, 50, 10, 200]
