"""A stream stores each row once and in order, whatever it forgets and whatever it loses."""

from contextlib import closing, contextmanager
from functools import partial

import pytest

import relay
from relay.clock import now_ms
from relay.outbox.ids import STAMP, new_id
from tests.support import outbox
from tests.support.client import Client
from tests.support.nats_server import NatsServer, permissions, require
from tests.support.processes import cli, cli_json
from tests.support.waiting import until

#: An id that was made for some other row.
PASSED_ON = new_id()
MAPPED = '[[source]]\ntable = "t"\nsubject = "topic"\nbody = "body"\nkey = "k"\n'
TABLES = {
    "marked": f'{MAPPED}published_at = "sent_at"',
    "followed": f'state = "state.db"\n{MAPPED}mode = "follow"',
}


@pytest.fixture
def once(db, server):
    return lambda *more, **how: cli("run", "--once", "--db", db, "--nats", server.url, *more, **how)


def add_stream(client, **config):
    """It forgets an id almost at once."""
    client.add_stream("ORDERS", ["orders.>"], duplicate_window=10**8, **config)


def publish(client, subject, body=b"-1", message_id=None):
    headers = message_id and {"Nats-Msg-Id": message_id}
    return client.run(client.nc.jetstream().publish(subject, body, headers=headers))


def outlast_the_window(client):
    publish(client, "orders.other", message_id="probe")
    until(lambda: not publish(client, "orders.other", message_id="probe").duplicate)


def ours(client):
    return [each for each in client.messages("ORDERS") if each.subject != "orders.other"]


def restore_after(conn, work):
    """The database is as it was before the work, as if the relay had died before any mark."""
    with closing(relay.connect(":memory:")) as backup:
        with backup.backup("main", conn, "main") as copying:
            copying.step()
        work()
        with conn.backup("main", backup, "main") as copying:
            copying.step()


@pytest.mark.parametrize("sent_before", [0, 5])
@pytest.mark.parametrize("chosen_ids", [False, True])
def test_rows_that_were_stored_and_not_marked_are_not_sent_again(
    conn, client, once, sent_before, chosen_ids
):
    add_stream(client)
    outbox.fill(conn, sent_before, keys=1)
    once()
    outbox.fill(conn, 300, keys=1, first=sent_before)
    if chosen_ids:
        conn.execute("UPDATE relay_outbox SET message_id = 'order-' || id WHERE status = 'pending'")
    restore_after(conn, once)
    outlast_the_window(client)
    outbox.fill(conn, 3, keys=1, first=sent_before + 300)
    assert '"rows": 300' in once().stderr
    messages = ours(client)
    outbox.assert_once_and_in_order(messages, sent_before + 303, 1)
    places = conn.execute("SELECT stream_seq FROM relay_outbox ORDER BY id").get
    assert places == [each.seq for each in messages]


@pytest.mark.parametrize(
    ("subject", "error_code", "repair"),
    [
        ("orders.a", "refused", ["retry", "--id", "1"]),
        ("orders a", "invalid", ["edit", "1", "--subject", "orders.a"]),
    ],
)
def test_a_row_that_was_repaired_and_sent_after_the_backup_is_marked(
    db, conn, client, once, subject, error_code, repair
):
    add_stream(client)
    outbox.insert(conn, "orders.a", id=-1)
    once()
    outbox.insert(conn, subject, id=1, status="dead", error_code=error_code, refusals=1)
    restore_after(conn, lambda: (cli(*repair, "--db", db), once()))
    outlast_the_window(client)
    once()
    row = outbox.row(conn, 1)
    assert (row["status"], row["subject"], row["stream_seq"]) == ("published", "orders.a", 2)
    assert len(ours(client)) == 2


@pytest.mark.slow
@pytest.mark.no_fork
def test_large_messages_among_many_small_ones_are_read_back_in_little_memory(
    conn, client, once, relay_to_orders
):
    add_stream(client)
    outbox.fill(conn, 80_000)
    once()
    outbox.fill(conn, 120, size=1_000_000)
    restore_after(conn, once)
    outlast_the_window(client)
    daemon = relay_to_orders()
    until(lambda: not outbox.count(conn, "pending"))
    until(lambda: daemon.metric("relay_read_back_total") == 120)
    assert daemon.peak_memory_mib() < 100


