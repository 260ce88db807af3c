"""What a million rows that cannot go cost the row behind them."""

import time
from functools import partial

from tests.bench.rig import BODY_BYTES, interleaved, rig, settle
from tests.support import outbox
from tests.support.waiting import until

FILL = f"""
WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < ?)
INSERT INTO relay_outbox (subject, key, status, deliver_at_ms, body)
SELECT {{}}, zeroblob({BODY_BYTES}) FROM numbers
"""

CASES = {
    "nothing": (0, None),
    "1,000,000 delayed rows": (10**6, "'orders.a', NULL, 'pending', 1e13 + n"),
    "1,000,000 keys with no stream": (10**6, "'homeless', 'key-' || n, 'pending', NULL"),
    "1,000,000 keys with a dead row": (10**6, "'orders.a', 'key-' || n, 'dead', NULL"),
    "100,000 subjects with no stream": (10**5, "'homeless.' || n, 'key-' || n, 'pending', NULL"),
}


def run(count, columns):
    """From the start of the process until the stream has the one row that can go."""
    with rig() as made:
        conn = made.database()
        if count:
            conn.execute(FILL.format(columns), (count,))
        outbox.insert(conn)
        settle(conn)
        heard = made.client.listen("orders.>")
        started_s = time.perf_counter()
        [daemon], _ = made.start_relays(conn)
        until(lambda: heard, timeout=300, interval=0.002)
        seconds = time.perf_counter() - started_s
        until(lambda: daemon.metric("relay_messages_published_total") == 1)
        until(lambda: daemon.metric("relay_pending_messages") == outbox.count(conn, "pending"))
        made.check_stream(1)
        return {"seconds": seconds, "memory_mib": daemon.peak_memory_mib()}


def measure(rounds):
    return interleaved({name: partial(run, *case) for name, case in CASES.items()}, rounds)
