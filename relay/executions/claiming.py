"""Handing a worker the best execution that it can take."""

import math
import os
from bisect import bisect_right
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from relay import clock
from relay.executions import checks, rows, timers
from relay.executions.access import chances, reading, writing
from relay.executions.event_log import announce_all
from relay.executions.model import Lease, State, with_holder
from relay.executions.operations import stop
from relay.executions.rows import NO_TIMER, Row
from relay.executions.steps import Holder, Step, stored_steps
from relay.executions.waitpoints import used_signals
from relay.schema.schema import has_part
from relay.sqlite.handle import Connection, Handle

_RELEASE_ROWS = 1000

_DELAYED = """
FROM relay_executions INDEXED BY relay_executions_delayed
WHERE state = 'waiting' AND timer_at_ms IS NOT NULL AND blocked = 0 AND lane = :lane
"""

_LANE = f"""
SELECT EXISTS (SELECT 1 FROM relay_lanes WHERE lane = :lane AND paused), min(timer_at_ms) {_DELAYED}
"""

# Those that are not due stay out of the index that claim walks, however many they are.
_RELEASE_DUE = f"""
UPDATE relay_executions SET {NO_TIMER}, updated_at_ms = max(updated_at_ms, timer_at_ms)
WHERE seq IN (SELECT seq {_DELAYED} AND timer_at_ms <= :now_ms LIMIT {_RELEASE_ROWS})
"""

_SERVED = "UPDATE relay_lanes SET served_until_ms = ? WHERE lane = ?"

_READY = f"""
{rows.SELECT} INDEXED BY relay_executions_ready
WHERE state = 'waiting' AND timer_at_ms IS NULL AND blocked = 0 AND lane = ? AND needs {{}} ?
  AND (deadline_at_ms IS NULL OR deadline_at_ms > ?)
ORDER BY needs, priority DESC, seq LIMIT +?
"""

_READY_FROM, _READY_WITH = _READY.format(">="), _READY.format("=")

_ACQUIRE = """
UPDATE relay_executions
SET state = 'running', lease_epoch = lease_epoch + 1, worker = ?, timer_at_ms = ?,
    held_until_ms = iif(concurrency_key IS NULL, NULL, ?),
    lease_id = printf('%s%08x', ?, seq & 0xffffffff),
    timer_set_at_ms = ?, updated_at_ms = ?, started_at_ms = coalesce(started_at_ms, ?)
WHERE seq IN ({})
"""

_PAYLOADS = """
SELECT execution, body FROM relay_execution_data WHERE execution IN ({}) AND kind = 'payload'
"""


def claim(
    conn: Connection,
    lane: str,
    *,
    worker: str | None = None,
    capabilities: Iterable[str] | None = None,
    ttl: float = 30.0,
    timeout: float | None = 0.0,
) -> Lease | None:
    """Lease the due execution of highest priority, then the oldest, whose needs the worker meets.

    Returns None if there is none within `timeout` seconds; a `timeout` of None waits for ever.
    """
    claimant = Claimant(lane, worker, capabilities, ttl)
    for _ in chances(conn, timeout, partial(claimant.next_chance_ms, conn)):
        if lease := claimant.claim(conn):
            return lease
    return None


class Claim(NamedTuple):
    lease: Lease
    steps: dict[str, Step]
    #: The claimant must release the execution's key, with `leases.release_keys`.
    holds_key: bool