def test_a_dead_row_is_not_taken_for_another_with_its_id(conn, client, once):
    def send_another():
        outbox.insert(conn, "orders.a", "same", message_id="a" * 32)
        once()

    add_stream(client)
    outbox.insert(conn, "orders.a")
    once()
    outbox.insert(conn, "audit.a", "same", message_id="a" * 32, status="dead", refusals=1)
    restore_after(conn, send_another)
    once()
    assert conn.execute("SELECT status FROM relay_outbox ORDER BY id").get == ["published", "dead"]


def test_a_chosen_id_that_looks_random_does_not_hide_another_body(conn, client, once):
    def send(body):
        outbox.insert(conn, "orders.a", body, message_id="a" * 32)
        once()

    add_stream(client)
    restore_after(conn, lambda: send("undone"))
    outlast_the_window(client)
    send("second")
    assert [each.data for each in ours(client)] == [b"undone", b"second"]


def test_restore_under_a_running_relay(conn, client, relay_to_orders):
    def send():
        conn.execute("UPDATE relay_meta SET paused = 0")
        until(lambda: outbox.count(conn, "published") == 20)
        outlast_the_window(client)

    add_stream(client)
    conn.execute("UPDATE relay_meta SET paused = 1")
    outbox.fill(conn, 20, keys=1)
    daemon = relay_to_orders().ready()
    restore_after(conn, send)
    conn.execute("UPDATE relay_meta SET paused = 0")
    until(lambda: daemon.metric("relay_read_back_total") == 20)
    outbox.assert_once_and_in_order(ours(client), 20, 1)


def test_message_that_arrives_after_the_stream_was_listed_is_found(conn, client, relay_to_orders):
    add_stream(client)
    outbox.fill(conn, 3, keys=1)
    sql = "SELECT subject, CAST(body AS BLOB), message_id FROM relay_outbox ORDER BY id"
    first, late, _ = conn.execute(sql)
    publish(client, *first)
    with relay.transaction(conn):
        daemon = relay_to_orders()
        until(lambda: daemon.events("cannot write the database"))
        publish(client, *late)
        outlast_the_window(client)
    until(lambda: outbox.count(conn, "published") == 3)
    outbox.assert_once_and_in_order(ours(client), 3, 1)


@pytest.mark.parametrize("is_listed_first", [False, True])
def test_messages_that_arrive_after_the_stream_was_read_are_found(
    db, conn, client, relay_to_orders, is_listed_first
):
    add_stream(client) if is_listed_first else client.add_stream("ORDERS", ["orders.>"])
    cli("pause", "--db", db)
    outbox.fill(conn, 5, keys=1)
    daemon = relay_to_orders().ready()
    sql = "SELECT subject, CAST(body AS BLOB), message_id FROM relay_outbox ORDER BY id LIMIT 4"
    for late in conn.execute(sql).fetchall():
        publish(client, *late)
    if is_listed_first:
        until(lambda: outbox.count(conn, "published") == 4)
    conn.execute("UPDATE relay_meta SET paused = 0")
    until(lambda: outbox.count(conn, "published") == 5)
    # The first may have been sent, and answered as a duplicate.
    until(lambda: daemon.metric("relay_read_back_total") >= 3)
    outbox.assert_once_and_in_order(ours(client), 5, 1)


def test_row_whose_ack_never_comes_is_found(conn, client, relay_to_orders):
    add_stream(client, no_ack=True)
    outbox.fill(conn, 2, keys=1)
    relay_to_orders("--ack-timeout", "0.5s")
    until(lambda: outbox.count(conn, "published") == 2)
    outbox.assert_once_and_in_order(ours(client), 2, 1)


