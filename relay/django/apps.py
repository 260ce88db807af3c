"""The app, which of a project's databases have the relay's tables, and the checks of those."""

from collections.abc import Iterable
from typing import Any

from django.apps import AppConfig
from django.core import checks
from django.db import connections, router
from django.db.models.signals import pre_migrate

from relay.schema.schema import migrate
from relay.sqlite.handle import handle


class RelayConfig(AppConfig):  # type: ignore[misc]
    name = "relay.django"
    label = "relay"

    def ready(self) -> None:
        # Before the migrations, so that one of them can enqueue a message.
        pre_migrate.connect(_add_tables, sender=self)
        checks.register(check_transaction_mode)
        checks.register(check_wal, checks.Tags.database)


def _add_tables(using: str, **_: Any) -> None:
    if has_outbox(using):
        migrate(connections[using])


def has_outbox(alias: str) -> bool:
    is_sqlite = connections[alias].vendor == "sqlite"
    return bool(is_sqlite and router.allow_migrate(alias, RelayConfig.label))


def check_wal(databases: Iterable[str] | None = None, **_: Any) -> list[Any]:
    return [
        checks.Warning(
            f"The database {alias!r} is not in WAL mode, so the relay will not serve it.",
            hint='Add "init_command": "PRAGMA journal_mode = WAL" to its OPTIONS.',
            id="relay.W001",
        )
        for alias in filter(has_outbox, databases or ())
        if not connections[alias].is_in_memory_db()
        and handle(connections[alias]).execute("PRAGMA journal_mode") != [("wal",)]
    ]


def check_transaction_mode(**_: Any) -> list[Any]:
    return [
        checks.Warning(
            f"The database {alias!r} has deferred transactions, which can fail with"
            ' "database is locked" when the relay writes.',
            hint='Add "transaction_mode": "IMMEDIATE" to its OPTIONS.',
            id="relay.W002",
        )
        for alias in filter(has_outbox, connections)
        if _transaction_mode(alias) not in ("IMMEDIATE", "EXCLUSIVE")
    ]


def _transaction_mode(alias: str) -> str:
    return str(connections[alias].settings_dict["OPTIONS"].get("transaction_mode")).upper()
