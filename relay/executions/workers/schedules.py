"""Making one execution for each tick of a cron expression, however many workers try to."""

import json
import logging
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from cronsim import CronSim, CronSimError

from relay import clock
from relay.errors import InvalidArgument
from relay.executions import checks
from relay.executions.creation import checked_options, create
from relay.executions.model import Creation
from relay.executions.rows import PART, places
from relay.executions.timers import CLOCK_SLACK_MS
from relay.schema.schema import add_part, has_part
from relay.sqlite.handle import Handle
from relay.text import instant

log = logging.getLogger("relay.executions")

#: Its value is the name of the schedule that made the execution.
TAG = "relay-schedule"

#: A tick that is noticed later than this has been missed.
_GRACE_MS = 60_000

_NICKNAMES = {
    "@HOURLY": "0 * * * *",
    "@DAILY": "0 0 * * *",
    "@MIDNIGHT": "0 0 * * *",
    "@WEEKLY": "0 0 * * 0",
    "@MONTHLY": "0 0 1 * *",
    "@YEARLY": "0 0 1 1 *",
    "@ANNUALLY": "0 0 1 1 *",
}

_STORED = """
SELECT since_ms, reached_ms, ahead FROM relay_schedules WHERE (lane, name, expression) = (?, ?, ?)
"""

_STORE = """
INSERT OR REPLACE INTO relay_schedules (lane, name, expression, since_ms, reached_ms, ahead)
VALUES (?, ?, ?, ?, ?, ?)
"""

_FORGET = "DELETE FROM relay_schedules WHERE (lane, name) = (?, ?) AND expression NOT IN ({})"


class Schedule:
    def __init__(
        self, name: object, lane: str, cron: str, timezone: object, **options: Any
    ) -> None:
        """The options are `retry`, `concurrency_key` and `events`, as for `create`."""
        self.name = checks.token(name, "the schedule's name")
        self.lane = checks.token(lane, "lane")
        self.full_name = f"{self.lane}:{self.name}"
        checks.token(self._execution_id(0), "the schedule's name together with its lane")
        checked_options(**options)
        self._options = options
        self._zone = _zone(timezone)
        fields = " ".join(str(cron).upper().split())
        self._cron = _NICKNAMES.get(fields, fields)
        try:
            next(self._ticks_after(clock.now_ms()))
        except (CronSimError, StopIteration) as error:
            raise InvalidArgument(
                f"{str(cron)[:100]!r} is no schedule: {str(error).lower() or 'it never comes'};"
                ' give minute, hour, day, month and weekday, such as "0 3 * * *"'
            ) from None
        # With another expression it is another schedule, which has missed nothing.
        self.key = (self.lane, self.name, f"{self._zone.key} {self._cron}")

    def quiet_ms(self, db: Handle, now_ms: int) -> range:
        """The times at which `make_due` would write nothing. This only reads."""
        for _, reached_ms, _ in db.execute(_STORED, self.key) if has_part(db, PART) else ():
            next_ms = next(self._ticks_after(max(0, reached_ms)), checks.MAX_INTEGER)
            return range(reached_ms - CLOCK_SLACK_MS, next_ms)
        return range(0)

    def make_due(self, db: Handle, now_ms: int, known_since_ms: int | None = None) -> None:
        """Create what is due, in the open transaction.

        A schedule that the database lacks starts now, or when this worker last found it there:
        during a deploy, a worker with another expression may have replaced it.
        """
        add_part(db, PART)
        start_ms = min(now_ms, known_since_ms or now_ms)
        [(since_ms, reached_ms, text)] = db.execute(_STORED, self.key) or [
            (start_ms, start_ms, "[]")
        ]
        ahead = json.loads(text)
        if reached_ms > now_ms + CLOCK_SLACK_MS:
            log.warning(
                "the clock was set back; the schedule %s goes on, but for the ticks that it has"
                " made already, from %s to %s",
                *(self.name, instant(max(since_ms, now_ms)), instant(reached_ms)),
            )
            ahead.append([since_ms, reached_ms])
            since_ms = reached_ms = now_ms
        for tick_ms in self._due(max(0, reached_ms), now_ms):
            if next(self._ticks_after(max(0, reached_ms))) < tick_ms:
                since_ms = tick_ms - 1
            if not any(first < tick_ms <= last for first, last in ahead):
                self.make(db, tick_ms, self._execution_id(tick_ms))
            reached_ms = tick_ms
        ahead = [[first, last] for first, last in ahead if last > now_ms]
        db.execute(_STORE, (*self.key, since_ms, reached_ms, json.dumps(ahead)))

    def make(self, db: Handle, tick_ms: int, execution_id: str | None = None) -> Creation:
        payload = {"tick": clock.from_ms(tick_ms).astimezone(self._zone).isoformat()}
        tags = {TAG: self.name}
        return create(db, self.lane, payload, execution_id=execution_id, tags=tags, **self._options)

    def forget_other_expressions(self, db: Handle, current: Sequence["Schedule"]) -> None:
        """So one that is changed back starts with its next tick, as any new one does."""
        kept = [each.key[2] for each in current if each.key[:2] == self.key[:2]]
        db.execute(_FORGET.format(places(len(kept))), (self.lane, self.name, *kept))

    def _due(self, reached_ms: int, now_ms: int) -> list[int]:
        """Every tick within the grace. Failing that, the latest of those that were missed."""
        # It looks ever further back, so a long outage costs few steps whatever it missed.
        span_ms = _GRACE_MS
        while True:
            since_ms = max(reached_ms, now_ms - span_ms)
            ticks = list(takewhile(lambda at_ms: at_ms <= now_ms, self._ticks_after(since_ms)))
            if ticks or since_ms == reached_ms:
                return ticks if span_ms == _GRACE_MS else ticks[-1:]
            span_ms *= 2

    def _ticks_after(self, at_ms: int) -> Iterator[int]:
        for tick in CronSim(self._cron, clock.from_ms(at_ms).astimezone(self._zone)):
            # Around a change of daylight saving time, it may give an earlier time, or one twice.
            if (tick_ms := clock.to_ms(tick, "a tick")) > at_ms:
                yield (at_ms := tick_ms)

    def _execution_id(self, tick_ms: int) -> str:
        return f"{self.full_name}:{clock.from_ms(tick_ms):%Y%m%dT%H%M%SZ}"


def _zone(timezone: object) -> ZoneInfo:
    name = str(timezone).strip()
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        for known in available_timezones():
            if known.lower() == name.lower():
                return ZoneInfo(known)
    raise InvalidArgument(
        f"{name[:100]!r} is no time zone that this machine knows; give one such as Europe/Oslo,"
        " or install tzdata"
    )
