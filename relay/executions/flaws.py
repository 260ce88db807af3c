"""Reading a row that plain SQL has malformed: what is wrong, and a stand-in for each bad value."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from relay.executions import checks, needs
from relay.executions.model import State

_STATES = frozenset(state.value for state in State)


class _Rule(NamedTuple):
    wanted: str
    holds: Callable[[Any], bool]
    stand_in: Callable[[Any], object]


def as_text(value: object) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _is_duration(value: Any) -> bool:
    return _is_number(value) and abs(value) <= checks.MAX_SECONDS * 1000


def _is_tags(value: object) -> bool:
    try:
        return isinstance(value, str) and isinstance(msgspec.json.decode(value), dict)
    except (ValueError, RecursionError):
        return False


def _or_null(rule: _Rule) -> _Rule:
    return _Rule(rule.wanted, lambda value: value is None or rule.holds(value), lambda _: None)


_NUMBER = _Rule("a number", _is_number, lambda _: 0)
_DURATION = _Rule("a number of milliseconds", _is_duration, lambda _: 0)
_TIME = _or_null(_Rule("Unix milliseconds", _is_number, lambda _: 0))
_TEXT = _or_null(_Rule("text", lambda value: isinstance(value, str), as_text))
_TOKEN = _Rule("one subject token", checks.is_token, lambda value: checks.as_token(as_text(value)))

RULES = {
    **dict.fromkeys(("id", "namespace", "lane"), _TOKEN),
    **dict.fromkeys(("seq", "attempt", "priority", "lease_epoch"), _NUMBER),
    **dict.fromkeys(("retries", "retries_used", "created_at_ms", "updated_at_ms"), _NUMBER),
    **dict.fromkeys(("retry_first_ms", "retry_cap_ms"), _DURATION),
    **dict.fromkeys(("timer_at_ms", "deadline_at_ms", "started_at_ms", "finished_at_ms"), _TIME),
    **dict.fromkeys(("lease_id", "worker", "waitpoint", "resumed_by"), _TEXT),
    **dict.fromkeys(("message", "last_failure"), _TEXT),
    "percent": _or_null(_NUMBER),
    "state": _Rule(f"one of {', '.join(State)}", _STATES.__contains__, lambda _: "failed"),
    "needs": _Rule("sorted names, each followed by a space", needs.is_well_formed, lambda _: ""),
    "tags": _Rule("a JSON object", _is_tags, lambda _: "{}"),
}


def mended(names: Sequence[str], values: Sequence[Any]) -> tuple[list[Any], str | None]:
    """Values that every reader can use, and what was wrong with the first that was replaced."""
    usable, flaw = list(values), None
    for at, (name, value) in enumerate(zip(names, values, strict=True)):
        if not (rule := RULES[name]).holds(value):
            usable[at] = rule.stand_in(value)
            flaw = flaw or f"its {name} is {ascii(value)[:80]}, and must be {rule.wanted}"
    return usable, flaw


@lru_cache(maxsize=256)
def are_sound(names: tuple[str, ...], values: tuple[Any, ...]) -> bool:
    """For the columns in which most rows are alike."""
    return mended(names, values)[1] is None


def reason(flaw: str) -> str:
    return f"the execution is malformed: {flaw}; mend it with SQL, and replay it"
