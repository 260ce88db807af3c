"""Acks of messages that left the stream while the relay was away are believed only with proof."""

import shutil

import pytest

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


def forget_witness(site):
    """As if the relay had been killed just after it marked the rows."""
    site.conn.execute("DELETE FROM relay_channel_witnesses")


@pytest.fixture
def lose_ours(site, broker, new_server, tmp_path):
    def lose_ours():
        new_server.stop()
        shutil.copytree(new_server.store, tmp_path / "backup")
        new_server.start()
        site.send(*OURS)
        site.once()
        new_server.stop()
        shutil.rmtree(new_server.store)
        shutil.copytree(tmp_path / "backup", new_server.store)
        new_server.start()
        broker.info(STREAM)
        overtake(broker)

    return lose_ours


@pytest.mark.parametrize("config", KINDS)
def test_rollback_that_others_have_overtaken_is_a_loss(site, broker, lose_ours, config):
    make(site, broker, config)
    lose_ours()
    site.once()
    assert site.statuses() == {"error": 3}
    assert losses(site)
    assert cli_json("reconcile", "--db", site.db, "--nats", site.url)["resent"] == 3
    site.once()
    serve(broker, "billing", 3)
    site.start()
    site.reaches(dict.fromkeys(OURS, "acked"))
    assert not losses(site)


@pytest.mark.slow
def test_without_a_witness_the_outcome_is_unknown(site, broker, new_server, lose_ours):
    make(site, broker, QUEUE)
    lose_ours()
    forget_witness(site)
    new_server.stop()
    new_server.start()
    site.once()
    site.conn.execute("UPDATE relay_channel_cursors SET events_seq = 0")
    site.start()
    assert site.statuses() == {"error": 3}
    assert all(reason.startswith("unknown") for reason in site.ledger("reason").values())
    assert not losses(site)
    site.delivery("redo")
    serve(broker, "billing", 3)
    site.reaches(dict.fromkeys(OURS, "acked"))


@pytest.mark.parametrize("config", KINDS)
def test_restarts_beside_another_publisher_raise_no_alarm(site, broker, new_server, config):
    make(site, broker, config)
    daemon = site.start()
    site.send(*OURS)
    until(lambda: broker.count(STREAM) == 3)
    daemon.stop()
    new_server.stop()
    new_server.start()
    broker.info(STREAM)
    serve(broker, "billing", 3)
    overtake(broker)
    site.once()
    assert site.statuses() == {"acked": 3}
    assert not losses(site)


@pytest.mark.slow
@pytest.mark.parametrize("proof", ["nothing came after", "the last is still there"])
def test_stream_can_prove_acks_that_have_no_witness(site, broker, proof):
    make(site, broker, QUEUE)
    site.send(*OURS)
    site.once()
    forget_witness(site)
    acked = 3 if proof == "nothing came after" else 2
    answer(broker, take(broker, "billing", 3)[:acked])
    if acked == 2:
        overtake(broker)
    site.start()
    site.reaches({id_: "acked" if id_ in OURS[:acked] else "created" for id_ in OURS})


def test_stream_that_is_restored_without_its_events_acks_no_lost_message(make_site, server, client):
    """Older servers restore a stream with its time of creation, so it looks like the same one."""
    site = make_site("shop", server.url)
    client.add_stream(STREAM, ["orders.>"], **QUEUE)
    site.add("billing", "--no-resend")
    snapshot = client.snapshot(STREAM)
    site.send(*OURS)
    site.once()
    client.delete_stream(STREAM)
    client.restore(STREAM, snapshot)
    overtake(client)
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
