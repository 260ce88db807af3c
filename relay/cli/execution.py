"""`relay execution`."""

import click


@click.group()
def execution() -> None:
    """Commands for each execution."""
