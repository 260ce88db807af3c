"""What a channel has on the broker: its consumer, its subject, the stream of events, and marks.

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
from collections.abc import Collection
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from relay.broker.link import ApiError, Link
from relay.broker.stream import Stream, stream_info
from relay.broker.stream_reader import TOO_MANY_CONSUMERS, NoRoomForConsumer
from relay.channels.consumers import Consumer, consumer_info
from relay.channels.events import MAX_STREAM_BYTES, events_config, events_stream
from relay.channels.model import SHARED_MEMBER, Spec
from relay.channels.patterns import diversion, fit
from relay.errors import BrokerError, InvalidArgument, NotFound
from relay.files.globs import Globs

_FIRST_WITH_SEVERAL_FILTERS = (2, 10)
_MARK_PREFIX = "uses-"
_NO_ROOM = (10002, 10047)
_SUBJECTS_OVERLAP = 10065
_UPDATE_TRIES = 8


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


async def fitted(link: Link, spec: Spec) -> Spec:
    """The channel as it would be on this broker. It changes nothing."""
    if len(spec.stream.encode()) > MAX_STREAM_BYTES:
        raise InvalidArgument(
            f"a stream with channels has a name of at most {MAX_STREAM_BYTES} bytes; use a shorter"
        )
    stream = await require_stream(link, spec.stream)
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


async def matching_consumer(link: Link, spec: Spec) -> Consumer | None:
    consumer = await consumer_info(link, spec.stream, spec.name)
    if consumer and (difference := consumer.differs_from(spec)):
        raise BrokerError(
            f"stream {spec.stream} already has a consumer {spec.name}, with {difference};"
            " give the same settings, choose another name, or delete that consumer"
        )
    return consumer


async def update_consumer(link: Link, spec: Spec) -> None:
    """Give the channel's consumer these settings, and leave it its others."""
    stream = await require_stream(link, spec.stream)
    config = (await link.api(f"CONSUMER.INFO.{spec.stream}.{spec.name}"))["config"]
    # nats-server 2.9 accepts both. It ignores a new limit, and may deliver nothing to a new filter.
    had = (config.get("filter_subject"),), config.get("max_deliver")
    if _is_old(stream) and had != (spec.filters, spec.max_deliver):
        what = "a change of filters or of --max-deliver needs"
        raise _too_old(what, "remove the channel and add it again")
    config = {name: value for name, value in config.items() if not name.startswith("filter_")}
    request = {"stream_name": spec.stream, "config": config | _editable(spec), "action": "update"}
    async with AsyncExitStack() as undo:
        await allow_resends(link, stream, spec, undo)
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


async def require_stream(link: Link, name: str) -> Stream:
    if stream := await stream_info(link, name):
        return stream
    raise NotFound(
        f"there is no stream {name}; create it first, as `relay run --stream --subjects` does"
    )


async def create_events_stream(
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
            return await create_events_stream(link, stream, max_bytes, with_restores=False)
        remedy = "check the account's limits"
        if error.code in _NO_ROOM:
            remedy = f"it reserves {max_bytes // 2**20} MiB, so give a smaller --events-mib"
        elif error.code == _SUBJECTS_OVERLAP:
            remedy = f"no other stream may capture {', '.join(config['subjects'])}"
        raise BrokerError(f"cannot create stream {config['name']}: {error}; {remedy}") from None


async def drop_events_stream_if_unused(link: Link, spec: Spec) -> None:
    name = events_stream(spec.stream)
    if not await _marks(link, name) and await stream_info(link, name):
        await link.api(f"STREAM.DELETE.{name}")


def mark_name(name: str, member: str) -> str:
    return f"{_MARK_PREFIX}{name}-{member}"


def parse_mark(mark: str) -> tuple[str, str]:
    """The channel and the member."""
    name, _, member = mark.removeprefix(_MARK_PREFIX).rpartition("-")
    return name, member


async def leave_mark(link: Link, spec: Spec, member: Member, undo: AsyncExitStack) -> bool:
    """Says whether it had to be made."""
    mark, events_name = mark_name(spec.name, member.name), events_stream(spec.stream)
    # One database of a set does not know the set's patterns.
    can_mark = member.patterns or not member.name.startswith(SHARED_MEMBER)
    if not can_mark or mark in await _marks(link, events_name):
        return False
    config = {"description": json.dumps({"databases": member.patterns})} if member.patterns else {}
    await _create_consumer(link, events_name, mark, {"deliver_policy": "new", **config}, undo)
    return True


async def other_marks(link: Link, spec: Spec, members: Collection[str]) -> set[str]:
    """The channel's marks, but for those of these members."""
    marks = map(parse_mark, await _marks(link, events_stream(spec.stream)))
    return {mark_name(name, by) for name, by in marks if name == spec.name and by not in members}


async def _marks(link: Link, events_name: str) -> list[str]:
    names: list[str] = []
    while True:
        page = await link.api_if_found(f"CONSUMER.NAMES.{events_name}", {"offset": len(names)})
        if page is None:
            return []
        names += page["consumers"] or []
        if not page["consumers"] or len(names) >= page["total"]:
            return [name for name in names if name.startswith(_MARK_PREFIX)]


async def create_channel_consumer(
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
    undo.push_async_callback(quietly, delete_consumer, link, stream, name)


async def delete_consumer(link: Link, stream: str, name: str) -> None:
    await link.api_if_found(f"CONSUMER.DELETE.{stream}.{name}")


async def allow_resends(link: Link, stream: Stream, spec: Spec, undo: AsyncExitStack) -> None:
    if spec.resends and not stream.takes(spec.redo_subject):
        await set_redo_subject(link, spec, True)
        undo.push_async_callback(quietly, set_redo_subject, link, spec, False)


async def set_redo_subject(link: Link, spec: Spec, wanted: bool) -> None:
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


async def quietly(undo: Any, *arguments: object) -> None:
    """The error that caused the undoing is the one to report."""
    with suppress(BrokerError):
        await undo(*arguments)
