"""The broker loses what it acknowledged: the daemon says so, and `reconcile` resends only that."""

import os

import pytest

from tests.channels.helpers import serve
from tests.support import outbox
from tests.support.client import Client
from tests.support.nats_server import NatsServer, binaries, newest, require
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


@pytest.mark.parametrize("is_made_again", [False, True])
def test_doctor_finds_a_lost_stream_that_no_daemon_saw(
    db, conn, server, client, once, is_made_again
):
    outbox.fill(conn, 10)
    once()
    client.delete_stream("ORDERS")
    if is_made_again:
        client.add_stream("ORDERS", ["orders.>"])
    told = cli("doctor", "--db", db, "--nats", server.url, expect=1).stdout
    assert "stream ORDERS was deleted" in told
    assert "relay reconcile" in told


def test_loss_that_no_daemon_saw_is_found_all_the_same(conn, server, client, once, reconcile):
    outbox.fill(conn, 10)
    once()
    server.roll_back_after(lambda: (outbox.fill(conn, 300, first=10), once()))
    until(lambda: client.count("ORDERS") == 10)
    for _ in range(400):
        client.run(client.nc.jetstream().publish("orders.other", b"-1"))
    found = reconcile()
    assert (found["present"], found["lost"]) == (10, 300)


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


def test_stream_replaced_by_one_of_another_name(db, conn, server, client, once, reconcile):
    outbox.fill(conn, 20)
    once()
    client.delete_stream("ORDERS")
    client.add_stream("ORDERS2", ["orders.>"])
    assert reconcile()["resent"] == 20
    assert "lost" not in cli("run", "--once", "--db", db, "--nats", server.url).stderr
    assert client.count("ORDERS2") == 20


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


def blocks(server):
    return sorted(server.store.glob("**/ORDERS/msgs/*.blk"), key=lambda path: int(path.stem))