def test_unanswered_row_below_a_marked_one_is_found_after_a_crash(conn, client, relay_to_orders):
    """A subscriber keeps the row in flight, and a copy of its message stands in for a lost ack."""
    client.add_stream("ORDERS", ["orders.created", "orders.other"], duplicate_window=10**8)
    heard = client.listen("orders.slow")
    daemon = relay_to_orders("--ack-timeout", "60s").ready()
    outbox.insert(conn, "orders.slow", "0")
    until(lambda: heard)
    client.update_stream("ORDERS", subjects=["orders.>"])
    publish(client, "orders.slow", b"0", heard[0].headers["Nats-Msg-Id"])
    outbox.insert(conn, body="1")
    until(lambda: outbox.count(conn, "published") == 1)
    daemon.kill()
    outlast_the_window(client)
    relay_to_orders()
    until(lambda: outbox.count(conn, "published") == 2)
    outbox.assert_once_and_in_order(ours(client), 2)


@pytest.mark.parametrize("strangers", [0, 2, 900])
@pytest.mark.parametrize("lost", [1, 600])
def test_rollback_is_repaired_before_newer_rows(db, conn, server, client, once, lost, strangers):
    add_stream(client, **({"allow_batched": True} if server.version >= (2, 14) else {}))
    outbox.fill(conn, 300, keys=1)
    once()
    server.roll_back_after(lambda: (outbox.fill(conn, lost, keys=1, first=300), once()))
    until(lambda: client.count("ORDERS") == 300)
    for _ in range(strangers):
        publish(client, "orders.other")
    outbox.fill(conn, 1, keys=1, first=300 + lost)
    assert "rolled back" in once().stderr
    messages = ours(client)
    outbox.assert_once_and_in_order(messages, 301 + lost, 1)
    ids = conn.execute("SELECT message_id FROM relay_outbox ORDER BY id").get
    assert [each.message_id for each in messages] == ids
    assert "A stream was rolled back" in cli("status", "--db", db).stdout
    assert cli_json("status", "--db", db)["stream_losses"] == []
    assert "rolled back" not in once().stderr


@pytest.mark.parametrize("retention", ["limits", "workqueue"])
def test_idle_relay_repairs_a_rollback(conn, server, client, relay_to_orders, retention):
    def send(first):
        outbox.fill(conn, 2, keys=1, first=first)
        until(lambda: outbox.count(conn, "published") == first + 2)

    add_stream(client, retention=retention)
    daemon = relay_to_orders()
    send(0)
    server.roll_back_after(lambda: send(2))
    until(lambda: daemon.metric("relay_repaired_total") == 2 and client.count("ORDERS") == 4)
    outbox.assert_once_and_in_order(ours(client), 4, 1)
    until(lambda: "rolled back" in daemon.page())


def test_rollback_of_rows_that_are_pruned_is_reported(db, conn, server, client, once):
    add_stream(client)
    server.roll_back_after(lambda: (outbox.fill(conn, 3), once()))
    cli("prune", "--db", db, "--older-than", "0s", "--yes")
    assert "a stream has lost messages" in once().stderr
    said = cli("reconcile", "--db", db, "--nats", server.url).stdout
    assert "Whether stream ORDERS also lost rows that have been pruned is unknown." in said


@pytest.mark.parametrize("pruned_were_lost", [False, True])
def test_rollback_past_pruned_rows_is_repaired_as_far_as_it_can_be_and_reported(
    db, conn, server, client, once, pruned_were_lost
):
    def send_and_prune():
        outbox.fill(conn, 3)
        once()
        cli("prune", "--db", db, "--older-than", "0s", "--yes")

    def work():
        if pruned_were_lost:
            send_and_prune()
        outbox.fill(conn, 2)
        once()

    add_stream(client)
    send_and_prune()
    server.roll_back_after(work)
    assert ("a stream has lost messages" in once().stderr) == pruned_were_lost
    assert client.count("ORDERS") == 5
    assert bool(cli_json("status", "--db", db)["stream_losses"]) == pruned_were_lost


