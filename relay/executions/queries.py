"""Reading executions: one by its id, or a page of those that match."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from itertools import islice
from typing import Any, TypeVar

from relay.errors import InvalidArgument, RelayError
from relay.executions import checks, rows
from relay.executions.access import chances, reading
from relay.executions.model import Execution, Overview, Progress, State, Traceback
from relay.executions.rows import Row
from relay.outbox.wire import to_json
from relay.schema.schema import has_part
from relay.sqlite.handle import Connection, Handle

_O = TypeVar("_O", bound=Overview)

_STEP_ROWS = 200

_BODIES = """
SELECT kind, body FROM relay_execution_data WHERE execution = ? AND kind IN ('payload', 'result')
"""

_TRACEBACK = """
SELECT body, source, attempt FROM relay_execution_data WHERE execution = ? AND kind = 'traceback'
ORDER BY attempt
"""


class WaitTimeout(RelayError, TimeoutError):
    """The execution did not end in time. It goes on."""


def get(conn: Connection, execution_id: str) -> Execution:
    """The execution as it is stored. Raises `NotFound`."""
    with reading(conn) as db:
        return describe(db, rows.load(db, execution_id))


def wait(conn: Connection, execution_id: str, *, timeout: float | None = None) -> Execution:
    """The execution once it has ended, however it did. Raises `WaitTimeout` after `timeout` s."""
    for _ in chances(conn, timeout):
        with reading(conn) as db:
            if (row := rows.load(db, execution_id)).is_terminal:
                return describe(db, row)
    raise WaitTimeout(
        f"execution {row.id!r} is still {row.state} after {timeout:g} s;"
        f" wait longer, or check that a worker serves the lane {row.lane}"
    )


def describe(db: Handle, row: Row) -> Execution:
    bodies = {"payload": b"", "result": None, **dict(db.execute(_BODIES, (row.seq,)))}
    return overview(row, Execution, **bodies)


def tracebacks(db: Handle, row: Row) -> list[Traceback]:
    """Oldest first."""
    return [
        Traceback(rows.decoded(text), *rest) for text, *rest in db.execute(_TRACEBACK, (row.seq,))
    ]


def overview(row: Row, kind: type[_O], **more: Any) -> _O:
    """`more` has the fields that the kind adds to an `Overview`."""
    state = State(row.state)
    running, suspended = state is State.RUNNING, state is State.SUSPENDED
    percent = row.percent and (int(row.percent) if row.percent % 1 == 0 else row.percent)
    has_progress = row.percent is not None or row.message is not None
    return kind(
        id=row.id,
        namespace=row.namespace,
        lane=row.lane,
        state=state,
        attempt=row.attempt,
        priority=row.priority,
        capabilities=tuple(row.capabilities),
        tags=row.decoded_tags() or {},
        progress=Progress(percent, row.message) if has_progress else None,
        last_failure=row.last_failure,
        retries_left=row.retries - row.retries_used,
        worker=row.worker if running else None,
        lease_expires_at_ms=row.timer_at_ms if running else None,
        waitpoint=row.waitpoint if suspended else None,
        timeout_at_ms=row.timer_at_ms if suspended else None,
        due_at_ms=row.timer_at_ms if state is State.WAITING and not row.blocked else None,
        deadline_at_ms=row.deadline_at_ms,
        created_at_ms=row.created_at_ms,
        updated_at_ms=row.updated_at_ms,
        started_at_ms=row.started_at_ms,
        finished_at_ms=row.finished_at_ms,
        concurrency_key=row.concurrency_key,
        blocked=bool(row.blocked),
        holds_key=row.held_until_ms is not None and not running,
        debounce_key=row.debounce_key,
        **more,
    )


class Search:
    """The filters of `find`, checked."""

    def __init__(
        self,
        lane: str | None = None,
        namespace: str | None = None,
        state: str | Iterable[str] | None = None,
        tags: Mapping[str, str] | None = None,
        concurrency_key: str | None = None,
        created_since: datetime | None = None,
        created_before: datetime | None = None,
    ) -> None:
        self._tags = checks.tags(tags)
        key = checks.optional(checks.key, concurrency_key, "concurrency_key")
        conditions = [
            ("lane = ?", checks.optional(checks.token, lane, "lane")),
            ("namespace = ?", checks.optional(checks.token, namespace, "namespace")),
            ("concurrency_key = ?", key),
            ("instr(?, ' ' || state || ' ')", f" {' '.join(_states(state))} "),
            ("created_at_ms >= ?", checks.instant_ms(created_since, "created_since")),
            ("created_at_ms < ?", checks.instant_ms(created_before, "created_before")),
            # It spares decoding most rows that do not match. `rows` has the last word.
            *(("instr(tags, ?)", to_json(value)) for value in self._tags.values()),
        ]
        given = [(sql, value) for sql, value in conditions if value is not None]
        where = "".join(f" AND {sql}" for sql, _ in given)
        self._sql = f"{rows.SELECT} WHERE seq BETWEEN ? AND ?{where} ORDER BY seq DESC LIMIT +?"
        self._values = [value for _, value in given]

    def rows(self, db: Handle, highest: int = checks.MAX_INTEGER, lowest: int = 0) -> Iterator[Row]:
        """Those that match with a `seq` in that range, newest first."""
        if not has_part(db, rows.PART):
            return
        while found := rows.select(db, self._sql, (lowest, highest, *self._values, _STEP_ROWS)):
            for row in found:
                if self._tags.items() <= (row.decoded_tags() or {}).items():
                    yield row
            highest = found[-1].seq - 1


def _states(state: object) -> set[State]:
    names = State if state is None else [state] if isinstance(state, str) else state
    try:
        return {State(name.lower()) for name in names}  # type: ignore[attr-defined]
    except (TypeError, ValueError, AttributeError):
        raise InvalidArgument(f"state must be one or more of {', '.join(State)}") from None


def find(
    conn: Connection,
    *,
    lane: str | None = None,
    namespace: str | None = None,
    state: str | Iterable[str] | None = None,
    tags: Mapping[str, str] | None = None,
    concurrency_key: str | None = None,
    created_since: datetime | None = None,
    created_before: datetime | None = None,
    after: Overview | str | None = None,
    limit: int = 100,
) -> list[Execution]:
    """The executions that match every filter, newest first.

    For the next page, pass the last of this one, or its id, as `after`.
    """
    search = Search(lane, namespace, state, tags, concurrency_key, created_since, created_before)
    limit, highest = checks.limit(limit), checks.MAX_INTEGER
    with reading(conn) as db:
        if after is not None:
            highest = rows.load(db, after.id if isinstance(after, Overview) else after).seq - 1
        return [describe(db, row) for row in islice(search.rows(db, highest), limit)]
