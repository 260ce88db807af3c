"""A row's headers, as nats-py takes them."""

from typing import Any, Self

from relay.outbox.row import Row
from relay.outbox.wire import MESSAGE_ID_HEADER


class _Checked(str):
    """Text that is known to have no line break, and no space at either end.

    nats-py strips and translates each header value, at a tenth of the cost of a whole publish.
    """

    __slots__ = ()

    def strip(self, chars: str | None = None, /) -> Self:
        return self

    def translate(self, table: Any, /) -> Self:
        return self


def headers_of(row: Row) -> dict[str, str]:
    # The id comes first: nats-server 2.9 misses it after a header that mentions its name.
    if row.headers:
        return {MESSAGE_ID_HEADER: _Checked(row.message_id), **row.headers}
    return {MESSAGE_ID_HEADER: _Checked(row.message_id)}
