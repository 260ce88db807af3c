"""The limits of a new stream, and the `nats` commands for one that exists."""

import html
import re

import pytest

from tests.support import outbox
from tests.support.nats_cli import carry_out, nanoseconds
from tests.support.processes import Daemon, cli, cli_json
from tests.support.waiting import until

STREAM = ("--stream", "ORDERS", "--subjects", "orders.>")
LIMITS = ("--stream-max-age", "30d", "--stream-max-bytes", "1.5 mb")


@pytest.fixture
def doctor(db, conn, server):
    def doctor(*flags, expect=0):
        found = cli_json("doctor", "--db", db, "--nats", server.url, *flags, expect=expect)
        return [f for f in found["findings"] if f["level"] != "ok" and f["check"] != "relay"]

    return doctor


def test_a_new_stream_has_the_limits_and_needs_no_change(db, server, client, doctor):
    cli("run", "--once", "--db", db, "--nats", server.url, *STREAM, *LIMITS)
    config = client.info("ORDERS")["config"]
    assert (config["max_age"], config["max_bytes"]) == (nanoseconds("30d"), 2 * 2**20)
    assert (config["discard"], config["duplicate_window"]) == ("old", nanoseconds("120s"))
    assert doctor(*STREAM, *LIMITS) == []


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ((*STREAM, "--stream-max-age", "30s"), "less than the least"),
        ((*STREAM, "--stream-max-age", "99999w"), "more than the most"),
        ((*STREAM, "--stream-max-bytes", "10"), "between 1MiB"),
        ((*STREAM, "--stream-max-bytes", "big"), "not a size"),
        (LIMITS, "give --stream too"),
    ],
)
def test_a_limit_that_cannot_work_is_refused(db, conn, new_server, flags, said):
    done = cli(
        "run", "--db", db, "--nats", new_server.url, *flags, expect=78 if flags is LIMITS else 2
    )
    assert said in done.stderr


def test_doctors_commands_bring_an_old_stream_up_to_the_settings(server, client, doctor):
    client.add_stream("ORDERS", ["orders.created", "it's"], duplicate_window=nanoseconds("40d"))
    found = doctor(*STREAM, *LIMITS)
    batches = ["allow_atomic", "allow_batched"] if server.version >= (2, 15) else []
    assert re.findall(r"lacks (\w+)", str(found)) == batches
    assert len(doctor(*STREAM, "--no-batches")) == 2
    for finding in found:
        carry_out(client, server, finding["command"])
    assert client.info("ORDERS")["config"]["subjects"] == ["it's", "orders.>"]
    assert doctor(*STREAM, *LIMITS) == []


@pytest.mark.parametrize(
    "config",
    [
        {"max_msg_size": 100, "max_age": 10**9 * 60},
        {"max_bytes": 100, "max_msgs": 1, "discard": "new"},
    ],
    ids=["too large", "full"],
)
@pytest.mark.slow
def test_doctors_commands_let_the_waiting_rows_through(db, conn, server, client, doctor, config):
    client.add_stream("ORDERS", ["orders.>"], **config)
    client.run(client.nc.jetstream().publish("orders.first", b""))
    outbox.insert(conn, body="x" * 200)
    outbox.fill(conn, 1, "invoices.sent")
    for finding in doctor(expect=1):
        carry_out(client, server, finding["command"])
    cli("run", "--once", "--db", db, "--nats", server.url)
    assert client.count("ORDERS") == 3


def test_no_command_guesses_at_a_stream(conn, client, doctor):
    for name in ("a", "b"):
        client.add_stream(name, [f"{name}.>"])
    outbox.insert(conn)
    assert [finding["command"] for finding in doctor(expect=1)] == [None]


@pytest.mark.slow
def test_the_page_has_the_commands_until_they_are_run(db, conn, server, client, start_relay):
    client.add_stream("ORDERS", ["orders.>"], max_msg_size=220)
    outbox.insert(conn, body="x" * 200)
    outbox.fill(conn, 1, "invoices.sent")
    daemon = start_relay("--db", db, "--nats", server.url, *STREAM).ready()

    def commands():
        return list(map(html.unescape, re.findall(r"<code>(nats .*?)</code>", daemon.page())))

    until(lambda: len(commands()) == (5 if server.version >= (2, 15) else 3))
    for command in commands():
        carry_out(client, server, command)
    cli("retry", "--db", db, "--yes")
    until(lambda: client.count("ORDERS") == 2 and not commands())


def test_a_deleted_stream_is_offered_as_the_settings_have_it(db, conn, server, client):
    flags = "--db", db, "--nats", server.url, "--stream", "ORDERS"
    flags += "--subjects", "orders.>,executions.>", "--stream-max-age", "30d"
    outbox.insert(conn)
    daemon = Daemon(db.parent, *flags)
    with daemon:
        until(lambda: outbox.count(conn, "published"))
        client.delete_stream("ORDERS")
        add = until(lambda: re.search(r"nats stream add .*", cli("status", "--db", db).stdout))
        carry_out(client, server, add[0])
    config = client.info("ORDERS")["config"]
    assert (config["subjects"], config["max_age"]) == (["executions.>", "orders.>"], 30 * 86400e9)
