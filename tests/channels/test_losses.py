"""No delivery waits in silence, and none is acked by another message's event."""

import asyncio
import shutil
import threading
import time
from contextlib import closing
from types import SimpleNamespace

import apsw
import pytest

from relay.channels import registry
from relay.channels.model import Channel
from relay.channels.settler import Settler
from relay.channels.subscription import Subscription
from relay.channels.tracker import EVENT_DELAY_S, Tracker
from relay.channels.tracking import last_sent_id, track, untracked
from relay.clock import now_ms
from relay.counters import Counters
from relay.outbox.own import OwnTable
from relay.outbox.row import Ack, Row
from relay.pipeline.database import Database
from relay.sources.store import Store
from relay.sqlite.transaction import transaction
from tests.channels.helpers import EVENTS, STREAM, answer, consumer, eventually, serve, take
from tests.support.processes import cli, cli_json
from tests.support.waiting import until


def test_message_that_the_stream_drops_is_closed_and_can_be_retried(site, broker):
    site.add("billing")
    site.start()
    site.send("purged", "kept", "deleted", "last", "waiting")
    site.reaches(dict.fromkeys(["purged", "kept", "deleted", "last", "waiting"], "created"))
    assert broker.api(f"STREAM.PURGE.{STREAM}", {"seq": 2})["purged"] == 1
    assert broker.api(f"STREAM.MSG.DELETE.{STREAM}", {"seq": 3})["success"]
    serve(broker, "billing", 2)
    outcome = {
        "purged": "closed",
        "kept": "acked",
        "deleted": "closed",
        "last": "acked",
        "waiting": "created",
    }
    site.reaches(outcome)
    assert site.delivery("retry", "--status", "closed")["resent"] == 2
    serve(broker, "billing", 3)
    site.reaches(dict.fromkeys(outcome, "acked"))


@pytest.mark.parametrize("retention", ["interest", "workqueue"])
def test_message_that_leaves_the_stream_by_its_ack_is_not_closed(site, broker, retention):
    broker.add_stream("JOBS", ["jobs.run", "jobs.stop"], retention=retention)
    site.add("billing", patterns="jobs.*", stream="JOBS")
    site.send("a", "b", subject="jobs.run")
    site.once()
    serve(broker, "billing", 1, stream="JOBS")
    until(lambda: broker.count("JOBS") == broker.count("RELAY_EVENTS_JOBS") == 1)
    site.once()
    site.reaches({"a": "acked", "b": "created"})


def test_delivery_whose_event_expired_is_an_error(site, broker):
    site.add("billing")
    site.send("forgotten", "known", "deleted")
    site.once()
    serve(broker, "billing", 3)
    until(lambda: broker.count(EVENTS) == 3)
    broker.api(f"STREAM.PURGE.{EVENTS}", {"seq": 2})
    broker.api(f"STREAM.MSG.DELETE.{EVENTS}", {"seq": 3})
    site.once()
    site.reaches({"forgotten": "error", "known": "acked", "deleted": "error"})
    assert "no record" in site.ledger("reason")["billing", "forgotten"]


@pytest.mark.slow
def test_events_that_the_broker_is_slow_to_store_are_waited_for(site, broker):
    # The relay rests between two readings, so these outlast its wait for an event several times.
    ids = [f"m{n}" for n in range(80)]
    site.add("billing")
    site.send(*ids)
    site.once()
    serve(broker, "billing", len(ids))
    until(lambda: broker.count(EVENTS) == len(ids))
    queued = []
    broker.scan(EVENTS, queued.append)
    broker.api(f"STREAM.PURGE.{EVENTS}")
    daemon, began_s = site.start(), time.monotonic()
    for count, event in enumerate(queued, 1):
        broker.run(broker.nc.jetstream().publish(event.subject, event.data))
        until(lambda count=count: site.statuses()["acked"] == count)
    assert time.monotonic() - began_s > 3 * EVENT_DELAY_S
    site.reaches(dict.fromkeys(ids, "acked"))
    assert not daemon.events("ended deliveries")


@pytest.mark.slow
def test_stream_made_again_is_reported_and_mended_by_add_and_reconcile(site, broker):
    site.add("billing")
    daemon = site.start()
    site.send("done", "open")
    serve(broker, "billing", 1)
    site.reaches({"done": "acked", "open": "created"})
    broker.remake_stream(STREAM, ["orders.>"])
    site.reaches({"done": "acked", "open": "error"})
    until(lambda: daemon.metric("relay_channel_broken", channel="billing") == 1)
    assert "channel add" in site.channels()["billing"]["problem"]

    site.add("billing")
    # These take the sequences that the lost ones had.
    site.send("new-1", "new-2")
    first, second = take(broker, "billing", 2)
    answer(broker, [second])
    site.reaches({"done": "acked", "open": "error", "new-1": "created", "new-2": "acked"})
    answer(broker, [first])
    cli("reconcile", "--db", site.db, "--nats", site.url)
    serve(broker, "billing", 2)
    site.reaches(dict.fromkeys(["done", "open", "new-1", "new-2"], "acked"))
    until(lambda: daemon.metric("relay_channel_broken", channel="billing") == 0)


