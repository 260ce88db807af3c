"""Writing to a terminal. Whatever came from a row, a broker or an argument stays text."""

import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NoReturn

import click

from relay.stderr import stderr
from relay.text import printable

_LINE_EVERY_S = 3.0

_LOGIN_IN_URL = re.compile(r"(?<=://)\S*@")


def say(line: str = "") -> None:
    click.echo(printable(line))


def say_bytes(data: bytes) -> None:
    """Exactly these bytes, except that a terminal gets its control characters spelled out."""
    if not sys.stdout.isatty():
        click.echo(data, nl=False)
        return
    for line in data.splitlines():
        say(line.decode(errors="backslashreplace"))


def hint(line: str) -> None:
    """Something for the person at the terminal, which is no part of the result."""
    stderr.write(printable(line))


def fail(message: str, status: int) -> NoReturn:
    hint(f"relay: {_LOGIN_IN_URL.sub('***@', message)}")
    sys.exit(status)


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


@contextmanager
def progress(doing: str, expected: int | None = None) -> Iterator[Callable[[int], None]]:
    """Gives the function to call with each amount done."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress

        columns = ("{task.description}", BarColumn(), MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(doing, total=expected)
            yield lambda amount: bar.advance(task, amount)
        return
    done, hinted_at_s = 0, time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, hinted_at_s
        done += amount
        if time.monotonic() - hinted_at_s >= _LINE_EVERY_S:
            hinted_at_s = time.monotonic()
            hint(f"{doing}: {done:,}" + (f" of {expected:,}" if expected else ""))

    yield advance
