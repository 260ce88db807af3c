"""The consumer's half of exactly-once effects. Importing it loads no NATS code."""

from typing import Any, NoReturn

from relay.consumer import handling, record
from relay.consumer.handling import Handler, Received, Reject
from relay.consumer.record import KEEP_S, first_time
from relay.consumer.write_lock import Unusable
from relay.errors import InvalidArgument
from relay.outbox.subjects import check_channel_name, check_stream_name
from relay.sqlite.handle import Connection

__all__ = ["Received", "Reject", "Unusable", "consume", "first_time"]


async def consume(
    conn: Connection,
    channel: str,
    handler: Handler,
    *,
    nats: Any,
    stream: str,
    retry_delay: float = 1.0,
    keep: float = KEEP_S,
    ordered: bool | None = None,
    js_domain: str | None = None,
    js_api_prefix: str | None = None,
) -> NoReturn:
    """Call `handler(conn, message)` for each new message of a channel, until cancelled.

    Each call is in a transaction that also records the message's id, and the ack follows the
    commit. If the handler raises, both roll back, and the broker delivers the message again after
    `retry_delay` seconds, doubled each time up to a minute. `nats` is a URL or a nats-py client.
    `js_domain` names the hub behind a leaf node, and `js_api_prefix` the subject of a JetStream API
    that is imported.

    Later messages of a failed one's key wait for it, and a second call for the channel is a
    standby. With `ordered=True`, messages with no key keep their order too. With `ordered=False`
    nothing waits, and several calls share the work.

    `conn` is a connection, which may be asynchronous, or a factory such as `async_sessionmaker`.
    """
    from relay.broker.options import api_prefix
    from relay.consumer.consuming import Consuming, broker_of

    check_channel_name(channel)
    record.check_seconds(retry_delay, "retry_delay")
    record.check_seconds(keep, "keep")
    check_stream_name(stream)
    if not callable(handler):
        raise InvalidArgument("handler is not callable; pass a function of (conn, message)")
    prefix = api_prefix(js_domain, js_api_prefix)
    async with handling.applying(conn, channel, handler, keep) as apply:
        await Consuming(broker_of(nats), prefix, stream, channel, apply, retry_delay, ordered).run()
