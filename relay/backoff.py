"""Capped exponential backoff with jitter."""

import random
from dataclasses import dataclass


@dataclass(frozen=True)
class Backoff:
    first_s: float
    cap_s: float

    def delay_s(self, failures: int) -> float:
        """The wait after that many failures in a row: between half and all of the doubled delay."""
        doublings = min(failures - 1, 62)
        return min(self.cap_s, self.first_s * 2.0**doublings) * random.uniform(0.5, 1.0)
