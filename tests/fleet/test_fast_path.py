"""A closed database's few rows go with no pipeline, and whatever is not plain gets one."""

import asyncio
import sqlite3
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest

import relay
from relay.broker import rounds
from relay.daemon import fast_path
from relay.daemon.open_database import OpenDatabase
from relay.daemon.served import ServedDatabase
from tests.fleet.helpers import INSERT, in_process, stored, write_elsewhere
from tests.support import outbox
from tests.support.processes import cli
from tests.support.waiting import until

_HOLD = """
import sqlite3, sys
conn = sqlite3.connect(sys.argv[1], isolation_level=None)
conn.executescript(sys.argv[2])
print(flush=True)
sys.stdin.read()
"""


def query(path, sql):
    with closing(relay.connect(path)) as conn:
        return conn.execute(sql).fetchall()


def back_up(source, target):
    with closing(sqlite3.connect(source)) as one, closing(sqlite3.connect(target)) as other:
        one.backup(other)


def send_all(tenants, rows):
    with tenants.open("a") as conn, relay.transaction(conn):
        for row in rows:
            outbox.insert(conn, **row)


def holding(path, sql):
    """Another process that has run the SQL, and keeps its connection until it is left."""
    command = [sys.executable, "-c", _HOLD, path, sql]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    process.stdout.readline()
    return process


@pytest.fixture
def site(tenants, new_server, new_client, monkeypatch, elsewhere):
    """`run` calls a function once the database `a` has sent the row "first", and is closed."""
    site = SimpleNamespace(path=tenants.add("a"), fast=[], openings=[], after_acks=lambda: None)
    publish, run, visit = rounds.publish, OpenDatabase.run, ServedDatabase._visit
    visited = []

    async def noted_publish(link, catalog, rows):
        site.fast.append([row.body.decode() for row in rows])
        acks = await publish(link, catalog, rows)
        action, site.after_acks = site.after_acks, lambda: None
        action()
        await asyncio.sleep(0)
        return acks

    def noted_run(opened, *given):
        site.openings.append(opened)
        return run(opened, *given)

    def noted_visit(database, **given):
        # However quick the test is, the database is never taken for a busy one.
        database._visits = 1
        visited.append(database)
        return visit(database, **given)

    def settled(published):
        sql = "SELECT count(*) FROM relay_outbox WHERE status = 'published'"
        until(lambda: site.query(sql) == [(published,)], timeout=30)
        until(lambda: visited[-1].task is None, timeout=30)

    def run_with(meanwhile, **settings):
        def warmed():
            write_elsewhere(site.path, "first")
            settled(1)
            site.fast.clear()
            site.openings.clear()
            return meanwhile()

        return in_process(tenants, new_server, warmed, **settings)[0]

    monkeypatch.setattr(rounds, "publish", noted_publish)
    monkeypatch.setattr(OpenDatabase, "run", noted_run)
    monkeypatch.setattr(ServedDatabase, "_visit", noted_visit)
    monkeypatch.setattr("relay.daemon.served._LINGER_S", 0.01)
    monkeypatch.setattr(fast_path, "_FOR_A_COMMIT_S", [0.005] * 2000)
    monkeypatch.setattr(fast_path, "_ANSWER_WITHIN_S", 30)
    site.run, site.settled = run_with, settled
    site.query = lambda sql: elsewhere(query, site.path, sql)
    site.send = lambda *rows: elsewhere(send_all, tenants, rows)
    site.bodies = lambda: [each.data.decode() for each in new_client.messages("ORDERS")]
    # The broker drops no repeat for long, so only reading back can keep one out.
    new_client.add_stream("ORDERS", ["orders.>"], duplicate_window=10**8)
    return site


def test_a_few_rows_go_in_order_and_move_the_checkpoint(site, new_client):
    keys = ["x", "y", "x", None, "x", None]

    def meanwhile():
        site.send(*({"body": str(n), "key": key} for n, key in enumerate(keys)))
        site.settled(7)
        assert (site.fast, site.openings) == ([list("012345")], [])
        return site.query("SELECT stream_seq FROM relay_outbox ORDER BY id")

    assert site.run(meanwhile) == [(seq,) for seq in range(1, 8)]
    assert site.bodies() == ["first", *"012345"]
    last = new_client.messages("ORDERS")[-1]
    checkpoint = "SELECT last_seq, marked_seq, CAST(message_id AS TEXT) FROM relay_streams"
    assert site.query(checkpoint) == [(7, 7, last.message_id)]
    assert (last.headers["Relay-Database"], last.message_id.count(":")) == ("a", 1)


def test_a_row_waits_for_the_ack_of_the_one_before_it_on_its_key(site, new_client):
    def meanwhile():
        new_client.update_stream("ORDERS", max_msg_size=1000)
        site.send(
            {"body": "x" * 2000, "key": "k"}, {"body": "behind", "key": "k"}, {"body": "free"}
        )
        site.settled(2)
        assert site.fast
        return site.query("SELECT status FROM relay_outbox ORDER BY id")

    assert site.run(meanwhile)[1:] == [("dead",), ("pending",), ("published",)]
    assert site.bodies() == ["first", "free"]


