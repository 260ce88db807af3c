"""What the holder of a lease can do, and the fence that stops everybody else."""

from dataclasses import replace

from relay.backoff import Backoff
from relay.db.handle import Connection, Handle
from relay.errors import InvalidArgument, LeaseLost
from relay.executions import checks, rows
from relay.executions.access import writing
from relay.executions.announce import announce, lease_details
from relay.executions.model import Lease, State
from relay.executions.rows import NEXT_ATTEMPT, NO_TIMER, TIMER, Row, transition

_RENEW = transition(TIMER)

_PROGRESS = transition(
    "percent = coalesce(:percent, percent), message = coalesce(:message, message)"
)

_COMPLETE = transition(f"state = 'completed', finished_at_ms = :now_ms, {NO_TIMER}")

_STORE_RESULT = "UPDATE relay_execution_bodies SET result = ? WHERE execution = ?"

_RETRY = transition(f"""
    state = 'waiting', {NEXT_ATTEMPT}, {TIMER}, retries_used = retries_used + 1,
    last_failure = :reason, lease_id = :lease_id
""")

_FAIL = transition(f"""
    state = 'failed', finished_at_ms = :now_ms, {NO_TIMER},
    last_failure = :reason, lease_id = :lease_id
""")


def renew(conn: Connection, lease: Lease, ttl: float | None = None) -> Lease:
    """Make the lease last `ttl` seconds from now; by default, as many as it was given before.

    The result tells the new expiry. It and the `lease` passed in are the same lease.
    """
    with writing(conn) as (db, now_ms):
        row = held(db, lease, now_ms)
        ttl = lease.ttl if ttl is None else ttl
        expires_at_ms = now_ms + checks.ttl_ms(ttl)
        row = rows.change(db, _RENEW, row, now_ms, timer_at_ms=expires_at_ms)
        announce(db, row, "lease.renewed", now_ms, **lease_details(row))
    return replace(lease, ttl=ttl, expires_at_ms=expires_at_ms)


def progress(
    conn: Connection, lease: Lease, percent: float | None = None, message: str | None = None
) -> None:
    """Record how far the attempt is. A field that is left out stays as it was."""
    percent = None if percent is None else checks.number(percent, "percent", 0, 100)
    message = None if message is None else checks.prose(message, "message")
    with writing(conn) as (db, now_ms):
        row = held(db, lease, now_ms)
        rows.change(db, _PROGRESS, row, now_ms, percent=percent, message=message)


def complete(conn: Connection, lease: Lease, result: object = None) -> None:
    """End the execution with a result: bytes, text or a JSON value."""
    stored = checks.body(result, "result")
    with writing(conn) as (db, now_ms):
        row = held(db, lease, now_ms)
        done = rows.change(db, _COMPLETE, row, now_ms)
        db.execute(_STORE_RESULT, (stored, row.seq))
        announce(db, done, "lease.released", now_ms, **lease_details(row))
        announce(db, done, "completion.completed", now_ms)


def fail(
    conn: Connection, lease: Lease, reason: str | BaseException, *, permanent: bool = False
) -> State:
    """End the attempt. Returns `waiting` if there will be another, and otherwise `failed`."""
    reason = checks.prose(reason, "reason")
    with writing(conn) as (db, now_ms):
        row = held(db, lease, now_ms)
        return State(end_attempt(db, row, now_ms, reason, permanent=permanent).state)


def end_attempt(
    db: Handle,
    row: Row,
    now_ms: int,
    reason: str,
    *,
    permanent: bool = False,
    lapsed_at_ms: int | None = None,
) -> Row:
    """Retry or fail a running execution, whose holder gave up or whose lease lapsed."""
    lapsed = lapsed_at_ms is not None
    values = {"reason": reason, "lease_id": None if lapsed else row.lease_id}
    details: dict[str, object]
    if permanent or row.retries_used >= row.retries:
        after = rows.change(db, _FAIL, row, now_ms, **values)
        outcome, details = "completion.failed", {"permanent": bool(permanent)}
    else:
        # Counted from the lapse, so that it makes no difference who notices it, or how late.
        backoff = Backoff(row.retry_first_ms / 1000, row.retry_cap_ms / 1000)
        wait_ms = round(backoff.longest_s(row.retries_used + 1) * 1000)
        due_at_ms = (lapsed_at_ms or now_ms) + wait_ms
        timer_at_ms = due_at_ms if due_at_ms > now_ms else None
        after = rows.change(db, _RETRY, row, now_ms, timer_at_ms=timer_at_ms, **values)
        outcome, details = "lifecycle.retrying", {"due_at_ms": due_at_ms}
    ending = "lease.expired" if lapsed else "lease.released"
    announce(db, after, ending, now_ms, **lease_details(row))
    announce(db, after, outcome, now_ms, reason=reason, **details)
    return after


def held(db: Handle, lease: Lease, now_ms: int) -> Row:
    """The execution's row, if the lease is still good. Otherwise raises `LeaseLost`."""
    if not isinstance(lease, Lease):
        raise InvalidArgument(
            f"lease is a {type(lease).__name__}; pass what claim returned, unless that is None"
        )
    row = rows.find(db, lease.execution_id)
    if row is None:
        cause = "the execution no longer exists"
    elif row.flaw:
        cause = f"the execution is malformed, as {row.flaw}"
    elif row.state != State.RUNNING:
        cause = f"the execution is now {row.state}"
    elif (row.attempt, row.lease_epoch, row.lease_id) != (lease.attempt, lease.epoch, lease.id):
        cause = f"worker {row.worker!r} has claimed it since"
    elif row.is_overdue(now_ms):
        cause = "the execution's deadline has passed"
    elif row.timer_at_ms is None or row.timer_at_ms <= now_ms:
        cause = "it was not renewed in time"
    else:
        return row
    raise LeaseLost(
        f"the lease on execution {lease.execution_id!r} is lost: {cause}; stop working on it"
    )
