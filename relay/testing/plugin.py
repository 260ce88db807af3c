"""The `live_relay` fixture. A project asks for it with `pytest_plugins = ["relay.testing.plugin"]`.

It is no entry point, so that it costs nothing to the test runs of a project that does not.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack

import pytest

from relay.testing.live import LiveRelay, running

__all__ = ["LiveRelay", "live_relay"]


@pytest.fixture
def live_relay(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Callable[..., LiveRelay]]:
    """`live_relay(db, stream=, subjects=)` starts a private nats-server, and a relay to it."""
    with ExitStack() as stack:

        def start(db: str | os.PathLike[str], *, stream: str, subjects: str) -> LiveRelay:
            folder = tmp_path_factory.mktemp("relay")
            return stack.enter_context(running(db, stream, subjects, folder))

        yield start
