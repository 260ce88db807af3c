import asyncio

from sqlalchemy import event, text
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine

from relay import aio

engine = create_async_engine("sqlite+aiosqlite:///app.db", connect_args={"timeout": 30})
Session = async_sessionmaker(engine)


@event.listens_for(engine.sync_engine, "connect")
def set_up(driver_connection, _record):
    driver_connection.execute("PRAGMA journal_mode = WAL")
    driver_connection.execute("PRAGMA synchronous = FULL")


async def place_order(order_id, total):
    async with Session() as session, aio.transaction(session):
        values = {"id": order_id, "total": total}
        await session.execute(text("INSERT INTO orders VALUES (:id, :total)"), values)
        await aio.enqueue(session, "orders.created", {"id": order_id}, key=f"order-{order_id}")
        if total > 100:
            raise ValueError("card declined")


async def main():
    async with engine.begin() as conn:
        await aio.migrate(conn)
        await conn.execute(text("CREATE TABLE IF NOT EXISTS orders (id INTEGER, total INTEGER)"))
    await place_order(1, 30)  # The order and its message are committed.
    try:
        await place_order(2, 500)  # Both are rolled back.
    except ValueError as error:
        print(error)
    await engine.dispose()


asyncio.run(main())
