"""What is wrong and how to repair it, as a value that any package can report.

`relay status`, `relay doctor`, the status page and the metrics all show these.
"""

import shlex
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal, TypeVar

from relay.errors import RelayError

E = TypeVar("E", bound=RelayError)

#: "bad" stops or loses messages, "warn" waits for an operator, and "quiet" is only news.
Tone = Literal["bad", "warn", "quiet", "good"]

#: Of every code, so that each has a series in the metrics before its first problem.
CODE_NAMES: set[str] = set()


#: The `shared` of a problem whose remedy gives subjects a stream.
NO_STREAM = "subjects with no stream"


@dataclass(frozen=True)
class Code:
    """A kind of problem. Declare it as a constant, beside the code that finds it."""

    #: The `kind` label of `relay_troubles`. None for a state that is no fault.
    name: str | None
    #: Fixed text, which anyone who can reach the page may read.
    title: str
    tone: Tone = "warn"
    _: KW_ONLY
    #: Whether its causes quote no row, so that anyone may read those too.
    public: bool = False
    #: The check of `relay doctor` that shows it, if that is not the first word of its name.
    area: str = ""
    #: Names of codes whose remedies must come first. With the same `shared`, or with
    #: `NO_STREAM`, such a problem becomes the first steps of this one.
    after: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.name:
            CODE_NAMES.add(self.name)


@dataclass(frozen=True)
class Command:
    """A `relay` command. Whoever shows it adds the options that name the database and broker."""

    #: Such as "capture add".
    verb: str
    options: Sequence[str] = ()
    #: Positional, and so never taken for options.
    arguments: Sequence[str] = ()
    _: KW_ONLY
    needs_broker: bool = False


@dataclass(frozen=True)
class Step:
    advice: str
    #: A string is a whole command line of another program, made with `text.shell`.
    command: Command | str | None = None


@dataclass(frozen=True)
class Problem:
    """The cause and the remedy are clauses, with no capital and no full stop."""

    code: Code
    #: It may quote a row: only the holder of the page's link sees it.
    cause: str
    #: What the command does, or what to do where there is none.
    remedy: str = ""
    #: It must clear the problem, from any folder.
    command: Command | str | None = None
    _: KW_ONLY
    #: What comes next, or other ways out.
    more: Sequence[Step] = ()
    #: Names a cause outside the database, such as a stream. Databases that have the same code and
    #: name have one problem between them, whose commands get `--databases`.
    shared: str | None = None
    #: For such databases together: a cause with {} in it, and this one's part of that number.
    summed: tuple[str, int] | None = None
    #: If the stream that is `shared` is gone, it must first be created with these patterns.
    subjects: Sequence[str] = ()
    #: It is a problem only from this time on, so a closed database need not be read again.
    starts_at_ms: int = 0
    #: Whether the file cannot even be read, so that what was last counted in it no longer holds.
    voids_counts: bool = False

    def __str__(self) -> str:
        return f"{self.cause}; {self.remedy}" if self.remedy else self.cause

    def error(self, kind: type[E], db: object = None) -> E:
        """An error to raise, from which `Problem.of` gets this back.

        Given the database's path, the message ends with the command, so end the remedy with "run".
        """
        message = str(self)
        if db and isinstance(command := self.command, Command):
            words = *command.verb.split(), "--db", str(db), *command.arguments, *command.options
            message += f" `relay {shlex.join(words)}`"
        error = kind(message)
        vars(error)["problem"] = self
        return error

    @classmethod
    def of(cls, error: BaseException, code: Code, remedy: str = "") -> "Problem":
        """The problem that an error was raised for, or else its message as a cause."""
        found = getattr(error, "problem", None)
        return found if isinstance(found, Problem) else cls(code, str(error), remedy)


NOT_SERVED = Code("database_failed", "It is not served", "bad")
BLOCKED = Code("database_blocked", "The database cannot be written", "bad")
NEEDS_INIT = Code("database_failed", "It waits for `relay init`", "bad", public=True)
ALTERED = Code(
    "tables_altered", "The relay's tables were altered", "bad", public=True, area="schema"
)
