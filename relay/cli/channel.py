"""`relay channel`."""

import asyncio
import os
from pathlib import Path

import click

from relay.broker.options import BrokerOptions
from relay.channels import admin, registry
from relay.channels.deliveries import count_created, count_errors
from relay.channels.model import DEFAULT_MAX_DELIVER, Spec, check_name
from relay.cli.bulk import bulk_options, confirm
from relay.cli.output import hint, json_option, print_json, print_table, say
from relay.cli.settings import open_store, with_broker, with_db
from relay.cli.values import Duration, Name, Patterns
from relay.errors import BrokerError, ConfigError, InvalidArgument
from relay.outbox.store import Store

_LONGEST_ACK_WAIT_S = 365 * 86400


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
    added, changed = asyncio.run(admin.add(conn, broker, spec, from_start, events_mib * 2**20))
    if as_json:
        print_json({**admin.settings_of(added), "added": changed})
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
        inspections = asyncio.run(admin.inspect_all(broker, known)) if known else {}
    except BrokerError as error:
        inspections = {}
        hint(f"No figures from the broker: {error}")
    rows = [admin.report(conn, one, inspections.get(one.stream)) for one in known]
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
        hint("There are no channels; `relay channel add` makes one.")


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
    others = None if local else asyncio.run(admin.other_users(broker, known))
    deleted = force or others == 0
    if not dry_run:
        confirm(f"Remove channel {name}? {_effects(closed, deleted, others)}", yes=yes)
        # The broker goes first: while the database has the channel, the command can be repeated.
        deleted = not local and asyncio.run(admin.withdraw(broker, known, force))
        admin.forget(conn, name)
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
