"""From format 1 to 2: executions."""

from relay.schema.rebuild import Rebuild

_STATES = ("waiting", "running", "suspended", "completed", "failed", "expired", "cancelled")
_COUNTERS = "attempt lease_epoch retries_used retry_first_ms retry_cap_ms"
_INTEGERS = "priority retries deadline_at_ms created_at_ms updated_at_ms started_at_ms"
_TEXTS = "lease_id worker waitpoint resumed_by message tags"

#: The timer of one that waited behind its concurrency key.
_NEVER_MS = 2**53 - 1


def _integer(column: str) -> str:
    return f"CAST({column} AS INTEGER)"


def _text(column: str) -> str:
    return f"CAST({column} AS TEXT)"


def _is_token(column: str) -> str:
    return f"(typeof({column}) = 'text' AND {column} <> '' AND {column} NOT GLOB '*[ .*>]*')"


def _of_key(column: str) -> str:
    return f"(SELECT {column} FROM main.relay_old_execution_keys WHERE execution = old.seq)"


def upgrade(tables: Rebuild) -> None:
    _executions(tables)
    _data(tables)
    _lanes(tables)
    _schedules(tables)
    _frames(tables)
    tables.copy("relay_execution_events")
    tables.db.execute(
        "INSERT OR IGNORE INTO main.relay_execution_events (outbox_id, namespace, lane)"
        " SELECT outbox_id, '', '' FROM main.relay_old_execution_horizon WHERE outbox_id > 0"
    )


def _executions(tables: Rebuild) -> None:
    """Format 1 took any value. One with a value that format 2 refuses fails, as it would have."""
    names = ("id", "namespace", "lane")
    is_valid = " AND ".join(
        [
            *(_is_token(name) for name in names),
            *(f"coalesce({name}, 0) < 1e19" for name in ("timer_at_ms", *_INTEGERS.split())),
            *(f"{name} BETWEEN 0 AND 1e14" for name in _COUNTERS.split()),
            "(needs = '' OR needs GLOB '* ')",
        ]
    )
    goes_on = f"(state IN {_STATES[:3]} AND {is_valid})"
    is_kept = f"(state IN {_STATES[3:]} OR {goes_on})"
    timer = f"iif(timer_at_ms = {_NEVER_MS}, {_of_key('run_at_ms')}, timer_at_ms)"
    timer = f"coalesce({timer}, iif(state = 'running', 0, NULL))"
    tables.move(
        "relay_executions",
        **{n: f"iif({_is_token(n)}, {n}, 'malformed-' || substr(hex({n}), 1, 240))" for n in names},
        **{n: f"min(max({_integer(n)}, 0), 100000000000000)" for n in _COUNTERS.split()},
        **{name: _integer(name) for name in _INTEGERS.split()},
        **{name: _text(name) for name in _TEXTS.split()},
        state=f"iif({is_kept}, state, 'failed')",
        last_failure=f"iif({is_kept}, {_text('last_failure')},"
        " 'plain SQL had malformed the execution; check its values, and replay it')",
        finished_at_ms=_integer(f"iif({goes_on}, NULL, coalesce(finished_at_ms, updated_at_ms))"),
        timer_at_ms=_integer(f"iif({goes_on}, {timer}, NULL)"),
        timer_set_at_ms=_integer(f"iif({goes_on}, timer_set_at_ms, NULL)"),
        needs=f"iif(needs = '' OR needs GLOB '* ', {_text('needs')}, {_text('needs')} || ' ')",
        percent="iif(percent BETWEEN 0 AND 100, percent, NULL)",
        revoked_epoch=_integer("iif(lease_id IS NULL, lease_epoch, 0)"),
        concurrency_key=_of_key(_text("key")),
        place=_of_key("coalesce(place, 0)"),
        blocked=f"{goes_on} AND timer_at_ms IS {_NEVER_MS} AND {_of_key('key')} IS NOT NULL",
        frames_attempt="(SELECT max(attempt) FROM main.relay_old_frame_logs"
        " WHERE execution = old.seq AND permanent > 0)",
    )
    # The first in a queue may have failed just now.
    tables.db.execute("""
        UPDATE main.relay_executions SET blocked = 0 WHERE blocked AND (concurrency_key, place) IN (
            SELECT concurrency_key, min(place) FROM main.relay_executions
            WHERE concurrency_key IS NOT NULL AND finished_at_ms IS NULL GROUP BY concurrency_key)
    """)


