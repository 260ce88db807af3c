"""Checks of the broker and its streams."""

from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Literal

from relay.broker.catalog import Catalog
from relay.broker.changes import LEAST_DUPLICATE_WINDOW_S, Advisor, Change, Refused
from relay.broker.limits import MOST_STORED_BYTES
from relay.broker.link import ApiError, Denied, Dialer, Link, Unavailable
from relay.broker.options import BrokerOptions
from relay.broker.stream import Stream
from relay.errors import RelayError
from relay.status.commands import Commands
from relay.status.doctor.findings import Finding, Needs, Waiting, failure, of_problem
from relay.status.doctor.interest import unwanted_subjects
from relay.text import counted, some, span

_MOST_NAMED = 5
_SEE_LOG = "see the server's log"


async def examine_broker(broker: BrokerOptions, needs: Needs, commands: Commands) -> list[Finding]:
    findings: list[Finding] = []
    try:
        async with Dialer(broker).connect() as link:
            async for finding in _check_broker(link, broker, needs):
                findings.append(finding)
            for check in needs.checks:
                findings += [of_problem(each, commands) async for each in check(link)]
    except RelayError as error:
        findings.append(failure("broker", error, _SEE_LOG))
    return findings


async def _check_broker(link: Link, options: BrokerOptions, needs: Needs) -> AsyncIterator[Finding]:
    version = "{}.{}.{}".format(*link.version)
    if link.version < (2, 9):
        yield Finding("fail", "broker", f"nats-server is {version}", "upgrade to 2.9 or later")
    else:
        yield Finding("ok", "broker", f"connected to {link.server.url}, nats-server {version}")
    catalog = Catalog(link)
    advisor = Advisor(link, catalog, options, needs.wanted, needs.batches)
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
            yield failure("stream", catalog.doubt, _SEE_LOG)
        else:
            async for finding in _check_streams(advisor, needs):
                yield finding
    yield _check_sizes(advisor, needs)


async def _check_streams(advisor: Advisor, needs: Needs) -> AsyncIterator[Finding]:
    link, catalog = advisor.link, advisor.catalog
    largest: dict[str, int] = {}
    homeless: Counter[str] = Counter()
    used = set(needs.streams)
    for item in needs.waiting:
        if stream := catalog.stream_for(item.subject):
            used.add(stream.name)
            largest[stream.name] = max(item.largest_bytes, largest.get(stream.name, 0))
        else:
            homeless[item.subject] += item.rows
    create = "create one, as with `relay run --stream NAME --subjects PATTERN`"
    named = dict(homeless.most_common(_MOST_NAMED))
    families = {item.subject: item.family for item in needs.waiting if item.subject in homeless}
    changes = list(advisor.for_subjects(used, Refused(families, needs.lost)))
    remedy = (
        (f"{changes[0].cause}: {changes[0].remedy}", changes[0].command)
        if changes
        else (create, None)
    )
    for change in (each for each in changes if each.gives_subjects_to in needs.lost):
        yield _finding("fail", change)
    for subject, rows in named.items():
        detail = f"no stream takes {subject}, which has {counted(rows, 'pending row')}"
        detail += _within(item for item in needs.waiting if item.subject == subject)
        yield Finding("fail", "subjects", detail, *remedy)
    if len(homeless) > _MOST_NAMED:
        yield Finding("fail", "subjects", f"nor {len(homeless) - _MOST_NAMED:,} more", create)
    if not catalog.streams and not homeless and not changes:
        yield Finding("warn", "stream", "the broker has no stream", create)
    elif catalog.streams and not homeless:
        yield Finding("ok", "subjects", "every pending row has a stream")
    subjects = needs.sent | {item.subject for item in needs.waiting}
    # Before anything has been sent, any of the streams may be the one that is meant.
    gone = {each.gives_subjects_to for each in changes} - catalog.streams.keys()
    for name in sorted((used or set(catalog.streams)) - gone):
        if name not in catalog.streams:
            yield Finding("warn", "stream", f"{name} does not exist", create)
        else:
            stream = catalog.streams[name]
            risks = [*_risks(advisor, stream), *await unwanted_subjects(link, stream, subjects)]
            if name in largest and (full := advisor.for_room(stream, largest[name])):
                risks.append(_finding("fail", full))
            for finding in risks or [Finding("ok", "stream", f"{name} keeps what it acknowledges")]:
                yield finding
    for stream in advisor.streams(used):
        await catalog.learn_version(stream)
        for change in advisor.for_settings(stream):
            yield _finding("warn", change, "settings")
    is_atomic = [await catalog.syncs_atomic_batch_once(each) for each in advisor.streams(used)]
    if needs.batches and any(is_atomic):
        try:
            await link.api("INFO")
        except (Denied, ApiError, Unavailable) as error:
            detail = "the account's storage limit is unknown, so there are no atomic batches"
            way = f"allow this user {link.api_prefix}.INFO"
            yield Finding("warn", "stream", detail, way if isinstance(error, Denied) else _SEE_LOG)


def _within(waiting: Iterable[Waiting]) -> str:
    """Such as " in acme, zeta". Nothing for the one database of --db."""
    names = list(dict.fromkeys(item.database for item in waiting if item.database))
    return f" in {some(names)}" if names else ""


def _finding(level: Literal["warn", "fail"], change: Change, check: str = "stream") -> Finding:
    return Finding(level, check, change.cause, change.remedy, change.command)


def _risks(advisor: Advisor, stream: Stream) -> Iterator[Finding]:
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
    if window_s < LEAST_DUPLICATE_WINDOW_S:
        risk = "too short to drop a repeat that reading back has missed"
        detail = f"{name} has a duplicate window of {span(window_s)}, {risk}"
        remedy = "raise its duplicate_window to 2 minutes or more"
        yield Finding("warn", "stream", detail, remedy, advisor.widening_window(stream))


def _check_sizes(advisor: Advisor, needs: Needs) -> Finding:
    max_payload = advisor.link.max_payload
    for item in needs.waiting:
        stream, size = advisor.catalog.stream_for(item.subject), item.largest_bytes
        over = f"a row on {item.subject}{_within([item])} has {size:,} bytes as sent, over"
        in_files = not needs.core and (not stream or stream.config.storage != "memory")
        if in_files and size >= MOST_STORED_BYTES:
            detail = f"{over} the 32 MiB that a stream's files hold in one message"
            return Finding("fail", "sizes", detail, "shrink the row; no setting raises this limit")
        if size > max_payload:
            detail = f"{over} the server's max_payload ({max_payload:,})"
            return Finding("fail", "sizes", detail, "raise it, or shrink the row")
        fits_exactly = stream and size == stream.config.max_msg_size
        if stream and not fits_exactly and (change := advisor.for_size(stream, size)):
            detail = f"{over} the max_msg_size of {stream.name} ({stream.config.max_msg_size:,})"
            return Finding("fail", "sizes", detail, "raise it, or shrink the row", change.command)
    detail = f"pending rows fit; the server takes {max_payload:,} bytes"
    if max_payload > MOST_STORED_BYTES and not needs.core:
        detail += ", but a stream's files hold at most 32 MiB in one message"
    return Finding("ok", "sizes", detail)