def test_consumer_that_another_database_made_again_is_adopted(site, other_site, broker):
    site.add("billing")
    site.send("done", "open")
    site.once()
    serve(broker, "billing", 1)
    site.once()
    site.reaches({"done": "acked", "open": "created"})
    broker.remake_stream(STREAM, ["orders.>"])
    other_site.add("billing")
    other_site.send("x", "y")
    other_site.once()
    serve(broker, "billing", 2)
    site.start()
    site.reaches({"done": "acked", "open": "error"})
    site.delivery("redo")
    serve(broker, "billing", 1)
    site.reaches({"done": "acked", "open": "acked"})


def test_store_that_goes_back_does_not_ack_the_lost_message(site, broker, new_server, tmp_path):
    site.add("billing")
    site.send("old")
    site.once()
    new_server.stop()
    shutil.copytree(new_server.store, tmp_path / "backup")
    new_server.start()
    site.send("lost")
    daemon = site.start()
    serve(broker, "billing", 1)
    site.reaches({"old": "acked", "lost": "created"})
    new_server.stop()
    shutil.rmtree(new_server.store)
    shutil.copytree(tmp_path / "backup", new_server.store)
    new_server.start()
    until(lambda: daemon.metric("relay_repaired_total") == 1)
    site.send("new")
    serve(broker, "billing", 1)
    site.reaches({"old": "acked", "lost": "created", "new": "created"})
    serve(broker, "billing", 2)
    site.reaches({"old": "acked", "lost": "acked", "new": "acked"})


def test_delivery_that_is_made_while_the_cursor_goes_back_takes_the_new_streams_first_event(conn):
    with transaction(conn):
        registry.add(conn, Channel("billing", STREAM, ("orders.>",), 5, 1000, True), "old", 2)
    sub = Subscription(Tracker(STREAM), None)
    assert sub.rewind(conn, 3) == 2
    sub.events_kept = 0
    assert sub.rewind(conn, 3) == 0


def test_stream_of_events_made_again_is_read_from_its_start(site, broker):
    site.add("billing")
    daemon = site.start()
    site.send("a", "b")
    serve(broker, "billing", 2)
    site.reaches({"a": "acked", "b": "acked"})
    broker.delete_stream(EVENTS)
    until(lambda: daemon.metric("relay_channel_broken", channel="billing"))
    site.add("billing")
    site.send("c")
    serve(broker, "billing", 1)
    site.reaches(dict.fromkeys("abc", "acked"))


def test_batch_in_flight_when_the_channel_is_added_is_tracked(site, broker):
    def publish(id_):
        headers = {"Nats-Msg-Id": id_}
        broker.run(broker.nc.jetstream().publish("orders.created", b"{}", headers=headers))

    ids = ["before", "after-1", "after-2"]
    site.send(*ids)
    publish("before")
    site.add("billing")
    for id_ in "after-1", "a stranger's", "after-2":
        publish(id_)
    batch = [
        Row(n, id_.encode(), None, "orders.created", id_, None, b"", 0, 0)
        for n, id_ in enumerate(ids, 1)
    ]
    acks = [Ack(batch, STREAM, batch_seq=4, at_ms=now_ms())]
    [write] = OwnTable().prepare(acks, [])
    with transaction(site.conn):
        write(site.conn)
        track(site.conn, tuple(registry.channels(site.conn)), acks, None)
    serve(broker, "billing", 2)
    site.start()
    site.reaches({"after-1": "acked", "after-2": "created"})
    serve(broker, "billing", 1)
    site.reaches({"after-1": "acked", "after-2": "acked"})


def test_batch_that_is_marked_while_the_channel_catches_up_is_tracked(site, broker):
    site.send("a")
    site.add("billing")
    headers = {"Nats-Msg-Id": "a"}
    broker.run(broker.nc.jetstream().publish("orders.created", b"{}", headers=headers))
    batch = [Row(1, b"a", None, "orders.created", "a", None, b"", 0, 0)]
    acks = [Ack(batch, STREAM, batch_seq=1, at_ms=now_ms())]
    [channel], sub = registry.channels(site.conn), Subscription(Tracker(STREAM), None)
    has_marked, may_commit = threading.Event(), threading.Event()

    async def catch_up_before_the_commit(database):
        def mark(conn):
            [write] = OwnTable().prepare(acks, [])
            write(conn)
            settler.on_published(conn, OwnTable(), acks)
            has_marked.set()
            may_commit.wait(60)

        async def write_next(work):
            may_commit.set()
            await marking
            return await database.write(work)

        behind = SimpleNamespace(read=database.read, write=write_next)
        context = SimpleNamespace(database=behind, flush=None, name=None)
        settler = Settler(context, lambda _: sub, None, None)
        marking = asyncio.create_task(database.write(mark))
        await eventually(has_marked.is_set)
        await settler._track_late(None, sub, channel)

    store = Store(site.db)
    store.prepare(serving=True)
    with closing(Database(store.open, [store.db], Counters())) as database:
        asyncio.run(catch_up_before_the_commit(database))
    site.start()
    site.reaches({"a": "created"})


