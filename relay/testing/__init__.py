"""For an application's tests: what it has enqueued, and what its consumers and jobs do.

Nothing here needs a broker or pytest. `relay.testing.plugin` has the fixture that runs both.
"""

import inspect
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from urllib.parse import quote

from relay.clock import from_ms
from relay.consumer.handling import Handler, Received, applying
from relay.consumer.record import KEEP_S, first_time
from relay.errors import InvalidArgument
from relay.executions.access import reading
from relay.executions.workers.inline import run_jobs, tick
from relay.outbox import wire
from relay.sqlite.handle import Connection, handle
from relay.sqlite.transaction import transaction

__all__ = ["Enqueued", "deliver", "deliver_async", "messages", "run_jobs", "tick"]

_MESSAGES = """
SELECT message_id, subject, key, CAST(coalesce(headers, '') AS BLOB),
       CAST(coalesce(body, '') AS BLOB), deliver_at_ms
FROM relay_outbox WHERE status <> 'discarded' AND resend_of IS NULL ORDER BY id
"""


@dataclass(frozen=True)
class Enqueued:
    """A message in the outbox."""

    id: str
    subject: str
    key: str | None
    headers: Mapping[str, str]
    body: bytes
    deliver_at: datetime | None

    def json(self) -> Any:
        return json.loads(self.body)


def messages(conn: Connection) -> list[Enqueued]:
    """What has been enqueued, oldest first, as this connection sees it."""
    with reading(conn) as db:
        rows = db.execute(_MESSAGES)
    return [
        Enqueued(id_, subject, key, wire.parse_headers(headers), body, _instant(due_ms))
        for id_, subject, key, headers, body, due_ms in rows
    ]


def deliver(conn: Connection, channel: str, handler: Handler, sent: Iterable[Enqueued]) -> None:
    """Call an inbox handler as `inbox.consume` would, with each message that is new to the channel.

    If the handler raises, that message is rolled back and the exception reaches the caller. A
    transaction may be open, as it is in many test suites.
    """
    for message in map(_as_received, sent):
        with transaction(conn):
            if first_time(conn, channel, message.id):
                with handle(conn).without_commits():
                    _refuse_unfinished(handler(conn, message))


async def deliver_async(
    conn: Connection, channel: str, handler: Handler, sent: Iterable[Enqueued]
) -> None:
    """`deliver` for an `async` handler. `conn` is whatever `inbox.consume` takes."""
    async with applying(conn, channel, handler, KEEP_S) as apply:
        for message in map(_as_received, sent):
            await apply(message)


def _refuse_unfinished(result: object) -> None:
    if inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise InvalidArgument(
            "the handler is a generator, so a call runs nothing; remove its yield"
        )
    if inspect.iscoroutine(result):
        result.close()
    if inspect.isawaitable(result):
        raise InvalidArgument("the handler is asynchronous; await deliver_async instead")


def _as_received(message: Enqueued) -> Received:
    headers = {wire.MESSAGE_ID_HEADER: message.id, **message.headers}
    if message.key is not None:
        headers[wire.KEY_HEADER] = quote(message.key, safe="")
    return Received(message.id, message.subject, message.body, headers)


def _instant(ms: int | None) -> datetime | None:
    return None if ms is None else from_ms(ms)
