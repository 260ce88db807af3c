"""`relay status` and the status page beside a running relay, on a small table and a large one."""

import time
from statistics import median

from tests.bench.rig import BODY_BYTES, KEYS, SUBJECT, rig, settle
from tests.support.processes import cli

SMALL, LARGE = 1000, 1_000_000

#: The status of row `n` of `:rows`.
TABLES = {
    "published": "'published'",
    "pending": "'pending'",
    "mixed": """CASE WHEN n % 1000 = 1 THEN 'dead' WHEN n % 1000 = 2 THEN 'discarded'
                     WHEN n > :rows / 2 THEN 'pending' ELSE 'published' END""",
}

_FILL = f"""
WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < :rows)
INSERT INTO relay_outbox (status, subject, key, body)
SELECT {{status}}, '{SUBJECT}', 'key-' || (n % {KEYS}), zeroblob({BODY_BYTES}) FROM numbers
"""


def measure(table, rounds):
    """For each view, the median seconds on the small table and on the large one."""
    with rig() as made:
        conns = [made.database(f"rows-{rows}", synchronous="OFF") for rows in (SMALL, LARGE)]
        for conn, rows in zip(conns, (SMALL, LARGE), strict=True):
            conn.execute(_FILL.format(status=TABLES[table]), {"rows": rows})
            cli("pause", "--db", conn.filename)
            settle(conn)
        daemons = [daemon.ready() for daemon in made.start_relays(*conns)[0]]
        views = {
            "`relay status`": lambda n: cli("status", "--db", conns[n].filename),
            "`relay status --json`": lambda n: cli("status", "--db", conns[n].filename, "--json"),
            "the page": lambda n: daemons[n].get("/"),
        }
        found = {}
        for name, view in views.items():
            runs = [[_seconds(view, n) for n in (0, 1)] for _ in range(rounds)]
            found[name] = [median(times) for times in zip(*runs, strict=True)]
        return found


def _seconds(view, n):
    started = time.perf_counter()
    view(n)
    return time.perf_counter() - started
