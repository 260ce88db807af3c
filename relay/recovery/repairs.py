"""Repeating a `retry` or `edit` that a restore has undone, so that its row can be marked."""

from contextlib import suppress

import apsw

from relay.broker.scan import Stored
from relay.errors import IllegalTransition
from relay.outbox import eras, repair
from relay.outbox.own import OwnTable
from relay.outbox.source import Outbox
from relay.outbox.subjects import is_subject

_ROW = """
SELECT coalesce(CAST(subject AS BLOB), x''), has_unique_id, coalesce(CAST(body AS BLOB), x'')
FROM ({}) WHERE id = ? AND status = 'dead'
"""


def repeat(
    source: Outbox, id_: int, stored: Stored, may_be_edited: bool, conn: apsw.Connection
) -> bool:
    """Make the dead row pending as it was sent, if that message under its id is its own.

    `may_be_edited` is false if the message's subject says nothing, or is that of another row.
    """
    row = conn.execute(_ROW.replace("{}", source.rows), (id_,)).get
    if row is None or row[2] != stored.body:
        return False
    subject, history = row[0].decode(errors="replace"), eras.History(conn)
    if history.may_have_sent(subject, stored.subject):
        with suppress(IllegalTransition), conn:
            repair.retry(conn, source, [id_])
            return True
    # With a valid subject it may never have been edited, and be another message with that id.
    elif not is_subject(subject) and (history.era.prefix or row[1]):
        edited = history.era.own_subject(stored.subject)
        if edited and isinstance(source, OwnTable) and may_be_edited:
            repair.edit(conn, source, id_, edited)
            return True
    return False
