"""`make demo`: an application, the relay, a broker that goes away, and a subscriber."""

import signal
import sys
import tempfile
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import nats.errors

import relay
from relay import executions
from tests.support import outbox
from tests.support.client import Client
from tests.support.nats_server import NatsServer
from tests.support.processes import Daemon, cli
from tests.support.waiting import until


class PaymentDeclined(Exception):
    pass


def place_order(conn, number, *, declined=False, receipt=False):
    try:
        with relay.transaction(conn):
            conn.execute("INSERT INTO orders (id) VALUES (?)", (number,))
            relay.enqueue(conn, "orders.created", {"id": number}, key=f"order-{number}")
            if receipt:
                executions.create(conn, "receipts", {"order": number})
            if declined:
                raise PaymentDeclined
    except PaymentDeclined:
        say("app", f"order {number} rolled back, and its event with it")
    else:
        say("app", f"order {number} committed")


def send_receipt(lease):
    say("worker", f"sent the receipt for {lease.payload.decode()}")
    return "sent"


class Subscriber:
    """A durable consumer, which carries on where it was after the broker's restart."""

    def __init__(self, client):
        self.client = client
        self.received = []
        self.subscription = client.run(client.nc.jetstream().pull_subscribe("", "demo", "SHOP"))

    def catch_up(self, conn):
        committed = conn.execute("SELECT count(*) FROM relay_outbox").get
        until(lambda: self.client.run(self._fetch()) >= committed, timeout=30)
        until(lambda: outbox.count(conn, "pending") == 0)

    async def _fetch(self):
        with suppress(nats.errors.Error, TimeoutError):
            for message in await self.subscription.fetch(1, timeout=1):
                self.received.append(message)
                say("subscriber", f"{message.subject} {message.data.decode()[:60]}")
                await message.ack_sync()
        return len(self.received)


def say(who, what):
    print(f"  {who:11} {what}", flush=True)


def step(title):
    print(f"\n{title}", flush=True)


def main(folder, stack):
    db = folder / "shop.db"
    conn = stack.enter_context(closing(relay.connect(db)))
    relay.migrate(conn)
    conn.execute("CREATE TABLE orders (id INTEGER PRIMARY KEY)")
    server = stack.enter_context(NatsServer(folder / "nats"))
    stream = ("--stream", "SHOP", "--subjects", "orders.>,executions.>")
    daemon = stack.enter_context(Daemon(folder, "--db", db, "--nats", server.url, *stream)).ready()
    subscriber = Subscriber(stack.enter_context(Client(server.url)))

    step("1. Each order commits with its event, or neither does.")
    for number in (1, 2, 3):
        place_order(conn, number, declined=number == 2)
    subscriber.catch_up(conn)

    step("2. An execution is created with its order, and a worker does it.")
    place_order(conn, 4, receipt=True)
    executions.work(conn, "receipts", send_receipt, until_idle=True)
    subscriber.catch_up(conn)

    step("3. The broker stops. Orders still commit, and their events wait.")
    server.stop()
    for number in (5, 6, 7):
        place_order(conn, number)
    until(lambda: conn.execute("SELECT max(attempts) FROM relay_outbox").get)
    for line in filter(None, cli("status", "--db", db).stdout.splitlines()):
        say("status", line)

    step("4. The broker starts again, and the backlog drains.")
    server.start()
    subscriber.catch_up(conn)

    committed = [id_ for (id_,) in conn.execute("SELECT message_id FROM relay_outbox")]
    received = [message.headers["Nats-Msg-Id"] for message in subscriber.received]
    missing, extra = set(committed) - set(received), len(received) - len(committed)
    step(f"{len(committed)} events committed, {len(received)} received, {len(missing)} missing.")
    return 1 if missing or extra or daemon.stop() else 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with tempfile.TemporaryDirectory() as temporary, ExitStack() as processes:
        sys.exit(main(Path(temporary), processes))
