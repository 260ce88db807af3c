"""The output of one attempt of an execution, such as log lines or a model's tokens."""

from relay.executions.frames import (
    Appended,
    Frame,
    Mode,
    Summary,
    Tail,
    append,
    read,
    summary,
    tail,
)

__all__ = ["Appended", "Frame", "Mode", "Summary", "Tail", "append", "read", "summary", "tail"]
