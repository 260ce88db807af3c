"""`relay doctor`."""

import asyncio
import sys
from dataclasses import asdict

from relay.broker.options import BrokerOptions
from relay.cli.command import command, emit
from relay.cli.output import say
from relay.cli.settings import settings, with_broker, with_store
from relay.doctor.examine import examine
from relay.doctor.findings import Finding
from relay.outbox.store import Store


@command("doctor --db app.db --nats nats://127.0.0.1:4222")
@with_store
@with_broker
@settings("stream", "core")
def doctor(store: Store, broker: BrokerOptions, stream: str | None, core: bool) -> None:
    """Check the database, the broker and the streams. Exits 1 if a check fails."""
    findings = asyncio.run(examine(store, broker, stream, core))
    failed = any(finding.level == "fail" for finding in findings)
    emit({"ok": not failed, "findings": list(map(asdict, findings))}, lambda _: _print(findings))
    if failed:
        sys.exit(1)


def _print(findings: list[Finding]) -> None:
    for finding in findings:
        say(f"{finding.level:4}  {finding.check:9}  {finding.detail}")
        if finding.remedy:
            say(f"{'':15}  -> {finding.remedy}")
