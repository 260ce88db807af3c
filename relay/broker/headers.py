"""A row's headers, as nats-py takes them."""

from relay.broker.client import Checked
from relay.outbox.row import Row
from relay.outbox.wire import MESSAGE_ID_HEADER


def headers_of(row: Row) -> dict[str, str]:
    # The id comes first: nats-server 2.9 misses it after a header that mentions its name.
    if row.headers:
        return {MESSAGE_ID_HEADER: Checked(row.message_id), **row.headers}
    return {MESSAGE_ID_HEADER: Checked(row.message_id)}
