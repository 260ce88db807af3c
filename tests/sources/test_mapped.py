"""Tables that the relay marks in place."""

import json

import pytest

from tests.support.processes import cli, cli_json
from tests.support.waiting import until

TABLE = """
CREATE TABLE outbox (
    id INTEGER PRIMARY KEY, topic TEXT, payload BLOB, aggregate TEXT, meta TEXT, uuid TEXT,
    state TEXT NOT NULL DEFAULT 'NEW', tries INTEGER, why TEXT, sent_at TEXT, broke_at INTEGER)
"""
LEAST = {"table": "outbox", "subject": "topic", "body": "payload", "key": "aggregate"}
SPELT = {**LEAST, "status": "state", "pending": "NEW", "published": "SENT"}
FULL = {
    **SPELT,
    "headers": "meta",
    "message_id": "uuid",
    "attempts": "tries",
    "error": "why",
    "published_at": "sent_at",
    "failed_at": "broke_at",
    "dead": "BAD",
    "discarded": "DROPPED",
}


@pytest.fixture
def add(conn):
    conn.execute(TABLE)

    def add(payload="x", topic="orders.created", **more):
        row = {"payload": payload, "topic": topic, **more}
        marks = ", ".join("?" * len(row))
        conn.execute(f"INSERT INTO outbox ({', '.join(row)}) VALUES ({marks})", [*row.values()])

    return add


def test_outcomes_are_written_in_the_tables_own_terms(conn, add, config, stream, once):
    add(b"\xff", meta='{"A": 1}', uuid="given")
    add(topic="homeless")
    add(topic="not valid")
    add(state="SENT")
    once(*config(FULL), expect=1)
    [message] = stream()
    assert (message.data, message.headers) == (b"\xff", {"Nats-Msg-Id": "given", "A": "1"})
    fresh = "unixepoch() - unixepoch(sent_at) < 600, unixepoch() - broke_at BETWEEN 0 AND 600"
    assert conn.execute(
        f"SELECT state, tries, substr(why, 1, 9), {fresh} FROM outbox"
    ).fetchall() == [
        ("SENT", None, None, 1, None),
        ("NEW", 1, "no stream", None, 1),
        ("BAD", 1, "subject c", None, 1),
        ("SENT", None, None, None, None),
    ]
    assert (
        conn.execute("SELECT sql FROM sqlite_master WHERE tbl_name = 'outbox'").get == TABLE.strip()
    )


@pytest.mark.parametrize(
    "source",
    [FULL, SPELT, {**LEAST, "published_at": "sent_at"}, LEAST, {**SPELT, "mode": "follow"}],
    ids=["every column", "status", "time", "no column", "followed"],
)
@pytest.mark.slow
def test_operator_commands_work_on_every_kind(db, add, config, client, stream, start_relay, source):
    flags = config(source)
    home = ("--state", db.with_name("state.db")) if source.get("mode") else ("--db", db)
    add("bad", "not valid", aggregate="a")
    add("behind bad", aggregate="a")
    add("large" * 100, aggregate="b")
    add("behind large", aggregate="b")
    add("free")
    client.update_stream("S", max_msg_size=300)
    daemon = start_relay(*flags)
    until(lambda: daemon.metric("relay_dead_messages") == 2 and client.count("S"))
    until(lambda: cli_json("status", *home)["published"] == 1)
    assert cli_json("status", *home).items() >= {"pending": 2, "dead": 2, "held_keys": 2}.items()
    assert [row["id"] for row in cli_json("list", *home, "--status", "dead")] == [1, 3]
    assert cli_json("show", 2, *home)["held_by"]["id"] == 1
    assert cli_json("show", stream()[0].message_id, *home)["stream_seq"] == 1
    client.update_stream("S", max_msg_size=-1)
    cli("discard", *home, "--id", 1)
    until(lambda: client.count("S") == 2)
    cli("retry", *home)
    until(lambda: cli_json("status", *home)["published"] == 4)
    cli("replay", *home, "--key", "a")
    until(lambda: cli_json("status", *home)["published"] == 5)
    sent = [b"free", b"behind bad", b"large" * 100, b"behind large", b"behind bad"]
    before = stream()
    assert [message.data for message in before] == sent
    assert before[4].headers["Relay-Original-Id"] == before[1].message_id

    client.remake_stream("S", ["orders.>"])
    assert cli_json("reconcile", *flags)["resent"] == 5
    until(lambda: client.count("S") == 5)
    assert {m.message_id for m in stream()} == {m.message_id for m in before}
    daemon.stop()
    assert cli_json("reconcile", *flags)["lost"] == 0
    assert cli_json("run", "--once", *flags) == {"published": 0, "unsent": 0}
    assert cli_json("status", *home)["discarded"] == 1


