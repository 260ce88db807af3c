"""Mapped tables among many databases, where a derived id is sent behind an identity."""

import pytest

from tests.fleet.helpers import await_count
from tests.support.processes import cli, cli_json

SOURCE = """
[[source]]
table = "events"
subject = "subject"
body = "body"
status = "status"
"""
EVENTS = "CREATE TABLE events (id INTEGER PRIMARY KEY AUTOINCREMENT, subject, body, status)"
EVENT = "INSERT INTO events VALUES (NULL, ?, ?, 'pending')"


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "relay.toml").write_text(SOURCE)
    return "--config", path


def add(tenants, name, subject, body):
    with tenants.open(name) as conn:
        conn.execute(EVENTS)
        conn.execute(EVENT, (subject, body))
    return tenants.path(name)


def test_mapped_tables_need_no_init(tenants, serve, config, new_client):
    serve(*config)
    for name in "a", "b":
        add(tenants, name, "orders.a", name)
    assert await_count(new_client, 2) == [("a", "a"), ("b", "b")]


@pytest.mark.parametrize("size", [1, 2000])
def test_a_published_row_is_known_by_the_id_that_was_sent(tenants, flags, config, new_client, size):
    tenants.add("a")
    path = add(tenants, "a", "orders.a", "x" * size)
    assert cli_json("run", *flags, *config, "--once", timeout=20) == {"published": 1, "unsent": 0}
    [message] = new_client.messages("ORDERS")
    row = cli_json("show", "--db", path, *config, "--source", "events", 1)
    assert (row["status"], row["sent_id"]) == ("published", message.message_id)
    assert cli_json("reconcile", *flags[:4], *config)["present"] == 1

    new_client.remake_stream("ORDERS", ["orders.>"])
    assert cli_json("reconcile", *flags[:4], *config)["resent"] == 1
    cli("run", *flags, *config, "--once")
    assert [each.message_id for each in new_client.messages("ORDERS")] == [message.message_id]


def test_a_refused_row_stays_dead_in_a_table_that_cannot_say_so(tenants, flags, config):
    tenants.add("a")
    path = add(tenants, "a", "nowhere", "x")
    cli("run", *flags, *config, "--max-attempts", 1, "--once", expect=1, timeout=20)
    assert cli_json("show", "--db", path, *config, "--source", "events", 1)["status"] == "dead"
