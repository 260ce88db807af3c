"""What one rendering of the page shows."""

from dataclasses import dataclass

from relay.monitor.commands import Commands
from relay.monitor.page.history import History
from relay.monitor.snapshot import Snapshot
from relay.monitor.troubles import Finding


@dataclass(frozen=True)
class Facts(Snapshot):
    verdict: list[Finding]
    commands: Commands
    #: The brokers' URLs, without credentials.
    servers: list[str]
    history: History
