"""Adding, editing and removing a channel: on the broker once, and then in each database.

The broker goes first, so a command that is killed halfway can be repeated.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any

import apsw

from relay.broker.link import Link
from relay.broker.stream import stream_info
from relay.channels import provision, registry
from relay.channels.consumers import Consumer, consumer_info, expiry_of_consumers
from relay.channels.events import events_stream
from relay.channels.model import Channel, Spec
from relay.channels.provision import Member
from relay.clock import now_ms
from relay.errors import BrokerError, IllegalTransition, NotFound
from relay.sqlite.steps import run_steps
from relay.sqlite.transaction import transaction

#: Does some work in each database, and returns its results.
InEach = Callable[[Callable[[apsw.Connection], Any]], Collection[Any]]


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

    spec, unsent = await provision.fitted(link, spec), dict[str, int]()
    for known in filter(None, in_each(look)):
        _check_same(known, spec)
        member = member if member.patterns else Member(known.member)
    is_missing = await provision.matching_consumer(link, spec) is None
    stream = await provision.require_stream(link, spec.stream)
    async with AsyncExitStack() as undo:
        # The events are captured before there is a consumer to cause any.
        if await stream_info(link, events_stream(spec.stream)) is None:
            await provision.create_events_stream(link, stream, events_bytes)
            undo.push_async_callback(
                provision.quietly, provision.drop_events_stream_if_unused, link, spec
            )
        is_new = await provision.leave_mark(link, spec, member, undo)
        await provision.allow_resends(link, stream, spec, undo)
        if is_missing:
            # A work queue allows no other kind of consumer.
            from_start = from_start or stream.config.retention == "workqueue"
            await provision.create_channel_consumer(link, spec, from_start, undo)
        if (found := await provision.matching_consumer(link, spec)) is None:
            raise BrokerError(f"consumer {spec.name} was deleted meanwhile; try again")
        consumer, events = found, await provision.require_stream(link, events_stream(spec.stream))
        # The last sequence is read just after a time at which the consumer existed.
        at_ms, stream = now_ms(), await provision.require_stream(link, spec.stream)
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
    spec = await provision.fitted(link, replace(before, **changes))
    others = await provision.other_marks(link, spec, {each.member for each in known})
    # A running relay follows the edit too, and may close them first.
    closed = sum(in_each(lambda conn: len(registry.unwanted(conn, spec))))
    await provision.update_consumer(link, spec)
    last_seq = (await provision.require_stream(link, spec.stream)).state.last_seq
    in_each(follow)
    changed = spec != before or any(each.settings != spec.settings for each in known)
    return spec, {"changed": changed, "closed": closed, "other_databases": len(others)}


async def other_users(link: Link, known: Sequence[Channel], members: set[str]) -> int:
    """How many other databases, or sets of them, have added the channel."""
    await _require_consumer(link, known)
    return len(await provision.other_marks(link, known[0], members))


async def withdraw(link: Link, known: Sequence[Channel], members: set[str], force: bool) -> bool:
    """Leave the channel, and delete it if nobody else uses it. Says whether it is deleted."""
    await _require_consumer(link, known)
    channel, events_name = known[0], events_stream(known[0].stream)
    for member in members:
        await provision.delete_consumer(
            link, events_name, provision.mark_name(channel.name, member)
        )
    if not force and await provision.other_marks(link, channel, members):
        return False
    if channel.resends:
        await provision.set_redo_subject(link, channel, False)
    for mark in await provision.other_marks(link, channel, ()):
        await provision.delete_consumer(link, events_name, mark)
    await provision.drop_events_stream_if_unused(link, channel)
    # It goes last: a removal that is killed earlier can be repeated, and one that is killed later
    # has left nothing on the broker.
    await provision.delete_consumer(link, channel.stream, channel.name)
    return True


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
