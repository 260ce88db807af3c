"""The output of one attempt of an execution, such as log lines or a model's tokens."""

from relay.executions.frames.appending import Appended, append
from relay.executions.frames.model import Frame, Mode
from relay.executions.frames.reading import Summary, Tail, read, summary, tail

__all__ = ["Appended", "Frame", "Mode", "Summary", "Tail", "append", "read", "summary", "tail"]