class Claimant:
    """One worker's standing request."""

    def __init__(
        self,
        lane: str,
        worker: str | None,
        capabilities: Iterable[str] | None,
        ttl: float,
        *,
        holds_keys: bool = False,
        rate_period_s: float = 0,
        database: str | None = None,
    ) -> None:
        if worker is None:
            worker = f"{os.uname().nodename}:{os.getpid()}"
        self._lane = checks.token(lane, "lane")
        self._worker = checks.label(worker, "worker")
        self._offered = checks.capabilities(capabilities)
        self._ttl_ms = checks.ttl_ms(ttl)
        self._holds_keys = holds_keys
        self._database = database
        self._rate_period_ms = round(rate_period_s * 1000)

    def claim(self, conn: Connection) -> Lease | None:
        found = self.next(conn)
        return found and with_holder(found.lease, Holder(conn, found.steps))

    def next(self, conn: Connection) -> Claim | None:
        while True:
            with writing(conn) as (db, now_ms):
                claims, look_again = self.take(db, now_ms, 1)
            if claims or not look_again:
                return claims[0] if claims else None

    def take(self, db: Handle, now_ms: int, most: int) -> tuple[list[Claim], bool]:
        """Lease up to so many in the open transaction, and say whether another might find more.

        A backlog of timers is worked off in several short transactions rather than a long one.
        """
        if not has_part(db, rows.PART):
            return [], False
        if swept := timers.is_sweep_due(db, now_ms):
            timers.sweep(db, now_ms)
        is_paused, due_ms = self._lane_state(db)
        if is_paused:
            return [], swept
        if due_ms <= now_ms:
            db.execute(_RELEASE_DUE, {"lane": self._lane, "now_ms": now_ms})
            if self._lane_state(db)[1] <= now_ms:
                return [], True
        best = self._best(db, now_ms, most)
        claims = self.acquire(db, best, now_ms) if best else []
        return claims, swept or len(claims) < len(best)

    def next_chance_ms(self, conn: Connection) -> float:
        """From when a claim is worth its write lock. Infinite if only a commit can make it so."""
        with reading(conn) as db:
            if not has_part(db, rows.PART):
                return math.inf
            now_ms, (is_paused, due_ms) = clock.now_ms(), self._lane_state(db)
            if not is_paused and self._best(db, now_ms, 1):
                return 0
            return min(timers.next_sweep_ms(db, now_ms), math.inf if is_paused else due_ms)

    def _lane_state(self, db: Handle) -> tuple[bool, float]:
        """Whether it is paused, and when the first of its delayed executions is due."""
        [(is_paused, due_ms)] = db.execute(_LANE, {"lane": self._lane})
        return is_paused, math.inf if due_ms is None else due_ms

    def _best(self, db: Handle, now_ms: int, most: int) -> list[Row]:
        """Compare the heads of each set of needs that the worker meets, and jump over the rest."""
        heads: list[Row] = []
        sought: str | None = ""
        while sought is not None:
            found = rows.select(db, _READY_FROM, (self._lane, sought, now_ms, 1))
            # Needs that are not UTF-8 read as lower than they sort, and would be found for ever.
            if not found or (head := found[0]).needs < sought:
                break
            if set(head.capabilities).issubset(self._offered):
                if most > 1:
                    found = rows.select(db, _READY_WITH, (self._lane, head.needs, now_ms, most))
                heads += found
            sought = _next_worth_seeking(head, self._offered)
        return sorted(heads, key=lambda row: (-row.priority, row.seq))[:most]

    def acquire(self, db: Handle, found: list[Row], now_ms: int) -> list[Claim]:
        seqs = [row.seq for row in found]
        payloads = dict(db.execute(_PAYLOADS.format(rows.places(len(seqs))), seqs))
        salt, expires_at_ms = os.urandom(12).hex(), now_ms + self._ttl_ms
        claims, seqs, events = [], [], []
        told = {"state": "running", "worker": self._worker, "expires_at_ms": expires_at_ms}
        for row in found:
            tags, signals = row.decoded_tags(), used_signals(db, row)
            if cause := _why_malformed(db, row, tags is not None, row.seq in payloads):
                reason = f"the execution is malformed: {cause}; correct it with SQL, and replay it"
                stop(db, row, State.FAILED, now_ms, reason=reason, permanent=True)
                continue
            lease = Lease(
                id=f"{salt}{row.seq & 0xFFFFFFFF:08x}",
                execution_id=row.id,
                attempt=row.attempt,
                epoch=row.lease_epoch + 1,
                worker=self._worker,
                namespace=row.namespace,
                lane=row.lane,
                tags=tags or {},
                ttl=self._ttl_ms / 1000,
                expires_at_ms=expires_at_ms,
                deadline_at_ms=row.deadline_at_ms,
                waitpoint=row.waitpoint,
                signal=next((each for each in signals if each.id == row.resumed_by), None),
                timed_out=row.waitpoint is not None and row.resumed_by is None,
                payload=payloads[row.seq],
                signals=signals,
                database=self._database,
            )
            details = {"lease_id": lease.id, "lease_epoch": lease.epoch, **told}
            events.append((row, "lease.acquired", details))
            holds_key = self._holds_keys and row.concurrency_key is not None
            claims.append(Claim(lease, stored_steps(db, row), holds_key))
            seqs.append(row.seq)
        held_until_ms = expires_at_ms if self._holds_keys else None
        values = (self._worker, expires_at_ms, held_until_ms, salt, now_ms, now_ms, now_ms, *seqs)
        db.execute(_ACQUIRE.format(rows.places(len(seqs))), values)
        self.mark_served(db, now_ms)
        announce_all(db, events, now_ms)
        return claims

    def mark_served(self, db: Handle, now_ms: int) -> None:
        """Tell `status` that the lane has a worker."""
        db.execute(_SERVED, (now_ms + self._rate_period_ms, self._lane))


def _next_worth_seeking(row: Row, offered: list[str]) -> str | None:
    """Needs above the row's with no subset of `offered` in between, or None if none is left."""
    names = row.capabilities
    lacking = next((at for at, name in enumerate(names) if name not in offered), None)
    if lacking is None:
        return f"{row.needs} "
    for at in range(lacking, -1, -1):
        above = bisect_right(offered, names[at])
        if above < len(offered):
            return rows.needs_of([*names[:at], offered[above]])
    return None


def _why_malformed(db: Handle, row: Row, has_tags: bool, has_payload: bool) -> str | None:
    """Plain SQL can break these rules, which the schema cannot state."""
    if not has_tags:
        return f"its tags is {row.tags[:80]!a}, and must be a JSON object"
    if "\\x" in row.id and rows.find(db, row.id) is None:
        return "its id is not UTF-8"
    return None if has_payload else "it has no payload in relay_execution_data"
