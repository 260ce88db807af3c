"""Refusals at the start, middle and end of a backlog, with batches and without."""

import hashlib

import pytest

import relay
from relay import capture, executions
from relay.broker.batching import SMALLEST_BATCH
from relay.broker.fast_batch import FastBatch
from relay.outbox.ids import new_id
from relay.outbox.own import OwnTable
from tests.support import outbox
from tests.support.nats_server import binaries, newest
from tests.support.processes import cli
from tests.support.waiting import until

#: A relay's first batch is of this size.
COUNT = SMALLEST_BATCH
LARGEST_BATCH = FastBatch.most_rows
PLACES = [1, 2, 120, COUNT - 1, COUNT]


@pytest.fixture(
    params=[
        pytest.param((newest(), True), marks=pytest.mark.min_nats(2, 14)),
        (newest(), False),
        pytest.param((min(binaries()), False), marks=pytest.mark.slow),
    ],
    ids=str,
)
def way(request):
    return request.param


@pytest.fixture
def nats_version(way):
    return way[0]


@pytest.fixture
def add_stream(client, way):
    batched = {"allow_batched": True} if way[1] else {}
    return lambda **config: client.add_stream("ORDERS", ["orders.*"], **batched, **config)


@pytest.fixture
def once(db, server):
    return lambda expect=0: cli("run", "--db", db, "--nats", server.url, "--once", expect=expect)


def numbers(client):
    return [int(message.data) for message in client.messages("ORDERS")]


def test_batches_are_used_only_where_the_stream_allows_them(conn, client, way, add_stream, once):
    add_stream()
    outbox.fill(conn, COUNT, keys=1)
    once()
    assert numbers(client) == list(range(COUNT))
    batched = conn.execute("SELECT count(*) FROM relay_outbox WHERE stream_seq IS NULL").get
    assert batched == (COUNT if way[1] else 0)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.slow
def test_row_too_large_for_the_stream_is_not_overtaken(db, conn, client, add_stream, once, place):
    add_stream(max_msg_size=500)
    outbox.fill(conn, COUNT, keys=1)
    conn.execute("UPDATE relay_outbox SET body = printf('%-600s', body) WHERE id = ?", (place,))
    once(expect=1)
    assert numbers(client) == list(range(place - 1))
    assert outbox.count(conn, "published") == place - 1
    assert outbox.row(conn, place)["status"] == "dead"
    assert "10054" in outbox.row(conn, place)["last_error"]
    client.update_stream("ORDERS", max_msg_size=1000)
    cli("retry", "--db", db)
    once()
    assert numbers(client) == list(range(COUNT))


@pytest.mark.min_nats(2, 14)
@pytest.mark.parametrize("way", [(newest(), True)], ids=str)
def test_refusal_stops_a_batch_with_thousands_of_rows_in_flight(conn, client, add_stream, once):
    add_stream(max_msg_size=500)
    outbox.fill(conn, 3 * LARGEST_BATCH, keys=1)
    place = 2 * LARGEST_BATCH - 1000
    conn.execute("UPDATE relay_outbox SET body = printf('%-600s', body) WHERE id = ?", (place,))
    once(expect=1)
    assert numbers(client) == list(range(place - 1))
    assert (outbox.count(conn, "published"), outbox.count(conn, "dead")) == (place - 1, 1)


@pytest.mark.parametrize("place", PLACES[1:])
def test_full_stream_takes_the_rest_in_order_later(conn, client, add_stream, once, place):
    add_stream(max_msgs=place - 1, discard="new")
    outbox.fill(conn, COUNT, keys=1)
    once(expect=1)
    assert outbox.count(conn, "published") == place - 1
    assert (outbox.row(conn, place)["status"], outbox.row(conn, place)["refusals"]) == (
        "pending",
        1,
    )
    client.update_stream("ORDERS", max_msgs=-1)
    once()
    assert numbers(client) == list(range(COUNT))


