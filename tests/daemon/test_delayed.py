"""Delayed rows: they wait in the table, and may be cancelled or moved until they are due."""

import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

import relay
from relay.clock import now_ms
from tests.support import outbox
from tests.support.docs import code_block
from tests.support.processes import cli, environment
from tests.support.waiting import until

HOUR = 3600


def after(seconds):
    return datetime.now(UTC) + timedelta(seconds=seconds)


def delay(conn, seconds, body="delayed", **more):
    return relay.enqueue(conn, "orders.a", body, deliver_at=after(seconds), standalone=True, **more)


def bodies(client):
    return [message.data.decode() for message in client.messages("ORDERS")]


@pytest.fixture
def daemon(db, new_server, start_relay):
    stream = ("--stream", "ORDERS", "--subjects", "orders.>")
    return start_relay(
        "--db", db, "--nats", new_server.url, *stream, "--log-level", "debug"
    ).ready()


def test_only_a_waiting_untried_message_can_be_changed(conn):
    waiting, tried, due = delay(conn, HOUR), delay(conn, HOUR), delay(conn, 0.001)
    plain = relay.enqueue(conn, "orders.a", "plain", standalone=True)
    conn.execute("UPDATE relay_outbox SET attempts = 1 WHERE message_id = ?", (tried,))
    until(lambda: now_ms() > outbox.row(conn, 3)["deliver_at_ms"])
    for message_id in (tried, due, plain, "unknown"):
        assert relay.cancel(conn, message_id) is False
        assert relay.reschedule(conn, message_id, after(HOUR)) is False
    assert relay.cancel(conn, waiting) is True
    assert relay.cancel(conn, waiting) is False
    assert (outbox.count(conn, "discarded"), outbox.row(conn, 1)["last_error"]) == (1, "cancelled")


def test_show_does_not_call_a_cancelled_message_failed(db, conn):
    assert relay.cancel(conn, delay(conn, HOUR))
    labels = {line.split("  ")[0] for line in cli("show", 1, "--db", db).stdout.splitlines()}
    assert labels & {"cancelled", "failed", "last error"} == {"cancelled"}


def test_change_is_part_of_the_transaction(conn):
    message_id = delay(conn, HOUR)
    conn.execute("BEGIN")
    assert relay.cancel(conn, message_id)
    conn.execute("ROLLBACK")
    assert outbox.count(conn, "pending") == 1


def test_change_reads_no_other_row(conn):
    def steps_beside(more_rows):
        outbox.fill(conn, more_rows)
        conn.execute("UPDATE relay_outbox SET deliver_at_ms = 1e13")
        message_id, steps = delay(conn, HOUR), []
        conn.set_progress_handler(lambda: bool(steps.append(1)), 1)
        assert relay.reschedule(conn, message_id, after(2 * HOUR))
        assert relay.cancel(conn, message_id)
        conn.set_progress_handler(None)
        return len(steps)

    assert steps_beside(5) + 100 > steps_beside(5000)


def test_file_without_the_index_asks_for_migrate(conn):
    conn.execute("DROP INDEX relay_outbox_delayed_id")
    with pytest.raises(relay.ConfigError, match=r"relay\.cancel needs .* relay\.migrate"):
        relay.cancel(conn, "a")


def test_changes_take_effect_without_a_restart(conn, new_client, daemon):
    ids = {body: delay(conn, HOUR, body) for body in ("sooner", "past", "kept")}
    with relay.transaction(conn):
        ids |= {body: delay(conn, 1, body) for body in ("cancelled", "later")}
        assert relay.cancel(conn, ids["cancelled"])
        assert relay.reschedule(conn, ids["later"], after(HOUR))
    until(lambda: daemon.metric("relay_delayed_messages") == 4)
    assert relay.reschedule(conn, ids["past"], after(-HOUR))
    assert relay.reschedule(conn, ids["sooner"], due := after(1.2))
    until(lambda: new_client.count("ORDERS") == 2)
    assert datetime.now(UTC) >= due - timedelta(milliseconds=1)
    until(lambda: daemon.metric("relay_delayed_messages") == 2)
    assert bodies(new_client) == ["past", "sooner"]
    assert not daemon.events("reading afresh")


@pytest.mark.parametrize(
    "change", [relay.cancel, lambda *both: relay.reschedule(*both, after(HOUR))]
)
def test_change_that_commits_after_the_time_still_wins(conn, new_client, daemon, change):
    message_id = delay(conn, HOUR)
    until(lambda: daemon.metric("relay_delayed_messages") == 1)
    relay.reschedule(conn, message_id, after(1))
    with relay.transaction(conn):
        assert change(conn, message_id)
        until(lambda: daemon.events("cannot write the database"))
    outbox.insert(conn, body="next")
    until(lambda: outbox.count(conn, "published"))
    assert bodies(new_client) == ["next"]


def test_many_rows_with_one_time_go_once_and_in_order(conn, new_client, daemon):
    with relay.transaction(conn):
        outbox.fill(conn, 3000, keys=3)
        conn.execute("UPDATE relay_outbox SET deliver_at_ms = ?", (now_ms() + 500,))
    until(lambda: outbox.count(conn, "published") == 3000)
    outbox.assert_once_and_in_order(new_client.messages("ORDERS"), 3000, 3)
    assert daemon.metric("relay_duplicate_messages_total") == 0


def test_other_ddl_neither_restarts_the_pipeline_nor_ends_a_backoff(
    db, conn, new_server, start_relay
):
    homeless = outbox.insert(conn, "homeless")
    flags = ("--db", db, "--nats", new_server.url, "--max-attempts", 8, "--log-level", "debug")
    daemon = start_relay(*flags, "--stream", "ORDERS", "--subjects", "orders.>").ready()
    for number in range(25):
        conn.execute(f"CREATE TABLE t{number} (a)")
        outbox.insert(conn)
        until(lambda number=number: outbox.count(conn, "published") > number)
    assert outbox.row(conn, homeless)["status"] == "pending"
    assert not daemon.events("reading afresh")


def test_backoff_outlasts_a_restart_where_attempts_are_counted(db, conn, new_server, start_relay):
    retry_at_ms = now_ms() + 2000
    refused = outbox.insert(conn, key="k", attempts=3, refusals=3, retry_at_ms=retry_at_ms)
    behind = outbox.insert(conn, key="k")
    flags = ("--db", db, "--nats", new_server.url, "--max-attempts", 8)
    start_relay(*flags, "--stream", "ORDERS", "--subjects", "orders.>")
    until(lambda: outbox.count(conn, "published") == 2)
    assert outbox.row(conn, refused)["published_at_ms"] >= retry_at_ms - 5
    assert outbox.row(conn, behind)["stream_seq"] == 2


def test_recipe_in_the_manual(tmp_path):
    script = code_block("docs/producing.md", "relay.reschedule")
    printed = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment()
    )
    assert printed.split() == [b"True", b"True"]
