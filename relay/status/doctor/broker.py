"""Checks of the broker and its streams."""

from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterable, Iterator

from relay.broker.catalog import Catalog
from relay.broker.changes import LEAST_DUPLICATE_WINDOW_S, Advisor, Change, Refused
from relay.broker.limits import MOST_STORED_BYTES
from relay.broker.link import ApiError, Denied, Dialer, Link, Unavailable
from relay.broker.options import BrokerOptions
from relay.broker.stream import Stream
from relay.channels.consumers import list_consumers
from relay.channels.patterns import common, transformed
from relay.errors import RelayError
from relay.outbox.subjects import RESEND_PREFIX, matches
from relay.status.commands import Commands
from relay.status.doctor.findings import Finding, Level, Needs, Waiting, failure, of_problem
from relay.text import counted, some, span

_MOST_NAMED = 5
_ADD_CONSUMER = "add a consumer, or use limits retention"
_CREATE = "create one, as with `relay run --stream NAME --subjects PATTERN`"
_SEE_LOG = "see the server's log"


async def examine_broker(broker: BrokerOptions, needs: Needs, commands: Commands) -> list[Finding]:
    findings: list[Finding] = []
    try:
        async with Dialer(broker).connect() as link:
            findings.append(_check_version(link))
            catalog = Catalog(link)
            advisor = Advisor(link, catalog, broker, needs.wanted, needs.batches)
            if needs.core:
                remedy = "use a JetStream stream"
                findings.append(Finding("warn", "broker", "--core can lose messages", remedy))
            else:
                async for finding in _check_streams(advisor, needs):
                    findings.append(finding)
            findings.append(_check_sizes(advisor, needs))
            for check in needs.checks:
                findings += [of_problem(each, commands) async for each in check(link)]
    except RelayError as error:
        findings.append(failure("broker", error, _SEE_LOG))
    return findings


def _check_version(link: Link) -> Finding:
    version = "{}.{}.{}".format(*link.version)
    if link.version < (2, 9):
        return Finding("fail", "broker", f"nats-server is {version}", "upgrade to 2.9 or later")
    return Finding("ok", "broker", f"connected to {link.server.url}, nats-server {version}")


async def _check_streams(advisor: Advisor, needs: Needs) -> AsyncIterator[Finding]:
    link, catalog = advisor.link, advisor.catalog
    await catalog.refresh()
    if isinstance(catalog.doubt, Denied):
        detail = "the streams cannot be listed, so there are no batches and no loss detection"
        yield Finding("warn", "stream", detail, f"allow this user {link.api_prefix}.STREAM.LIST")
        return
    if catalog.doubt:
        yield failure("stream", catalog.doubt, _SEE_LOG)
        return
    largest: dict[str, int] = {}
    homeless: Counter[str] = Counter()
    for item in needs.waiting:
        if stream := catalog.stream_for(item.subject):
            largest[stream.name] = max(item.largest_bytes, largest.get(stream.name, 0))
        else:
            homeless[item.subject] += item.rows
    used = {*needs.streams, *largest}
    families = {item.subject: item.family for item in needs.waiting if item.subject in homeless}
    changes = list(advisor.for_subjects(used, Refused(families, needs.lost)))
    remedies = ((f"{each.cause}: {each.remedy}", each.command) for each in changes)
    remedy = next(remedies, (_CREATE, None))
    for change in (each for each in changes if each.gives_subjects_to in needs.lost):
        yield _finding("fail", change)
    for subject, rows in homeless.most_common(_MOST_NAMED):
        detail = f"no stream takes {subject}, which has {counted(rows, 'pending row')}"
        detail += _within(item for item in needs.waiting if item.subject == subject)
        yield Finding("fail", "subjects", detail, *remedy)
    if len(homeless) > _MOST_NAMED:
        yield Finding("fail", "subjects", f"nor {len(homeless) - _MOST_NAMED:,} more", _CREATE)
    if not catalog.streams and not homeless and not changes:
        yield Finding("warn", "stream", "the broker has no stream", _CREATE)
    elif catalog.streams and not homeless:
        yield Finding("ok", "subjects", "every pending row has a stream")
    subjects = needs.sent | {item.subject for item in needs.waiting}
    # Before anything has been sent, any of the streams may be the one that is meant.
    gone = {each.gives_subjects_to for each in changes} - catalog.streams.keys()
    for name in sorted((used or set(catalog.streams)) - gone):
        if not (stream := catalog.streams.get(name)):
            yield Finding("warn", "stream", f"{name} does not exist", _CREATE)
            continue
        risks = [*_risks(advisor, stream), *await _unwanted_subjects(link, stream, subjects)]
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


def _finding(level: Level, change: Change, check: str = "stream") -> Finding:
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


async def _unwanted_subjects(link: Link, stream: Stream, used: Collection[str]) -> list[Finding]:
    """An interest stream acks and discards a message whose subject no consumer's filter matches.

    A subject that the database has used fails. Any other of the stream's is a warning.
    """
    if stream.config.retention != "interest":
        return []
    has = f"{stream.name} has interest retention"
    if not stream.state.consumer_count:
        detail = f"{has} and no consumer, so it acks and discards"
        return [Finding("fail", "stream", detail, _ADD_CONSUMER)]
    try:
        consumers = await list_consumers(link, stream.name)
    except Denied:
        remedy = f"allow this user {link.api_prefix}.CONSUMER.LIST.{stream.name}"
        return [Finding("warn", "stream", f"{has}, and which subjects it keeps is unknown", remedy)]
    filters = {pattern for consumer in consumers for pattern in consumer.config.filters}

    def has_consumer(pattern: str) -> bool:
        return any(matches(each, transformed(stream, pattern) or pattern) for each in filters)

    def may_have_consumer(subject: str) -> bool:
        return any(common(each, transformed(stream, subject) or subject) for each in filters)

    if lost := [s for s in used if stream.takes(s) and not may_have_consumer(s)]:
        detail = f"{has} and no consumer for {some(sorted(lost))}, so it acks and discards those"
        return [Finding("fail", "stream", detail, _ADD_CONSUMER)]
    patterns = [s for s in stream.config.subjects if not s.startswith(RESEND_PREFIX)]
    if risky := [pattern for pattern in patterns if not has_consumer(pattern)]:
        detail = f"{has}, and discards whatever part of {some(sorted(risky))} has no consumer"
        return [Finding("warn", "stream", detail, _ADD_CONSUMER)]
    return []
