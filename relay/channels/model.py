"""A channel, what the broker says of its deliveries, and the words for what became of one."""

from dataclasses import dataclass, fields
from enum import StrEnum
from typing import Any, NamedTuple

from relay.outbox.subjects import REDO_PREFIX

STATUSES = ("created", "acked", "error", "closed")
UNSETTLED_STATUSES = ("created", "error")
#: Those that an ack may still change.
OPEN_STATUSES = (*UNSETTLED_STATUSES, "closed")

#: Spelled as in the partial indexes, which SQLite uses only for the same words.
OPEN = "(status = 'created' OR status = 'error' OR status = 'closed')"
RESENT = "resend_id IS NOT NULL AND status <> 'acked'"
UNSETTLED = "+status IN ('created', 'error')"

#: How many deliveries one transaction changes.
STEP_ROWS = 1000
#: It begins the `member` of a set of databases. That of one database is hexadecimal.
SHARED_MEMBER = "set"

MAX_REASON_CHARS = 200
#: The first delivery and 20 retries.
DEFAULT_MAX_DELIVER = 21


class Why(StrEnum):
    """The `reason` of a delivery."""

    EXHAUSTED = "the broker ran out of deliveries"
    TERMINATED = "the service terminated it"
    DROPPED = "the stream dropped the message"
    UNKNOWN = "the broker is done with it, and left no record of an ack"
    UNPROVEN = "unknown: the message is gone, and the answer may have been to another"
    LOST = "the broker lost the message or the consumer"
    NOT_RESENT = "its resend is dead or was discarded"
    REFUSED = "its resend was refused"
    REMOVED = "the channel was removed"
    UNWANTED = "the channel no longer takes its subject"
    BY_HAND = "by an operator"


@dataclass(frozen=True)
class Spec:
    """What `relay channel add` is asked for."""

    name: str
    stream: str
    patterns: tuple[str, ...]
    max_deliver: int
    ack_wait_ms: int
    resends: bool

    @property
    def redo_subject(self) -> str:
        return f"{REDO_PREFIX}{self.stream}.{self.name}"

    @property
    def filters(self) -> tuple[str, ...]:
        return (*self.patterns, self.redo_subject) if self.resends else self.patterns

    @property
    def settings(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(Spec)}


@dataclass(frozen=True)
class Channel(Spec):
    """A row of `relay_channels`, where the schema explains each field."""

    member: str = ""
    consumer: str = ""
    first_seq: int = 0
    began_at_ms: int = 0
    backlog_seq: int = 0
    untracked_id: int | None = None

    @property
    def is_shared(self) -> bool:
        """Whether it was added with --databases."""
        return self.member.startswith(SHARED_MEMBER)


class Outcome(NamedTuple):
    channel: str
    status: str
    retry_times: int
    reason: str | None


class Event(NamedTuple):
    """What the broker said of a message."""

    #: Its own sequence, in the stream of events.
    position: int
    outcome: Outcome
    seq: int
    #: By the broker's clock.
    at_ms: float
