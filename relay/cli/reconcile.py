"""`relay reconcile`."""

import click

from relay.broker.options import BrokerOptions
from relay.cli.bulk import bulk_options, confirm
from relay.cli.filters import chosen, with_selection
from relay.cli.output import print_json, say
from relay.cli.progress import progress
from relay.cli.settings import open_store, with_broker, with_store
from relay.errors import BrokerError
from relay.outbox.selection import Selection
from relay.outbox.store import Store
from relay.recovery import reconcile as reconciling
from relay.text import counted


@click.command()
@with_store
@with_broker
@with_selection(["published"], ["published"])
@bulk_options
def reconcile(
    store: Store,
    broker: BrokerOptions,
    selection: Selection,
    source_name: str | None,
    dry_run: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """Resend what the broker has lost, and only that.

    It looks for each published row's message id in its stream. A row that is missing, other than
    by the stream's own retention, becomes pending again with the same id, and the relay sends it.

    \b
    Example:
      relay reconcile --db app.db --nats nats://127.0.0.1:4222 --dry-run
    """
    conn, sources = open_store(store, to_write=not dry_run)

    def may_resend(lost: int) -> bool:
        if not dry_run:
            confirm(f"Resend {counted(lost, 'row')}?", yes=yes)
        return not dry_run

    verdicts, absent = reconciling.reconcile(
        conn,
        chosen(sources, source_name),
        selection,
        broker,
        may_resend=may_resend,
        settles=not dry_run and selection.is_everything and source_name is None,
        progress=progress,
    )
    if as_json:
        print_json({**verdicts, "resent": 0 if dry_run else verdicts["lost"], "dry_run": dry_run})
    else:
        _print_verdicts(verdicts, dry_run, store.lock().is_held())
    if verdicts["no_stream"]:
        raise BrokerError(
            f"stream {', '.join(absent)} is gone, and none takes the subjects of"
            f" {counted(verdicts['no_stream'], 'row')}; create it, and reconcile again"
        )


def _print_verdicts(verdicts: dict[str, int], dry_run: bool, active: bool) -> None:
    say(
        f"Of {counted(sum(verdicts.values()), 'published row')}, the broker has"
        f" {verdicts['present']:,}, removed {verdicts['removed']:,} by its own retention,"
        f" and lost {verdicts['lost']:,}."
    )
    if verdicts["lost"] and dry_run:
        say("Run it without --dry-run to resend the lost ones.")
    elif verdicts["lost"]:
        sender = "the relay is sending them" if active else "`relay run` will send them"
        say(f"The lost ones are pending again, and {sender}.")
