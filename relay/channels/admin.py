"""Adding, editing and removing a channel: on the broker once, and then in each database.

The broker goes first, so a command that is killed halfway can be repeated.

Each database or set of databases that uses a channel leaves a mark: an idle consumer on the stream
of events. The broker makes and deletes those atomically, so the last to leave knows that it is.
"""

import asyncio
import hashlib
import json
import os
import random
import secrets
import socket
from collections.abc import Callable, Collection, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import apsw

from relay.broker.link import ApiError, Link
from relay.broker.stream import Stream, stream_info
from relay.broker.stream_reader import TOO_MANY_CONSUMERS, NoRoomForConsumer
from relay.channels import registry
from relay.channels.consumers import Consumer, consumer_info, expiry_of_consumers
from relay.channels.events import MAX_STREAM_BYTES, events_config, events_stream
from relay.channels.model import SHARED_MEMBER, Channel, Spec
from relay.channels.patterns import diversion, fit
from relay.clock import now_ms
from relay.errors import BrokerError, IllegalTransition, InvalidArgument, NotFound
from relay.files.globs import Globs
from relay.sqlite.steps import run_steps
from relay.sqlite.transaction import transaction

_FIRST_WITH_SEVERAL_FILTERS = (2, 10)
_MARK_PREFIX = "uses-"
_NO_ROOM = (10002, 10047)
_SUBJECTS_OVERLAP = 10065
_UPDATE_TRIES = 8

#: Does some work in each database, and returns its results.
InEach = Callable[[Callable[[apsw.Connection], Any]], Collection[Any]]


class Member(NamedTuple):
    name: str
    #: Those of --databases.
    patterns: tuple[str, ...] = ()


def member_of(databases: Path | Globs) -> Member:
    """The same at each try, so that one which is killed halfway leaves no stray mark."""
    if isinstance(databases, Globs):
        patterns = tuple(sorted(databases.patterns))
        return Member(SHARED_MEMBER + _digest(" ".join(patterns)), patterns)
    file = f"{socket.gethostname()} {databases.resolve()} {databases.stat().st_ino}"
    return Member(_digest(file))


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


async def add(
    link: Link, in_each: InEach, member: Member, spec: Spec, from_start: bool, events_bytes: int
) -> tuple[Spec, bool, str]:
    """Make whatever is missing, and take it from the broker again if anything fails.

    Returns the channel as the broker can have it, whether anything changed, and any warning.
    """

    def look(conn: apsw.Connection) -> Channel | None:
        # A row that is sent from now on may be the channel's.
        unsent[conn.filename] = registry.first_unsent_id(conn)
        return registry.find(conn, spec.name)

    def begin(conn: apsw.Connection) -> bool:
        if known := registry.find(conn, spec.name):
            remade = replace(known, consumer=consumer.identity)
            if remade != known:
                plan = registry.change(conn, known, remade, last_seq, consumer.created_at_ms)
                list(run_steps(conn, plan))
            return remade != known
        new = Channel(
            **spec.settings,
            member=member.name,
            consumer=consumer.identity,
            first_seq=last_seq + 1,
            began_at_ms=at_ms,
            backlog_seq=last_seq if consumer.num_pending or consumer.num_ack_pending else 0,
            untracked_id=unsent.get(conn.filename, 0),
        )
        with transaction(conn):
            registry.add(conn, new, events.created, events.state.last_seq)
        return True

    spec, unsent = await _fitted(link, spec), dict[str, int]()
    for known in filter(None, in_each(look)):
        _check_same(known, spec)
        member = member if member.patterns else Member(known.member)
    is_missing = await _matching_consumer(link, spec) is None
    stream = await _require_stream(link, spec.stream)
    async with AsyncExitStack() as undo:
        # The events are captured before there is a consumer to cause any.
        if await stream_info(link, events_stream(spec.stream)) is None:
            await _create_events_stream(link, stream, events_bytes)
            undo.push_async_callback(_quietly, _drop_events_stream_if_unused, link, spec)
        is_new = await _leave_mark(link, spec, member, undo)
        await _allow_resends(link, stream, spec, undo)
        if is_missing:
            # A work queue allows no other kind of consumer.
            from_start = from_start or stream.config.retention == "workqueue"
            await _create_channel_consumer(link, spec, from_start, undo)
        if (found := await _matching_consumer(link, spec)) is None:
            raise BrokerError(f"consumer {spec.name} was deleted meanwhile; try again")
        consumer, events = found, await _require_stream(link, events_stream(spec.stream))
        # The last sequence is read just after a time at which the consumer existed.
        at_ms, stream = now_ms(), await _require_stream(link, spec.stream)
        last_seq = stream.state.last_seq
        changes = in_each(begin)
        undo.pop_all()
    return spec, is_new or any(changes), "; ".join(expiry_of_consumers(stream) or ())


