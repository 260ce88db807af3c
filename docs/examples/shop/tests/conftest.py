from pathlib import Path

import pytest
from alembic import command
from alembic.config import Config
from httpx import ASGITransport, AsyncClient
from shop.api import app, new_session
from shop.database import open_database


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def alembic_config():
    return Config(Path(__file__).parents[1] / "alembic.ini")


@pytest.fixture
def db(tmp_path, monkeypatch, alembic_config):
    path = tmp_path / "shop.db"
    monkeypatch.setenv("SHOP_DB", str(path))
    command.upgrade(alembic_config, "head")
    return path


@pytest.fixture
async def sessions(db):
    async with open_database() as sessions:
        yield sessions


@pytest.fixture
async def client(sessions, monkeypatch):
    async def session_for_tests():
        async with sessions() as session:
            yield session

    monkeypatch.setitem(app.dependency_overrides, new_session, session_for_tests)
    async with AsyncClient(transport=ASGITransport(app), base_url="http://shop") as client:
        yield client
