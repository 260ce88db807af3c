"""`relay capture`, and the real daemon with a real broker."""

import json
import random
import re
import shlex
from contextlib import closing, suppress

import apsw
import pytest

import relay
from tests.capture.helpers import copy_from, events_in, rows_of
from tests.capture.test_migrations import ours, rebuild
from tests.capture.workload import TABLES, write
from tests.channels.helpers import serve
from tests.support import outbox
from tests.support.docs import code_block
from tests.support.processes import cli, cli_json
from tests.support.waiting import until


@pytest.fixture
def shop(db, conn):
    conn.execute("""
        CREATE TABLE orders (id INTEGER PRIMARY KEY, code TEXT, secret TEXT, total);
        INSERT INTO orders VALUES (1, 'a', 'hush', 10), (2, 'b', 'hush', 20), (3, 'c', 'hush', 30)
    """)
    return lambda *arguments, **options: cli("capture", *arguments, "--db", db, **options)


@pytest.fixture
def is_copied(conn, new_client):
    def check(table="orders", without=()):
        events = events_in(new_client.messages("CDC"))
        return copy_from(events, table) == rows_of(conn, table, without)

    return check


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["nothing"], "has no table 'nothing'"),
        (["seen"], "seen is a view"),
        (["search"], "search is a virtual table"),
        (["search_data"], "part of a virtual table"),
        (["log"], "log has no primary key"),
        (["relay_outbox"], "belongs to SQLite or the relay"),
        (["odd"], "unknown function: twice"),
        (["--exclude", "pasword"], "no column 'pasword'"),
        (["--exclude", ""], "no column ''"),
        (["--exclude", "id"], "id is in the primary key"),
        (["--exclude", "code", "--include", "CODE"], "code is in both"),
        (["--exclude", "code", "--columns", "total"], "give one"),
        (["--prefix", "cdc.>"], "wildcards"),
    ],
)
def test_a_refusal_gives_the_reason_and_changes_nothing(conn, shop, arguments, said):
    conn.create_scalar_function("twice", lambda n: 2 * n, 1, deterministic=True)
    conn.execute("""
        CREATE VIEW seen AS SELECT 1; CREATE VIRTUAL TABLE search USING fts5(text);
        CREATE TABLE log (line); CREATE TABLE odd (id INTEGER PRIMARY KEY, n, m AS (twice(n)))
    """)
    version, status = conn.pragma("schema_version"), 2 if said in ("give one", "wildcards") else 1
    assert said in shop("add", "orders", *arguments, expect=status).stderr
    assert conn.pragma("schema_version") == version


def test_add_needs_no_init_but_creates_no_file(tmp_path):
    path = tmp_path / "plain.db"
    assert "does not exist" in cli("capture", "add", "t", "--db", path, expect=78).stderr
    with closing(apsw.Connection(str(path))) as conn:
        conn.execute("CREATE TABLE t (id INTEGER PRIMARY KEY)")
    [added] = cli_json("capture", "add", "t", "--db", path)
    assert (added["subject"], added["state"]) == ("cdc.t", "live")


def test_a_repeated_add_keeps_what_is_not_given(db, shop):
    shop("add", "Orders", "--exclude", "Secret, total,", "--prefix", "shop.changes")
    first = cli_json("capture", "list", "--db", db)
    assert (first[0]["subject"], first[0]["exclude"]) == (
        "shop.changes.orders",
        ["secret", "total"],
    )
    assert cli_json("capture", "add", "orders", "--db", db) == first
    assert "resetting" in shop("add", "orders", "--prefix", "cdc").stdout


def test_what_is_not_captured(shop):
    assert "No table is captured" in shop("list").stderr
    for command in "backfill", "remove":
        assert "'orders' is not captured" in shop(command, "orders", expect=1).stderr
    refused = shop("add", "orders", env={"RELAY_STATE": "state.db"}, expect=78)
    assert "names a state file" in refused.stderr


def test_once_finishes_a_reset_and_a_long_backfill(conn, shop, to_cdc, new_client):
    shop("add", "orders")
    shop("backfill", "orders", "--reset")
    rebuild(conn)
    with relay.transaction(conn):
        conn.executemany("INSERT INTO orders (total) VALUES (?)", [(n,) for n in range(9000)])
    assert cli_json("run", *to_cdc, "--once") == {"published": 9003, "unsent": 0}
    assert new_client.count("CDC") == 9003
    conn.execute("DROP TABLE orders")
    assert "orders was dropped" in cli("run", *to_cdc, "--once", expect=1).stderr


