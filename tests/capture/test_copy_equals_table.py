"""The two promises, as seeded properties."""

import json
import random
import re
import subprocess
import sys
from contextlib import closing, suppress

import apsw
import pytest

from relay.capture import steps
from relay.capture.copier import Copier, verify
from relay.capture.registry import Phase
from relay.schema.schema import pristine
from relay.sqlite.transaction import transaction
from tests.capture.helpers import Relay, apply, copy_from, rows_in, rows_of
from tests.capture.workload import TABLES, write
from tests.support.processes import cli

BY_THE_TABLE = (apsw.ConstraintError, apsw.MismatchError)


def attempt(conn, sql):
    try:
        conn.execute(sql)
    except BY_THE_TABLE as error:
        return str(error)


def next_step(conn, copier):
    """With no check, so that the triggers alone are tested."""
    capture, found = copier.inspect(conn, 1)
    return copier.next_step(conn, found.rows, capture, capture, may_check=False)


@pytest.mark.parametrize("kind", TABLES)
def test_after_every_write_and_every_backfill(kind, monkeypatch):
    """A twin with no capture takes every write, and refuses the same ones."""
    monkeypatch.setattr(steps, "STEP_ROWS", 2)
    seeded = random.Random(kind)
    conn, twin = pristine(), apsw.Connection(":memory:")
    for each in conn, twin:
        each.execute(f"PRAGMA foreign_keys = ON; PRAGMA trusted_schema = OFF; {TABLES[kind]}")
    cdc, copier, copy = Relay(conn), Copier(), {}
    cdc.add("t")
    for number in range(500):
        sql = write(seeded)
        # After the highest rowid, SQLite picks one at random.
        if "9223372036854775807" in sql and "INTEGER PRIMARY" in TABLES[kind]:
            continue
        assert attempt(conn, sql) == attempt(twin, sql), sql
        if number % 20 == 0:
            copy.clear()
            cdc.restart("t")
        while not (step := next_step(conn, copier)).is_empty:
            assert step.write(conn)
        for (body,) in conn.execute("SELECT body FROM relay_outbox ORDER BY id"):
            apply(copy, json.loads(body))
        conn.execute("DELETE FROM relay_outbox; DELETE FROM relay_capture_groups")
        assert rows_in(copy) == rows_of(conn, "t"), sql
        if number % 20 == 19:
            assert all(step(conn) for step in verify(conn, "t"))
            assert cdc.state("t").differences == 0, sql


@pytest.mark.parametrize("kind", ["rowid", "composite", "own_triggers"])
def test_through_crashes_and_writes_between_a_steps_read_and_its_write(
    conn, cdc, kind, monkeypatch
):
    monkeypatch.setattr(steps, "STEP_ROWS", 3)
    monkeypatch.setattr("relay.capture.jobs.rest_s", lambda _: 0)
    seeded = random.Random(kind)
    conn.execute(TABLES[kind])

    def write_some():
        for _ in range(seeded.randrange(4)):
            attempt(conn, write(seeded))

    async def some_steps(feature, database):
        write_step = database.write

        async def overtaken(work):
            write_some()
            # A crash between a step's read and its write.
            if seeded.random() < 0.1:
                raise InterruptedError
            return await write_step(work)

        database.write = overtaken
        for _ in range(seeded.randrange(1, 8)):
            write_some()
            with suppress(InterruptedError):
                await feature.settle()
                await feature.step(1)
            cdc.publish(seeded.randrange(6))

    for _ in range(12):
        write_some()
    cdc.add("t", backfill=True)
    for round_ in range(8):
        cdc.run(some_steps)
        if round_ % 3 == 2:
            conn.execute("VACUUM")
        cdc.assert_copied("t")
        if round_ % 4 == 1:
            cdc.restart("t", Phase.RESET if round_ == 5 else Phase.BACKFILL)
    assert [event["op"] for event in cdc.events].count("t") == 1
    assert cdc.state("t").migration_events == cdc.state("t").unexplained == 0


BY_SQLITE3 = """
import json, sqlite3, sys
conn = sqlite3.connect(sys.argv[1], isolation_level=None)
conn.executescript("PRAGMA trusted_schema = OFF; PRAGMA synchronous = OFF")
for sql in json.load(sys.stdin):
    try:
        conn.execute(sql)
    except sqlite3.IntegrityError as error:
        assert "relay" not in str(error)
"""


def test_with_the_sqlite_that_python_has(db, conn, cdc):
    seeded, script = random.Random(7), []
    for kind, sql in TABLES.items():
        conn.execute(named(sql, kind))
        script += [named(write(seeded), kind) for _ in range(150)]
    cdc.add(*TABLES)
    seeded.shuffle(script)
    for part in script[:900], script[900:]:
        command = [sys.executable, "-c", BY_SQLITE3, db]
        subprocess.run(command, input=json.dumps(part), text=True, check=True)
        cdc.drain()
    for kind in TABLES:
        assert copy_from(cdc.events, kind) == rows_of(conn, kind), kind
        assert cdc.state(kind).migration_events == 0, kind


