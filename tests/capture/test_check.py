"""The check, which finds what no trigger has noted."""

import random

import apsw
import pytest

import relay
from relay.capture import copier, steps
from relay.capture.feature import due_ms
from relay.clock import now_ms
from tests.capture.helpers import copy_from, rows_of
from tests.capture.workload import TABLES, migration, write
from tests.support import outbox
from tests.support.processes import cli, cli_json
from tests.support.waiting import until

DAY_MS = 24 * 3600 * 1000
TRIGGERS = "SELECT sql FROM sqlite_master WHERE tbl_name = 't' AND type = 'trigger'"


@pytest.fixture
def table(conn, cdc):
    """200 rows, all of them published. Its last column was added."""
    conn.execute("""
        CREATE TABLE older (k INTEGER PRIMARY KEY, b TEXT, v, last DEFAULT 0);
        CREATE TABLE t (k INTEGER PRIMARY KEY, b TEXT, v); ALTER TABLE t ADD COLUMN last DEFAULT 0
    """)
    with relay.transaction(conn):
        conn.executemany("INSERT INTO t VALUES (?1, ?1, ?1, ?1 = 7)", [(n,) for n in range(200)])
    cdc.add("t", backfill=True)
    assert cdc.ops() == "r" * 200


def unseen(conn, sql):
    conn.config(apsw.SQLITE_DBCONFIG_ENABLE_TRIGGER, 0)
    conn.execute(sql)
    conn.config(apsw.SQLITE_DBCONFIG_ENABLE_TRIGGER, 1)


@pytest.mark.parametrize(("again", "count"), [("DEFAULT 0", 1), ("AS (k < 10)", 9)])
def test_the_last_column_is_dropped_and_added_again(conn, cdc, table, again, count):
    conn.execute(f"BEGIN; ALTER TABLE t DROP last; ALTER TABLE t ADD COLUMN last {again}; COMMIT")
    assert cdc.state("t").state == "checking"
    assert cdc.ops() == "u" * count
    cdc.assert_copied("t")
    state = cdc.state("t")
    assert (state.state, state.migration_events, state.unexplained) == ("live", count, 0)


def test_a_partial_index_on_a_text_column_needs_no_check(conn, cdc, table):
    conn.execute("CREATE UNIQUE INDEX one ON t (abs(v)) WHERE b = 2")
    assert cdc.ops() == ""
    conn.execute("REPLACE INTO t (k, b, v) VALUES (300, 2, -2)")
    conn.execute("UPDATE OR REPLACE t SET b = 2, v = 2 WHERE k = 5")
    assert cdc.ops() == "ddu"
    cdc.assert_copied("t")


def test_an_insert_that_fails_in_a_newer_trigger_and_keeps_its_row(conn, cdc, table):
    conn.execute("""
        CREATE TABLE seen (v UNIQUE); INSERT INTO seen VALUES (1);
        CREATE TRIGGER once AFTER INSERT ON t BEGIN INSERT INTO seen VALUES (NEW.v); END
    """)
    # The first is found by the check, and the second by our trigger, which is now the newer.
    for key in 300, 301:
        with pytest.raises(apsw.ConstraintError):
            conn.execute("INSERT OR FAIL INTO t (k, v) VALUES (?, 1)", (key,))
        assert cdc.ops() == "c"
    cdc.assert_copied("t")


def test_a_rebuild_from_an_older_table_with_the_triggers_made_again(conn, cdc, table):
    saved = conn.execute(TRIGGERS).fetchall()
    conn.execute("INSERT INTO older SELECT * FROM t WHERE k <> 9; DROP TABLE t")
    conn.execute("ALTER TABLE older RENAME TO t")
    for (sql,) in saved:
        conn.execute(sql)
    assert [(event["op"], event["before"]) for event in cdc.drain()] == [("d", {"k": 9})]
    assert cdc.state("t").migration.endswith("UTC: 1 row sent")
    conn.execute("CREATE TABLE unrelated (x)")
    assert (cdc.ops(), cdc.state("t").migration_events) == ("", 1)


def test_verify_sends_exactly_the_differences_and_counts_them(db, conn, cdc, table):
    conn.execute("UPDATE t SET v = zeroblob(4) WHERE k = 1")
    cdc.drain()
    with conn.blob_open("main", "t", "v", 1, True) as blob:
        blob.write(b"new!")
    unseen(conn, "DELETE FROM t WHERE k = 2; INSERT INTO t (k) VALUES (500)")
    conn.execute("DELETE FROM t WHERE k = 3; DELETE FROM relay_capture_1_notes")
    conn.execute("UPDATE t SET v = -1 WHERE k = 4")
    assert cli("capture", "verify", "--db", db).stdout == "t: 4 differences.\n"
    assert cdc.ops() == "udduc"
    cdc.assert_copied("t")
    assert "4 rows that no migration explains" in cli("capture", "list", "--db", db).stdout
    [again] = cli_json("capture", "verify", "t", "--db", db)
    assert (again["differences"], again["unexplained"], cdc.ops()) == (0, 4, "")


def test_verify_refuses_a_table_that_is_being_sent(db, cdc, table):
    cdc.restart("t")
    assert "still to be sent" in cli("capture", "verify", "t", "--db", db, expect=1).stderr