def test_cut_block_is_reported_kept_from_retention_and_resent(
    db, conn, server, client, once, reconcile
):
    client.add_stream("ORDERS", ["orders.>"], duplicate_window=10**8)
    outbox.fill(conn, 200, size=100_000)
    once()
    server.stop()
    middle = blocks(server)[1]
    os.truncate(middle, middle.stat().st_size // 2)
    server.start()
    left = sum("message" in client.api("STREAM.MSG.GET.ORDERS", {"seq": n + 1}) for n in range(200))
    assert left < 200
    doctor = cli("doctor", "--db", db, "--nats", server.url, expect=1).stdout
    assert "lacks messages that its settings did not remove" in doctor
    assert "a stream has lost messages" in once().stderr
    assert [each["kind"] for each in cli_json("status", "--db", db)["stream_losses"]] == ["holes"]
    cli("prune", "--db", db, "--older-than", "0s", "--yes")
    assert outbox.count(conn, "published") == 200
    found = reconcile()
    assert (found["present"], found["removed"], found["lost"]) == (left, 0, 200 - left)
    assert "lost" not in once().stderr
    outbox.assert_once_and_in_order(client.messages("ORDERS"), 200)


@pytest.mark.parametrize(
    ("limits", "kinds"), [({"max_age": 10**15}, ["holes"]), ({"max_msgs": 3}, [])]
)
def test_oldest_messages_are_lost_unless_a_limit_explains_it(db, conn, client, once, limits, kinds):
    client.add_stream("ORDERS", ["orders.>"], **limits)
    outbox.fill(conn, 5)
    once()
    client.api("STREAM.PURGE.ORDERS", {"seq": 3})
    once()
    assert [each["kind"] for each in cli_json("status", "--db", db)["stream_losses"]] == kinds


def test_message_that_no_consumer_can_read_is_lost(conn, server, client, once, reconcile):
    outbox.fill(conn, 50)
    outbox.insert(conn, body="a byte of this one flips")
    outbox.fill(conn, 50)
    once()
    server.stop()
    [block] = blocks(server)
    block.write_bytes(block.read_bytes().replace(b"one flips", b"one flops"))
    server.start()
    assert reconcile()["lost"] == 1
    assert outbox.row(conn, 51)["status"] == "pending"


def test_accepted_loss_is_never_resent_or_reported_again(db, conn, client, once, reconcile):
    outbox.fill(conn, 5)
    once()
    client.api("STREAM.MSG.DELETE.ORDERS", {"seq": 3})
    assert "a stream has lost messages" in once().stderr
    found = reconcile("--accept")
    assert (found["accepted"], found["resent"]) == (1, 0)
    assert "lost" not in once().stderr
    assert cli_json("status", "--db", db)["stream_losses"] == []
    assert (reconcile()["lost"], client.count("ORDERS")) == (0, 4)
    cli("prune", "--db", db, "--older-than", "0s", "--yes")
    assert outbox.count(conn, "published") == 0


def test_stream_that_is_gone_can_be_accepted(db, conn, server, client, once, reconcile):
    outbox.fill(conn, 5)
    once()
    client.delete_stream("ORDERS")
    assert "lost" in cli("run", "--once", "--db", db, "--nats", server.url).stderr
    assert reconcile("--accept")["accepted"] == 5
    assert "lost" not in once().stderr
    assert cli_json("status", "--db", db)["stream_losses"] == []


def test_hole_among_another_publishers_messages_is_no_loss(db, conn, server, client, once):
    outbox.fill(conn, 2)
    once()
    publish_as_a_stranger(client, 2)
    client.api("STREAM.MSG.DELETE.ORDERS", {"seq": 3})
    assert "lost" not in once().stderr
    cli("doctor", "--db", db, "--nats", server.url)


def test_limit_that_no_subject_has_reached_explains_no_hole(conn, client, once, reconcile):
    client.add_stream("ORDERS", ["orders.>"], max_msgs_per_subject=1000)
    outbox.fill(conn, 10)
    once()
    client.api("STREAM.MSG.DELETE.ORDERS", {"seq": 4})
    assert "a stream has lost messages" in once().stderr
    found = reconcile("--dry-run")
    assert (found["removed"], found["lost"]) == (0, 1)


def test_purge_is_not_called_retention(conn, client, once, reconcile):
    client.add_stream("ORDERS", ["orders.>"], max_msgs=1000, max_age=3600 * 10**9)
    outbox.fill(conn, 10)
    once()
    client.api("STREAM.PURGE.ORDERS", {"seq": 4})
    found = reconcile("--dry-run")
    assert (found["removed"], found["lost"]) == (0, 3)


def test_resent_row_waits_while_the_stream_remembers_its_id(
    conn, client, once, reconcile, relay_to_orders
):
    outbox.fill(conn, 3)
    once()
    client.api("STREAM.MSG.DELETE.ORDERS", {"seq": 2})
    assert reconcile()["resent"] == 1
    relay_to_orders()
    assert "takes this id for a duplicate" in until(lambda: outbox.row(conn, 2)["last_error"])
    assert outbox.row(conn, 2)["status"] == "pending"


@pytest.mark.slow
def test_upgrade_after_an_edit_is_no_loss(tmp_path, db, conn, cleanup):
    server = cleanup.enter_context(NatsServer(tmp_path / "old", min(binaries())))
    client = cleanup.enter_context(Client(server.url))
    client.add_stream("ORDERS", ["orders.>"])
    for step in range(3):
        outbox.fill(conn, 5)
        assert "lost" not in cli("run", "--once", "--db", db, "--nats", server.url).stderr
        client.update_stream("ORDERS", max_msgs=5 - step)
        server.stop()
        server.version = newest() if step else server.version
        server.start()
    assert cli_json("reconcile", "--db", db, "--nats", server.url)["lost"] == 0


def add_queue(client):
    client.add_stream("ORDERS", ["orders.>"], retention="workqueue")
    config = {"durable_name": "work", "ack_policy": "explicit"}
    client.api("CONSUMER.DURABLE.CREATE.ORDERS.work", {"stream_name": "ORDERS", "config": config})


def drain(client):
    serve(client, "work", client.count("ORDERS"), stream="ORDERS")
    until(lambda: not client.count("ORDERS"))


@pytest.mark.parametrize("sends_first", [False, True])
def test_queue_made_again_refilled_and_drained_is_a_loss(
    db, conn, new_server, new_client, sends_first
):
    require((2, 15))
    flags = ("--db", db, "--nats", new_server.url)
    add_queue(new_client)
    outbox.fill(conn, 3)
    cli("run", "--once", *flags)
    new_client.delete_stream("ORDERS")
    add_queue(new_client)
    publish_as_a_stranger(new_client, 5)
    drain(new_client)
    if sends_first:
        outbox.insert(conn)
        assert "a stream has lost messages" in cli("run", "--once", *flags).stderr
    assert cli_json("reconcile", *flags)["resent"] == 3
    assert "lost" not in cli("run", "--once", *flags).stderr
    assert new_client.count("ORDERS") == 3 + sends_first


def test_queue_that_is_restored_whole_and_then_drained_is_no_loss(db, conn, new_server, new_client):
    flags = ("--db", db, "--nats", new_server.url)
    add_queue(new_client)
    outbox.fill(conn, 3)
    cli("run", "--once", *flags)
    snapshot = new_client.snapshot("ORDERS")
    new_client.delete_stream("ORDERS")
    new_client.restore("ORDERS", snapshot)
    assert "lost" not in cli("run", "--once", *flags).stderr
    drain(new_client)
    assert "lost" not in cli("run", "--once", *flags).stderr
    assert cli_json("reconcile", *flags)["lost"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("is_edited", [False, True])
def test_drained_queue_is_no_loss_after_an_upgrade(tmp_path, db, conn, cleanup, is_edited):
    require((2, 15))
    server = cleanup.enter_context(NatsServer(tmp_path / "old", min(binaries())))
    client = cleanup.enter_context(Client(server.url))
    flags = ("--db", db, "--nats", server.url)
    add_queue(client)
    for version in server.version, newest(), newest():
        outbox.fill(conn, 2)
        assert "lost" not in cli("run", "--once", *flags).stderr
        drain(client)
        for next_version in server.version, version:
            if is_edited:
                client.update_stream("ORDERS", max_msgs=100 + outbox.count(conn, "published"))
            server.stop()
            server.version = next_version
            server.start()
    assert cli_json("reconcile", *flags)["lost"] == 0
    if not is_edited:
        client.delete_stream("ORDERS")
        add_queue(client)
        publish_as_a_stranger(client, 7)
        drain(client)
        assert "a stream has lost messages" in cli("run", "--once", *flags).stderr
