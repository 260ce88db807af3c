"""What the relay costs the application."""

import tempfile
import time
from contextlib import closing
from functools import partial
from statistics import median

import relay
from tests.bench.rig import (
    BODY_BYTES,
    KEYS,
    SUBJECT,
    interleaved,
    p99,
    rig,
    settle,
    wait_until_drained,
)
from tests.support import outbox

SECONDS = 5
LONG_AGO = "UPDATE relay_outbox SET status = 'published', created_at_ms = 1, published_at_ms = 1"
FIRST_ID = "SELECT min(id) FROM relay_outbox"
BODY = "x" * BODY_BYTES


def flat_out(synchronous, with_relay, expired=0):
    """One business row and one message in each transaction, as fast as they will commit."""
    with rig() as made:
        conn = made.database(synchronous=synchronous)
        conn.execute("CREATE TABLE orders (id INTEGER PRIMARY KEY, total)")
        if expired:
            outbox.fill(conn, expired, keys=KEYS, size=BODY_BYTES)
            conn.execute(LONG_AGO)
            settle(conn)
        daemon = made.start_relays(conn)[0][0].ready() if with_relay else None
        took, backlogs, first_id = [], [], conn.execute(FIRST_ID).get
        for _ in range(SECONDS):
            ends_at_s = time.perf_counter() + 1
            while (started_s := time.perf_counter()) < ends_at_s:
                with relay.transaction(conn):
                    conn.execute("INSERT INTO orders (total) VALUES (42)")
                    relay.enqueue(conn, SUBJECT, BODY, key=len(took) % KEYS)
                took.append(time.perf_counter() - started_s)
            backlogs.append(outbox.count(conn, "pending") if daemon else 0)
        figures = {"rate": len(took) / SECONDS, "p99_ms": 1000 * p99(took)}
        if expired:
            pruned = conn.execute(FIRST_ID).get - first_id
            assert pruned + first_id < expired, "the relay ran out of rows to prune"
            figures["pruned"] = pruned / len(took)
        if daemon:
            wait_until_drained(conn)
            made.check_stream(len(took))
            figures["lock_ms"] = 1000 * daemon.metric("relay_write_lock_longest_seconds")
            figures |= {"first_backlog": backlogs[0], "last_backlog": backlogs[-1]}
        return figures


def commit_rate(rounds):
    found = interleaved(
        {
            (synchronous, with_relay): partial(flat_out, synchronous, with_relay)
            for synchronous in ("NORMAL", "FULL")
            for with_relay in (False, True)
        },
        rounds,
    )
    return {mode: (found[mode, False], found[mode, True]) for mode, _ in found}


def pruning(rounds):
    """With rows past their retention always at hand."""
    return interleaved({"": partial(flat_out, "NORMAL", True, expired=600_000)}, rounds)[""]


def enqueue_cost():
    """Median microseconds, bare and with `enqueue`. No commit is synced: that would hide all."""
    insert = "INSERT INTO relay_outbox (subject, body, key) VALUES (?, ?, ?)"
    took = {"bare_us": [], "enqueue_us": []}
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(relay.connect(f"{folder}/app.db", synchronous="NORMAL")) as conn,
    ):
        relay.migrate(conn)
        for _ in range(20_000):
            started_s = time.perf_counter()
            conn.execute("BEGIN IMMEDIATE")
            conn.execute(insert, (SUBJECT, BODY, "key-1"))
            conn.execute("COMMIT")
            between_s = time.perf_counter()
            with relay.transaction(conn):
                relay.enqueue(conn, SUBJECT, BODY, key="key-1")
            took["enqueue_us"].append(time.perf_counter() - between_s)
            took["bare_us"].append(between_s - started_s)
    return [1e6 * median(seconds) for seconds in took.values()]
