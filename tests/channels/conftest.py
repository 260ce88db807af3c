import pytest

from tests.channels.helpers import STREAM, Site
from tests.support.nats_server import require


@pytest.fixture
def make_site(tmp_path, cleanup, start_relay):
    return lambda name, url: Site(tmp_path / f"{name}.db", url, cleanup, start_relay)


@pytest.fixture
def broker(new_client):
    """A client of the newest server, which has the stream."""
    require((2, 10))
    new_client.add_stream(STREAM, ["orders.>"], allow_batched=True)
    return new_client


@pytest.fixture
def site(make_site, new_server, broker):
    return make_site("shop", new_server.url)


@pytest.fixture
def other_site(make_site, new_server, broker):
    return make_site("other", new_server.url)
