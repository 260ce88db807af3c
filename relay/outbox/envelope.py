"""What a relay's settings add to each message on its way out."""

import re
from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import quote_from_bytes

from relay.outbox.row import Row, over_max_payload
from relay.outbox.wire import KEY_HEADER

# JetStream takes 64 KiB of headers. The rest is room for those of a batch.
_MOST_HEADER_BYTES = 64 * 1024 - 256
_OWN_KEY_LINE = re.compile(rf"^{KEY_HEADER}: .*\n".encode(), re.IGNORECASE | re.MULTILINE)


@dataclass(frozen=True)
class Envelope:
    key_header: bool = False

    def wrap(self, rows: list[Row], max_payload: int) -> None:
        """A row that no longer fits gets a problem."""
        for row in rows if self.key_header else ():
            if row.problem:
                continue
            # A service that passes on the headers it got would otherwise send another row's key.
            headers = row.headers and _OWN_KEY_LINE.sub(b"", row.headers)
            if row.key:
                headers += _key_line(row.key)
            row.size += len(headers) - len(row.headers)
            row.headers = headers
            if row.size > max_payload:
                row.problem = over_max_payload(row, max_payload)
            elif row.size - len(row.body) > _MOST_HEADER_BYTES:
                row.problem = (
                    "headers are over 64 KiB with the relay's own; shrink them, then retry"
                )


@lru_cache(maxsize=4096)
def _key_line(key: bytes) -> bytes:
    return f"{KEY_HEADER}: {quote_from_bytes(key, safe='')}\r\n".encode()
