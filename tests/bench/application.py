"""What the relay costs the application."""

import tempfile
import time
from contextlib import closing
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


def shop(made, name, synchronous):
    conn = made.database(name, synchronous=synchronous)
    conn.execute("CREATE TABLE orders (id INTEGER PRIMARY KEY, total)")
    return conn


def flat_out(conn, seconds):
    """One business row and one message in each transaction. Returns the time that each took."""
    took, ends_at_s = [], time.perf_counter() + seconds
    while (started_s := time.perf_counter()) < ends_at_s:
        with relay.transaction(conn):
            conn.execute("INSERT INTO orders (total) VALUES (42)")
            relay.enqueue(conn, SUBJECT, BODY, key=len(took) % KEYS)
        took.append(time.perf_counter() - started_s)
    return took


def longest_lock_ms(daemon):
    return 1000 * daemon.metric("relay_write_lock_longest_seconds")


def commit_rate(synchronous, rounds):
    """The disk's speed drifts, so a database with a relay and one with none take short turns."""
    with rig() as made:
        without, served = (shop(made, name, synchronous) for name in ("without", "served"))
        daemon = made.start_relays(served)[0][0].ready()
        alone, beside, backlogs = [], [], []
        for _ in range(turns := SECONDS * rounds):
            alone += flat_out(without, 2)
            beside += flat_out(served, 2)
            backlogs.append(outbox.count(served, "pending"))
            wait_until_drained(served)
        made.check_stream(len(beside))
        return {
            "rates": [len(took) / (2 * turns) for took in (alone, beside)],
            "p99_ms": [1000 * p99(took) for took in (alone, beside)],
            "lock_ms": longest_lock_ms(daemon),
            "backlog": max(backlogs),
        }


def beside_pruning(expired=600_000):
    """With rows past their retention always at hand."""
    with rig() as made:
        conn = shop(made, "app", "NORMAL")
        outbox.fill(conn, expired, keys=KEYS, size=BODY_BYTES)
        conn.execute(LONG_AGO)
        settle(conn)
        daemon = made.start_relays(conn)[0][0].ready()
        first_id = conn.execute(FIRST_ID).get
        written = len(flat_out(conn, SECONDS))
        pruned = conn.execute(FIRST_ID).get - first_id
        assert pruned + first_id < expired, "the relay ran out of rows to prune"
        wait_until_drained(conn)
        made.check_stream(written)
        lock_ms = longest_lock_ms(daemon)
        return {"rate": written / SECONDS, "pruned": pruned / written, "lock_ms": lock_ms}


def pruning(rounds):
    return interleaved({"": beside_pruning}, rounds)[""]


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