def test_a_running_relay_follows_every_change(db, conn, shop, to_cdc, start_relay, is_copied):
    daemon = start_relay(*to_cdc).ready()
    shop("add", "orders", "--backfill", "--exclude", "secret")
    for change in "SELECT 1", "DELETE FROM orders WHERE id = 1", "ALTER TABLE orders ADD more":
        conn.execute(change)
        until(lambda: is_copied(without=["secret", "more"]))
    shop("add", "orders", "--include", "more")
    until(lambda: is_copied(without=["secret"]))
    with relay.transaction(conn):
        rebuild(conn, "code, secret, total, more")
    until(lambda: is_copied(without=["secret"]))
    until(lambda: daemon.events("finished a check")[-1]["differences"] == 1)
    until(lambda: "UTC: 1 row sent" in daemon.page())
    assert "UTC: 1 row sent" in shop("list").stdout
    conn.execute("BEGIN; DELETE FROM relay_captures; DROP TABLE relay_capture_1_notes; COMMIT")
    until(lambda: "relay_capture_1_notes" in ours(conn))
    conn.execute("INSERT INTO orders (id) VALUES (8)")
    until(lambda: is_copied(without=["secret"]))
    shop("remove", "orders")
    until(lambda: not conn.execute("SELECT count(*) FROM relay_capture_groups").get)


def test_a_stopped_table_shows_everywhere(db, conn, shop, to_cdc, start_relay):
    shop("add", "orders")
    daemon = start_relay(*to_cdc).ready()
    until(lambda: "Capture of orders is live" in cli("status", "--db", db).stdout)
    conn.execute("ALTER TABLE orders RENAME TO sales")
    until(lambda: daemon.metric("relay_troubles", kind="capture_stopped") == 1)
    doctor = cli("doctor", *to_cdc[:4], expect=1)
    views = [shop("list").stdout, cli("status", "--db", db).stdout, doctor.stdout]
    assert all("was renamed to sales" in view for view in views)
    until(lambda: "was renamed to sales" in daemon.page())
    until(lambda: "was renamed to sales" in daemon.log.read_text())
    [command] = re.findall("relay (capture add .*)", views[0])
    cli(*shlex.split(command), cwd="/")
    until(lambda: outbox.count(conn, "published") == 4)
    until(lambda: daemon.metric("relay_troubles", kind="capture_stopped") == 0)


def test_a_source_on_a_business_table_points_here(db, conn, tmp_path):
    things = {"orders": "total", "tickets": "event_id", "posts": "message", "events": "updated_at"}
    logs = {"stored_events": "topic", "frames": "data", "steps": "event_type, updated_at"}
    config = tmp_path / "relay.toml"
    with config.open("w") as file:
        for table, columns in (things | logs).items():
            conn.execute(f"CREATE TABLE {table} (id INTEGER PRIMARY KEY, {columns})")
            print(f'[[source]]\ntable = "{table}"\nsubject_constant = "made"', file=file)
    said = cli("status", "--db", db, "--config", config).stdout
    assert set(re.findall(r"relay capture add (\w+)", said)) == set(things)
    assert said.count("may delete") == len(logs)


def test_the_guide(tmp_path, new_server, new_client):
    page = "docs/capture.md"
    with closing(apsw.Connection(str(tmp_path / "app.db"))) as conn:
        conn.execute(code_block(page, "CREATE TABLE orders"))
    add, run = (shlex.split(line)[1:] for line in code_block(page, "--stream CDC").splitlines())
    cli(*add, cwd=tmp_path)
    with closing(relay.connect(tmp_path / "app.db")) as conn:
        conn.execute(code_block(page, "UPDATE orders"))
        cli(*run, "--once", "--nats", new_server.url, cwd=tmp_path)
    events = events_in(new_client.messages("CDC"))
    shown = json.loads(code_block(page, '"op": "u"', "json"))
    for event in events[0], shown:
        del event["ts_ms"], event["source"]["ts_ms"]
    assert events[0] == shown
    names = {}
    exec(code_block(page, "def apply"), names)
    copy = {"stale": None}
    for event in {**events[0], "op": "t"}, *events:
        names["apply"](copy, event)
    assert copy == {(1,): {"id": 1, "state": "paid"}}


