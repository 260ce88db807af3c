"""Writing messages into the outbox, inside the caller's transaction."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from datetime import datetime
from enum import Enum
from functools import lru_cache
from typing import TYPE_CHECKING, TypeAlias

from relay.clock import now_ms, to_ms
from relay.errors import InvalidMessage
from relay.outbox import wire
from relay.outbox.ids import STAMP, new_id
from relay.outbox.subjects import check_subject
from relay.outbox.tracing import with_trace_context
from relay.sqlite.handle import Connection, Driver, explain_missing_table
from relay.sqlite.transaction import joined, own_or_nested, part_of_transaction

if TYPE_CHECKING:
    from uuid import UUID
else:
    UUID = object  # Importing the module would slow down `import relay`.

Key: TypeAlias = str | int | UUID | Enum
MessageId: TypeAlias = str | UUID
Headers = Mapping[str, str | int | float | bool | UUID | Enum | None]
_Values = tuple[str, str, bytes | str, str | None, str | None, int | None, int, str | None]

_COLUMNS = "message_id, subject, body, key, headers, deliver_at_ms, created_at_ms"
_INSERT = f"INSERT INTO relay_outbox ({_COLUMNS}, id_stamp) VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
#: It works on every format.
_INSERT_UNSTAMPED = f"INSERT INTO relay_outbox ({_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?)"

_DUAL_WRITE = (
    "no transaction is open, so the message would commit apart from the change that it announces;"
    " {}"
)

_known_subject = lru_cache(maxsize=1024)(check_subject)


@dataclass(frozen=True)
class Message:
    """One message for `enqueue_many`. The fields are the arguments of `enqueue`."""

    subject: str
    body: object
    _: KW_ONLY
    key: Key | None = None
    headers: Headers | None = None
    message_id: MessageId | None = None
    deliver_at: datetime | None = None


def enqueue(
    conn: Connection,
    subject: str,
    body: object,
    *,
    key: Key | None = None,
    headers: Headers | None = None,
    message_id: MessageId | None = None,
    deliver_at: datetime | None = None,
    standalone: bool = False,
) -> str:
    """Add a message to the caller's transaction, and return its id.

    `body` is bytes, text or a JSON value. Messages with the same `key` reach the stream in order.
    A `message_id` is an idempotency key: the broker drops a second message that has it.
    `standalone=True` lets the message commit by itself when no transaction is open.
    """
    values = _values(subject, body, key, headers, message_id, deliver_at)
    if standalone:
        _insert_all(conn, [values], standalone)
        return values[0]
    driver = joined(conn, _DUAL_WRITE)
    try:
        driver.write(_INSERT, values)
    except Exception as error:
        _insert_or_raise(driver, [values], error)
    return values[0]


def enqueue_many(
    conn: Connection,
    messages: Iterable[Message | tuple[str, object]],
    *,
    standalone: bool = False,
) -> list[str]:
    """Add all of the messages or none, and return their ids. Each may be a (subject, body) pair."""
    rows = [
        _values(m.subject, m.body, m.key, m.headers, m.message_id, m.deliver_at)
        for m in map(_as_message, messages)
    ]
    _insert_all(conn, rows, standalone)
    return [row[0] for row in rows]


def _as_message(item: Message | tuple[str, object]) -> Message:
    if isinstance(item, Message):
        return item
    if isinstance(item, tuple) and len(item) == 2:
        return Message(*item)
    raise InvalidMessage("each message must be a relay.Message or a (subject, body) pair")


def _insert_all(conn: Connection, rows: list[_Values], standalone: bool) -> None:
    if not standalone:
        joined(conn, _DUAL_WRITE)
    block = own_or_nested if standalone else part_of_transaction
    with explain_missing_table, block(conn) as db:
        try:
            db.executemany(_INSERT, rows)
        except Exception as error:
            _insert_or_raise(db, rows, error)


def _insert_or_raise(db: Driver, rows: list[_Values], error: Exception) -> None:
    """A file that awaits its migration takes rows too."""
    with explain_missing_table:
        if "has no column named id_stamp" not in str(error):
            raise error
        db.executemany(_INSERT_UNSTAMPED, [row[:-1] for row in rows])


def _values(
    subject: str,
    body: object,
    key: Key | None,
    headers: Headers | None,
    message_id: MessageId | None,
    deliver_at: datetime | None,
) -> _Values:
    sent_headers = with_trace_context({} if headers is None else wire.check_headers(headers))
    if type(key) is not str or not key.isascii() or len(key) > wire.MAX_KEY_BYTES:
        key = None if key is None else _key_text(key)
    id_ = new_id() if message_id is None else wire.check_message_id(message_id)
    return (
        id_,
        _known_subject(subject) if isinstance(subject, str) else check_subject(subject),
        wire.encode_body(body),
        key,
        _headers_text(sent_headers) if sent_headers else None,
        None if deliver_at is None else to_ms(deliver_at, "deliver_at"),
        now_ms(),
        id_[STAMP] if message_id is None else None,
    )


def _headers_text(headers: dict[str, str]) -> str:
    text = wire.to_json(headers)
    if len(text.encode()) > wire.MAX_HEADER_BYTES:
        raise InvalidMessage(
            f"headers are larger than {wire.MAX_HEADER_BYTES} bytes; move the data to the body"
        )
    return text


def _key_text(key: object) -> str:
    if not isinstance(value := wire.scalar(key), str | int):
        raise InvalidMessage(f"key is a {type(key).__name__}; pass text, an integer or a UUID")
    text = str(value)
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise InvalidMessage("key is not valid Unicode; remove the lone surrogate") from None
    if size > wire.MAX_KEY_BYTES:
        raise InvalidMessage(f"key is longer than {wire.MAX_KEY_BYTES} bytes; shorten it")
    return text
