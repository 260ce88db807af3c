"""While an upgrade is under way, programs and SQL of one format meet files of the other."""

import subprocess
from contextlib import closing, suppress

import apsw
import pytest

import relay
from relay import executions
from relay.schema.schema import definitions, expected, format_version, missing, statements
from tests.release.installation import LAST_OF_FORMAT_1
from tests.schema.formats import OF_FORMAT_1, contents, load
from tests.support import outbox
from tests.support.processes import RELAY, cli, cli_json, environment
from tests.support.waiting import until

each_release = pytest.mark.parametrize("release", OF_FORMAT_1, ids=lambda folder: folder.name)
each_client = pytest.mark.parametrize("stops", [True, False], ids=["stops", "goes on"])


@pytest.fixture
def old(tmp_path):
    with closing(load(tmp_path / "old.db")) as conn:
        yield conn


@pytest.fixture
def flags(old, new_server, new_client):
    new_client.add_stream("ORDERS", ["orders.>"])
    return "--db", old.filename, "--nats", new_server.url


def run_script(conn, script, stops):
    """As a driver does, or else as the sqlite3 shell does with what is piped to it."""
    if stops:
        with pytest.raises(apsw.SQLError, match="relay_meta has no column"):
            conn.execute(script)
    for statement in () if stops else statements(script):
        with suppress(apsw.SQLError, apsw.ConstraintError):
            conn.execute(statement)
    assert not conn.in_transaction


@each_release
@each_client
def test_todays_sql_changes_nothing_in_a_file_of_format_1(tmp_path, release, stops):
    with closing(load(tmp_path / "old.db", release / "app.sql")) as old:
        before = contents(old)
        run_script(old, cli("schema").stdout, stops)
        assert contents(old) == before


@each_release
def test_the_sql_of_format_1_fails_at_once_on_todays_file(conn, release):
    before = contents(conn)
    run_script(conn, (release / "schema.sql").read_text(), stops=True)
    assert contents(conn) == before


@each_release
@pytest.mark.parametrize("has_jobs", [False, True])
def test_if_a_client_goes_on_with_it_the_relay_stops_until_init_undoes_that(
    db, conn, release, has_jobs
):
    outbox.fill(conn, 1)
    if has_jobs:
        executions.create(conn, "mail")
    before = contents(conn)
    run_script(conn, (release / "schema.sql").read_text(), stops=False)
    for command in "pause", "status":
        assert "SQL of format 1" in cli(command, "--db", db, expect=78).stderr
    cli("init", "--db", db)
    # A table that both formats define alike stays, and is empty.
    assert contents(conn).items() >= before.items()
    assert definitions(conn).items() <= expected().items()
    assert not missing(conn)


def test_the_daemon_waits_for_the_migration_and_both_formats_take_rows(
    old, flags, new_client, start_relay
):
    def produce(number):
        outbox.insert(old, body=str(number))
        relay.enqueue(old, "orders.created", str(number + 1), standalone=True)

    produce(0)
    before = contents(old)
    assert "relay init" in cli("run", "--once", *flags, expect=78).stderr
    daemon = start_relay(*flags)
    until(lambda: f"relay init --db {old.filename}" in daemon.get("/readyz")[1])
    assert daemon.get("/readyz")[0] == 503
    assert "relay init" in cli("list", *flags[:2], expect=78).stderr
    assert contents(old) == before
    relay.migrate(old)
    produce(2)
    until(lambda: outbox.count(old, "published") == 4)
    outbox.assert_once_and_in_order(new_client.messages("ORDERS"), 4)
    daemon.ready()


def test_one_of_many_waits_too(old, flags, new_client, start_relay):
    outbox.fill(old, 1)
    daemon = start_relay("--databases", old.filename.replace("old.db", "ol*.db"), *flags[2:])
    [failure, *_] = until(lambda: daemon.events("cannot serve a database"))
    assert "relay init" in failure["cause"]
    assert format_version(old) == 1
    relay.migrate(old)
    until(lambda: new_client.count("ORDERS") == 1)


def test_a_daemon_that_waits_keeps_the_sources_of_its_last_run(tmp_path, new_server, start_relay):
    with closing(load(tmp_path / "old.db", LAST_OF_FORMAT_1 / "app.sql")) as old:
        stream = ("--stream", "ALL", "--subjects", "orders.>", "--subjects", "late.>")
        daemon = start_relay("--db", old.filename, "--nats", new_server.url, *stream)
        until(lambda: "relay init" in daemon.get("/readyz")[1])
        relay.migrate(old)
        until(lambda: old.execute("SELECT DISTINCT state FROM jobs").get == "SENT")


def test_the_worker_waits_for_the_migration(tmp_path):
    (tmp_path / "jobs.py").write_text(
        "from relay.executions import Worker\n"
        "worker = Worker()\n"
        "worker.lane('mail')(lambda lease: 'sent')\n"
    )
    with closing(load(tmp_path / "old.db", LAST_OF_FORMAT_1 / "app.sql")) as old:
        command = [*RELAY, "worker", "jobs:worker", "--db", old.filename]
        options = {"cwd": tmp_path, "env": environment(), "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, **options) as worker:
            try:
                assert any("relay init" in line for line in worker.stderr)
                assert format_version(old) == 1
                with pytest.raises(relay.ConfigError, match="relay init"):
                    executions.create(old, "mail")
                relay.migrate(old)
                until(lambda: executions.get(old, "waiting").state == "completed")
            finally:
                worker.kill()


@pytest.mark.parametrize("is_running", [False, True])
def test_a_follower_reads_either_format(old, flags, new_client, start_relay, tmp_path, is_running):
    following = (*flags, "--follow", "relay_outbox", "--state", tmp_path / "state.db")

    def send(new, total):
        if not is_running:
            assert cli_json("run", "--once", *following)["published"] == new
        until(lambda: cli_json("status", *following[-2:])["may_delete_through_id"] == total)

    daemon = is_running and start_relay(*following).ready()
    outbox.fill(old, 3)
    send(3, 3)
    assert format_version(old) == 1
    relay.migrate(old)
    outbox.fill(old, 2, first=3)
    send(2, 5)
    outbox.assert_once_and_in_order(new_client.messages("ORDERS"), 5)
    assert not daemon or daemon.metric("relay_duplicate_messages_total") == 0
