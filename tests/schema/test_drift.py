"""A schema that a migration tool has dumped and loaded again."""

import re
import subprocess
import sys
from contextlib import closing

import pytest

import relay
from relay import executions
from relay.schema import drift
from relay.schema.repair import add_missing, repair
from relay.schema.schema import definitions, expected, schema_sql
from relay.sources.store import Store
from tests.support import outbox
from tests.support.processes import cli, cli_json
from tests.support.waiting import until

NEW_ID = re.search(r"DEFAULT \((lower.*?\))\),\n", schema_sql(), re.DOTALL)[1]
RANDOM_ID, LITERAL_ID = f"DEFAULT ({NEW_ID})", "DEFAULT '{}'".format(NEW_ID.replace("'", "''"))
OUTBOX_KEY = "id              INTEGER PRIMARY KEY AUTOINCREMENT"
FIRST_INDEX = "CREATE INDEX IF NOT EXISTS relay_outbox_pending"
STATUS_CHECK = re.search(r"CHECK \(status.*?\)", schema_sql(), re.DOTALL)[0]


@pytest.fixture
def conn(conn):
    """With every part of the schema."""
    conn.execute(schema_sql())
    return conn


@pytest.fixture
def load(tmp_path, cleanup):
    """A database made from `relay schema` with these replacements."""

    def load(*pairs):
        sql = schema_sql()
        for old, new in pairs:
            assert old in sql
            sql = sql.replace(old, new)
        conn = cleanup.enter_context(closing(relay.connect(tmp_path / "d.db", synchronous="OFF")))
        with conn:
            conn.execute(sql)
        return conn

    return load


def rebuild_outbox(conn, old, new):
    """As a migration tool alters a table, but for keeping its indexes and triggers."""
    kept = [d.sql for d in definitions(conn).values() if d.table == "relay_outbox"]
    conn.execute("PRAGMA legacy_alter_table = ON; ALTER TABLE relay_outbox RENAME TO old")
    conn.execute(kept[0].replace(old, new))
    conn.execute("INSERT INTO relay_outbox SELECT * FROM old; DROP TABLE old")
    conn.execute(";".join(kept[1:]))


@pytest.mark.parametrize(
    ("old", "new", "said", "harmful"),
    [
        (RANDOM_ID, LITERAL_ID, "default of message_id", True),
        (RANDOM_ID, "", "default of message_id", True),
        (RANDOM_ID, "DEFAULT CURRENT_TIMESTAMP", "default of message_id", True),
        ("(julianday('now') - 2440587.5) * 86400000", "unixepoch()", "of created_at_ms", True),
        ("DEFAULT 'pending'", "DEFAULT 'published'", "default of status", True),
        (" AUTOINCREMENT,", ",", "lost AUTOINCREMENT", True),
        (OUTBOX_KEY, "id BIGINT PRIMARY KEY", "key on id, the rowid", True),
        ("NOT NULL ON CONFLICT REPLACE", "", "lost NOT NULL on status", True),
        ("last_error      TEXT,", "last_error TEXT NOT NULL,", "gained NOT NULL", True),
        ("key             TEXT,", "key TEXT COLLATE NOCASE,", "collation for key", True),
        ("key             TEXT,", "key INTEGER,", "another type", True),
        ("    resend_of       INTEGER,\n", "", "lost its column resend_of", True),
        ("TEXT NOT NULL UNIQUE", "TEXT NOT NULL", "lost its key on name", True),
        ("CREATE UNIQUE INDEX", "CREATE INDEX", "no longer unique", True),
        ("(id) WHERE status = 'dead'", "(id) WHERE status = 'Dead'", "another WHERE", True),
        ("waiting = waiting - (", "waiting = waiting + (", "rewritten", True),
        (" ON CONFLICT REPLACE", "", "lost ON CONFLICT REPLACE", False),
        (STATUS_CHECK, "", "lost a CHECK", False),
        (") STRICT;", ");", "lost STRICT", False),
        ("(id) WHERE status = 'pending'", "(id)", "lost its WHERE", False),
    ],
)
def test_drift_is_found_and_mended(load, old, new, said, harmful):
    conn = load((old, new))
    assert {d.harmful for d in drift.find(conn) if said in d.what} == {harmful}
    assert bool(drift.problem(conn)) == harmful
    repair(conn)
    assert definitions(conn) == expected()


@pytest.mark.parametrize(
    "pairs",
    [
        [("CREATE TABLE IF NOT EXISTS relay_outbox (", 'create table "RELAY_OUTBOX" (')],
        [("WHERE status = 'pending'", "where (\"status\"=='pending') /* due */")],
        [("state <> 'waiting'", "[state] != 'waiting'"), ("new.lane", "NEW.`lane`")],
        [("headers         TEXT", "headers varchar(255)"), ("DEFAULT 0", "DEFAULT '0'")],
        [("DEFAULT 'pending'", 'DEFAULT "pending"'), ("subject         TEXT", "subject TEXT NULL")],
        [(RANDOM_ID, "DEFAULT (hex(randomblob(20)))"), (") WITHOUT ROWID", ")")],
        [(STATUS_CHECK, ""), (f");\n\n{FIRST_INDEX}", f", {STATUS_CHECK});\n{FIRST_INDEX}")],
        [("    body            BLOB\n", "body BLOB, tenant TEXT DEFAULT 'a,b' CHECK (tenant)")],
    ],
)
def test_another_spelling_is_no_drift(load, pairs):
    assert drift.find(load(*pairs)) == []


