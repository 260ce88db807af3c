"""The output of one attempt, which callers use as `relay.frames`.

An append neither counts nor scans frames, so their number does not matter.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from math import ceil
from typing import Any, NamedTuple

import msgspec

from relay.errors import InvalidArgument, NotFound
from relay.executions import checks, rows
from relay.executions.access import chances, reading
from relay.executions.checks import MAX_INTEGER
from relay.executions.event_log import frames_key
from relay.executions.leases import holding
from relay.executions.model import Lease
from relay.executions.rows import places
from relay.outbox.enqueue import enqueue
from relay.outbox.wire import check_headers, to_json
from relay.sqlite.handle import Connection, Handle

#: With its headers, a frame of this size passes a server's default limit of 1 MiB.
MAX_PAYLOAD_BYTES = 1_000_000
MAX_FIELDS = 16
MAX_FIELD_BYTES = 1024
MAX_DOCUMENT_BYTES = 4 * 1024 * 1024
MAX_PATCH_DEPTH = 64

#: An attempt keeps about twice the best-effort frames that it appends in `ttl`, within these.
_FEWEST_KEPT, _MOST_KEPT = 64, 16_384
#: Of the latest gap between two frames, in the moving average of their rate.
_WEIGHT = 0.2

_ID = re.compile(r"([0-9]{1,19})(?:-([0-9]{1,19}))?")

#: An execution's `seq`, and the number of an attempt.
_Key = tuple[int, int]


class Mode(StrEnum):
    DURABLE = "durable"
    SUMMARY = "summary"
    BEST_EFFORT = "best_effort"


@dataclass(frozen=True)
class Frame:
    id: str
    mode: Mode
    fields: dict[str, str] = field(hash=False)
    payload: bytes


class FrameId(NamedTuple):
    ms: int
    seq: int

    def __str__(self) -> str:
        return f"{self.ms}-{self.seq}"

    def following(self, now_ms: int) -> "FrameId":
        """The next id, which is higher wherever the clock has gone."""
        return FrameId(now_ms, 0) if now_ms > self.ms else FrameId(self.ms, self.seq + 1)


@dataclass(frozen=True)
class Tail:
    frames: list[Frame]
    #: The next call's `after`.
    cursor: str
    #: The attempt is over, and no frame follows these.
    ended: bool


@dataclass(frozen=True)
class Summary:
    document: Any
    version: int
    first_updated_at_ms: int
    last_updated_at_ms: int


class Appended(NamedTuple):
    id: str
    #: How many frames the attempt has now, of all modes.
    retained: int


class _Totals(NamedTuple):
    """The columns of an attempt's latest frame that the next one goes on from."""

    ms: int = 0
    seq: int = 0
    permanent: int = 0
    appended: int = 0
    trimmed: int = 0
    appended_at_ms: int | None = None
    frames_per_second: float = 0
    summary_version: int = 0
    summary_first_at_ms: int | None = None


_TOTALS = ", ".join(_Totals._fields)

_INSERT = f"""
INSERT INTO relay_frames (execution, attempt, {_TOTALS}, mode, fields, payload, document)
VALUES ({places(len(_Totals._fields) + 6)})
"""

_TRIM = """
DELETE FROM relay_frames INDEXED BY relay_frames_best_effort
WHERE execution = ? AND attempt = ? AND mode = 'best_effort' AND appended <= ?
"""

_DROP_DOCUMENT = "UPDATE relay_frames SET document = NULL WHERE position = ?"

_HAS_FRAMES = "UPDATE relay_executions SET frames_attempt = attempt WHERE seq = ?"

#: Each ends a SELECT of one frame, given a `_Key`.
_LATEST = "FROM relay_frames WHERE execution = ? AND attempt = ? ORDER BY ms DESC, seq DESC LIMIT 1"
_SUMMARY = """
FROM relay_frames INDEXED BY relay_frames_summary
WHERE execution = ? AND attempt = ? AND document IS NOT NULL
"""

_RANGE = """
SELECT ms, seq, mode, fields, payload FROM relay_frames INDEXED BY relay_frames_id
WHERE execution = ? AND attempt = ? AND (ms, seq) >= (?, ?) AND (ms, seq) <= (?, ?)
  AND (mode <> 'best_effort' OR ?)
ORDER BY ms, seq LIMIT +?
"""

_READ_SUMMARY = f"SELECT document, summary_version, summary_first_at_ms, ms {_SUMMARY}"

_LOWEST_ID = FrameId(0, 0)
_HIGHEST_ID = FrameId(MAX_INTEGER, MAX_INTEGER)


