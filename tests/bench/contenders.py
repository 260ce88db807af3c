"""The others. Each sends the same work, and prints its seconds.

Each runs in a process of its own, as the relay does: `python -m tests.bench.contenders NAME ...`.
"""

import asyncio
import os
import socket
import sqlite3
import sys
import time
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import nats
from babelqueue.outbox import OutboxRelay
from mq_bridge import Route
from txoutbox import Relay, RelayConfig
from txoutbox.adapters.sqlite import SqliteStorage

import relay
from tests.bench.rig import KEYS, STREAM, SUBJECT
from tests.support.babelqueue import Store

# More in flight than this, and the server starts to drop what it cannot queue.
WIRE_WINDOW_BYTES = 2 * 1024 * 1024
WIRE_CHUNKS_IN_WINDOW = 8
ATOMIC_ROWS = 1000


def frame(size, reply=b"", headers=b""):
    head = b"NATS/1.0\r\nNats-Msg-Id: %b\r\n%b\r\n" % (os.urandom(16).hex().encode(), headers)
    line = b"HPUB %b %b%d %d\r\n" % (SUBJECT.encode(), reply, len(head), len(head) + size)
    return line + head + b"x" * size + b"\r\n"


def write_to_socket(url, chunks, acks_each, acks, in_flight):
    address = urlsplit(url.split(",")[0])
    with socket.create_connection((address.hostname, address.port)) as server:
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server.sendall(b'CONNECT {"verbose":false,"headers":true}\r\nSUB _INBOX.w.* 1\r\nPING\r\n')
        while b"PONG" not in server.recv(65536):
            pass
        started_s, sent, acked = time.perf_counter(), 0, 0
        while acked < acks:
            while sent < len(chunks) and sent - acked // acks_each < in_flight:
                server.sendall(chunks[sent])
                sent += 1
            received = server.recv(1 << 20)
            assert received, "the server hung up"
            acked += received.count(b"}")
            if b"PING" in received:
                server.sendall(b"PONG\r\n")
        return time.perf_counter() - started_s


def wire(url, _folder, count, size):
    """Frames encoded beforehand, written to a bare socket, one ack each."""
    frames = [frame(size, b"_INBOX.w.%d " % number) for number in range(count)]
    each = max(1, WIRE_WINDOW_BYTES // WIRE_CHUNKS_IN_WINDOW // len(frames[0]))
    chunks = [b"".join(frames[start : start + each]) for start in range(0, count, each)]
    return write_to_socket(url, chunks, each, count, WIRE_CHUNKS_IN_WINDOW)


def atomic(url, _folder, count, size):
    """The same in the largest atomic batches, two in flight so that the server never waits."""

    def batch(number):
        lines = b"Nats-Batch-Id: %d\r\nNats-Batch-Sequence: %%d\r\n" % number
        last = frame(size, b"_INBOX.w.1 ", lines % ATOMIC_ROWS + b"Nats-Batch-Commit: 1\r\n")
        return b"".join([frame(size, headers=lines % n) for n in range(1, ATOMIC_ROWS)]) + last

    batches = list(map(batch, range(count // ATOMIC_ROWS)))
    return write_to_socket(url, batches, 1, len(batches), 2)


async def mq_bridge(url, folder, count, size, batch_size=1000, concurrency=1):
    """It follows a table with a cursor, and needs a subject under its stream's name."""
    with closing(sqlite3.connect(folder / "mq.db")) as conn, conn:
        conn.execute("PRAGMA journal_mode = WAL")
        conn.execute("CREATE TABLE events (id INTEGER PRIMARY KEY, body TEXT)")
        conn.executemany("INSERT INTO events (body) VALUES (?)", [("x" * size,)] * count)
    os.sync()
    js = (await nats.connect(url)).jetstream()
    await js.update_stream((await js.stream_info(STREAM)).config, subjects=[f"{STREAM}.>"])
    table = {"url": f"sqlite://{folder}/mq.db", "table": "events"}
    stream = {"url": url, "stream": STREAM, "subject": f"{STREAM}.created", "deduplicate": True}
    route = Route.from_config(
        {
            "input": {"sqlx": {**table, "cursor_column": "id", "cursor_id": "bench"}},
            "output": {"nats": stream},
            "batch_size": batch_size,
            "concurrency": concurrency,
        }
    )
    route.start()
    started_s = time.perf_counter()
    while (await js.stream_info(STREAM)).state.messages < count:
        await asyncio.sleep(0.01)
    return time.perf_counter() - started_s


async def mq_bridge_tuned(*work):
    """The fastest setting that we found: eight batches at once."""
    return await mq_bridge(*work, batch_size=250, concurrency=8)


async def awaited(url, _folder, count, size):
    """A loop that awaits each `js.publish`, with no database at all."""
    js = (await nats.connect(url)).jetstream()
    started_s = time.perf_counter()
    for number in range(count):
        await js.publish(SUBJECT, b"x" * size, headers={"Nats-Msg-Id": f"{number:032}"})
    return time.perf_counter() - started_s


async def txoutbox(url, folder, count, size):
    storage = SqliteStorage(folder / "txoutbox.db")
    storage.create_schema()
    with sqlite3.connect(folder / "txoutbox.db") as conn:
        for number in range(count):
            storage.insert(conn, SUBJECT, b"x" * size, key=f"key-{number % KEYS}")
    os.sync()
    js = (await nats.connect(url)).jetstream()

    async def publish(message):
        await js.publish(
            message.topic, message.payload, headers={"Nats-Msg-Id": f"{message.id:032}"}
        )

    tuned = Relay(storage, publish, config=RelayConfig(batch_size=1000, concurrency=500))
    started_s = time.perf_counter()
    while (await tuned.run_once()).claimed:
        pass
    return time.perf_counter() - started_s


def babelqueue(url, folder, count, size):
    conn = relay.connect(folder / "babelqueue.db", synchronous="NORMAL")
    store = Store(conn)
    with relay.transaction(conn):
        for number in range(count):
            store.save(f"{number:032}".ljust(size), SUBJECT)
    loop = asyncio.new_event_loop()
    js = loop.run_until_complete(nats.connect(url)).jetstream()

    class Transport:
        def publish(self, queue, body):
            loop.run_until_complete(
                js.publish(queue, body.encode(), headers={"Nats-Msg-Id": body[:32]})
            )

    started_s = time.perf_counter()
    OutboxRelay(Transport(), store).drain()
    return time.perf_counter() - started_s


if __name__ == "__main__":
    name, url, folder, count, size = sys.argv[1:]
    seconds = globals()[name](url, Path(folder), int(count), int(size))
    print(asyncio.run(seconds) if asyncio.iscoroutine(seconds) else seconds, flush=True)
    os._exit(0)
