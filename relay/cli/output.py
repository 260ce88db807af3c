"""Writing to a terminal. Whatever came from a row, a broker or an argument stays text."""

import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import NoReturn

import click

from relay.text import printable

_LOGIN_IN_URL = re.compile(r"(?<=://)\S*@")

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def say(line: str = "") -> None:
    click.echo(printable(line))


def hint(line: str) -> None:
    """Something for the person at the terminal, which is no part of the result."""
    click.echo(printable(line), err=True)


def fail(message: str, status: int) -> NoReturn:
    hint(f"relay: {_LOGIN_IN_URL.sub('***@', message)}")
    sys.exit(status)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2, allow_nan=False))


def print_fields(fields: Mapping[str, object]) -> None:
    """One line for each field that has a value."""
    shown = {name: value for name, value in fields.items() if value not in (None, "")}
    width = max(map(len, shown), default=0)
    for name, value in shown.items():
        say(f"{name:{width}}  {value}")


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns. Nothing is cut or wrapped, so that `grep` and copying work."""
    cells = [[printable("-" if value is None else str(value)) for value in row] for row in rows]
    lines = [[title.upper() for title in header], *cells]
    widths = [min(40, max(map(len, column))) for column in zip(*lines, strict=True)]
    for line in lines:
        click.echo("  ".join(map(str.ljust, line, widths)).rstrip())
