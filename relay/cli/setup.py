"""`relay init` and `relay schema`."""

from pathlib import Path

import click

from relay.cli.output import json_option, print_json, say
from relay.cli.settings import with_db
from relay.db.files import initialise
from relay.db.schema import FORMAT_VERSION, schema_sql


@click.command()
@with_db
@json_option
def init(db: Path, as_json: bool) -> None:
    """Create a database, or add the relay's tables to one.

    It turns on WAL, brings older tables up to date, and is safe to run again.

    \b
    Example:
      relay init --db app.db
    """
    initialise(db)
    if as_json:
        print_json({"db": str(db), "format_version": FORMAT_VERSION})
    else:
        say(f"{db} has the relay's tables (format {FORMAT_VERSION}), in WAL mode.")


@click.command()
def schema() -> None:
    """Print the SQL of the relay's tables, for a migration tool.

    \b
    Example:
      relay schema > migrations/0007_relay.sql
    """
    click.echo(schema_sql(), nl=False)
