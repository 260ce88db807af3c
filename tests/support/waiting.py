"""Waiting on a condition, so that no test depends on how fast the machine is."""

import os
import random
import select
import socket
import time


def until(condition, timeout=60.0, interval=0.02):
    """Return the condition's first true value, or fail with its source."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            code = getattr(condition, "__code__", None)
            where = f"{code.co_filename}:{code.co_firstlineno}" if code else repr(condition)
            raise AssertionError(f"the condition at {where} was still {value!r} after {timeout} s")
        time.sleep(interval)
    return value


def until_shown(terminal, words):
    """Read a pseudo-terminal, which passes on what was written a moment later, and in pieces."""
    shown = bytearray()

    def has_words():
        while select.select([terminal], [], [], 0)[0]:
            shown.extend(os.read(terminal, 4096))
        return words in shown

    until(has_words)
    return bytes(shown)


_ports = random.SystemRandom()
_handed_out = set()


def free_port():
    """A loopback port below the range that the kernel gives to outgoing connections.

    A server that is stopped for a while can then have its port back. Test workers that run side by
    side draw from different ports.
    """
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    while True:
        port = _ports.randrange(10_000 + worker, 32_000, workers)
        if port not in _handed_out:
            with socket.socket() as probe:
                try:
                    probe.bind(("127.0.0.1", port))
                except OSError:
                    continue
            _handed_out.add(port)
            return port
