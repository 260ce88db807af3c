"""Gathering what the page shows ahead of time, so that a request runs no query."""

import asyncio
import time
from dataclasses import replace
from functools import partial
from math import inf
from typing import NoReturn

from relay.clock import now_ms
from relay.daemon.active import ActiveRelay, alongside
from relay.daemon.http import Response
from relay.daemon.metrics import Metrics
from relay.daemon.page.document import respond_with
from relay.daemon.page.facts import Facts
from relay.daemon.page.history import SAMPLE_EVERY_S, History
from relay.daemon.page.stuck import Stuck, find_stuck
from relay.daemon.runtime import Runtime
from relay.daemon.settings import Settings
from relay.daemon.vitals import Vitals

# A search takes as long as the backlog is large, so it is held to a share of the time.
_SEARCH_SHARE = 0.001
# While somebody is looking, or when what was last found is surely out of date.
_URGENT_SEARCH_SHARE = 0.03
_WATCHED_FOR_S = 10.0
# Longer than the cap of the backoff, so a row that is still failing has failed within it.
_SUSPECT_FOR_S = 60.0


class StatusPage:
    def __init__(self, settings: Settings, vitals: Vitals, metrics: Metrics) -> None:
        self._facts = Facts(settings, vitals, metrics, History(metrics))
        self._relay: ActiveRelay | None = None
        self._stuck: list[Stuck] = []
        self._viewed_at_s = -inf

    async def run(self, relay: ActiveRelay) -> NoReturn:
        """Gathers what the page shows, on the loop, for as long as the relay is active."""
        self._relay = relay
        async with alongside(self._keep_searching(relay.runtime)):
            while True:
                self._facts.history.sample(time.monotonic())
                await asyncio.sleep(SAMPLE_EVERY_S)

    def respond(self) -> Response:
        """Called in an HTTP thread, on a standby too. It runs no query."""
        self._viewed_at_s = time.monotonic()
        if (relay := self._relay) is None:
            return respond_with(self._facts)
        facts = replace(
            self._facts,
            stuck=self._stuck,
            losses=relay.streams.losses,
            cannot_create_stream=relay.streams.cannot_create.cause,
            channels=relay.channels.figures,
            lanes=relay.executions.counts,
        )
        return respond_with(facts)

    async def _keep_searching(self, runtime: Runtime) -> NoReturn:
        while True:
            changes, started_s = runtime.wakeup.changes, time.monotonic()
            signs = self._signs()
            self._stuck = await self._search(runtime)
            took_s = time.monotonic() - started_s
            while True:
                await asyncio.sleep(SAMPLE_EVERY_S)
                now_s = time.monotonic()
                watched = now_s - self._viewed_at_s < _WATCHED_FOR_S
                share = _URGENT_SEARCH_SHARE if watched or self._signs() != signs else _SEARCH_SHARE
                rested = (now_s - started_s) * share >= took_s
                if rested and runtime.wakeup.changes != changes and self._suspects_trouble():
                    break

    async def _search(self, runtime: Runtime) -> list[Stuck]:
        holds = runtime.settings.policy.dead_holds_key
        search = partial(find_stuck, now_ms=now_ms(), dead_holds_key=holds)
        found = []
        for source in runtime.sources:
            found += await runtime.database.read(partial(search, source=source))
        return found

    def _signs(self) -> tuple[int, int, str | None]:
        facts = self._facts
        return facts.metrics.dead, facts.metrics.held_keys, facts.vitals.connected_to

    def _suspects_trouble(self) -> bool:
        metrics, recent = self._facts.metrics, self._facts.history.last(_SUSPECT_FOR_S)
        failing = recent is not None and recent.failures_per_s > 0
        return bool(self._stuck or metrics.dead or metrics.held_keys or failing)
