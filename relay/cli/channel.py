"""`relay channel`."""

import asyncio
import hashlib
import os
import socket
import time
from collections.abc import Callable
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from typing import Any

import apsw
import click

from relay.broker import provision
from relay.broker.link import Dialer
from relay.broker.options import BrokerOptions
from relay.broker.survey import Survey, survey
from relay.channels import registry
from relay.channels.deliveries import count_created, count_errors
from relay.channels.model import DEFAULT_MAX_DELIVER, Channel, Spec, check_name
from relay.cli.bulk import bulk_options, confirm
from relay.cli.output import json_option, note, print_json, print_table, say
from relay.cli.settings import open_store, with_broker, with_db
from relay.cli.values import Duration, Name, Patterns
from relay.clock import now_ms
from relay.db.transaction import transaction
from relay.errors import BrokerError, ConfigError, IllegalTransition, InvalidArgument
from relay.outbox.store import Store

_LONGEST_ACK_WAIT_S = 365 * 86400
_REST_S = 0.02


@click.group()
def channel() -> None:
    """Add, list and remove the services whose deliveries are tracked.

    \b
    Example:
      relay channel add billing --db app.db --stream ORDERS --filter 'orders.>'
    """


def _name(_ctx: click.Context, _param: click.Parameter, name: str) -> str:
    try:
        return check_name(name)
    except InvalidArgument as error:
        raise click.BadParameter(str(error)) from None


@channel.command()
@click.argument("name", callback=_name)
@with_db
@click.option("--stream", type=Name(), required=True, help="The stream that has its messages.")
@click.option(
    "--filter",
    "filters",
    type=Patterns(),
    multiple=True,
    required=True,
    help="The subjects that it gets. Repeat it, or use commas.",
)
@click.option(
    "--max-deliver",
    type=click.IntRange(1, 10**6),
    default=DEFAULT_MAX_DELIVER,
    show_default=True,
    metavar="N",
    help="Deliveries of a message, the first included, before it is an error.",
)
@click.option(
    "--ack-wait",
    type=Duration(least_s=0.1),
    default="30s",
    show_default=True,
    help="How long the service may take before the broker delivers again.",
)
@click.option("--from-start", is_flag=True, help="Also deliver, untracked, what the stream holds.")
@click.option(
    "--no-resend", is_flag=True, help="Do without retry and redo, as nats-server 2.9 must."
)
@click.option(
    "--events-mib",
    type=click.IntRange(1, 2**30),
    default=1024,
    show_default=True,
    metavar="N",
    help="The size of the stream that captures acks, if that is made now.",
)
@with_broker
@json_option
def add(
    name: str,
    db: Path,
    broker: BrokerOptions,
    stream: str,
    filters: tuple[tuple[str, ...], ...],
    max_deliver: int,
    ack_wait: float,
    from_start: bool,
    no_resend: bool,
    events_mib: int,
    as_json: bool,
) -> None:
    """Create a service's durable consumer, and track its deliveries.

    It is safe to repeat, and then puts back whatever the broker has lost. Run it for each database
    that publishes to the stream.

    \b
    Example:
      relay channel add billing --db app.db --stream ORDERS --filter 'orders.>' --max-deliver 5
    """
    if ack_wait > _LONGEST_ACK_WAIT_S:
        raise click.UsageError("--ack-wait is more than the most, 365d")
    _refuse_follower()
    conn, _ = open_store(Store(db))
    spec = Spec(name, stream, sum(filters, ()), max_deliver, round(ack_wait * 1000), not no_resend)
    member = _member(db)
    added, changed = asyncio.run(_add(conn, broker, spec, member, from_start, events_mib * 2**20))
    if as_json:
        print_json({**_settings(added), "added": changed})
    else:
        state = "added" if changed else "is already there"
        say(f"Channel {name} {state}: {', '.join(added.patterns)} on stream {stream}.")


def _refuse_follower() -> None:
    """A relay with a state file reads its channels there, and would never see this one."""
    if os.environ.get("RELAY_STATE"):
        where = "RELAY_STATE"
    elif "state" in click.get_current_context().meta.get("relay.config", {}):
        where = "the config file"
    else:
        return
    raise ConfigError(
        f"{where} names a state file, and a relay that has one tracks no deliveries; give the"
        " service an ordinary JetStream consumer, or relay this database without a state file"
    )


def _member(path: Path) -> str:
    """The same at each try, so that one which is killed halfway leaves no stray mark."""
    where = f"{socket.gethostname()} {path.resolve()} {path.stat().st_ino}"
    return hashlib.sha256(os.fsencode(where)).hexdigest()[:16]


async def _add(
    conn: apsw.Connection,
    broker: BrokerOptions,
    spec: Spec,
    member: str,
    from_start: bool,
    events_bytes: int,
) -> tuple[Spec, bool]:
    async with Dialer(broker).connect() as link:
        spec, known = await provision.fitted(link, spec), registry.find(conn, spec.name)
        if known:
            _check_same(known, spec)
            member = known.member
        async with provision.providing(link, spec, member, from_start, events_bytes) as made:
            if known and known.consumer == made.consumer.identity:
                return spec, False
            new = Channel(
                **asdict(spec),
                member=member,
                consumer=made.consumer.identity,
                first_seq=made.last_seq + 1,
                began_at_ms=now_ms(),
                renumbered_ms=made.consumer.created_at_ms,
                survived_seq=0,
            )
            events = made.events.created, made.events.state.last_seq
            _in_steps(conn, partial(registry.begin_step, channel=new, events=events))
    return spec, True


