"""What the database remembers of each stream, to tell when the broker has lost messages."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import apsw

_RAISE_LAST_SEQ = """
INSERT INTO relay_streams (name, last_seq) VALUES (?, ?)
ON CONFLICT (name) DO UPDATE SET last_seq = max(last_seq, excluded.last_seq)
"""


@dataclass(frozen=True)
class Known:
    #: The broker's own text for the stream's creation time.
    created: str | None
    last_seq: int


@dataclass(frozen=True)
class Loss:
    stream: str
    kind: Literal["recreated", "rolled_back"]
    #: Messages up to this sequence outlived it.
    survived_seq: int
    noticed_at_ms: int


def known(conn: apsw.Connection) -> Mapping[str, Known]:
    rows = conn.execute("SELECT name, created, last_seq FROM relay_streams").fetchall()
    return {str(name): Known(*rest) for name, *rest in rows}  # type: ignore[arg-type]


def record_acks(conn: apsw.Connection, highest: Mapping[str, int]) -> None:
    conn.executemany(_RAISE_LAST_SEQ, highest.items())


def record_created(conn: apsw.Connection, stream: str, created: str) -> None:
    conn.execute("UPDATE relay_streams SET created = ? WHERE name = ?", (created, stream))


def record_loss(conn: apsw.Connection, loss: Loss, now: Known) -> None:
    conn.execute(
        "INSERT INTO relay_stream_losses (stream, kind, survived_seq, noticed_at_ms)"
        " VALUES (?, ?, ?, ?)",
        (loss.stream, loss.kind, loss.survived_seq, loss.noticed_at_ms),
    )
    reset(conn, loss.stream, now)


def reset(conn: apsw.Connection, stream: str, now: Known) -> None:
    conn.execute(
        "UPDATE relay_streams SET created = ?, last_seq = ? WHERE name = ?",
        (now.created, now.last_seq, stream),
    )


def forget(conn: apsw.Connection, stream: str) -> None:
    conn.execute("DELETE FROM relay_streams WHERE name = ?", (stream,))


def losses(conn: apsw.Connection) -> list[Loss]:
    """The losses that no `relay reconcile` has dealt with yet."""
    sql = "SELECT stream, kind, survived_seq, noticed_at_ms FROM relay_stream_losses ORDER BY id"
    return [Loss(*row) for row in conn.execute(sql)]


def clear_losses(conn: apsw.Connection, dealt_with: list[Loss]) -> None:
    conn.executemany(
        "DELETE FROM relay_stream_losses WHERE stream = ? AND noticed_at_ms = ?",
        [(loss.stream, loss.noticed_at_ms) for loss in dealt_with],
    )
