"""Knowing a row that is sent as JSON again, after its table's columns have changed."""

from collections import Counter

from msgspec import Raw, json


def is_migrated(before: bytes, after: bytes, defaults: bytes | None) -> bool:
    """Whether renaming, dropping or adding columns makes the one of the other.

    Any value that is new, other than a default, may be that of another row with the same id.
    """
    if defaults is None:
        return False
    try:
        old, new, usual = map(_fields, (before, after, defaults))
    except (ValueError, RecursionError):
        return False
    kept = old.keys() & new.keys()
    if not kept or any(old[name] != new[name] for name in kept):
        return False
    gone, come = (Counter(row[name] for name in row.keys() - kept) for row in (old, new))
    unset = Counter(new[name] for name in new.keys() - kept if new[name] == usual.get(name))
    return come <= gone or gone <= come <= gone + unset


def _fields(record: bytes) -> dict[str, bytes]:
    return {name: bytes(raw) for name, raw in json.decode(record, type=dict[str, Raw]).items()}
