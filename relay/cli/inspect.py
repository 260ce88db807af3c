"""`relay status`, `list` and `show`."""

from dataclasses import asdict
from typing import Any

import apsw
import click

from relay.channels.deliveries import count_created, count_errors
from relay.channels.registry import channels
from relay.cli.delivery import deliveries_of, print_deliveries
from relay.cli.filters import as_row_id, chosen, source_option, with_selection
from relay.cli.output import instant, json_option, note, print_fields, print_json, print_table, say
from relay.cli.settings import open_store, with_store
from relay.clock import now_ms
from relay.db.transaction import snapshot
from relay.errors import NotFound
from relay.outbox import report, streams
from relay.outbox.control import is_paused
from relay.outbox.report import Hold, RowReport
from relay.outbox.selection import Selection
from relay.outbox.source import STATUSES, Source
from relay.outbox.store import Store
from relay.text import counted, span

_AGE = "oldest_pending_age_seconds"
_MOST_WITH_ONE_ID = 20


@click.command()
@with_store
@json_option
def status(store: Store, as_json: bool) -> None:
    """Count the rows, and say what is not moving.

    \b
    Example:
      relay status --db app.db --json
    """
    conn, sources = open_store(store)
    with snapshot(conn):
        found = _status(conn, store, sources)
    if as_json:
        print_json(found)
    else:
        _print_status(found)


def _status(conn: apsw.Connection, store: Store, sources: list[Source]) -> dict[str, Any]:
    each = [report.totals(conn, source, now_ms()) for source in sources]
    combined = {name: (max if name == _AGE else sum)(t[name] for t in each) for name in each[0]}
    for source, totals in zip(sources, each, strict=True):
        totals["name"] = source.name
        if (through := source.deletable_through(conn)) is not None:
            totals["may_delete_through_id"] = through
    followed = [t["may_delete_through_id"] for t in each if "may_delete_through_id" in t]
    return {
        **combined,
        **({"may_delete_through_id": followed[0]} if len(followed) == 1 else {}),
        "active": store.lock().is_held(),
        "paused": is_paused(conn),
        "problems": [
            row
            for source in sources
            for row in report.failing(conn, source, 3)
            + report.rows(conn, source, Selection(["dead"]), 3)
        ],
        "stream_losses": [asdict(loss) for loss in streams.losses(conn)],
        "channels": [
            {
                "name": c.name,
                "created": count_created(conn, c.name),
                "errors": count_errors(conn, c.name),
            }
            for c in channels(conn)
        ],
        "sources": each,
    }


def _print_status(found: dict[str, Any]) -> None:
    state = "running" if found["active"] else "not running"
    details = [f"{found[name]:,} {name}" for name in ("failing", "delayed") if found[name]]
    if found[_AGE]:
        details.append(f"oldest due for {span(found[_AGE])}")
    print_fields(
        {
            "relay": f"{state}, paused until `relay resume`" if found["paused"] else state,
            "pending": f"{found['pending']:,}" + (f" ({', '.join(details)})" if details else ""),
            **{name: f"{found[name]:,}" for name in ("published", "dead", "discarded")},
            "held keys": f"{found['held_keys']:,}" if found["held_keys"] else None,
        }
    )
    several = sum(any(map(totals.get, STATUSES)) for totals in found["sources"]) > 1
    if several:
        say()
        print_table(
            ["source", *STATUSES], [[t["name"], *map(t.get, STATUSES)] for t in found["sources"]]
        )
    lines = [
        f"The application may delete rows of {totals['name']} up to id {through}."
        for totals in found["sources"]
        if (through := totals.get("may_delete_through_id")) is not None
    ]
    for row in found["problems"]:
        where = f" of {row['source']}" if several else ""
        what = (
            "is dead" if row["status"] == "dead" else f"failed {counted(row['attempts'], 'time')}"
        )
        lines.append(f"Row {row['id']}{where} {what}: {row['last_error']}")
    if found["dead"]:
        lines.append("Mend dead rows and `relay retry` them, or `relay discard` them.")
    for loss in found["stream_losses"]:
        what = "was made again" if loss["kind"] == "recreated" else "went backwards"
        lines.append(f"Stream {loss['stream']} {what}; run `relay reconcile`.")
    for channel in found["channels"]:
        line = f"Channel {channel['name']} has {channel['created']:,} to settle"
        errors = f", and {channel['errors']:,} in error; see `relay delivery list --status error`"
        lines.append(f"{line}{errors if channel['errors'] else ''}.")
    for line in ["", *lines] if lines else []:
        say(line)


