"""`relay run`."""

import signal
from typing import Any

import click

from relay import logs
from relay.broker.connection import Publishing
from relay.broker.options import BrokerOptions
from relay.cli.command import command, emit
from relay.cli.given import check_together, commands_for, wanted_stream
from relay.cli.settings import DAEMON, settings, with_broker, with_stores
from relay.daemon.main import Daemon, run_loop
from relay.daemon.settings import Settings
from relay.errors import RelayError
from relay.outbox.envelope import Envelope
from relay.pipeline.schedule import Policy
from relay.pipeline.supervisor import BeforePublish
from relay.sources.store import Store, Stores
from relay.sqlite.pool import stop_counting_memory
from relay.text import counted


@command("run --db app.db --nats nats://127.0.0.1:4222 --stream ORDERS --subjects 'orders.>'")
@with_stores
@with_broker
@settings("subject_template", *DAEMON)
@click.option("--once", is_flag=True, help="Send what is due and exit: 1 if any of it failed.")
def run(store: Store | Stores, broker: BrokerOptions, once: bool, **given: Any) -> None:
    """Publish pending rows, oldest first, until stopped."""
    # With --once too: systemd takes death by it for success.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    chosen = daemon_settings(store, broker, given)
    logs.configure(given["log_level"], given["log_format"])
    stop_counting_memory()
    if not once:
        run_loop(Daemon(chosen).run())
        return
    sent = run_loop(Daemon(chosen).run_once())
    counts = {"published": sent.published, "unsent": sent.unsent}
    emit(counts, f"Published {counted(sent.published, 'message')}.")
    if failed := sent.failed:
        name, cause = min(failed.items())
        raise RelayError(f"{counted(len(failed), 'database')} failed, first {name}: {cause}")
    if unsent := sent.unsent:
        raise RelayError(f"{counted(unsent, 'row')} could not be sent; `relay status` says why")


def daemon_settings(
    store: Store | Stores,
    broker: BrokerOptions,
    given: dict[str, Any],
    *before_publish: BeforePublish,
) -> Settings:
    check_together(store, given)
    policy = Policy(given["max_attempts"], given["on_dead"] == "hold", given["sync_before_publish"])
    return Settings(
        store,
        broker,
        Publishing(wanted_stream(given), given["core"], given["batches"], given["ack_timeout"]),
        commands_for(store, (server.url for server in broker.servers)),
        listen=given["listen"],
        subject_template=given.get("subject_template"),
        policy=policy,
        envelope=Envelope(given["key_header"]),
        retention_s=given["retention"],
        drain_timeout_s=given["drain_timeout"],
        poll_interval_s=given["poll_interval"],
        before_publish=before_publish,
    )
