"""Limits that a server does not announce."""

import pytest

from tests.support import outbox
from tests.support.client import Client
from tests.support.nats_server import NatsServer
from tests.support.processes import cli
from tests.support.waiting import until

STREAM = ("--stream", "ORDERS", "--subjects", "orders.>")


@pytest.fixture
def server(tmp_path, nats_version, cleanup, config):
    return cleanup.enter_context(NatsServer(tmp_path / "nats", nats_version, config))


@pytest.mark.slow
@pytest.mark.parametrize("config", ["max_payload: 64MB, max_pending: 128MB"])
def test_body_over_32_mib_is_dead_unless_its_stream_is_in_memory(db, conn, server, client):
    client.add_stream("MEMORY", ["memory"], storage="memory")
    over = outbox.insert(conn, body=bytes(33 * 2**20))
    outbox.insert(conn, body=bytes(31 * 2**20))
    outbox.insert(conn, "memory", bytes(33 * 2**20))
    cli("run", "--db", db, "--nats", server.url, *STREAM, "--once", expect=1)
    assert outbox.row(conn, over)["status"] == "dead"
    assert "32 MiB" in outbox.row(conn, over)["last_error"]
    assert (outbox.count(conn, "published"), client.count("ORDERS")) == (2, 1)
    assert client.count("MEMORY") == 1


@pytest.mark.parametrize("config", ["max_control_line: 512"])
def test_subject_over_max_control_line_dies_alone(db, conn, server, relay_to_orders):
    outbox.fill(conn, 300, "orders." + "x" * 400)
    long = outbox.insert(conn, "orders." + "x" * 600)
    outbox.fill(conn, 300)
    daemon = relay_to_orders()
    until(lambda: (outbox.count(conn, "published"), outbox.count(conn, "dead")) == (600, 1))
    assert "max_control_line" in outbox.row(conn, long)["last_error"]
    assert len(daemon.events("connected")) == 1
    server.reload("max_control_line: 4096")
    until(lambda: cli("retry", "--db", db) and outbox.count(conn, "published") == 601)
    with Client(server.url) as client:
        assert client.count("ORDERS") == 601