def test_derived_id_is_stable_across_retries(conn, add, config, client, stream, once):
    heard = client.listen("late.created")
    add(topic="late.created")
    flags = config(FULL, ack_timeout="0.2s")
    once(*flags, expect=1)
    once(*flags, expect=1)
    until(lambda: len(heard) == 2)
    assert heard[0].headers == heard[1].headers


@pytest.mark.parametrize("source", [SPELT, LEAST], ids=["marked", "cursor"])
@pytest.mark.slow
def test_reused_id_with_the_same_content_is_a_new_message(conn, add, config, stream, once, source):
    for _ in range(3):
        add("ping")
        once(*config(source))
        conn.execute("DELETE FROM outbox")
        once(*config(source))
    assert len({message.message_id for message in stream()}) == 3


@pytest.mark.parametrize("size", [1, 2000])
@pytest.mark.parametrize("source", [SPELT, FULL], ids=["derived id", "given id"])
def test_row_replaced_while_its_ack_waits_is_not_marked(
    conn, add, config, client, stream, start_relay, source, size
):
    daemon = start_relay(*config(source)).ready()
    daemon.freeze()
    add("old" * size, uuid="1")
    conn.execute("BEGIN IMMEDIATE")
    daemon.thaw()
    until(lambda: client.count("S") == 1)
    conn.execute("DELETE FROM outbox")
    add("new" * size, uuid="2")
    conn.execute("COMMIT")
    until(lambda: conn.execute("SELECT state FROM outbox").get == "SENT")
    assert [message.data for message in stream()] == [b"old" * size, b"new" * size]


def test_same_row_in_two_databases_is_two_messages(db, conn, add, config, stream, once):
    add()
    conn.execute("VACUUM INTO ?", (str(db.with_name("twin.db")),))
    cli("init", "--db", db.with_name("twin.db"))
    once(*config(SPELT))
    once(*config(SPELT, db="twin.db"))
    assert len(stream()) == 2


def test_any_name_is_quoted_and_a_value_stays_one_token(conn, config, stream, once):
    conn.execute(
        """CREATE TABLE "my ""log"" {x}" ("order" TEXT PRIMARY KEY, "a 'b'", value, "s'" BOOL)"""
    )
    values = ["paid", "a.b *>%\0é", "", None, 7, b"\1\2", bytes(range(16))]
    rows = [(f"uuid-{-n}", value) for n, value in enumerate(values)]
    conn.executemany('INSERT INTO "my ""log"" {x}" VALUES (?, ?, 1.5, NULL)', rows)
    once(
        *config(
            {
                "table": 'my "log" {x}',
                "id": "order",
                "subject": "orders.{a 'b'}.v1",
                "status": "s'",
            }
        )
    )
    tokens = ["paid", "a%2Eb%20%2A%3E%25%00é", "_", "_", "7", "0102"]
    tokens.append("00010203-0405-0607-0809-0a0b0c0d0e0f")
    assert [message.subject for message in stream()] == [f"orders.{t}.v1" for t in tokens]
    assert json.loads(stream()[0].data) == {"order": "uuid-0", "a 'b'": "paid", "value": 1.5}
    assert conn.execute('''SELECT sum("s'") FROM "my ""log"" {x}"''').get == len(values)


