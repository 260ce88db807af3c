"""What one rendering of the page shows."""

import shlex
from dataclasses import dataclass

from relay.monitor.page.history import History
from relay.monitor.snapshot import Snapshot
from relay.outbox.store import Store


@dataclass(frozen=True)
class Facts(Snapshot):
    store: Store
    #: The brokers' URLs, without credentials.
    servers: list[str]
    history: History

    def command(self, verb: str, *arguments: object) -> str:
        """A `relay` command on this relay's database, as a shell needs it."""
        store = self.store
        words = ["--db", store.db, *(["--state", store.state] if store.state else []), *arguments]
        return f"relay {verb} {shlex.join(map(str, words))}"

    def broker_command(self, verb: str) -> str:
        """One that connects too. The operator adds the credentials."""
        return self.command(verb, "--nats", ",".join(self.servers))
