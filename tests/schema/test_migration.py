"""From each released format to today's."""

import asyncio
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress

import aiosqlite
import apsw
import pytest
import sqlalchemy

import relay
import relay.aio
from relay.clock import now_ms
from relay.schema import ddl, drift
from relay.schema.schema import PARTS, add_part, format_version, parts_of
from tests.release.installation import LAST_OF_FORMAT_1, RELEASES, dumps
from tests.schema.formats import contents, load
from tests.support import outbox
from tests.support.failing_disk import ERRORS, FailingDisk
from tests.support.processes import RELAY, cli, cli_json, environment
from tests.support.waiting import until

# Capture makes numbered objects for each table.
OBJECTS = """
SELECT name, sql FROM sqlite_master WHERE name GLOB 'relay_*' AND name NOT GLOB '*_[0-9]*'
"""
ROWS = """
SELECT id, status, attempts, refusals, last_error, retry_at_ms, created_at_ms, published_at_ms,
    failed_at_ms, stream, stream_seq, batch_seq, resend_of, deliver_at_ms, message_id, subject, key,
    headers, body
FROM relay_outbox UNION ALL SELECT seq, name, {} FROM sqlite_sequence WHERE name = 'relay_outbox'
""".format(", ".join("0" * 17))
FILES = [
    pytest.param(release / f"{name}.sql", id=f"{release.name}-{name}")
    for release in RELEASES
    for name in [*dumps(release), "schema"]
    if name != "followed"
]
SHOP = LAST_OF_FORMAT_1 / "shop.sql"


