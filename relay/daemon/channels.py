"""The daemon's part in channels. `ActiveRelay` makes one of these, and runs it as any `Duty`."""

from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client.core import GaugeMetricFamily, Metric

from relay.daemon.runtime import Duty, Runtime


@dataclass(frozen=True)
class ChannelFigures:
    name: str
    stream: str
    #: Messages that the service has not been handed yet.
    lag: int
    #: Messages that it has been handed, and has not answered.
    unacknowledged: int
    #: This database's deliveries in `error`.
    errors: int
    #: Why the ledger cannot follow the channel, if it cannot.
    problem: str | None = None


class Channels(Duty):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        #: Replaced whole, so that another thread can read it.
        self.figures: list[ChannelFigures] = []

    def collect(self) -> Iterator[Metric]:
        figures = self.figures
        for name, meaning, values in (
            ("lag_messages", "Not yet handed to the service.", [f.lag for f in figures]),
            (
                "unacknowledged_messages",
                "Handed to the service, and not answered.",
                [f.unacknowledged for f in figures],
            ),
            ("errors", "Deliveries that wait for an operator.", [f.errors for f in figures]),
            (
                "broken",
                "1 while the ledger cannot follow the channel.",
                [f.problem is not None for f in figures],
            ),
        ):
            family = GaugeMetricFamily(f"relay_channel_{name}", meaning, labels=["channel"])
            for channel, value in zip(figures, values, strict=True):
                family.add_metric([channel.name], float(value))
            yield family
