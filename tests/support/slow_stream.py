"""A proxy that gives a real server the pace of one that syncs each message to a slow disk."""

import queue
import socket
import threading
import time
from contextlib import suppress


class SlowStream:
    """Publishes on `orders.` pass at that rate, and everything else at once.

    Like a stream, it takes all that is queued, and lets nothing be answered until that is stored.
    """

    def __init__(self, server, per_second):
        self._upstream = socket.create_connection(("127.0.0.1", server.port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._per_second = per_second
        self._queued = queue.SimpleQueue()
        self._writing = threading.Lock()
        self.url = f"nats://127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self):
        _in_background(self._serve)
        _in_background(self._store)
        return self

    def __exit__(self, *_):
        self._queued.put(b"")
        for end in (self._listener, self._upstream):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()

    def _serve(self):
        with self._listener.accept()[0] as client, client.makefile("rb") as incoming:
            _in_background(lambda: self._answer(client))
            while frame := incoming.readline():
                if frame.startswith((b"PUB ", b"HPUB ")):
                    frame += incoming.read(int(frame.split()[-1]) + 2)
                (self._queued.put if frame.startswith(b"HPUB orders.") else self._write)(frame)

    def _answer(self, client):
        while data := self._upstream.recv(65536):
            client.sendall(data)

    def _store(self):
        while frame := self._queued.get():
            group = [frame, *(self._queued.get() for _ in range(self._queued.qsize()))]
            time.sleep(len(group) / self._per_second)
            self._write(b"".join(group))

    def _write(self, data):
        with self._writing:
            self._upstream.sendall(data)


def _in_background(work):
    def until_a_socket_closes():
        with suppress(OSError):
            work()

    threading.Thread(target=until_a_socket_closes, daemon=True).start()
