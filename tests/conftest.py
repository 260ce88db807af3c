import contextlib

import pytest
from hypothesis import settings

import relay
from tests.support import processes
from tests.support.client import Client
from tests.support.fork_server import ForkServer
from tests.support.nats_server import NatsServer, newest
from tests.support.processes import Daemon
from tests.support.selection import each_nats_version

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def fork_server():
    with contextlib.closing(ForkServer(processes.environment())) as server:
        yield server


@pytest.fixture(autouse=True)
def _start_relays_by_forking(request):
    """Slow tests start fresh interpreters, which shows a fault that preloaded modules hide."""
    fresh = any(map(request.node.get_closest_marker, ("slow", "no_fork")))
    processes.fork_server = None if fresh else request.getfixturevalue("fork_server")


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def db(tmp_path):
    """The path of a database with the relay's tables."""
    path = tmp_path / "app.db"
    with contextlib.closing(relay.connect(path, synchronous="OFF")) as conn:
        relay.migrate(conn)
    return path


@pytest.fixture
def conn(db):
    """The application's apsw connection. A test that uses it must not open `db` with sqlite3."""
    with contextlib.closing(relay.connect(db, synchronous="OFF")) as conn:
        yield conn


@pytest.fixture(params=each_nats_version())
def nats_version(request):
    """Runs the test once for each nats-server at hand: the older ones in `make test-slow`."""
    return request.param or newest()


@pytest.fixture
def server(tmp_path, nats_version, cleanup):
    return cleanup.enter_context(NatsServer(tmp_path / "nats", nats_version))


@pytest.fixture
def client(server, cleanup):
    return cleanup.enter_context(Client(server.url))


@pytest.fixture
def new_server(tmp_path, cleanup):
    """The newest nats-server alone."""
    return cleanup.enter_context(NatsServer(tmp_path / "nats"))


@pytest.fixture
def new_client(new_server, cleanup):
    return cleanup.enter_context(Client(new_server.url))


@pytest.fixture
def start_relay(tmp_path, cleanup):
    """Starts `relay run` with the given arguments. Its log is shown if the test fails."""

    def start(*arguments, **options):
        daemon = Daemon(tmp_path, *arguments, **options)
        cleanup.callback(lambda: print(daemon.log.read_text()[-8000:]))
        return cleanup.enter_context(daemon)

    return start


@pytest.fixture
def relay_to_orders(db, server, start_relay):
    """Starts a relay from `db` to the stream ORDERS, which it creates if it is missing."""

    def start(*more, **options):
        stream = ("--stream", "ORDERS", "--subjects", "orders.>")
        return start_relay("--db", db, "--nats", server.url, *stream, *more, **options)

    return start
