"""How many best-effort frames an attempt keeps: about twice what it appends in `ttl` seconds."""

from math import ceil

FEWEST = 64
MOST = 16_384

_WEIGHT = 0.2


def smoothed_rate(previous: float, gap_ms: int) -> float:
    """Frames a second, as a moving average that has just seen this gap between two frames."""
    return _WEIGHT * (1000 / max(1, gap_ms)) + (1 - _WEIGHT) * previous


def frames_to_keep(rate: float, ttl_s: float) -> int:
    return min(MOST, max(FEWEST, 2 * ceil(rate * ttl_s)))
