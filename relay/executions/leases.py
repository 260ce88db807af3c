"""What the holder of a lease can do, and the fence that stops everybody else."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from traceback import format_exception

from relay.backoff import Backoff
from relay.errors import InvalidArgument, LeaseLost
from relay.executions import checks, rows
from relay.executions.access import reading, writing
from relay.executions.event_log import announce, announce_all, lease_details
from relay.executions.model import Lease, RetryAfter, State, Traceback, holder_of, with_holder
from relay.executions.rows import NO_TIMER, Row
from relay.sqlite.handle import Connection, Handle

#: So a lease survives two renewals that fail or come late.
RENEWALS_PER_TTL = 3
MAX_TRACEBACK_CHARS = 32_768
#: Those of so many of the latest attempts are kept.
MAX_TRACEBACKS = 10

_HOLD_KEY = "UPDATE relay_executions SET held_until_ms = ? WHERE id = ? AND lease_id = ?"

_COMPLETE = f"""
UPDATE relay_executions SET state = 'completed', finished_at_ms = ?, updated_at_ms = ?, {NO_TIMER}
WHERE seq IN ({{}})
"""

_STORE_RESULTS = """
INSERT OR REPLACE INTO relay_execution_data (execution, kind, body)
SELECT column1, 'result', column2 FROM (VALUES {})
"""

_SAVE_TRACEBACK = """
INSERT OR REPLACE INTO relay_execution_data (execution, kind, name, attempt, source, body)
VALUES (?, 'traceback', ?, ?, ?, ?)
"""

_DROP_TRACEBACKS = """
DELETE FROM relay_execution_data WHERE execution = ? AND kind = 'traceback' AND attempt <= ?
"""


def renew(conn: Connection, lease: Lease, ttl: float | None = None) -> Lease:
    """Make the lease last `ttl` seconds from now; by default, as many as it was given before.

    The result tells the new expiry. It and the `lease` passed in are the same lease.
    """
    with holding(conn, lease) as (db, row, now_ms):
        ttl = lease.ttl if ttl is None else ttl
        expires_at_ms = now_ms + checks.ttl_ms(ttl)
        extend(db, row, now_ms, expires_at_ms)
    return with_holder(replace(lease, ttl=ttl, expires_at_ms=expires_at_ms), holder_of(lease))


def extend(db: Handle, row: Row, now_ms: int, expires_at_ms: int) -> None:
    held_until_ms = None if row.held_until_ms is None else expires_at_ms
    row = rows.update(db, row, now_ms, timer_at_ms=expires_at_ms, held_until_ms=held_until_ms)
    announce(db, row, "lease.renewed", now_ms, **lease_details(row))


def renew_all(db: Handle, leases: Sequence[Lease], now_ms: int) -> None:
    """Of a lease that has ended while its handler goes on, only the key is kept."""
    found = rows.find_all(db, [lease.execution_id for lease in leases]) if leases else {}
    for lease in leases:
        row, until_ms = found.get(lease.execution_id), now_ms + round(lease.ttl * 1000)
        if row and not why_lost(row, lease, now_ms, late=True):
            extend(db, row, now_ms, until_ms)
        elif row and row.held_until_ms is not None:
            db.execute(_HOLD_KEY, (until_ms, lease.execution_id, lease.id))


def release_keys(db: Handle, leases: Sequence[Lease]) -> None:
    if leases:
        db.executemany(_HOLD_KEY, [(None, lease.execution_id, lease.id) for lease in leases])


def progress(
    conn: Connection, lease: Lease, percent: float | None = None, message: str | None = None
) -> None:
    """Record how far the attempt is. A field that is left out stays as it was."""
    given: dict[str, object] = {}
    if percent is not None:
        given["percent"] = checks.number(percent, "percent", 0, 100)
    if message is not None:
        given["message"] = checks.prose(message, "message")
    with holding(conn, lease) as (db, row, now_ms):
        rows.update(db, row, now_ms, **given)


def complete(conn: Connection, lease: Lease, result: object = None) -> None:
    """End the execution with a result: bytes, text or a JSON value."""
    stored = checks.body(result, "result")
    with holding(conn, lease, with_writes=True) as (db, row, now_ms):
        complete_all(db, [(row, stored)], now_ms)


def complete_unless_ended(conn: Connection, lease: Lease, result: bytes) -> Row | None:
    """For a handler that has returned. If it has ended its lease by itself, returns the row."""
    try:
        complete(conn, lease, result)
    except LeaseLost:
        with reading(conn) as db:
            row = rows.find(db, lease.execution_id)
        if lease.should_stop or not holders_ending(row, lease):
            raise
        return row
    return None


def holders_ending(row: Row | None, lease: Lease) -> str | None:
    """`completed`, `suspended` or `failed` if the lease's holder ended it, and did not lose it."""
    if row is None or not row.revoked_epoch < lease.epoch <= row.lease_epoch:
        return None
    if row.lease_epoch == lease.epoch:
        if row.state == "running" or row.lease_id != lease.id:
            return None
        if row.state in ("completed", "failed"):
            return row.state
    return "suspended" if row.attempt == lease.attempt else "failed"


