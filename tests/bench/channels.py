"""What channels cost the drain, and whether the ledger catches up in flat memory."""

import asyncio
import time
from functools import partial

from tests.bench.drain import by_relay
from tests.bench.rig import BODY_BYTES, STREAM, interleaved, rig, wait_until_drained
from tests.support import outbox
from tests.support.waiting import until

CHANNELS = ("billing", "shipping", "mail")
PULL = 500

ANY_UNSETTLED = (
    "SELECT 1 FROM relay_deliveries WHERE status = 'created' OR status = 'error' LIMIT 1"
)


def drains(rounds):
    cases = {
        "no channels": by_relay,
        "three channels": partial(by_relay, channels=CHANNELS),
    }
    return interleaved(cases, rounds)


async def ack_all(nc, channel, count):
    inbox, arrivals = nc.new_inbox(), asyncio.Queue()
    await nc.subscribe(inbox, cb=arrivals.put)
    for done in range(0, count, PULL):
        batch = min(PULL, count - done)
        await nc.publish(f"$JS.API.CONSUMER.MSG.NEXT.{STREAM}.{channel}", b"%d" % batch, inbox)
        for _ in range(batch):
            await nc.publish((await arrivals.get()).reply, b"+ACK")


def catch_up(rows):
    """Three services ack everything while the relay is stopped, and then it starts."""
    deliveries = rows * len(CHANNELS)
    with rig() as made:
        conn = made.database(channels=CHANNELS)
        outbox.fill(conn, rows, size=BODY_BYTES)
        [daemon], _ = made.start_relays(conn)
        wait_until_drained(conn)
        daemon.stop()
        for name in CHANNELS:
            made.client.run(ack_all(made.client.nc, name, rows), 1800)
        until(lambda: made.client.count(f"RELAY_EVENTS_{STREAM}") == deliveries)
        [daemon], ready_at_s = made.start_relays(conn)
        until(lambda: not conn.execute(ANY_UNSETTLED).get, 1800)
        seconds = time.perf_counter() - ready_at_s
        acked = conn.execute("SELECT count(*) FROM relay_deliveries WHERE status = 'acked'").get
        assert acked == deliveries
        return deliveries, seconds, daemon.peak_memory_mib()