def test_the_differences_wait_for_the_broker(db, conn, cdc, table, monkeypatch):
    monkeypatch.setattr(steps, "STEP_ROWS", 10)
    monkeypatch.setattr(steps, "_WINDOW", 30)
    conn.execute("ALTER TABLE t ADD more")
    cdc.fill_outbox()
    assert outbox.count(conn, "pending") == 30
    assert cdc.ops() == "u" * 200


def test_once_a_day(conn, cdc, table, monkeypatch):
    unseen(conn, "DELETE FROM t WHERE k = 2")
    assert (cdc.ops(), due_ms(conn)) == ("", cdc.state("t").checked_at_ms + DAY_MS)
    monkeypatch.setattr(copier, "now_ms", lambda: now_ms() + DAY_MS)
    assert (cdc.ops(), cdc.state("t").unexplained) == ("d", 1)


def test_a_running_relay_makes_the_daily_check_and_logs_what_it_finds(
    conn, table, to_cdc, start_relay
):
    unseen(conn, "DELETE FROM t WHERE k = 2")
    conn.execute("UPDATE relay_captures SET checked_at_ms = ?", (now_ms() - DAY_MS + 1500,))
    daemon = start_relay(*to_cdc).ready()
    [said] = until(lambda: daemon.events("a check found changes that no trigger had noted"))
    assert (said["table"], said["rows"]) == ("t", 1)
    until(lambda: daemon.metric("relay_capture_unexplained_rows", table="t") == 1)


def test_rows_that_are_older_than_the_capture_are_not_sent_until_they_change(conn, cdc):
    conn.execute("CREATE TABLE t (k TEXT PRIMARY KEY, v); INSERT INTO t VALUES ('a', 1), ('b', 1)")
    cdc.add("t")
    assert cdc.ops() == ""
    unseen(conn, "UPDATE t SET v = 1.0 WHERE k = 'a'")
    assert cdc.verify("t") == "u"


def test_ddl_between_every_two_steps_does_not_starve_it(conn, cdc, table, monkeypatch):
    monkeypatch.setattr(steps, "STEP_ROWS", 20)
    conn.execute("ALTER TABLE t ADD more")

    async def work(feature, database):
        write_step = database.write

        async def after_ddl(work):
            conn.execute("CREATE INDEX passing ON t (v); DROP INDEX passing")
            return await write_step(work)

        database.write = after_ddl
        for _ in range(22):
            await feature.step(1)

    cdc.run(work)
    assert outbox.count(conn, "pending") == 200


def test_a_check_that_finds_nothing_hardly_writes(conn, cdc, table, monkeypatch):
    monkeypatch.setattr(steps, "STEP_ROWS", 2)
    monkeypatch.setattr("relay.capture.jobs._SAVE_POSITION_EVERY_S", 3600)
    revision = "SELECT revision FROM relay_captures"
    before = conn.execute(revision).get
    conn.execute("VACUUM")
    assert (cdc.ops(), conn.execute(revision).get) == ("", before + 2)


def refusal(conn, sql):
    try:
        conn.execute(sql)
    except (apsw.ConstraintError, apsw.MismatchError, apsw.SQLError, apsw.FullError) as error:
        if conn.in_transaction:
            conn.execute("ROLLBACK")
        return str(error)
    return ""


@pytest.mark.parametrize("kind", TABLES)
def test_through_random_ddl_and_the_applications_triggers(conn, cdc, kind, monkeypatch):
    monkeypatch.setattr(steps, "STEP_ROWS", 3)
    monkeypatch.setattr("relay.capture.jobs.rest_s", lambda _: 0)
    seeded = random.Random(kind)
    conn.execute(TABLES[kind])
    cdc.add("t", backfill=True)

    def meddle(count):
        for _ in range(count):
            sql = migration(seeded, conn) if seeded.random() < 0.2 else write(seeded)
            assert "relay" not in refusal(conn, sql), sql

    async def work(feature, _):
        for _ in range(30):
            for _ in range(seeded.randrange(6)):
                meddle(seeded.randrange(5))
                await feature.step(1)
            meddle(seeded.randrange(5))
            while await feature.step(1):
                pass
            cdc.publish()
            assert copy_from(cdc.events, "t") == rows_of(conn, "t")

    cdc.run(work)
    assert "t" not in [event["op"] for event in cdc.events]
    assert cdc.verify("t") == ""
    assert cdc.state("t").unexplained == 0


def test_verify_goes_on_after_a_table_that_it_cannot_check(db, conn, cdc, orders, table):
    conn.execute("DROP TABLE orders")
    unseen(conn, "DELETE FROM t WHERE k = 2")
    done = cli("capture", "verify", "--db", db, expect=1)
    assert (done.stdout, "orders was dropped" in done.stderr) == ("t: 1 difference.\n", True)


def test_the_rows_of_a_reset_count_for_the_migration_that_caused_it(conn, cdc, orders):
    conn.execute("ALTER TABLE orders RENAME id TO number")
    assert (cdc.ops(), cdc.state("orders").migration_events) == ("trrr", 3)
    cdc.restart("orders")
    assert (cdc.ops(), cdc.state("orders").migration_events) == ("rrr", 3)
