"""How many rows the broker can be given at once."""

_FIRST_ROWS = 128
_FEWEST_ROWS = 16


class Pace:
    """Keeps what is in flight to what the broker gets through in a fifth of the timeout.

    A stream answers nothing until it has stored all that it took from its queue, and one that syncs
    each message to a slow disk takes a thousand times as long as one that does not.
    """

    def __init__(self, timeout_s: float, most: int) -> None:
        self.aim_s = timeout_s / 5
        self._most = most
        self.rows = _FIRST_ROWS

    def learn(self, rows: int, work_s: float) -> None:
        """The broker stored that many in that time, not counting the way there and back."""
        fitting = int(rows * self.aim_s / work_s) if work_s > 0 else self._most
        if work_s > self.aim_s:
            self.rows = max(_FEWEST_ROWS, min(self.rows, fitting))
        else:
            # A quick answer to a few rows is no reason to send fewer, and little proof for more.
            self.rows = max(self.rows, min(fitting, 8 * rows, self._most))
