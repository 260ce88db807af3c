"""What a worker refuses before it starts, and how it shares the write lock."""

from types import SimpleNamespace

import pytest

import relay
from relay.executions import Worker
from relay.executions.workers import session
from tests.executions.helpers import ASYNC_SESSIONS, CONNECTS, WorkerProcess
from tests.support.processes import cli

LANE = "\n@worker.lane('lane')\ndef handle(lease, conn): pass"
ASYNC_LANE = LANE.replace("def", "async def")


@pytest.mark.parametrize(
    ("code", "arguments", "words"),
    [
        ("", ["nowhere:worker"], "there is no module nowhere"),
        ("", ["jobs:wroker"], "did you mean jobs:worker?"),
        ("", ["jobs.py"], "has no lanes"),
        (LANE, ["jobs", "--db", "typo.db"], "typo.db does not exist"),
        (LANE, ["jobs", "--db", "jobs.py"], "not a SQLite database"),
        (
            "worker = Worker(connect=lambda: sqlite3.connect('other.db'))" + LANE,
            ["jobs"],
            "make them the same file",
        ),
        ("worker = Worker(connect=lambda p: sqlite3.connect(p))" + LANE, ["jobs"], "same_thread"),
        (CONNECTS["django"][0] + ASYNC_LANE, ["jobs"], "handle cannot be given Django's"),
        (ASYNC_SESSIONS + LANE, ["jobs"], "make it async"),
    ],
)
def test_a_mistake_is_named(tmp_path, db, code, arguments, words):
    WorkerProcess(tmp_path, code)
    done = cli("worker", *arguments, env={"RELAY_DB": db}, cwd=tmp_path, expect=78)
    assert words in done.stderr


@pytest.mark.parametrize(
    ("define", "words"),
    [
        (lambda w: w.lane(print), "has no name"),
        (lambda w: w.lane("a", concurrency=0), "concurrency"),
        (lambda w: w.lane("a", rate="0/s"), "is no rate"),
        (lambda w: w.lane("a", rate="5/ms"), "is no rate"),
        (lambda w: w.lane("a", rate=5), "is no rate"),
        (lambda w: w.every("@daily", lane="a", events="some")(lambda lease: 0), "events must"),
        (lambda w: w.lane("a", timeout=0)(lambda lease: 0), "timeout"),
        (lambda w: w.lane("a")(lambda: 0), "cannot be a handler"),
        (lambda w: w.lane("a")(lambda lease, conn, more: 0), "cannot be a handler"),
        (lambda w: w.lane("a")(lambda lease: (yield)), "yields"),
        (lambda w: w.lane("a")(w.lane("a")(lambda lease: 0)), "has a handler already"),
        (lambda w: w.every("61 * * * *", lane="a")(lambda lease: 0), "bad minute"),
        (lambda w: w.every("* * * * *", lane="a", timezone="Oslo")(lambda lease: 0), "time zone"),
        (lambda w: [w.every("* * * * *", lane="a")(lambda x: 0) for _ in "12"], "another name"),
    ],
)
def test_a_bad_definition_is_refused_at_once(define, words):
    with pytest.raises(relay.InvalidArgument, match=words):
        define(Worker())


@pytest.mark.parametrize(
    ("share", "contended", "rests"), [(0.9, True, True), (0.9, False, False), (0.4, True, False)]
)
def test_it_rests_only_if_it_keeps_another_writer_from_the_lock(
    monkeypatch, share, contended, rests
):
    now_s, rests_until_s = 0.0, []
    fake = SimpleNamespace(monotonic=lambda: now_s)
    monkeypatch.setattr(session, "time", fake)
    lock = session.LockShare()
    if contended:
        lock.another_has_written()
    for _ in range(20):
        now_s += 0.01
        rests_until_s.append(lock.freed(now_s - 0.01 * share))
    assert any(rests_until_s) == rests
