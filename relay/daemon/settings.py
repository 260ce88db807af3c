"""What the daemon is told. The command line documents each setting and holds its default."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from relay.broker.link import Link
from relay.broker.options import BrokerOptions
from relay.daemon.schedule import Policy
from relay.outbox.row import Row
from relay.outbox.store import Store

DEFAULT_LISTEN = ("127.0.0.1", 8322)


@dataclass(frozen=True)
class NewStream:
    name: str
    subjects: tuple[str, ...]
    replicas: int


@dataclass(frozen=True)
class Settings:
    store: Store
    broker: BrokerOptions
    stream: NewStream | None
    policy: Policy
    #: None serves no HTTP.
    listen: tuple[str, int] | None
    core: bool
    batches: bool
    sync_before_publish: bool
    #: None keeps everything for ever.
    retention_s: float | None
    ack_timeout_s: float
    drain_timeout_s: float
    poll_interval_s: float
    #: Awaited with each page of new rows. `relay dev` makes its stream take them.
    before_publish: Callable[[Link, list[Row]], Awaitable[None]] | None = None
