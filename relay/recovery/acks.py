"""What one connection's acks say of a stream that a listing of it could miss.

A stream that loses messages and gains as many between two listings looks unharmed in both.
"""

from collections.abc import Mapping

import apsw

from relay.broker.catalog import Stream
from relay.outbox import streams
from relay.outbox.row import Ack
from relay.outbox.streams import Known

# Acks that are collected closer together than this may have passed each other on the way.
_APART_MS = 50


class AckHistory:
    """The writer's thread adds to it, and the loop reads it."""

    def __init__(self, at_connect: Mapping[str, Known]) -> None:
        self._at_connect = {name: known.last_seq for name, known in at_connect.items()}
        #: By stream and source, the highest sequence that was acknowledged, and when.
        self._highest: dict[str, dict[str, tuple[int, int]]] = {}
        self._first_at_ms: dict[str, int] = {}
        #: For each stream that gave out a sequence for the second time, the one before that.
        self.survived: dict[str, int] = {}

    def add(self, conn: apsw.Connection, source: str, acks: list[Ack]) -> dict[str, int]:
        """Returns the highest sequence of each stream. The same acks may be added again."""
        reached: dict[str, int] = {}
        for ack in acks:
            if name := ack.stream:
                self._first_at_ms.setdefault(name, ack.at_ms)
                by_source = self._highest.setdefault(name, {})
                seq, at_ms = by_source.get(source, (self._at_connect.get(name, 0), 0))
                if ack.at_ms - at_ms > _APART_MS and (new_seq := _first_new_seq(ack)):
                    self._compare(conn, name, new_seq, seq, reached.get(name, 0))
                last_seq = ack.last_seq
                reached[name] = max(last_seq, reached.get(name, 0))
                if last_seq > seq:
                    by_source[source] = last_seq, ack.at_ms
        return reached

    @property
    def new_streams(self) -> set[str]:
        """Those that have given the database its first ack over this connection."""
        return set(self._first_at_ms).difference(self._at_connect)

    def forget(self, name: str) -> None:
        for each in self._at_connect, self._highest, self._first_at_ms, self.survived:
            each.pop(name, None)

    def began_before(self, stream: Stream) -> bool:
        """Whether the first ack is surely older than the stream, and so came from another."""
        created_ms = stream.earliest_ms(stream.created)
        first_ms = self._first_at_ms.get(stream.name)
        return created_ms is not None and first_ms is not None and first_ms + 1 < created_ms

    def began_in(self, stream: Stream) -> bool:
        """Whether the first ack can be taken for this stream's, which was listed since."""
        is_fresh = self._first_at_ms.get(stream.name, 0) <= stream.asked_ms
        return is_fresh and not self.began_before(stream)

    def _compare(
        self, conn: apsw.Connection, name: str, new_seq: int, earlier_seq: int, unwritten_seq: int
    ) -> None:
        if new_seq > earlier_seq or name in self.survived:
            return
        known = streams.known(conn).get(name, Known(None, 0))
        if max(known.last_seq, unwritten_seq) >= earlier_seq:
            self.survived[name] = new_seq - 1
        else:
            # Somebody else has recorded or reconciled this loss.
            self._at_connect.pop(name, None)
            self._highest[name].clear()


def _first_new_seq(ack: Ack) -> int | None:
    """A duplicate has its old sequence, and a batch's run is collected later than it is given."""
    if not ack.seqs or ack.duplicates or isinstance(ack.seqs, range):
        return None
    return min(ack.seqs)
