"""What the benchmarks share: a fresh broker, a backlog, and the real `relay run`."""

import os
import socket
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median, quantiles

import relay
from tests.support.client import Client
from tests.support.nats_server import Cluster, NatsServer
from tests.support.processes import Daemon, cli
from tests.support.waiting import until

STREAM = "ORDERS"
SUBJECT = "orders.created"
BODY_BYTES = 256
KEYS = 1000


@dataclass
class Rig:
    folder: Path
    url: str
    client: Client
    stack: ExitStack
    flags: list = field(default_factory=list)

    def database(self, name="app", synchronous="NORMAL", channels=()):
        conn = relay.connect(self.folder / f"{name}.db", synchronous=synchronous)
        relay.migrate(conn)
        for channel in channels:
            where = ("--db", conn.filename, "--nats", self.url, "--stream", STREAM)
            cli("channel", "add", channel, *where, "--filter", "orders.>")
        return self.stack.enter_context(closing(conn))

    def start_relays(self, *conns, flags=()):
        """Returns the daemons, and the moment at which the first told systemd that it was ready."""
        name = f"relay-bench-{os.getpid()}-{time.monotonic_ns()}"
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.bind("\0" + name)
            manager.settimeout(60)
            env = {"NOTIFY_SOCKET": "@" + name}
            daemons = [
                self.stack.enter_context(
                    Daemon(self.folder, "--db", conn.filename, *self.flags, *flags, env=env)
                )
                for conn in conns
            ]
            while manager.recv(4096) != b"READY=1":
                pass
        return daemons, time.perf_counter()

    def check_stream(self, expected):
        stored = self.client.count(STREAM)
        assert stored == expected, f"the stream holds {stored} messages, not {expected}"


@contextmanager
def rig(replicas=1, **server):
    """A new server or cluster, with the stream that `--stream` makes."""
    with tempfile.TemporaryDirectory() as temporary, ExitStack() as stack:
        folder = Path(temporary)
        broker = stack.enter_context(
            (Cluster if replicas > 1 else NatsServer)(folder / "n", **server)
        )
        made = Rig(folder, broker.url, stack.enter_context(Client(broker.url)), stack)
        made.flags = ["--nats", broker.url, "--stream", STREAM, "--subjects", "orders.>"]
        made.flags += ["--replicas", replicas]
        if replicas > 1:
            made.client.add_stream("PROBE", ["probe"], num_replicas=replicas)
            made.client.delete_stream("PROBE")
        cli("run", "--db", made.database("empty").filename, *made.flags, "--once")
        yield made


def settle(conn):
    """Leave no writing of the set-up's for the measurement to pay for."""
    conn.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
    os.sync()


def wait_until_drained(conn):
    some = "SELECT 1 FROM relay_outbox WHERE status = 'pending' LIMIT 1"
    until(lambda: not conn.execute(some).get, timeout=900, interval=0.01)


def interleaved(contenders, rounds):
    """Runs each contender once a round, in turn, and returns the median of each of its figures."""
    runs = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            runs[name].append(run())
    return {
        name: {figure: median(run[figure] for run in results) for figure in results[0]}
        for name, results in runs.items()
    }


def p99(values):
    return quantiles(values, n=100)[98]
