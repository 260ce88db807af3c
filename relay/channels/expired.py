"""The deliveries whose messages left the stream before the service had acknowledged them."""

import json
from dataclasses import dataclass

import apsw

from relay.channels.model import Why

_MOST_IDS = 20

_COUNT = """
SELECT channel, count(*) FILTER (WHERE reason = :why), count(*) FROM relay_deliveries
WHERE status = 'closed' GROUP BY channel
"""

_OLDEST = f"""
SELECT json_group_array(id) FROM (
    SELECT id FROM relay_deliveries NOT INDEXED
    WHERE channel = :channel AND status = 'closed' AND reason = :why ORDER BY id LIMIT {_MOST_IDS})
"""


@dataclass(frozen=True)
class Expired:
    count: int
    #: The oldest, but only if an operator has closed others, which then have the same status.
    ids: tuple[int, ...] = ()


def find_expired(conn: apsw.Connection) -> dict[str, Expired]:
    """By channel. It reads the whole ledger."""
    found, values = {}, {"why": Why.DROPPED.value}
    for channel, count, closed in list(conn.execute(_COUNT, values)):
        if count == closed:
            found[channel] = Expired(count)
        elif count:
            ids = json.loads(conn.execute(_OLDEST, {**values, "channel": channel}).get)
            found[channel] = Expired(count, tuple(ids))
    return found
