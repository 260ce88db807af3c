"""What callers get back. Times are Unix milliseconds, and durations are seconds."""

import weakref
from dataclasses import KW_ONLY, dataclass, field
from enum import StrEnum


class State(StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    SUSPENDED = "suspended"
    COMPLETED = "completed"
    FAILED = "failed"
    EXPIRED = "expired"
    CANCELLED = "cancelled"

    @property
    def is_terminal(self) -> bool:
        return self not in (State.WAITING, State.RUNNING, State.SUSPENDED)


@dataclass(frozen=True)
class Progress:
    percent: float | None
    message: str | None


@dataclass(frozen=True)
class Signal:
    id: str
    waitpoint: str
    source: str | None
    sent_at_ms: int
    payload: bytes = field(repr=False)


@dataclass(frozen=True)
class Lease:
    """The right to work on one attempt, until it is given up or lapses."""

    id: str
    execution_id: str
    attempt: int
    epoch: int
    worker: str
    namespace: str
    lane: str
    tags: dict[str, str] = field(hash=False)
    ttl: float
    expires_at_ms: int
    deadline_at_ms: int | None
    #: Where the execution last waited. That wait ended with `signal`, or else `timed_out`.
    waitpoint: str | None
    signal: Signal | None
    timed_out: bool
    payload: bytes = field(repr=False)
    #: Every signal that has ended a wait since creation or the last replay, in the order sent.
    signals: tuple[Signal, ...] = ()

    @property
    def should_stop(self) -> bool:
        """Whether the `Worker` has given up on this attempt, and would refuse its result."""
        return self.id in _revoked


# No field of a lease, which stays a plain value that can be copied and pickled.
_revoked: set[str] = set()


def revoke(lease: Lease) -> None:
    _revoked.add(lease.id)
    weakref.finalize(lease, _revoked.discard, lease.id)


@dataclass(frozen=True)
class Overview:
    """An execution without its payload and result, which may be large."""

    id: str
    namespace: str
    lane: str
    state: State
    attempt: int
    priority: int
    capabilities: tuple[str, ...]
    tags: dict[str, str] = field(hash=False)
    progress: Progress | None
    last_failure: str | None
    retries_left: int
    #: These two while it runs.
    worker: str | None
    lease_expires_at_ms: int | None
    #: These two while it is suspended.
    waitpoint: str | None
    timeout_at_ms: int | None
    #: While it waits for its `run_at` or for a backoff.
    due_at_ms: int | None
    deadline_at_ms: int | None
    created_at_ms: int
    updated_at_ms: int
    started_at_ms: int | None
    finished_at_ms: int | None
    _: KW_ONLY
    concurrency_key: str | None = None
    #: It waits for an earlier execution with the same key to end.
    blocked: bool = False


@dataclass(frozen=True)
class Execution(Overview):
    payload: bytes = field(repr=False)
    result: bytes | None = field(repr=False)


@dataclass(frozen=True)
class Creation(Execution):
    #: False when the id was taken. The other fields then describe the execution that has it.
    created: bool
