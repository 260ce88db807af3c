"""Reading a database's status: once, or again and again while the daemon has it open."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import inf
from typing import TYPE_CHECKING

import apsw

from relay.clock import now_ms
from relay.features import FEATURES
from relay.jobs import Job, about
from relay.outbox.control import is_paused
from relay.outbox.row import Ack
from relay.outbox.source import Source
from relay.outbox.totals import QUICK_ROWS, Oldest, unsettled
from relay.outbox.view import View
from relay.pipeline.feature import Context, OpenFeature
from relay.pipeline.state import SourceState
from relay.schema.schema import parts_of
from relay.status.history import Viewers
from relay.status.model import IDLE, DatabaseStatus, Live
from relay.status.stuck import StuckRows, find_stuck

if TYPE_CHECKING:
    from relay.pipeline.supervisor import Supervisor

_EMPTY = SourceState()
_EVERY_S, _GAP_S, _SHARE = 1.0, 0.5, 0.01
#: Of the time, for searches of the whole backlog: as a rule, and while somebody looks at the page
#: or what was last found is surely out of date.
_SEARCH_SHARE, _URGENT_SHARE = 0.001, 0.03
#: Longer than the cap of the backoff, so a row that is still failing has failed within it.
_SUSPECT_FOR_S = 60.0


def read_status(
    conn: apsw.Connection,
    sources: Sequence[View],
    live: Live = IDLE.live,
    *,
    dead_holds_key: bool = True,
    exact: bool = False,
    parts: frozenset[str] | None = None,
) -> DatabaseStatus:
    """Call it in one snapshot. `live` is what a daemon knows beside the file.

    Pending and dead rows are counted exactly. Unless it is `exact`, all else is found among the
    oldest of them, so that the time does not grow with the backlog.
    """
    at_ms, paused = now_ms(), is_paused(conn)
    states, stuck = {}, StuckRows()
    for source in sources:
        backlog = source.backlog(conn, at_ms)
        state = _EMPTY
        if backlog.pending or backlog.dead or paused or source.stopped:
            state = SourceState(**vars(backlog), paused=paused, stopped=source.stopped)
        if backlog.pending or backlog.dead:
            is_whole = exact or max(backlog.pending, backlog.dead) <= QUICK_ROWS
            view = source if is_whole else Oldest(conn, source, QUICK_ROWS)
            delayed, failing, held_keys = unsettled(conn, view, at_ms)
            state = replace(state, delayed=delayed, failing=failing, held_keys=held_keys)
            if backlog.dead or failing or not is_whole:
                beyond = None if is_whole else (source, live.failing_ids)
                stuck += find_stuck(conn, view, at_ms, dead_holds_key=dead_holds_key, beyond=beyond)
        states[source.name] = state
    if (
        stuck.is_partial
        and live.held >= max(1, stuck.held)
        and any(s.dead for s in states.values())
    ):
        stuck = replace(stuck, held=live.held, is_partial=False)
    if all(state is _EMPTY for state in states.values()):
        states = {}
    has = {None, *(parts or parts_of(conn))}
    reports = [feature.read(conn) for feature in FEATURES if feature.part in has]
    problems = tuple(problem for each in reports for problem in each.problems)
    figures = tuple(row for each in reports for row in each.figures)
    status = DatabaseStatus(states, stuck, problems, figures, live)
    return IDLE if status == IDLE else status


class StatusReader(OpenFeature):
    """Reads an open database's status ahead of time, so that no request runs a query."""

    def __init__(
        self,
        context: Context,
        supervisors: "Sequence[Supervisor]",
        features: Sequence[OpenFeature],
        viewers: Viewers,
        last: DatabaseStatus = IDLE,
    ) -> None:
        """`last` stands until the first read, so that opening a database hides no problem."""
        self._context = context
        self._supervisors = supervisors
        self._features = tuple(features)
        self._viewers = viewers
        self._read = last
        #: What the database had come to when it was last read. None before that.
        self._basis: object = None
        self._live = last.live
        self.published_at_ms = last.live.published_at_ms
        self._signs: object = None
        self._searched_commits, self._searched_at_s, self._search_took_s = -1, -inf, 0.0

    @property
    def current(self) -> DatabaseStatus:
        """Any thread may ask: each part is replaced whole, and never changed."""
        read, features = self._read, self._features
        live = replace(
            self._live,
            published_at_ms=self.published_at_ms,
            cannot_write=self._context.database.cannot_write.cause,
            problems=tuple(problem for each in features for problem in each.problems()),
        )
        figures = (*read.figures, *(row for each in features for row in each.figures()))
        # The supervisors count more often, and know the keys that wait in memory.
        counted = {each.source.name: each.state for each in self._supervisors}
        sources = counted if self._basis else read.sources
        return replace(read, sources=sources, figures=figures, live=live)

    def jobs(self) -> list[Job]:
        commits = self._context.database.commits
        return [
            Job(self._refresh, None, commits, _GAP_S, _SHARE, upkeep=True),
            Job(self._search, after=commits, gap_s=2 * _GAP_S, upkeep=True),
        ]

    def on_published(self, conn: apsw.Connection, source: Source, acks: list[Ack]) -> None:
        self.published_at_ms = now_ms()
        self._viewers.count(self._context.name, acks)

    async def _refresh(self) -> float | None:
        # A delayed row falls due with no commit, and may then be held.
        delayed = [each.state.delayed for each in self._supervisors]
        if (basis := (self._context.database.commits.count, delayed)) != self._basis:
            self._read = await self._context.database.read(self._read_status)
            self._basis = basis
        return about(_EVERY_S) if self._read.total.pending else None

    async def _search(self) -> float | None:
        """Look past the oldest rows for those that are stuck, where there is a sign of any."""
        total, now_s = self.current.total, time.monotonic()
        failed_at_s = max(each.recorder.failed_at_s for each in self._supervisors)
        signs = total.dead, total.held_keys, now_s - failed_at_s < _SUSPECT_FOR_S
        commits = self._context.database.commits.count
        if not self._basis:
            return _GAP_S
        if max(total.pending, total.dead) <= QUICK_ROWS or commits == self._searched_commits:
            return None
        if not (any(signs) or self._live.failing_ids):
            return None
        is_urgent = self._viewers.is_watching or signs != self._signs
        share = _URGENT_SHARE if is_urgent else _SEARCH_SHARE
        if (now_s - self._searched_at_s) * share < self._search_took_s:
            return 2 * _GAP_S
        stuck = await self._context.database.read(self._find_stuck)
        ids = tuple(each.row["id"] for each in stuck.failing)
        self._live = replace(self._live, held=stuck.held, failing_ids=ids)
        self._read = replace(self._read, stuck=stuck)
        self._signs, self._searched_commits = signs, commits
        self._searched_at_s, self._search_took_s = now_s, time.monotonic() - now_s
        return None

    def _read_status(self, conn: apsw.Connection) -> DatabaseStatus:
        holds_key = self._context.policy.dead_holds_key
        return read_status(conn, self._context.sources, self._live, dead_holds_key=holds_key)

    def _find_stuck(self, conn: apsw.Connection) -> StuckRows:
        find = partial(find_stuck, conn, dead_holds_key=self._context.policy.dead_holds_key)
        return sum((find(source, now_ms()) for source in self._context.sources), StuckRows())
