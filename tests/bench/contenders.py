"""The others. Each sends the same work, and prints its seconds.

Each runs in a process of its own, as the relay does: `python -m tests.bench.contenders NAME ...`.
"""

import asyncio
import os
import socket
import sqlite3
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import nats
from babelqueue.outbox import OutboxRelay
from txoutbox import Relay, RelayConfig
from txoutbox.adapters.sqlite import SqliteStorage

import relay
from tests.bench.rig import KEYS, SUBJECT
from tests.support.babelqueue import Store

# More in flight than this, and the server starts to drop what it cannot queue.
WIRE_WINDOW_BYTES = 2 * 1024 * 1024
WIRE_CHUNKS_IN_WINDOW = 8


def wire(url, _folder, count, size):
    """Frames encoded beforehand, written to a bare socket, one ack each."""
    frames = []
    for number in range(count):
        head = b"NATS/1.0\r\nNats-Msg-Id: %b\r\n\r\n" % os.urandom(16).hex().encode()
        line = b"HPUB %b _INBOX.w.%d %d %d\r\n" % (
            SUBJECT.encode(),
            number,
            len(head),
            len(head) + size,
        )
        frames.append(line + head + b"x" * size + b"\r\n")
    each = max(1, WIRE_WINDOW_BYTES // WIRE_CHUNKS_IN_WINDOW // len(frames[0]))
    chunks = [b"".join(frames[start : start + each]) for start in range(0, count, each)]
    address = urlsplit(url.split(",")[0])
    with socket.create_connection((address.hostname, address.port)) as server:
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server.sendall(b'CONNECT {"verbose":false,"headers":true}\r\nSUB _INBOX.w.* 1\r\nPING\r\n')
        while b"PONG" not in server.recv(65536):
            pass
        started_s, sent, acked = time.perf_counter(), 0, 0
        while acked < count:
            while sent < len(chunks) and sent - acked // each < WIRE_CHUNKS_IN_WINDOW:
                server.sendall(chunks[sent])
                sent += 1
            received = server.recv(1 << 20)
            assert received, "the server hung up"
            acked += received.count(b"}")
            if b"PING" in received:
                server.sendall(b"PONG\r\n")
        return time.perf_counter() - started_s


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
