"""Adding an execution."""

import os
from collections.abc import Iterable, Mapping
from datetime import datetime
from itertools import count

from relay.errors import InvalidArgument
from relay.executions import checks, rows
from relay.executions.access import writing
from relay.executions.event_log import announce
from relay.executions.model import Creation, Retry
from relay.executions.queries import describe, overview
from relay.outbox.wire import to_json
from relay.schema.schema import add_part
from relay.sqlite.handle import Connection, Handle

EVENTS = ("all", "completion", "none")

_DEFAULT_RETRY = Retry()

# Executions that are created together run together. With ids that sort together too, their events
# share a page of the index, where wholly random ones would have each commit write a page for each.
_id_prefixes = count(int.from_bytes(os.urandom(4)))

_KEY_IS_TAKEN = """
:concurrency_key IS NOT NULL AND (
    EXISTS (SELECT 1 FROM relay_executions
            WHERE concurrency_key = :concurrency_key AND finished_at_ms IS NULL)
    OR EXISTS (SELECT 1 FROM relay_executions WHERE held_until_ms > 0 AND state <> 'running'
               AND +concurrency_key = :concurrency_key))
"""

_INSERT = f"""
INSERT INTO relay_executions (
    id, namespace, lane, priority, needs, timer_at_ms, deadline_at_ms,
    concurrency_key, place, blocked, debounce_key, events,
    retries, retry_first_ms, retry_cap_ms, created_at_ms, updated_at_ms, tags
) VALUES (
    :id, :namespace, :lane, :priority, :needs, :timer_at_ms, :deadline_at_ms,
    :concurrency_key, {rows.LAST_PLACE}, {_KEY_IS_TAKEN}, :debounce_key, :events,
    :retries, :retry_first_ms, :retry_cap_ms, :now_ms, :now_ms, :tags
)
ON CONFLICT (id) DO NOTHING
RETURNING {rows.COLUMNS}
"""

_STORE_PAYLOAD = """
INSERT OR REPLACE INTO relay_execution_data (execution, kind, body) VALUES (?, 'payload', ?)
"""

# One that is past its deadline never will start, so it must not swallow the new payload.
_NOT_STARTED = f"""
{rows.SELECT} WHERE lane = ? AND debounce_key = ? AND started_at_ms IS NULL
    AND finished_at_ms IS NULL AND coalesce(deadline_at_ms > ?, 1) LIMIT 1
"""


def create(
    conn: Connection,
    lane: str,
    payload: object = None,
    *,
    priority: int = 0,
    capabilities: Iterable[str] | None = None,
    execution_id: str | None = None,
    namespace: str | None = None,
    tags: Mapping[str, str] | None = None,
    run_at: datetime | None = None,
    deadline: datetime | None = None,
    retry: Retry | None = None,
    concurrency_key: str | int | None = None,
    debounce_key: str | int | None = None,
    events: str = "all",
) -> Creation:
    """Add a waiting execution, which only a worker with all of its `capabilities` can claim.

    `payload` is bytes, text or a JSON value. If `execution_id` is taken, nothing changes, and the
    result is the execution that has it, with `created` false. If one of the lane with this
    `debounce_key` has not started, the result is that one, which takes the new `payload`, `run_at`
    and `deadline`. Of the executions with one `concurrency_key`, each starts when the one created
    before it has ended.
    """
    if execution_id is None:
        execution_id = f"{next(_id_prefixes) % 2**32:08x}{os.urandom(12).hex()}"
    required = checks.capabilities(capabilities)
    stored_payload = checks.body(payload, "payload")
    run_at_ms = checks.instant_ms(run_at, "run_at")
    values = {
        "id": checks.token(execution_id, "execution_id"),
        "namespace": "default" if namespace is None else checks.token(namespace, "namespace"),
        "lane": checks.token(lane, "lane"),
        "priority": checks.integer(priority, "priority"),
        "needs": rows.needs_of(required),
        "deadline_at_ms": checks.instant_ms(deadline, "deadline"),
        "debounce_key": checks.optional(checks.key, debounce_key, "debounce_key"),
        "tags": to_json(checks.tags(tags)),
        **checked_options(retry, concurrency_key, events),
    }
    with writing(conn, with_caller=True) as (db, now_ms):
        add_part(db, rows.PART)
        values["timer_at_ms"] = run_at_ms if run_at_ms and run_at_ms > now_ms else None
        details: dict[str, object] = {}
        if debounce_key is not None and (row := _debounce(db, values, now_ms)):
            event = "lifecycle.debounced"
        elif inserted := db.execute(_INSERT, {**values, "now_ms": now_ms}):
            row, event = rows.Row(*inserted[0]), "lifecycle.created"
            details = {"priority": row.priority, "capabilities": required}
        else:
            return Creation(**vars(describe(db, rows.load(db, execution_id))), created=False)
        db.execute(_STORE_PAYLOAD, (row.seq, stored_payload))
        details |= {"due_at_ms": row.timer_at_ms, "deadline_at_ms": row.deadline_at_ms}
        announce(db, row, event, now_ms, **details)
    created = event == "lifecycle.created"
    return overview(row, Creation, payload=stored_payload, result=None, created=created)


def checked_options(
    retry: object = None, concurrency_key: object = None, events: object = "all"
) -> dict[str, object]:
    """The columns for those arguments of `create` that a schedule has too."""
    retry = _DEFAULT_RETRY if retry is None else retry
    if not isinstance(retry, Retry):
        raise InvalidArgument("retry must be an executions.Retry, such as Retry(retries=5)")
    if events not in EVENTS:
        raise InvalidArgument(f"events must be one of {', '.join(map(repr, EVENTS))}")
    return {
        "retries": retry.retries,
        "retry_first_ms": checks.duration_ms(retry.delay, "delay"),
        "retry_cap_ms": checks.duration_ms(retry.max_delay, "max_delay"),
        "concurrency_key": checks.optional(checks.key, concurrency_key, "concurrency_key"),
        "events": EVENTS[EVENTS.index(events)],
    }


def _debounce(db: Handle, new: dict[str, object], now_ms: int) -> rows.Row | None:
    """The execution that takes the new one's place. A taken id comes before the key."""
    found = rows.select(db, _NOT_STARTED, (new["lane"], new["debounce_key"], now_ms))
    if not found or (found[0].id != new["id"] and rows.find(db, str(new["id"]))):
        return None
    times = {name: new[name] for name in ("timer_at_ms", "deadline_at_ms")}
    return rows.update(db, found[0], now_ms, **times, timer_set_at_ms=None)
