"""A row on its way to the broker, and what can become of it."""

from collections.abc import Callable, Collection, Iterable, Sequence
from enum import StrEnum
from functools import lru_cache
from itertools import compress, repeat
from math import isfinite
from operator import add
from typing import Any

from msgspec import Struct, json
from msgspec.structs import replace

from relay.errors import InvalidMessage
from relay.outbox import wire
from relay.outbox.subjects import MAX_SUBJECT_BYTES, check_subject

MAX_ERROR_CHARS = 500
#: A row above this is costly even to write a failure on.
HUGE_BYTES = 16 * 1024 * 1024
#: A view that cannot read a row's `deliver_at_ms` gives text in its place, which starts like this.
UNREADABLE_TIME = "cannot read the time in"

# The protocol's first line, the id's name, and the line ends.
ID_HEADER_OVERHEAD = len(f"NATS/1.0\r\n{wire.MESSAGE_ID_HEADER}: \r\n\r\n")
_VISIBLE_ASCII = bytes(range(ord("!"), ord("~") + 1))


class Row(Struct, gc=False):
    id: int
    #: Tells this row from another that gets its id after a restore.
    token: bytes
    key: bytes | None
    subject: str
    message_id: bytes
    #: The lines beside the id's, as they are sent.
    headers: bytes
    body: bytes
    #: Of headers and body together, as the server counts them.
    size: int
    #: When it was created, or its `deliver_at_ms` if that is later. 0 where the table cannot tell.
    due_at_ms: float
    #: Whether its message id was made for it, as far as the table shows, and not chosen.
    has_unique_id: bool = False
    deliver_at_ms: float | None = None
    refusals: int = 0
    #: When its backoff ends, if it has been refused.
    retry_at_ms: int | None = None
    #: Another key, whose earlier rows go first.
    after: bytes | None = None
    #: Why it can never be sent as it stands.
    problem: str | None = None
    #: What stands before its message id. Until it is wrapped, None means the present one.
    identity: str | None = None
    #: Given only for a delayed row. For any other it is `due_at_ms`.
    created_at_ms: float | None = None
    #: Its subjects under each name and template that its database has had, if those differ.
    aliases: tuple[str, ...] = ()
    #: Its view's, if its body is the row as JSON, and so changes with the table's columns.
    defaults: bytes | None = None


def total_size(rows: Iterable[Row]) -> int:
    return sum([row.size for row in rows])


def largest_size(rows: Iterable[Row]) -> int:
    return max([row.size for row in rows])


class Ack(Struct):
    """Rows that the broker has, and where."""

    rows: list[Row]
    #: None without JetStream.
    stream: str | None = None
    #: Each row's sequence, where the broker says. Such rows are all duplicates, or none is.
    seqs: Sequence[int] | None = None
    #: Otherwise, the sequence at which their batch ended.
    batch_seq: int | None = None
    #: At least so many had ids that the stream knew already.
    duplicates: int = 0
    at_ms: int = 0
    #: Of its rows together, once somebody has asked.
    _size: int | None = None

    @property
    def size(self) -> int:
        if self._size is None:
            self._size = total_size(self.rows)
        return self._size

    @property
    def is_duplicate(self) -> bool | None:
        """Of each of its rows. A batch's ack does not say."""
        return bool(self.duplicates) if self.seqs else None

    @property
    def last_seq(self) -> int:
        return max(self.seqs) if self.seqs else self.batch_seq or 0

    def split(self, count: int) -> tuple["Ack", "Ack"]:
        """The first so many rows, and the rest."""
        seqs, first = self.seqs, min(count, self.duplicates)
        head = replace(self, rows=self.rows[:count], seqs=seqs and seqs[:count], duplicates=first)
        tail = replace(self, rows=self.rows[count:], seqs=seqs and seqs[count:])
        tail.duplicates -= first
        head._size = total_size(head.rows)
        tail._size = self.size - head._size
        return head, tail

    def only(self, keep: Callable[[Row], bool]) -> "Ack":
        kept = list(map(keep, self.rows))
        seqs = self.seqs and list(compress(self.seqs, kept))
        return replace(self, rows=list(compress(self.rows, kept)), seqs=seqs, _size=None)


