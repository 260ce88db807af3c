import pytest

from tests.capture.helpers import Relay


@pytest.fixture
def cdc(conn):
    return Relay(conn)


@pytest.fixture
def orders(conn, cdc):
    """A captured table of three rows, all of them published."""
    conn.execute("""
        CREATE TABLE orders (id INTEGER PRIMARY KEY, code TEXT, secret TEXT, total);
        INSERT INTO orders VALUES (1, 'a', 'hush', 10), (2, 'b', 'hush', 20), (3, 'c', 'hush', 30)
    """)
    cdc.add("orders", backfill=True)
    assert cdc.ops() == "rrr"


@pytest.fixture
def to_cdc(db, new_server):
    """The arguments of a relay from `db` to the stream CDC."""
    return ("--db", db, "--nats", new_server.url, "--stream", "CDC", "--subjects", "cdc.>")
