import asyncio
import os

from sqlalchemy.ext.asyncio import AsyncSession

from relay import inbox

from .database import Invoice, open_database
from .events import OrderCancelled, OrderPlaced


async def bill(session: AsyncSession, message: inbox.Received) -> None:
    if message.subject == "orders.placed":
        placed = OrderPlaced.model_validate_json(message.body)
        session.add(Invoice(order_id=placed.id, cents=int(placed.total * 100)))
    elif message.subject == "orders.cancelled":
        # Both messages have the order's id as their key, so the invoice has been made.
        cancelled = OrderCancelled.model_validate_json(message.body)
        invoice = await session.get_one(Invoice, cancelled.id)
        invoice.void = True


async def main(url: str, stream: str) -> None:
    async with open_database() as sessions:
        await inbox.consume(sessions, "billing", bill, nats=url, stream=stream, ordered=True)


if __name__ == "__main__":
    url = os.environ.get("NATS_URL", "nats://127.0.0.1:4222")
    asyncio.run(main(url, os.environ.get("SHOP_STREAM", "DEV")))