async def edit(
    link: Link, in_each: InEach, known: Sequence[Channel], changes: dict[str, Any]
) -> tuple[Spec, dict[str, int]]:
    """What `changes` leaves out stays as the consumer has it. Returns the channel and a report."""

    def follow(conn: apsw.Connection) -> None:
        if (old := registry.find(conn, spec.name)) and old.consumer == consumer.identity:
            plan = registry.change(conn, old, replace(old, **spec.settings), last_seq)
            list(run_steps(conn, plan))

    consumer = await _require_consumer(link, known)
    before = consumer.as_spec(Spec(**known[0].settings))
    spec = await _fitted(link, replace(before, **changes))
    others = await _other_marks(link, spec, {each.member for each in known})
    # A running relay follows the edit too, and may close them first.
    closed = sum(in_each(lambda conn: len(registry.unwanted(conn, spec))))
    await _update(link, spec)
    last_seq = (await _require_stream(link, spec.stream)).state.last_seq
    in_each(follow)
    changed = spec != before or any(each.settings != spec.settings for each in known)
    return spec, {"changed": changed, "closed": closed, "other_databases": len(others)}


async def other_users(link: Link, known: Sequence[Channel], members: set[str]) -> int:
    """How many other databases, or sets of them, have added the channel."""
    await _require_consumer(link, known)
    return len(await _other_marks(link, known[0], members))


async def withdraw(link: Link, known: Sequence[Channel], members: set[str], force: bool) -> bool:
    """Leave the channel, and delete it if nobody else uses it. Says whether it is deleted."""
    await _require_consumer(link, known)
    channel, events_name = known[0], events_stream(known[0].stream)
    for member in members:
        await _delete_consumer(link, events_name, _mark(channel.name, member))
    if not force and await _other_marks(link, channel, members):
        return False
    if channel.resends:
        await _set_redo_subject(link, channel, False)
    for mark in await _other_marks(link, channel, ()):
        await _delete_consumer(link, events_name, mark)
    await _drop_events_stream_if_unused(link, channel)
    # It goes last: a removal that is killed earlier can be repeated, and one that is killed later
    # has left nothing on the broker.
    await _delete_consumer(link, channel.stream, channel.name)
    return True


async def _fitted(link: Link, spec: Spec) -> Spec:
    """The channel as it would be on this broker. It changes nothing."""
    if len(spec.stream.encode()) > MAX_STREAM_BYTES:
        raise InvalidArgument(
            f"a stream with channels has a name of at most {MAX_STREAM_BYTES} bytes; use a shorter"
        )
    stream = await _require_stream(link, spec.stream)
    if _is_old(stream) and spec.resends:
        raise _too_old("resends need", "add --no-resend for a channel without them")
    spec = replace(spec, patterns=fit(spec.patterns, spec.stream, stream.config.subjects))
    if _is_old(stream) and len(spec.filters) > 1:
        raise _too_old("several patterns need", "give one --filter")
    if diverted := diversion(stream, spec):
        raise InvalidArgument("; ".join(diverted))
    return spec


def _is_old(stream: Stream) -> bool:
    return stream.server_version < _FIRST_WITH_SEVERAL_FILTERS


def _too_old(what: str, otherwise: str) -> BrokerError:
    return BrokerError(
        f"{what} nats-server 2.10 or later, and the stream is on 2.9; upgrade it, or {otherwise}"
    )


def _check_same(known: Channel, spec: Spec) -> None:
    for name, value in known.settings.items():
        if value != spec.settings[name]:
            shown = ", ".join(value) if isinstance(value, tuple) else value
            remedy = "change them with `relay channel edit`"
            if name == "stream" or value is True:
                remedy = "`relay channel remove` it first"
            raise IllegalTransition(
                f"channel {spec.name} exists with other settings ({name}: {shown});"
                f" give the same ones, or {remedy}"
            )


