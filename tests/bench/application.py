"""What the relay costs the application."""

import tempfile
import time
from contextlib import closing
from functools import partial
from statistics import median

import relay
from tests.bench.rig import BODY_BYTES, KEYS, SUBJECT, interleaved, p99, rig, wait_until_drained
from tests.support import outbox

SECONDS = 5
BODY = "x" * BODY_BYTES


def flat_out(synchronous, with_relay):
    """One business row and one message in each transaction, as fast as they will commit."""
    with rig() as made:
        conn = made.database(synchronous=synchronous)
        conn.execute("CREATE TABLE orders (id INTEGER PRIMARY KEY, total)")
        daemon = made.start_relays(conn)[0][0].ready() if with_relay else None
        took, backlogs = [], []
        for _ in range(SECONDS):
            ends_at_s = time.perf_counter() + 1
            while (started_s := time.perf_counter()) < ends_at_s:
                with relay.transaction(conn):
                    conn.execute("INSERT INTO orders (total) VALUES (42)")
                    relay.enqueue(conn, SUBJECT, BODY, key=len(took) % KEYS)
                took.append(time.perf_counter() - started_s)
            backlogs.append(outbox.count(conn, "pending") if daemon else 0)
        figures = {"rate": len(took) / SECONDS, "p99_ms": 1000 * p99(took)}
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
