"""`relay execution`, and what the outbox's own commands do to events."""

import json
import subprocess

import pytest

from relay import executions, frames
from tests.executions.helpers import history, names, state
from tests.support.processes import RELAY, cli, cli_json, environment

ESCAPE = "\x1b]0;title\x07[bold]"


def test_list_filters_and_says_what_each_execution_waits_for(db, conn, lease):
    executions.create(conn, "sms", execution_id="text", namespace="acme", capabilities=["modem"])

    def listed(*filters):
        return [one["id"] for one in cli_json("execution", "list", "--db", db, *filters)]

    assert listed() == ["text", "job"]
    assert listed("--lane", "emails", "--state", "running") == ["job"]
    assert listed("--namespace", "acme", "--state", "running") == []
    table = cli("execution", "list", "--db", db, "--limit", 1)
    assert "needs modem" in table.stdout
    assert "more than these 1" in table.stderr


def test_state_file_of_a_follower_is_left_alone(db, lease, tmp_path):
    config = tmp_path / "relay.toml"
    config.write_text(f'db = "{db}"\nstate = "follower.db"\n')
    for arguments, env in (
        (["--config", config], {}),
        (["--db", db], {"RELAY_STATE": "follower.db"}),
    ):
        listed = cli_json("execution", "list", *arguments, env=env, cwd=tmp_path)
        assert [one["id"] for one in listed] == ["job"]
    assert not (tmp_path / "follower.db").exists()


def test_show_gives_state_progress_summary_and_history(db, conn, lease):
    executions.progress(conn, lease, 50, ESCAPE)
    frames.append(conn, lease, {"pages": 2}, "summary")
    executions.complete(conn, lease, b"\xff")
    shown = cli_json("execution", "show", "job", "--db", db)
    assert (shown["state"], shown["payload"]) == ("completed", "payload")
    assert (shown["result"], shown["result_base64"]) == (None, "/w==")
    assert shown["progress"] == {"percent": 50, "message": ESCAPE}
    assert shown["summary"]["document"] == {"pages": 2}
    assert [event["name"] for event in shown["events"]] == names(conn)
    text = cli("execution", "show", "job", "--db", db).stdout
    assert r"50% \x1b]0;title\x07[bold]" in text
    assert "completion.completed" in text


def test_signal_cancel_and_replay(db, conn, lease):
    executions.suspend(conn, lease, "gate")
    signal = ("execution", "signal", "job", "gate", "--db", db, "--signal-id", "s1")
    assert cli_json(*signal, "--payload", "yes")["resumed"] is True
    assert cli(*signal).stdout.startswith("Ignored")
    assert executions.claim(conn, "emails").signal.payload == b"yes"
    assert cli("execution", "signal", "job", "later", "--db", db).stdout.startswith("Kept")
    cli("execution", "cancel", "job", "--db", db, "--reason", "withdrawn")
    assert (state(conn), history(conn)[-1].details["reason"]) == ("cancelled", "withdrawn")
    replayed = cli_json("execution", "replay", "job", "--db", db)
    assert replayed == {"id": "job", "state": "waiting", "attempt": 1}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["show", "nobody"], "no execution has the id"),
        (["cancel", "a.b"], "subject token"),
        (["replay", "job"], "is running"),
        (["tail", "job", "--attempt", "3"], "no attempt 3"),
        (["tail", "job", "--after", "soon"], "not a frame id"),
    ],
)
def test_a_mistake_is_one_line(db, lease, arguments, words):
    done = cli("execution", *arguments, "--db", db, expect=1)
    [line] = done.stderr.splitlines()
    assert words in line


def test_tail_follows_frames_until_the_attempt_ends(db, conn, lease, cleanup):
    command = [*RELAY, "execution", "tail", "job", "--db", db, "--json"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment())
    cleanup.enter_context(process)
    cleanup.callback(process.kill)
    for mode in ("durable", "best_effort"):
        appended = frames.append(conn, lease, "word", mode, fields={"type": "t"})
        expected = {"id": appended.id, "mode": mode, "fields": {"type": "t"}, "payload": "word"}
        assert json.loads(process.stdout.readline()) == expected
    executions.complete(conn, lease)
    assert (process.stdout.read(), process.wait()) == ("", 0)


def test_tail_prints_lines_as_text_and_need_not_follow(db, conn, lease):
    first = frames.append(conn, lease, "skipped")
    frames.append(conn, lease, "token", "best_effort")
    frames.append(conn, lease, f"one\ntwo {ESCAPE}\n")
    options = ("--after", first.id, "--no-wait", "--no-best-effort")
    printed = cli("execution", "tail", "job", "--db", db, *options).stdout
    assert printed == "one\ntwo \\x1b]0;title\\x07[bold]\n"


def test_events_stay_right_through_an_operators_discard_replay_and_prune(db, conn, lease):
    before = executions.events(conn).events
    cli("discard", "--db", db, "--id", before[0].cursor)
    conn.execute("UPDATE relay_outbox SET status = 'published' WHERE status = 'pending'")
    assert cli_json("replay", "--db", db, "--key", "execution:job")["replayed"] == 1
    assert executions.events(conn, after=0).events == before
    assert cli_json("prune", "--db", db, "--older-than", "0s")["pruned"] == 2
    with pytest.raises(executions.CursorExpired):
        executions.events(conn, after=before[0].cursor)
    executions.renew(conn, lease)
    [renewed] = executions.events(conn, after=before[-1].cursor).events
    assert renewed.name == "lease.renewed"