async def _matching_consumer(link: Link, spec: Spec) -> Consumer | None:
    consumer = await consumer_info(link, spec.stream, spec.name)
    if consumer and (difference := consumer.differs_from(spec)):
        raise BrokerError(
            f"stream {spec.stream} already has a consumer {spec.name}, with {difference};"
            " give the same settings, choose another name, or delete that consumer"
        )
    return consumer


async def _require_consumer(link: Link, known: Sequence[Channel]) -> Consumer:
    """Raise unless this broker has the very consumer that a database tracks."""
    channel = known[0]
    consumer = await consumer_info(link, channel.stream, channel.name)
    if consumer is None or consumer.identity not in {each.consumer for each in known}:
        has = "no" if consumer is None else "another"
        raise NotFound(
            f"this broker has {has} consumer {channel.name} on stream {channel.stream}; give the"
            " channel's broker with --nats or, if its consumer is gone, run `relay channel add`"
            " again, or `relay channel remove --local` to change this database alone"
        )
    return consumer


async def _update(link: Link, spec: Spec) -> None:
    """Give the channel's consumer these settings, and leave it its others."""
    stream = await _require_stream(link, spec.stream)
    config = (await link.api(f"CONSUMER.INFO.{spec.stream}.{spec.name}"))["config"]
    # nats-server 2.9 accepts both. It ignores a new limit, and may deliver nothing to a new filter.
    had = (config.get("filter_subject"),), config.get("max_deliver")
    if _is_old(stream) and had != (spec.filters, spec.max_deliver):
        what = "a change of filters or of --max-deliver needs"
        raise _too_old(what, "remove the channel and add it again")
    config = {name: value for name, value in config.items() if not name.startswith("filter_")}
    request = {"stream_name": spec.stream, "config": config | _editable(spec), "action": "update"}
    async with AsyncExitStack() as undo:
        await _allow_resends(link, stream, spec, undo)
        try:
            await link.api(f"CONSUMER.CREATE.{spec.stream}.{spec.name}", request)
        except ApiError as error:
            raise BrokerError(
                f"the broker will not change consumer {spec.name}: {error};"
                " give other settings, or remove the channel and add it again"
            ) from None
        undo.pop_all()


def _editable(spec: Spec) -> dict[str, Any]:
    filters = spec.filters
    return {
        "ack_wait": spec.ack_wait_ms * 10**6,
        "max_deliver": spec.max_deliver,
        **({"filter_subjects": filters} if len(filters) > 1 else {"filter_subject": filters[0]}),
    }


async def _require_stream(link: Link, name: str) -> Stream:
    if stream := await stream_info(link, name):
        return stream
    raise NotFound(
        f"there is no stream {name}; create it first, as `relay run --stream --subjects` does"
    )


async def _create_events_stream(
    link: Link, stream: Stream, max_bytes: int, *, with_restores: bool = True
) -> None:
    config = events_config(stream, max_bytes, with_restores=with_restores)
    try:
        await link.api(f"STREAM.CREATE.{config['name']}", config)
    except ApiError as error:
        if await stream_info(link, config["name"]):
            return None
        if error.code == _SUBJECTS_OVERLAP and with_restores:
            # Somebody keeps the broker's advisories about streams, which the ledger can do without.
            return await _create_events_stream(link, stream, max_bytes, with_restores=False)
        remedy = "check the account's limits"
        if error.code in _NO_ROOM:
            remedy = f"it reserves {max_bytes // 2**20} MiB, so give a smaller --events-mib"
        elif error.code == _SUBJECTS_OVERLAP:
            remedy = f"no other stream may capture {', '.join(config['subjects'])}"
        raise BrokerError(f"cannot create stream {config['name']}: {error}; {remedy}") from None


async def _drop_events_stream_if_unused(link: Link, spec: Spec) -> None:
    name = events_stream(spec.stream)
    if not await _marks(link, name) and await stream_info(link, name):
        await link.api(f"STREAM.DELETE.{name}")


def _mark(name: str, member: str) -> str:
    return f"{_MARK_PREFIX}{name}-{member}"


