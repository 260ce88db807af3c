"""Checks of the broker, its streams and the channels."""

from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass, field

from relay.broker.catalog import Catalog, Stream
from relay.broker.link import Denied, Link
from relay.broker.scan import stored_ids
from relay.channels.consumers import expiry_of_consumers
from relay.channels.inspection import inspect_stream
from relay.channels.model import Channel
from relay.doctor.database import Waiting
from relay.doctor.findings import Finding, failure
from relay.doctor.interest import unwanted_subjects
from relay.text import counted, span

_DEFAULT_DUPLICATE_WINDOW_S = 120
_MOST_NAMED = 5


@dataclass
class Needs:
    """What the database asks of the broker."""

    core: bool
    streams: set[str]
    waiting: list[Waiting] = field(default_factory=list)
    channels: list[Channel] = field(default_factory=list)
    #: The subjects of the rows that were published last.
    sent: set[str] = field(default_factory=set)


async def check_broker(link: Link, needs: Needs) -> AsyncIterator[Finding]:
    version = "{}.{}.{}".format(*link.version)
    if link.version < (2, 9):
        yield Finding("fail", "broker", f"nats-server is {version}", "upgrade to 2.9 or later")
    else:
        yield Finding("ok", "broker", f"connected to {link.server.url}, nats-server {version}")
    catalog = Catalog(link)
    if needs.core:
        yield Finding("warn", "broker", "--core can lose messages", "use a JetStream stream")
    else:
        await catalog.refresh()
        if isinstance(catalog.doubt, Denied):
            detail = "the streams cannot be listed, so there are no batches and no loss detection"
            yield Finding(
                "warn", "stream", detail, f"allow this user {link.api_prefix}.STREAM.LIST"
            )
        elif catalog.doubt:
            yield failure("stream", catalog.doubt)
        else:
            async for finding in _check_streams(link, catalog, needs):
                yield finding
    yield _check_sizes(link, catalog, needs.waiting)
    for stream in sorted({channel.stream for channel in needs.channels}):
        seen = await inspect_stream(link, stream, needs.channels)
        for channel in seen.channels:
            cause, _, remedy = (seen.problem(channel) or "").partition("; ")
            detail = f"{channel.name}: {cause or 'its deliveries are tracked'}"
            yield Finding("fail" if cause else "ok", "channel", detail, remedy or None)
        if seen.stream:
            async for finding in _channel_risks(link, seen.stream):
                yield finding


async def _channel_risks(link: Link, stream: Stream) -> AsyncIterator[Finding]:
    if expiry := expiry_of_consumers(stream):
        yield Finding("warn", "channel", *expiry.split("; ", 1))
    try:
        await stored_ids(link, stream.name, [1])
    except Denied:
        detail = f"{stream.name} cannot be read, so an ack after a restore may be another's"
        remedy = f"allow this user {link.api_prefix}.STREAM.MSG.GET.{stream.name}"
        yield Finding("warn", "channel", detail, remedy)


async def _check_streams(link: Link, catalog: Catalog, needs: Needs) -> AsyncIterator[Finding]:
    homeless: Counter[str] = Counter()
    used = set(needs.streams)
    for item in needs.waiting:
        if stream := catalog.stream_for(item.subject):
            used.add(stream.name)
        else:
            homeless[item.subject] += item.rows
    create = "create one, as with `relay run --stream NAME --subjects PATTERN`"
    for subject, rows in homeless.most_common(_MOST_NAMED):
        detail = f"no stream takes {subject}, which has {counted(rows, 'pending row')}"
        detail += _within(item for item in needs.waiting if item.subject == subject)
        yield Finding("fail", "subjects", detail, create)
    if len(homeless) > _MOST_NAMED:
        yield Finding("fail", "subjects", f"nor {len(homeless) - _MOST_NAMED:,} more", create)
    if not catalog.streams and not homeless:
        yield Finding("warn", "stream", "the broker has no stream", create)
    elif not homeless:
        yield Finding("ok", "subjects", "every pending row has a stream")
    # Before anything has been sent, any of the streams may be the one that is meant.
    for name in sorted(used or catalog.streams):
        if name not in catalog.streams:
            yield Finding("warn", "stream", f"{name} does not exist", create)
        else:
            stream, subjects = (
                catalog.streams[name],
                needs.sent | {w.subject for w in needs.waiting},
            )
            risks = [*_risks(stream), *await unwanted_subjects(link, stream, subjects)]
            for finding in risks or [Finding("ok", "stream", f"{name} keeps what it acknowledges")]:
                yield finding


def _within(waiting: Iterable[Waiting]) -> str:
    """Such as " in acme, zeta". Nothing for the one database of --db."""
    names = list(dict.fromkeys(item.database for item in waiting if item.database))
    more = f" and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED)
    return f" in {', '.join(names[:_MOST_NAMED])}{more}" if names else ""


def _risks(stream: Stream) -> Iterator[Finding]:
    config, name = stream.config, stream.name
    window_s = config.duplicate_window / 1e9
    if config.storage == "memory":
        detail = f"{name} is stored in memory, and a restart loses its messages"
        yield Finding("fail", "stream", detail, "make it again with file storage")
    if config.no_ack or config.sealed:
        detail = f"{name} is sealed" if config.sealed else f"{name} sends no acks"
        yield Finding("fail", "stream", detail, "give its subjects to an ordinary stream")
    if config.persist_mode == "async":
        detail = f"{name} acks before it writes (persist_mode async)"
        yield Finding("warn", "stream", detail, "make it again with the default persist_mode")
    if window_s < _DEFAULT_DUPLICATE_WINDOW_S:
        detail = f"{name} has a duplicate window of {span(window_s)}, so a restart can repeat rows"
        yield Finding("warn", "stream", detail, "raise its duplicate_window to 2 minutes or more")


def _check_sizes(link: Link, catalog: Catalog, waiting: list[Waiting]) -> Finding:
    for item in waiting:
        stream = catalog.stream_for(item.subject)
        limits = {"the server's max_payload": link.max_payload}
        if stream and stream.config.max_msg_size > 0:
            limits[f"the max_msg_size of {stream.name}"] = stream.config.max_msg_size
        for name, limit in limits.items():
            if item.largest_bytes >= limit:
                row = f"a row on {item.subject}{_within([item])}"
                detail = f"{row} has {item.largest_bytes:,} bytes, over {name}"
                return Finding(
                    "fail", "sizes", f"{detail} ({limit:,})", "raise it, or shrink the row"
                )
    return Finding("ok", "sizes", f"pending rows fit; the server takes {link.max_payload:,} bytes")
