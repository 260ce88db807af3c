"""How the daemon is doing. The loop writes it; HTTP and systemd only read it."""

import time
from dataclasses import dataclass, field

from relay.daemon.logs import Trouble

_STALLED_AFTER_S = 20.0


@dataclass
class Vitals:
    #: False while another relay holds the lock.
    active: bool = False
    #: The URL of the server in use, without credentials.
    connected_to: str | None = None
    paused: bool = False
    stopping: bool = False
    outage: Trouble = field(default_factory=lambda: Trouble("the broker is unreachable"))
    cannot_write: Trouble = field(
        default_factory=lambda: Trouble("cannot write the database", "writing the database again")
    )
    _beat_at_s: float = field(default_factory=time.monotonic)

    def beat(self) -> None:
        """The main work has gone round once more, be it only to find that it must wait."""
        self._beat_at_s = time.monotonic()

    @property
    def quiet_s(self) -> float:
        return time.monotonic() - self._beat_at_s

    @property
    def healthy(self) -> bool:
        return self.quiet_s < _STALLED_AFTER_S

    @property
    def ready(self) -> bool:
        return self.healthy and self.active and self.connected_to is not None and not self.stopping

    @property
    def summary(self) -> str:
        if not self.healthy:
            return f"stalled for {self.quiet_s:.0f} s"
        if self.stopping:
            return "stopping"
        if not self.active:
            return "standby: another relay is active"
        if self.connected_to is None:
            return self.outage.cause or "connecting"
        return self.cannot_write.cause or f"{'paused' if self.paused else 'relaying'}"
