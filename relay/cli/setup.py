"""`relay init` and `relay schema`."""

from pathlib import Path

import click

from relay.cli.command import command, emit
from relay.cli.settings import with_db
from relay.db.files import initialise
from relay.db.schema import FORMAT_VERSION, schema_sql


@command("init --db app.db")
@with_db
def init(db: Path) -> None:
    """Create a database, or add the relay's tables to one.

    It turns on WAL, brings older tables up to date, and is safe to run again.
    """
    initialise(db)
    emit(
        {"db": str(db), "format_version": FORMAT_VERSION},
        f"{db} has the relay's tables (format {FORMAT_VERSION}), in WAL mode.",
    )


@command("schema > migrations/0007_relay.sql", as_json=False)
def schema() -> None:
    """Print the SQL of the relay's tables, for a migration tool."""
    click.echo(schema_sql(), nl=False)
