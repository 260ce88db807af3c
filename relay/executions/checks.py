"""Checks of callers' arguments. Each returns the value to store, or raises before any write."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from itertools import islice

from relay.clock import to_ms
from relay.errors import InvalidArgument
from relay.outbox.wire import encode_body
from relay.text import shortened

#: Three names of this size still fit in one subject.
MAX_NAME_BYTES = 256
MAX_TEXT_CHARS = 4096
MAX_CAPABILITIES = 256
MAX_TAGS = 32
MAX_TAG_BYTES = 1024
MAX_SECONDS = 10**10
MAX_INTEGER = 2**63 - 1
MAX_LIMIT = 10_000

_CONTROL = r"\x00-\x1f\x7f-\x9f\ud800-\udfff"
_NOT_IN_LABEL = re.compile(f"[{_CONTROL}]")
_NOT_IN_WORD = re.compile(rf"[{_CONTROL}\s]")
_NOT_IN_TOKEN = re.compile(rf"[{_CONTROL}\s.*>]")


def token(value: object, name: str) -> str:
    """One token of a NATS subject."""
    remedy = "it is one subject token, so use no dots, spaces, wildcards or control characters"
    return _name(value, name, _NOT_IN_TOKEN, remedy)


def as_token(text: str) -> str:
    """The nearest thing to the text that is a token."""
    return _NOT_IN_TOKEN.sub("_", text)[: MAX_NAME_BYTES // 4] or "_"


def label(value: object, name: str) -> str:
    return _name(value, name, _NOT_IN_LABEL, "use no control characters")


def key(value: object, name: str) -> str:
    is_integer = isinstance(value, int) and not isinstance(value, bool)
    return label(str(value) if is_integer else value, name)


def optional(check: Callable[[object, str], str], value: object, name: str) -> str | None:
    return None if value is None else check(value, name)


def _name(value: object, name: str, forbidden: re.Pattern[str], remedy: str) -> str:
    if not isinstance(value, str) or not value:
        raise InvalidArgument(f"{name} is empty or not text; pass a name")
    if _is_longer(value, MAX_NAME_BYTES):
        raise InvalidArgument(f"{name} is longer than {MAX_NAME_BYTES} bytes; shorten it")
    if found := forbidden.search(value):
        raise InvalidArgument(f"{name} contains {found.group()!a}; {remedy}")
    return _plain(value)


def _plain(value: str) -> str:
    # A member of a (str, Enum) class would otherwise be formatted as its name, not its value.
    return str.__str__(value)


def _is_longer(value: str, limit_bytes: int) -> bool:
    return len(value) > limit_bytes or len(value.encode("utf-8", "replace")) > limit_bytes


def prose(value: object, name: str) -> str:
    """A message for people. It is cut rather than refused: reporting a failure must not fail."""
    if isinstance(value, BaseException):
        error, value = value, type(value).__name__
        with suppress(Exception):
            value = f"{value}: {error}".removesuffix(": ")
    if not isinstance(value, str):
        raise InvalidArgument(f"{name} is a {type(value).__name__}; pass text")
    storable = shortened(value, MAX_TEXT_CHARS).encode("utf-8", "backslashreplace").decode()
    return shortened(storable, MAX_TEXT_CHARS)


def capabilities(value: Iterable[str] | None) -> list[str]:
    """Sorted, and each once."""
    if value is None:
        return []
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise InvalidArgument('capabilities must be a list of names, such as ["smtp"]')
    names = list(islice(value, MAX_CAPABILITIES + 1))
    if len(names) > MAX_CAPABILITIES:
        raise InvalidArgument(f"there are more than {MAX_CAPABILITIES} capabilities; use fewer")
    remedy = "use no spaces or control characters"
    return sorted({_name(name, "a capability", _NOT_IN_WORD, remedy) for name in names})


def tags(value: object) -> dict[str, str]:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise InvalidArgument('tags must map text to text, such as {"tenant": "acme"}')
    if len(value) > MAX_TAGS:
        raise InvalidArgument(f"there are more than {MAX_TAGS} tags; move some to the payload")
    return {label(name, "a tag's name"): _tag_value(name, text) for name, text in value.items()}


def _tag_value(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise InvalidArgument(f"tag {name!r} is a {type(value).__name__}; pass text")
    if _is_longer(value, MAX_TAG_BYTES) or _NOT_IN_LABEL.search(value):
        raise InvalidArgument(
            f"tag {name!r} is longer than {MAX_TAG_BYTES} bytes or has a control character;"
            " move it to the payload"
        )
    return _plain(value)


def body(value: object, name: str) -> bytes:
    stored = encode_body(value, name)
    return stored.encode() if isinstance(stored, str) else stored


def integer(value: object, name: str, low: int = -MAX_INTEGER, high: int = MAX_INTEGER) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
        raise InvalidArgument(f"{name} must be a whole number from {low:,} to {high:,}")
    return int(value)


def limit(value: object) -> int:
    return integer(value, "limit", 1, MAX_LIMIT)


def number(value: object, name: str, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
        raise InvalidArgument(f"{name} must be a number from {low:,} to {high:,}")
    return value


def duration_ms(seconds: object, name: str, least: float = 0) -> int:
    checked = number(seconds, f"{name}, in seconds,", least, MAX_SECONDS)
    # Rounding first keeps 0.07 s, which is a hair over 70 ms as a float, from becoming 71.
    return math.ceil(round(checked * 1000, 3))


def ttl_ms(seconds: object) -> int:
    return duration_ms(seconds, "ttl", 0.001)


def instant_ms(value: datetime | None, name: str) -> int | None:
    return None if value is None else to_ms(value, name)