def test_a_row_over_max_payload_holds_only_itself(db, conn, shop, to_cdc, is_copied):
    shop("add", "orders")
    conn.execute("UPDATE orders SET code = iif(id = 1, zeroblob(1000000), 'x')")
    assert cli_json("run", *to_cdc, "--once", expect=1) == {"published": 2, "unsent": 1}
    assert "orders has 1 dead event" in shop("list").stdout
    conn.execute("UPDATE orders SET code = 'small' WHERE id = 1")
    cli("discard", "--db", db, "--status", "dead")
    cli("run", *to_cdc, "--once")
    assert is_copied()


def test_an_old_event_that_is_replayed_is_reported(db, conn, shop, to_cdc):
    shop("add", "orders", "--backfill")
    cli("run", *to_cdc, "--once")
    assert "may be wrong" not in shop("list").stdout
    cli("replay", "--key", "cdc.orders[1]", "--db", db)
    cli("run", *to_cdc, "--once")
    assert "an old event was published again" in shop("list").stdout


def test_an_event_that_is_replayed_while_its_table_is_stopped_is_reported(db, conn, shop, to_cdc):
    shop("add", "orders", "--backfill")
    cli("run", *to_cdc, "--once")
    conn.execute("ALTER TABLE orders RENAME TO sales")
    cli("replay", "--key", "cdc.orders[1]", "--db", db)
    cli("run", *to_cdc, "--once", expect=1)
    conn.execute("ALTER TABLE sales RENAME TO orders")
    cli("run", *to_cdc, "--once")
    assert "an old event was published again" in shop("list").stdout


def test_a_lost_event_that_is_let_go_is_reported(shop, to_cdc, new_client):
    shop("add", "orders", "--backfill")
    cli("run", *to_cdc, "--once")
    new_client.api("STREAM.MSG.DELETE.CDC", {"seq": 2})
    cli("reconcile", *to_cdc[:4], "--accept", "--yes")
    assert "may be wrong, because the broker lost an event" in shop("list").stdout
    shop("backfill", "orders", "--reset")
    cli("run", *to_cdc, "--once")
    assert "may be wrong" not in shop("list").stdout


def test_a_replayed_event_is_reported_under_a_subject_template(db, shop, to_cdc):
    template = "--subject-template", "cdc.{database}.{subject}"
    run = "run", "--once", "--databases", db.with_name("a*.db"), *to_cdc[2:], *template
    shop("add", "orders", "--backfill")
    cli(*run)
    assert "may be wrong" not in shop("list").stdout
    cli("replay", "--key", "cdc.orders[1]", "--db", db)
    cli(*run)
    assert "an old event was published again" in shop("list").stdout


@pytest.mark.slow
def test_a_relay_that_is_killed_again_and_again(db, conn, to_cdc, start_relay, is_copied):
    seeded = random.Random(17)
    conn.execute(f"{TABLES['no_type']}; CREATE TABLE big (id INTEGER PRIMARY KEY, n)")
    with relay.transaction(conn):
        conn.executemany("INSERT INTO big (n) VALUES (?)", [(n,) for n in range(60_000)])
    cli("capture", "add", "t", "big", "--backfill", "--db", db)
    newest = """SELECT coalesce(
        (SELECT id FROM relay_outbox WHERE status = 'published' ORDER BY id DESC LIMIT 1), 0)"""
    for life in range(6):
        daemon = start_relay(*to_cdc).ready()
        enough = conn.execute(newest).get + seeded.randrange(1, 8000)
        while conn.execute(newest).get < enough:
            with suppress(apsw.ConstraintError):
                conn.execute(write(seeded))
            conn.execute("UPDATE big SET n = -n WHERE id = ?", (seeded.randrange(60_000),))
        daemon.process.kill()
        daemon.process.wait()
        if life == 2:
            conn.execute("DROP TRIGGER relay_capture_2_delete; DELETE FROM big WHERE id % 7 = 0")
    cli("run", *to_cdc, "--once")
    assert is_copied("t")
    assert is_copied("big")


def test_a_channel_tracks_captured_changes(db, conn, shop, new_server, new_client, to_cdc):
    cli("run", *to_cdc, "--once")
    where = ("--db", db, "--nats", new_server.url, "--stream", "CDC")
    cli("channel", "add", "search", *where, "--filter", "cdc.orders")
    shop("add", "orders", "--backfill")
    cli("run", *to_cdc, "--once")
    conn.execute("DELETE FROM orders WHERE id = 2")
    cli("run", *to_cdc, "--once")
    serve(new_client, "search", 3, stream="CDC")

    def ledger():
        cli("run", *to_cdc, "--once")
        return conn.execute("SELECT status FROM relay_deliveries ORDER BY id").get

    until(lambda: ledger() == ["acked", "acked", "acked", "created"])
