"""The inbox's record of the message ids that each channel has had."""

import math

from relay import clock
from relay.errors import InvalidArgument
from relay.outbox.subjects import check_channel_name
from relay.schema.schema import add_part
from relay.sqlite.handle import Connection
from relay.sqlite.transaction import joined

#: Longer than the outbox keeps a row by default, and so than most resends come.
KEEP_S = 30 * 86400.0
MAX_KEEP_S = 1e10
MAX_ID_CHARS = 1024

_APART = "no transaction is open, so the record would commit apart from the message's effect; {}"

_RECORD = """
INSERT INTO relay_inbox (channel, message_id, expires_at_ms) VALUES (?, ?, ?)
ON CONFLICT DO NOTHING RETURNING 1
"""

# Each new id removes up to two old ones, so the table shrinks to its due size with no job to run.
_EXPIRED = "SELECT channel, message_id FROM relay_inbox WHERE expires_at_ms < ? LIMIT 2"

_FORGET = "DELETE FROM relay_inbox WHERE channel = ? AND message_id = ?"


def first_time(conn: Connection, channel: str, message_id: str, *, keep: float = KEEP_S) -> bool:
    """Record the message in the caller's transaction, and say whether it is new to the channel.

    Make the business change only if it is, in the same transaction. The id is remembered for at
    least `keep` seconds.
    """
    check_channel_name(channel)
    check_seconds(keep, "keep")
    if not isinstance(message_id, str) or not 0 < len(message_id) <= MAX_ID_CHARS:
        raise InvalidArgument(
            f"message_id must be text of 1 to {MAX_ID_CHARS} characters; pass the Nats-Msg-Id"
        )
    try:
        message_id.encode()
    except UnicodeEncodeError:
        raise InvalidArgument("message_id is not valid Unicode; pass it as it was sent") from None
    db, now_ms = joined(conn, _APART), clock.now_ms()
    row = channel, message_id, now_ms + math.ceil(keep * 1000)
    try:
        is_new = db.execute(_RECORD, row)
    except Exception as error:
        # Asking first would read, and a deferred transaction that has read cannot wait to write.
        if "no such table" not in str(error):
            raise
        add_part(db, "inbox")
        is_new = db.execute(_RECORD, row)
    if is_new and (expired := db.execute(_EXPIRED, (now_ms,))):
        db.executemany(_FORGET, expired)
    return bool(is_new)


def check_seconds(seconds: float, name: str) -> None:
    if type(seconds) not in (int, float) or not 0 < seconds <= MAX_KEEP_S:
        raise InvalidArgument(f"{name} must be a number of seconds above 0, at most {MAX_KEEP_S:g}")
