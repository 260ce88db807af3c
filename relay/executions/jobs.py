"""The daemon's part in executions: their timers and live frames."""

import asyncio
import json
import math
from functools import partial
from typing import Any, NamedTuple

import apsw

from relay.broker.connection import Broker
from relay.broker.link import Link
from relay.clock import now_ms
from relay.executions import checks, frames, timers
from relay.executions.access import reading
from relay.executions.feature import newest_position, position
from relay.executions.retention import prune
from relay.jobs import Job
from relay.logs import Alarm
from relay.outbox.control import is_paused
from relay.outbox.envelope import Envelope
from relay.pipeline.feature import Context, OpenFeature
from relay.sqlite.handle import handle
from relay.sqlite.steps import Plan, fitting

#: How late a timer can be when it is set to less than this.
_TIMERS_GAP_S = 0.05
#: A step of the wall clock is no commit, so no wait for a stored time is longer than this.
_LONGEST_WAIT_S = 1.0
_SWEEP_BUDGET_S = 0.005
#: A publish only queues, so past this the daemon waits for the server to have read it all.
_MOST_UNREAD_BYTES = 2 * 1024 * 1024
_PAGE_ROWS = 500
_PAGE_BYTES = 2 * 1024 * 1024

_SIZES = f"""
SELECT position, iif(mode = 'best_effort', length(payload), 0) FROM relay_frames
WHERE position > ? ORDER BY position LIMIT {_PAGE_ROWS}
"""

_FRAMES = """
SELECT CAST(e.namespace AS BLOB), CAST(e.lane AS BLOB), CAST(e.id AS BLOB),
    f.attempt, f.ms, f.seq, CAST(f.fields AS BLOB), f.payload
FROM relay_frames AS f CROSS JOIN relay_executions AS e ON e.seq = f.execution
WHERE f.position > ? AND f.position <= ? AND +f.mode = 'best_effort' ORDER BY f.position
"""


class LiveFrame(NamedTuple):
    subject: str
    headers: dict[str, str]
    payload: bytes

    @property
    def size(self) -> int:
        """Of headers and payload together, as the server counts them."""
        lines = "".join(f"{name}: {value}\r\n" for name, value in self.headers.items())
        return len(f"NATS/1.0\r\n{lines}\r\n".encode()) + len(self.payload)


class LivePage(NamedTuple):
    frames: list[LiveFrame]
    position: int
    has_more: bool


class Executions(OpenFeature):
    def __init__(self, context: Context) -> None:
        self._database = database = context.database
        self._retention = context.retention
        self._envelope = context.envelope
        self._memory = context.memory
        position(database.conn, self._memory)
        self._unread_bytes = 0
        self._too_large = Alarm("dropped a best-effort frame")

    def jobs(self) -> list[Job]:
        commits = self._database.commits
        return [
            *self._retention.jobs(self._database, prune, "executions_pruned"),
            Job(self._end_timers, after=commits, gap_s=_TIMERS_GAP_S, upkeep=True),
        ]

    async def before_once(self) -> None:
        await self._end_timers()

    async def run_connected(self, broker: Broker) -> None:
        await Job(partial(self._publish_live, broker.link), after=self._database.commits).run()

    async def _end_timers(self) -> float | None:
        db = handle(self._database.conn)
        if timers.is_sweep_due(db, now_ms()):
            await self._database.run_steps(_sweeps)
        at_ms = timers.next_sweep_ms(db, now_ms())
        return None if at_ms == math.inf else min(_LONGEST_WAIT_S, (at_ms - now_ms()) / 1000)

    async def _publish_live(self, link: Link) -> float | None:
        conn = self._database.conn
        if newest_position(conn) == self._memory["live_position"] or is_paused(conn):
            return None
        page = page_after(conn, self._memory["live_position"], self._envelope)
        # Moved first: a frame that a lost connection may have carried is not sent again.
        self._memory["live_position"] = page.position
        for frame in page.frames:
            if frame.size > link.max_payload:
                # Sent, it would close the connection that the outbox's rows use too.
                self._database.counters.events["live_frames_too_large"] += 1
                limit = link.max_payload
                self._too_large.report(f"it is {frame.size} bytes, and max_payload is {limit}")
            else:
                await link.publish(frame.subject, frame.payload, frame.headers)
                self._database.counters.events["live_frames_published"] += 1
                self._unread_bytes += frame.size
                _raise_swallowed_cancellation()
        if self._unread_bytes > _MOST_UNREAD_BYTES:
            self._unread_bytes = 0
            await link.round_trip()
            _raise_swallowed_cancellation()
        return 0.0 if page.has_more else None


def _sweeps(conn: apsw.Connection) -> Plan:
    while timers.is_sweep_due(handle(conn), now_ms()):
        yield lambda writing: timers.sweep(handle(writing), now_ms(), _SWEEP_BUDGET_S)


def _raise_swallowed_cancellation() -> None:
    # nats-py swallows one that comes while it waits for a server that does not read.
    task = asyncio.current_task()
    if task is not None and task.cancelling():
        raise asyncio.CancelledError


def page_after(conn: apsw.Connection, after: int, envelope: Envelope) -> LivePage:
    """A page bounded in rows and bytes. A position that a restore left too high comes down."""
    with reading(conn) as db:
        newest, found = newest_position(conn), db.execute(_SIZES, (after,))
        taken = fitting((size for _, size in found), _PAGE_BYTES)
        last = found[taken - 1][0] if taken else newest
        stored = db.execute(_FRAMES, (after, last)) if last > after else []
    return LivePage(
        [frame for each in stored if (frame := _live(each, envelope))], last, last < newest
    )


def _live(stored: tuple[Any, ...], envelope: Envelope) -> LiveFrame | None:
    """None if plain SQL has made it unfit to send: it would close the broker's connection."""
    *names, attempt, ms, seq, fields, payload = stored
    try:
        namespace, lane, id_ = (checks.token(name.decode(), "a name") for name in names)
        fields = frames.check_fields(json.loads(fields or "{}"))
    except ValueError:
        return None
    subject = frames.subject_of(namespace, lane, id_, attempt)
    headers = frames.headers_of(frames.FrameId(ms, seq), frames.Mode.BEST_EFFORT, fields)
    # `live` stays in front, or the stream that takes a template's subjects would store these too.
    return LiveFrame(f"live.{envelope.era.subject(subject)}", headers | envelope.headers, payload)