def test_small_row_does_not_slip_past_a_large_one_that_did_not_fit(conn, client, add_stream, once):
    add_stream(max_bytes=50_000, discard="new")
    outbox.fill(conn, COUNT, keys=1)
    conn.execute("UPDATE relay_outbox SET body = printf('%-45000s', body) WHERE id = 100")
    once(expect=1)
    assert numbers(client) == list(range(99))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.slow
def test_subject_without_a_stream_holds_only_its_key(conn, client, add_stream, once, place):
    add_stream()
    outbox.fill(conn, COUNT, keys=2)
    conn.execute("UPDATE relay_outbox SET subject = 'homeless' WHERE id = ?", (place,))
    once(expect=1)
    held = range(place - 1, COUNT, 2)
    assert sorted(numbers(client)) == [n for n in range(COUNT) if n not in held]
    client.update_stream("ORDERS", subjects=["orders.*", "homeless"])
    once()
    outbox.assert_once_and_in_order(client.messages("ORDERS"), COUNT, 2)


@pytest.mark.parametrize("unmarked", [COUNT, COUNT // 2])
def test_rows_that_the_stream_has_already_are_marked(conn, client, add_stream, once, unmarked):
    add_stream()
    outbox.fill(conn, COUNT, keys=1)
    once()
    conn.execute("UPDATE relay_outbox SET status = 'pending' WHERE id <= ?", (unmarked,))
    outbox.fill(conn, COUNT - unmarked, keys=1, first=COUNT)
    once()
    assert numbers(client) == list(range(2 * COUNT - unmarked))


def test_batches_turned_off_under_a_running_relay(
    db, conn, server, client, add_stream, start_relay
):
    add_stream()
    start_relay("--db", db, "--nats", server.url).ready()
    client.remake_stream("ORDERS", ["orders.*"])
    outbox.fill(conn, COUNT, keys=1)
    until(lambda: outbox.count(conn, "published") == COUNT)
    assert numbers(client) == list(range(COUNT))


@pytest.mark.parametrize(
    "make_id",
    [
        lambda n: hashlib.md5(b"%d" % n).hexdigest(),
        lambda n: hashlib.sha256(b"%d" % n).hexdigest(),
        lambda n: new_id(),
    ],
    ids=["md5", "sha256", "passed on"],
)
def test_an_id_that_another_publisher_has_too_hides_no_row(
    conn, client, add_stream, relay_to_orders, make_id
):
    ids = list(map(make_id, range(COUNT)))
    add_stream()
    relay_to_orders().ready()
    first = outbox.insert(conn)
    until(lambda: outbox.row(conn, first)["status"] == "published")
    # The stream gains as many messages as the batch has, although it skips one.
    client.run(client.nc.jetstream().publish("orders.b", b"-1", headers={"Nats-Msg-Id": ids[120]}))
    with relay.transaction(conn):
        rows = [outbox.insert(conn, message_id=each) for each in ids]
    until(lambda: not outbox.count(conn, "pending"))
    assert conn.execute("SELECT id FROM relay_outbox WHERE status = 'dead'").get == rows[120]
    assert client.count("ORDERS") == COUNT + 1


def test_only_the_ids_that_the_relay_makes_pass_for_unique(conn, server):
    outbox.insert(conn)
    relay.enqueue(conn, "orders.a", "", standalone=True)
    executions.cancel(conn, executions.create(conn, "mail").id)
    conn.execute("CREATE TABLE t (id INTEGER PRIMARY KEY); INSERT INTO t VALUES (1)")
    capture.add(conn, "t", backfill=True)
    cli("run", "--once", "--db", conn.filename, "--nats", server.url, "--core")
    for made in conn.execute("SELECT message_id, created_at_ms FROM relay_outbox").fetchall():
        outbox.insert(conn, message_id=made[0], created_at_ms=made[1])
        relay.enqueue(conn, "orders.a", "", message_id=made[0], standalone=True)
    unique = conn.execute(f"SELECT has_unique_id FROM ({OwnTable.rows}) ORDER BY id").get
    assert list(map(bool, unique)) == [True] * 5 + [False] * 10
