"""`relay reconcile`."""

from relay.broker.options import BrokerOptions
from relay.cli.command import bulk_options, command, emit, go_ahead, is_dry_run
from relay.cli.filters import chosen, with_selection
from relay.cli.output import progress, say
from relay.cli.settings import open_store, with_broker, with_store
from relay.errors import BrokerError
from relay.outbox.selection import Selection
from relay.outbox.store import Store
from relay.recovery.reconcile import resend_lost
from relay.text import counted


@command("reconcile --db app.db --nats nats://127.0.0.1:4222 --dry-run")
@with_store
@with_broker
@with_selection(["published"], ["published"])
@bulk_options
def reconcile(
    store: Store, broker: BrokerOptions, selection: Selection, source_name: str | None
) -> None:
    """Resend what the broker has lost, and only that.

    It looks for each published row's message id in its stream. A row that is missing, other than
    by the stream's own retention, becomes pending again with the same id, and the relay sends it.
    """
    conn, sources = open_store(store, to_write=not is_dry_run())
    sources, dry_run = chosen(sources, source_name), is_dry_run()
    settles = not dry_run and selection.is_everything and source_name is None
    verdicts, absent = resend_lost(conn, sources, selection, broker, _may_resend, settles, progress)
    result = {**verdicts, "resent": 0 if dry_run else verdicts["lost"], "dry_run": dry_run}
    emit(result, lambda _: _print_verdicts(verdicts, store.is_served()))
    if verdicts["no_stream"]:
        raise BrokerError(
            f"stream {', '.join(absent)} is gone, and none takes the subjects of"
            f" {counted(verdicts['no_stream'], 'row')}; create it, and reconcile again"
        )


def _may_resend(lost: int) -> bool:
    return go_ahead(f"Resend {counted(lost, 'row')}?")


def _print_verdicts(verdicts: dict[str, int], active: bool) -> None:
    say(
        f"Of {counted(sum(verdicts.values()), 'published row')}, the broker has"
        f" {verdicts['present']:,}, removed {verdicts['removed']:,} by its own retention,"
        f" and lost {verdicts['lost']:,}."
    )
    if verdicts["lost"] and is_dry_run():
        say("Run it without --dry-run to resend the lost ones.")
    elif verdicts["lost"]:
        sender = "the relay is sending them" if active else "`relay run` will send them"
        say(f"The lost ones are pending again, and {sender}.")
