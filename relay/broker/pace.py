"""How many rows the broker can be given at once."""


class Pace:
    """Keeps what is in flight to what the broker gets through in a fifth of the timeout.

    A stream answers nothing until it has stored all that it took from its queue, and one that syncs
    each message to a slow disk takes a thousand times as long as one that does not.
    """

    def __init__(self, timeout_s: float, *, least: int, first: int, most: int) -> None:
        self._aim_s = timeout_s / 5
        self._least = least
        self._most = most
        self.rows = first

    def learn(self, rows: int, took_s: float) -> None:
        fitting = max(self._least, min(self._most, int(rows * self._aim_s / took_s)))
        # A quick answer to a few rows is mostly the round trip, and no reason to send fewer.
        self.rows = fitting if took_s > self._aim_s else max(fitting, self.rows)
