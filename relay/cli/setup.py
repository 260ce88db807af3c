"""`relay init` and `relay schema`."""

from pathlib import Path
from typing import Any

import click

from relay.cli.command import command, emit
from relay.cli.output import hint, say
from relay.cli.settings import with_db
from relay.db.files import initialise
from relay.db.mend import Mended, mend
from relay.db.names import second_name
from relay.db.schema import FORMAT_VERSION, schema_sql, statements
from relay.text import counted


@command("init --db app.db")
@with_db
def init(db: Path) -> None:
    """Create a database, or add the relay's tables to one.

    It turns on WAL, mends tables that a migration tool has altered, and is safe to run again.
    """
    mended: Mended = initialise(db, mend)
    if warning := second_name(db):
        hint(f"relay: warning: {warning}")
    result = {"mended": list(map(str, mended.drifts)), "resent": mended.resent}
    emit({"db": str(db), "format_version": FORMAT_VERSION, **result}, _print_init)


def _print_init(done: dict[str, Any]) -> None:
    for drift in done["mended"]:
        say(f"Mended: {drift}.")
    if done["resent"]:
        say(
            f"{counted(done['resent'], 'row')} went out under one shared message id, so the broker"
            " may have dropped them. Each goes again under an id of its own."
        )
    say(f"{done['db']} has the relay's tables (format {FORMAT_VERSION}), in WAL mode.")


@command("schema > migrations/0007_relay.sql", as_json=False)
@click.option(
    "--format",
    "format_",
    type=click.Choice(["sql", "drizzle"], case_sensitive=False),
    default="sql",
    help="drizzle marks the end of each statement, as drizzle-kit needs.",
)
def schema(format_: str) -> None:
    """Print the SQL of the relay's tables, for a migration tool."""
    if format_ == "drizzle":
        click.echo("\n--> statement-breakpoint\n".join(statements(schema_sql())))
    else:
        click.echo(schema_sql(), nl=False)
