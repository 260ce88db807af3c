"""`relay channel`."""

import click


@click.group()
def channel() -> None:
    """Commands for each channel."""