def parse_mark(mark: str) -> tuple[str, str]:
    """The channel and the member."""
    name, _, member = mark.removeprefix(_MARK_PREFIX).rpartition("-")
    return name, member


async def _leave_mark(link: Link, spec: Spec, member: Member, undo: AsyncExitStack) -> bool:
    """Says whether it had to be made."""
    mark, events_name = _mark(spec.name, member.name), events_stream(spec.stream)
    # One database of a set does not know the set's patterns.
    can_mark = member.patterns or not member.name.startswith(SHARED_MEMBER)
    if not can_mark or mark in await _marks(link, events_name):
        return False
    config = {"description": json.dumps({"databases": member.patterns})} if member.patterns else {}
    await _create_consumer(link, events_name, mark, {"deliver_policy": "new", **config}, undo)
    return True


async def _other_marks(link: Link, spec: Spec, members: Collection[str]) -> set[str]:
    """The channel's marks, but for those of these members."""
    marks = map(parse_mark, await _marks(link, events_stream(spec.stream)))
    return {_mark(name, by) for name, by in marks if name == spec.name and by not in members}


async def _marks(link: Link, events_name: str) -> list[str]:
    names: list[str] = []
    while True:
        page = await link.api_if_found(f"CONSUMER.NAMES.{events_name}", {"offset": len(names)})
        if page is None:
            return []
        names += page["consumers"] or []
        if not page["consumers"] or len(names) >= page["total"]:
            return [name for name in names if name.startswith(_MARK_PREFIX)]


async def _create_channel_consumer(
    link: Link, spec: Spec, from_start: bool, undo: AsyncExitStack
) -> None:
    config = {
        "description": f"relay channel {secrets.token_hex(8)}",
        "deliver_policy": "all" if from_start else "new",
        "sample_freq": "100%",
    }
    try:
        await _create_consumer(link, spec.stream, spec.name, config | _editable(spec), undo)
    except ApiError as error:
        # Another database may have made it meanwhile.
        if not await consumer_info(link, spec.stream, spec.name):
            raise BrokerError(
                f"cannot create consumer {spec.name}: {error}; check its filters and the limits"
            ) from None


async def _create_consumer(
    link: Link, stream: str, name: str, config: dict[str, Any], undo: AsyncExitStack
) -> None:
    config = {"durable_name": name, "ack_policy": "explicit", **config}
    request = {"stream_name": stream, "config": config, "action": "create"}
    try:
        await link.api(f"CONSUMER.CREATE.{stream}.{name}", request)
    except ApiError as error:
        raise NoRoomForConsumer(stream) if error.code == TOO_MANY_CONSUMERS else error from None
    undo.push_async_callback(_quietly, _delete_consumer, link, stream, name)


async def _delete_consumer(link: Link, stream: str, name: str) -> None:
    await link.api_if_found(f"CONSUMER.DELETE.{stream}.{name}")


async def _allow_resends(link: Link, stream: Stream, spec: Spec, undo: AsyncExitStack) -> None:
    if spec.resends and not stream.takes(spec.redo_subject):
        await _set_redo_subject(link, spec, True)
        undo.push_async_callback(_quietly, _set_redo_subject, link, spec, False)


async def _set_redo_subject(link: Link, spec: Spec, wanted: bool) -> None:
    # An update replaces the whole configuration, so one made at the same moment can undo ours.
    for _ in range(_UPDATE_TRIES):
        config = (await link.api(f"STREAM.INFO.{spec.stream}"))["config"]
        subjects = config.get("subjects", [])
        if (spec.redo_subject in subjects) == wanted:
            return
        subjects = [s for s in subjects if s != spec.redo_subject] + [spec.redo_subject] * wanted
        try:
            await link.api(f"STREAM.UPDATE.{spec.stream}", {**config, "subjects": subjects})
        except ApiError as error:
            raise BrokerError(
                f"cannot change the subjects of stream {spec.stream} for {spec.redo_subject}:"
                f" {error}; a channel with --no-resend leaves the stream as it is"
            ) from None
        await asyncio.sleep(random.uniform(0.02, 0.06))
    raise BrokerError(f"something keeps changing the subjects of stream {spec.stream}; try again")


async def _quietly(undo: Any, *arguments: object) -> None:
    """The error that caused the undoing is the one to report."""
    with suppress(BrokerError):
        await undo(*arguments)
