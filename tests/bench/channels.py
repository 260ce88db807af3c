"""What do channels cost the drain, and does the ledger catch up in flat memory?

    python -m tests.bench.channels [DELIVERIES [ROWS [ROUNDS]]]

Drains with and without channels take turns, so that noise reaches both alike. No service consumes
during one. For a catch-up, three services ack everything while the relay is stopped; its time
includes the relay's start.
"""

import asyncio
import json
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import relay
from relay.outbox.control import set_paused
from tests.support.client import Client
from tests.support.nats_server import NatsServer
from tests.support.outbox import fill
from tests.support.processes import Daemon, cli
from tests.support.waiting import until

CHANNELS = ("billing", "shipping", "mail")

_BODY_BYTES = 200
_PATIENCE_S = 1800
_PULL = 500

# Each case: its channels, and the relay's flags. The ledger rules batches out, so the middle one
# shows how much of the difference is theirs.
_DRAINS = {
    "no_channels": ((), ()),
    "no_channels_unbatched": ((), ("--no-batches",)),
    "three_channels": (CHANNELS, ()),
}

_ANY_PENDING = "SELECT 1 FROM relay_outbox WHERE status = 'pending' LIMIT 1"
_ANY_UNSETTLED = (
    "SELECT 1 FROM relay_deliveries WHERE status = 'created' OR status = 'error' LIMIT 1"
)


class _Scene(ExitStack):
    """A fresh server and database, with that many rows waiting."""

    def __init__(self, channels, rows):
        super().__init__()
        self._channels, self._rows = channels, rows

    def __enter__(self):
        with ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            server = stack.enter_context(NatsServer(self.folder / "nats"))
            self.client = stack.enter_context(Client(server.url))
            self.client.add_stream("ORDERS", ["orders.>"], allow_batched=True)
            self.conn = stack.enter_context(closing(relay.connect(self.folder / "app.db")))
            relay.migrate(self.conn)
            self.where = "--db", self.folder / "app.db", "--nats", server.url
            for name in self._channels:
                cli("channel", "add", name, *self.where, "--stream=ORDERS", "--filter=orders.>")
            fill(self.conn, self._rows, size=_BODY_BYTES)
            self.push(stack.pop_all())
        return self

    def run_until_none(self, query):
        """Run a relay until the query finds nothing. Gives its seconds, memory and longest lock."""
        started_s = time.perf_counter()
        with Daemon(self.folder, *self.where) as daemon:
            until(lambda: not self.conn.execute(query).get, _PATIENCE_S)
            return {
                "seconds": time.perf_counter() - started_s,
                "peak_memory_mib": daemon.peak_memory_mib(),
                "longest_write_lock_ms": daemon.metric("relay_write_lock_longest_seconds") * 1000,
            }


def _drain(channels, flags, rows):
    with _Scene(channels, rows) as scene:
        set_paused(scene.conn, True)
        daemon = scene.enter_context(Daemon(scene.folder, *scene.where, *flags)).ready()
        started_s = time.perf_counter()
        set_paused(scene.conn, False)
        until(lambda: not scene.conn.execute(_ANY_PENDING).get, _PATIENCE_S, interval=0.01)
        rate = rows / (time.perf_counter() - started_s)
        lock_ms = daemon.metric("relay_write_lock_longest_seconds") * 1000
        assert scene.client.count("ORDERS") == rows
        deliveries = scene.conn.execute("SELECT count(*) FROM relay_deliveries").get
        assert deliveries == rows * len(channels)
    return rate, lock_ms


async def _ack_all(nc, channel, count):
    inbox, arrivals = nc.new_inbox(), asyncio.Queue()
    await nc.subscribe(inbox, cb=arrivals.put)
    for done in range(0, count, _PULL):
        batch = min(_PULL, count - done)
        await nc.publish(f"$JS.API.CONSUMER.MSG.NEXT.ORDERS.{channel}", b"%d" % batch, inbox)
        for _ in range(batch):
            await nc.publish((await arrivals.get()).reply, b"+ACK")


def _catch_up(deliveries):
    rows = -(-deliveries // len(CHANNELS))
    deliveries = rows * len(CHANNELS)
    with _Scene(CHANNELS, rows) as scene:
        scene.run_until_none(_ANY_PENDING)
        for name in CHANNELS:
            scene.client.run(_ack_all(scene.client.nc, name, rows), _PATIENCE_S)
        until(lambda: scene.client.count("RELAY_EVENTS_ORDERS") == deliveries)
        event_bytes = scene.client.info("RELAY_EVENTS_ORDERS")["state"]["bytes"] / deliveries
        figures = scene.run_until_none(_ANY_UNSETTLED)
        acked = "SELECT count(*) FROM relay_deliveries WHERE status = 'acked'"
        assert scene.conn.execute(acked).get == deliveries
    return {
        "deliveries": deliveries,
        "per_second": deliveries / figures["seconds"],
        "bytes_per_event": event_bytes,
        **figures,
    }


def measure(deliveries=1_000_000, rows=50_000, rounds=5):
    """Medians of the drains, and a catch-up with that many deliveries beside one with a tenth."""
    drains = {name: [] for name in _DRAINS}
    for _ in range(rounds):
        for name, (channels, flags) in _DRAINS.items():
            drains[name].append(_drain(channels, flags, rows))
    return {
        "drain": {
            name: {
                "rows_per_second": statistics.median(rate for rate, _ in runs),
                "longest_write_lock_ms": statistics.median(lock_ms for _, lock_ms in runs),
            }
            for name, runs in drains.items()
        },
        "catch_up": [_catch_up(deliveries // 10), _catch_up(deliveries)],
    }


if __name__ == "__main__":
    print(json.dumps(measure(*map(int, sys.argv[1:])), indent=2))
