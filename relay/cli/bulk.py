"""What the commands that change many rows have in common."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import click

from relay.cli.output import json_option, print_json, say
from relay.text import printable

Command = Callable[..., Any]


def stacked(decorators: Sequence[Callable[[Command], Command]], command: Command) -> Command:
    """As if they were written above it, in this order."""
    for decorator in reversed(decorators):
        command = decorator(command)
    return command


def bulk_options(command: Command) -> Command:
    dry_run = click.option("--dry-run", is_flag=True, help="Say what would change, and stop.")
    yes = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
    return stacked([dry_run, yes, json_option], command)


def require_filter(is_everything: bool, hint: str) -> None:
    if is_everything and not click.get_current_context().params["status"]:
        raise click.UsageError(f"say which {hint}")


def confirm(question: str, *, yes: bool) -> None:
    """Ask on a terminal, and go ahead without one."""
    if not yes and sys.stdin.isatty():
        click.confirm(printable(question), abort=True, err=True)


def report(do: str, done: str, total: int, in_words: str, dry_run: bool, as_json: bool) -> None:
    if as_json:
        print_json({done: total, "dry_run": dry_run})
    else:
        say(f"{f'Would {do.lower()}' if dry_run else done.capitalize()} {in_words}.")
