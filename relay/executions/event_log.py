"""Events: ordinary outbox rows that commit with the changes that they tell, and reading them."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any

import msgspec

from relay.errors import InvalidArgument
from relay.executions import checks
from relay.executions.access import chances, reading
from relay.executions.model import State
from relay.executions.rows import PART, Row, places
from relay.outbox.ids import STAMP, new_id
from relay.outbox.tracing import with_trace_context
from relay.outbox.wire import to_json
from relay.schema.schema import has_part
from relay.sqlite.handle import Connection, Handle

_STEP_ROWS = 1000

_INSERT = """
INSERT INTO relay_outbox
    (message_id, id_stamp, subject, key, headers, body, waits_for, created_at_ms)
VALUES {} RETURNING id
"""

_MARK_AS_EVENTS = """
INSERT INTO relay_execution_events (outbox_id, execution_id, namespace, lane) VALUES {}
"""

_NEWEST = "SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'relay_outbox'"

_HORIZON = """
SELECT coalesce(max(outbox_id), 0) FROM relay_execution_events WHERE execution_id IS NULL
"""

_AFTER = """
SELECT outbox_id, message_id, subject, CAST(body AS BLOB)
FROM relay_execution_events CROSS JOIN relay_outbox ON id = outbox_id
WHERE outbox_id > :after {conditions} ORDER BY outbox_id LIMIT +:limit
"""


class CursorExpired(InvalidArgument):
    """Events after the cursor are gone, or the cursor is not from this database."""


@dataclass(frozen=True)
class Event:
    cursor: int
    message_id: str
    subject: str
    # From here to `tags`, the fields are those that every body has.
    execution_id: str
    kind: str
    type: str
    #: The execution's state once the whole change was made.
    state: State
    attempt: int
    occurred_at_ms: int
    namespace: str
    lane: str
    tags: dict[str, str] = field(hash=False)
    #: The rest of the body, which depends on the event.
    details: dict[str, Any] = field(hash=False)

    @property
    def name(self) -> str:
        return f"{self.kind}.{self.type}"


@dataclass(frozen=True)
class EventPage:
    events: list[Event]
    #: The next call's `after`. It has passed the events that the filters left out.
    cursor: int


def announce(db: Handle, row: Row, name: str, now_ms: int, **details: object) -> None:
    """Write one event. `row` is the execution after the change, and `name` is `kind.type`."""
    announce_all(db, [(row, name, details)], now_ms)


def announce_all(
    db: Handle, events: Iterable[tuple[Row, str, Mapping[str, object]]], now_ms: int
) -> None:
    """However many they are, they take two statements. The details override what the row says."""
    trace = with_trace_context({})
    headers = to_json(trace) if trace else None
    messages: list[object] = []
    marks: list[object] = []
    for row, name, details in events:
        kind, type_ = name.split(".")
        if row.events not in ("all", kind):
            continue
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
            "tags": row.decoded_tags() or {},
            **details,
        }
        waits_for = None
        if row.frames_attempt is not None and body["state"] != "running":
            # Those of earlier attempts are ahead already, as the events that ended them waited.
            waits_for = frames_key(row.id, row.frames_attempt)
        subject, key = f"executions.{row.namespace}.{row.lane}.{name}", f"execution:{row.id}"
        id_, text = new_id(), msgspec.json.encode(body).decode()
        messages += (id_, id_[STAMP], subject, key, headers, text, waits_for, now_ms)
        marks += (None, row.id, row.namespace, row.lane)
    if count := len(marks) // 4:
        inserted = db.execute(_INSERT.format(places(count, 8)), messages)
        marks[::4] = sorted(outbox_id for (outbox_id,) in inserted)
        db.execute(_MARK_AS_EVENTS.format(places(count, 4)), marks)


def frames_key(execution_id: str, attempt: int) -> str:
    return f"frames:{execution_id}:{attempt}"


def lease_details(row: Row) -> dict[str, object]:
    """Of the lease on a running row. Its attempt replaces the execution's, which may move on."""
    return {
        "attempt": row.attempt,
        "lease_id": row.lease_id,
        "lease_epoch": row.lease_epoch,
        "worker": row.worker,
        "expires_at_ms": row.timer_at_ms,
    }


def events(
    conn: Connection,
    *,
    after: int | None = None,
    namespace: str | None = None,
    lane: str | None = None,
    execution_id: str | None = None,
    tags: Mapping[str, str] | None = None,
    limit: int = 1000,
    timeout: float | None = 0.0,
) -> EventPage:
    """The events after a cursor that match every filter, oldest first.

    Without `after` they start at the oldest point from which none is missing. If there are none,
    it waits up to `timeout` seconds, or for ever if that is None. Raises `CursorExpired`.
    """
    cursor = None if after is None else checks.integer(after, "after", low=0)
    names = {"namespace": namespace, "lane": lane, "execution_id": execution_id}
    equal = {name: checks.token(value, name) for name, value in names.items() if value is not None}
    wanted_tags, limit = checks.tags(tags), checks.limit(limit)
    for _ in chances(conn, timeout):
        with reading(conn) as db:
            page = _read(db, cursor, equal, wanted_tags, limit)
        if page.events:
            break
        cursor = page.cursor
    return page


def _read(
    db: Handle, after: int | None, equal: dict[str, str], tags: dict[str, str], limit: int
) -> EventPage:
    in_use, [(newest,)] = has_part(db, PART), db.execute(_NEWEST)
    horizon = db.execute(_HORIZON)[0][0] if in_use else 0
    if after is None:
        after = horizon
    elif not horizon <= after <= newest:
        cause = "older than retention" if after < horizon else "ahead of this database"
        raise CursorExpired(
            f"the cursor {after} is {cause}, so events would be missed;"
            " read the executions again, and start over without a cursor"
        )
    sql = _AFTER.format(conditions="".join(f"AND {name} = :{name} " for name in equal))
    step = _STEP_ROWS if tags else limit
    found: list[Event] = []
    while in_use and (stored := db.execute(sql, {**equal, "after": after, "limit": step})):
        for values in stored:
            after = values[0]
            # A row that plain SQL has made into something else is no event.
            with suppress(ValueError, TypeError, KeyError, AttributeError):
                if tags.items() <= (event := _decode(*values)).tags.items():
                    found.append(event)
            if len(found) == limit:
                return EventPage(found, after)
    return EventPage(found, newest)


def _decode(cursor: int, message_id: str, subject: str, text: bytes) -> Event:
    body = json.loads(text)
    body["state"] = State(body["state"])
    common = {each.name: body.pop(each.name) for each in fields(Event)[3:-1]}
    return Event(cursor, message_id, subject, **common, details=body)
