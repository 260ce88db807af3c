"""What the database remembers of each stream, to tell when the broker has lost messages."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import apsw

from relay.logs import log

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
    kind: Literal["deleted", "recreated", "rolled_back"]
    #: Messages up to this sequence outlived it.
    survived_seq: int
    noticed_at_ms: int

    def log(self, acknowledged_seq: int) -> None:
        log.error(
            "a stream has lost messages",
            stream=self.stream,
            kind=self.kind,
            survived_seq=self.survived_seq,
            acknowledged_seq=acknowledged_seq,
            remedy="run `relay reconcile`",
        )


def known(conn: apsw.Connection) -> Mapping[str, Known]:
    rows = conn.execute("SELECT name, created, last_seq FROM relay_streams").fetchall()
    return {str(name): Known(*rest) for name, *rest in rows}  # type: ignore[arg-type]


def record_acks(conn: apsw.Connection, highest: Mapping[str, int]) -> None:
    conn.executemany(_RAISE_LAST_SEQ, highest.items())


def record_created(conn: apsw.Connection, stream: str, created: str) -> None:
    conn.execute("UPDATE relay_streams SET created = ? WHERE name = ?", (created, stream))


def record_loss(conn: apsw.Connection, loss: Loss, now: Known | None) -> None:
    """`now` is how the stream stands after it, or None if it is gone."""
    add_loss(conn, loss)
    reset(conn, loss.stream, now)


def add_loss(conn: apsw.Connection, loss: Loss) -> None:
    conn.execute(
        "INSERT INTO relay_stream_losses (stream, kind, survived_seq, noticed_at_ms)"
        " VALUES (?, ?, ?, ?)",
        (loss.stream, loss.kind, loss.survived_seq, loss.noticed_at_ms),
    )


def reset(conn: apsw.Connection, stream: str, now: Known | None) -> None:
    if now is None:
        conn.execute("DELETE FROM relay_streams WHERE name = ?", (stream,))
    else:
        sql = "UPDATE relay_streams SET created = ?, last_seq = ? WHERE name = ?"
        conn.execute(sql, (now.created, now.last_seq, stream))


def losses(conn: apsw.Connection) -> list[Loss]:
    """The losses that no `relay reconcile` has dealt with yet."""
    sql = "SELECT stream, kind, survived_seq, noticed_at_ms FROM relay_stream_losses ORDER BY id"
    return [Loss(*row) for row in conn.execute(sql)]


def clear_losses(conn: apsw.Connection, dealt_with: list[Loss]) -> None:
    conn.executemany(
        "DELETE FROM relay_stream_losses WHERE stream = ? AND noticed_at_ms = ?",
        [(loss.stream, loss.noticed_at_ms) for loss in dealt_with],
    )