def shape(conn):
    return {name: ddl.words(sql) for name, sql in conn.execute(OBJECTS)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "old.db"


@pytest.fixture
def old(path):
    with closing(load(path)) as conn:
        yield conn


@pytest.mark.parametrize("dump", FILES)
def test_a_migrated_file_has_its_rows_and_the_schema_of_a_fresh_one(dump, path, conn):
    with closing(load(path, dump)) as old:
        rows = old.execute(ROWS).fetchall()
        relay.migrate(old)
        assert old.execute(ROWS).fetchall() == rows
        for part in parts_of(old):
            add_part(conn, part)
        assert shape(old) == shape(conn)
        for part in PARTS:
            add_part(old, part)
            add_part(conn, part)
        assert shape(old) == shape(conn)
        assert old.pragma("integrity_check") == "ok"
        once = contents(old)
        relay.migrate(old)
        assert contents(old) == once


def test_a_row_that_is_written_after_the_migration_is_no_repeat(old, path, new_server, new_client):
    new_client.add_stream("ORDERS", ["orders.>"], retention="workqueue")
    old.execute("DELETE FROM relay_outbox")
    for id_ in "before", "after":
        new_client.run(new_client.nc.jetstream().publish("orders.a", headers={"Nats-Msg-Id": id_}))
    new_client.api("STREAM.PURGE.ORDERS")
    outbox.insert(old, message_id="before")
    relay.migrate(old)
    migrated_at_ms = now_ms()
    until(lambda: now_ms() > migrated_at_ms)
    outbox.insert(old, message_id="after")
    cli("run", "--once", "--db", path, "--nats", new_server.url, expect=1)
    assert old.execute("SELECT status FROM relay_outbox").get == ["published", "pending"]


def test_the_tables_of_unused_features_go(old, conn):
    outbox.fill(old, 1)
    relay.migrate(old)
    assert shape(old) == shape(conn)


def through_sqlite3(path):
    with closing(sqlite3.connect(path)) as conn:
        conn.execute("PRAGMA foreign_keys = ON")
        relay.migrate(conn)


def through_sqlalchemy(path):
    engine = sqlalchemy.create_engine(f"sqlite:///{path}")
    with engine.begin() as conn:
        relay.migrate(conn)
    engine.dispose()


def through_aiosqlite(path):
    async def migrate():
        async with aiosqlite.connect(path) as conn:
            await relay.aio.migrate(conn)

    asyncio.run(migrate())


def through_django(path):
    program = """if True:
        import sys, django, django.conf, django.core.management
        database = {"ENGINE": "django.db.backends.sqlite3", "NAME": sys.argv[1]}
        django.conf.settings.configure(
            DATABASES={"default": database}, INSTALLED_APPS=["relay.django"])
        django.setup()
        django.core.management.call_command("migrate")
    """
    subprocess.run([sys.executable, "-c", program, path], check=True, env=environment())


def through_init(path):
    assert cli_json("init", "--db", path)["mended"] == []


def through_init_of_many(path):
    cli("init", "--databases", path.with_name("ol*.db"))


@pytest.mark.parametrize(
    "migrate",
    [
        *(through_sqlite3, through_sqlalchemy, through_aiosqlite, through_django),
        *(through_init, through_init_of_many),
    ],
)
def test_each_way_to_migrate(path, migrate):
    with closing(load(path, SHOP)) as old:
        rows = old.execute(ROWS).fetchall()
    migrate(path)
    with closing(relay.connect(path)) as new:
        drift.require_sound(new)
        assert new.execute(ROWS).fetchall() == rows


def test_the_users_own_columns_and_objects_go_on_working(old):
    old.execute("""
        ALTER TABLE relay_outbox ADD "my tenant" TEXT DEFAULT 'a,b';
        CREATE INDEX mine ON relay_outbox ("my tenant");
        CREATE VIEW seen AS SELECT id, status FROM relay_outbox;
        CREATE VIEW applied AS SELECT message_id FROM relay_inbox;
        CREATE TABLE audit (id REFERENCES relay_outbox);
        CREATE TRIGGER audited AFTER INSERT ON relay_outbox
        BEGIN INSERT INTO audit VALUES (new.id); END;
        CREATE TABLE orders (id);
        CREATE TRIGGER announced AFTER INSERT ON orders
        BEGIN INSERT INTO relay_outbox (subject, body) VALUES ('orders.created', new.id); END;
        INSERT INTO orders VALUES (1), (2);
        UPDATE relay_outbox SET "my tenant" = 'acme';
        DELETE FROM relay_outbox WHERE id = 2
    """)
    relay.migrate(old)
    old.execute("INSERT INTO orders VALUES (3)")
    tenants = old.execute('SELECT id, "my tenant" FROM relay_outbox INDEXED BY mine ORDER BY 2')
    assert tenants.fetchall() == [(3, "a,b"), (1, "acme")]
    assert old.execute("SELECT id FROM audit").get == [1, 2, 3]
    assert old.execute("SELECT id FROM seen ORDER BY id").get == [1, 3]
    assert old.execute("SELECT * FROM applied").get is None
    assert "relay_old" not in old.execute("SELECT group_concat(sql) FROM sqlite_master").get


@pytest.mark.parametrize(
    ("sql", "cause"),
    [
        ("ALTER TABLE relay_outbox ADD identity", "your column identity"),
        ("ALTER TABLE relay_eras ADD note", "your column note"),
        ("CREATE VIEW repeats AS SELECT * FROM relay_duplicates", "your view repeats"),
        ("CREATE TABLE t (id REFERENCES relay_outbox); PRAGMA foreign_keys = ON", "relay init"),
    ],
)
def test_what_cannot_be_kept_is_named_and_nothing_changes(old, sql, cause):
    old.execute(sql)
    before = contents(old)
    with pytest.raises(relay.ConfigError, match=cause):
        relay.migrate(old)
    assert contents(old) == before


def test_rows_that_share_a_drifted_default_wait_for_init(path, tmp_path):
    sql = (LAST_OF_FORMAT_1 / "schema.sql").read_text()
    (tmp_path / "drifted.sql").write_text(sql.replace("(lower(hex(randomblob(16))))", "'same'"))
    with closing(load(path, tmp_path / "drifted.sql")) as old:
        outbox.fill(old, 2)
        outbox.insert(old, status="published")
        with pytest.raises(relay.ConfigError, match="relay init"):
            relay.migrate(old)
        assert cli_json("init", "--db", path)["resent"] == 1
        ids = "SELECT count(DISTINCT message_id) FROM relay_outbox WHERE status = 'pending'"
        assert old.execute(ids).get == 3


@pytest.fixture
def large(path):
    """What the file holds. Its migration does not fit SQLite's cache, and spills to the WAL."""
    with closing(load(path, SHOP)) as conn:
        outbox.fill(conn, 6000, size=1000)
        return contents(conn)


def assert_unchanged_and_then_migrates(path, before):
    with closing(relay.connect(path, synchronous="OFF")) as conn:
        assert contents(conn) == before
        rows = conn.execute(ROWS).fetchall()
        relay.migrate(conn)
        assert conn.execute(ROWS).fetchall() == rows
        assert conn.pragma("integrity_check") == "ok"


KILLED = """
import os, signal, sys, relay
def trace(_cursor, sql, _values):
    if sql.startswith(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)
    return True
conn = relay.connect(sys.argv[1])
conn.exec_trace = trace
relay.migrate(conn)
"""


@pytest.mark.parametrize("at", ["DELETE FROM main.relay_old", "DROP TABLE main.", "COMMIT"])
def test_it_is_safe_to_kill(path, large, at):
    done = subprocess.run([sys.executable, "-c", KILLED, path, at], env=environment(), check=False)
    assert done.returncode == -signal.SIGKILL
    assert_unchanged_and_then_migrates(path, large)


def test_init_on_a_full_disk_says_so_and_changes_nothing(path, large):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, 2**21))

    command = [*RELAY, "init", "--db", path]
    options = {"env": environment(), "capture_output": True, "text": True}
    done = subprocess.run(command, preexec_fn=limit, check=False, **options)
    assert done.returncode
    assert "space" in done.stderr
    assert "Traceback" not in done.stderr
    assert_unchanged_and_then_migrates(path, large)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("kind", ERRORS)
def test_a_disk_error_leaves_one_format_or_the_other(path, tmp_path, kind):
    with closing(load(path, SHOP)) as conn:
        before, rows = contents(conn), conn.execute(ROWS).fetchall()
    disk, formats = FailingDisk(), set()

    def migrate(number):
        copy = shutil.copy(path, tmp_path / f"{number}.db")
        with closing(disk.connect(copy)) as conn:
            disk.fail(kind, number)
            with suppress(ERRORS[kind]):
                relay.migrate(conn)
            calls = disk.calls[kind]
            disk.fail()
        with closing(apsw.Connection(str(copy))) as conn:
            formats.add(found := format_version(conn))
            assert contents(conn) == before if found == 1 else drift.find(conn) == []
            assert conn.execute(ROWS).fetchall() == rows
        return calls

    calls = migrate(0)
    for number in {*range(1, calls, calls // 12 + 1), calls}:
        migrate(number)
    assert formats == {1, 2}


def test_init_shows_its_progress(path, large):
    program = """if True:
        import runpy, relay.cli.output
        relay.cli.output._LINE_EVERY_S = 0
        runpy.run_module("relay", run_name="__main__")
    """
    command = [sys.executable, "-c", program, "init", "--db", path]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, check=True)
    assert f"Migrate relay_outbox: 2,000 of {len(large['relay_outbox']):,}" in done.stderr
