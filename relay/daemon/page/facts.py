"""What one rendering of the page shows."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from relay.daemon.channels import ChannelFigures
from relay.daemon.metrics import Metrics
from relay.daemon.page.history import History
from relay.daemon.page.stuck import Stuck
from relay.daemon.settings import Settings
from relay.daemon.vitals import Vitals
from relay.executions.model import State
from relay.outbox.streams import Loss


@dataclass(frozen=True)
class Facts:
    settings: Settings
    vitals: Vitals
    metrics: Metrics
    history: History
    stuck: Sequence[Stuck] = ()
    losses: Sequence[Loss] = ()
    cannot_create_stream: str | None = None
    channels: Sequence[ChannelFigures] = ()
    lanes: Mapping[str, Mapping[State, int]] = field(default_factory=dict)

    def command(self, verb: str, *arguments: object) -> str:
        """A `relay` command on this relay's database, as a shell needs it."""
        store = self.settings.store
        words = ["--db", store.db, *(["--state", store.state] if store.state else []), *arguments]
        return f"relay {verb} {shlex.join(map(str, words))}"

    def broker_command(self, verb: str) -> str:
        """One that connects too. The operator adds the credentials."""
        urls = ",".join(server.url for server in self.settings.broker.servers)
        return self.command(verb, "--nats", urls)
