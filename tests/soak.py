"""`make soak`: producers at work while relay and broker are killed, frozen and restarted.

It ends with an audit of the stream against the application's own table, and exits 1 if a message
was lost, invented, repeated or out of order. The seed fixes the faults and their sequence; the
machine decides which message each one meets.
"""

import argparse
import multiprocessing
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import relay
from tests.support import outbox
from tests.support.client import Client
from tests.support.nats_server import NatsServer, binaries, newest
from tests.support.processes import Daemon
from tests.support.waiting import until

KEYS = 200
PRODUCERS = 3
# The relay stays down for seconds at most, so with this window no repeat is excusable.
DUPLICATE_WINDOW_NS = 120 * 10**9


class RolledBack(Exception):
    pass


def produce(db, seed, quota):
    """Commit up to the quota. Each message is its key and that key's count, from the same table."""
    chance = random.Random(seed)
    conn = relay.connect(db, synchronous="NORMAL", busy_timeout=120)
    count = "UPDATE counts SET n = n + 1 WHERE key = ? RETURNING n"
    made = 0
    while not (quota.done and made >= quota.rows):
        if made >= quota.rows:
            time.sleep(0.01)
            continue
        size = min(quota.rows - made, chance.choice([1, 1, 5, 50, 400]))
        doomed = chance.random() < 0.05
        with suppress(RolledBack), relay.transaction(conn):
            for _ in range(size):
                key = min(chance.randrange(KEYS * 2), KEYS - 1)
                n = conn.execute(count, (key,)).get
                relay.enqueue(
                    conn, "soak.event", f"{key} {-n if doomed else n} ".ljust(100), key=key
                )
            if doomed:
                raise RolledBack
            made += size


class Quota:
    """How far each producer may go, so that the load lasts as long as the faults."""

    def __init__(self, context):
        self._rows, self._done = context.RawValue("q"), context.RawValue("b")

    rows = property(lambda self: self._rows.value)
    done = property(lambda self: self._done.value)

    def set(self, rows, done=False):
        self._rows.value = rows
        self._done.value = done


def inflict(chance, server, relays):
    """One fault, and its repair. Returns its name."""
    active = next((daemon for daemon in relays if daemon.metric("relay_active")), relays[0])
    name, victim = chance.choice([("relay", active), ("broker", server)])
    fault = chance.choice(["kill", "kill", "stop", "freeze"])
    time.sleep(chance.random() * 0.2)
    getattr(victim, fault)()
    time.sleep(chance.choice([0, 0.1, 0.5, 2.5 if fault == "freeze" else 1]))
    victim.thaw() if fault == "freeze" else victim.start()
    return f"{name} {fault}"


def audit(client, expected):
    seen = {key: bytearray(n + 1) for key, n in expected.items()}
    highest = Counter()
    found = Counter(dict.fromkeys(("stored", "invented", "repeated", "out of order"), 0))

    def visit(message):
        key, n = map(int, message.data.split())
        found["stored"] += 1
        if not 0 < n <= expected[key]:
            found["invented"] += 1
        elif seen[key][n]:
            found["repeated"] += 1
        else:
            seen[key][n] = 1
            found["out of order"] += n < highest[key]
            highest[key] = max(n, highest[key])

    client.scan("SOAK", visit)
    return {**found, "lost": sum(marks[1:].count(0) for marks in seen.values())}


def soak(folder, messages, faults, seed, version):
    chance, db, inflicted = random.Random(seed), folder / "soak.db", Counter()
    context = multiprocessing.get_context("spawn")
    quota, each = Quota(context), -(-messages // PRODUCERS)
    with ExitStack() as stack:
        conn = stack.enter_context(closing(relay.connect(db)))
        relay.migrate(conn)
        conn.execute("CREATE TABLE counts (key INTEGER PRIMARY KEY, n)")
        conn.executemany("INSERT INTO counts VALUES (?, 0)", [(key,) for key in range(KEYS)])
        server = stack.enter_context(NatsServer(folder / "nats", version))
        client = stack.enter_context(Client(server.url))
        batched = {"allow_batched": True} if version >= (2, 14) else {}
        client.add_stream("SOAK", ["soak.>"], duplicate_window=DUPLICATE_WINDOW_NS, **batched)
        flags = ("--db", db, "--nats", server.url, "--ack-timeout", "1s", "--max-attempts", 1)
        relays = [stack.enter_context(Daemon(folder, *flags)) for _ in range(2)]
        producers = [
            context.Process(target=produce, args=(db, f"{seed}/{number}", quota), daemon=True)
            for number in range(PRODUCERS)
        ]
        for producer in producers:
            producer.start()
        for number in range(1, faults + 1):
            until(lambda: all(daemon.get("/healthz")[0] == 200 for daemon in relays))
            until(lambda: any(daemon.get("/readyz")[0] == 200 for daemon in relays))
            quota.set(each * number // faults)
            inflicted[inflict(chance, server, relays)] += 1
        quota.set(each, done=True)
        for producer in producers:
            producer.join()
            assert producer.exitcode == 0, "a producer met an error"
        until(lambda: outbox.count(conn, "pending") == 0, timeout=900, interval=0.5)
        expected = dict(conn.execute("SELECT key, n FROM counts"))
        found = {**audit(client, expected), "dead": outbox.count(conn, "dead")}
    return {"committed": sum(expected.values()), **found}, inflicted


def main():
    versions = {"{}.{}".format(*version): version for version in binaries()}
    parser = argparse.ArgumentParser(prog="make soak ARGS=", description=__doc__)
    parser.add_argument("--messages", type=int, default=60_000)
    parser.add_argument("--faults", type=int, default=20)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--nats", choices=versions, default="{}.{}".format(*newest()))
    given = parser.parse_args()
    started_s = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        chosen = (given.messages, given.faults, given.seed, versions[given.nats])
        found, inflicted = soak(Path(folder), *chosen)
    print(f"nats-server {given.nats}, seed {given.seed}, {time.monotonic() - started_s:.0f} s")
    print("faults: " + ", ".join(f"{count} {name}" for name, count in sorted(inflicted.items())))
    print("messages: " + ", ".join(f"{count:,} {name}" for name, count in found.items()))
    return int(any(count for name, count in found.items() if name not in ("committed", "stored")))


if __name__ == "__main__":
    sys.exit(main())