@click.command("list")
@with_store
@with_selection(STATUSES, STATUSES)
@click.option("--limit", type=click.IntRange(1, 10**6), default=100, help="At most (default 100).")
@click.option("--newest", is_flag=True, help="The newest rows, and not the oldest.")
@json_option
def list_rows(
    store: Store,
    selection: Selection,
    source_name: str | None,
    limit: int,
    newest: bool,
    as_json: bool,
) -> None:
    """List rows by status, subject, key and age.

    \b
    Example:
      relay list --db app.db --status dead --subject 'orders.>' --since 2h
    """
    conn, sources = open_store(store)
    sources = chosen(sources, source_name)
    found = [r for s in sources for r in report.rows(conn, s, selection, limit + 1, newest=newest)]
    shown = found[-limit:] if newest else found[:limit]
    if as_json:
        print_json(shown)
    elif shown:
        columns = ["source"] * (len(sources) > 1)
        columns += ["id", "status", "created", "subject", "key", "attempts", "last_error"]
        dated = [{**row, "created": instant(row["created_at_ms"])} for row in shown]
        print_table(columns, [[row[name] for name in columns] for row in dated])
    else:
        note("No row matches.")
    if len(found) > limit:
        note(f"There are more than these {limit:,}; raise --limit, or use --newest.")


@click.command()
@click.argument("id_", metavar="ID")
@with_store
@source_option
@json_option
def show(id_: str, store: Store, source_name: str | None, as_json: bool) -> None:
    """Say where one event is, by its row id or its message id.

    \b
    Example:
      relay show 42 --db app.db
    """
    conn, sources = open_store(store)
    with snapshot(conn):
        found = _find(conn, chosen(sources, source_name), id_)
        source, row = found[0]
        row["headers"] = report.headers(conn, source, row["id"])
        row["held_by"] = _held_by(conn, store, source, row) if row["status"] == "pending" else None
        row["deliveries"] = deliveries_of(conn, row["message_id"])
    row["same_id"] = [{"source": other["source"], "id": other["id"]} for _, other in found[1:]]
    if as_json:
        print_json(row)
    else:
        _print_row(row)


def _find(
    conn: apsw.Connection, sources: list[Source], text: str
) -> list[tuple[Source, RowReport]]:
    selections = [Selection(message_ids=[text])]
    if (row_id := as_row_id(text)) is not None:
        selections.insert(0, Selection(ids=[row_id]))
    for selection in selections:
        found = [
            (s, r) for s in sources for r in report.rows(conn, s, selection, _MOST_WITH_ONE_ID)
        ]
        if found:
            return found
    if any(report.rows(conn, source, Selection(key=text), 1) for source in sources):
        raise NotFound(f"{text!r} is a key, and not an id; `relay list --key` shows its rows")
    raise NotFound(
        f"no row has the id or message id {text!r}; it was never committed, or has been pruned"
    )


def _held_by(conn: apsw.Connection, store: Store, source: Source, row: RowReport) -> dict[str, Any]:
    hold = report.hold_of(conn, source, row, now_ms())
    # What is wrong with the row or its key would still hold it with a relay at work.
    if hold is None or hold.kind == "backlog" or (hold.row and not hold.row["attempts"]):
        if is_paused(conn):
            hold = Hold("paused")
        elif not store.lock().is_held():
            hold = Hold("no_relay")
    hold = hold or Hold("next")
    other = hold.row or row
    cause = f", which failed: {other['last_error']}" if other["last_error"] else ""
    words = {
        "delayed": f"its deliver_at_ms, until {instant(row['deliver_at_ms'])}",
        "dead_row": f"dead row {other['id']} on its key; `relay retry` or `relay discard` that one",
        "key": f"row {other['id']}, earlier on its key{cause}",
        "failing": "its own failure, until its next try",
        "subject": f"row {other['id']}, on the same subject{cause}",
        "backlog": f"the backlog, led by row {other['id']}{cause}",
        "paused": "`relay pause`; run `relay resume`",
        "no_relay": "no relay is running; start `relay run`",
        "next": "nothing: it is next, or in flight",
    }
    return {"kind": hold.kind, "id": hold.row and hold.row["id"], "detail": words[hold.kind]}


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