class Reason(StrEnum):
    """Why a try failed: the `reason` label of `relay_publish_failures_total`."""

    OUTAGE = "outage"
    UNAVAILABLE = "unavailable"
    TIMEOUT = "timeout"
    NO_STREAM = "no_stream"
    DENIED = "denied"
    STREAM_FULL = "stream_full"
    REFUSED = "refused"
    INVALID = "invalid"

    @property
    def is_definite(self) -> bool:
        """Whether the broker surely said no to this row. Only that counts for `max_attempts`."""
        return self in (Reason.NO_STREAM, Reason.DENIED, Reason.STREAM_FULL, Reason.REFUSED)

    @property
    def is_about_subject(self) -> bool:
        """Whether every other row with the same subject would fare the same."""
        return self in (Reason.NO_STREAM, Reason.DENIED, Reason.UNAVAILABLE, Reason.TIMEOUT)


class Cause(Struct, frozen=True):
    reason: Reason
    error: str
    #: False where the relay knows of no stream for the row's subject.
    has_stream: bool = True


class Failure(Struct, frozen=True):
    """A failed try, to be written on its row."""

    row: Row
    cause: Cause
    at_ms: int
    #: None when the row is dead.
    retry_at_ms: int | None


def _bounded(column: str, limit: int | str) -> str:
    # octet_length reads a value's header alone, so an oversized one is judged without loading it.
    size = f"octet_length({column})"
    return f"CASE WHEN {size} > {limit} THEN {size} ELSE CAST({column} AS BLOB) END"


KEY = _bounded("key", wire.MAX_KEY_BYTES)
MESSAGE_ID = _bounded("message_id", wire.MAX_MESSAGE_ID_BYTES)
_DELIVER_AT = f"""iif(typeof(deliver_at_ms) IN ('text', 'blob'),
    CAST(substr(deliver_at_ms || '', 1, {MAX_ERROR_CHARS}) AS BLOB), deliver_at_ms)"""


def stored_columns(computed: Collection[str] = ()) -> str:
    """What `decode` takes. The `computed` columns of a view are worked out once, and not twice.

    Text is read as bytes, because SQLite holds invalid UTF-8 without complaint. An integer in its
    place is the size of a value too large to read.
    """
    limits: dict[str, int | str] = {
        "message_id": wire.MAX_MESSAGE_ID_BYTES,
        "subject": MAX_SUBJECT_BYTES,
        "key": wire.MAX_KEY_BYTES,
        "headers": wire.MAX_HEADER_BYTES,
        "body": ":max_payload",
    }
    read = {name: _bounded(name, limit) for name, limit in limits.items()}
    read["deliver_at_ms"] = _DELIVER_AT
    for name in read.keys() & computed:
        read[name] = f"(SELECT {read[name]} FROM (SELECT {name} AS {name}))"
    return f"""
        id, token, {", ".join(read.values())},
        CAST(created_at_ms AS INTEGER), resend_of IS NOT NULL, has_unique_id,
        CASE WHEN refusals OR waits_for IS NOT NULL OR identity IS NOT NULL THEN json_array(
            CAST(refusals AS INTEGER), iif(refusals, CAST(retry_at_ms AS INTEGER), NULL),
            hex(waits_for), iif(identity IS NULL, NULL, hex(identity))) END
    """


COLUMNS = stored_columns()


def decode_page(stored_rows: Iterable[Any], max_payload: int, max_bytes: int) -> list[Row]:
    """Decode rows until they run out, or the last has passed the bytes."""
    page = []
    for stored in stored_rows:
        page.append(stored)
        if type(extra := stored[5]) is bytes:
            max_bytes -= len(extra)
        if type(body := stored[6]) is bytes and (max_bytes := max_bytes - len(body)) <= 0:
            break
    rows = _decode_plain(page, max_payload) if len(page) > 1 else None
    return rows or [decode(stored, max_payload) for stored in page]


