"""What the relay adds to each message on its way out."""

import re
from dataclasses import dataclass, field
from functools import cache, lru_cache
from string import ascii_letters, digits
from typing import Self
from urllib.parse import quote, quote_from_bytes

import apsw

from relay.errors import InvalidMessage
from relay.outbox.eras import Era, History
from relay.outbox.row import ID_HEADER_OVERHEAD, Row, over_max_payload
from relay.outbox.subjects import RESEND_PREFIX, check_subject
from relay.outbox.wire import DATABASE_HEADER, KEY_HEADER

# JetStream takes 64 KiB of headers. The rest is room for those of a batch.
_MOST_HEADER_BYTES = 64 * 1024 - 256
# A service that passes on the headers it got would otherwise send those of another row.
_OWN_KEY_LINE, _OWN_DATABASE_LINE = (
    re.compile(rf"^{name}: .*\n".encode(), re.IGNORECASE | re.MULTILINE)
    for name in (KEY_HEADER, DATABASE_HEADER)
)
_KEY_LINE = f"{KEY_HEADER}: %b\r\n".encode()
_UNRESERVED = f"{ascii_letters}{digits}_.-~".encode()

# A resend has no key of its own, so that it neither waits for other rows nor holds them.
_ORIGINAL_KEY = """
SELECT CAST(o.key AS BLOB) FROM main.relay_outbox AS resend
CROSS JOIN main.relay_deliveries AS d ON d.id = resend.resend_of
CROSS JOIN main.relay_outbox AS o ON o.id = d.outbox_id WHERE resend.id = ?
"""


@dataclass(frozen=True)
class Envelope:
    key_header: bool = False
    era: Era = field(default_factory=Era)
    #: None for a database that has had no other era.
    history: History | None = None

    def of(self, conn: apsw.Connection) -> Self:
        """For the database's present era."""
        history = History(conn)
        return self if history.is_plain else type(self)(self.key_header, history.era, history)

    @property
    def headers(self) -> dict[str, str]:
        """Those that every message has."""
        return _headers_of(self.era)

    def wrap(self, conn: apsw.Connection, rows: list[Row], max_payload: int) -> None:
        """A row that no longer fits gets a problem."""
        if not (self.key_header or self.history):
            return
        if not (rows := [row for row in rows if not row.problem]):
            return
        if self.key_header:
            _add_keys(conn, rows)
        if self.history:
            if len(self.history.forms) > 1:
                aliases = cache(self.history.subjects)
                for row in rows:
                    row.aliases = aliases(row.subject)
            for era, some in self.history.group(rows).items():
                _identify(era, some)
                if era.subject_template:
                    _address(era, some)
        surely_fits = min(max_payload, _MOST_HEADER_BYTES)
        for row in [row for row in rows if row.size > surely_fits]:
            if row.size > max_payload:
                row.problem = over_max_payload(row, max_payload)
            elif row.size - len(row.body) > _MOST_HEADER_BYTES:
                row.problem = (
                    "headers are over 64 KiB with the relay's own; shrink them, then retry"
                )


def added_bytes(era: Era) -> int:
    """What a message has beside its row's body, headers and id."""
    return ID_HEADER_OVERHEAD + len(era.prefix) + len(_lines_of(era))


def _headers_of(era: Era) -> dict[str, str]:
    return {} if era.name is None else {DATABASE_HEADER: quote(era.name, safe="")}


def _lines_of(era: Era) -> bytes:
    return "".join(f"{name}: {value}\r\n" for name, value in _headers_of(era).items()).encode()


def _identify(era: Era, rows: list[Row]) -> None:
    prefix, line = era.prefix.encode(), _lines_of(era)
    for row in rows:
        row.identity, row.message_id = era.prefix, prefix + row.message_id
        headers = line
        if row.headers:
            headers = _OWN_DATABASE_LINE.sub(b"", row.headers) + line if line else row.headers
        row.size += len(prefix) + len(headers) - len(row.headers)
        row.headers = headers


def _address(era: Era, rows: list[Row]) -> None:
    subjects: dict[str, str] = {}
    # A channel has one subject for its resends, whichever database they come from.
    for row in (row for row in rows if not row.subject.startswith(RESEND_PREFIX)):
        try:
            if row.subject not in subjects:
                subjects[row.subject] = check_subject(era.subject(row.subject))
            row.subject = subjects[row.subject]
        except InvalidMessage as problem:
            row.problem = f"{problem} (with the subject template applied)"


def _add_keys(conn: apsw.Connection, rows: list[Row]) -> None:
    keys = [row.key or _original_key(conn, row) for row in rows]
    if b"".join(keys).translate(None, _UNRESERVED):
        keys = list(map(_quoted, keys))
    for row, key in zip(rows, keys, strict=True):
        headers = key and _KEY_LINE % key
        if row.headers:
            row.size -= len(row.headers)
            headers = _OWN_KEY_LINE.sub(b"", row.headers) + headers
        row.size += len(headers)
        row.headers = headers


def _original_key(conn: apsw.Connection, row: Row) -> bytes:
    is_resend = row.subject.startswith(RESEND_PREFIX)
    return (is_resend and conn.execute(_ORIGINAL_KEY, (row.id,)).get) or b""


@lru_cache(maxsize=4096)
def _quoted(key: bytes) -> bytes:
    return quote_from_bytes(key, safe="").encode()