def _data(tables: Rebuild) -> None:
    insert = "INSERT INTO main.relay_execution_data (execution, kind, body{}) SELECT execution,"
    for kind in ("payload", "result"):
        tables.db.execute(
            f"{insert.format('')} '{kind}', CAST({kind} AS BLOB)"
            f" FROM main.relay_old_execution_bodies WHERE {kind} IS NOT NULL"
        )
    tables.db.execute(
        f"{insert.format(', attempt')} 'traceback', CAST(traceback AS BLOB), attempt"
        " FROM main.relay_old_execution_tracebacks"
    )
    tables.db.execute(
        f"{insert.format(', name, waitpoint, source, at_ms, state')} 'signal',"
        " CAST(payload AS BLOB), id, waitpoint, source, sent_at_ms,"
        " CASE used WHEN 0 THEN 'kept' WHEN 1 THEN 'used' ELSE 'retired' END"
        " FROM main.relay_old_execution_signals ORDER BY seq"
    )


def _lanes(tables: Rebuild) -> None:
    """A lane had a row for each state."""
    first = "(SELECT min(state) FROM main.relay_old_lanes WHERE lane = old.lane)"
    tables.copy("relay_lanes", f"{_is_token('old.lane')} AND old.state = {first}")
    tables.db.execute(f"""
        INSERT INTO main.relay_lanes (lane, {", ".join(_STATES)})
        SELECT lane, {", ".join(f"sum(state = '{state}')" for state in _STATES)}
        FROM main.relay_executions WHERE 1 GROUP BY lane
        ON CONFLICT DO UPDATE SET {", ".join(f"{state} = excluded.{state}" for state in _STATES)}
    """)


def _schedules(tables: Rebuild) -> None:
    """The key was the lane, the name and the expression, with spaces between."""
    rest = "substr(schedule, instr(schedule, ' ') + 1)"
    tables.copy(
        "relay_schedules",
        lane="substr(schedule, 1, instr(schedule, ' ') - 1)",
        name=f"substr({rest}, 1, instr({rest}, ' ') - 1)",
        expression=f"substr({rest}, instr({rest}, ' ') + 1)",
        # Only the latest tick is known to have been made.
        since_ms=f"{_integer('reached_at_ms')} - 1",
        reached_ms=_integer("reached_at_ms"),
    )


def _frames(tables: Rebuild) -> None:
    """Every frame gets its attempt's totals. Those that retention had begun to remove go."""

    def of_log(column: str) -> str:
        return f"(SELECT {column} FROM main.relay_old_frame_logs WHERE id = old.log)"

    def of_summary(column: str) -> str:
        return f"(SELECT {column} FROM main.relay_old_frame_summaries WHERE log = old.log)"

    is_latest_summary = """CASE WHEN old.mode = 'summary' THEN NOT EXISTS (
        SELECT 1 FROM main.relay_old_frames AS later WHERE later.log = old.log
        AND (later.ms, later.seq) > (old.ms, old.seq) AND later.mode = 'summary') END"""
    totals = ("execution", "attempt", "permanent", "trimmed", "appended_at_ms", "frames_per_second")
    tables.db.execute(
        "DELETE FROM main.relay_old_frames WHERE log NOT IN"
        " (SELECT id FROM main.relay_old_frame_logs WHERE execution IS NOT NULL)"
    )
    tables.move(
        "relay_frames",
        **{name: of_log(name) for name in totals},
        appended=f"coalesce(old.number, {of_log('appended')})",
        summary_version=f"coalesce({of_summary('version')}, 0)",
        summary_first_at_ms=of_summary("first_updated_at_ms"),
        payload="CAST(payload AS BLOB)",
        document=f"iif({is_latest_summary}, {of_summary('document')}, NULL)",
    )
