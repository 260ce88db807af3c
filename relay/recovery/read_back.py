"""Marking the pending rows that a stream already has, so that they are not stored twice."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import apsw

from relay.broker import scan
from relay.broker.connection import Broker
from relay.broker.link import Denied
from relay.broker.stream import Stream
from relay.clock import now_ms
from relay.logs import log
from relay.outbox import eras
from relay.outbox.own import OwnTable
from relay.outbox.row import Ack, Row
from relay.outbox.selection import Selection
from relay.outbox.source import Outbox
from relay.outbox.view import DUE_AT_MS, START, View
from relay.pipeline.reader import Stale
from relay.pipeline.supervisor import Supervisor
from relay.recovery import repairs
from relay.sqlite.steps import STEP_BYTES

if TYPE_CHECKING:
    from relay.recovery.checker import Checker

_PAGE = 4096
# So many messages are read sooner than the oldest pending row is found.
_SHORT_RANGE = 20_000
# How far a clock may have been set back.
_SLACK_MS = 60_000
# How far off the clock may be of a server that does not give its time.
_BLIND_SLACK_MS = 3_600_000


class ReadBack:
    """How far each stream is read for one open database, and when once more."""

    def __init__(self, checker: Checker, restored_at_ms: int, *, is_one_of_many: bool) -> None:
        self._checker, self._is_one_of_many = checker, is_one_of_many
        #: By stream, up to where all is accounted for, while late messages may come.
        self._ends: dict[str, int] = {}
        self._read_again: set[str] = set()
        known = checker.known
        is_restored = known.lacks_ack_since(restored_at_ms)
        #: A row that is dead in a backup may have been sent since. With --db no restore shows.
        self.statuses = ["pending"] + ["dead"] * (is_restored or not is_one_of_many)
        if is_restored and known.restored_at_ms != restored_at_ms:
            known.restored_at_ms = restored_at_ms
            known.doubt()

    def has_candidates(self, conn: apsw.Connection) -> bool:
        """Whether any row that is not marked could be in a stream."""
        return any(
            source.has_due(conn, now_ms())
            or ("dead" in self.statuses and source.count(conn, "dead"))
            for source in self._checker.sources
        )

    async def run(self, broker: Broker, name: str) -> bool:
        """Read until no more turns up. False if the stream must be verified again first."""
        checker, known, catalog = self._checker, self._checker.known, broker.catalog
        after = known.checkpoints[name].marked_seq if name in known.checkpoints else None
        is_thorough = known.had_break or not self._is_one_of_many
        expects_late = is_thorough and name not in self._read_again
        self._read_again.discard(name)
        self._ends.pop(name, None)
        # One of many may have waited for its turn, while the others added far more.
        through = catalog.end_after(name, math.inf if is_thorough else known.unread[name])
        while await mark_stored(checker, broker, catalog.streams[name], after, through):
            await catalog.refresh()
            if name not in catalog.streams or name in known.unverified(catalog):
                return False
            after, through, expects_late = through, catalog.last_seqs[name], True
        if expects_late:
            self._ends[name] = through
        return True

    def notice_late(self, name: str, last_seq: int, new_rows: int = 0) -> None:
        """What a lost connection had under way can be stored even after the stream was read.

        So it is read once more when it first has anything but the rows that were just sent.
        """
        if (end := self._ends.get(name)) is None:
            return
        self._ends[name] = max(end, last_seq)
        if last_seq > end + new_rows:
            del self._ends[name]
            self._read_again.add(name)
            self._checker.known.doubt(name)
            self._checker.wanted.fire()

    def notice_listed(self) -> None:
        """Call it while no row is on its way."""
        for name in list(self._ends):
            self.notice_late(name, self._checker.catalog.last_seqs.get(name, 0))


async def mark_stored(
    checker: Checker, broker: Broker, stream: Stream, marked_seq: int | None, through: int
) -> int:
    """Returns how many it has marked.

    `marked_seq` is None if the database has no checkpoint there, as after its first crash.
    """
    after, index = marked_seq or 0, broker.index
    if through <= after or stream.config.retention != "limits" or stream.name in index.denials:
        return 0
    read, statuses = checker.database.read, checker.read_back.statuses
    parts = [p for source in checker.sources for each in statuses for p in source.with_status(each)]
    if marked_seq is None and not await read(partial(_has_rows_for, stream, parts)):
        return 0
    if through - after > _SHORT_RANGE:
        # No row is stored before it is due.
        since_ms = await read(partial(_oldest_due_ms, parts)) - stream.clock_offset_ms
        since_ms -= _SLACK_MS if stream.ts else _BLIND_SLACK_MS
        with suppress(Denied):
            after = await scan.last_before(broker.link, stream.name, since_ms, after, through)
    prefixes = await read(partial(eras.prefixes, parts))
    await index.read(stream, after, through, checker.beat)
    # Mostly the range has other databases' messages alone.
    has_own = any(not p or any(index.starting_with(stream.name, p, after)) for p in prefixes)
    if not has_own or stream.name in index.denials:
        return 0
    unclaimed = at_most = through - max(after, stream.state.first_seq - 1)
    for guard, source in zip(checker.guards, checker.sources, strict=True):
        supervisor, last_id = guard.supervisor, START
        while unclaimed > 0 and (page := await read(partial(_page, source, statuses, last_id))):
            checker.beat()
            await index.read(stream, after, through)
            found = index.by_id(stream.name, [each[1] for each in page], after)
            if found and await checker.interrupt("the stream has rows that are not marked"):
                continue
            last_id, ids = page[-1][0], []
            for id_, sent_id, is_pending in (each for each in page if each[1] in found):
                seq = found[sent_id][-1].seq
                if is_pending or await _repair(checker, broker, stream, source, id_, seq):
                    ids.append(id_)
            while ids:
                try:
                    rows = supervisor.reader(broker).fetch(ids, STEP_BYTES)
                except Stale:
                    last_id = ids[0] - 1
                    break
                del ids[: len(rows)]
                rows = [row for row in rows if not row.problem]
                seqs = await index.match(stream, rows, found)
                unclaimed -= await _mark(checker, supervisor, stream.name, rows, seqs)
                taken = {
                    row.id: found[row.message_id][-1].seq
                    for row, seq in zip(rows, seqs, strict=True)
                    if row.identity and not seq and row.message_id in found
                }
                if taken and isinstance(source, OwnTable):
                    await _renew(checker, broker, stream, taken)
        await supervisor.recorder.flush()
    if marked := at_most - unclaimed:
        checker.database.counters.events["read_back"] += marked
        log.info("marked rows that the stream already had", stream=stream.name, rows=marked)
    return marked


async def _mark(
    checker: Checker, supervisor: Supervisor, stream: str, rows: list[Row], seqs: list[int | None]
) -> int:
    """Returns how many messages they are: rows of one database may share an id."""
    pairs = [(row, seq) for row, seq in zip(rows, seqs, strict=True) if seq]
    if pairs:
        ack = Ack([row for row, _ in pairs], stream, [seq for _, seq in pairs], None, len(pairs))
        checker.acknowledged(ack)
        supervisor.recorder.add([ack], [])
        if supervisor.recorder.room <= 0:
            await supervisor.recorder.flush()
    return len({seq for _, seq in pairs})


async def _renew(checker: Checker, broker: Broker, stream: Stream, taken: dict[int, int]) -> None:
    """A row that was added to a backup is a new message, even if a row that it undid had its id.

    `taken` gives, by row id, the sequence of a different message with the id that it would go with.
    """
    stored = await broker.index.stored_at(stream.name, list(taken.values())) or {}
    own = await checker.own(stream, stored.values()) if stored else {}
    if ids := [id_ for id_, seq in taken.items() if seq not in own]:
        await checker.database.write(partial(eras.renew, ids=ids))


async def _repair(
    checker: Checker, broker: Broker, stream: Stream, source: Outbox, id_: int, seq: int
) -> bool:
    if not (stored := await broker.index.stored_at(stream.name, [seq])):
        return False
    is_explained = bool(await checker.own(stream, stored.values()))
    may_be_edited = not (is_explained or stream.config.subject_transform)
    return await checker.database.write(
        partial(repairs.repeat, source, id_, stored[seq], may_be_edited)
    )


def _page(source: View, statuses: Sequence[str], after: int, conn: apsw.Connection) -> list[Any]:
    sent_id = f"coalesce(CAST(substr({eras.sent_id(conn)}, 1, 1024) AS BLOB), x'')"
    columns = f"id, {sent_id}, status = 'pending'"
    return Selection(statuses).query(conn, source, columns).page(_PAGE, after)


def _has_rows_for(stream: Stream, parts: Sequence[str], conn: apsw.Connection) -> bool:
    era, sql = (
        eras.current(conn),
        "SELECT DISTINCT CAST(substr(subject, 1, 4096) AS BLOB) FROM ({})",
    )
    for part in parts:
        cursor = conn.execute(sql.replace("{}", part))
        subjects = (subject.decode(errors="replace") for (subject,) in cursor if subject)
        is_taken = any(stream.takes(era.subject(subject)) for subject in subjects)
        cursor.close(True)
        if is_taken:
            return True
    return False


def _oldest_due_ms(parts: Sequence[str], conn: apsw.Connection) -> float:
    times = (conn.execute(f"SELECT min({DUE_AT_MS}) FROM ({part})").get for part in parts)
    return float(min([now_ms(), *(time for time in times if time is not None)]))
