"""Tables that the relay only reads."""

import json
import subprocess
import sys
import uuid
from pathlib import Path

import apsw
import pytest

import relay
from tests.support import outbox
from tests.support.docs import code_block
from tests.support.processes import cli, cli_json
from tests.support.waiting import until

LOG = {"table": "log", "subject": "topic", "body": "n", "key": "key", "mode": "follow"}

DEFERRED_WRITER = """
import sqlite3, sys
conn = sqlite3.connect(sys.argv[1], timeout=0, isolation_level=None)
conn.execute("PRAGMA synchronous = NORMAL")
insert = "INSERT INTO relay_outbox (subject, body, key) VALUES ('orders.x', ?, ?)"
for _ in range(5000):
    conn.execute("BEGIN")
    [(n,)] = conn.execute("SELECT coalesce(max(id), 0) FROM relay_outbox").fetchall()
    conn.execute(insert, (n, n % 9))
    conn.execute("COMMIT")
"""


@pytest.fixture(params=["AUTOINCREMENT"])
def log(request, conn):
    conn.execute(f"CREATE TABLE log (id INTEGER PRIMARY KEY {request.param}, topic, n, key)")

    def log(numbers, topic="orders.created", key=None):
        with relay.transaction(conn):
            rows = [(topic, n, key) for n in numbers]
            conn.executemany("INSERT INTO log (topic, n, key) VALUES (?, ?, ?)", rows)

    return log


@pytest.fixture
def status(tmp_path):
    return lambda: cli_json("status", "--state", tmp_path / "state.db")


def numbers(stream):
    return [int(message.data) for message in stream()]


def test_deferred_writer_sees_no_lock_error(
    db, conn, tmp_path, server, stream, start_relay, status
):
    relay.migrate(conn)
    follow = ("--follow", "relay_outbox", "--state", tmp_path / "state.db")
    daemon = start_relay("--db", db, "--nats", server.url, *follow).ready()
    subprocess.run([sys.executable, "-c", DEFERRED_WRITER, db], check=True)
    version = conn.pragma("data_version")
    until(lambda: status()["may_delete_through_id"] == 5000)
    messages = stream()
    outbox.assert_once_and_in_order(messages, 5000, 9)
    assert messages[0].message_id == outbox.row(conn, 1)["message_id"]
    assert daemon.stop() == 0
    assert (outbox.count(conn, "pending"), conn.pragma("data_version")) == (5000, version)
    assert "up to id 5000" in cli("status", "--state", tmp_path / "state.db").stdout


def test_followed_outbox_respects_its_own_columns(db, conn, tmp_path, server, stream, once, status):
    relay.migrate(conn)
    outbox.insert(conn, body="0", status="published")
    outbox.insert(conn, body="1", headers='{"A": "b"}')
    outbox.insert(conn, body="2", deliver_at_ms=2**50)
    outbox.insert(conn, body="3")
    once(
        "--db",
        db,
        "--nats",
        server.url,
        "--follow",
        "relay_outbox",
        "--state",
        tmp_path / "state.db",
    )
    assert (numbers(stream), stream()[0].headers["A"]) == ([1, 3], "b")
    assert status().items() >= {"delayed": 1, "may_delete_through_id": 2}.items()


def test_failed_row_is_saved_so_that_it_may_be_deleted(
    conn, log, config, client, stream, once, status
):
    log([0])
    log([1], "late.created", key="k")
    log([2])
    log([3], key="k")
    log([4])
    once(*config(LOG), expect=1)
    assert (numbers(stream), status()["may_delete_through_id"]) == ([0, 2, 4], 3)
    conn.execute("DELETE FROM log WHERE id <= 3")
    client.update_stream("S", subjects=["orders.>", "late.>"])
    once(*config(LOG))
    assert (numbers(stream), status()["may_delete_through_id"]) == ([0, 2, 4, 1, 3], 5)


