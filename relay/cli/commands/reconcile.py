"""`relay reconcile`."""

import apsw
import click

from relay.broker.options import BrokerOptions
from relay.cli.command import bulk_options, command, go_ahead, is_dry_run
from relay.cli.databases import Databases, print_worst
from relay.cli.filters import chosen, with_selection
from relay.cli.output import say
from relay.cli.settings import with_broker, with_stores
from relay.errors import BrokerError
from relay.features import on_lost
from relay.outbox.selection import Selection
from relay.outbox.source import Outbox
from relay.recovery.reconcile import VERDICTS, Reconciliation
from relay.sources.store import Store, Stores
from relay.text import counted


@command("reconcile --db app.db --nats nats://127.0.0.1:4222 --dry-run")
@with_stores
@with_broker
@with_selection(["published"], ["published"])
@click.option("--accept", is_flag=True, help="Let the lost messages go, and resend nothing.")
@bulk_options
def reconcile(
    store: Store | Stores,
    broker: BrokerOptions,
    selection: Selection,
    source_name: str | None,
    accept: bool,
) -> None:
    """Resend what the broker has lost, and only that.

    It looks for each published row's message id in its stream. A row that is missing, other than
    by the stream's own retention, becomes pending again with the same id, and the relay sends it.
    """
    databases, settles = Databases(store), selection.is_everything and source_name is None
    verb = "Let go of" if accept else "Resend"

    def compare(name: str, conn: apsw.Connection, sources: list[Outbox]) -> dict[str, int]:
        return work.compare(name, conn, chosen(sources, source_name), databases.progress("Compare"))

    def mend(name: str, conn: apsw.Connection, sources: list[Outbox]) -> int:
        bar, sources = databases.progress(verb, lost[name]), chosen(sources, source_name)
        return work.mend(name, conn, sources, bar, accept=accept, settles=settles)

    with Reconciliation(broker, selection, databases.are_many, on_lost) as work:
        found = databases.connect("Compare", compare, to_write=databases.prepares_first)
        lost = {name: each["lost"] + accept * each["no_stream"] for name, each in found.items()}
        rows, harmed, changed = sum(lost.values()), sum(map(bool, lost.values())), {}
        question = f"{verb} {counted(rows, 'row')}{databases.within(harmed)}?"
        if go_ahead(question) if rows else not is_dry_run():
            among = [name for name in found if lost[name] or work.is_unsettled(name)]
            changed = databases.connect(verb, mend, among, to_write=True)
    is_served = isinstance(store, Store) and store.is_served()
    total = {verdict: sum(each[verdict] for each in found.values()) for verdict in VERDICTS}
    missing = {name: each["lost"] + each["no_stream"] for name, each in found.items()}
    names, changed_rows = sorted(found, key=lambda name: -missing[name]), sum(changed.values())

    def tell_of(name: str) -> None:
        say(f"{name}: {counted(missing[name], 'row')} missing")

    def tell() -> None:
        if databases.are_many:
            print_worst([name for name in names if missing[name]], tell_of, spaced=False)
        say(
            f"Of {counted(sum(total.values()), 'published row')}{databases.within(len(found))},"
            f" the broker has {total['present']:,}, removed {total['removed']:,} by its own"
            f" retention, and lost {total['lost']:,}."
        )
        for name in work.reported:
            say(f"Whether stream {name} also lost rows that have been pruned is unknown.")
        if total["no_stream"]:
            say(f"It has no stream for {counted(total['no_stream'], 'row')}.")
        if accept:
            say(f"{'Would let' if is_dry_run() else 'Let'} go of {counted(rows, 'row')}.")
        elif total["lost"] and is_dry_run():
            say("Run it without --dry-run to resend the lost ones.")
        elif total["lost"] and databases.are_many:
            say(f"{changed_rows:,} of the lost ones are pending again, for the relay to send.")
        elif total["lost"]:
            sender = "the relay is sending them" if is_served else "`relay run` will send them"
            say(f"The lost ones are pending again, and {sender}.")

    def done(rows: int) -> dict[str, int]:
        return {"resent": 0 if accept else rows, "accepted": rows if accept else 0}

    each = {name: found[name] | done(changed.get(name, 0)) for name in names}
    databases.report({**total, **done(changed_rows), "dry_run": is_dry_run()}, tell, each)
    if total["no_stream"] and not accept:
        raise BrokerError(
            f"stream {', '.join(work.absent)} is gone, and none takes the subjects of"
            f" {counted(total['no_stream'], 'row')}; create it and reconcile again, or add --accept"
        )
