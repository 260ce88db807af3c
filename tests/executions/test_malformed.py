"""Plain SQL cannot malform an execution, or else that execution fails alone."""

import sqlite3
from contextlib import closing, suppress

import apsw
import pytest

import relay
from relay import executions, frames
from relay.executions.retention import prune
from relay.outbox.source import Expiry
from tests.executions.helpers import counts, names, state
from tests.support.processes import cli, cli_json
from tests.support.waiting import until

VALUES = ["'a b'", "x'00ff'", "CAST(x'ff' AS TEXT)", "''", "9e999", "-9e999", "9223372036854775807"]


def spoil(conn, assignments):
    conn.execute(f"UPDATE relay_executions SET {assignments} WHERE seq = 1")


def drain(conn):
    ran = []
    while lease := executions.claim(conn, "emails"):
        executions.complete(conn, lease)
        ran.append(lease.execution_id)
    return ran


@pytest.fixture(params=["apsw", "sqlite3"])
def memory(request):
    """A database in memory, through each library."""
    opened = relay.connect(":memory:") if request.param == "apsw" else None
    with closing(opened or sqlite3.connect(":memory:", isolation_level=None)) as conn:
        relay.migrate(conn)
        yield conn


@pytest.mark.parametrize("start", ["waiting", "running", "suspended"])
def test_no_value_in_any_column_stops_the_lane_or_a_reader(memory, clock, start):
    conn = memory
    executions.create(conn, "emails", execution_id="job", deadline=clock.after(3600))
    if start != "waiting":
        lease = executions.claim(conn, "emails", ttl=1)
    if start == "suspended":
        executions.suspend(conn, lease, "gate", timeout=1)
    executions.create(conn, "emails", execution_id="next")
    clock.advance(100)
    for _, column, *_ in conn.execute("PRAGMA table_info(relay_executions)").fetchall()[1:]:
        for value in VALUES:
            conn.execute("BEGIN")
            with suppress(apsw.ConstraintError, sqlite3.IntegrityError):
                spoil(conn, f"{column} = {value}")
            assert len(executions.find(conn)) == 2
            assert sum(sum(lane.values()) for lane in counts(conn).values()) == 2
            assert "next" in drain(conn), (column, value)
            assert executions.events(conn).events
            for step in filter(None, prune(conn, Expiry(clock.ms, {}))):
                step(conn)
            with pytest.raises(relay.NotFound):
                executions.get(conn, "next")
            conn.execute("ROLLBACK")


@pytest.mark.parametrize(
    "bad",
    [
        "priority = 'high'",
        "needs = 'smtp'",
        "namespace = 'a b'",
        "timer_at_ms = '2026-01-01'",
        "deadline_at_ms = '2026-01-01'",
        "state = 'Running'",
        "state = 'running'",
        "state = 'completed'",
        "finished_at_ms = 1",
        "percent = 'half'",
        "blocked = 1",
    ],
)
def test_the_table_refuses_a_value_that_has_no_meaning(conn, bad):
    executions.create(conn, "emails", execution_id="job")
    with pytest.raises(apsw.ConstraintError):
        spoil(conn, bad)
    assert drain(conn) == ["job"]


def test_tags_that_are_not_json_fail_it_and_it_runs_once_corrected(conn):
    for name in ("job", "next"):
        executions.create(conn, "emails", execution_id=name)
    spoil(conn, "tags = '{oops'")
    assert drain(conn) == ["next"]
    assert (state(conn), names(conn)[-1]) == ("failed", "completion.failed")
    assert "its tags is '{oops', and must be" in executions.get(conn, "job").last_failure
    spoil(conn, "tags = '{}'")
    executions.replay(conn, "job")
    assert drain(conn) == ["job"]


def test_one_without_its_payload_fails_alone(conn):
    for name in ("job", "next"):
        executions.create(conn, "emails", execution_id=name)
    conn.execute("DELETE FROM relay_execution_data WHERE execution = 1")
    assert drain(conn) == ["next"]
    assert "no payload" in executions.get(conn, "job").last_failure


def test_commands_show_and_cancel_one_whose_text_is_not_utf8(db, conn, lease):
    spoil(conn, "tags = CAST(x'ff' AS TEXT), last_failure = CAST(x'ff' AS TEXT)")
    conn.execute("UPDATE relay_outbox SET body = 'junk' WHERE id = 1")
    assert "\\xff" in cli("execution", "show", "job", "--db", db).stdout
    assert cli_json("execution", "list", "--db", db)[0]["tags"] == {}
    assert cli_json("execution", "cancel", "job", "--db", db)["state"] == "cancelled"


def test_the_daemon_goes_on(db, conn, lease, new_server, new_client, start_relay):
    heard = new_client.listen("live.>")
    stream = ("--stream", "WORK", "--subjects", "executions.>")
    daemon = start_relay("--db", db, "--nats", new_server.url, *stream).ready()
    with relay.transaction(conn):
        frames.append(conn, lease, "unfit", "best_effort")
        spoil(conn, "lane = 'a' || char(10), retries = 0, timer_at_ms = 1")
        executions.create(conn, "emails")
        frames.append(conn, executions.claim(conn, "emails"), "fit", "best_effort")
    until(lambda: names(conn)[-1] == "completion.failed")
    until(lambda: daemon.metric("relay_executions", state="failed") == 1)
    assert until(lambda: heard)[0].data == b"fit"