def named(sql, table):
    return re.sub(r'"t"|\bt\b', f'"{table}"', sql)


@pytest.mark.parametrize(
    ("kind", "first", "second", "change"),
    [
        ("generated", "1, 'j', 'p'", "2, 'j', 'q'", "u = 'P'"),
        ("nocase", "'a', 1, 'p'", "'b', 1, 'q'", "k = 'B'"),
        ("no_type", "1, 1, 'p'", "2, 1, 'q'", "k = 2.0"),
    ],
)
def test_updates_that_chance_seldom_makes(conn, cdc, kind, first, second, change):
    conn.execute(f"{TABLES[kind]}; INSERT INTO t (k, j, u) VALUES ({first}), ({second})")
    cdc.add("t", backfill=True)
    cdc.drain()
    conn.execute(f"UPDATE OR REPLACE t SET {change} WHERE u = 'q'")
    assert "d" in cdc.ops()
    cdc.assert_copied("t")


def test_a_row_that_is_displaced_by_its_rowid(conn, cdc):
    conn.execute("CREATE TABLE t (k TEXT PRIMARY KEY); INSERT INTO t VALUES ('a'), ('b'), ('c')")
    cdc.add("t", backfill=True)
    cdc.drain()
    conn.execute("REPLACE INTO t (oid, k) VALUES (1, 'd')")
    conn.execute("UPDATE OR REPLACE t SET _rowid_ = 2 WHERE k = 'c'")
    cdc.assert_copied("t")


def test_a_driver_that_refuses_text_in_double_quotes(conn, cdc):
    conn.execute("""
        CREATE TABLE t (k INTEGER PRIMARY KEY, u NOT NULL DEFAULT none, state);
        CREATE UNIQUE INDEX open ON t (u) WHERE state = "open"
    """)
    cdc.add("t")
    conn.config(apsw.SQLITE_DBCONFIG_DQS_DML, 0)
    conn.execute("INSERT INTO t VALUES (1, 'none', 'open')")
    cdc.drain()
    conn.execute("REPLACE INTO t VALUES (2, NULL, 'open')")
    assert cdc.ops() == "dc"


def test_an_index_with_the_applications_own_function_and_collation(db, conn, cdc):
    conn.create_scalar_function("tidy", str.strip, 1, deterministic=True)
    conn.create_collation("backwards", lambda a, b: (a < b) - (a > b))
    conn.execute("""
        CREATE TABLE t (k INTEGER PRIMARY KEY, u, v);
        CREATE UNIQUE INDEX tidied ON t (tidy(u) COLLATE backwards)
    """)
    cli("capture", "add", "t", "--db", db, "--backfill")
    conn.execute("INSERT INTO t VALUES (1, 'a', 0)")
    cdc.drain()
    conn.execute("REPLACE INTO t VALUES (2, ' a', 0)")
    with closing(apsw.Connection(str(db))) as without_them:
        without_them.execute("UPDATE t SET v = 1")
    cdc.assert_copied("t")


def test_an_expression_is_not_computed_for_a_row_that_its_index_leaves_out(conn, cdc):
    conn.execute("""
        CREATE TABLE t (k INTEGER PRIMARY KEY, doc, u);
        CREATE UNIQUE INDEX valid ON t (json_extract(doc, '$.a')) WHERE json_valid(doc);
        CREATE UNIQUE INDEX recent ON t (lower(u)) WHERE k > 0 AND rowid > 0;
        CREATE UNIQUE INDEX only_one ON t ((TRUE)) WHERE u = 'default'
    """)
    cdc.add("t")
    for doc, u in ("not JSON", "A"), ('{"a":1}', "a"), ('{"a":1}', "default"), ("", "default"):
        conn.execute("REPLACE INTO t (doc, u) VALUES (?, ?)", (doc, u))
        cdc.assert_copied("t")


def test_no_write_scans_the_table(conn, cdc):
    """A trigger finds the row in the way through the index, whatever kind that is."""
    for kind, sql in TABLES.items():
        conn.execute(named(sql, kind))
        rows = [(n, None if kind == "cascade" else n, f"u{n}", 1) for n in range(300)]
        if kind == "cascade":
            conn.execute('CREATE INDEX children ON "cascade" (j)')
        with transaction(conn):
            conn.executemany(f'INSERT INTO "{kind}" (k, j, u, v) VALUES (?, ?, ?, ?)', rows)
    cdc.add(*TABLES)
    for kind in TABLES:
        ticks = []
        conn.set_progress_handler(lambda ticks=ticks: bool(ticks.append(1)), 100)
        conn.execute(f"""REPLACE INTO "{kind}" (k, j, u, v) VALUES (900, 299, 'u299', 1)""")
        conn.set_progress_handler(None)
        assert len(ticks) < 8, kind
