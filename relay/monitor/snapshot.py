"""The daemon's state at one moment. Health, the metrics and the page are all views of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from relay.channels.feature import ChannelState
from relay.clock import now_ms
from relay.counters import Counters
from relay.executions.model import State
from relay.monitor.health import Health
from relay.monitor.stuck import Stuck
from relay.outbox.streams import Loss
from relay.pipeline.supervisor import SourceState


@dataclass(frozen=True)
class DatabaseState:
    """What a tenant reports."""

    #: By name.
    sources: Mapping[str, SourceState] = field(default_factory=dict)
    stuck: Sequence[Stuck] = ()
    losses: Sequence[Loss] = ()
    channels: Sequence[ChannelState] = ()
    lanes: Mapping[str, Mapping[State, int]] = field(default_factory=dict)
    connected_to: str | None = None
    cannot_write: str | None = None

    @property
    def paused(self) -> bool:
        return any(source.paused for source in self.sources.values())

    @property
    def pending(self) -> int:
        return sum(source.backlog.pending for source in self.sources.values())

    @property
    def dead(self) -> int:
        return sum(source.backlog.dead for source in self.sources.values())

    @property
    def delayed(self) -> int:
        return sum(source.delayed for source in self.sources.values())

    @property
    def held_keys(self) -> int:
        return sum(source.held_keys for source in self.sources.values())

    @property
    def oldest_pending_age_s(self) -> float:
        return max((s.backlog.oldest_age_s(now_ms()) for s in self.sources.values()), default=0)


@dataclass(frozen=True)
class Snapshot:
    health: Health
    counters: Counters
    #: Empty on a standby.
    database: DatabaseState
