import os
import resource
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.waiting import until

STREAM = ("--stream", "ORDERS", "--subjects", "orders.>")


def stored(client, stream="ORDERS"):
    """The database's name and the body of each message, sorted."""
    found = client.messages(stream)
    return sorted((each.headers.get("Relay-Database", ""), each.data.decode()) for each in found)


def await_count(client, count, stream="ORDERS"):
    until(lambda: client.count(stream) >= count, timeout=30)
    return stored(client, stream)


def open_files(daemon):
    found = []
    for link in Path(f"/proc/{daemon.process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            found.append(os.readlink(link))
    return found


def await_closed(daemon, *paths):
    """Wait until it has had none of them open for several looks in a row."""
    names, looks = tuple(map(str, paths)), []

    def is_closed():
        looks.append(any(file.startswith(names) for file in open_files(daemon)))
        return len(looks) >= 5 and not any(looks[-5:])

    until(is_closed, timeout=30)


def failures(daemon):
    return {each["database"]: each["cause"] for each in daemon.events("cannot serve a database")}


@contextmanager
def descriptor_limit(limit):
    """For the processes that are started meanwhile, by a test that is marked `no_fork`."""
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
