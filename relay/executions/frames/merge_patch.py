"""JSON Merge Patch, RFC 7396."""

import json
from typing import Any

from relay.errors import InvalidArgument
from relay.outbox.wire import to_json

MAX_DEPTH = 64


def parse(payload: bytes) -> Any:
    """The patch, if it is JSON that can be written out again."""
    try:
        patch = json.loads(payload.decode())
        too_deep = _is_too_deep(patch)
        # Python reads NaN, 1e999 and lone surrogates, none of which a document may hold.
        to_json(patch).encode()
    except RecursionError:
        too_deep = True
    except ValueError as error:
        raise InvalidArgument(
            f'a summary\'s payload is not JSON: {error}; pass a merge patch such as {{"done": 3}}'
        ) from None
    if too_deep:
        raise InvalidArgument(f"the patch is nested more than {MAX_DEPTH} deep; flatten it")
    return patch


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [
            child
            for item in containers
            for child in (item.values() if isinstance(item, dict) else item)
        ]
    return True


def merged(document: Any, patch: Any) -> Any:
    """The patched document. Neither argument is changed."""
    if not isinstance(patch, dict):
        return patch
    result = dict(document) if isinstance(document, dict) else {}
    for name, value in patch.items():
        if value is None:
            result.pop(name, None)
        else:
            result[name] = merged(result.get(name), value)
    return result
