"""`relay reconcile` for databases that have sent the same ids."""

import subprocess

import pytest

import relay
from relay.clock import now_ms
from tests.fleet.helpers import stored
from tests.support import outbox
from tests.support.processes import RELAY, cli, cli_json, environment
from tests.support.waiting import until

TEMPLATE = ("--subject-template", "orders.{database}.{subject}")


def sent(client):
    return sorted(
        (each.subject, each.headers.get("Relay-Database"), each.message_id, each.data)
        for each in client.messages("ORDERS")
    )


def counts(report):
    return report["present"], report["resent"]


@pytest.mark.parametrize("first", ["original", "copy"])
def test_a_copy_resends_what_it_inherited_as_the_original_would(tenants, flags, new_client, first):
    tenants.add("original", "inherited")
    cli("run", *flags, *TEMPLATE, "--once")
    tenants.add("copy", "its own", like=tenants.path("original"))
    cli("run", *flags, *TEMPLATE, "--once")
    before = sent(new_client)
    new_client.remake_stream("ORDERS", ["orders.>"])
    assert counts(cli_json("reconcile", *flags[:4])) == (0, 3)
    cli("pause", "--databases", tenants.pattern)
    cli("resume", "--db", tenants.path(first))
    cli("run", *flags, *TEMPLATE, "--once")
    cli("resume", "--databases", tenants.pattern)
    cli("run", *flags, *TEMPLATE, "--once")
    assert sent(new_client) == before


def test_a_copy_has_no_claim_to_what_its_original_sent_with_no_identity(tenants, flags, new_client):
    cli("run", "--db", tenants.add("original", "bare"), *flags[2:], "--once")
    tenants.send("original", "identified")
    cli("run", *flags, "--once")
    tenants.add("copy", like=tenants.path("original"))
    ids = {each.message_id for each in new_client.messages("ORDERS")}
    for _ in range(2):
        new_client.remake_stream("ORDERS", ["orders.>"])
        cli("reconcile", *flags[:4])
        cli("run", *flags, "--once")
        assert {each[1:3] for each in sent(new_client)} == {("original", id_) for id_ in ids}


def test_a_renamed_database_resends_under_its_new_name(tenants, flags, new_client):
    tenants.add("old", "1")
    cli("run", *flags, *TEMPLATE, "--once")
    [(_, _, message_id, _)] = sent(new_client)
    tenants.path("old").rename(tenants.path("new"))
    new_client.remake_stream("ORDERS", ["orders.>"])
    cli("reconcile", *flags[:4])
    cli("run", *flags, *TEMPLATE, "--once")
    assert sent(new_client) == [("orders.new.orders.created", "new", message_id, b"1")]


def test_an_idle_database_from_a_relay_of_its_own_keeps_its_ids(tenants, flags, new_client):
    cli("run", "--db", tenants.add("a", "old"), *flags[2:], "--once")
    [(_, _, message_id, _)] = sent(new_client)
    new_client.remake_stream("ORDERS", ["orders.>"])
    cli("reconcile", *flags[:4])
    cli("run", *flags, "--once")
    assert sent(new_client) == [("orders.created", "a", message_id, b"old")]
    assert counts(cli_json("reconcile", *flags[:4])) == (1, 0)


@pytest.mark.parametrize(("rows", "has_sent_since"), [(1, False), (1, True), (300, True)])
@pytest.mark.parametrize("lost", ["", "b", "ab"])
def test_ids_that_two_relays_of_their_own_both_sent(
    tenants, flags, new_server, new_client, rows, has_sent_since, lost
):
    def is_stored():
        request = new_client.nc.request("orders.probe", headers={"Nats-Msg-Id": "probe"})
        return b"duplicate" not in new_client.run(request).data

    def send_alone(name):
        path = tenants.add(name)
        with tenants.open(name) as conn, relay.transaction(conn):
            for number in range(rows):
                outbox.insert(conn, body=name, message_id=f"order-{number}")
        cli("run", "--db", path, "--nats", new_server.url, "--once")

    new_client.add_stream("ORDERS", ["orders.>"], duplicate_window=10**8)
    send_alone("a")
    # The second is stored once the broker has forgotten the ids before it.
    for _ in range(2):
        until(is_stored)
    new_server.roll_back_after(lambda: send_alone("b")) if lost else send_alone("b")
    if "a" in lost:
        new_client.remake_stream("ORDERS", ["orders.>"])
    new_client.drop_repeats_for_an_hour("ORDERS")
    if has_sent_since:
        for name in "ab":
            tenants.send(name, "")
        cli("run", *flags, "--once")

    total, missing = 2 * (rows + has_sent_since), len(lost) * rows
    # The relay has repaired the rollback by itself.
    missing = 0 if lost == "b" and has_sent_since else missing
    assert counts(cli_json("reconcile", *flags[:4])) == (total - missing, missing)
    cli("run", *flags, "--once")
    bodies = [each.data for each in new_client.messages("ORDERS") if each.data]
    assert sorted(bodies) == [b"a"] * rows + [b"b"] * rows
    assert counts(cli_json("reconcile", *flags[:4])) == (total, 0)


def test_a_shared_id_at_the_same_sequence_of_a_newer_stream_is_another_message(
    tenants, flags, new_client
):
    for name in "ab":
        path = tenants.add(name)
        tenants.send(name, name, message_id="same")
        cli("run", "--db", path, *flags[2:], "--once")
        if name == "a":
            new_client.remake_stream("ORDERS", ["orders.>"])
    assert counts(cli_json("reconcile", *flags[:4])) == (1, 1)
    cli("run", *flags, "--once")
    assert [each.data for each in new_client.messages("ORDERS")] == [b"b", b"a"]


@pytest.mark.parametrize("loss", ["rollback", "hole"])
def test_a_lost_message_comes_back_although_an_earlier_one_has_its_id(
    tenants, flags, new_server, new_client, loss
):
    def send():
        tenants.send("a", "first", message_id="order-1", created_at_ms=now_ms() - 7_200_000)
        cli("run", *flags, "--once")
        new_client.update_stream("ORDERS", duplicate_window=10**8)
        tenants.send("a", "second", message_id="order-1")
        until(is_all_sent)

    def is_all_sent():
        run = [*RELAY, "run", *flags, "--once"]
        return subprocess.run(run, env=environment(), capture_output=True).returncode == 0

    tenants.add("a", "before")
    cli("run", *flags, "--once")
    if loss == "rollback":
        new_server.roll_back_after(send)
        until(lambda: new_client.count("ORDERS") == 1)
        cli("run", *flags, "--once", expect=1)
        new_client.update_stream("ORDERS", duplicate_window=10**8)
    else:
        send()
        new_client.api("STREAM.MSG.DELETE.ORDERS", {"seq": 3})
        assert cli_json("reconcile", *flags[:4], "--yes")["resent"] == 1
    until(is_all_sent)
    assert [body for _, body in stored(new_client)] == ["before", "first", "second"]
