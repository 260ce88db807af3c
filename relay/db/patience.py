"""How long a connection waits for another's lock."""

from contextvars import ContextVar

#: False where databases share threads. One that is locked then fails at once, to be tried again.
is_patient = ContextVar("relay_is_patient", default=True)

_BRIEF_TIMEOUT_MS = 10


def busy_timeout_ms(usual_ms: int) -> int:
    return usual_ms if is_patient.get() else _BRIEF_TIMEOUT_MS
