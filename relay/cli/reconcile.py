"""`relay reconcile`."""

import asyncio
from contextlib import closing
from dataclasses import replace
from itertools import chain

import apsw
import click

from relay.broker.catalog import Catalog, Stream, unix_ms
from relay.broker.link import Dialer
from relay.broker.options import BrokerOptions
from relay.broker.scan import message_ids
from relay.cli.bulk import bulk_options, confirm
from relay.cli.filters import chosen, with_selection
from relay.cli.output import print_json, say
from relay.cli.progress import progress, total_of
from relay.cli.settings import open_store, with_broker, with_store
from relay.clock import now_ms
from relay.db.transaction import transaction
from relay.errors import BrokerError
from relay.outbox import repair, streams
from relay.outbox.comparison import Comparison, StreamFacts
from relay.outbox.selection import Selection
from relay.outbox.store import Store
from relay.outbox.streams import Known, Loss
from relay.text import counted


@click.command()
@with_store
@with_broker
@with_selection(["published"], ["published"])
@bulk_options
def reconcile(
    store: Store,
    broker: BrokerOptions,
    selection: Selection,
    source_name: str | None,
    dry_run: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """Resend what the broker has lost, and only that.

    It looks for each published row's message id in its stream. A row that is missing, other than
    by the stream's own retention, becomes pending again with the same id, and the relay sends it.

    \b
    Example:
      relay reconcile --db app.db --nats nats://127.0.0.1:4222 --dry-run
    """
    conn, sources = open_store(store, to_write=not dry_run)
    sources = chosen(sources, source_name)
    selection = replace(selection, condition="stream IS NOT NULL AND resend_of IS NULL")
    losses, known = streams.losses(conn), dict(streams.known(conn))
    with closing(Comparison(losses)) as comparison:
        reading = (comparison.add_published(conn, source, selection) for source in sources)
        total_of(chain.from_iterable(reading), "Read rows")
        changed, absent = asyncio.run(_compare(broker, comparison, known))
        verdicts = comparison.verdicts()
        if verdicts["lost"] and not dry_run:
            confirm(f"Resend {counted(verdicts['lost'], 'row')}?", yes=yes)
            steps = (repair.apply(conn, s, comparison.lost(s), repair.resend) for s in sources)
            total_of(chain.from_iterable(steps), "Resend", verdicts["lost"])
    if not dry_run and selection.is_everything and source_name is None:
        _settle_losses(conn, [loss for loss in losses if loss.stream not in absent], changed)
    if as_json:
        print_json({**verdicts, "resent": 0 if dry_run else verdicts["lost"], "dry_run": dry_run})
    else:
        _print_verdicts(verdicts, dry_run, store.lock().is_held())
    if verdicts["no_stream"]:
        raise BrokerError(
            f"stream {', '.join(absent)} is gone, and none takes the subjects of"
            f" {counted(verdicts['no_stream'], 'row')}; create it, and reconcile again"
        )


async def _compare(
    broker: BrokerOptions, comparison: Comparison, known: dict[str, Known]
) -> tuple[dict[str, Known | None], list[str]]:
    """Returns how each changed stream stands now, and the names of those that are missed."""
    changed: dict[str, Known | None] = {}
    async with Dialer(broker).connect() as link:
        catalog = Catalog(link)
        await catalog.refresh()
        if catalog.doubt:
            raise catalog.doubt

        def stream_for(subject: str) -> str | None:
            return stream.name if (stream := catalog.stream_for(subject)) else None

        for gone in set(comparison.streams()) - set(catalog.streams):
            comparison.reroute(gone, stream_for)
        needed = comparison.streams()
        for stream in (catalog.streams[name] for name in needed if name in catalog.streams):
            stored = 0
            with progress("Read the stream", stream.state.messages) as advance:
                async for page in message_ids(link, stream):
                    comparison.add_stored(page)
                    stored += sum(seq <= stream.state.last_seq for seq, _ in page)
                    advance(len(page))
            before = known.get(stream.name, Known(None, 0))
            remade = stream.is_remake_of(before, link.version)
            created = before.created if before.created and not remade else stream.created
            comparison.judge(_facts(stream, created, stored))
            if remade or stream.state.last_seq < before.last_seq:
                changed[stream.name] = Known(created, stream.state.last_seq)
    changed |= dict.fromkeys(known.keys() - catalog.streams.keys() - set(needed))
    return changed, [name for name in needed if name not in catalog.streams]


def _facts(stream: Stream, created: str, stored: int) -> StreamFacts:
    max_age_ms = stream.config.max_age / 1e6
    return StreamFacts(
        stream=stream.name,
        created_at_ms=int(unix_ms(created)),
        last_seq=stream.state.last_seq,
        never_removed_any=stored == stream.state.last_seq,
        expired_before_ms=now_ms() - max_age_ms if max_age_ms else 0,
    )


def _settle_losses(
    conn: apsw.Connection, losses: list[Loss], changed: dict[str, Known | None]
) -> None:
    """End the reports of these losses, and forestall those that a daemon has not made yet."""
    with transaction(conn):
        streams.clear_losses(conn, losses)
        for name, now in changed.items():
            if now is None:
                streams.forget(conn, name)
            else:
                streams.reset(conn, name, now)


def _print_verdicts(verdicts: dict[str, int], dry_run: bool, active: bool) -> None:
    say(
        f"Of {counted(sum(verdicts.values()), 'published row')}, the broker has"
        f" {verdicts['present']:,}, removed {verdicts['removed']:,} by its own retention,"
        f" and lost {verdicts['lost']:,}."
    )
    if verdicts["lost"] and dry_run:
        say("Run it without --dry-run to resend the lost ones.")
    elif verdicts["lost"]:
        sender = "the relay is sending them" if active else "`relay run` will send them"
        say(f"The lost ones are pending again, and {sender}.")