@pytest.mark.parametrize("kind", TABLES)
def test_mapped_table(tmp_path, conn, server, client, start_relay, kind):
    def add(*numbers):
        conn.executemany("INSERT INTO t VALUES (NULL, 'orders.t', ?, 'k', NULL)", zip(numbers))

    add_stream(client)
    conn.execute("CREATE TABLE t (id INTEGER PRIMARY KEY, topic, body, k, sent_at)")
    config = tmp_path / "relay.toml"
    config.write_text(f'db = "app.db"\nnats = "{server.url}"\n{TABLES[kind]}')
    add(0)
    cli("run", "--once", "--config", config)
    server.roll_back_after(lambda: (add(*range(1, 50)), cli("run", "--once", "--config", config)))
    add(50)
    daemon = start_relay("--config", config)
    until(lambda: client.count("ORDERS") == 51)
    daemon.stop()
    add(51, 52)
    with closing(relay.connect(tmp_path / ("app.db" if kind == "marked" else "state.db"))) as home:
        restore_after(home, lambda: cli("run", "--once", "--config", config))
    outlast_the_window(client)
    cli("run", "--once", "--config", config)
    outbox.assert_once_and_in_order(ours(client), 53, 1)


@pytest.mark.parametrize("is_forgotten", [False, True])
@pytest.mark.parametrize(
    ("ids", "change", "is_new"),
    [
        ("", "ALTER TABLE t ADD note DEFAULT 'x'", False),
        ("", "ALTER TABLE t RENAME total TO amount; ALTER TABLE t ADD note", False),
        ("", "ALTER TABLE t ADD note DEFAULT 'x'; UPDATE t SET note = 'new'", True),
        ('message_id = "ref"', "ALTER TABLE t ADD note DEFAULT 'x'", False),
        ('message_id = "ref"', "ALTER TABLE t DROP total", False),
        ('message_id = "ref"', "ALTER TABLE t DROP total; ALTER TABLE t ADD sum DEFAULT 0", True),
        ('message_id = "ref"', "UPDATE t SET total = 6", True),
        ('message_id = "ref"', "ALTER TABLE t RENAME total TO sum; UPDATE t SET sum = 6", True),
    ],
)
def test_a_row_as_json_is_known_again_after_its_table_has_changed(
    tmp_path, conn, server, client, ids, change, is_new, is_forgotten
):
    add_stream(client) if is_forgotten else client.add_stream("ORDERS", ["orders.>"])
    conn.execute("CREATE TABLE t (id INTEGER PRIMARY KEY, ref, total, sent_at)")
    config = tmp_path / "relay.toml"
    config.write_text(
        f'db = "app.db"\nnats = "{server.url}"\n[[source]]\ntable = "t"\n'
        f'subject = "orders.t"\npublished_at = "sent_at"\n{ids}'
    )
    once = partial(cli, "run", "--once", "--config", config)
    once()
    conn.execute("INSERT INTO t (ref, total) VALUES ('a', 5)")
    restore_after(conn, once)
    conn.execute(change)
    if is_forgotten:
        outlast_the_window(client)
    is_dead = is_new and not is_forgotten
    once(expect=int(is_dead))
    assert len(ours(client)) == 1 + (is_new and is_forgotten)
    assert conn.execute("SELECT sent_at IS NULL FROM t").get == is_dead


@pytest.mark.parametrize(("rows", "batches"), [(3, {}), (400, {"allow_batched": True})])
@pytest.mark.parametrize("theirs", [("orders.created", b"B"), ("orders.paid", b"1")])
@pytest.mark.parametrize("was_running", [False, True])
def test_row_whose_id_another_database_has_taken_is_dead(
    db, conn, new_server, new_client, start_relay, rows, batches, theirs, was_running
):
    require((2, 14))
    new_client.add_stream("ORDERS", ["orders.>"], **batches)
    daemon = start_relay("--db", db, "--nats", new_server.url).ready()
    if not was_running:
        daemon.stop()
    publish(new_client, *theirs, "order-1")
    publish(new_client, "orders.created", b"2", "order-2")
    with relay.transaction(conn):
        for number in range(rows):
            outbox.insert(conn, body=str(number), message_id=f"order-{number}")
    if not was_running:
        daemon.start()
    until(lambda: not outbox.count(conn, "pending"))
    assert conn.execute("SELECT id FROM relay_outbox WHERE status = 'dead'").get == 2
    assert "another publisher's message" in outbox.row(conn, 2)["last_error"]
    assert new_client.count("ORDERS") == rows


