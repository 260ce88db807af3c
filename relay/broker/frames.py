"""Rows as the frames of the NATS protocol, a page in one pass.

Every part of a row has been checked, so nothing here can end a line or a frame early. The id is the
first header, because nats-server 2.9 misses it after one that mentions its name.
"""

from collections.abc import Iterable

from relay.outbox.row import Row

_FRAME = b"HPUB %b %b %d %d\r\nNATS/1.0\r\nNats-Msg-Id: %b\r\n%b\r\n%b\r\n"
_WITH_HEADERS = b"HPUB %b %b%d %d\r\nNATS/1.0\r\nNats-Msg-Id: %b\r\n%b%b\r\n%b\r\n"


def with_replies(rows: list[Row], replies: Iterable[bytes]) -> list[bytes]:
    return [
        _FRAME
        % (
            row.subject.encode(),
            reply,
            row.size - len(row.body),
            row.size,
            row.message_id,
            row.headers,
            row.body,
        )
        for row, reply in zip(rows, replies, strict=False)
    ]


def with_headers(rows: list[Row], headers: Iterable[bytes], reply: bytes = b"") -> list[bytes]:
    """Each row gets some more header lines."""
    reply += b" " if reply else b""
    return [
        _WITH_HEADERS
        % (
            row.subject.encode(),
            reply,
            (size := row.size + len(more)) - len(row.body),
            size,
            row.message_id,
            row.headers,
            more,
            row.body,
        )
        for row, more in zip(rows, headers, strict=False)
    ]