@pytest.mark.parametrize("published", [[], [1], [1, 999, 1000, 1001], [20_000]])
def test_search_for_untracked_rows_does_not_read_the_backlog_behind_them(conn, published):
    def pages_read():
        counters = apsw.SQLITE_DBSTATUS_CACHE_HIT, apsw.SQLITE_DBSTATUS_CACHE_MISS
        return sum(conn.status(each, True)[0] for each in counters)

    channel = Channel("billing", STREAM, ("orders.>",), 5, 1000, True)
    insert = "INSERT INTO relay_outbox (subject, body) VALUES ('orders.created', zeroblob(500))"
    mark = """UPDATE relay_outbox SET status = 'published', stream = ?, stream_seq = id,
        published_at_ms = 1 WHERE id = ?"""
    with transaction(conn):
        registry.add(conn, channel, "")
        conn.executemany(insert, [()] * 20_000)
        conn.executemany(mark, [(STREAM, id_) for id_ in published])
    pages_read()
    assert [row.id for row in untracked(conn, channel, 0, last_sent_id(conn))] == published
    assert 20_000 in published or pages_read() < conn.pragma("page_count") / 5


@pytest.mark.parametrize(
    ("retention", "strangers"),
    [
        ("limits", 10),
        pytest.param("limits", 4, marks=pytest.mark.slow),
        pytest.param("limits", 15, marks=pytest.mark.slow),
        pytest.param("workqueue", 10, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("mishap", ["restored", "made again"])
@pytest.mark.slow
def test_another_publishers_acks_never_settle_lost_messages(
    site, broker, new_server, tmp_path, mishap, retention, strangers
):
    broker.remake_stream(STREAM, ["orders.>"], retention=retention)
    site.add("billing")
    new_server.stop()
    shutil.copytree(new_server.store, tmp_path / "backup")
    new_server.start()
    ours = [f"m{n}" for n in range(10)]
    site.send(*ours)
    site.once()
    if mishap == "restored":
        new_server.stop()
        shutil.rmtree(new_server.store)
        shutil.copytree(tmp_path / "backup", new_server.store)
        new_server.start()
        broker.info(STREAM)
    else:
        stream, billing = broker.info(STREAM)["config"], consumer(broker, "billing")["config"]
        broker.delete_stream(STREAM)
        broker.api(f"STREAM.CREATE.{STREAM}", stream)
        broker.api(f"CONSUMER.CREATE.{STREAM}.billing", {"stream_name": STREAM, "config": billing})
    for _ in range(strangers):
        broker.run(broker.nc.jetstream().publish("orders.created", b"{}"))
    serve(broker, "billing", strangers)
    until(lambda: broker.count(EVENTS) == strangers + (mishap == "made again"))

    site.once()
    if (mishap, retention) == ("restored", "workqueue"):
        # It keeps no message to prove a loss by, so only the ledger has its doubts.
        assert site.statuses() == {"error": 10}
        site.delivery("redo")
    elif mishap == "restored":
        assert "acked" not in site.statuses()
    else:
        assert site.statuses() == {"error": 10}
        assert cli_json("status", "--db", site.db)["stream_losses"]
        assert cli_json("reconcile", "--db", site.db, "--nats", site.url)["resent"] == 10
    site.start()
    serve(broker, "billing", 10)
    site.reaches(dict.fromkeys(ours, "acked"))
    assert cli_json("status", "--db", site.db)["stream_losses"] == []


def test_loss_behind_newer_messages_of_ours_is_found_by_its_ids(site, broker):
    site.add("billing")
    for id_ in "kept", "lost", "newer":
        site.send(id_)
        site.once()
    # As if the store had gone back, and a stranger's message had taken the second sequence.
    site.conn.execute("UPDATE relay_deliveries SET message_id = 'ours' WHERE message_id = 'lost'")
    serve(broker, "billing", 3)
    site.start()
    site.reaches({"kept": "acked", "ours": "error", "newer": "error"})


@pytest.mark.parametrize("retention", ["limits", "workqueue", "interest"])
def test_restart_of_the_broker_is_no_loss(site, broker, new_server, retention):
    broker.remake_stream(STREAM, ["orders.>"], retention=retention)
    site.add("billing")
    site.send("a", "b")
    site.once()
    serve(broker, "billing", 2)
    until(lambda: broker.count(EVENTS) == 2)
    new_server.stop()
    new_server.start()
    site.once()
    assert site.statuses() == {"acked": 2}
    assert cli_json("status", "--db", site.db)["stream_losses"] == []