def test_a_copy_of_a_row_with_another_body_is_not_read_back_as_that_row(conn, client, once):
    add_stream(client)
    publish(client, "orders.created", b"1", PASSED_ON)
    outlast_the_window(client)
    copied = {"id_stamp": PASSED_ON[STAMP], "created_at_ms": now_ms() - 7_200_000}
    outbox.insert(conn, body="2", message_id=PASSED_ON, **copied)
    once()
    assert [each.data for each in ours(client)] == [b"1", b"2"]


def test_reconcile_does_not_take_a_message_for_the_row_that_passes_on_its_id(
    db, conn, server, client, once
):
    add_stream(client)
    publish(client, "orders.created", b"1", PASSED_ON)
    outlast_the_window(client)
    outbox.insert(conn, "orders.other")
    once()
    outbox.insert(conn, body="2", message_id=PASSED_ON)
    server.roll_back_after(once)
    until(lambda: len(ours(client)) == 1)
    assert cli_json("reconcile", "--db", db, "--nats", server.url, "--dry-run")["lost"] == 1


def test_no_row_overtakes_one_whose_id_another_database_has_taken(db, conn, new_server, new_client):
    new_client.add_stream("ORDERS", ["orders.>"], allow_batched=True)
    publish(new_client, "orders.other", message_id="order-100")
    outbox.fill(conn, 400, keys=1)
    conn.execute("UPDATE relay_outbox SET message_id = 'order-' || id")
    cli("run", "--once", "--db", db, "--nats", new_server.url, expect=1)
    outbox.assert_once_and_in_order(ours(new_client), 99, 1)


@pytest.mark.parametrize("are_chosen", [True, False], ids=["chosen", "passed on"])
def test_rollback_that_another_database_refills_with_the_same_ids(
    db, conn, server, client, once, are_chosen
):
    def send():
        for number in range(3):
            outbox.insert(conn, body=str(number), message_id=f"id-{number}" if are_chosen else None)
        once()

    add_stream(client)
    outbox.insert(conn, "orders.other")
    once()
    server.roll_back_after(send)
    until(lambda: client.count("ORDERS") == 1)
    for message_id in conn.execute("SELECT message_id FROM relay_outbox WHERE id > 1").get:
        publish(client, "orders.other", message_id=message_id)
    outlast_the_window(client)
    assert cli_json("reconcile", "--db", db, "--nats", server.url, "--dry-run")["lost"] == 3
    assert "rolled back" in once().stderr
    outbox.assert_once_and_in_order(ours(client), 3, 1)


def test_row_whose_id_a_message_that_is_gone_has_taken_waits_for_the_window(
    conn, client, relay_to_orders
):
    client.add_stream("ORDERS", ["orders.>"], retention="workqueue")
    relay_to_orders().ready()
    first = outbox.insert(conn, message_id="own")
    until(lambda: outbox.row(conn, first)["status"] == "published")
    publish(client, "orders.other", message_id="theirs")
    client.api("STREAM.PURGE.ORDERS")
    taken, repeat = (outbox.insert(conn, body="0", message_id=id_) for id_ in ("theirs", "own"))
    until(lambda: outbox.row(conn, repeat)["duplicate"] and outbox.row(conn, taken)["attempts"])
    assert outbox.row(conn, taken)["status"] == "pending"
    client.update_stream("ORDERS", duplicate_window=10**8)
    until(lambda: outbox.row(conn, taken)["status"] == "published")
    outbox.assert_once_and_in_order(ours(client), 1)


@pytest.mark.parametrize("runs_before", [0, 1])
@pytest.mark.parametrize("taken", ["theirs", PASSED_ON], ids=["chosen", "passed on"])
def test_a_start_puts_no_row_in_doubt_that_was_never_sent(
    db, conn, new_server, new_client, taken, runs_before
):
    once = partial(cli, "run", "--once", "--db", db, "--nats", new_server.url)
    new_client.add_stream("ORDERS", ["orders.>"], retention="workqueue")
    for _ in range(runs_before):
        outbox.insert(conn)
        once()
    publish(new_client, "orders.other", message_id=taken)
    new_client.api("STREAM.PURGE.ORDERS")
    row = outbox.insert(conn, message_id=taken)
    once(expect=1)
    once(expect=1)
    assert outbox.row(conn, row)["status"] == "pending"


