"""Removing executions that ended long ago, and their frames, in steps of bounded size."""

from collections.abc import Iterable, Iterator

from relay.db.handle import Connection, Handle
from relay.executions.access import reading, writing
from relay.executions.checks import MAX_INTEGER

_STEP_EXECUTIONS = 200
_STEP_FRAMES = 1000
_STEP_BYTES = 4 * 1024 * 1024

_IS_HELD = "0"

_ENDED = f"""
SELECT finished_at_ms, seq, length(payload) + coalesce(length(result), 0), {_IS_HELD}
FROM relay_executions INDEXED BY relay_executions_finished
LEFT JOIN relay_execution_bodies ON execution = seq
WHERE finished_at_ms <= ? AND (finished_at_ms, seq) > (?, ?)
ORDER BY finished_at_ms, seq LIMIT {_STEP_EXECUTIONS}
"""

# The conditions are checked again, because a replay or a delivery may have come since the read.
_DELETE = f"DELETE FROM relay_executions WHERE seq = ? AND finished_at_ms <= ? AND NOT ({_IS_HELD})"

_DISOWNED = f"SELECT id FROM relay_frame_logs WHERE execution IS NULL LIMIT {_STEP_EXECUTIONS}"

_FRAMES = "SELECT position, length(payload) FROM relay_frames WHERE log = ? LIMIT ?"

_DELETE_FRAME = "DELETE FROM relay_frames WHERE position = ?"

_SUMMARY_SIZE = "SELECT length(document) FROM relay_frame_summaries WHERE log = ?"

_DELETE_SUMMARY = "DELETE FROM relay_frame_summaries WHERE log = ?"

_DELETE_LOG = "DELETE FROM relay_frame_logs WHERE id = ?"


def prune(conn: Connection, before_ms: int) -> Iterator[int]:
    """Remove what ended by then, and yield after each step how many executions it removed.

    No transaction is open between steps, and where there is nothing to remove none is a write.
    """
    after = (-MAX_INTEGER, 0)
    while True:
        while _has_disowned_frames(conn):
            with writing(conn) as (db, _):
                _delete_disowned_frames(db)
            yield 0
        with reading(conn) as db:
            ended = db.execute(_ENDED, (before_ms, *after))
        if not ended:
            return
        ended = ended[: _how_many_fit((size or 0 for _, _, size, _ in ended), _STEP_BYTES)]
        after = ended[-1][:2]
        yield _delete(conn, [seq for _, seq, _, held in ended if not held], before_ms)


def _how_many_fit(sizes: Iterable[int], budget: int) -> int:
    """The one that spends the budget is included, so that every step makes progress."""
    count = 0
    for size in sizes:
        count += 1
        budget -= size
        if budget <= 0:
            break
    return count


def _delete(conn: Connection, seqs: list[int], before_ms: int) -> int:
    if not seqs:
        return 0
    with writing(conn) as (db, _):
        return sum(len(db.execute(f"{_DELETE} RETURNING 1", (seq, before_ms))) for seq in seqs)


def _has_disowned_frames(conn: Connection) -> bool:
    with reading(conn) as db:
        return bool(db.execute(_DISOWNED))


def _delete_disowned_frames(db: Handle) -> None:
    frames_left, bytes_left = _STEP_FRAMES, _STEP_BYTES
    for (log,) in db.execute(_DISOWNED):
        frames = db.execute(_FRAMES, (log, frames_left))
        frames = frames[: _how_many_fit((size for _, size in frames), bytes_left)]
        db.executemany(_DELETE_FRAME, [(position,) for position, _ in frames])
        frames_left -= len(frames)
        bytes_left -= sum(size for _, size in frames)
        if frames_left <= 0 or bytes_left <= 0:
            return
        bytes_left -= sum(size for (size,) in db.execute(_SUMMARY_SIZE, (log,)))
        db.execute(_DELETE_SUMMARY, (log,))
        db.execute(_DELETE_LOG, (log,))