@pytest.mark.slow
def test_cursor_goes_on_past_a_key_that_stays_held(conn, log, config, client, stream, once, status):
    log([0], "late.created", key="k")
    log([1], key="k")
    log(range(2, 22_000))
    once(*config(LOG), expect=1)
    state = relay.connect(Path(conn.filename).with_name("state.db"))
    assert state.execute("SELECT cursor FROM relay_sources").get == 22_000
    assert status().items() >= {"pending": 2, "may_delete_through_id": 1}.items()
    conn.execute("DELETE FROM log WHERE id <= 1")
    client.update_stream("S", subjects=["orders.>", "late.>"])
    once(*config(LOG))
    assert numbers(stream) == [*range(2, 22_000), 0, 1]


@pytest.mark.parametrize("running", [True, False])
@pytest.mark.parametrize("refill", [3, 10, 30])
def test_restore_skips_no_row(
    conn, log, config, client, stream, start_relay, status, running, refill
):
    log(range(5))
    backup = apsw.Connection("")
    with backup.backup("main", conn, "main") as copying:
        copying.step()
    log(range(5, 15))
    daemon = start_relay(*config(LOG))
    until(lambda: daemon.metric("relay_messages_published_total") == 15)
    daemon.freeze() if running else daemon.stop()
    with conn.backup("main", backup, "main") as copying:
        copying.step()
    log(range(15, 15 + refill))
    daemon.thaw() if running else daemon.start()
    until(lambda: client.count("S") >= 15 + refill)
    until(lambda: status()["may_delete_through_id"] == 5 + refill)
    assert numbers(stream) == list(range(15 + refill))
    assert "after id 5" in daemon.events("the table went backwards")[0]["effect"]


@pytest.mark.parametrize("log", ["", "AUTOINCREMENT"], indirect=True)
def test_emptied_table_skips_no_row_and_loses_no_saved_one(conn, log, config, client, stream, once):
    log([0], "late.created")
    log(range(1, 10))
    once(*config(LOG), expect=1)
    conn.execute("DELETE FROM log")
    log(range(10, 14))
    client.update_stream("S", subjects=["orders.>", "late.>"])
    once(*config(LOG))
    assert sorted(numbers(stream)) == list(range(14))


@pytest.mark.parametrize("log", [""], indirect=True)
def test_last_row_is_kept_where_its_id_would_be_used_again(log, config, stream, once, status):
    log(range(3))
    once(*config(LOG))
    assert status()["may_delete_through_id"] == 2


def test_changed_table_or_mapping_resends_nothing(conn, log, config, stream, once):
    log(range(3))
    once(*config(LOG))
    conn.execute("ALTER TABLE log ADD COLUMN extra")
    log([3])
    once(*config(LOG | {"subject": "orders.{extra}"}))
    conn.execute("ALTER TABLE log RENAME COLUMN key TO lane")
    log_more = "INSERT INTO log (topic, n) VALUES ('orders.x', 4)"
    conn.execute(log_more)
    once(*config(LOG | {"key": "lane"}))
    assert numbers(stream) == list(range(5))


def test_history_can_be_left_out(log, config, stream, once):
    log(range(500))
    for _ in range(2):
        once(*config(LOG | {"start_after": 498}))
    assert numbers(stream) == [498, 499]


@pytest.mark.parametrize("as_blob", [False, True])
def test_workflow_events_as_the_manual_shows(conn, tmp_path, server, stream, once, as_blob):
    conn.execute(code_block("docs/existing-tables.md", "CREATE TABLE workflow_events"))
    (tmp_path / "relay.toml").write_text(code_block("docs/existing-tables.md", '"workflow_events"'))
    execution = uuid.UUID(int=7)
    for kind, namespace in (("started", "shop"), ("step.done", None)):
        values = (execution.bytes if as_blob else str(execution), kind, namespace)
        conn.execute("INSERT INTO workflow_events VALUES (NULL, ?, ?, 5, 3, ?, NULL)", values)
    once("--config", tmp_path / "relay.toml", "--nats", server.url)
    assert [message.subject for message in stream()] == ["wf.shop.started", "wf._.step%2Edone"]
    assert json.loads(stream()[0].data) == json.loads(
        code_block("docs/existing-tables.md", '{"event_id"')
    )
    assert len(cli_json("list", "--state", tmp_path / "state.db", "--key", execution)) == 2


