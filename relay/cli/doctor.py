"""`relay doctor`."""

import asyncio
import sys
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

import apsw
import click

from relay.broker.catalog import Catalog, Stream
from relay.broker.link import Denied, Dialer, Link
from relay.broker.options import BrokerOptions
from relay.broker.survey import survey
from relay.channels.deliveries import count_errors
from relay.channels.model import Channel
from relay.channels.registry import channels
from relay.cli.output import json_option, print_json, say
from relay.cli.settings import open_store, settings, with_broker, with_store
from relay.db.files import beside, user_name
from relay.errors import InvalidMessage, RelayError
from relay.outbox import streams
from relay.outbox.control import is_paused
from relay.outbox.source import Source
from relay.outbox.store import Store
from relay.outbox.subjects import check_subject
from relay.text import counted, span

_DEFAULT_DUPLICATE_WINDOW_S = 120
_MOST_SUBJECTS = 10_000
_MOST_NAMED = 5

_PENDING_SUBJECTS = f"""
SELECT CAST(subject AS BLOB), count(*),
       max(coalesce(octet_length(body), 0) + coalesce(octet_length(headers), 0))
FROM ({{part}}) WHERE octet_length(subject) <= 1024 GROUP BY 1 LIMIT {_MOST_SUBJECTS}
"""


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warn", "fail"]
    check: str
    detail: str
    remedy: str | None = None


@dataclass(frozen=True)
class _Waiting:
    subject: str
    rows: int
    largest_bytes: int


@dataclass
class _Needs:
    """What the database asks of the broker."""

    core: bool
    streams: set[str]
    waiting: list[_Waiting] = field(default_factory=list)
    channels: list[Channel] = field(default_factory=list)


@click.command()
@with_store
@with_broker
@settings("stream", "core")
@json_option
def doctor(
    store: Store, broker: BrokerOptions, stream: str | None, core: bool, as_json: bool
) -> None:
    """Check the database, the broker and the streams. Exits 1 if a check fails.

    \b
    Example:
      relay doctor --db app.db --nats nats://127.0.0.1:4222
    """
    findings: list[Finding] = []
    needs = _Needs(core, {stream} if stream else set())
    try:
        conn, sources = open_store(store)
        findings += [*_check_files(store), *_check_rows(conn, store, sources)]
        needs.waiting, needs.channels = list(_waiting(conn, sources)), channels(conn)
        needs.streams |= set(streams.known(conn))
    except RelayError as error:
        findings.append(_failure("database", error))
    findings += asyncio.run(_examine_broker(broker, needs))
    failed = any(finding.level == "fail" for finding in findings)
    if as_json:
        print_json({"ok": not failed, "findings": [asdict(finding) for finding in findings]})
    else:
        for finding in findings:
            say(f"{finding.level:4}  {finding.check:9}  {finding.detail}")
            if finding.remedy:
                say(f"{'':15}  -> {finding.remedy}")
    if failed:
        sys.exit(1)


def _failure(check: str, error: RelayError) -> Finding:
    cause, _, remedy = str(error).partition("; ")
    return Finding("fail", check, cause, remedy or "see the server's log")


def _check_files(store: Store) -> Iterator[Finding]:
    yield Finding("ok", "database", f"{store.db} is in WAL mode, and this version can serve it")
    for path in filter(Path.exists, store.databases):
        owner = path.stat().st_uid
        files = [beside(path, suffix) for suffix in ("-wal", "-shm")]
        strays = [f for f in files if f.exists() and f.stat().st_uid != owner]
        for stray in strays:
            yield Finding(
                "warn" if stray.stat().st_mode & 0o022 or owner == 0 else "fail",
                "ownership",
                f"{stray} belongs to {user_name(stray.stat().st_uid)}, so the database's owner"
                " may be unable to write",
                f"chown it to {user_name(owner)}, and run every program as that user",
            )
        if not strays:
            yield Finding("ok", "ownership", f"{path} and its WAL belong to {user_name(owner)}")


def _check_rows(conn: apsw.Connection, store: Store, sources: list[Source]) -> Iterator[Finding]:
    if is_paused(conn):
        yield Finding("warn", "relay", "sending is paused", "run `relay resume`")
    elif not store.lock().is_held():
        yield Finding("warn", "relay", "no relay is running", "start `relay run`")
    else:
        yield Finding("ok", "relay", "one is running")
    if dead := sum(source.count(conn, "dead") for source in sources):
        remedy = "see `relay list --status dead`, then `relay retry` or `relay discard`"
        yield Finding("warn", "rows", counted(dead, "dead row"), remedy)
    for warning in (warning for source in sources for warning in source.warnings(conn)):
        cause, _, remedy = warning.rpartition("; ")
        yield Finding("warn", "rows", cause, remedy)
    for channel in channels(conn):
        if errors := count_errors(conn, channel.name):
            remedy = f"mend the service, then `relay delivery redo --channel {channel.name}`"
            yield Finding("warn", "channel", f"{channel.name}: {errors:,} in error", remedy)
    for loss in streams.losses(conn):
        yield Finding("fail", "stream", f"{loss.stream} has lost messages", "run `relay reconcile`")


