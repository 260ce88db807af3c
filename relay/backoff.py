"""Capped exponential backoff, for everything that is tried again."""

import random
from dataclasses import dataclass


@dataclass(frozen=True)
class Backoff:
    first_s: float
    #: A cap below the first delay does not shorten that delay.
    cap_s: float

    def longest_s(self, failures: int) -> float:
        """The wait after that many failures in a row, without jitter."""
        return max(self.first_s, min(self.cap_s, self.first_s * 2.0 ** min(failures - 1, 62)))

    def delay_s(self, failures: int) -> float:
        """Between half and all of that, so that those who failed together do not retry together."""
        return self.longest_s(failures) * random.uniform(0.5, 1.0)


RECONNECT = Backoff(first_s=0.1, cap_s=2.0)
