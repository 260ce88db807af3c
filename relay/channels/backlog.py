"""Giving a delivery to a message that fails although the ledger never tracked it.

A channel's backlog is what the stream held before the channel took its subject: with
`--from-start`, on a work queue, or after `relay channel edit`. Only its failures are tracked.
"""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote

import apsw

from relay.broker.link import Denied, Link
from relay.broker.scan import Stored, stored_ids, stored_message
from relay.broker.stream import Stream, unix_ms
from relay.channels import registry
from relay.channels.consumers import Inspection
from relay.channels.deliveries import sent_subject
from relay.channels.model import OPEN, Channel, Event, Outcome
from relay.channels.subscription import Subscription
from relay.channels.tracking import EXECUTION_ID
from relay.clock import now_ms
from relay.logs import log
from relay.outbox import eras
from relay.outbox.subjects import REDO_PREFIX, matches
from relay.outbox.wire import KEY_HEADER
from relay.pipeline.database import Database

_COPY_NOTE = "a copy of a message in the stream, kept so that its delivery can be redone"

_ADOPTED = "UPDATE relay_channel_cursors SET adopted_seq = max(adopted_seq, ?) WHERE stream = ?"

_IS_TRACKED = f"""
SELECT 1 FROM relay_deliveries
WHERE {OPEN} AND status IN ('created', 'error', 'closed') AND channel = ? AND stream_seq = ?
"""

# No index leads to these, so one scan serves a whole page of events.
_ROWS = """
SELECT id, coalesce(identity, '') || message_id, {subject},
       iif(stream = :stream AND published_at_ms >= :created_ms, stream_seq, NULL)
FROM relay_outbox AS o
WHERE message_id IN (SELECT value FROM json_each(:ids)) AND coalesce(stream, :stream) = :stream
   OR stream = :stream AND stream_seq IN (SELECT value FROM json_each(:seqs))
ORDER BY id
"""

# Being discarded, it is never sent, and `relay reconcile` does not miss it.
_COPY = """
INSERT INTO relay_outbox
    (status, last_error, failed_at_ms, created_at_ms, message_id, subject, key, headers, body)
VALUES ('discarded', :note, :now_ms, :at_ms, :message_id, :subject, :key, :headers, :body)
"""

# It gets no sequence: no event can follow a failure, and so none has to be proved.
_CREATE = f"""
INSERT OR IGNORE INTO relay_deliveries (outbox_id, message_id, channel, pattern, status,
    retry_times, reason, execution_id, event_at_ms, created_at_ms, updated_at_ms)
SELECT o.id, CAST(o.message_id AS TEXT), :channel, :pattern, :status,
    :retry_times, :reason, {EXECUTION_ID}, CAST(o.created_at_ms AS INTEGER), :now_ms, :now_ms
FROM relay_outbox AS o WHERE o.id = :id
"""


class _Row(NamedTuple):
    id: int
    sent_id: str
    subject: str
    seq: int | None = None


async def adopt_failures(
    database: Database, link: Link, sub: Subscription, events: Sequence[Event], seen: Inspection
) -> None:
    """Call it before the cursor passes these events."""
    # Events are read again at times, and must not bring back what an operator has cleared.
    errors = [
        e for e in events if e.outcome.status == "error" and e.position > sub.cursor.adopted_seq
    ]
    adopted = 0
    for channel in (each for each in sub.channels if seen.has_own(each)):
        ours = [
            e for e in errors if e.outcome.channel == channel.name and e.seq <= channel.backlog_seq
        ]
        adopted = max([adopted, *(event.position for event in ours)])
        made_ms = seen.consumers[channel.name].created_at_ms
        failed = {
            event.seq: event.outcome
            for event in ours
            if event.at_ms >= made_ms
            and not database.conn.execute(_IS_TRACKED, (channel.name, event.seq)).get
        }
        if failed and seen.stream:
            await _adopt(database, link, channel, seen.stream, failed, made_ms)
    if adopted:
        await database.write(lambda conn: conn.execute(_ADOPTED, (adopted, sub.stream)).get)


async def _adopt(
    database: Database,
    link: Link,
    channel: Channel,
    stream: Stream,
    failed: dict[int, Outcome],
    made_ms: int,
) -> None:
    try:
        stored = await stored_ids(link, stream.name, sorted(failed))
    except Denied:
        stored = {}
    ids = {seq: id_ or f"{stream.name}:{seq}" for seq, id_ in stored.items()}
    if rows := await database.read(partial(_rows, stream=stream, seqs=list(failed), ids=ids)):
        await database.write(partial(_create, channel=channel, rows=rows, failed=failed))
    for seq in sorted(failed.keys() - rows.keys()):
        message = await stored_message(link, stream.name, seq) if seq in ids else None
        if message is None:
            log.warning(
                "a message from before the channel failed, and cannot be read to be redone",
                channel=channel.name,
                stream_seq=seq,
                cause=str(failed[seq].reason),
            )
        # A later one is for the ledger of the database that sent it.
        elif message.at_ms < made_ms + 1:
            copy = partial(_copy, channel=channel, message=message, id_=ids[seq])
            await database.write(partial(copy, outcome=failed[seq]))


def _rows(
    conn: apsw.Connection, stream: Stream, seqs: list[int], ids: dict[int, str]
) -> dict[int, _Row]:
    """By sequence. The id decides, where the stream still has the message to give it."""
    values: dict[str, Any] = {"stream": stream.name, "created_ms": unix_ms(stream.created)}
    given = [*ids.values(), *(eras.given_id(conn, sent) for sent in ids.values())]
    values |= {"seqs": json.dumps(seqs), "ids": json.dumps(given)}
    sql = _ROWS.format(subject=sent_subject(conn))
    # Of several rows, the first is the one that the stream took.
    found = [_Row(*row) for row in conn.execute(sql, values)][::-1]
    by_seq, by_id = {row.seq: row for row in found}, {row.sent_id: row for row in found}
    rows = {}
    for seq in seqs:
        row = by_seq.get(seq)
        if seq in ids and (row is None or row.sent_id != ids[seq]):
            row = by_id.get(ids[seq])
        if row and row.seq in (None, seq):
            rows[seq] = row
    return rows


def _create(
    conn: apsw.Connection, channel: Channel, rows: dict[int, _Row], failed: dict[int, Outcome]
) -> None:
    if registry.find(conn, channel.name) is None:
        return
    for seq, row in rows.items():
        # A resend answers to the delivery that it repeats.
        if not row.subject.startswith(REDO_PREFIX):
            pattern = next((p for p in channel.patterns if matches(p, row.subject)), row.subject)
            values: dict[str, Any] = {"id": row.id, "pattern": pattern, "now_ms": now_ms()}
            conn.execute(_CREATE, values | failed[seq]._asdict())


def _copy(
    conn: apsw.Connection, channel: Channel, message: Stored, id_: str, outcome: Outcome
) -> None:
    """For a message whose row is pruned, or was never in this database."""
    headers = {k: v for k, v in message.headers.items() if not k.lower().startswith("nats-")}
    key = unquote(headers.get(KEY_HEADER, "")) or None
    values: dict[str, Any] = {"note": _COPY_NOTE, "now_ms": now_ms(), "at_ms": int(message.at_ms)}
    values |= {"message_id": id_, "subject": message.subject, "key": key, "body": message.body}
    conn.execute(_COPY, values | {"headers": json.dumps(headers) if headers else None})
    row = _Row(conn.last_insert_rowid(), id_, message.subject)
    _create(conn, channel, {message.seq: row}, {message.seq: outcome})
