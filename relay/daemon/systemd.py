"""Telling systemd how the service is doing, by the protocol of sd_notify(3)."""

import os
import socket
from collections.abc import Callable
from contextlib import suppress

from relay.jobs import Job
from relay.status.model import Health


def notify(*assignments: str) -> None:
    address = os.environ.get("NOTIFY_SOCKET", "")
    if not address.startswith(("/", "@")):
        return
    # Each line is an assignment, so the text of one must not start another.
    message = "\n".join(" ".join(assignment.split()) for assignment in assignments)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, suppress(OSError):
        sender.setblocking(False)
        sender.sendto(message.encode(), "\0" + address[1:] if address[0] == "@" else address)


def watchdog(health: Callable[[], Health]) -> list[Job]:
    """Feed it, if there is one, for as long as the work goes round."""

    async def feed() -> None:
        if health().healthy:
            notify("WATCHDOG=1")

    return [Job(feed, limit_s / 4)] if (limit_s := watchdog_s()) else []


def watchdog_s() -> float | None:
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
    return int(microseconds) / 1e6 if ours and microseconds.isdecimal() else None
