"""The flags that pick rows."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import click

from relay.cli.command import Function, require_filter, stacked
from relay.cli.values import INSTANT, PATTERN
from relay.errors import ConfigError, NotFound
from relay.outbox.selection import Selection, as_row_id
from relay.outbox.source import Outbox

source_option = click.option(
    "--source", "source_name", metavar="NAME", help="Only this source, where there are several."
)


def with_selection(
    statuses: Sequence[str], default: Sequence[str], *, needs_filter: bool = False
) -> Callable[[Function], Function]:
    """Add the filters to a command, which gets them as `selection` and `source_name`."""
    options = [
        click.option("--id", "ids", multiple=True, metavar="ID", help="A row id or a message id."),
        click.option("--message", multiple=True, metavar="ID", help="A message id, even a number."),
        click.option("--subject", type=PATTERN, help="A subject, or a pattern with * and >."),
        click.option("--key", help="An ordering key."),
        click.option("--since", type=INSTANT, help="Created since: 2h, or 2026-01-31T09:00."),
        click.option("--older-than", type=INSTANT, help="Created before, written likewise."),
        click.option("--status", multiple=True, type=click.Choice(statuses), help="Only these."),
        source_option,
    ]

    def add(command: Function) -> Function:
        @wraps(command)
        def gathered(ids: tuple[str, ...], status: tuple[str, ...], **others: Any) -> Any:
            row_ids = {text: as_row_id(text) for text in ids}
            selection = Selection(
                statuses=tuple(dict.fromkeys(status)) or default,
                ids=tuple(id_ for id_ in row_ids.values() if id_ is not None),
                message_ids=(
                    *(text for text in ids if row_ids[text] is None),
                    *others.pop("message"),
                ),
                subject=others.pop("subject"),
                key=others.pop("key"),
                since_ms=others.pop("since"),
                before_ms=others.pop("older_than"),
            )
            which = "rows, with --id, --subject, --key, --since or --status"
            require_filter(needs_filter and selection.is_everything, which)
            return command(selection=selection, **others)

        return stacked(options, gathered)

    return add


def chosen(sources: list[Outbox], name: str | None) -> list[Outbox]:
    found = [source for source in sources if name in (None, source.name)]
    if not found:
        names = ", ".join(source.name for source in sources)
        raise NotFound(f"there is no source {name!r}; choose from {names}")
    for source in found:
        # It shows no rows, which a command would take for the truth.
        if source.stopped:
            others = " (--source names another)" if len(found) > 1 else ""
            raise ConfigError(f"source {source.name} is stopped{others}: {source.stopped}")
    return found
