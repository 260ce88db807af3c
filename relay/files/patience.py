"""How long a connection waits for another's lock."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

#: Where databases share threads. One that is locked then fails at once, to be tried again.
IN_SHARED_THREADS_MS = 10
#: For a command on many databases, where each that is locked keeps all the rest waiting.
ONE_AFTER_ANOTHER_MS = 5000

#: The longest wait of a connection that is opened now.
patience_ms = ContextVar("relay_patience_ms", default=math.inf)


def busy_timeout_ms(usual_ms: int) -> int:
    return int(min(usual_ms, patience_ms.get()))


@contextmanager
def waiting_at_most(milliseconds: float) -> Iterator[None]:
    token = patience_ms.set(min(milliseconds, patience_ms.get()))
    try:
        yield
    finally:
        patience_ms.reset(token)
