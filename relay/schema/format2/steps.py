"""From format 1 to 2: the core, capture, channels and sources."""

from msgspec import json, msgpack

from relay.clock import now_ms
from relay.schema.rebuild import Rebuild
from relay.sqlite.handle import Handle

#: For a published row: the prefix of the era in which it was marked.
_IDENTITY = """nullif((
    SELECT prefix FROM main.relay_old_eras WHERE since_ms <= old.published_at_ms
    ORDER BY number DESC LIMIT 1), '')"""

_RESENT_IDENTITY = """(
    SELECT prefix FROM main.relay_old_resent_ids
    WHERE outbox_id = old.id AND given_id = old.message_id)"""

#: A duplicate had a record. Another row was stored if it lies in a period of known acks.
_DUPLICATE = """CASE
    WHEN old.status <> 'published' THEN NULL
    WHEN EXISTS (
        SELECT 1 FROM main.relay_old_duplicates AS d
        WHERE (d.source, d.published_at_ms, d.id, d.stream_seq)
            = ({source}, old.published_at_ms, old.id, old.stream_seq)) THEN 1
    WHEN (
        SELECT old.published_at_ms <= last_ms AND old.stream_seq BETWEEN first_seq AND last_seq
        FROM main.relay_old_ack_periods AS p
        WHERE p.source = {source} AND p.stream = old.stream AND first_ms <= old.published_at_ms
        ORDER BY first_ms DESC LIMIT 1) THEN 0
    END"""

# A stream that was deleted had only its loss left.
_KEEP_LOSSES = """
INSERT INTO main.relay_streams (name, loss, survived_seq, noticed_at_ms)
SELECT stream, max(kind), min(survived_seq), max(noticed_at_ms) FROM main.relay_old_stream_losses
WHERE true GROUP BY stream
ON CONFLICT (name) DO UPDATE
SET loss = excluded.loss, survived_seq = excluded.survived_seq,
    noticed_at_ms = excluded.noticed_at_ms
"""

_UPDATE_CAPTURE = """
UPDATE main.relay_captures SET name = ?, definition = ?, position = ?, inherited_sql = coalesce(
    (SELECT sql FROM main.sqlite_master WHERE type = 'table' AND name = ? COLLATE NOCASE), '')
WHERE id = ?
"""
_CAPTURES = "SELECT id, definition, phase = 'backfill' AND backfilled FROM main.relay_captures"

_BACKLOG_SEQ = """max(old.first_seq - 1, coalesce(
    (SELECT last_seq FROM main.relay_old_channel_backlogs WHERE channel = old.name), 0))"""

# These await a sequence, because their batch was in flight when the channel was added.
_UNPLACED = "status = 'created' AND stream_seq IS NULL AND resend_id IS NULL"
_UNTRACKED_ID = f"""(
    SELECT min(outbox_id) FROM main.relay_old_deliveries WHERE channel = old.name AND {_UNPLACED})
"""

_OF_STREAM = "IN (SELECT name FROM main.relay_old_channels WHERE stream = old.stream)"
_ADOPTED_SEQ = f"""(
    SELECT coalesce(max(events_seq), 0) FROM main.relay_old_channel_backlogs
    WHERE channel {_OF_STREAM} AND events_created = old.events_created)
"""


def core(tables: Rebuild) -> None:
    tables.copy("relay_meta", format_2="1", format_version="2", migrated_at_ms=str(now_ms()))
    tables.db.execute(
        "INSERT INTO main.relay_identities (number, prefix, name, subject_template, file)"
        " SELECT number, prefix, name, subject_template, file FROM main.relay_old_eras"
    )
    tables.move(
        "relay_outbox",
        duplicate=_DUPLICATE.format(source="''"),
        identity=f"coalesce({_RESENT_IDENTITY}, {_IDENTITY})",
        id_stamp="NULL",
        padding="zeroblob(iif(old.status = 'published', 0, 56))",
        waits_for="(SELECT key FROM main.relay_old_outbox_waits WHERE id = old.id)",
    )
    tables.copy("relay_streams")
    tables.db.execute(_KEEP_LOSSES)


def capture(tables: Rebuild) -> None:
    """The first check takes the digests of the rows that were sent."""
    tables.copy("relay_captures", name="''", salt="lower(hex(randomblob(4)))", undigested="'sent'")
    for id_, text, has_begun in tables.db.execute(_CAPTURES):
        position = _take_position(tables.db, f"relay_capture_{id_}_notes")
        definition = json.decode(text)
        # A generated column that was listed goes on being sent.
        definition["include"] = definition.get("columns") or definition.get("include", [])
        text, position = json.encode(definition).decode(), position if has_begun else None
        table = definition["table"]
        tables.db.execute(_UPDATE_CAPTURE, (table, text, position, table, id_))


def _take_position(db: Handle, notes: str) -> bytes | None:
    """A backfill's last key was in row 0. Text goes as bytes, since it need not be UTF-8."""
    key = []
    for (slot,) in db.execute("SELECT name FROM pragma_table_info(?) WHERE cid > 2", (notes,)):
        value = f"iif(typeof({slot}) = 'text', CAST({slot} AS BLOB), {slot})"
        for kind, part in db.execute(f"SELECT typeof({slot}), {value} FROM {notes} WHERE id = 0"):
            key.append(msgpack.Ext(0, part) if kind == "text" else part)
    if not key:
        return None
    db.execute(f"DELETE FROM {notes} WHERE id = 0")
    return msgpack.encode(key)


def channels(tables: Rebuild) -> None:
    tables.copy("relay_channels", backlog_seq=_BACKLOG_SEQ, untracked_id=_UNTRACKED_ID)
    # A delivery with a sequence at or below passed_seq has had its event passed over.
    events_seq = "iif(old.placed_seq <= old.passed_seq, 0, old.events_seq)"
    tables.copy("relay_channel_cursors", events_seq=events_seq, adopted_seq=_ADOPTED_SEQ)
    resent_at_ms = "iif(old.status = 'created', nullif(old.updated_at_ms, old.created_at_ms), NULL)"
    tables.move("relay_deliveries", resent_at_ms=resent_at_ms)


def sources(tables: Rebuild) -> None:
    shape = "coalesce((SELECT {} FROM main.relay_old_source_shapes WHERE source = old.id), {})"
    tables.copy(
        "relay_sources",
        columns=shape.format("columns", "'[]'"),
        root_page=shape.format("root_page", 0),
        # Any row that is there may have been sent under that id.
        envelope_ids_through="""iif(instr(old.mapping, '"preset":"babelqueue"'), NULL, 0)""",
    )
    name = "(SELECT name FROM main.relay_old_sources WHERE id = old.source)"
    tables.copy("relay_source_rows", duplicate=_DUPLICATE.format(source=name), identity=_IDENTITY)
