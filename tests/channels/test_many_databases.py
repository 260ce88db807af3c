"""One channel for a file for each customer."""

import asyncio
import json

import pytest

from relay import inbox
from tests.channels.helpers import EVENTS, STREAM, answer, broker_state, eventually, serve, take
from tests.fleet.helpers import await_closed
from tests.support.outbox import fill
from tests.support.processes import cli, cli_json
from tests.support.tenants import Tenants
from tests.support.waiting import until


class Shop(Tenants):
    def __init__(self, folder, url, start_relay):
        super().__init__(folder)
        self.url, self._start_relay = url, start_relay
        self.flags = "--databases", self.pattern, "--nats", url

    def channel(self, *arguments, **options):
        return cli("channel", *arguments, *self.flags, **options)

    def add_billing(self, *more, patterns="orders.>"):
        return self.channel("add", "billing", "--stream", STREAM, "--filter", patterns, *more)

    def delivery(self, *arguments):
        return cli_json("delivery", *arguments, "--databases", self.pattern)

    def start(self, *more):
        return self._start_relay(*self.flags, *more).ready()

    def order(self, name, id_="17"):
        """Every customer chooses the same ids."""
        self.send(name, "{}", message_id=id_, key=f"order-{id_}")

    def ledger(self, name):
        with self.open(name) as conn:
            if not conn.table_exists("main", "relay_deliveries"):
                return {}
            return dict(conn.execute("SELECT message_id, status FROM relay_deliveries"))

    def reaches(self, **ledgers):
        try:
            until(lambda: all(self.ledger(n) == each for n, each in ledgers.items()), 15, 0.2)
        finally:
            assert {name: self.ledger(name) for name in ledgers} == ledgers


@pytest.fixture
def shop(tmp_path, new_server, broker, start_relay):
    return Shop(tmp_path / "tenants", new_server.url, start_relay)


def of(name, messages):
    return [message for message in messages if message.headers["Relay-Database"] == name]


def test_each_customer_has_its_own_deliveries_and_a_later_one_too(shop, broker):
    shop.add("acme")
    shop.add("globex")
    assert "in 2 databases and any to come" in shop.add_billing().stdout
    daemon = shop.start()
    shop.add("later")
    for name in "acme", "globex", "later":
        shop.order(name)
    messages = take(broker, "billing", 3)
    shop.reaches(acme={"17": "created"}, globex={"17": "created"}, later={"17": "created"})
    await_closed(daemon, shop.folder)
    answer(broker, of("later", messages))
    answer(broker, of("globex", messages), "+TERM")
    shop.reaches(acme={"17": "created"}, globex={"17": "error"}, later={"17": "acked"})

    found = shop.delivery("list", "--key", "order-17")
    assert {one["database"]: one["status"] for one in found} == {
        "acme": "created",
        "globex": "error",
        "later": "acked",
    }
    assert shop.delivery("list", "--key", "order-18") == []
    [listed] = json.loads(shop.channel("list", "--json").stdout)
    assert (listed["created"], listed["errors"], listed["unacknowledged"]) == (1, 1, 1)
    until(lambda: daemon.metric("relay_channel_errors", channel="billing") == 1)
    assert daemon.metric("relay_channel_unacknowledged_messages", channel="billing") == 1
    assert "give --db" in cli("delivery", "ack", 1, "--databases", shop.pattern, expect=2).stderr

    shop.delete("acme")
    shop.add("acme")
    shop.order("acme")
    take(broker, "billing", 1)
    answer(broker, of("acme", messages))
    shop.order("later", "18")
    serve(broker, "billing", 1)
    shop.reaches(later={"17": "acked", "18": "acked"}, acme={"17": "created"})


