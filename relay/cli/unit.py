"""`relay unit`."""

import click


@click.command()
def unit() -> None:
    """Print a systemd unit for this installation."""