def _check_same(known: Channel, spec: Spec) -> None:
    had, asked = _settings(known), _settings(spec)
    for name, value in had.items():
        if value != asked[name]:
            shown = ", ".join(value) if isinstance(value, tuple) else value
            raise IllegalTransition(
                f"channel {spec.name} exists with other settings ({name}: {shown});"
                " give the same ones, or `relay channel remove` it first"
            )


def _settings(spec: Spec) -> dict[str, Any]:
    return {field.name: getattr(spec, field.name) for field in fields(Spec)}


def _in_steps(conn: apsw.Connection, step: Callable[[apsw.Connection], bool]) -> None:
    while True:
        with transaction(conn):
            if step(conn):
                return
        time.sleep(_REST_S)


@channel.command("list")
@with_db
@with_broker
@json_option
def list_channels(db: Path, broker: BrokerOptions, as_json: bool) -> None:
    """List the channels, with each one's lag, unacknowledged messages and errors.

    Lag and unacknowledged come from the broker, and are left out when it cannot be reached.

    \b
    Example:
      relay channel list --db app.db --nats nats://127.0.0.1:4222
    """
    conn, _ = open_store(Store(db))
    known = registry.channels(conn)
    try:
        surveys = asyncio.run(_survey_all(broker, known)) if known else {}
    except BrokerError as error:
        surveys = {}
        note(f"No figures from the broker: {error}")
    rows = [_report(conn, one, surveys.get(one.stream)) for one in known]
    if as_json:
        print_json(rows)
    elif rows:
        columns = ["name", "stream", "patterns", "lag", "unacknowledged", "created", "errors"]
        shown = [{**row, "patterns": ",".join(row["patterns"])} for row in rows]
        print_table(columns, [[row[name] for name in columns] for row in shown])
        for row in rows:
            if row["problem"]:
                say(f"{row['name']} is broken: {row['problem']}.")
    else:
        note("There are no channels; `relay channel add` makes one.")


async def _survey_all(broker: BrokerOptions, known: list[Channel]) -> dict[str, Survey]:
    async with Dialer(broker).connect() as link:
        return {stream: await survey(link, stream, known) for stream in {c.stream for c in known}}


def _report(conn: apsw.Connection, one: Channel, seen: Survey | None) -> dict[str, Any]:
    consumer = seen.consumers.get(one.name) if seen else None
    return {
        **_settings(one),
        "lag": consumer.num_pending if consumer else None,
        "unacknowledged": consumer.num_ack_pending if consumer else None,
        "created": count_created(conn, one.name),
        "errors": count_errors(conn, one.name),
        "problem": seen.problem(one) if seen else None,
    }


@channel.command()
@click.argument("name", callback=_name)
@with_db
@click.option("--force", is_flag=True, help="Delete the consumer although other databases use it.")
@click.option("--local", is_flag=True, help="Change this database alone, and need no broker.")
@with_broker
@bulk_options
def remove(
    name: str,
    db: Path,
    broker: BrokerOptions,
    force: bool,
    local: bool,
    dry_run: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """Stop tracking a channel, and close its unsettled deliveries.

    Its consumer is deleted too, unless another database has added the same channel. If the
    broker does not have that consumer, nothing changes: check --nats, or use --local.

    \b
    Example:
      relay channel remove billing --db app.db --nats nats://127.0.0.1:4222
    """
    if force and local:
        raise click.UsageError("--force changes the broker and --local does not; give one")
    conn, _ = open_store(Store(db))
    known = registry.require(conn, name)
    closed = count_created(conn, name) + count_errors(conn, name)
    others = None if local else asyncio.run(_other_users(broker, known))
    deleted = force or others == 0
    if not dry_run:
        confirm(f"Remove channel {name}? {_effects(closed, deleted, others)}", yes=yes)
        # The broker goes first: while the database has the channel, the command can be repeated.
        deleted = not local and asyncio.run(_withdraw(broker, known, force))
        _in_steps(conn, partial(registry.remove_step, name=name))
    if as_json:
        result = {"closed": closed, "consumer_deleted": deleted, "other_databases": others}
        print_json({"removed": name, **result, "dry_run": dry_run})
    else:
        verb = "Would remove" if dry_run else "Removed"
        say(f"{verb} channel {name}. {_effects(closed, deleted, others)}")


def _effects(closed: int, deleted: bool, others: int | None) -> str:
    consumer = "deleted" if deleted else "kept"
    sharing = f" Other databases that use it: {others}." if others else ""
    return f"Deliveries closed: {closed:,}. Consumer: {consumer}.{sharing}"


async def _other_users(broker: BrokerOptions, known: Channel) -> int:
    async with Dialer(broker).connect() as link:
        await provision.require_consumer(link, known)
        return await provision.other_users(link, known)


async def _withdraw(broker: BrokerOptions, known: Channel, force: bool) -> bool:
    async with Dialer(broker).connect() as link:
        return await provision.withdraw(link, known, force)