@pytest.mark.parametrize(
    "held",
    [
        [{"status": "dead", "key": "k"}, {"key": "k"}],
        [{"deliver_at_ms": 2**50}],
        [{"subject": "nowhere", "key": "k"}, {"key": "k"}],
        [{"subject": "orders..created", "key": "k"}, {"key": "k"}],
    ],
    ids=["dead", "delayed", "no stream", "invalid"],
)
def test_rows_that_must_wait_do(site, held):
    def meanwhile():
        site.send(*held, {"body": "free"})
        site.settled(2)

    site.run(meanwhile)
    assert (site.fast, site.bodies()) == ([], ["first", "free"])


def test_an_id_that_is_used_again_is_marked_as_a_duplicate(site, new_client):
    def meanwhile():
        new_client.drop_repeats_for_an_hour("ORDERS")
        site.send(*({"body": body, "key": "k", "message_id": body[0]} for body in ("a", "a2", "b")))
        site.settled(4)
        assert site.fast
        return site.query("SELECT stream_seq, duplicate FROM relay_outbox WHERE id > 1")

    assert site.run(meanwhile) == [(2, 0), (2, 1), (3, 0)]
    assert site.bodies() == ["first", "a", "b"]


def test_it_syncs_a_wal_that_has_the_row_before_it_sends(site, monkeypatch):
    def meanwhile():
        with holding(site.path, INSERT.format("second")):
            site.settled(2)

    synced = []
    monkeypatch.setattr(fast_path, "sync_files", lambda *files: synced.append((*files, *site.fast)))
    site.run(meanwhile)
    assert (synced, site.fast) == ([(f"{site.path}-wal", str(site.path.parent))], [["second"]])


def test_a_row_that_cannot_be_marked_for_a_lock_is_stored_once(site):
    def meanwhile():
        site.after_acks = lambda: locks.append(holding(site.path, "BEGIN IMMEDIATE"))
        write_elsewhere(site.path, "second")
        until(lambda: site.openings)
        with locks[0]:
            pass
        site.settled(2)

    locks = []
    site.run(meanwhile)
    assert (site.fast, site.bodies()) == ([["second"]], ["first", "second"])


def test_a_row_whose_ack_is_late_is_stored_once(site, new_server, monkeypatch):
    def meanwhile():
        monkeypatch.setattr(fast_path, "_ANSWER_WITHIN_S", 0.2)
        new_server.freeze()
        write_elsewhere(site.path, "second")
        until(lambda: site.openings)
        new_server.thaw()
        site.settled(2)
        write_elsewhere(site.path, "third")
        site.settled(3)

    site.run(meanwhile)
    # After a silence, it rests.
    assert (site.fast, site.bodies()) == ([["second"]], ["first", "second", "third"])


def test_a_restore_between_the_ack_and_the_mark_repeats_and_loses_nothing(
    site, elsewhere, tmp_path
):
    def meanwhile():
        site.query("UPDATE relay_meta SET paused = 1")
        site.send({"body": "in the backup", "message_id": "1"})
        elsewhere(back_up, site.path, backup := tmp_path / "backup")
        elsewhere(query, backup, "UPDATE relay_meta SET paused = 0")
        site.query("UPDATE relay_meta SET paused = 0")
        site.settled(2)
        site.after_acks = lambda: elsewhere(back_up, backup, site.path)
        site.send({"body": "undone", "message_id": "2"})
        until(lambda: ["undone"] in site.fast)
        until(lambda: site.query("SELECT count(*) FROM relay_outbox") == [(2,)])
        site.settled(2)
        site.send({"body": "new", "message_id": "2"})
        site.settled(3)

    site.run(meanwhile)
    assert site.bodies() == ["first", "in the backup", "undone", "new"]


def test_a_file_that_is_moved_before_the_mark_keeps_its_commits(site, tenants, new_client):
    def commit_and_move():
        write_elsewhere(site.path, "third")
        site.path = site.path.rename(tenants.path("b"))

    def meanwhile():
        site.after_acks = commit_and_move
        write_elsewhere(site.path, "second")
        until(lambda: new_client.count("ORDERS") == 3, timeout=30)
        site.settled(3)

    site.run(meanwhile)
    assert stored(new_client) == [("a", "first"), ("a", "second"), ("b", "third")]
    assert not any(left.stat().st_size for left in tenants.folder.glob("a.db-wal"))
    assert not list(tenants.folder.glob("*stranded"))


def test_the_wal_is_emptied_for_an_application_that_closes_while_the_broker_is_silent(
    site, new_server
):
    def meanwhile():
        new_server.freeze()
        write_elsewhere(site.path, "second")
        until(lambda: site.fast)
        write_elsewhere(site.path, "third")
        until(lambda: site.path.with_name("a.db-wal").stat().st_size == 0)
        assert not site.openings
        new_server.thaw()
        site.settled(3)

    site.run(meanwhile)
    assert site.bodies() == ["first", "second", "third"]


def test_a_row_gets_its_delivery(site, tenants, new_server):
    def meanwhile():
        def goes_fast():
            sent.append(site.send({"body": "later"}))
            site.settled(1 + len(sent))
            return site.fast

        until(goes_fast)
        return site.query("SELECT outbox_id, stream_seq, channel FROM relay_deliveries ORDER BY 1")

    sent, where = [], ("--databases", tenants.pattern, "--nats", new_server.url)
    cli("channel", "add", "billing", *where, "--stream", "ORDERS", "--filter", "orders.>")
    assert site.run(meanwhile) == [(n, n, "billing") for n in range(1, len(sent) + 2)]