def test_resend_has_the_id_and_subject_that_the_service_first_got(shop, broker):
    broker.remake_stream(STREAM, ["tenant.>"])
    shop.add_billing(patterns="tenant.*.orders.>")
    shop.add("acme")
    shop.order("acme")
    shop.start("--subject-template", "tenant.{database}.{subject}")
    [first] = serve(broker, "billing", 1, "+TERM")
    shop.reaches(acme={"17": "error"})
    assert shop.delivery("redo", "--channel", "billing")["resent"] == 1
    [again] = serve(broker, "billing", 1)
    assert again.headers["Relay-Original-Id"] == first.headers["Nats-Msg-Id"] != "17"
    assert again.headers["Relay-Original-Subject"] == first.subject == "tenant.acme.orders.created"
    assert (again.headers["Relay-Database"], again.headers["Relay-Key"]) == ("acme", "order-17")
    shop.reaches(acme={"17": "acked"})


def test_one_service_that_fails_for_many_customers_is_one_problem(shop, broker):
    shop.add_billing()
    for name in "acme", "bolt":
        shop.add(name)
        shop.order(name)
    shop.start()
    serve(broker, "billing", 2, "+TERM")
    shop.reaches(acme={"17": "error"}, bolt={"17": "error"})
    told = cli("status", "--databases", shop.pattern).stdout
    assert told.count("relay delivery redo") == 1
    assert "This is so in 2 databases: acme, bolt" in told


def test_inbox_logs_an_id_that_the_commands_find_in_its_database_alone(shop, conn, caplog):
    for name in "acme", "globex":
        shop.add(name)
        shop.order(name)
    shop.add_billing()
    shop.start()

    def reject(_conn, _message):
        raise inbox.Reject("no")

    async def consume():
        options = {"nats": shop.url, "stream": STREAM}
        task = asyncio.create_task(inbox.consume(conn, "billing", reject, **options))
        await eventually(lambda: len(caplog.messages) == 2)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(consume())
    shop.reaches(acme={"17": "error"}, globex={"17": "error"})
    [line] = [line for line in caplog.messages if "database 'acme'" in line]
    assert "subject 'orders.created', key 'order-17'" in line
    logged = line.split("'")[1]
    assert [one["database"] for one in shop.delivery("list", "--message", logged)] == ["acme"]
    assert len(cli_json("list", "--db", shop.path("acme"), "--message", logged)) == 1


@pytest.mark.parametrize("retention", ["limits", "workqueue"])
def test_no_ack_is_lost_to_a_restart(shop, broker, retention):
    broker.remake_stream(STREAM, ["orders.>"], retention=retention)
    names = [f"c{number}" for number in range(12)]
    for name in names:
        shop.add(name)
    shop.add_billing()
    daemon = shop.start()
    for name in names:
        shop.order(name)
    shop.reaches(**{name: {"17": "created"} for name in names})
    serve(broker, "billing", 6)
    daemon.kill()
    serve(broker, "billing", 6)
    shop.start()
    shop.reaches(**{name: {"17": "acked"} for name in names})


def test_events_are_read_once_and_open_only_the_databases_that_they_are_for(shop, broker):
    for name in "busy", "quiet":
        shop.add(name)
    shop.add_billing()
    daemon = shop.start()
    shop.order("quiet")
    take(broker, "billing", 1)
    shop.reaches(quiet={"17": "created"})
    with shop.open("busy") as conn:
        fill(conn, 300)
    until(lambda: len(shop.ledger("busy")) == 300)
    await_closed(daemon, shop.folder)
    until(lambda: broker.api(f"STREAM.INFO.{EVENTS}")["state"]["consumer_count"] == 2)
    readers = broker.listen(f"$JS.API.CONSUMER.CREATE.{EVENTS}")
    with shop.open("quiet") as quiet:
        version = quiet.pragma("data_version")
        serve(broker, "billing", 300)
        until(lambda: set(shop.ledger("busy").values()) == {"acked"}, interval=0.2)
        assert quiet.pragma("data_version") == version
    assert readers == []


