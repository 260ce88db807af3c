"""Writing an event: an ordinary outbox row, in the transaction of the change that it tells."""

import json

from relay.db.handle import Handle
from relay.executions.rows import Row
from relay.outbox.enqueue import enqueue

_MARK_AS_EVENT = """
INSERT INTO relay_execution_events (outbox_id, execution_id, namespace, lane)
VALUES (last_insert_rowid(), ?, ?, ?)
"""


def announce(db: Handle, row: Row, name: str, now_ms: int, **details: object) -> None:
    """`row` is the execution after the change, and `name` is `kind.type`."""
    kind, type_ = name.split(".")
    body = {
        "execution_id": row.id,
        "kind": kind,
        "type": type_,
        "state": row.state,
        "attempt": row.attempt,
        "occurred_at_ms": now_ms,
        # Copied, so that a filter still finds the event when the execution is gone.
        "namespace": row.namespace,
        "lane": row.lane,
        "tags": json.loads(row.tags),
        **details,
    }
    enqueue(db, f"executions.{row.namespace}.{row.lane}.{name}", body, key=f"execution:{row.id}")
    db.execute(_MARK_AS_EVENT, (row.id, row.namespace, row.lane))


def lease_details(row: Row) -> dict[str, object]:
    """Of the lease on a running row. Its attempt replaces the execution's, which may move on."""
    return {
        "attempt": row.attempt,
        "lease_id": row.lease_id,
        "lease_epoch": row.lease_epoch,
        "worker": row.worker,
        "expires_at_ms": row.timer_at_ms,
    }
