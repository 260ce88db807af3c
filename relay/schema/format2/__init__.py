"""The migration from format 1 to format 2, with one step for each part of the schema.

A step fills its part's new tables, on the application's own SQLite, which may be 3.37.
"""

from relay.schema import drift
from relay.schema.format2 import executions, steps
from relay.schema.rebuild import Rebuild, users_objects
from relay.schema.schema import Drifted, definitions, expected, tables_of
from relay.sqlite.handle import Handle
from relay.sqlite.steps import Progress

# It has a row from the start.
_NO_SIGN_OF_USE = "relay_execution_horizon"

#: By part, the tables of format 1 with their columns.
_TABLES = {
    "core": {
        "relay_meta": "id format_version epoch paused",
        "relay_outbox": """
            id status attempts refusals last_error retry_at_ms created_at_ms published_at_ms
            failed_at_ms stream stream_seq batch_seq resend_of deliver_at_ms message_id subject key
            headers body
        """,
        "relay_outbox_waits": "id key",
        "relay_duplicates": "source published_at_ms id stream_seq",
        "relay_ack_periods": "source stream first_ms last_ms first_seq last_seq top_id",
        "relay_eras": "number since_ms prefix name subject_template file",
        "relay_resent_ids": "outbox_id given_id prefix",
        "relay_streams": "name created last_seq",
        "relay_stream_losses": "id stream kind survived_seq noticed_at_ms",
    },
    "capture": {
        "relay_captures": "id definition phase backfilled backfill_total doubt error",
        "relay_capture_groups": "last_id token first_id subject weight",
    },
    "channels": {
        "relay_channels": """
            name stream patterns max_deliver ack_wait_ms resends member consumer first_seq
            began_at_ms renumbered_ms survived_seq
        """,
        "relay_channel_cursors": "stream events_created events_seq passed_seq placed_seq",
        "relay_channel_backlogs": "channel last_seq events_created events_seq",
        "relay_channel_witnesses": "stream through_seq at_ms events_created events_seq message_id",
        "relay_deliveries": """
            id outbox_id message_id channel pattern status retry_times reason execution_id
            stream_seq resend_id resend_seq event_at_ms created_at_ms updated_at_ms
        """,
    },
    "executions": {
        "relay_executions": """
            seq id namespace lane state attempt priority needs timer_at_ms timer_set_at_ms
            deadline_at_ms lease_epoch lease_id worker retries retries_used retry_first_ms
            retry_cap_ms waitpoint resumed_by created_at_ms updated_at_ms started_at_ms
            finished_at_ms percent message last_failure tags
        """,
        "relay_execution_bodies": "execution payload result",
        "relay_execution_capabilities": "execution capability",
        "relay_execution_signals": "seq execution id waitpoint used sent_at_ms source payload",
        "relay_lanes": "lane state executions",
        "relay_execution_keys": "execution key place run_at_ms",
        "relay_execution_tracebacks": "execution attempt traceback",
        "relay_schedules": "schedule reached_at_ms",
        "relay_execution_events": "outbox_id execution_id namespace lane",
        "relay_execution_horizon": "id outbox_id",
        "relay_frame_logs": """
            id execution attempt last_ms last_seq permanent appended trimmed appended_at_ms
            frames_per_second
        """,
        "relay_frames": "position log ms seq mode number fields payload",
        "relay_frame_summaries": "log version first_updated_at_ms last_updated_at_ms document",
    },
    "inbox": {
        "relay_inbox": "channel message_id expires_at_ms",
    },
    "sources": {
        "relay_sources": "id name mapping database served salt digested cursor generation",
        "relay_source_rows": """
            source id digest generation status attempts refusals last_error retry_at_ms failed_at_ms
            published_at_ms stream stream_seq batch_seq saved created_at_ms deliver_at_ms message_id
            subject key headers body
        """,
        "relay_source_shapes": "source columns root_page",
        "relay_source_gaps": "source last_id first_id",
    },
}
_INDEXES_AND_TRIGGERS = """
    relay_outbox_pending relay_outbox_dead relay_outbox_delayed relay_outbox_delayed_id
    relay_capture_groups_subject relay_deliveries_row relay_deliveries_seq relay_deliveries_resent
    relay_deliveries_unsettled relay_deliveries_execution relay_deliveries_prune relay_executions_id
    relay_executions_ready relay_executions_delayed relay_executions_timed
    relay_executions_timer_set relay_executions_deadline relay_executions_finished
    relay_execution_signals_id relay_execution_signals_kept relay_executions_added
    relay_executions_moved relay_executions_removed relay_execution_keys_queue
    relay_execution_keys_passed relay_executions_ended relay_executions_revived
    relay_executions_forgotten relay_execution_events_execution relay_execution_event_removed
    relay_frame_logs_attempt relay_execution_event_added relay_frames_id relay_frames_best_effort
    relay_inbox_expiry relay_source_rows_pending relay_source_rows_dead
"""
_COLUMNS = {table: names.split() for part in _TABLES.values() for table, names in part.items()}
_OTHERS = set(_INDEXES_AND_TRIGGERS.split())

#: The inbox keeps its columns, and so needs none.
_STEPS = {
    "core": steps.core,
    "capture": steps.capture,
    "channels": steps.channels,
    "executions": executions.upgrade,
    "sources": steps.sources,
}


def require_sound_rows(db: Handle) -> None:
    """The new table would hide the drift, and its rows would go out wrong."""
    if wrong := drift.wrong_defaults(db):
        raise Drifted(
            f"the relay's schema was altered: relay_outbox has another default for {min(wrong)};"
            " run `relay init`, which repairs and migrates it, and keeps every row"
        )


def drop_format_1(db: Handle) -> None:
    """Drop what the SQL of format 1 has added to a file of format 2, and nothing has used."""
    for name, found in definitions(db).items():
        if found.kind == "table" and found != expected().get(name):
            is_added = list(drift.columns(db, name)) == _COLUMNS.get(name)
            if is_added and (name not in expected() or not db.execute(f"SELECT 1 FROM {name}")):
                db.execute(f"DROP TABLE main.{name}")
    for name, found in definitions(db).items():
        if name in _OTHERS and found != expected().get(name):
            db.execute(f"DROP {found.kind} main.{name}")


def upgrade(db: Handle, progress: Progress | None = None) -> None:
    """Call it in a transaction. A part that was never used loses its empty tables."""
    ours = {*_OTHERS, *_COLUMNS, *expected()}
    named = {word for each in users_objects(db, ours) for word in each.words}
    tables = Rebuild(db, _COLUMNS, ours, progress)

    def is_used(table: str) -> bool:
        has_rows = table != _NO_SIGN_OF_USE and tables.has_rows(table)
        return has_rows or table in named or bool(tables.users_columns(table))

    used = [part for part in _TABLES if part == "core" or any(map(is_used, _TABLES[part]))]
    kept = [table for part in used for table in _TABLES[part]]
    with tables.replacing(kept, [table for part in used for table in tables_of(part)]):
        for step in filter(None, map(_STEPS.get, used)):
            step(tables)
