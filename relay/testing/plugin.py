"""The `live_relay` fixture. A project asks for it with `pytest_plugins = ["relay.testing.plugin"]`.

It is no entry point, so that it costs nothing to the test runs of a project that does not.
The relay is a process of its own, because the test's process may use another SQLite library.
"""

import asyncio
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from relay.broker.link import Dialer
from relay.broker.options import BrokerOptions, parse_servers
from relay.broker.pull import Puller
from relay.broker.sandbox import private_server
from relay.broker.stream_reader import StreamReader
from relay.consumer.consuming import restored
from relay.consumer.handling import Received
from relay.errors import ConfigError, RelayError

__all__ = ["LiveRelay", "live_relay"]

_RELAY = (sys.executable, "-m", "relay")
_PAGE = 500
_LOOK_EVERY_S = 0.02


@dataclass(frozen=True)
class LiveRelay:
    """Pass `url` and `stream` to the consumers under test."""

    url: str
    stream: str
    _environment: dict[str, str] = field(repr=False)
    _log: Path = field(repr=False)

    def run(self, *arguments: str) -> str:
        """Run a `relay` command on this database and broker, and return what it prints."""
        command = [*_RELAY, *arguments]
        done = subprocess.run(command, env=self._environment, capture_output=True, text=True)
        if done.returncode:
            raise RelayError(f"relay {' '.join(arguments)} failed:\n{done.stdout}{done.stderr}")
        return done.stdout

    def published(self, count: int, timeout: float = 30.0) -> list[Received]:
        """Wait until the stream has at least `count` messages, and return all that it has."""
        # A thread, because the test may be running an event loop.
        with ThreadPoolExecutor(1) as thread:
            found = thread.submit(asyncio.run, self._read(count, timeout)).result()
        if len(found) < count:
            raise AssertionError(
                f"stream {self.stream} has {len(found)} of {count} messages after {timeout:g} s;"
                f" the relay's log is:\n{self._log.read_text()}"
            )
        return found

    async def _read(self, count: int, timeout_s: float) -> list[Received]:
        found: list[Received] = []
        reached, deadline_s = 0, time.monotonic() + timeout_s
        async with (
            Dialer(BrokerOptions(parse_servers(self.url))).connect() as link,
            Puller(link.nc, link.timeout_s).listening() as puller,
        ):
            reader = StreamReader(link, puller, self.stream)
            while True:
                if page := await reader.next(reached, _PAGE):
                    reached = page[-1].metadata.sequence.stream
                    found += map(restored, page)
                elif len(found) >= count or time.monotonic() > deadline_s:
                    await reader.close()
                    return found
                else:
                    await asyncio.sleep(_LOOK_EVERY_S)


@contextmanager
def running(
    db: str | os.PathLike[str], stream: str, subjects: str, folder: Path
) -> Iterator[LiveRelay]:
    if not os.path.isfile(db):
        raise ConfigError(
            f"{db} is not a file; the relay cannot read a database in memory, so give this test"
            " one on disk"
        )
    # A developer's own settings could name a real broker or database.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("RELAY_", "NOTIFY_"))}
    log = folder / "relay.log"
    with private_server(folder, None) as url, log.open("wb") as output:
        environment |= {"RELAY_DB": os.path.abspath(db), "RELAY_NATS": url}
        live = LiveRelay(url, stream, environment, log)
        run = ("run", "--stream", stream, "--subjects", subjects, "--key-header", "--listen", "off")
        # The first run returns once the stream exists, and raises if a setting is wrong.
        live.run("init")
        live.run(*run, "--once")
        daemon = subprocess.Popen([*_RELAY, *run], env=environment, stdout=output, stderr=output)
        try:
            yield live
        finally:
            daemon.terminate()
            daemon.wait()


@pytest.fixture
def live_relay(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Callable[..., LiveRelay]]:
    """`live_relay(db, stream=, subjects=)` starts a private nats-server, and a relay to it."""
    with ExitStack() as stack:

        def start(db: str | os.PathLike[str], *, stream: str, subjects: str) -> LiveRelay:
            folder = tmp_path_factory.mktemp("relay")
            return stack.enter_context(running(db, stream, subjects, folder))

        yield start
