"""Channels, as `status`, `doctor`, the page and the metrics show them."""

from collections import deque
from collections.abc import Iterator, Mapping

import apsw

from relay.channels import deliveries
from relay.channels.model import Spec
from relay.channels.registry import channels, unsettled
from relay.figures import Column, Table
from relay.pipeline.feature import Report, Summary
from relay.problems import Code, Command, Problem, Step
from relay.text import counted

CHANNEL_BEHIND = Code("channel_behind", "A service is falling behind", public=True)
DELIVERY_ERRORS = Code("delivery_errors", "Some deliveries have failed", area="channel")
DELIVERIES_EXPIRED = Code("deliveries_expired", "Messages expired unread", area="channel")
_BEHIND_AFTER_S = 30

CHANNELS = Table(
    "Channels",
    "channel",
    {
        "stream": Column("Stream", "text"),
        "lag": Column("Lag", "max", "channel_lag_messages", "Not yet handed to the service."),
        "unacknowledged": Column(
            "Unacknowledged",
            "max",
            "channel_unacknowledged_messages",
            "Handed to the service, and not answered.",
        ),
        "errors": Column(
            "Errors",
            "sum",
            "channel_errors",
            "Deliveries that wait for an operator.",
            alarming=True,
        ),
        "expired": Column("Expired", alarming=True),
        "broken": Column("", "max", "channel_broken", "1 while the ledger cannot follow it."),
    },
)


def read(conn: apsw.Connection) -> Report:
    problems, figures = list[Problem](), []
    for channel in channels(conn):
        name, errors = channel.name, deliveries.count(conn, channel.name, "error")
        expired, oldest = deliveries.expired(conn, name)
        figures.append(CHANNELS.row(name, stream=channel.stream, errors=errors, expired=expired))
        problems += problems_of(channel, errors, expired, oldest)
    return Report(problems, figures)


def summary(conn: apsw.Connection) -> Summary:
    fields, lines = [], []
    for channel, (created, errors) in unsettled(conn).items():
        fields.append({"name": channel.name, "created": created, "errors": errors})
        in_error = f", and {errors:,} in error" if errors else ""
        lines.append(f"Channel {channel.name} has {created:,} to settle{in_error}.")
    return Summary({"channels": fields}, lines)


def problems_of(channel: Spec, errors: int, expired: int, ids: list[int]) -> Iterator[Problem]:
    """`ids` has the oldest that expired, if they cannot be chosen by their status."""
    name = channel.name
    if expired:
        cause = (
            f"stream {channel.stream} dropped {counted(expired, 'message')} before {name}"
            f" had acknowledged {'it' if expired == 1 else 'them'}"
        )
        which = ("--channel", name, "--status", "closed")
        remedy, command = "it takes no resends, so list them", Command("delivery list", which)
        if channel.resends:
            some = "the oldest" if 0 < len(ids) < expired else "them"
            remedy = f"start the service or raise the stream's limits, and resend {some}"
            command = Command("delivery retry", which, tuple(map(str, ids)))
        yield Problem(DELIVERIES_EXPIRED, cause, remedy, command)
    if errors:
        which = ("--channel", name, "--status", "error")
        remedy, command = "fix the service, and resend", Command("delivery redo", which)
        if not channel.resends:
            remedy = "it takes no resends, so deal with them, and then"
            command = Command("delivery close", which)
        why = [Step("See why:", Command("delivery list", which))]
        cause, all_ = f"{name}: {errors:,} in error", (f"{name}: {{}} in error altogether", errors)
        yield Problem(DELIVERY_ERRORS, cause, remedy, command, more=why, shared=name, summed=all_)


def falling_behind(name: str, lag: int) -> Problem:
    cause = (
        f"{name} has {counted(lag, 'message')} to fetch, and its lag has not fallen for"
        f" {_BEHIND_AFTER_S} s"
    )
    return Problem(CHANNEL_BEHIND, cause, "start the service, or add workers")


class LagTrend:
    """Tells a lag that only grows, or stands still, from one that rises and falls."""

    def __init__(self) -> None:
        self._samples: dict[str, deque[tuple[float, int]]] = {}

    def behind(self, now_s: float, lags: Mapping[str, int]) -> dict[str, int]:
        """Take a sample of each channel's lag, and return those that have not fallen of late."""
        self._samples = {name: self._samples.get(name, deque()) for name in lags if lags[name]}
        found = {}
        for name, samples in self._samples.items():
            samples.append((now_s, lags[name]))
            while len(samples) > 1 and now_s - samples[1][0] >= _BEHIND_AFTER_S:
                samples.popleft()
            if now_s - samples[0][0] >= _BEHIND_AFTER_S:
                # A service that fetches in batches makes a growing lag dip, so ends are compared.
                past, third = [lag for _, lag in samples], max(1, len(samples) // 3)
                if min(past[-third:]) >= max(past[:third]):
                    found[name] = lags[name]
        return found
