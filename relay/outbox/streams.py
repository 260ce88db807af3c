"""The database's checkpoint in each stream, in `relay_streams`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import apsw
from msgspec import Struct

from relay.outbox.view import IN_IDS, id_list

#: A row's own sequence, or else the last of the batch that it was acknowledged with.
POSITION = "coalesce(stream_seq, batch_seq)"
#: The SQL condition on a published row that keeps it until an operator has dealt with a loss.
ROW_IS_HELD = """EXISTS (
    SELECT 1 FROM main.relay_streams WHERE name = stream AND published_at_ms <= noticed_at_ms)"""

_ADVANCE = """
INSERT INTO main.relay_streams (
    name, created, keeps_created, last_seq, message_id, acked_at_ms, marked_seq, holes)
VALUES (:name, :created, :keeps_created, :seq, :message_id, :at_ms, min(:marked_seq, :seq),
    coalesce(:holes, 0))
ON CONFLICT (name) DO UPDATE SET
    created = iif(last_seq = 0, :created, created), last_seq = max(last_seq, :seq),
    keeps_created = iif(last_seq = 0 OR created = :created, :keeps_created, keeps_created),
    message_id = iif(:seq > last_seq, :message_id, message_id),
    acked_at_ms = iif(:seq > last_seq, :at_ms, acked_at_ms),
    marked_seq = max(marked_seq, min(:marked_seq, max(last_seq, :seq))),
    holes = min(holes, coalesce(:holes, holes))
"""

_PRUNING = f"""
UPDATE main.relay_streams SET pruned_seq = min(seq, last_seq) FROM (
    SELECT stream, max({POSITION}) AS seq FROM main.relay_outbox
    WHERE id {IN_IDS} AND +status = 'published' GROUP BY stream)
WHERE name = stream AND seq > pruned_seq
"""

LossKind = Literal["deleted", "recreated", "rolled_back", "holes"]


class Checkpoint(Struct, frozen=True, gc=False):
    """A row of `relay_streams`, whose definition explains the fields."""

    created: str | None = None
    keeps_created: bool = False
    last_seq: int = 0
    message_id: bytes | None = None
    acked_at_ms: int = 0
    marked_seq: int = 0
    holes: int = 0
    loss: LossKind | None = None
    survived_seq: int | None = None
    noticed_at_ms: int | None = None
    repaired_at_ms: int | None = None
    first_copy_id: int | None = None
    last_copy_id: int | None = None


@dataclass(frozen=True)
class Loss:
    """One that waits for an operator's decision."""

    stream: str
    kind: LossKind
    #: Messages up to this sequence outlived a rollback.
    survived_seq: int
    noticed_at_ms: int


_SELECT = f"SELECT name, {', '.join(Checkpoint.__struct_fields__)} FROM main.relay_streams"
_LOSSES = """
SELECT name, loss, survived_seq, noticed_at_ms FROM main.relay_streams WHERE loss IS NOT NULL
"""


def checkpoints(conn: apsw.Connection) -> Mapping[str, Checkpoint]:
    return {name: Checkpoint(*rest) for name, *rest in conn.execute(_SELECT)}


def losses(conn: apsw.Connection) -> list[Loss]:
    return [Loss(*row) for row in conn.execute(_LOSSES)]


def advance(conn: apsw.Connection, acked: list[dict[str, Any]]) -> None:
    """Call it in the transaction that marks rows. It moves no checkpoint back."""
    conn.executemany(_ADVANCE, acked)


def update(conn: apsw.Connection, stream: str, **columns: Any) -> None:
    changes = ", ".join(f"{name} = :{name}" for name in columns)
    if "last_seq" in columns:
        changes += ", pruned_seq = min(pruned_seq, :last_seq)"
    sql = f"UPDATE main.relay_streams SET {changes} WHERE name = :stream"
    conn.execute(sql, {**columns, "stream": stream})


def note_pruning(conn: apsw.Connection, ids: list[int]) -> None:
    """Call it in the transaction that deletes those rows of the outbox, before it does."""
    conn.execute(_PRUNING, id_list(ids))


def pruned_seq(conn: apsw.Connection, stream: str) -> int:
    sql = "SELECT pruned_seq FROM main.relay_streams WHERE name = ?"
    return conn.execute(sql, (stream,)).get or 0


def record_loss(conn: apsw.Connection, loss: Loss) -> None:
    """A second loss of a stream widens the first."""
    before = checkpoints(conn).get(loss.stream, Checkpoint())
    kind = before.loss if before.loss and loss.kind == "holes" else loss.kind
    survived_seq = loss.survived_seq
    if before.survived_seq is not None:
        survived_seq = min(survived_seq, before.survived_seq)
    columns = {"survived_seq": survived_seq, "noticed_at_ms": loss.noticed_at_ms}
    update(conn, loss.stream, loss=kind, **columns)
