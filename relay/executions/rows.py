"""An execution's stored row, and the guarded update that is the only way to change its state."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from relay.db.handle import Handle
from relay.errors import IllegalTransition, NotFound
from relay.executions import checks
from relay.executions.model import State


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
    lease_id: str | None
    worker: str | None
    retries: int
    retries_used: int
    retry_first_ms: int
    retry_cap_ms: int
    waitpoint: str | None
    resumed_by: str | None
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
        return State(self.state).is_terminal

    def is_overdue(self, now_ms: int) -> bool:
        return self.deadline_at_ms is not None and self.deadline_at_ms <= now_ms


COLUMNS = ", ".join(Row._fields)
SELECT = f"SELECT {COLUMNS} FROM relay_executions"

NO_TIMER = "timer_at_ms = NULL, timer_set_at_ms = NULL"
TIMER = "timer_at_ms = :timer_at_ms, timer_set_at_ms = iif(:timer_at_ms IS NULL, NULL, :now_ms)"
NEXT_ATTEMPT = "attempt = attempt + 1, percent = NULL, message = NULL"


def select(db: Handle, sql: str, parameters: Sequence[Any] | dict[str, Any]) -> list[Row]:
    return [Row(*values) for values in db.execute(sql, parameters)]


def find(db: Handle, execution_id: str) -> Row | None:
    found = select(db, f"{SELECT} WHERE id = ?", (execution_id,))
    return found[0] if found else None


def load(db: Handle, execution_id: str) -> Row:
    execution_id = checks.token(execution_id, "execution_id")
    row = find(db, execution_id)
    if row is None:
        raise NotFound(
            f"no execution has the id {execution_id!r}; check the id (retention removes old ones)"
        )
    return row


def transition(assignments: str) -> str:
    """The SQL for `change`."""
    return f"""
        UPDATE relay_executions SET {assignments}, updated_at_ms = :now_ms
        WHERE seq = :seq AND state = :state AND attempt = :attempt AND lease_epoch = :lease_epoch
        RETURNING {COLUMNS}
    """


def change(db: Handle, sql: str, row: Row, now_ms: int, **values: object) -> Row:
    """Run a transition on the row as it was read, and return the row as it is now."""
    values.update(
        seq=row.seq,
        state=row.state,
        attempt=row.attempt,
        lease_epoch=row.lease_epoch,
        now_ms=now_ms,
    )
    changed = select(db, sql, values)
    if not changed:
        raise IllegalTransition(f"execution {row.id!r} changed meanwhile; read it again")
    return changed[0]


def refusal(row: Row, rule: str) -> IllegalTransition:
    return IllegalTransition(f"execution {row.id!r} is {row.state}; {rule}")
