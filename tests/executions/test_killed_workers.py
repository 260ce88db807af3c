"""Worker processes that die at any point, with the relay and a subscriber behind them."""

import json
import random
from collections import defaultdict

import pytest

import relay
from relay import executions
from tests.executions.helpers import count, counts, history, start_script
from tests.support import outbox
from tests.support.waiting import until

TOTAL = 1000

_WORKER = """
    import time

    def handler(lease):
        frames.append(conn, lease, "working")
        time.sleep(0.008)
        with relay.transaction(conn):
            conn.execute("INSERT INTO effects VALUES (?, ?)", (lease.execution_id, lease.attempt))
            executions.complete(conn, lease)

    executions.work(conn, "jobs", handler, ttl=1)
"""


@pytest.mark.slow
def test_each_execution_completes_once_and_its_events_arrive_in_order(
    db, conn, server, client, start_relay, cleanup
):
    conn.execute("CREATE TABLE effects (execution_id, attempt)")
    ids = [f"job-{n}" for n in range(TOTAL)]
    with relay.transaction(conn):
        for id_ in ids:
            executions.create(conn, "jobs", execution_id=id_, retry=executions.Retry.fixed(0, 99))
    stream = ("--stream", "WORK", "--subjects", "executions.>,frames.>")
    start_relay("--db", db, "--nats", server.url, *stream).ready()

    def start_worker():
        process = cleanup.enter_context(start_script(_WORKER, db))
        cleanup.callback(process.kill)
        return process

    workers = [start_worker() for _ in range(4)]
    chance = random.Random(4)
    for done in sorted(chance.sample(range(TOTAL - 50), 25)):
        until(lambda done=done: count(conn, "effects") > done, interval=0.003)
        victim = workers.pop(chance.randrange(len(workers)))
        assert victim.poll() is None
        victim.kill()
        workers.append(start_worker())
    until(lambda: counts(conn)["jobs"]["completed"] == TOTAL)
    until(lambda: outbox.count(conn, "pending") == 0)

    expected_effects = sorted((id_, executions.get(conn, id_).attempt) for id_ in ids)
    assert sorted(conn.execute("SELECT * FROM effects")) == expected_effects
    assert any(attempt for _, attempt in expected_effects), "no kill interrupted an execution"
    seen = defaultdict(list)
    for message in client.messages("WORK"):
        if message.subject.startswith("executions."):
            body = json.loads(message.data)
            seen[body["execution_id"]].append((message.message_id, body["type"]))
    for id_, attempt in expected_effects:
        assert seen[id_] == [(event.message_id, event.type) for event in history(conn, id_)]
        lost = ["acquired", "expired", "retrying"] * attempt
        story = [type_ for _, type_ in seen[id_] if type_ != "renewed"]
        assert story == ["created", *lost, "acquired", "released", "completed"]
