"""Django's `flush`, which also empties the relay's tables.

No signal would do: `post_migrate` follows `migrate` too, and does not follow every flush.
"""

from typing import Any

from django.core.management.commands import flush
from django.db import connections

from relay.capture.registry import reset_all
from relay.django.apps import has_outbox
from relay.outbox.control import empty_tables
from relay.schema.schema import FORMAT_VERSION, format_version
from relay.sqlite.transaction import transaction


class Command(flush.Command):  # type: ignore[misc]
    def handle(self, **options: Any) -> None:
        connection = connections[options["database"]]
        flush_models = connection.ops.execute_sql_flush

        def flush_all(statements: list[str]) -> None:
            with transaction(connection) as db:
                # The models go first, because a trigger on their tables may add messages.
                flush_models(statements)
                # What is captured belongs to the schema. The events that go may be unsent.
                empty_tables(db, keep=["relay_captures"])
                if format_version(db) == FORMAT_VERSION:
                    reset_all(db)

        # Django calls this once the user has confirmed.
        if has_outbox(connection.alias):
            connection.ops.execute_sql_flush = flush_all
        try:
            super().handle(**options)
        finally:
            connection.ops.execute_sql_flush = flush_models