def append(
    conn: Connection,
    lease: Lease,
    payload: object,
    mode: str = "durable",
    *,
    fields: Mapping[str, str] | None = None,
    ttl: float = 5.0,
) -> Appended:
    """Add bytes, text or a JSON value to the output of the lease's attempt.

    A `durable` frame is kept as long as the execution. So is a `summary` frame, which is also a
    JSON Merge Patch of the attempt's document. A `best_effort` one is kept for about `ttl` seconds.
    """
    if not isinstance(mode, str) or mode not in tuple(Mode):
        raise InvalidArgument(f"mode must be one of {', '.join(Mode)}")
    mode, fields = Mode(mode), check_fields(fields)
    checks.ttl_ms(ttl)
    stored = checks.body(payload, "payload")
    if len(stored) > MAX_PAYLOAD_BYTES:
        raise InvalidArgument(
            f"the frame is {len(stored):,} bytes, over the limit of {MAX_PAYLOAD_BYTES:,}; split it"
        )
    patch = _parse_patch(stored) if mode is Mode.SUMMARY else None
    with holding(conn, lease) as (db, row, now_ms):
        attempt = (row.seq, row.attempt)
        [latest] = db.execute(f"SELECT {_TOTALS} {_LATEST}", attempt) or [()]
        totals = _Totals(*latest)
        frame_id = FrameId(totals.ms, totals.seq).following(now_ms)
        totals = totals._replace(ms=frame_id.ms, seq=frame_id.seq)
        document, headers = None, headers_of(frame_id, mode, fields)
        if mode is Mode.SUMMARY:
            document = _patched_document(db, attempt, patch)
            totals = totals._replace(
                summary_version=totals.summary_version + 1,
                summary_first_at_ms=totals.summary_first_at_ms or frame_id.ms,
            )
            headers["Relay-Summary-Version"] = str(totals.summary_version)
        if mode is Mode.BEST_EFFORT:
            totals = _make_room(db, attempt, totals, now_ms, ttl)
        else:
            totals = totals._replace(permanent=totals.permanent + 1)
            subject = subject_of(row.namespace, row.lane, row.id, row.attempt)
            enqueue(db, subject, stored, key=frames_key(row.id, row.attempt), headers=headers)
            if row.frames_attempt != row.attempt:
                db.execute(_HAS_FRAMES, (row.seq,))
        fields_text = to_json(fields) if fields else None
        db.execute(_INSERT, (*attempt, *totals, mode.value, fields_text, stored, document))
    return Appended(str(frame_id), totals.permanent + totals.appended - totals.trimmed)


def _make_room(db: Handle, attempt: _Key, totals: _Totals, now_ms: int, ttl_s: float) -> _Totals:
    """Count one more best-effort frame, and delete those that it pushes out of the window."""
    rate = totals.frames_per_second
    if totals.appended_at_ms is not None:
        rate = _WEIGHT * (1000 / max(1, now_ms - totals.appended_at_ms)) + (1 - _WEIGHT) * rate
    appended = totals.appended + 1
    kept = min(_MOST_KEPT, max(_FEWEST_KEPT, 2 * ceil(rate * ttl_s)))
    trimmed = max(totals.trimmed, appended - kept)
    if trimmed > totals.trimmed:
        db.execute(_TRIM, (*attempt, trimmed))
    return totals._replace(
        appended=appended, trimmed=trimmed, appended_at_ms=now_ms, frames_per_second=rate
    )


def _patched_document(db: Handle, attempt: _Key, patch: Any) -> str:
    """Take the document from the latest summary frame, for the next one to keep."""
    found = db.execute(f"SELECT position, document {_SUMMARY}", attempt)
    [(position, text)] = found or [(None, "{}")]
    document = to_json(_merged(json.loads(text), patch))
    if len(document.encode()) > MAX_DOCUMENT_BYTES:
        raise InvalidArgument(
            f"the patch would make the summary larger than {MAX_DOCUMENT_BYTES:,} bytes;"
            " remove members with null, or use durable frames"
        )
    db.execute(_DROP_DOCUMENT, (position,))
    return document


def _merged(document: Any, patch: Any) -> Any:
    """JSON Merge Patch, RFC 7396.

    SQLite's `json_patch` takes time in the product of the two sizes, which is seconds under the
    write lock for 250 KB, and takes two names that differ only after a NUL for one.
    """
    if not isinstance(patch, dict):
        return patch
    result = document if isinstance(document, dict) else {}
    for name, value in patch.items():
        if value is None:
            result.pop(name, None)
        else:
            result[name] = _merged(result.get(name), value)
    return result


def _parse_patch(payload: bytes) -> Any:
    """The patch, if it is JSON that can be written out again."""
    try:
        # Unlike Python's own, this decoder refuses NaN, 1e999 and lone surrogates.
        patch = msgspec.json.decode(payload)
        if not _is_deeper(patch, MAX_PATCH_DEPTH):
            return patch
    except RecursionError:
        pass
    except ValueError as error:
        raise InvalidArgument(
            f'a summary\'s payload is not JSON: {error}; pass a merge patch such as {{"done": 3}}'
        ) from None
    raise InvalidArgument(f"the patch is nested more than {MAX_PATCH_DEPTH} deep; flatten it")