def test_one_daemon_serves_several_sources(conn, add, config, client, stream, start_relay):
    conn.execute("CREATE TABLE log (n INTEGER PRIMARY KEY AUTOINCREMENT, what)")
    follow = {"table": "log", "subject_constant": "orders", "body": "what", "mode": "follow"}
    flags = config(SPELT, follow)
    daemon = start_relay(*flags).ready()
    add("marked")
    conn.execute("INSERT INTO log (what) VALUES ('followed')")
    until(lambda: daemon.metric("relay_messages_published_total") == 2)
    assert {message.data for message in stream()} == {b"marked", b"followed"}
    assert "choose one with --source" in cli("replay", *flags, "--id", 1, expect=1).stderr
    assert cli_json("replay", *flags, "--id", 1, "--source", "log")["replayed"] == 1


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"table": "outbx"}, "its tables are: orders, outbox"),
        ({"body": "bdy"}, "no column 'bdy'; its columns are: id, topic, payload"),
        ({"subject": "orders.{kind}"}, "no column 'kind'"),
        ({"subject": "topik"}, "subject_constant"),
        ({"subject": "orders.{topic"}, "bad subject"),
        ({"subject": "$JS.{topic}"}, "reserved"),
        ({"stauts": "state"}, "did you mean status?"),
        ({"body": 5}, "Expected `str"),
        ({"published": "NEW"}, "two statuses alike"),
        ({"error": "payload"}, "both sends and writes payload"),
        ({"mode": "follow", "id": "uuid"}, "integer primary key"),
    ],
)
def test_wrong_mapping_is_named_and_changes_nothing(db, conn, add, config, once, changes, said):
    [line] = once(*config(SPELT | changes), expect=78).stderr.splitlines()
    assert said in line
    assert not conn.table_exists("main", "relay_meta")
    assert not db.with_name("state.db").exists()


def test_status_that_is_not_spelt_is_reported(add, config, stream, once):
    add(state="QUEUED")
    assert "state = 'QUEUED' are never sent" in once(*config(SPELT)).stderr
    assert "QUEUED" in cli("doctor", *config(SPELT)).stdout
    once(*config(SPELT | {"pending": ["NEW", "QUEUED"]}))
    assert len(stream()) == 1


def test_spelling_that_the_table_refuses_stops_the_relay(conn, config, stream, once):
    conn.execute(
        "CREATE TABLE t (s TEXT CHECK (s IN ('pending', 'done'))); INSERT INTO t VALUES ('pending')"
    )
    done = once(*config({"table": "t", "subject": "orders.x", "status": "s"}), expect=78)
    assert "check the spellings" in done.stderr


@pytest.mark.parametrize("source", [SPELT, LEAST], ids=["marked", "cursor"])
def test_prune_removes_notes_and_never_rows(db, conn, add, config, stream, once, source):
    add(topic="not valid")
    add(topic="not valid")
    for _ in range(3):
        add()
    once(*config(source), expect=1)
    cli("discard", "--db", db, "--id", 2)
    conn.execute("UPDATE relay_source_rows SET failed_at_ms = 1, published_at_ms = 1")
    assert cli_json("prune", "--db", db)["pruned"] == 3
    assert conn.execute("SELECT count(*) FROM outbox").get == 5
    assert cli_json("run", "--once", *config(source)) == {"published": 0, "unsent": 0}
    assert cli_json("status", "--db", db)["dead"] == 1


@pytest.mark.parametrize("key", ["uuid TEXT PRIMARY KEY", "uuid"])
def test_rows_that_are_alike_are_so_many_messages(conn, config, stream, once, key):
    conn.execute(f"CREATE TABLE t ({key}, what, sent_at)")
    conn.executemany("INSERT INTO t VALUES (?, 'paused', NULL)", ["a", "b"])
    once(*config({"table": "t", "subject": "orders.x", "body": "what", "published_at": "sent_at"}))
    assert len(stream()) == 2