def complete_all(db: Handle, results: Sequence[tuple[Row, bytes]], now_ms: int) -> None:
    """End running executions, each with its result, in as many statements as one would take."""
    seqs, events = [row.seq for row, _ in results], []
    db.execute(_COMPLETE.format(rows.places(len(seqs))), (now_ms, now_ms, *seqs))
    stored = [value for row, result in results for value in (row.seq, result)]
    db.execute(_STORE_RESULTS.format(rows.places(len(seqs), 2)), stored)
    for row, _ in results:
        events.append((row, "lease.released", lease_details(row) | {"state": "completed"}))
        events.append((row, "completion.completed", {"state": "completed"}))
    announce_all(db, events, now_ms)


def fail(
    conn: Connection, lease: Lease, reason: str | BaseException, *, permanent: bool = False
) -> State:
    """End the attempt. Returns `waiting` if there will be another, and otherwise `failed`."""
    text, traceback = checks.prose(reason, "reason"), traceback_of(reason)
    with holding(conn, lease) as (db, row, now_ms):
        if not permanent and (asked := RetryAfter.within(reason)):
            return State(give_back(db, row, now_ms, str(asked), asked.seconds).state)
        return State(end_attempt(db, row, now_ms, text, traceback, permanent=permanent).state)


def traceback_of(reason: object) -> Traceback | None:
    """None unless it is an exception that was raised. A long one loses its middle."""
    if not isinstance(reason, BaseException) or reason.__traceback__ is None:
        return None
    text = "".join(format_exception(reason)).encode("utf-8", "backslashreplace").decode()
    half = MAX_TRACEBACK_CHARS // 2 - 3
    text = text if len(text) <= MAX_TRACEBACK_CHARS else f"{text[:half]}\n...\n{text[-half:]}"
    return Traceback(text, f"{type(reason).__module__}.{type(reason).__qualname__}")


