"""What an active relay's parts share, and the shape of a part."""

from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client.core import Metric

from relay.broker.link import Link
from relay.daemon.database import Database
from relay.daemon.metrics import Metrics
from relay.daemon.settings import Settings
from relay.daemon.vitals import Vitals
from relay.daemon.wakeup import Wakeup
from relay.outbox.source import Source


@dataclass(frozen=True)
class Runtime:
    settings: Settings
    vitals: Vitals
    metrics: Metrics
    database: Database
    wakeup: Wakeup
    sources: list[Source]


class Duty:
    """One job beside the pumps. Any error but `LinkLost` that it lets out stops the daemon."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    async def run(self) -> None:
        """Runs while the relay is active, broker or no broker. It ends by being cancelled."""

    async def run_connected(self, link: Link) -> None:
        """Runs anew for each connection, and is cancelled when that is lost."""

    async def run_once(self, link: Link) -> None:
        """Runs in place of the two above under `--once`, after the rows have been sent."""

    def collect(self) -> Iterator[Metric]:
        """A scrape calls it from another thread, so it only reads figures that are at hand."""
        return iter(())
