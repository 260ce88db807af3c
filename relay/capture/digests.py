"""A short hash of each row as it was last sent, by the row's key."""

from collections.abc import Iterable, Mapping
from hashlib import blake2b
from math import inf
from typing import Any

import apsw
from msgspec import json, msgpack

Values = tuple[Any, ...]
#: A key, exactly: to Python and SQLite 1 equals 1.0, but events spell them differently.
Packed = int | bytes

#: So many are deleted in one short transaction.
STEP_DIGESTS = 10_000

# Keys go through JSON, so that one statement serves a whole step.
_KEY = "iif({0} GLOB 'x*', unhex(substr({0}, 2)), CAST({0} AS INTEGER))"
_READ = f"""
SELECT json_group_array((SELECT digest FROM main.relay_capture_digests AS d
                         WHERE capture = :id AND d.key = {_KEY.format("j.value")}))
FROM json_each(:keys) AS j
"""
_STORE = f"""
REPLACE INTO main.relay_capture_digests
SELECT :id, {_KEY.format("key")}, value FROM json_each(:json)
"""
_DELETE = f"""
DELETE FROM main.relay_capture_digests
WHERE capture = :id AND key IN (SELECT {_KEY.format("j.key")} FROM json_each(:json) AS j)
"""
_KEYS = """
SELECT key FROM main.relay_capture_digests WHERE capture = :id AND key > :after
ORDER BY key LIMIT +:limit
"""


class RawText(bytes):
    """Text that is not UTF-8."""


_pack = msgpack.Encoder(enc_hook=lambda text: msgpack.Ext(0, bytes(text))).encode
_unpack = msgpack.Decoder(tuple, ext_hook=lambda _, text: RawText(text)).decode


def packed(key: Values) -> Packed:
    return key[0] if len(key) == 1 and type(key[0]) is int else _pack(key)


def unpacked(key: Packed) -> Values:
    return (key,) if isinstance(key, int) else _unpack(key)


def digest_of(text: bytes) -> int | None:
    """None for no row."""
    return int.from_bytes(blake2b(text, digest_size=8).digest(), signed=True) if text else None


def _in_json(key: Packed) -> int | str:
    return key if isinstance(key, int) else f"x{key.hex()}"


def read(conn: apsw.Connection, id_: int, keys: Iterable[Packed]) -> list[int | None]:
    values: dict[str, Any] = {"id": id_, "keys": json.encode(list(map(_in_json, keys))).decode()}
    return json.decode(conn.execute(_READ, values).get, type=list[int | None])


def keys_after(conn: apsw.Connection, id_: int, key: Packed | None, limit: int) -> list[Packed]:
    values = {"id": id_, "after": -inf if key is None else key, "limit": limit}
    return [each for (each,) in conn.execute(_KEYS, values)]


def writes(id_: int, digests: Mapping[Packed, int | None]) -> list[tuple[str, dict[str, Any]]]:
    """The statements that store them, and delete those that are None."""
    kept = {_in_json(key): each for key, each in digests.items() if each is not None}
    gone = {_in_json(key): each for key, each in digests.items() if each is None}
    parts = (_STORE, kept), (_DELETE, gone)
    return [(sql, {"id": id_, "json": json.encode(part).decode()}) for sql, part in parts if part]


def forgetting(id_: int, limit: int = -1) -> tuple[str, dict[str, Any]]:
    """The statement that deletes some of a table's digests, or all."""
    sql = f"DELETE FROM main.relay_capture_digests WHERE capture = :id AND key IN ({_KEYS})"
    return sql, {"id": id_, "after": -inf, "limit": limit}


def forget_some(id_: int, conn: apsw.Connection) -> bool:
    """Says if there are none left."""
    conn.execute(*forgetting(id_, STEP_DIGESTS))
    return conn.changes() < STEP_DIGESTS
