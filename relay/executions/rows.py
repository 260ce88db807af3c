"""An execution's stored row: reading it, and changing it under the write lock."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from relay.errors import IllegalTransition, NotFound
from relay.executions import checks
from relay.schema.schema import has_part
from relay.sqlite.handle import Handle, Parameters

#: Of the schema. A database has it from its first execution on.
PART = "executions"

_TAGS = msgspec.json.Decoder(dict)


class Row(NamedTuple):
    """The columns of `relay_executions`, which the schema explains."""

    seq: int
    id: str
    namespace: str
    lane: str
    state: str
    attempt: int
    priority: int
    needs: str
    timer_at_ms: int | None
    deadline_at_ms: int | None
    lease_epoch: int
    revoked_epoch: int
    lease_id: str | None
    worker: str | None
    concurrency_key: str | None
    blocked: int
    held_until_ms: int | None
    debounce_key: str | None
    events: str
    retries: int
    retries_used: int
    retry_first_ms: int
    retry_cap_ms: int
    waitpoint: str | None
    resumed_by: str | None
    frames_attempt: int | None
    created_at_ms: int
    updated_at_ms: int
    started_at_ms: int | None
    finished_at_ms: int | None
    percent: float | None
    message: str | None
    last_failure: str | None
    tags: str

    @property
    def is_terminal(self) -> bool:
        return self.finished_at_ms is not None

    def is_overdue(self, now_ms: int) -> bool:
        return self.deadline_at_ms is not None and self.deadline_at_ms <= now_ms

    @property
    def capabilities(self) -> list[str]:
        return self.needs.split(" ")[:-1]

    def next_attempt(self, due_at_ms: int, now_ms: int) -> dict[str, Any]:
        """The columns with which it waits for another."""
        waits = {"state": "waiting", "timer_at_ms": due_at_ms if due_at_ms > now_ms else None}
        return waits | {"attempt": self.attempt + 1, "percent": None, "message": None}

    def decoded_tags(self) -> dict[str, str] | None:
        """None unless they are a JSON object, which no CHECK can test in every SQLite."""
        try:
            return _TAGS.decode(self.tags)
        except (ValueError, RecursionError):
            return None


COLUMNS = ", ".join(Row._fields)
_UNDECODED = ", ".join(f"iif(typeof({c}) = 'text', CAST({c} AS BLOB), {c})" for c in Row._fields)
SELECT = f"SELECT {COLUMNS} FROM relay_executions"

NO_TIMER = "timer_at_ms = NULL, timer_set_at_ms = NULL"
#: The place at the back of the queue of `:concurrency_key`.
LAST_PLACE = """iif(:concurrency_key IS NULL, NULL, (
    SELECT coalesce(max(place), 0) + 1 FROM relay_executions
    WHERE concurrency_key = :concurrency_key AND finished_at_ms IS NULL
))"""


def select(db: Handle, sql: str, parameters: Parameters) -> list[Row]:
    """The rows of a query that starts with `SELECT`."""
    try:
        return list(map(Row._make, db.execute(sql, parameters)))
    except Exception as error:
        # A TEXT column takes bytes that are not UTF-8, for which each library has its own error.
        if "utf-8" not in str(error).lower():
            raise
    undecoded = db.execute(sql.replace(COLUMNS, _UNDECODED), parameters)
    return [Row._make(map(decoded, values)) for values in undecoded]


def decoded(value: Any) -> Any:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


def find(db: Handle, execution_id: str) -> Row | None:
    found = has_part(db, PART) and select(db, f"{SELECT} WHERE id = ?", (execution_id,))
    return found[0] if found else None


def find_all(db: Handle, execution_ids: Sequence[str]) -> dict[str, Row]:
    found = select(db, f"{SELECT} WHERE id IN ({places(len(execution_ids))})", execution_ids)
    return {row.id: row for row in found}


def load(db: Handle, execution_id: str) -> Row:
    execution_id = checks.token(execution_id, "execution_id")
    row = find(db, execution_id)
    if row is None:
        raise NotFound(
            f"no execution has the id {execution_id!r}; check the id (retention removes old ones)"
        )
    return row


def update(db: Handle, row: Row, now_ms: int, **columns: Any) -> Row:
    """Set columns of a row that was read under this write lock, and return it with them.

    A timer counts as a duration from now, unless `timer_set_at_ms` says otherwise.
    """
    if "timer_at_ms" in columns:
        columns.setdefault("timer_set_at_ms", None if columns["timer_at_ms"] is None else now_ms)
    columns["updated_at_ms"] = now_ms
    assignments = ", ".join(f"{name} = ?" for name in columns)
    sql = f"UPDATE relay_executions SET {assignments} WHERE seq = ?"
    db.execute(sql, (*columns.values(), row.seq))
    return Row._make(map(columns.get, Row._fields, row))


def places(count: int, width: int = 1) -> str:
    """The parameters of an IN list, or of so many rows of VALUES."""
    return ", ".join([f"({', '.join('?' * width)})" if width > 1 else "?"] * count)


def needs_of(capabilities: Sequence[str]) -> str:
    """A space sorts below every character of a name, so the texts sort as their lists do."""
    return "".join(f"{name} " for name in capabilities)


def refusal(row: Row, rule: str) -> IllegalTransition:
    return IllegalTransition(f"execution {row.id!r} is {row.state}; {rule}")