def test_updated_at_trigger_does_not_make_a_row_new(conn, add, config, stream, once):
    conn.execute("""
        ALTER TABLE outbox ADD COLUMN updated_at;
        CREATE TRIGGER touch AFTER UPDATE OF state, tries ON outbox
        BEGIN UPDATE outbox SET updated_at = random() WHERE id = new.id; END""")
    add(topic="not valid")
    add()
    flags = config({key: SPELT[key] for key in SPELT if key != "body"} | {"attempts": "tries"})
    once(*flags, expect=1)
    once(*flags)
    assert conn.execute("SELECT tries FROM outbox WHERE id = 1").get == 1
    conn.execute("UPDATE outbox SET payload = 'edited' WHERE id = 2")
    assert cli_json("show", 2, *flags)["message_id"] == stream()[0].message_id


def test_discarded_row_does_not_swallow_its_successor(db, conn, add, config, stream, once):
    add()
    cli("discard", *config(SPELT), "--id", 1)
    once(*config(SPELT))
    conn.execute("DELETE FROM outbox")
    once(*config(SPELT))
    assert stream() == []
    add()
    once(*config(SPELT))
    assert len(stream()) == 1


@pytest.mark.parametrize("mode", ["mark", "follow"])
def test_looking_changes_nothing(db, conn, add, config, stream, mode):
    add()
    flags = config(SPELT | {"mode": mode})
    cli("doctor", *flags)
    assert cli_json("status", *flags)["pending"] == 1
    assert cli_json("discard", *flags, "--id", 1, "--dry-run")["discarded"] == 1
    assert not conn.table_exists("main", "relay_meta")
    assert not db.with_name("state.db").exists()


def test_only_the_active_relay_changes_the_remembered_sources(
    db, add, config, stream, once, start_relay
):
    add(topic="homeless")
    start_relay(*config(SPELT)).ready()
    other = config(LEAST | {"name": "other", "subject": "orders.{topic}"})
    once(*other, expect=1)
    cli("pause", *other)
    assert [s["name"] for s in cli_json("status", "--db", db)["sources"]] == [
        "relay_outbox",
        "outbox",
    ]


@pytest.mark.parametrize(
    "on_conflict", ["", "ON CONFLICT REPLACE", "ON CONFLICT IGNORE", "ON CONFLICT ROLLBACK"]
)
@pytest.mark.slow
def test_row_whose_mark_is_refused_is_reported_and_the_rest_flow(
    conn, config, stream, once, on_conflict
):
    conn.execute(f"""
        CREATE TABLE t (id INTEGER PRIMARY KEY, ref, state, topic,
                        UNIQUE (ref, state) {on_conflict});
        INSERT INTO t VALUES (1, 'a', 'SENT', 'orders.x'), (2, 'b', 'NEW', 'orders.x'),
            (3, 'a', 'NEW', 'orders.x'), (4, 'c', 'NEW', 'orders.x'),
            (5, 'd', 'BAD', 'not valid'), (6, 'd', 'NEW', 'not valid')""")
    source = SPELT | {"table": "t", "body": "id", "key": "topic", "dead": "BAD"}
    flags = config(source)
    assert "the table refused the relay's mark" in once(*flags, expect=1).stderr
    assert cli_json("run", "--once", *flags) == {"published": 0, "unsent": 0}
    assert [message.data for message in stream()] == [b"2", b"3", b"4"]
    states = ["SENT", "SENT", "NEW", "SENT", "BAD", "NEW"]
    assert conn.execute("SELECT state FROM t ORDER BY id").get == states
    unmarked, dead = (cli_json("show", id_, *flags) for id_ in (3, 6))
    assert (unmarked["status"], unmarked["message_id"]) == ("published", stream()[1].message_id)
    assert ("refused" in unmarked["last_error"], dead["status"]) == (True, "dead")
    assert "subject contains" in dead["last_error"]
    for command in ("status", "doctor"):
        assert "1 published row left unmarked, first row 3" in cli(command, *flags).stdout
    assert "refuses to have row 5 pending" in cli("retry", *flags, "--id", 5, expect=1).stderr
    conn.execute("DELETE FROM t WHERE id = 1; UPDATE t SET state = 'SENT' WHERE id = 3")
    assert "unmarked" not in cli("doctor", *flags).stdout
