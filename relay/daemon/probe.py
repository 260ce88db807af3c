"""What one snapshot tells of a database that is not being served: is there work, and when."""

import math
from collections.abc import Iterable, Sequence
from itertools import chain

import apsw
from msgspec import Struct

from relay.backoff import Backoff
from relay.clock import now_ms
from relay.outbox.control import CONTROL
from relay.outbox.source import Outbox
from relay.pipeline.feature import Feature, Probe

#: Rows that are held or fail get a try this often, even if nothing is seen to change.
_FOR_STUCK_ROWS = Backoff(first_s=2.0, cap_s=300.0)
#: Keeps work that a whole opening has left undone from being tried again at once.
_FOR_FEATURES = Backoff(first_s=0.05, cap_s=30.0)
_BACKLOG_ROWS = 1000

_NEXT_RETRY = "SELECT min(retry_at_ms) FROM ({}) WHERE retry_at_ms > ? AND retry_at_ms < 9e999"


class Findings(Struct, frozen=True):
    at_ms: int
    #: When it must next be open: for rows, and for any feature.
    rows_ms: float
    features_ms: float
    #: Tells these due rows from others. None if no row is due, or sending is paused.
    rows: object
    #: Both are 0 in a pause.
    pending: int
    dead: int
    awaits_broker: bool

    @property
    def is_backlog(self) -> bool:
        return bool(self.rows) and self.pending >= _BACKLOG_ROWS

    @property
    def due_ms(self) -> float:
        return min(self.rows_ms, self.features_ms)

    @property
    def is_due(self) -> bool:
        return self.due_ms <= self.at_ms


class Prober:
    """It remembers what an opening could not finish, so that it is not tried without a rest."""

    __slots__ = ("_feature_tries", "_features_ms", "_row_tries", "_rows", "_rows_ms", "_tried_ms")

    def __init__(self) -> None:
        self._rows: object = None
        self._row_tries = self._feature_tries = 0
        self._tried_ms = self._rows_ms = self._features_ms = 0.0

    def read(self, probe: Probe, features: Iterable[Feature]) -> Findings:
        conn, at_ms = probe.conn, probe.now_ms
        epoch, paused = conn.execute(CONTROL).get
        backlogs = {} if paused else {each: each.backlog(conn, at_ms) for each in probe.sources}
        # Even in a pause, the status must learn that a delayed row is due.
        pending = [each for each in probe.sources if paused or backlogs[each].pending]
        rows: object = None
        if any(backlog.oldest_due_at_ms is not None for backlog in backlogs.values()):
            rows = hash((epoch, *backlogs.values(), *(conn.execute(s.top).get for s in pending)))
            rows_ms = probe.when_connected()
            if rows == self._rows and probe.broker:
                rows_ms = min(self._rows_ms, _next_news_ms(conn, pending, self._tried_ms))
        else:
            self._row_tries = 0
            rows_ms = min((s.delayed(conn, now_ms=at_ms)[1] for s in pending), default=math.inf)
        features_ms = min((each.due_ms(probe) for each in features), default=math.inf)
        if not all(source.is_continuous(conn) for source in probe.sources):
            features_ms = at_ms
        if features_ms <= at_ms:
            features_ms = max(features_ms, self._features_ms)
        else:
            self._feature_tries, self._features_ms = 0, 0.0
        count = sum([each.pending for each in backlogs.values()])
        dead = sum([each.dead for each in backlogs.values()])
        return Findings(at_ms, rows_ms, features_ms, rows, count, dead, probe.awaits_broker)

    def finished(self, before: Findings, *, has_sent: bool) -> None:
        """The database was opened on those findings, and did all that it could."""
        self.forget_rows()
        if has_sent:
            self._row_tries = 0
        elif before.rows and not before.awaits_broker:
            self._rows, self._tried_ms = before.rows, before.at_ms
            self._row_tries += 1
            self._rows_ms = now_ms() + _FOR_STUCK_ROWS.delay_s(self._row_tries) * 1000
        if before.features_ms <= before.at_ms:
            self._feature_tries += 1
            self._features_ms = now_ms() + _FOR_FEATURES.delay_s(self._feature_tries) * 1000

    def forget_rows(self) -> None:
        self._rows = None


def _next_news_ms(conn: apsw.Connection, sources: Sequence[Outbox], after_ms: float) -> float:
    """When a row is first due or retried after the last try. An earlier one is held by another."""
    parts = (part for source in sources for part in source.pending)
    found = (conn.execute(_NEXT_RETRY.replace("{}", part), (after_ms,)).get for part in parts)
    due = (source.delayed(conn, now_ms=after_ms)[1] for source in sources)
    return min(filter(None, chain(found, due)), default=math.inf)