def test_once_settles_closed_databases_and_tracks_a_new_one(shop, broker):
    shop.add("acme")
    shop.add_billing()
    shop.add("later")
    for name in "acme", "later":
        shop.order(name)
    cli("run", "--once", *shop.flags)
    serve(broker, "billing", 2)
    until(lambda: broker.count(EVENTS) == 2)
    cli("run", "--once", *shop.flags)
    assert (shop.ledger("acme"), shop.ledger("later")) == ({"17": "acked"},) * 2


def test_rows_that_went_before_the_relay_knew_of_the_channel_are_tracked(shop, broker):
    shop.add_billing()
    path = shop.add("acme")
    with shop.open("acme") as conn:
        fill(conn, 250)
    cli("run", "--once", "--db", path, "--nats", shop.url)
    serve(broker, "billing", 249)
    shop.start()
    until(lambda: sorted(shop.ledger("acme").values()) == ["acked"] * 249 + ["created"], 15, 0.2)


def test_failure_from_before_the_channel_goes_to_its_sender_alone(shop, broker):
    for name in "acme", "globex":
        shop.add(name)
        shop.order(name)
    cli("run", "--once", *shop.flags)
    with shop.open("acme") as conn:
        conn.execute("DELETE FROM relay_outbox")
    shop.add_billing("--from-start")
    shop.start()
    [acme] = of("acme", serve(broker, "billing", 2, "+TERM"))
    shop.reaches(acme={acme.headers["Nats-Msg-Id"]: "error"}, globex={"17": "error"})


def test_channel_of_one_customer_leaves_it_served_and_the_others_without(shop, broker):
    one = "--db", shop.add("acme"), "--nats", shop.url
    shop.add("globex")
    shop.start()
    cli("channel", "add", "audit", *one, "--stream", STREAM, "--filter", "orders.>")
    for name in "acme", "globex":
        shop.order(name)
    serve(broker, "audit", 2)
    shop.reaches(acme={"17": "acked"}, globex={})


def test_edit_and_remove_cover_every_customer(shop, broker):
    before = broker_state(broker)
    shop.add("acme")
    shop.add_billing()
    shop.start()
    shop.add("later")
    for name in "acme", "later":
        shop.order(name)
    shop.reaches(acme={"17": "created"}, later={"17": "created"})
    edited = json.loads(shop.channel("edit", "billing", "--filter", "orders.paid", "--json").stdout)
    assert edited["closed"] == 2
    shop.reaches(acme={"17": "closed"}, later={"17": "closed"})
    one = "--db", shop.path("acme"), "--nats", shop.url
    assert "give --databases" in cli("channel", "remove", "billing", *one, expect=1).stderr
    shop.channel("remove", "billing")
    assert broker_state(broker) == before
    shop.add("last")
    shop.order("last")
    until(lambda: shop.count("last", "published"))
    assert json.loads(shop.channel("list", "--json").stdout) == []


def test_after_a_wiped_store_the_channel_comes_back_before_the_rows(shop, broker):
    shop.add_billing()
    shop.add("acme")
    shop.add("idle")
    shop.order("acme")
    daemon = shop.start()
    shop.reaches(acme={"17": "created"})
    broker.remake_stream(STREAM, ["orders.>"])
    until(lambda: daemon.metric("relay_stream_losses"))

    def has_both_steps():
        told = cli("status", "--databases", shop.pattern).stdout
        return "relay channel add" in told and "relay reconcile" in told and told

    told = until(has_both_steps)
    assert told.index("relay channel add") < told.index("relay reconcile")


def test_resend_that_fails_after_an_edit_gets_no_delivery_of_its_own(shop, broker):
    shop.add("acme")
    shop.add_billing(patterns="orders.acme.>")
    shop.start("--subject-template", "orders.{database}.{subject}")
    shop.order("acme")
    serve(broker, "billing", 1, "+TERM")
    shop.reaches(acme={"17": "error"})
    shop.delivery("redo", "--yes")
    resend = take(broker, "billing", 1)
    shop.channel("edit", "billing", "--filter", "orders.>")
    answer(broker, resend, "+TERM")
    until(lambda: shop.ledger("acme")["17"] == "error")
    assert shop.ledger("acme") == {"17": "error"}