@pytest.mark.parametrize("fault", ["crash", "restore"])
def test_a_row_that_waits_for_an_id_or_is_new_is_in_no_doubt_after(
    tmp_path, db, conn, new_server, new_client, start_relay, fault
):
    where = "--db", db, "--nats", new_server.url
    new_client.add_stream("ORDERS", ["orders.>"], retention="workqueue")
    if fault == "crash":
        publish(new_client, "orders.other", message_id="taken")
        new_client.api("STREAM.PURGE.ORDERS")
        row = outbox.insert(conn, message_id="taken")
        cli("run", "--once", *where, expect=1)
        outbox.insert(conn)
        crash_before_the_mark(conn, new_client, partial(start_relay, *where), 1)
    else:
        with restoring(conn, tmp_path):
            outbox.insert(conn, message_id="taken")
            cli("run", "--once", *where)
        new_client.api("STREAM.PURGE.ORDERS")
        row = outbox.insert(conn, body="another", message_id="taken")
    cli("run", "--once", *where, expect=1)
    assert outbox.row(conn, row)["status"] == "pending"


def crash_before_the_mark(conn, client, start, count):
    with relay.transaction(conn):
        daemon = start()
        until(lambda: client.count("ORDERS") == count)
        daemon.kill()


@contextmanager
def restoring(conn, folder):
    with closing(relay.connect(folder / "backup.db")) as backup:
        with backup.backup("main", conn, "main") as copy:
            copy.step()
        yield
        with conn.backup("main", backup, "main") as copy:
            copy.step()


@pytest.mark.parametrize("fault", ["crash", "restore"])
def test_a_repeat_that_a_work_queue_has_let_go_is_marked(
    tmp_path, db, conn, new_server, new_client, start_relay, fault
):
    where = "--db", db, "--nats", new_server.url
    new_client.add_stream("ORDERS", ["orders.>"], retention="workqueue")
    outbox.insert(conn)
    cli("run", "--once", *where)
    row = outbox.insert(conn, message_id="own")
    if fault == "crash":
        crash_before_the_mark(conn, new_client, partial(start_relay, *where), 2)
    else:
        with restoring(conn, tmp_path):
            cli("run", "--once", *where)
    new_client.api("STREAM.PURGE.ORDERS")
    cli("run", "--once", *where)
    assert (outbox.row(conn, row)["status"], new_client.count("ORDERS")) == ("published", 0)


@pytest.mark.parametrize("denied", ["CONSUMER.CREATE.>", "STREAM.MSG.GET.>"])
def test_user_who_may_not_read_the_stream(tmp_path, db, conn, cleanup, denied):
    config = permissions(f'"$JS.API.{denied}", "$JS.API.CONSUMER.CREATE.>"')
    server = cleanup.enter_context(NatsServer(tmp_path / "strict", config=config))
    client = cleanup.enter_context(Client(server.url, user="admin", password="p"))
    flags = "--db", db, "--nats", server.url.replace("//", "//relay:p@")
    add_stream(client)
    outbox.fill(conn, 30)
    restore_after(conn, lambda: cli("run", "--once", *flags))
    outlast_the_window(client)
    cli("run", "--once", *flags)
    is_blind = "GET" in denied
    assert len(ours(client)) == (60 if is_blind else 30)
    assert ("at least once: this user may not" in cli("doctor", *flags).stdout) == is_blind


def test_doctor_says_why_a_work_queue_may_get_a_row_twice(db, server, client):
    add_stream(client, retention="workqueue")
    told = cli("doctor", "--db", db, "--nats", server.url).stdout
    assert "at least once: with workqueue retention" in told


def test_dev_refuses_a_database_that_a_real_broker_serves(db, conn, client, once):
    add_stream(client)
    outbox.insert(conn)
    once()
    outbox.insert(conn)
    assert "stream ORDERS of another broker" in cli("dev", "--db", db, expect=78).stderr
    assert outbox.count(conn, "pending") == 1
