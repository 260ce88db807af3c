"""`relay delivery`."""

from typing import Any

import apsw
import click


@click.group()
def delivery() -> None:
    """Commands for each delivery."""


def deliveries_of(conn: apsw.Connection, message_id: str) -> list[dict[str, Any]]:
    """Each channel's outcome for one message, as `relay show --json` gives it."""
    return []


def print_deliveries(deliveries: list[dict[str, Any]]) -> None:
    """The end of `relay show`: nothing where there are none."""
