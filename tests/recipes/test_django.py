"""Django's connection, with its default options. Its settings are global, so each has a process."""

from textwrap import dedent

import pytest

_START = """
import sqlite3
from contextlib import suppress
import pytest
from django.conf import settings
sqlite = {"ENGINE": "django.db.backends.sqlite3"}
settings.configure(
    DATABASES={"default": {**sqlite, "NAME": "app.db"}, "other": {**sqlite, "NAME": "other.db"}}
)
import django
django.setup()
from django.db import connection, connections, transaction
import relay
relay.migrate(connection)
relay.migrate(connections["other"])
"""
_END = """
print(*[body for (body,) in sqlite3.connect("app.db").execute("SELECT body FROM relay_outbox")])
"""


@pytest.fixture
def committed_by(python):
    return lambda code: python("-c", _START + dedent(code) + _END).split()


def test_a_message_outside_an_atomic_block_of_its_own_database_is_refused(committed_by):
    code = """
    with pytest.raises(relay.NotInTransaction):
        relay.enqueue(connection, "orders.created", "bare")
    with transaction.atomic(using="other"), pytest.raises(relay.NotInTransaction):
        relay.enqueue(connection, "orders.created", "elsewhere")
    relay.enqueue(connection, "orders.created", "alone", standalone=True)
    """
    assert committed_by(code) == ["alone"]


def test_the_relays_blocks_and_djangos_nest_in_each_other(committed_by):
    code = """
    with relay.transaction(connection):
        with pytest.raises(sqlite3.OperationalError, match="locked"):
            sqlite3.connect("app.db", timeout=0).execute("BEGIN IMMEDIATE")
        transaction.on_commit(lambda: print("hook"))
        with suppress(KeyError), transaction.atomic():
            relay.enqueue(connection, "orders.created", "undone")
            raise KeyError
        relay.enqueue_many(connection, [("orders.created", "first")])
    with transaction.atomic():
        with suppress(KeyError), relay.transaction(connection):
            relay.enqueue(connection, "orders.created", "undone")
            raise KeyError
        relay.enqueue(connection, "orders.created", "second")
    assert connection.transaction_mode is None
    """
    assert committed_by(code) == ["hook", "first", "second"]


def test_a_block_that_is_marked_for_rollback_takes_no_message(committed_by):
    code = """
    with transaction.atomic():
        relay.enqueue(connection, "orders.created", "undone")
        transaction.set_rollback(True)
        with pytest.raises(transaction.TransactionManagementError):
            relay.enqueue(connection, "orders.created", "too late")
    """
    assert committed_by(code) == []
