"""Rows as Debezium's change events, gathered for one write to the outbox."""

from collections.abc import Sequence
from hashlib import blake2b
from math import inf
from pathlib import Path
from typing import Any

from msgspec import json

from relay.capture.rows import UNAVAILABLE, Rows, Values
from relay.clock import now_ms

_LONGEST_KEY_BYTES = 200
_INFINITIES = {inf: "Infinity", -inf: "-Infinity"}

_ENVELOPE = b'{"op":"%b","before":%b,"after":%b,"source":%b,"snapshot":"%b","ts_ms":%d},"ts_ms":%d}'

# The hook is for `RawText`, which is sent as a BLOB is.
_encode = json.Encoder(enc_hook=bytes).encode


class Events:
    def __init__(self, rows: Rows, database: str) -> None:
        shape = rows.shape
        self._columns, self._key_names = rows.columns, shape.key_names
        self._collations = [term.collation.upper() for term in shape.key]
        source = {"connector": "relay", "db": Path(database).name, "table": shape.name}
        source["db"] = source["db"].encode(errors="replace").decode()
        self._source = _encode({**source, "key": shape.key_names})[:-1]
        self.at_ms = now_ms()
        self.bodies: list[bytes] = []
        #: For each event, what names its row in the outbox's key, and the time of its change.
        self.keys: list[str] = []
        self.times_ms: list[int] = []
        self.size = 0

    def __len__(self) -> int:
        return len(self.bodies)

    @property
    def lack_a_value(self) -> bool:
        marker = _encode(UNAVAILABLE)
        return any(marker in body for body in self.bodies)

    def add(self, op: bytes, key: Values, row: Values | None, changed_at_ms: int) -> None:
        before = _object(self._key_names, key) if op in b"ud" else b"null"
        after = b"null" if row is None else _object(self._columns, row)
        snapshot = b"true" if op == b"r" else b"false"
        body = _ENVELOPE % (op, before, after, self._source, snapshot, changed_at_ms, self.at_ms)
        self.bodies.append(body)
        self.keys.append(self._ordering_key(key))
        self.times_ms.append(changed_at_ms)
        self.size += len(body)

    def extend(self, others: "Events") -> None:
        self.bodies += others.bodies
        self.keys += others.keys
        self.times_ms += others.times_ms
        self.size += others.size

    def _ordering_key(self, key: Values) -> str:
        """The same for keys that the table takes for equal, such as 1 and 1.0."""
        if len(key) == 1 and type(key[0]) is int:
            return f"[{key[0]}]"
        text = _encode(list(map(_comparable, key, self._collations)))
        is_short = len(text) <= _LONGEST_KEY_BYTES
        return text.decode() if is_short else blake2b(text, digest_size=16).hexdigest()


def _comparable(value: Any, collation: str) -> Any:
    if isinstance(value, str) and collation != "BINARY":
        return value.lower().rstrip(" ")
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _object(names: Sequence[str], values: Values) -> bytes:
    text = _encode(dict(zip(names, values, strict=True)))
    # JSON has no infinity, and the encoder writes null for it.
    if b"null" in text and (inf in values or -inf in values):
        return _object(names, tuple(_INFINITIES.get(value, value) for value in values))
    return text