def end_attempt(
    db: Handle,
    row: Row,
    now_ms: int,
    reason: str,
    traceback: Traceback | None = None,
    *,
    permanent: bool = False,
    lapsed_at_ms: int | None = None,
) -> Row:
    """Retry or fail a running execution, whose holder gave up or whose lease lapsed."""
    if traceback:
        # It stays in the database: no event has it.
        text = traceback.text.encode()
        db.execute(_SAVE_TRACEBACK, (row.seq, row.attempt, row.attempt, traceback.kind, text))
        db.execute(_DROP_TRACEBACKS, (row.seq, row.attempt - MAX_TRACEBACKS))
    columns: dict[str, object] = {"last_failure": reason, "timer_at_ms": None}
    details: dict[str, object] = {"reason": reason}
    if lapsed := lapsed_at_ms is not None:
        # Its worker is taken for dead, and its handler with it.
        columns |= {"revoked_epoch": row.lease_epoch, "held_until_ms": None}
    if permanent or row.retries_used >= row.retries:
        columns |= {"state": "failed", "finished_at_ms": now_ms}
        details["permanent"] = bool(permanent)
        return end_lease(db, row, now_ms, columns, "completion.failed", details, lapsed)
    # Counted from the lapse, so that it makes no difference who notices it, or how late.
    backoff = Backoff(row.retry_first_ms / 1000, row.retry_cap_ms / 1000)
    due_at_ms = (lapsed_at_ms or now_ms) + round(backoff.longest_s(row.retries_used + 1) * 1000)
    columns |= row.next_attempt(due_at_ms, now_ms) | {"retries_used": row.retries_used + 1}
    details["due_at_ms"] = due_at_ms
    return end_lease(db, row, now_ms, columns, "lifecycle.retrying", details, lapsed)


def give_back(db: Handle, row: Row, now_ms: int, reason: str, delay_s: float = 0) -> Row:
    """Let a running execution start again, as its next attempt, using up no retry."""
    due_at_ms = now_ms + checks.duration_ms(delay_s, "the delay")
    columns = row.next_attempt(due_at_ms, now_ms)
    details = {"reason": reason, "due_at_ms": due_at_ms}
    return end_lease(db, row, now_ms, columns, "lifecycle.retrying", details)


def end_lease(
    db: Handle,
    row: Row,
    now_ms: int,
    columns: Mapping[str, object],
    event: str,
    details: Mapping[str, object],
    lapsed: bool = False,
) -> Row:
    """Change a running execution. The end of its lease is announced, and then the event."""
    after = rows.update(db, row, now_ms, **columns)
    ending = "lease.expired" if lapsed else "lease.released"
    announce_all(db, [(after, ending, lease_details(row)), (after, event, details)], now_ms)
    return after


@contextmanager
def holding(
    conn: Connection, lease: Lease, *, with_writes: bool = False
) -> Iterator[tuple[Handle, Row, int]]:
    """Like `writing`, with the execution's row. Raises `LeaseLost` unless the lease is good.

    In a worker, a change `with_writes` commits with those that the handler has yet to make.
    """
    if not isinstance(lease, Lease):
        raise InvalidArgument(
            f"lease is a {type(lease).__name__}; pass what claim returned, unless that is None"
        )
    if lease.should_stop:
        raise _lost(lease, "its worker has given up on the attempt")
    holder = holder_of(lease)
    at_once = holder.lease_call(conn) if holder and not with_writes else nullcontext()
    with at_once, writing(conn) as (db, now_ms):
        row = rows.find(db, lease.execution_id)
        cause = why_lost(row, lease, now_ms, late=bool(holder and holder.is_renewed))
        if cause or row is None:
            raise _lost(lease, cause)
        yield db, row, now_ms


def why_lost(row: Row | None, lease: Lease, now_ms: int, *, late: bool = False) -> str | None:
    """None while the lease is good. With `late`, one that has lapsed is good until it is taken."""
    if row is None:
        return "the execution no longer exists"
    if row.state != "running":
        return f"the execution is now {row.state}"
    if (row.attempt, row.lease_epoch, row.lease_id) != (lease.attempt, lease.epoch, lease.id):
        return f"worker {row.worker!r} has claimed it since"
    if row.is_overdue(now_ms):
        return "the execution's deadline has passed"
    if not late and (row.timer_at_ms or 0) <= now_ms:
        return "it was not renewed in time"
    return None


def _lost(lease: Lease, cause: str | None) -> LeaseLost:
    return LeaseLost(
        f"the lease on execution {lease.execution_id!r} is lost: {cause}; stop working on it"
    )
