"""An atomic batch: the stream stores all of its rows or none, with one sync of its disk for all.

The rows get consecutive sequences. One id that the stream knows already refuses the whole batch,
and a commit with no reply may or may not have happened. Either way no row counts as acknowledged.
"""

from relay.broker import frames, replies
from relay.broker.batch import Batch
from relay.outbox.row import Ack

_COMMIT = b"Nats-Batch-Commit: 1\r\n"
_HEADERS = b"Nats-Batch-Id: %b\r\nNats-Batch-Sequence: %%d\r\n"
# The unique end of an inbox's name.
_ID_BYTES = 22


class AtomicBatch(Batch):
    most_rows = 1000
    extra_bytes = len(_HEADERS % bytes(_ID_BYTES) % most_rows + _COMMIT)

    _ack: Ack | None = None

    async def _exchange(self) -> Ack:
        # The server has slow work to do at a batch's first message, so that goes ahead.
        self._allowed = 1
        await self._step()
        self._allowed = len(self.rows)
        while self._ack is None and not self._broken:
            await self._step()
        return self._ack or Ack([])

    def _frames(self, start: int, end: int) -> bytes:
        lines = _HEADERS % self._inbox[-_ID_BYTES:].encode()
        last = len(self.rows)
        headers = [lines % number for number in range(start + 1, min(end + 1, last))]
        encoded = frames.with_headers(self.rows[start : start + len(headers)], headers)
        if end == last:
            reply = f"{self._inbox}.commit".encode()
            encoded += frames.with_headers(self.rows[-1:], [lines % last + _COMMIT], reply)
        return encoded

    def _on_reply(self, subject: bytes, data: bytes, headers: bytes | None) -> None:
        reply, count = replies.parse(data), len(self.rows)
        if reply.is_ack and (reply.stream, reply.count) == (self.stream, count):
            self._ack = Ack(self.rows, self.stream, range(reply.seq - count + 1, reply.seq + 1))
        elif reply.is_ack or reply.error or replies.is_no_responder(headers):
            self._broken = True
        else:
            return
        self._news.set()
