"""`find` and `wait`, and the commands that create executions or change many."""

import pytest

import relay
from relay import executions
from tests.executions.helpers import script, state
from tests.support.processes import cli, cli_json


def ids(conn, **filters):
    return "".join(one.id for one in executions.find(conn, **filters))


def test_find_filters(conn, clock):
    executions.create(conn, "emails", execution_id="a", tags={"tenant": 'é"', "n": "1"})
    clock.advance(10)
    executions.create(conn, "emails", execution_id="b", tags={"n": 'é"'}, concurrency_key=7)
    executions.create(conn, "sms", "text", execution_id="c", namespace="acme")
    executions.fail(conn, executions.claim(conn, "emails"), "no", permanent=True)
    assert (ids(conn), ids(conn, lane="emails"), ids(conn, namespace="acme")) == ("cba", "ba", "c")
    assert (ids(conn, state="FAILED"), ids(conn, state=["waiting", "running"])) == ("a", "cb")
    assert (ids(conn, tags={"tenant": 'é"'}), ids(conn, concurrency_key="7")) == ("a", "b")
    now = clock.after(0)
    assert (ids(conn, created_since=now), ids(conn, created_before=now)) == ("cb", "a")
    assert executions.find(conn, lane="sms") == [executions.get(conn, "c")]
    with pytest.raises(relay.InvalidArgument, match="one or more of waiting"):
        executions.find(conn, state="done")


def test_pages_neither_skip_nor_repeat_while_executions_come_and_change(conn):
    with relay.transaction(conn):
        made = [executions.create(conn, "lane").id for _ in range(230)]
    seen, page = [], executions.find(conn, state="waiting", limit=210)
    while page:
        seen += [one.id for one in page]
        executions.cancel(conn, page[-1].id)
        executions.create(conn, "lane")
        page = executions.find(conn, state="waiting", after=page[-1], limit=7)
    assert seen == made[::-1]


def test_wait_returns_the_finished_execution_or_times_out(db, conn):
    executions.create(conn, "lane", execution_id="job")
    with pytest.raises(TimeoutError, match="still waiting"):
        executions.wait(conn, "job", timeout=0.01)
    with script("executions.complete(conn, executions.claim(conn, 'lane'), 'done')", db):
        assert executions.wait(conn, "job", timeout=60).result == b"done"


def test_create_prints_the_id_and_is_safe_to_repeat(db, conn, tmp_path):
    (tmp_path / "payload").write_bytes(b"\xff\n")
    create = ["execution", "create", "lane", "--db", db, "--payload-file", tmp_path / "payload"]
    create += ["--id", "job", "--tag", "a=b=c", "--concurrency-key", "k", "--run-at", "2h"]
    assert cli(*create, "--retries", 0).stdout == "job\n"
    assert cli_json(*create)["created"] is False
    made = executions.get(conn, "job")
    assert (made.payload, made.tags, made.retries_left) == (b"\xff\n", {"a": "b=c"}, 0)
    assert made.due_at_ms - made.created_at_ms == pytest.approx(7_200_000, abs=60_000)
    cli("execution", "create", "lane", "--db", db, "--concurrency-key", "k")
    assert "behind key k" in cli("execution", "list", "--db", db).stdout


def test_cancel_and_replay_by_filter_and_in_a_dry_run(db, conn):
    with relay.transaction(conn):
        for n in range(120):
            executions.create(conn, "lane", execution_id=str(n), tags={"t": "x"}, concurrency_key=1)
        executions.create(conn, "lane", execution_id="job")
    cancel = ("execution", "cancel", "--db", db)
    assert "either an ID" in cli(*cancel, expect=2).stderr
    assert cli(*cancel, "job", "--dry-run").stdout == "Would cancel job.\n"
    assert cli_json(*cancel, "--tag", "t=x", "--dry-run") == {"cancelled": 120, "dry_run": True}
    assert executions.find(conn, state="cancelled") == []
    assert cli(*cancel, "--tag", "t=x").stdout == "Cancelled 120 executions.\n"
    executions.fail(conn, executions.claim(conn, "lane"), "no", permanent=True)
    replay = ("execution", "replay", "--db", db, "--lane", "lane")
    assert (cli_json(*replay)["replayed"], state(conn)) == (1, "waiting")
    assert cli_json(*replay, "--state", "cancelled")["replayed"] == 120
    assert executions.claim(conn, "lane").execution_id == "0"
