"""How a package adds to the work on a database, without the core knowing of it."""

from collections.abc import Collection

import apsw

from relay.broker.connection import Broker
from relay.jobs import Job
from relay.outbox.row import Ack
from relay.outbox.source import Source


class Feature:
    """Any error but `LinkLost` that comes out of it ends the work on its database."""

    def jobs(self) -> list[Job]:
        """They run while the database is open, broker or no broker."""
        return []

    async def on_connect(self, broker: Broker) -> None:
        """Awaited before the first row is sent over a connection."""

    async def run_connected(self, broker: Broker) -> None:
        """Runs anew for each connection, and is cancelled when that is lost."""

    async def after_sending(self, broker: Broker) -> None:
        """Awaited for a moment when the relay is told to stop, once the last rows are marked."""

    async def before_once(self) -> None:
        """Awaited under `--once` before it picks its rows, so that those written here go too."""

    async def more_once(self) -> bool:
        """Awaited under `--once` after rows are sent. True has the rows that it wrote sent too."""
        return False

    async def run_once(self, broker: Broker) -> None:
        """Runs in place of that under `--once`, after the rows have been sent."""

    def sequenced_streams(self, conn: apsw.Connection) -> Collection[str]:
        """The streams whose rows must each learn their own sequence."""
        return ()

    def on_published(self, conn: apsw.Connection, source: Source, acks: list[Ack]) -> None:
        """Called on the writer's thread, in the transaction that marks these rows."""
