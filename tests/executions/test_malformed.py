"""An execution that plain SQL has malformed fails alone."""

import sqlite3
from contextlib import closing

import pytest

import relay
from relay import executions, frames
from relay.executions import flaws
from relay.executions.queries import counts
from relay.executions.retention import prune
from relay.outbox.source import Expiry
from tests.executions.helpers import names, state, sweep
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
    for column in sorted({*flaws.RULES, "timer_set_at_ms"} - {"seq"}):
        for value in VALUES:
            conn.execute("BEGIN")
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
    ("bad", "good", "words"),
    [
        ("tags = '{oops'", "tags = '{}'", "its tags is '{oops', and must be a JSON object"),
        ("priority = 'high'", "priority = 1", "its priority is 'high'"),
        ("needs = 'b a '", "needs = ''", "its needs"),
        ("namespace = 'a b'", "namespace = 'a'", "its namespace"),
        ("timer_at_ms = '2026-01-01'", "timer_at_ms = NULL", "its timer_at_ms"),
        ("deadline_at_ms = '2026-01-01'", "deadline_at_ms = NULL", "its deadline_at_ms"),
        ("waitpoint = 'w', resumed_by = 'gone'", "resumed_by = NULL", "its resumed_by"),
    ],
)
def test_it_fails_with_the_column_named_and_runs_once_mended(conn, bad, good, words):
    for name in ("job", "next"):
        executions.create(conn, "emails", execution_id=name)
    spoil(conn, bad)
    assert drain(conn) == ["next"]
    assert (state(conn), names(conn)[-1]) == ("failed", "completion.failed")
    assert words in executions.get(conn, "job").last_failure
    spoil(conn, good)
    executions.replay(conn, "job")
    assert drain(conn) == ["job"]


def test_a_payload_may_be_text_but_not_missing(conn):
    for name in ("job", "next"):
        executions.create(conn, "emails", execution_id=name)
    conn.execute("DELETE FROM relay_execution_bodies WHERE execution = 1")
    conn.execute("UPDATE relay_execution_bodies SET payload = 'text'")
    assert executions.claim(conn, "emails").payload == b"text"
    assert "relay_execution_bodies" in executions.get(conn, "job").last_failure


def test_one_that_is_ended_or_revived_by_its_state_alone_keeps_that_state(conn, clock):
    executions.create(conn, "emails", execution_id="job", deadline=clock.after(50))
    executions.claim(conn, "emails")
    spoil(conn, "state = 'completed'")
    clock.advance(100)
    sweep(conn)
    assert state(conn) == "completed"
    spoil(conn, "state = 'waiting'")
    assert not any(prune(conn, Expiry(clock.ms, {})))


def test_commands_show_the_flaw_and_can_cancel_but_not_replay(db, conn, lease):
    spoil(conn, "tags = CAST(x'ff' AS TEXT), percent = 'half'")
    conn.execute("UPDATE relay_outbox SET body = 'junk' WHERE id = 1")
    with pytest.raises(relay.LeaseLost, match="malformed"):
        executions.complete(conn, lease)
    assert "its percent is 'half'" in cli("execution", "show", "job", "--db", db).stdout
    assert "malformed" in cli_json("execution", "list", "--db", db)[0]["last_failure"]
    assert cli_json("execution", "cancel", "job", "--db", db)["state"] == "cancelled"
    assert "mend it" in cli("execution", "replay", "job", "--db", db, expect=1).stderr


def test_the_daemon_goes_on(db, conn, lease, new_server, new_client, start_relay):
    heard = new_client.listen("live.>")
    stream = ("--stream", "WORK", "--subjects", "executions.>")
    daemon = start_relay("--db", db, "--nats", new_server.url, *stream).ready()
    with relay.transaction(conn):
        frames.append(conn, lease, "unfit", "best_effort")
        spoil(conn, "lane = x'ff', state = 'Running', timer_at_ms = 1")
        executions.create(conn, "emails")
        frames.append(conn, executions.claim(conn, "emails"), "fit", "best_effort")
    until(lambda: names(conn)[-1] == "completion.failed")
    until(lambda: daemon.metric("relay_executions", state="failed") == 1)
    assert until(lambda: heard)[0].data == b"fit"
