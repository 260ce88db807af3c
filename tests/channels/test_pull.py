"""Asking a pull consumer for messages."""

import pytest

from relay.broker.link import Unavailable
from relay.broker.pull import Puller


@pytest.fixture
def take(client):
    client.add_stream("ORDERS", ["orders.>"])
    config = {"durable_name": "billing", "ack_policy": "explicit"}
    request = {"stream_name": "ORDERS", "config": config}
    client.api("CONSUMER.DURABLE.CREATE.ORDERS.billing", request)
    client.run(client.nc.request("orders.a", b"1"))

    async def take(within_s, timeout_s):
        async with Puller(client.nc, timeout_s).listening() as puller:
            return [each.data for each in await puller.take("ORDERS", "billing", 5, within_s)]

    return lambda *arguments: client.run(take(*arguments))


def test_a_request_that_expires_as_its_message_is_found_is_no_outage(take):
    assert take(1e-9, 20) + take(0.5, 20) == [b"1"]


def test_a_consumer_that_answers_no_request_is_an_outage(take, client):
    client.api("CONSUMER.DELETE.ORDERS.billing")
    client.listen("$JS.API.CONSUMER.MSG.NEXT.ORDERS.billing")
    with pytest.raises(Unavailable, match="no answer"):
        take(0.01, 1.5)
