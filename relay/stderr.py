"""Lines for stderr, written by a thread, so that a reader who has stopped holds up nothing else.

Making the descriptor non-blocking would do the same, but to every process that shares it.
"""

import os
import sys
import threading
from collections import deque

_MOST_WAITING_LINES = 1000
# While the reader keeps up, a line is out before the step that follows it.
_PATIENCE_S = 0.05


class Stderr:
    def __init__(self) -> None:
        #: Lines that could not be written, or found no room to wait.
        self.dropped = 0
        #: How long `flush` waits. A command waits for its pager, and a daemon for nobody.
        self.flush_timeout_s: float | None = None
        self._waiting: deque[bytes] = deque()
        self._changed = threading.Condition()

    def write(self, line: str) -> None:
        # A finalizer can log this late, when a new thread would never start.
        if sys.is_finalizing():
            return
        with self._changed:
            if len(self._waiting) >= _MOST_WAITING_LINES:
                self.dropped += 1
                return
            self._waiting.append(f"{line}\n".encode(errors="backslashreplace"))
            if len(self._waiting) == 1:
                threading.Thread(target=self._drain, name="stderr", daemon=True).start()
                self._changed.wait_for(lambda: not self._waiting, _PATIENCE_S)

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting, self.flush_timeout_s)

    def _drain(self) -> None:
        while True:
            rest = self._waiting[0]
            try:
                while rest:
                    rest = rest[os.write(2, rest) :]
            except OSError:
                pass
            with self._changed:
                self.dropped += bool(rest)
                self._waiting.popleft()
                if not self._waiting:
                    self._changed.notify_all()
                    return

    # What structlog calls.
    debug = info = warning = error = critical = write


stderr = Stderr()
