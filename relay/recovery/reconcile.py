"""Resending what the broker has lost, and only that."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain

import apsw

from relay.broker.catalog import Catalog, Stream, unix_ms
from relay.broker.link import Dialer
from relay.broker.options import BrokerOptions
from relay.broker.scan import message_ids
from relay.clock import now_ms
from relay.db.steps import Progress, run_steps, total_of
from relay.db.transaction import transaction
from relay.outbox import eras, repair, streams
from relay.outbox.eras import Era
from relay.outbox.selection import Selection
from relay.outbox.source import Repairable
from relay.outbox.streams import Known, Loss
from relay.recovery.comparison import Comparison, StreamFacts


def resend_lost(
    conn: apsw.Connection,
    sources: Sequence[Repairable],
    selection: Selection,
    broker: BrokerOptions,
    may_resend: Callable[[int], bool],
    settles: bool,
    progress: Progress,
) -> tuple[dict[str, int], list[str]]:
    """Returns how many rows had each verdict, and the streams that are gone.

    `may_resend` is asked with the number of lost rows. `settles` ends the reports of the losses.
    """
    selection = replace(selection, condition="stream IS NOT NULL AND resend_of IS NULL")
    losses, known = streams.losses(conn), dict(streams.known(conn))
    era = eras.current(conn)
    with closing(Comparison(losses)) as comparison:
        reading = (comparison.add_published(conn, source, selection) for source in sources)
        total_of(chain.from_iterable(reading), progress("Read rows", None))
        changed, absent = asyncio.run(_compare(broker, comparison, known, era, progress))
        verdicts = comparison.verdicts()
        if verdicts["lost"] and may_resend(verdicts["lost"]):
            plans = (repair.plan(s, comparison.lost(s), repair.resend) for s in sources)
            steps = run_steps(conn, chain.from_iterable(plans))
            total_of(steps, progress("Resend", verdicts["lost"]))
    if settles:
        _settle_losses(conn, [loss for loss in losses if loss.stream not in absent], changed)
    return verdicts, absent


async def _compare(
    broker: BrokerOptions,
    comparison: Comparison,
    known: dict[str, Known],
    era: Era,
    progress: Progress,
) -> tuple[dict[str, Known | None], list[str]]:
    """Returns how each changed stream stands now, and the names of those that are missed."""
    changed: dict[str, Known | None] = {}
    async with Dialer(broker).connect() as link:
        catalog = Catalog(link)
        await catalog.refresh()
        if catalog.doubt:
            raise catalog.doubt

        def stream_for(subject: str) -> str | None:
            return stream.name if (stream := catalog.stream_for(era.subject(subject))) else None

        for gone in set(comparison.streams()) - set(catalog.streams):
            comparison.reroute(gone, stream_for)
        needed = comparison.streams()
        for stream in (catalog.streams[name] for name in needed if name in catalog.streams):
            stored = 0
            with progress("Read the stream", stream.state.messages) as advance:
                async for page in message_ids(link, stream):
                    comparison.add_stored(page)
                    stored += sum(seq <= stream.state.last_seq for seq, _, _ in page)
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
    offset_ms = stream.asked_ms - unix_ms(stream.ts) if stream.ts else 0
    return StreamFacts(
        stream=stream.name,
        clock_offset_ms=offset_ms,
        created_at_ms=int(unix_ms(created) + offset_ms),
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
            streams.reset(conn, name, now)
