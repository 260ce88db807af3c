"""Acks of messages that left the stream while the relay was away are believed only with proof."""

import shutil

import pytest

from relay.clock import now_ms
from tests.channels.helpers import EVENTS, STREAM, answer, serve, take
from tests.support.processes import cli_json
from tests.support.waiting import until

OURS = ["a", "b", "c"]
STRANGERS = 8
QUEUE = {"retention": "workqueue"}
KINDS = [
    pytest.param(QUEUE, id="workqueue"),
    pytest.param({"retention": "interest"}, id="interest", marks=pytest.mark.slow),
    pytest.param({"max_msgs": 4}, id="limits", marks=pytest.mark.slow),
]


def make(site, broker, config):
    broker.remake_stream(STREAM, ["orders.>"], **config)
    site.add("billing")


def overtake(broker):
    """Another publisher's messages come and go."""
    before = broker.count(EVENTS)
    for _ in range(STRANGERS):
        broker.run(broker.nc.jetstream().publish("orders.created", b"{}"))
        serve(broker, "billing", 1)
    until(lambda: broker.count(EVENTS) >= before + STRANGERS)


def losses(site):
    return cli_json("status", "--db", site.db)["stream_losses"]


def is_unknown(site):
    reasons = site.ledger("reason").values()
    return site.statuses() == {"error": 3} and all(each.startswith("unknown") for each in reasons)


def restart(server, broker):
    server.stop()
    server.start()
    broker.info(STREAM)


@pytest.mark.parametrize("config", KINDS)
@pytest.mark.parametrize("copied", ["the whole store", "one stream's folder"])
def test_files_that_are_copied_back_and_refilled_ack_no_lost_message(
    site, broker, new_server, tmp_path, config, copied
):
    make(site, broker, config)
    new_server.stop()
    [own] = new_server.store.glob(f"**/streams/{STREAM}")
    folder = new_server.store if copied == "the whole store" else own
    shutil.copytree(folder, tmp_path / "backup")
    new_server.start()
    site.send(*OURS)
    site.once()
    new_server.stop()
    shutil.rmtree(folder)
    shutil.copytree(tmp_path / "backup", folder)
    new_server.start()
    broker.info(STREAM)
    overtake(broker)
    site.once()
    assert is_unknown(site)
    site.conn.execute("UPDATE relay_channel_cursors SET events_seq = 0")
    site.once()
    assert is_unknown(site)
    site.delivery("redo")
    site.start()
    serve(broker, "billing", 3)
    site.reaches(dict.fromkeys(OURS, "acked"))


@pytest.mark.parametrize("config", KINDS)
def test_restart_of_the_relay_beside_another_publisher_loses_no_ack(site, broker, config):
    make(site, broker, config)
    daemon = site.start()
    site.send(*OURS)
    until(lambda: site.statuses() == {"created": 3})
    daemon.kill()
    serve(broker, "billing", 3)
    overtake(broker)
    site.once()
    assert site.statuses() == {"acked": 3}
    assert not losses(site)


def test_acks_from_before_a_break_count_and_later_ones_are_unknown(site, broker, new_server):
    make(site, broker, QUEUE)
    site.send(*OURS)
    site.once()
    serve(broker, "billing", 1)
    until(lambda: broker.count(EVENTS) == 1)
    # As if the relay had seen the broker after that ack, and been killed before it wrote it.
    site.conn.execute("UPDATE relay_channel_cursors SET checked_ms = ?", (now_ms() + 5,))
    restart(new_server, broker)
    serve(broker, "billing", 2)
    overtake(broker)
    site.once()
    site.reaches({"a": "acked", "b": "error", "c": "error"})
    assert not losses(site)


@pytest.mark.slow
@pytest.mark.parametrize("proof", ["nothing came after", "the last is still there"])
def test_stream_can_prove_acks_after_a_restart_of_the_broker(site, broker, new_server, proof):
    make(site, broker, QUEUE)
    site.send(*OURS)
    site.once()
    restart(new_server, broker)
    acked = 3 if proof == "nothing came after" else 2
    answer(broker, take(broker, "billing", 3)[:acked])
    if acked == 2:
        overtake(broker)
    site.start()
    site.reaches({id_: "acked" if id_ in OURS[:acked] else "created" for id_ in OURS})


def test_ack_of_another_databases_message_with_the_same_id_is_not_ours(site, broker, new_server):
    site.add("billing")
    new_server.roll_back_after(lambda: (site.send(*OURS), site.once()))
    until(lambda: broker.count(STREAM) == 0)
    for id_ in OURS:
        headers = {"Nats-Msg-Id": id_}
        broker.run(broker.nc.jetstream().publish("orders.created", b"{}", headers=headers))
    serve(broker, "billing", 3)
    until(lambda: broker.count(EVENTS) == 3)
    site.start()
    site.reaches(dict.fromkeys(OURS, "error"))


def test_old_ack_of_a_sequence_that_is_given_out_again_settles_nothing(
    site, other_site, broker, new_server, tmp_path
):
    for each in site, other_site:
        each.add("billing")
    site.send("waiting")
    site.once()
    new_server.stop()
    [folder] = new_server.store.glob(f"**/streams/{STREAM}")
    shutil.copytree(folder, tmp_path / "backup")
    new_server.start()
    other_site.send("lost")
    other_site.once()
    answer(broker, take(broker, "billing", 2)[1:])
    until(lambda: broker.count(EVENTS) == 1)
    new_server.stop()
    shutil.rmtree(folder)
    shutil.copytree(tmp_path / "backup", folder)
    new_server.start()
    site.send("new")
    site.once()
    assert site.ledger("stream_seq")["billing", "new"] == 2
    assert site.statuses() == {"created": 2}


@pytest.mark.parametrize(
    "advisories", ["are the ledger's", "lack the deletion", "lack both", "go to another stream"]
)
def test_stream_that_is_restored_without_its_events_acks_no_lost_message(
    make_site, server, client, advisories
):
    """Older servers restore a stream with its time of creation, so it looks like the same one."""
    site = make_site("shop", server.url)
    if advisories == "go to another stream":
        client.add_stream("AUDIT", ["$JS.EVENT.ADVISORY.STREAM.>"])
    client.add_stream(STREAM, ["orders.>"], **QUEUE)
    site.add("billing", "--no-resend")
    if advisories == "lack both":
        subjects = client.info(EVENTS)["config"]["subjects"]
        client.update_stream(EVENTS, subjects=[each for each in subjects if "RESTORE" not in each])
    snapshot = client.snapshot(STREAM)
    site.send(*OURS)
    site.once()
    client.delete_stream(STREAM)
    client.restore(STREAM, snapshot)
    overtake(client)
    if advisories.startswith("lack"):
        client.api(f"STREAM.PURGE.{EVENTS}", {"filter": "$JS.EVENT.ADVISORY.STREAM.DELETED.*"})
    site.once()
    assert site.statuses() == {"error": 3}


def test_channel_can_be_added_beside_a_stream_of_advisories(site, broker):
    broker.add_stream("AUDIT", ["$JS.EVENT.ADVISORY.STREAM.>"])
    make(site, broker, QUEUE)
    site.send(*OURS)
    site.once()
    serve(broker, "billing", 3)
    site.once()
    assert site.statuses() == {"acked": 3}
