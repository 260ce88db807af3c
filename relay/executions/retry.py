"""How often a failed attempt is tried again, and how soon."""

from dataclasses import dataclass
from typing import Self

from relay.executions import checks


@dataclass(frozen=True)
class Retry:
    """Up to `retries` more attempts. The wait is `delay` seconds, doubling up to `max_delay`."""

    retries: int = 3
    delay: float = 1.0
    max_delay: float = 60.0

    def __post_init__(self) -> None:
        checks.integer(self.retries, "retries", low=0)
        checks.duration_ms(self.delay, "delay")
        checks.duration_ms(self.max_delay, "max_delay")

    @classmethod
    def fixed(cls, delay: float, retries: int = 3) -> Self:
        """The same wait before every retry."""
        return cls(retries, delay, delay)
