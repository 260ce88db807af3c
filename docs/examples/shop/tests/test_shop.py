import asyncio
from contextlib import suppress

import pytest
from alembic import command
from shop import billing

from relay import aio, testing

TEA = {"item": "tea", "total": "4.50"}
VOIDED = [{"order": 1, "cents": 450, "void": True}]


async def enqueued(sessions):
    async with sessions() as session:
        return await aio.run_sync(session, testing.messages)


def test_autogenerate_has_nothing_to_add_or_drop(db, alembic_config):
    command.check(alembic_config)


@pytest.mark.anyio
async def test_an_order_is_announced(client, sessions):
    assert (await client.post("/orders", json=TEA)).json() == {"id": 1}
    [message] = await enqueued(sessions)
    assert (message.subject, message.key) == ("orders.placed", "1")
    assert message.json() == {"id": 1, "total": "4.50"}


@pytest.mark.anyio
async def test_a_refused_request_announces_nothing(client, sessions):
    assert (await client.post("/orders/1/cancel")).status_code == 404
    assert await enqueued(sessions) == []


@pytest.mark.anyio
async def test_billing_applies_each_message_once(client, sessions):
    await client.post("/orders", json=TEA)
    await client.post("/orders/1/cancel")
    await testing.deliver_async(sessions, "billing", billing.bill, await enqueued(sessions) * 2)
    assert (await client.get("/invoices")).json() == VOIDED


@pytest.mark.anyio
async def test_an_order_is_billed_through_a_real_broker(client, db, live_relay):
    live = live_relay(db, stream="ORDERS", subjects="orders.>")
    live.run("channel", "add", "billing", "--stream=ORDERS", "--filter=orders.>", "--no-resend")
    consumer = asyncio.create_task(billing.main(live.url, live.stream))
    try:
        await client.post("/orders", json=TEA)
        await client.post("/orders/1/cancel")
        async with asyncio.timeout(30):
            while (await client.get("/invoices")).json() != VOIDED:
                await asyncio.sleep(0.05)
    finally:
        consumer.cancel()
        with suppress(asyncio.CancelledError):
            await consumer
