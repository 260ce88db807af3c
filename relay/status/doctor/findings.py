"""What a check finds, and what the databases ask of the broker."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from relay.broker.stream import NewStream
from relay.pipeline.feature import BrokerCheck
from relay.problems import Code, Problem, Tone
from relay.status.commands import Commands

Level = Literal["ok", "warn", "fail"]

_LEVELS: dict[Tone, Level] = {"bad": "fail", "warn": "warn", "quiet": "ok", "good": "ok"}
_FAILED = Code(None, "A check failed", "bad")


@dataclass(frozen=True)
class Finding:
    level: Level
    check: str
    detail: str
    remedy: str | None = None
    #: It carries the remedy out.
    command: str | None = None


def of_problem(problem: Problem, commands: Commands) -> Finding:
    code, steps = problem.code, commands.steps(problem)
    check = code.area or (code.name or "").partition("_")[0]
    command = next((str(step.command) for step in steps if step.command), None)
    return Finding(_LEVELS[code.tone], check, problem.cause, problem.remedy or None, command)


def failure(check: str, error: Exception, remedy: str, commands: Commands | None = None) -> Finding:
    """The remedy is for an error that has none of its own apart from its message."""
    problem = Problem.of(error, _FAILED, remedy)
    line = commands.line(problem.command) if commands else None
    return Finding("fail", check, problem.cause, problem.remedy, line)


class Waiting(NamedTuple):
    subject: str
    family: str
    rows: int
    largest_bytes: int
    #: Its name, among many.
    database: str


@dataclass
class Needs:
    core: bool
    streams: set[str]
    wanted: NewStream | None = None
    batches: bool = True
    waiting: list[Waiting] = field(default_factory=list)
    #: As in `Refused`.
    lost: dict[str, set[str]] = field(default_factory=dict)
    checks: dict[BrokerCheck, None] = field(default_factory=dict)
    #: The subjects of the rows that were published last.
    sent: set[str] = field(default_factory=set)