def test_mistakes_are_named(db, log, tmp_path, server):
    def refused(*flags):
        return cli("run", "--db", db, "--nats", server.url, "--once", *flags, expect=78).stderr

    relay.migrate(relay.connect(db))
    assert "--state FILE" in refused("--follow", "relay_outbox")
    assert "a file of its own" in refused("--follow", "relay_outbox", "--state", db)
    assert "needs one subject" in refused("--follow", "log", "--state", tmp_path / "state.db")
    assert "does not exist" in refused("--state", tmp_path / "state.db")
    assert not (tmp_path / "state.db").exists()


@pytest.mark.parametrize("history", ["pruned", "left out"])
def test_deleting_the_newest_rows_resends_no_history(
    conn, tmp_path, log, config, stream, once, history
):
    log(range(500))
    flags = config(LOG | ({"start_after": 500} if history == "left out" else {}))
    once(*flags)
    relay.connect(tmp_path / "state.db").execute("DELETE FROM relay_source_rows WHERE id < 500")
    before = len(stream())
    conn.execute("DELETE FROM log WHERE id > 300")
    once(*flags)
    log([500])
    once(*flags)
    assert numbers(stream)[before:] == [500]


def test_failed_row_too_large_to_copy_is_kept_from_deletion(log, config, stream, once, status):
    log([0])
    log(["1".ljust(100_000)], "late.created")
    log([2])
    once(*config(LOG), expect=1)
    assert status()["may_delete_through_id"] == 1


@pytest.mark.parametrize("running", [True, False])
@pytest.mark.slow
def test_row_that_comes_late_below_the_cursor_is_sent(
    conn, tmp_path, log, config, client, stream, start_relay, status, running
):
    flags = config(LOG)
    log(range(1, 5001))
    conn.execute("DELETE FROM log WHERE id = 5")
    daemon = start_relay(*flags)
    until(lambda: daemon.metric("relay_messages_published_total") == 4999)
    daemon.freeze() if running else daemon.stop()
    conn.execute("INSERT INTO log (id, topic, n) VALUES (5, 'orders.late', 5)")
    assert status().items() >= {"pending": 1, "may_delete_through_id": 4}.items()
    assert cli_json("show", 5, *flags)["status"] == "pending"
    daemon.thaw() if running else daemon.start()
    until(lambda: status()["may_delete_through_id"] == 5000)
    assert numbers(stream)[4999:] == [5]
    relay.connect(tmp_path / "state.db").execute("UPDATE relay_source_rows SET published_at_ms = 1")
    assert cli_json("prune", *flags)["pruned"] == 4998
    assert status()["pending"] == 0


def test_row_that_becomes_pending_below_the_cursor_is_sent(conn, log, config, stream, once, status):
    flags = config(LOG | {"key": "n", "status": "key", "pending": "ready"})
    conn.execute("INSERT INTO log VALUES (1, 'orders.x', 1, 'draft'), (2, 'orders.x', 2, 'ready')")
    once(*flags)
    assert status()["published"] == 1
    conn.execute("UPDATE log SET key = 'ready'")
    once(*flags)
    assert numbers(stream) == [2, 1]


def test_gaps_between_sparse_ids_go_with_their_rows(conn, tmp_path, log, config, stream, once):
    insert = "INSERT INTO log (id, topic, n) VALUES (?1, 'orders.x', ?1)"
    conn.executemany(insert, zip(range(10, 1000, 10)))
    once(*config(LOG))
    conn.execute("DELETE FROM log WHERE id < 990")
    for id_ in (2000, 15):
        conn.execute(insert, (id_,))
        once(*config(LOG))
    assert numbers(stream)[99:] == [2000, 15]
    state = relay.connect(tmp_path / "state.db")
    assert state.execute("SELECT count(*) FROM relay_source_gaps").get == 2


@pytest.mark.parametrize("exclude", ["updated_at", ["updated_at"]], ids=["name", "list"])
def test_an_excluded_column_does_not_make_a_log_look_like_a_business_table(conn, config, exclude):
    conn.execute("CREATE TABLE events (id INTEGER PRIMARY KEY, topic, updated_at)")
    source = {"table": "events", "subject": "topic", "mode": "follow", "exclude": exclude}
    said = cli("status", *config(source)).stdout
    assert ("may delete" in said, "relay capture add" in said) == (True, False)
