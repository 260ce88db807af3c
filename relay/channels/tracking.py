"""Where the ledger meets the outbox."""

import apsw

from relay.outbox.own import OwnTable


def own_table() -> OwnTable:
    """The relay's own table as the daemon and the operator's commands use it."""
    return OwnTable()


def tracked_streams(conn: apsw.Connection) -> frozenset[str]:
    """The streams whose rows need their own `stream_seq`. A pump asks when it starts."""
    return frozenset()
