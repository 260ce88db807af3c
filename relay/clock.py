"""Wall time, which is stored. Waiting is done on `time.monotonic`, which no one can step."""

import time
from datetime import UTC, datetime, timedelta

from relay.errors import InvalidArgument

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)


def now_ms() -> int:
    """Unix milliseconds."""
    return time.time_ns() // 1_000_000


def to_ms(instant: datetime, name: str) -> int:
    """Unix milliseconds of an aware datetime, rounded up so that "not before" holds."""
    if not isinstance(instant, datetime) or instant.utcoffset() is None:
        raise InvalidArgument(
            f"{name} must be a datetime with a time zone, such as datetime.now(UTC)"
        )
    return -((_EPOCH - instant) // _MILLISECOND)


def from_ms(unix_ms: float) -> datetime:
    return _EPOCH + unix_ms * _MILLISECOND
