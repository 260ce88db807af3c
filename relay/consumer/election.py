"""Choosing which of a channel's consumers is active, since two would each miss the other's keys.

The active one keeps asking the broker about the channel, and has the reply sent to an inbox that
they all hear. So a heartbeat needs no permission beyond those for consuming. The order of messages
does not rest on the election: two that are active at once only wait for each other.
"""

import hashlib
import math
import secrets
import time
from contextlib import AbstractAsyncContextManager

from nats.aio.client import Client

from relay.broker.pull import Msg, subscribed

HEARTBEAT_S = 0.5
_SILENCE_S = 3 * HEARTBEAT_S
_RESIGNED = "-resigned"


class Election:
    """For one connection. Of two that are active, the one that began later gives way."""

    def __init__(self, nc: Client, info_subject: str, stream: str, channel: str) -> None:
        self._nc = nc
        self._info_subject = info_subject
        name = hashlib.sha256(f"{stream} {channel}".encode()).hexdigest()[:32]
        self._inbox = f"{nc.new_inbox().rpartition('.')[0]}.{name}"
        #: Ours, while this consumer is the active one.
        self._term: str | None = None
        self._listening_since_s = time.monotonic()
        #: The latest heartbeat of each other consumer, by its term.
        self._heard_at_s: dict[str, float] = {}
        self._has_heard = False

    @property
    def is_active(self) -> bool:
        return self._term is not None

    @property
    def has_rival(self) -> bool:
        return bool(self._heard_at_s)

    def listening(self) -> AbstractAsyncContextManager[object]:
        return subscribed(self._nc, f"{self._inbox}.*", self._on_heartbeat)

    def is_vacant(self, is_in_use: bool, ack_wait_s: float) -> bool:
        """`is_in_use` says whether the broker has a request or an unanswered message."""
        now_s = time.monotonic()
        if not self._has_heard:
            return not is_in_use or now_s - self._listening_since_s > _SILENCE_S
        # A slow handler can keep its loop from beating. It has as long as the broker gives it.
        patience_s = max(_SILENCE_S, ack_wait_s * is_in_use)
        return now_s - max(self._heard_at_s.values(), default=-math.inf) > patience_s

    async def claim(self) -> None:
        self._heard_at_s.clear()
        self._term = f"{time.time_ns():020}{secrets.token_hex(4)}"
        await self.beat()

    async def beat(self) -> None:
        if self._term:
            await self._announce(self._term)

    async def resign(self) -> None:
        term, self._term = self._term, None
        if term:
            await self._announce(term + _RESIGNED)

    async def _announce(self, token: str) -> None:
        await self._nc.publish(self._info_subject, b"", f"{self._inbox}.{token}")

    async def _on_heartbeat(self, heartbeat: Msg) -> None:
        term, resigned, _ = heartbeat.subject.rpartition(".")[2].partition(_RESIGNED)
        if resigned:
            self._heard_at_s.pop(term, None)
        elif self._term is None or term < self._term:
            self._heard_at_s[term], self._has_heard = time.monotonic(), True
            await self.resign()
        elif term != self._term:
            await self.beat()
