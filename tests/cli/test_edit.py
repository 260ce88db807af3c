"""`relay edit`, `relay show --body`, and options that are given twice."""

import json
import os
import pty
import subprocess

import pytest

from tests.support import outbox
from tests.support.nats_server import newest
from tests.support.processes import RELAY, cli, cli_json, environment
from tests.support.waiting import until


@pytest.fixture
def nats_version():
    return newest()


def test_an_edited_row_goes_with_its_id_and_before_the_rows_that_it_held(
    db, conn, client, relay_to_orders
):
    outbox.insert(conn, "orders paid", "first", key="k", message_id="paid-1")
    outbox.insert(conn, "orders.shipped", "second", key="k")
    relay_to_orders()
    until(lambda: outbox.count(conn, "dead"))
    done = cli_json("edit", "paid-1", "--db", db, "--subject", "orders.paid")
    assert done == {"id": 1, "subject": "orders.paid", "previous_subject": "orders paid"}
    until(lambda: client.count("ORDERS") == 2)
    first, second = client.messages("ORDERS")
    assert (first.subject, first.headers["Nats-Msg-Id"]) == ("orders.paid", "paid-1")
    assert (first.data, second.data) == (b"first", b"second")


def test_a_row_whose_subject_no_stream_takes_is_edited_while_it_fails(
    db, conn, client, relay_to_orders
):
    outbox.insert(conn, "odrers.paid", "0", key="k")
    outbox.insert(conn, "orders.shipped", "1", key="k")
    relay_to_orders()
    until(lambda: outbox.row(conn, 1)["error_code"] == "no_stream")
    cli("edit", 1, "--db", db, "--subject", "orders.paid")
    until(lambda: outbox.count(conn, "published") == 2)
    outbox.assert_once_and_in_order(client.messages("ORDERS"), 2, keys=1)


def test_the_rows_that_wait_behind_it_count_as_held_and_are_edited_too(
    db, conn, client, relay_to_orders
):
    outbox.fill(conn, 5, "odrers.paid", keys=5)
    relay_to_orders()
    until(lambda: conn.execute("SELECT 1 FROM relay_outbox WHERE refusals LIMIT 1").get)
    assert cli_json("status", "--db", db)["held_keys"] == 5
    waiting = conn.execute("SELECT max(id) FROM relay_outbox WHERE attempts = 0").get
    cli("edit", waiting, "--db", db, "--subject", "orders.paid")
    until(lambda: outbox.row(conn, waiting)["status"] == "published")
    assert [each.subject for each in client.messages("ORDERS")] == ["orders.paid"]


@pytest.mark.parametrize(
    ("columns", "subject", "cause"),
    [
        ({"status": "published"}, "a.b", "is published"),
        ({"status": "pending"}, "a.b", "may be stored already"),
        ({"attempts": 2, "refusals": 1, "error_code": "timeout"}, "a.b", "may be stored already"),
        ({"status": "dead", "resend_of": 1}, "a.b", "resend to one channel"),
        ({"status": "dead"}, "a b", "use no spaces"),
        ({"status": "dead"}, "$JS.API.STREAM.DELETE.X", "reserved"),
    ],
)
def test_a_refused_edit_says_why_and_changes_nothing(db, conn, columns, subject, cause):
    before = outbox.row(conn, outbox.insert(conn, **columns))
    assert cause in cli("edit", 1, "--db", db, "--subject", subject, expect=1).stderr
    assert outbox.row(conn, 1) == before


@pytest.mark.parametrize("flags", [(), ("--subject",), ("--subject", "")])
def test_with_no_subject_and_no_terminal_it_names_the_option(db, conn, flags):
    before = outbox.row(conn, outbox.insert(conn, status="dead"))
    done = cli("edit", 1, "--db", db, *flags, expect=2)
    assert "no terminal to ask for the new subject; give --subject SUBJECT" in done.stderr
    assert (done.stdout, outbox.row(conn, 1)) == ("", before)


@pytest.mark.parametrize("connect", [os.pipe, lambda: pty.openpty()[::-1]], ids=["pipe", "tty"])
def test_the_subject_is_asked_for_apart_from_the_result(db, conn, cleanup, connect):
    outbox.insert(conn, status="dead")
    stdin, keyboard = connect()
    cleanup.callback(os.close, stdin)
    cleanup.callback(os.close, keyboard)
    os.write(keyboard, b" orders.paid\r\n")
    command = [*RELAY, "edit", "1", "--subject", "--db", db, "--json"]
    printed = subprocess.check_output(command, stdin=stdin, env=environment(), timeout=60)
    assert json.loads(printed)["subject"] == "orders.paid"


def test_a_row_of_the_applications_table_is_shown_and_not_edited(db, conn, server):
    conn.execute("CREATE TABLE events (id INTEGER PRIMARY KEY, topic, data, sent_at)")
    conn.execute("INSERT INTO events VALUES (1, 'a b', 'theirs', NULL)")
    outbox.insert(conn, status="dead")
    config = db.with_name("relay.toml")
    config.write_text(
        'db = "app.db"\n[[source]]\ntable = "events"\nsubject = "{topic}"\nbody = "data"\n'
        'published_at = "sent_at"\n'
    )
    cli("run", "--config", config, "--nats", server.url, "--once", expect=1)
    edit = ["edit", 1, "--db", db, "--subject", "a.b"]
    assert "--source" in cli(*edit, expect=1).stderr
    assert "the application's table" in cli(*edit, "--source", "events", expect=1).stderr
    assert cli("show", 1, "--db", db, "--source", "events", "--body").stdout == "theirs"


def test_the_body_is_printed_byte_for_byte(db, conn):
    outbox.insert(conn, body=bytes(range(256)))
    command = [*RELAY, "show", "1", "--db", db, "--body"]
    assert subprocess.check_output(command, env=environment()) == bytes(range(256))
    assert cli("show", outbox.insert(conn, body=None), "--db", db, "--body").stdout == ""