def _decode_plain(page: list[Any], max_payload: int) -> list[Row] | None:
    """The checks of `decode` a column at a time, which is much faster. None if any row fails."""
    ids, tokens, message_ids, subjects, keys, extras, bodies, *rest = zip(*page, strict=True)
    at, due_at, resends, unique, states = rest
    count = len(page)
    if (
        {*map(type, message_ids), *map(type, bodies)} != {bytes}
        or int in {*map(type, keys), *map(type, subjects)}
        or b"" in message_ids
        or b"".join(message_ids).translate(None, _VISIBLE_ASCII)
    ):
        return None
    texts = list(map(_subject_if_good, subjects, resends))
    sizes = [ID_HEADER_OVERHEAD + n for n in map(add, map(len, message_ids), map(len, bodies))]
    if not all(texts) or max(sizes) > max_payload:
        return None
    rows = list(
        map(
            Row,
            ids,
            message_ids if tokens.count(None) == count else map(_or, tokens, message_ids),
            [key or None for key in keys] if b"" in keys else keys,
            texts,
            message_ids,
            repeat(b""),
            bodies,
            sizes,
            [time or 0 for time in due_at],
            map(bool, unique),
        )
    )
    if not extras.count(None) == at.count(None) == states.count(None) == count:
        for place, rare in enumerate(zip(extras, at, states, strict=True)):
            if rare != (None, None, None):
                rows[place] = decode(page[place], max_payload)
    return rows


def _or(first: bytes | None, second: bytes) -> bytes:
    return second if first is None else first


def decode(stored: tuple[Any, ...], max_payload: int) -> Row:
    """Turn any values that SQLite can hold into a row to send, or one that says its problem."""
    id_, token, message_id, subject, key, extra, body, *rest = stored
    deliver_at, due_at, resend, is_unique, state = rest
    if token is None:
        token = message_id if type(message_id) is bytes else b"%d" % message_id
    size = body if type(body) is int else len(body or b"")
    row = Row(id_, token, None, "", b"", b"", b"", size, due_at or 0, bool(is_unique))
    if state:
        refusals, row.retry_at_ms, after, identity = json.decode(state)
        row.refusals, row.after = refusals or 0, bytes.fromhex(after) or None
        row.identity = identity and bytes.fromhex(identity).decode("ascii", "ignore")
    try:
        if type(key) is int:
            raise _too_large("key", key, wire.MAX_KEY_BYTES)
        row.key = key or None
        if deliver_at is not None:
            if type(deliver_at) is bytes and deliver_at.startswith(UNREADABLE_TIME.encode()):
                raise InvalidMessage(deliver_at.decode(errors="replace"))
            if type(deliver_at) is bytes or not isfinite(deliver_at):
                raise InvalidMessage("deliver_at_ms is not a number; use Unix milliseconds or NULL")
            row.created_at_ms = row.due_at_ms
            row.deliver_at_ms, row.due_at_ms = deliver_at, max(row.due_at_ms, deliver_at)
        row.subject = _subject_if_good(subject, resend) or _subject(subject, resend)
        wire.check_message_id(_text("message_id", message_id, wire.MAX_MESSAGE_ID_BYTES))
        row.message_id, row.headers = message_id, _headers(extra) if extra else b""
        row.size += ID_HEADER_OVERHEAD + len(message_id) + len(row.headers)
        if row.size > max_payload:
            raise InvalidMessage(over_max_payload(row, max_payload))
        row.body = body or b""
    except InvalidMessage as problem:
        row.problem = str(problem)
    return row


def over_max_payload(row: Row, max_payload: int) -> str:
    return (
        f"body and headers are {row.size} bytes, and the server's max_payload is"
        f" {max_payload}; raise that limit or shrink the body, then retry"
    )


def _subject(stored: bytes | int | None, resend: bool) -> str:
    return check_subject(_text("subject", stored, MAX_SUBJECT_BYTES), resend=resend)


@lru_cache(maxsize=4096)
def _subject_if_good(stored: bytes | int | None, resend: bool) -> str | None:
    try:
        return _subject(stored, resend)
    except InvalidMessage:
        return None


def _headers(stored: bytes | int) -> bytes:
    if isinstance(stored, int):
        raise _too_large("headers", stored, wire.MAX_HEADER_BYTES)
    headers = wire.parse_headers(stored).items()
    return "".join([f"{name}: {value}\r\n" for name, value in headers]).encode()


def _text(column: str, stored: bytes | int | None, limit: int) -> str:
    if isinstance(stored, int):
        raise _too_large(column, stored, limit)
    try:
        return (stored or b"").decode()
    except UnicodeDecodeError:
        raise InvalidMessage(f"{column} is not UTF-8 text; store it as text") from None


def _too_large(column: str, size: int, limit: int) -> InvalidMessage:
    return InvalidMessage(f"{column} is {size} bytes, over the limit of {limit}; shorten it")
