import asyncio

import aiosqlite

from relay import aio


async def main():
    async with aiosqlite.connect("app.db", timeout=30) as conn:
        await conn.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
        await aio.migrate(conn)
        await conn.execute("CREATE TABLE IF NOT EXISTS orders (id INTEGER, total INTEGER)")
        await place_order(conn, 1, 30)  # The order and its message are committed.
        try:
            await place_order(conn, 2, 500)  # Both are rolled back.
        except ValueError as error:
            print(error)


async def place_order(conn, order_id, total):
    async with aio.transaction(conn):
        await conn.execute("INSERT INTO orders VALUES (?, ?)", (order_id, total))
        await aio.enqueue(conn, "orders.created", {"id": order_id}, key=f"order-{order_id}")
        if total > 100:
            raise ValueError("card declined")


asyncio.run(main())