def test_what_sqlalchemy_reflects_is_reported_for_what_it_lost_alone(db, conn, tmp_path):
    program = """if True:
        import sys, sqlalchemy as sa
        source, copy = (sa.create_engine(f"sqlite:///{path}") for path in sys.argv[1:])
        tables = sa.MetaData()
        tables.reflect(source)
        tables.create_all(copy)
    """
    subprocess.run([sys.executable, "-c", program, db, tmp_path / "copy.db"], check=True)
    with closing(relay.connect(tmp_path / "copy.db")) as conn:
        lost = "is missing|lost AUTOINCREMENT|lost ON CONFLICT|another order|collation"
        assert [str(d) for d in drift.find(conn) if not re.search(lost, d.what)] == []
        repair(conn)
        assert drift.find(conn) == []


def test_mending_keeps_rows_ids_and_the_users_own_objects(load):
    conn = load(
        (RANDOM_ID, LITERAL_ID),
        (STATUS_CHECK, ""),
        ("    body            BLOB\n", "body BLOB, \"my tenant\" TEXT DEFAULT 'a,b' -- mine\n"),
    )
    conn.execute("""
        CREATE INDEX mine ON relay_outbox ("my tenant");
        CREATE VIEW seen AS SELECT id FROM relay_outbox;
        CREATE TABLE audit (id REFERENCES relay_outbox);
        CREATE TRIGGER audited AFTER INSERT ON relay_outbox
        BEGIN INSERT INTO audit VALUES (new.id); END
    """)
    outbox.insert(conn, body=b"\0\xff", message_id="own", status="published")
    outbox.insert(conn, status=" Pending")
    outbox.insert(conn, status="new")
    conn.execute("DELETE FROM relay_outbox WHERE id = ?", (outbox.insert(conn),))

    assert repair(conn).resent == 0

    rows = [outbox.row(conn, id_) for id_ in (1, 2, 3)]
    assert [row["status"] for row in rows] == ["published", "pending", "dead"]
    assert "'new'" in rows[2]["last_error"]
    assert (rows[0]["message_id"], rows[0]["body"]) == ("own", b"\0\xff")
    assert {row["my tenant"] for row in rows} == {"a,b"}
    assert len({row["message_id"] for row in rows}) == 3
    assert outbox.insert(conn) == 5
    assert conn.execute("SELECT id FROM audit").get == [1, 2, 3, 4, 5]
    assert conn.execute("SELECT count(*) FROM seen").get == 4
    assert conn.execute("SELECT count(*) FROM relay_outbox INDEXED BY mine").get == 4
    assert "relay_old" not in conn.execute("SELECT group_concat(sql) FROM sqlite_master").get
    assert drift.find(conn) == []


def test_rows_keep_the_literal_id_when_the_default_is_put_right_by_hand(conn):
    rebuild_outbox(conn, RANDOM_ID, LITERAL_ID)
    outbox.fill(conn, 3)
    rebuild_outbox(conn, LITERAL_ID, RANDOM_ID)
    assert "pending rows" in drift.problem(conn).cause
    repair(conn)
    assert conn.execute("SELECT count(DISTINCT message_id) FROM relay_outbox").get == 3
    assert drift.find(conn) == []


def test_rows_that_got_no_id_get_one(load):
    conn = load((OUTBOX_KEY, "id BIGINT PRIMARY KEY"))
    for body, id_ in (("a", None), ("b", 1), ("c", None)):
        outbox.insert(conn, body=body, id=id_)
    repair(conn)
    assert conn.execute("SELECT body FROM relay_outbox ORDER BY id").get == ["b", "a", "c"]


def test_mending_does_what_dropped_triggers_left_undone(conn):
    executions.create(conn, "mail", b"old")
    triggers = [name for name, each in expected().items() if each.kind == "trigger"]
    conn.execute("".join(f"DROP TRIGGER {name};" for name in triggers))
    conn.execute("DELETE FROM relay_executions")
    assert "is missing" in drift.problem(conn).cause
    repair(conn)
    assert conn.execute("SELECT sum(waiting) FROM relay_lanes").get == 0
    executions.create(conn, "mail", b"new")
    assert conn.execute("SELECT body FROM relay_execution_data").get == b"new"


@pytest.mark.parametrize(
    ("sql", "said"),
    [
        ("ALTER TABLE relay_outbox RENAME body TO payload", "rename it back"),
        (
            "DROP INDEX relay_frames_id; INSERT INTO relay_frames SELECT column1, 1, 0, 1, 1,"
            " 'durable', 1, 0, 0, NULL, 0, 0, NULL, NULL, x'', NULL FROM (VALUES (1), (2))",
            "relay_frames.execution",
        ),
    ],
)
def test_init_changes_nothing_where_it_would_lose_data(db, conn, sql, said):
    outbox.insert(conn)
    conn.execute(sql)
    before = definitions(conn)
    assert said in cli("init", "--db", db, expect=78).stderr
    assert definitions(conn) == before


