"""A proxy that makes a real server seem far away, or to sync each message to a slow disk."""

import queue
import socket
import threading
import time
from contextlib import suppress


class SlowStream:
    """Publishes on `orders.` pass at that rate, and everything else at once.

    Like a stream, it takes all that is queued, and lets nothing be answered until that is stored.
    All that the server says arrives `away_s` late.
    """

    def __init__(self, server, per_second, away_s=0.0):
        self._upstream = socket.create_connection(("127.0.0.1", server.port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._per_second = per_second
        self._away_s = away_s
        self._queued = queue.SimpleQueue()
        self._answers = queue.SimpleQueue()
        self._published = self._acked = self.most_in_flight = 0
        self._writing = threading.Lock()
        self.url = f"nats://127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self):
        _in_background(self._serve)
        _in_background(self._store)
        _in_background(self._listen)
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
                if frame.startswith(b"HPUB orders."):
                    self._published += 1
                    self.most_in_flight = max(self.most_in_flight, self._published - self._acked)
                    self._queued.put(frame)
                else:
                    self._write(frame)

    def _listen(self):
        while data := self._upstream.recv(65536):
            self._answers.put((time.monotonic() + self._away_s, data))
        self._answers.put(None)

    def _answer(self, client):
        for due_s, data in iter(self._answers.get, None):
            time.sleep(max(0, due_s - time.monotonic()))
            self._acked += data.count(b'"seq":')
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
