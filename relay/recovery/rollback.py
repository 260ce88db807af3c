"""Repairing a rollback: the rows that the stream has lost become pending again, under their ids.

Nothing is being sent meanwhile, and a pipeline starts from the first pending row, so they go before
any newer row of their keys. The checkpoint moves last, so a repair that is cut short is made again.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import apsw
from msgspec.structs import replace

from relay.broker.connection import Broker
from relay.broker.stream import Stream
from relay.clock import now_ms
from relay.logs import log
from relay.outbox import eras, streams
from relay.outbox.own import OwnTable
from relay.outbox.repair import resend
from relay.outbox.selection import Selection
from relay.outbox.source import Outbox
from relay.outbox.streams import POSITION, Checkpoint, Loss
from relay.recovery.comparison import Comparison, in_steps

if TYPE_CHECKING:
    from relay.recovery.checker import Checker

_OURS = "FROM ({rows}) WHERE stream = :stream AND status = 'published' AND {condition}"
_POSITION = f"""
SELECT DISTINCT {POSITION} {_OURS} AND {POSITION} BETWEEN 1 AND :through
ORDER BY 1 DESC LIMIT 1 OFFSET :skip
"""
_HAS_ID = f"SELECT 1 {_OURS} AND {POSITION} = :seq AND CAST({{sent_id}} AS BLOB) = :id LIMIT 1"
_HAS_COPIES = """
SELECT 1 FROM main.relay_outbox WHERE status = 'pending' AND id BETWEEN ? AND ? LIMIT 1
"""


async def repair(checker: Checker, broker: Broker, stream: Stream, checkpoint: Checkpoint) -> None:
    name, database = stream.name, checker.database
    low_seq, low_ms = broker.catalog.lowest_since(name, checkpoint.acked_at_ms)
    # What an earlier stream of this name had is still the operator's to decide.
    is_new = checkpoint.loss in ("deleted", "recreated")
    condition = f"published_at_ms > {checkpoint.noticed_at_ms}" if is_new else "1"
    seen = replace(checkpoint, loss="rolled_back", survived_seq=low_seq, noticed_at_ms=int(low_ms))
    how = database.read, {name: seen}, broker.link.max_payload, checker.beat
    comparison = Comparison(broker.catalog, broker.index, *how)
    survivors, compared, resent = [(0, b"")], 0, 0
    for source in checker.sources:
        through = min(low_seq, checkpoint.last_seq)
        survivors.append(await _survivor(checker, broker, source, stream, condition, through))
        selection = Selection(["published"], condition=condition)
        async for page in comparison.pages(source, selection, name, survivors[-1][0]):
            compared += len(page)
            for ids in in_steps([row for row, verdict in page if verdict == "lost"]):
                await checker.write(partial(_resend, source, name, ids))
                resent += len(ids)
                checker.beat()
    last_seq, message_id = max([*survivors, *(each[:2] for each in comparison.highest.values())])
    moved: dict[str, Any] = {
        "last_seq": last_seq,
        "message_id": message_id or None,
        "acked_at_ms": max(now_ms(), broker.catalog.broke_at_ms),
        "marked_seq": min(checkpoint.marked_seq, last_seq, low_seq),
    }
    if resent:
        database.counters.events["repaired"] += resent
        log.warning(
            "a stream was rolled back; sending what it lost again", stream=name, rows=resent
        )
    has_rows = compared or checkpoint.first_copy_id or await database.read(_has_resent)
    if has_rows and streams.pruned_seq(database.conn, name) <= low_seq:
        await checker.write(partial(streams.update, stream=name, **moved))
    else:
        # Some of the rows are pruned, or all.
        await checker.report(Loss(name, "rolled_back", last_seq, now_ms()), **moved)


def has_copies(conn: apsw.Connection, checkpoint: Checkpoint) -> bool:
    """Whether the copies of a mapped table's lost rows have yet to be sent."""
    ids = checkpoint.first_copy_id, checkpoint.last_copy_id
    return ids[0] is not None and bool(conn.execute(_HAS_COPIES, ids).get)


def _has_resent(conn: apsw.Connection) -> bool:
    """Whether a repair that was cut short, or an operator, has been here first."""
    sql = (
        "SELECT 1 FROM main.relay_outbox WHERE status = 'pending' AND identity IS NOT NULL LIMIT 1"
    )
    return bool(conn.execute(sql).get)


def _resend(source: Outbox, stream: str, ids: list[int], conn: apsw.Connection) -> None:
    before, top = streams.checkpoints(conn)[stream], conn.execute(OwnTable.top).get or 0
    first_id = before.first_copy_id if has_copies(conn, before) else top + 1
    resend(conn, source, ids, keep_ids=True)
    streams.update(conn, stream, repaired_at_ms=now_ms())
    if not isinstance(source, OwnTable):
        last_id = conn.execute(OwnTable.top).get
        streams.update(conn, stream, first_copy_id=first_id, last_copy_id=last_id)


async def _survivor(
    checker: Checker, broker: Broker, source: Outbox, stream: Stream, condition: str, through: int
) -> tuple[int, bytes]:
    """A place of the source's that no other message has taken, and the id there if it has one."""

    def ask(sql: str, conn: apsw.Connection, **values: Any) -> int | None:
        sql = sql.format(rows=source.rows, condition=condition, sent_id=eras.sent_id(conn))
        found: int | None = conn.execute(sql, {"stream": stream.name, **values}).get
        return found

    read, skip = checker.database.read, 0
    while seq := await read(partial(ask, _POSITION, through=through, skip=skip)):
        found = (await broker.index.stored_at(stream.name, [seq]) or {}).get(seq)
        if found is None:
            return seq, b""
        has_id = await read(partial(ask, _HAS_ID, seq=seq, id=found.message_id))
        if has_id and not await checker.is_anothers(stream, found):
            return seq, found.message_id
        skip = 8 * skip + 8
    return 0, b""