def test_rows_with_one_literal_id_wait_for_init_and_then_all_arrive(
    db, conn, server, client, relay_to_orders
):
    rebuild_outbox(conn, RANDOM_ID, LITERAL_ID)
    outbox.fill(conn, 5)
    # An earlier relay marked these, and the broker dropped them.
    conn.execute("UPDATE relay_outbox SET status = 'published', stream = 'ORDERS' WHERE id < 3")

    daemon = relay_to_orders()
    until(lambda: f"relay init --db {db}" in daemon.get("/readyz")[1])
    assert daemon.get("/readyz")[0] == 503
    assert "default of message_id" in daemon.get("/healthz")[1]
    assert "tables were altered" in daemon.page()
    assert daemon.metric("relay_database_blocked") == 1
    assert "relay init" in daemon.events("sending has stopped")[0]["cause"]
    assert "relay init" in cli("status", "--db", db).stdout
    assert "fail  schema" in cli("doctor", "--db", db, "--nats", server.url, expect=1).stdout
    assert "relay init" in cli("prune", "--db", db, "--yes", expect=78).stderr
    assert outbox.count(conn, "pending") == 3

    assert cli_json("init", "--db", db)["resent"] == 2
    until(lambda: outbox.count(conn, "published") == 5)
    outbox.assert_once_and_in_order(client.messages("ORDERS"), 5)
    assert daemon.ready().metric("relay_database_blocked") == 0


def test_no_row_goes_out_that_was_committed_with_the_drift(db, conn, client, relay_to_orders):
    daemon = relay_to_orders().ready()
    outbox.fill(conn, 1)
    until(lambda: outbox.count(conn, "published") == 1)
    with relay.transaction(conn):
        rebuild_outbox(conn, RANDOM_ID, LITERAL_ID)
        outbox.fill(conn, 5, first=1)
    until(lambda: daemon.events("sending has stopped"))
    assert (client.count("ORDERS"), outbox.count(conn, "pending")) == (1, 5)
    cli("init", "--db", db)
    until(lambda: outbox.count(conn, "published") == 6)
    outbox.assert_once_and_in_order(client.messages("ORDERS"), 6)


def test_the_daemon_outlasts_a_dropped_table_and_puts_back_an_index(db, conn, relay_to_orders):
    daemon = relay_to_orders().ready()
    conn.execute("DROP INDEX relay_executions_timed")
    until(lambda: definitions(conn) == expected())
    conn.execute("DROP TABLE relay_outbox")
    until(lambda: "relay_outbox is missing" in daemon.get("/healthz")[1])
    assert daemon.stop() == 0


def test_a_table_that_is_dropped_just_after_the_check_is_not_made_again(db, conn, monkeypatch):
    def check_and_then_drop(checked):
        drift.require_sound(checked)
        conn.execute("DROP TABLE relay_outbox")

    monkeypatch.setattr("relay.sources.store.require_sound", check_and_then_drop)
    with pytest.raises(drift.Drifted, match="relay_outbox is missing"):
        Store(db).prepare(serving=True)
    assert not conn.table_exists("main", "relay_outbox")


def test_a_command_that_adds_what_is_missing_does_not_hide_a_dropped_table(db, conn):
    conn.execute("DROP TABLE relay_identities")
    with pytest.raises(drift.Drifted, match="relay_identities is missing"):
        add_missing(conn)
    assert not conn.table_exists("main", "relay_identities")


DROPPING_AFTER_THE_CHECK = """
import contextlib, runpy
from relay.sources.store import Store
def once(store, **options):
    Store.prepare = prepare
    store.prepare(**options)
    with contextlib.closing(store.open()) as conn:
        conn.execute("DROP TABLE relay_streams")
prepare, Store.prepare = Store.prepare, once
runpy.run_module("relay", run_name="__main__")
"""


def test_the_daemon_outlasts_a_table_that_is_dropped_as_it_opens(db, conn, new_server):
    flags = ("--db", db, "--nats", new_server.url, "--stream", "ORDERS", "--subjects", "orders.>")
    command = [sys.executable, "-c", DROPPING_AFTER_THE_CHECK, "run", *flags, "--listen", "off"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as daemon:
        try:
            assert any("relay_streams is missing" in line for line in daemon.stderr)
            cli("init", "--db", db)
            outbox.fill(conn, 1)
            until(lambda: outbox.count(conn, "published") == 1)
        finally:
            daemon.kill()


def test_once_refuses_a_drifted_schema(db, conn, server):
    rebuild_outbox(conn, RANDOM_ID, LITERAL_ID)
    assert "relay init" in cli("run", "--once", "--db", db, "--nats", server.url, expect=78).stderr


def test_init_has_nothing_to_mend_in_a_fresh_file_or_a_sound_one(tmp_path):
    for _ in range(2):
        assert cli_json("init", "--db", tmp_path / "fresh.db")["mended"] == []
