"""`relay channel`."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from typing import Any, TypeVar

import apsw
import click

from relay.broker.link import Dialer, Link
from relay.broker.options import BrokerOptions
from relay.channels import admin, provision, registry
from relay.channels.consumers import Inspection, inspect_stream
from relay.channels.model import DEFAULT_MAX_DELIVER, Channel, Spec
from relay.cli.command import bulk_options, command, emit, go_ahead, group, is_dry_run
from relay.cli.databases import Databases
from relay.cli.output import hint, print_table, say
from relay.cli.settings import (
    number,
    patterns,
    refuse_state_file,
    setting,
    settings,
    with_broker,
    with_files,
)
from relay.cli.values import Parsed, duration
from relay.errors import BrokerError, IllegalTransition
from relay.outbox.subjects import check_channel_name
from relay.sources.store import Store, Stores
from relay.sqlite.steps import run_steps

T = TypeVar("T")

_MAX_DELIVER = "Deliveries of a message, the first included, before it is an error."
_EVENTS_MIB = "The size of the stream that captures acks, if that is made now."
_FILTER = patterns("The subjects that it gets.")
_ACK_WAIT = setting(
    "How long the service may take before the broker delivers again.",
    duration(least_s=0.1, most_s=365 * 86400),
    callback=lambda _ctx, _param, seconds: seconds and round(seconds * 1000),
    show_default=True,
)
_NAME = Parsed("name", check_channel_name)


@group("channel add billing --db app.db --stream ORDERS --filter 'orders.>'")
def channel() -> None:
    """Add, edit, list and remove the services whose deliveries are tracked."""


@command(
    "channel add billing --db app.db --stream ORDERS --filter 'orders.>' --max-deliver 5",
    "channel add billing --databases 'tenants/*.db' --stream ORDERS --filter 'orders.>'",
    group=channel,
)
@click.argument("name", type=_NAME)
@with_files
@settings("stream", help="The stream that has its messages.", required=True)
@click.option("--filter", "patterns", required=True, **_FILTER)
@click.option("--max-deliver", **number(_MAX_DELIVER, 10**6, default=DEFAULT_MAX_DELIVER))
@click.option("--ack-wait", "ack_wait_ms", default="30s", **_ACK_WAIT)
@click.option("--from-start", is_flag=True, help="Also deliver what the stream holds already.")
@click.option("--no-resend", is_flag=True, help="Do without retry and redo, as 2.9 servers must.")
@click.option("--events-mib", **number(_EVENTS_MIB, 2**30, default=1024))
@with_broker
def add(
    store: Store | Stores, broker: BrokerOptions, from_start: bool, events_mib: int, **given: Any
) -> None:
    """Create a service's durable consumer, and track its deliveries.

    It is safe to repeat, and then puts back whatever the broker has lost. With --databases, it
    covers the files that come later too.
    """
    # A relay with a state file reads its channels there, and would never see this one.
    refuse_state_file(
        "tracks no deliveries; give the service an ordinary JetStream consumer, or relay this"
        " database without a state file"
    )
    databases = Databases(store, may_be_none=True)
    # It finds any fault of the file, before that is asked for its inode.
    _in_each(databases, registry.channels)
    spec = Spec(resends=not given.pop("no_resend"), **given)
    how = partial(_in_each, databases), _member(store), spec, from_start, events_mib * 2**20
    spec, changed, warning = _on_broker(broker, admin.add, *how)
    if warning:
        hint(f"Warning: {warning}.")
    state = "added" if changed else "is already there"
    where = f",{databases.within(len(databases.paths))} and any to come" * databases.are_many
    words = f"Channel {spec.name} {state}: {_in_words(spec)}{where}."
    databases.report({**spec.settings, "added": changed}, words, {})


@command("channel edit billing --db app.db --max-deliver 10 --ack-wait 2m", group=channel)
@click.argument("name", type=_NAME)
@with_files
@click.option("--filter", "patterns", **_FILTER)
@click.option("--max-deliver", **number(_MAX_DELIVER, 10**6))
@click.option("--ack-wait", "ack_wait_ms", **_ACK_WAIT)
@click.option("--resend", "resends", is_flag=True, help="Allow retry and redo, after --no-resend.")
@with_broker
def edit(name: str, store: Store | Stores, broker: BrokerOptions, **given: Any) -> None:
    """Change a channel, and keep its place in the stream.

    --filter replaces all its patterns. A setting that is left out stays as the broker has it.
    Other databases that use the channel follow by themselves.
    """
    changes = {field: value for field, value in given.items() if value}
    databases = Databases(store)
    known = _require(databases, name)
    spec, result = _on_broker(broker, admin.edit, partial(_in_each, databases), known, changes)
    words = (
        f"Channel {name} {'changed' if result['changed'] else 'is unchanged'}: {_in_words(spec)},"
        f" --max-deliver {spec.max_deliver}, --ack-wait {spec.ack_wait_ms / 1000:g}s."
        f" Deliveries closed: {result['closed']:,}."
    )
    databases.report({**spec.settings, **result}, words, {})


def _in_words(spec: Spec) -> str:
    return f"{', '.join(spec.patterns)} on stream {spec.stream}"


def _on_broker(broker: BrokerOptions, work: Callable[..., Awaitable[T]], *arguments: object) -> T:
    async def connected() -> T:
        async with Dialer(broker).connect() as link:
            return await work(link, *arguments)

    return asyncio.run(connected())


def _in_each(databases: Databases, work: Callable[[apsw.Connection], T]) -> Collection[T]:
    return databases.connect("Visiting", lambda _name, conn, _sources: work(conn)).values()


def _member(store: Store | Stores) -> provision.Member:
    return provision.member_of(store.globs if isinstance(store, Stores) else store.db)


def _require(databases: Databases, name: str) -> list[Channel]:
    """The channel, as each database that has it does."""
    known = list(filter(None, _in_each(databases, partial(registry.find, name=name))))
    if not known:
        databases.raise_for_failures()
        raise registry.no_such_channel(name)
    if len({channel.stream for channel in known}) > 1:
        raise IllegalTransition(f"channel {name} is on several streams; give --db for each")
    return known


@command("channel list --db app.db --nats nats://127.0.0.1:4222", name="list", group=channel)
@with_files
@with_broker
def list_channels(store: Store | Stores, broker: BrokerOptions) -> None:
    """List the channels, with each one's lag, unacknowledged messages and errors.

    Lag and unacknowledged come from the broker, and are left out when it cannot be reached.
    """
    databases, known = Databases(store), {}
    totals: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for found in _in_each(databases, registry.unsettled):
        for one, (created, errors) in found.items():
            known[one.name, one.stream] = one
            totals[one.name, one.stream].update(created=created, errors=errors)
    try:
        inspections = _on_broker(broker, _inspect, known.values()) if known else {}
    except BrokerError as error:
        inspections = {}
        hint(f"No figures from the broker: {error}")
    rows = []
    for key, one in sorted(known.items()):
        row = {**one.settings, "lag": None, "unacknowledged": None, **totals[key], "problem": None}
        if seen := inspections.get(one.stream):
            problem = seen.problem(one)
            row |= {**seen.followed(one).settings, "problem": problem and str(problem)}
            if consumer := seen.consumers.get(one.name):
                row |= {"lag": consumer.num_pending, "unacknowledged": consumer.num_ack_pending}
        rows.append(row)
    databases.name_failures(hint)
    emit(rows, _print_channels)
    databases.raise_for_failures()


async def _inspect(link: Link, known: Collection[Channel]) -> dict[str, Inspection]:
    return {
        stream: await inspect_stream(link, stream, {c.name for c in known if c.stream == stream})
        for stream in {channel.stream for channel in known}
    }


def _print_channels(rows: list[dict[str, Any]]) -> None:
    if not rows:
        hint("There are no channels; `relay channel add` makes one.")
        return
    columns = ["name", "stream", "patterns", "lag", "unacknowledged", "created", "errors"]
    shown = [{**row, "patterns": ",".join(row["patterns"])} for row in rows]
    print_table(columns, [[row[name] for name in columns] for row in shown])
    for row in rows:
        if row["problem"]:
            say(f"{row['problem']}.")


@command("channel remove billing --db app.db --nats nats://127.0.0.1:4222", group=channel)
@click.argument("name", type=_NAME)
@with_files
@click.option("--force", is_flag=True, help="Delete the consumer although other databases use it.")
@click.option("--local", is_flag=True, help="Change this database alone, and need no broker.")
@with_broker
@bulk_options
def remove(
    name: str, store: Store | Stores, broker: BrokerOptions, force: bool, local: bool
) -> None:
    """Stop tracking a channel, and close its unsettled deliveries.

    Its consumer is deleted too, unless another database has added the same channel. If the
    broker does not have that consumer, nothing changes: check --nats, or use --local.
    """
    if force and local:
        raise click.UsageError("--force changes the broker and --local does not; give one")
    databases = Databases(store)
    known = _require(databases, name)
    if known[0].is_shared and not (databases.are_many or local):
        raise IllegalTransition(
            f"channel {name} was added with --databases, and the relay would add it to this file"
            " again; give --databases to remove it from all, or --local for a file that has left"
        )
    members = {_member(store).name, *(each.member for each in known)}
    counts = (each for found in _in_each(databases, registry.unsettled) for each in found.items())
    closed = sum(sum(unsettled) for one, unsettled in counts if one.name == name)
    others = None if local else _on_broker(broker, admin.other_users, known, members)
    deleted = force or others == 0
    if go_ahead(f"Remove channel {name}? {_effects(closed, deleted, others)}"):
        # The broker goes first: while the database has the channel, the command can be repeated.
        deleted = not local and _on_broker(broker, admin.withdraw, known, members, force)
        _in_each(databases, lambda conn: list(run_steps(conn, registry.remove(conn, name))))
    result = {"closed": closed, "consumer_deleted": deleted, "other_databases": others}
    verb = "Would remove" if is_dry_run() else "Removed"
    words = f"{verb} channel {name}. {_effects(closed, deleted, others)}"
    databases.report({"removed": name, **result, "dry_run": is_dry_run()}, words, {})


def _effects(closed: int, deleted: bool, others: int | None) -> str:
    consumer = "deleted" if deleted else "kept"
    sharing = f" Other databases that use it: {others}." if others else ""
    return f"Deliveries closed: {closed:,}. Consumer: {consumer}.{sharing}"
