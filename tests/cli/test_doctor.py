from contextlib import closing

import pytest

from relay.sources.store import Store
from relay.status.commands import Commands
from relay.status.model import Health
from relay.status.status_file import DaemonStatus, StatusFiles
from tests.support import outbox
from tests.support.client import Client
from tests.support.nats_server import NatsServer
from tests.support.processes import cli, cli_json
from tests.support.waiting import free_port, until


@pytest.fixture
def problems(db, server):
    def problems(expect, db=db):
        findings = cli_json("doctor", "--db", db, "--nats", server.url, expect=expect)["findings"]
        found = [
            f for f in findings if f["level"] != "ok" and f["check"] not in ("relay", "settings")
        ]
        assert all(finding["remedy"] for finding in found)
        return [f"{finding['level']}: {finding['detail']}" for finding in found]

    return problems


def test_sound_installation_passes(db, conn, server, client, problems):
    client.add_stream("ORDERS", ["orders.>"])
    outbox.insert(conn)
    assert problems(0) == []
    assert "WAL mode" in cli("doctor", "--db", db, "--nats", server.url).stdout


@pytest.mark.parametrize(
    ("config", "expect", "said"),
    [
        ({"storage": "memory"}, 1, "fail: ORDERS is stored in memory"),
        ({"retention": "interest"}, 1, "fail: ORDERS has interest retention and no consumer"),
        ({"duplicate_window": 10**9}, 0, "warn: ORDERS has a duplicate window of 1.0 s"),
        ({"max_msg_size": 100}, 1, "fail: a row on orders.created has 259 bytes as sent"),
    ],
)
def test_stream_that_can_lose_or_refuse_messages(conn, client, problems, config, expect, said):
    client.add_stream("ORDERS", ["orders.>"], **config)
    outbox.insert(conn, body="x" * 200)
    [problem] = [each for each in problems(expect) if "at least once" not in each]
    assert problem.startswith(said)


def test_pending_subject_without_a_stream(conn, problems):
    outbox.fill(conn, 2, "invoices.sent")
    assert problems(1) == ["fail: no stream takes invoices.sent, which has 2 pending rows"]


def test_database_and_broker_are_both_checked_when_both_are_wrong(tmp_path, server, problems):
    server.kill()
    database, broker = problems(1, db=tmp_path / "typo.db")
    assert "does not exist" in database
    assert "cannot connect" in broker


def test_channel_that_cannot_be_tracked_shows_in_doctor_and_status(
    db, conn, server, client, problems
):
    client.add_stream("ORDERS", ["orders.>"])
    broker = ("--db", db, "--nats", server.url)
    cli("channel", "add", "billing", *broker, "--stream", "ORDERS", "--filter", ">", "--no-resend")
    outbox.insert(conn)
    cli("run", *broker, "--once")
    assert problems(0) == []
    client.api("CONSUMER.DELETE.ORDERS.billing")
    cli("run", *broker, "--once")
    assert problems(1) == [
        "warn: billing: 1 in error",
        "fail: channel billing is broken: its consumer is gone",
    ]
    assert "Channel billing has 0 to settle, and 1 in error" in cli("status", "--db", db).stdout


@pytest.mark.parametrize("storage", ["file", "memory"])
def test_row_over_32_mib_fails_whatever_the_server_takes(db, conn, tmp_path, cleanup, storage):
    server = cleanup.enter_context(NatsServer(tmp_path / "nats", config="max_payload: 64MB"))
    cleanup.enter_context(Client(server.url)).add_stream("ORDERS", ["orders.>"], storage=storage)
    outbox.insert(conn, body=bytes(33 * 2**20))
    findings = cli_json("doctor", "--db", db, "--nats", server.url, expect=1)["findings"]
    [sizes] = [finding for finding in findings if finding["check"] == "sizes"]
    assert sizes["level"] == ("fail" if storage == "file" else "ok")
    assert "32 MiB" in sizes["detail"]


def faults(db, server):
    findings = cli_json("doctor", "--db", db, "--nats", server.url, expect=1)["findings"]
    return [each for each in findings if each["level"] == "fail"]


def test_a_relay_that_cannot_reach_its_broker_fails_though_doctor_reaches_one(
    db, conn, server, client, start_relay
):
    client.add_stream("ORDERS", ["orders.>"])
    url = f"nats://127.0.0.1:{free_port()}"
    start_relay("--db", db, "--nats", url)
    until(lambda: "unreachable" in cli("status", "--db", db).stdout)
    [fault] = faults(db, server)
    assert f"cannot connect to {url}" in fault["detail"]
    assert fault["command"].endswith(f"--nats {url}")
    assert "relay doctor" not in cli("doctor", "--db", db, "--nats", url, expect=1).stdout


def test_a_stalled_relay_fails(db, conn, server, client):
    client.add_stream("ORDERS", ["orders.>"])
    store, health = Store(db), Health(quiet_s=60, active=True, connected_to=server.url)
    StatusFiles(Commands(store)).write(DaemonStatus(health, {}, True, (), (), None))
    with closing(store.lock()) as lock:
        assert lock.acquire()
        [fault] = faults(db, server)
    assert (fault["check"], fault["remedy"]) == ("relay", "restart it")


@pytest.mark.parametrize("flags", [(), ("--stream", "ORDERS", "--subjects", "orders.>")])
def test_a_deleted_stream_is_created_before_its_messages_are_resent(
    db, conn, server, client, start_relay, flags
):
    client.add_stream("ORDERS", ["orders.>"])
    outbox.insert(conn)
    outbox.insert(conn, "no subject")
    start_relay("--db", db, "--nats", server.url, *flags)
    until(lambda: "Other messages are flowing" in cli("status", "--db", db).stdout)
    client.api("STREAM.DELETE.ORDERS")
    outbox.insert(conn)
    until(lambda: (status := cli_json("status", "--db", db))["stream_losses"] and status["failing"])
    assert "Other messages are flowing" not in cli("status", "--db", db).stdout
    found = faults(db, server)
    [resend] = [each for each in found if "relay reconcile" in (each["command"] or "")]
    assert resend["remedy"].startswith("create the stream")
    assert "nats stream add ORDERS" in str(found[found.index(resend) :])
    until(lambda: "stream add ORDERS" in cli("status", "--db", db).stdout)


@pytest.mark.min_nats(2, 15)
@pytest.mark.parametrize(
    ("allow_atomic", "flags", "warnings"),
    [(True, (), 1), (True, ["--no-batches"], 0), (False, (), 0)],
)
def test_a_missing_permission_for_the_storage_limit_is_named_where_it_costs_atomic_batches(
    db, conn, tmp_path, cleanup, allow_atomic, flags, warnings
):
    user = '{user: a, password: p, permissions: {publish: {deny: "$JS.API.INFO"}}}'
    config = f"authorization {{ users: [{user}] }}\nno_auth_user: a"
    server = cleanup.enter_context(NatsServer(tmp_path / "nats", config=config))
    client = cleanup.enter_context(Client(server.url))
    client.add_stream("ORDERS", ["orders.>"], allow_atomic=allow_atomic)
    findings = cli_json("doctor", "--db", db, "--nats", server.url, *flags)["findings"]
    named = [each["level"] for each in findings if each["remedy"] == "allow this user $JS.API.INFO"]
    assert named == ["warn"] * warnings
