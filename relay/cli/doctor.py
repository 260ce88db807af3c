"""`relay doctor`."""

import sys
from dataclasses import asdict

import click

from relay.broker.options import BrokerOptions
from relay.cli.output import json_option, print_json, say
from relay.cli.settings import settings, with_broker, with_store
from relay.doctor.examine import examine
from relay.outbox.store import Store


@click.command()
@with_store
@with_broker
@settings("stream", "core")
@json_option
def doctor(
    store: Store, broker: BrokerOptions, stream: str | None, core: bool, as_json: bool
) -> None:
    """Check the database, the broker and the streams. Exits 1 if a check fails.

    \b
    Example:
      relay doctor --db app.db --nats nats://127.0.0.1:4222
    """
    findings = examine(store, broker, stream, core)
    failed = any(finding.level == "fail" for finding in findings)
    if as_json:
        print_json({"ok": not failed, "findings": [asdict(finding) for finding in findings]})
    else:
        for finding in findings:
            say(f"{finding.level:4}  {finding.check:9}  {finding.detail}")
            if finding.remedy:
                say(f"{'':15}  -> {finding.remedy}")
    if failed:
        sys.exit(1)