def _is_deeper(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    members = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_is_deeper(member, depth - 1) for member in members)


def read(
    conn: Connection,
    execution_id: str,
    attempt: int,
    *,
    start: str | None = None,
    end: str | None = None,
    limit: int = checks.MAX_LIMIT,
) -> list[Frame]:
    """The first `limit` frames with ids from `start` to `end`, both included."""
    first, last = _parse_id(start, "start", _LOWEST_ID), _parse_id(end, "end", _HIGHEST_ID)
    limit = checks.limit(limit)
    with reading(conn) as db:
        return _frames(db, _find(db, execution_id, attempt)[0], first, last, limit)


def tail(
    conn: Connection,
    execution_id: str,
    attempt: int,
    *,
    after: str | None = None,
    best_effort: bool = True,
    limit: int = 1000,
    timeout: float | None = 0.0,
) -> Tail:
    """The frames that follow the id `after`, without the best-effort ones if so told.

    If there are none and the attempt is not over, it waits up to `timeout` seconds, or for ever
    if that is None.
    """
    cursor, limit = _parse_id(after, "after", _LOWEST_ID), checks.limit(limit)
    for _ in chances(conn, timeout):
        with reading(conn) as db:
            key, is_over = _find(db, execution_id, attempt)
            [last_id] = db.execute(f"SELECT ms, seq {_LATEST}", key) or [_LOWEST_ID]
            first = FrameId(cursor.ms, min(cursor.seq + 1, MAX_INTEGER))
            frames = _frames(db, key, first, _HIGHEST_ID, limit, bool(best_effort))
        if len(frames) == limit and frames[-1].id != str(FrameId(*last_id)):
            return Tail(frames, frames[-1].id, ended=False)
        cursor = max(cursor, FrameId(*last_id))
        if frames or is_over:
            break
    return Tail(frames, str(cursor), is_over)


def summary(conn: Connection, execution_id: str, attempt: int) -> Summary | None:
    """The document that the attempt's summary frames add up to, or None if it has had none."""
    with reading(conn) as db:
        stored = db.execute(_READ_SUMMARY, _find(db, execution_id, attempt)[0])
    return Summary(json.loads(stored[0][0]), *stored[0][1:]) if stored else None


def _find(db: Handle, execution_id: str, attempt: int) -> tuple[_Key, bool]:
    """The attempt's key, and whether it is over."""
    attempt = checks.integer(attempt, "attempt", low=0)
    row = rows.load(db, execution_id)
    if attempt > row.attempt:
        raise NotFound(
            f"execution {row.id!r} has no attempt {attempt}; give one from 0 to {row.attempt}"
        )
    return (row.seq, attempt), attempt < row.attempt or row.is_terminal


def _frames(
    db: Handle, key: _Key, first: FrameId, last: FrameId, limit: int, best_effort: bool = True
) -> list[Frame]:
    stored = db.execute(_RANGE, (*key, *first, *last, best_effort, limit))
    return [
        Frame(str(FrameId(ms, seq)), Mode(mode), json.loads(fields or "{}"), payload)
        for ms, seq, mode, fields, payload in stored
    ]


def _parse_id(text: object, name: str, default: FrameId) -> FrameId:
    """A time alone takes its sequence from `default`, so that a range covers the millisecond."""
    if text is None:
        return default
    if isinstance(text, str) and (parts := _ID.fullmatch(text)):
        parsed = FrameId(int(parts[1]), int(parts[2] or default.seq))
        if max(parsed) <= MAX_INTEGER:
            return parsed
    raise InvalidArgument(f"{name} is not a frame id; pass text such as 1767225600000-0")


def check_fields(fields: object) -> dict[str, str]:
    if fields is None:
        return {}
    if not isinstance(fields, Mapping) or len(fields) > MAX_FIELDS:
        raise InvalidArgument(
            f'fields must map at most {MAX_FIELDS} names to text, such as {{"type": "log"}}'
        )
    for name, value in fields.items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise InvalidArgument("a field's name and value must be text; convert them")
        if name[:6].lower() == "relay-":
            raise InvalidArgument("field names that start with Relay- are reserved; use another")
        if len((name + value).encode("utf-8", "replace")) > MAX_FIELD_BYTES:
            raise InvalidArgument(
                f"field {name[:60]!a} is longer than {MAX_FIELD_BYTES} bytes;"
                " move it to the payload"
            )
    try:
        return check_headers(fields)
    except InvalidArgument as error:
        raise InvalidArgument(f"fields travel as headers, and {error}") from None


def subject_of(namespace: str, lane: str, execution_id: str, attempt: int) -> str:
    return f"frames.{namespace}.{lane}.{execution_id}.{attempt}"


def headers_of(frame_id: FrameId, mode: Mode, fields: Mapping[str, str]) -> dict[str, str]:
    return {"Relay-Frame-Id": str(frame_id), "Relay-Frame-Mode": mode.value, **fields}
