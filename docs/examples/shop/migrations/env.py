import asyncio

from alembic import context
from shop.database import Base, open_database

from relay.alembic import include_name


def migrate(connection):
    context.configure(
        connection=connection, target_metadata=Base.metadata, include_name=include_name
    )
    with context.begin_transaction():
        context.run_migrations()


async def main():
    async with open_database() as sessions, sessions.begin() as session:
        await (await session.connection()).run_sync(migrate)


asyncio.run(main())
