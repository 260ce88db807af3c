"""Showing that a long command is getting on: a bar on a terminal, an occasional line elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from relay.cli.output import hint

_LINE_EVERY_S = 3.0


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
