"""Telling systemd how the service is doing, by the protocol of sd_notify(3)."""

import asyncio
import os
import socket
from contextlib import suppress

from relay.daemon.vitals import Vitals


def notify(*assignments: str) -> None:
    address = os.environ.get("NOTIFY_SOCKET", "")
    if not address.startswith(("/", "@")):
        return
    # Each line is an assignment, so the text of one must not start another.
    message = "\n".join(" ".join(assignment.split()) for assignment in assignments)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, suppress(OSError):
        sender.setblocking(False)
        sender.sendto(message.encode(), "\0" + address[1:] if address[0] == "@" else address)


async def keep_reporting(vitals: Vitals) -> None:
    """Send STATUS when it changes, and feed the watchdog for as long as the work goes round."""
    if "NOTIFY_SOCKET" not in os.environ:
        return
    watchdog_s = _watchdog_s()
    reported = None
    while True:
        if (summary := vitals.summary) != reported:
            reported = summary
            notify(f"STATUS={summary}")
        if watchdog_s and vitals.healthy:
            notify("WATCHDOG=1")
        await asyncio.sleep(min(1.0, watchdog_s / 3) if watchdog_s else 1.0)


def _watchdog_s() -> float | None:
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
    return int(microseconds) / 1e6 if ours and microseconds.isdecimal() else None
