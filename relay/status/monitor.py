"""Where the daemon's snapshots are shown: the four HTTP routes, and the status file."""

import asyncio
import hmac
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from prometheus_client.core import Metric

from relay.broker.changes import Change, Refused
from relay.errors import ConfigError
from relay.jobs import Job, Signal, about
from relay.logs import log
from relay.outbox.row import Reason
from relay.pipeline.feature import Feature
from relay.problems import Problem
from relay.status.commands import Commands
from relay.status.history import SAMPLE_EVERY_S, History, Viewers
from relay.status.http import HttpServer, Query, Response, cannot_listen, metrics_route
from relay.status.metrics import metrics
from relay.status.model import Snapshot
from relay.status.page.layout import render
from relay.status.page.view import View
from relay.status.status_file import DaemonStatus, StatusFiles, link_to
from relay.status.verdict import FAILING, REFUSALS, SILENCE_S, Verdict, judge_many, judge_one

DEFAULT_LISTEN = ("127.0.0.1", 8322)

#: Of a core, for gathering the status of thousands of databases.
_SHARE, _AT_LEAST_EVERY_S = 0.002, 5.0
_USUAL_HEADER_BYTES = 1024
_REACHED_AT = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(eq=False)
class Monitor:
    """It answers in HTTP threads, from snapshots and the last list of streams alone."""

    _listen: tuple[str, int] | None
    _snapshot: Callable[[], Snapshot]
    #: A value that changes whenever the snapshot may. It is far cheaper to get.
    _activity: Callable[[], object]
    #: After this the snapshots are taken often, for a while.
    _changed: Signal
    _commands: Commands
    _servers: list[str]
    _stream_changes: Callable[[Refused], list[Change]]
    _dead_holds_key: bool = True
    #: The process's own.
    features: Sequence[Feature] = ()
    #: It is given the page's link, with the secret.
    on_listening: Callable[[str], None] = lambda _: None
    #: It is given the health in a few words, whenever they change.
    on_summary: Callable[[str], None] = lambda _: None

    def __post_init__(self) -> None:
        self.viewers, self._history = Viewers(), History()
        self._files = StatusFiles(self._commands)
        self._is_closed = False
        self._http: HttpServer | None = None
        self._url: str | None = None
        self._secret = ""
        self._published, self._moved_at_s = 0, time.monotonic()
        self._silent_s = 0
        self._basis: object = None
        self._summary = ""
        self._changes, self._changed_at_s = 0, time.monotonic()
        self.jobs = [Job(self._tick, after=self._changed, gap_s=SAMPLE_EVERY_S)]

    def collect(self) -> Iterator[Metric]:
        now = self._now()
        return metrics(now, self._judge(now), are_many=bool(self._commands.databases))

    def bind_at_start(self, *, active: bool) -> None:
        try:
            self._bind()
        except OSError as error:
            assert self._listen is not None
            failure = cannot_listen(self._listen, error)
            # Another relay may have the default port, and that is no reason to hold up messages.
            if isinstance(failure, ConfigError) or (active and self._listen != DEFAULT_LISTEN):
                raise failure from None
            log.warning("no HTTP until its port is free", cause=str(failure))

    async def try_to_bind(self) -> None:
        with suppress(OSError):
            self._bind()

    def close(self) -> None:
        self._is_closed = True
        self._files.close()
        if self._http is not None:
            self._http.close()

    def _bind(self) -> None:
        if self._http is not None or self._listen is None or self._is_closed:
            return
        routes = {
            "/": self._page,
            "/metrics": metrics_route(self),
            "/healthz": lambda _: self._probe("healthy"),
            "/readyz": lambda _: self._probe("ready"),
        }
        self._secret = self._secret or self._files.secret()
        self._http = HttpServer(self._listen, routes)
        host = _REACHED_AT.get(self._listen[0], self._listen[0])
        self._url = f"http://{f'[{host}]' if ':' in host else host}:{self._http.server_address[1]}/"
        self.on_listening(link_to(self._url, self._secret))

    def _now(self) -> Snapshot:
        now = self._snapshot()
        repairs: Sequence[Problem] = ()
        if (refused := _refused(now)) != Refused():
            anyway = self._stream_changes(Refused())
            changes = (each for each in self._stream_changes(refused) if each not in anyway)
            repairs = tuple(
                Problem(FAILING, c.cause, c.remedy, c.command, shared=c.gives_subjects_to)
                for c in changes
            )
        problems = tuple(problem for each in self.features for problem in each.problems())
        figures = [row for each in self.features for row in each.figures()]
        health = replace(now.health, stream_repairs=repairs, problems=problems)
        return replace(now, health=replace(health, silent_s=self._silent_s), shared=figures)

    def _judge(self, now: Snapshot) -> Verdict:
        if self._commands.databases:
            return judge_many(now.databases, now.health)
        return judge_one(now.databases[0], now.health)

    def _page(self, query: Query) -> Response:
        self.viewers.view()
        now, given = self._now(), query.get("secret", "").encode(errors="replace")
        has_secret = hmac.compare_digest(given, self._secret.encode())
        # Those for stuck rows are in the verdict already.
        advice = self._stream_changes(Refused()) if has_secret else []
        about = self._commands, self._servers, advice, self._secret * has_secret, bool(given)
        view = View(now, self._judge(now), self._history, *about)
        if not has_secret or not self._commands.databases:
            return render(view)
        named = (each for each in now.databases if each.name == query.get("database"))
        if (database := next(named, None)) is None:
            return render(replace(view, search=query.get("search", query.get("database", ""))))
        plotted = self.viewers.view_database(database.name)
        return render(view.of_database(database, plotted))

    def _probe(self, quality: str) -> Response:
        health = self._snapshot().health
        return Response(200 if getattr(health, quality) else 503, f"{health.summary}\n".encode())

    async def _tick(self) -> float:
        """Returns the seconds until the next. A busy machine does not lengthen them."""
        await self.try_to_bind()
        began_s, problems = time.thread_time(), [each.problems() for each in self.features]
        if self._basis != (basis := (self._activity(), problems, self._silent_s, self._url)):
            self._basis, self._last = basis, (now := self._now())
            self._status = DaemonStatus.of(now, self._commands, self._dead_holds_key, self._url)
        self._sample(self._last)
        status, rest_s = self._status, (time.thread_time() - began_s) / _SHARE
        if self._summary != (summary := status.health.summary):
            self._summary = summary
            self.on_summary(summary)
        if status.health.active and not self._is_closed and self._files.is_due(status):
            await asyncio.to_thread(self._files.write, status)
        wait_s = about(min(_AT_LEAST_EVERY_S, max(self._pause_s(), rest_s)))
        # A change cuts the wait short, but not the rest that a costly snapshot has earned.
        owed_s = max(0.0, min(wait_s, rest_s) - SAMPLE_EVERY_S)
        await asyncio.sleep(owed_s)
        return wait_s - owed_s

    def _pause_s(self) -> float:
        """It grows while nothing happens, and nothing is waiting to."""
        now, now_s = self._last, time.monotonic()
        is_waiting = now.has_due or not now.health.ready or self.viewers.is_watching
        if is_waiting or self._changes != self._changed.count:
            self._changes, self._changed_at_s = self._changed.count, now_s
        return max(SAMPLE_EVERY_S, 2 * (now_s - self._changed_at_s))

    def _sample(self, now: Snapshot) -> None:
        now_s, published = time.monotonic(), now.counters.events["published"]
        self._history.sample(now_s, now.counters, now.total.pending)
        for database in now.databases if (plotted := self.viewers.plotted) else ():
            if each := plotted.get(database.name):
                each.history.sample(now_s, each.counters, database.status.total.pending)
        if published != self._published or not (now.has_due and now.health.connected_to):
            self._published, self._moved_at_s = published, now_s
        self._silent_s = max([0, *(s for s in SILENCE_S if now_s - self._moved_at_s >= s)])


def _refused(now: Snapshot) -> Refused:
    """The rows for which a stream may have to change."""
    refused = Refused()
    for problem in (each for status in now.statuses for each in status.problems if each.subjects):
        refused.lost.setdefault(str(problem.shared), set()).update(problem.subjects)
    for stuck in (stuck for status in now.statuses for stuck in status.stuck.rows):
        subject, size = stuck.sent_subject, stuck.row["body_bytes"]
        size += _USUAL_HEADER_BYTES * (stuck.reason == Reason.INVALID)
        if stuck.reason == Reason.NO_STREAM:
            refused.homeless[subject] = stuck.family
        elif stuck.reason in REFUSALS:
            refused.sizes[subject] = max(size, refused.sizes.get(subject, 0))
    return refused