def _waiting(conn: apsw.Connection, sources: list[Source]) -> Iterator[_Waiting]:
    for part in (part for source in sources for part in source.pending):
        for subject, rows, largest in list(conn.execute(_PENDING_SUBJECTS.replace("{part}", part))):
            try:
                text = check_subject(subject.decode(errors="surrogateescape"), resend=True)
            except InvalidMessage:
                continue
            yield _Waiting(text, rows, largest)


async def _examine_broker(options: BrokerOptions, needs: _Needs) -> list[Finding]:
    findings = []
    try:
        async with Dialer(options).connect() as link:
            async for finding in _check_broker(link, needs):
                findings.append(finding)
    except RelayError as error:
        findings.append(_failure("broker", error))
    return findings


async def _check_broker(link: Link, needs: _Needs) -> AsyncIterator[Finding]:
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
            yield Finding("warn", "stream", detail, "allow this user $JS.API.STREAM.LIST")
        elif catalog.doubt:
            yield _failure("stream", catalog.doubt)
        else:
            for finding in _check_streams(catalog, needs.waiting, needs.streams):
                yield finding
    yield _check_sizes(link, catalog, needs.waiting)
    for stream in sorted({channel.stream for channel in needs.channels}):
        seen = await survey(link, stream, needs.channels)
        for channel in seen.channels:
            cause, _, remedy = (seen.problem(channel) or "").partition("; ")
            detail = f"{channel.name}: {cause or 'its deliveries are tracked'}"
            yield Finding("fail" if cause else "ok", "channel", detail, remedy or None)


def _check_streams(catalog: Catalog, waiting: list[_Waiting], used: set[str]) -> Iterator[Finding]:
    homeless: Counter[str] = Counter()
    for item in waiting:
        if stream := catalog.stream_for(item.subject):
            used.add(stream.name)
        else:
            homeless[item.subject] += item.rows
    create = "create one, as with `relay run --stream NAME --subjects PATTERN`"
    for subject, rows in homeless.most_common(_MOST_NAMED):
        detail = f"no stream takes {subject}, which has {counted(rows, 'pending row')}"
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
            sound = Finding("ok", "stream", f"{name} keeps what it acknowledges")
            yield from list(_risks(catalog.streams[name])) or [sound]


def _risks(stream: Stream) -> Iterator[Finding]:
    config, name = stream.config, stream.name
    window_s = config.duplicate_window / 1e9
    if config.storage == "memory":
        detail = f"{name} is stored in memory, and a restart loses its messages"
        yield Finding("fail", "stream", detail, "make it again with file storage")
    if config.retention == "interest" and not stream.state.consumer_count:
        detail = f"{name} has interest retention and no consumer, so it acks and discards"
        yield Finding("fail", "stream", detail, "add a consumer, or use limits retention")
    if config.no_ack or config.sealed:
        detail = f"{name} is sealed" if config.sealed else f"{name} sends no acks"
        yield Finding("fail", "stream", detail, "give its subjects to an ordinary stream")
    if config.persist_mode == "async":
        detail = f"{name} acks before it writes (persist_mode async)"
        yield Finding("warn", "stream", detail, "make it again with the default persist_mode")
    if window_s < _DEFAULT_DUPLICATE_WINDOW_S:
        detail = f"{name} has a duplicate window of {span(window_s)}, so a restart can repeat rows"
        yield Finding("warn", "stream", detail, "raise its duplicate_window to 2 minutes or more")


def _check_sizes(link: Link, catalog: Catalog, waiting: list[_Waiting]) -> Finding:
    for item in waiting:
        stream = catalog.stream_for(item.subject)
        limits = {"the server's max_payload": link.max_payload}
        if stream and stream.config.max_msg_size > 0:
            limits[f"the max_msg_size of {stream.name}"] = stream.config.max_msg_size
        for name, limit in limits.items():
            if item.largest_bytes >= limit:
                detail = f"a row on {item.subject} has {item.largest_bytes:,} bytes, over {name}"
                return Finding(
                    "fail", "sizes", f"{detail} ({limit:,})", "raise it, or shrink the row"
                )
    return Finding("ok", "sizes", f"pending rows fit; the server takes {link.max_payload:,} bytes")
