"""The daemon at rest, and after a kill."""

import time

from tests.bench.rig import BODY_BYTES, KEYS, interleaved, rig, wait_until_drained
from tests.support import outbox
from tests.support.waiting import until

IDLE_S = 15


def run():
    with rig() as made:
        conn = made.database()
        outbox.fill(conn, 50_000, keys=KEYS, size=BODY_BYTES)
        [daemon], _ = made.start_relays(conn)
        until(lambda: outbox.count(conn, "published"))
        daemon.kill()
        outbox.insert(conn)
        marked, killed_at_s = outbox.count(conn, "published"), time.perf_counter()
        daemon.start()
        until(lambda: outbox.count(conn, "published") > marked)
        resume_s = time.perf_counter() - killed_at_s
        wait_until_drained(conn)
        until(lambda: daemon.metric("relay_pending_messages") == 0)
        made.check_stream(50_001)
        used_s = daemon.cpu_seconds()
        time.sleep(IDLE_S)
        return {
            "resume_s": resume_s,
            "idle_percent": 100 * (daemon.cpu_seconds() - used_s) / IDLE_S,
        }


def measure(rounds):
    return interleaved({"service": run}, min(rounds, 3))["service"]
