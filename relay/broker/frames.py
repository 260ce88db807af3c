"""Rows as the frames of the NATS protocol, a page in one pass.

Every part of a row has been checked, so nothing here can end a line or a frame early. The id is the
first header, because nats-server 2.9 misses it after one that mentions its name.
"""

from collections.abc import Iterable

from relay.outbox.row import Row

_FRAME = b"HPUB %b {reply}%b %d %d\r\nNATS/1.0\r\nNats-Msg-Id: %b\r\n%b\r\n%b\r\n"
_WITH_HEADERS = b"HPUB %b {reply}%d %d\r\nNATS/1.0\r\nNats-Msg-Id: %b\r\n%b%b\r\n%b\r\n"


def with_replies(rows: list[Row], endings: Iterable[bytes], inbox: bytes = b"") -> bytes:
    """Each row's reply subject is the inbox and then its ending."""
    parts: list[object] = []
    for row, ending in zip(rows, endings, strict=False):
        size, body, subject = row.size, row.body, row.subject.encode()
        parts += subject, ending, size - len(body), size, row.message_id, row.headers, body
    return _repeated(_FRAME, inbox, len(rows)) % tuple(parts)


def with_headers(rows: list[Row], headers: Iterable[bytes], reply: bytes = b"") -> bytes:
    """Each row gets some more header lines."""
    parts: list[object] = []
    for row, more in zip(rows, headers, strict=False):
        size, body, subject = row.size + len(more), row.body, row.subject.encode()
        parts += subject, size - len(body), size, row.message_id, row.headers, more, body
    return _repeated(_WITH_HEADERS, reply and reply + b" ", len(rows)) % tuple(parts)


def _repeated(frame: bytes, reply: bytes, count: int) -> bytes:
    """One format for a whole page, so that each body is copied once."""
    return frame.replace(b"{reply}", reply.replace(b"%", b"%%")) * count
