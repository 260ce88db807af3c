"""`relay list` and `show`."""

from collections.abc import Sequence

import click

from relay.cli.command import command, emit, emit_list, is_set, limit_option
from relay.cli.delivery import print_deliveries
from relay.cli.filters import chosen, source_option, with_selection
from relay.cli.output import print_fields, print_table, say_bytes
from relay.cli.settings import open_store, with_store
from relay.db.transaction import snapshot
from relay.monitor.status import show_row
from relay.outbox import report
from relay.outbox.report import RowReport
from relay.outbox.selection import Selection
from relay.outbox.store import Store
from relay.outbox.view import STATUSES
from relay.text import counted, instant


@command("list --db app.db --status dead --subject 'orders.>' --since 2h", name="list")
@with_store
@with_selection(STATUSES, STATUSES)
@limit_option(10**6)
@click.option("--newest", is_flag=True, help="The newest rows, and not the oldest.")
def list_rows(
    store: Store, selection: Selection, source_name: str | None, limit: int, newest: bool
) -> None:
    """List rows by status, subject, key and age."""
    conn, sources = open_store(store)
    sources = chosen(sources, source_name)
    found = [r for s in sources for r in report.rows(conn, s, selection, limit + 1, newest=newest)]
    columns = ["source"] * (len(sources) > 1)
    columns += ["id", "status", "created", "subject", "key", "attempts", "last_error"]

    def table(shown: Sequence[RowReport]) -> None:
        dated = [{**row, "created": instant(row["created_at_ms"])} for row in shown]
        print_table(columns, [[row[name] for name in columns] for row in dated])

    emit_list(found, limit, "row", table, newest)


@command("show 42 --db app.db", "show 42 --db app.db --body > body.json")
@click.argument("id_", metavar="ID")
@with_store
@source_option
@click.option("--body", is_flag=True, help="Print the body, and nothing else.")
def show(id_: str, store: Store, source_name: str | None, body: bool) -> None:
    """Say where one event is, by its row id or its message id."""
    if body and is_set("--json"):
        raise click.UsageError("--body prints the body as it is, so it takes no --json")
    conn, sources = open_store(store)
    sources = chosen(sources, source_name)
    if not body:
        emit(show_row(conn, store, sources, id_), _print_row)
        return
    with snapshot(conn):
        source, row = report.only(report.named(conn, sources, id_))
        content = report.body(conn, source, row["id"])
    say_bytes(content)


def _print_row(row: RowReport) -> None:
    place = row["stream"]
    if place:
        place += f", sequence {row['stream_seq']}" if row["stream_seq"] else ", in a batch"
    print_fields(
        {
            "row": f"{row['id']} of {row['source']}",
            **{name.replace("_", " "): row[name] for name in ("message_id", "subject", "key")},
            "headers": row["headers"],
            "body": counted(row["body_bytes"], "byte"),
            "status": row["status"],
            "held by": row["held_by"] and row["held_by"]["detail"],
            "stream": place,
            "attempts": row["attempts"] or None,
            "last error": row["last_error"],
            "created": instant(row["created_at_ms"]),
            "deliver at": instant(row["deliver_at_ms"]),
            "failed": instant(row["failed_at_ms"]),
            "next try": instant(row["retry_at_ms"]),
            "published": instant(row["published_at_ms"]),
            "same id": ", ".join(f"row {r['id']} of {r['source']}" for r in row["same_id"]),
        }
    )
    print_deliveries(row["deliveries"])
