"""The daemon's part in change capture: repair the triggers, take steps, and settle their events."""

import asyncio
import math
import time
from contextlib import suppress
from functools import partial

import apsw
from msgspec.structs import replace

from relay.broker.connection import Broker
from relay.broker.link import ApiError, Denied, Unavailable
from relay.capture import groups, manage, registry, restores, status
from relay.capture.copier import Copier, check_due_ms
from relay.capture.diagnosis import Diagnosis
from relay.capture.registry import Capture, Phase
from relay.capture.restores import Seen
from relay.capture.steps import Step
from relay.clock import now_ms
from relay.errors import RelayError
from relay.jobs import Job
from relay.logs import log
from relay.outbox import eras
from relay.outbox.own import OwnTable
from relay.outbox.row import Ack
from relay.outbox.source import Source
from relay.pipeline.database import Database
from relay.pipeline.feature import OpenFeature
from relay.schema.ddl import quoted
from relay.sqlite.handle import handle
from relay.sqlite.steps import rest_s
from relay.sqlite.transaction import snapshot

# Each write can fail an application's deferred transaction, so a trickle is gathered for a while.
_GATHER_S = 0.025
_SAVE_POSITION_EVERY_S = 1.0
_SETTLE_EVERY_S = 0.25
#: An outage leaves many groups open, and looking through them may take this share of the time.
_SETTLE_SHARE = 0.05
#: The daily check takes this share, and so do checks that follow one another through frequent DDL.
_CHECK_SHARE = 0.1
_SHORTEST_REST_S, _LONGEST_REST_S = 0.25, 30.0
_RESET_FOLLOWS = "a `t` event and a backfill follow"
_RESTORED = "the database was restored"
_SUCCEEDS = "the stream has events from before this capture"


class Captures(OpenFeature):
    def __init__(self, database: Database, dead_holds_key: bool, seen: Seen) -> None:
        self._seen = seen
        self._database = database
        self._dead_holds_key = dead_holds_key
        self._copier = Copier()
        #: By id, those that are not stopped, as far as they have got.
        self._running: dict[int, Capture] = {}
        #: By id, the last step of a check, if it has found nothing and has not been written.
        self._unsaved: dict[int, Step] = {}
        self._save_at_s = self._check_at_s = self._checking_s = 0.0
        #: Under `--once`, the tables that have had all that was asked for.
        self._finished: set[int] = set()

    def jobs(self) -> list[Job]:
        commits = self._database.commits
        return [Job(self._copy, after=commits), Job(self._settle_and_rest, after=commits)]

    async def on_connect(self, broker: Broker) -> None:
        if broker.catalog.is_incomplete:
            return
        database, seen, db = self._database, self._seen, handle(self._database.conn)
        with suppress(ApiError, Unavailable):
            if seen.is_due:
                with suppress(Denied):
                    for id_ in await restores.find(database, broker, seen):
                        await self._reset(id_, _RESTORED)
                seen.is_due = False
            new = (registry.get(db, id_) for id_ in registry.stored_ids(db, "is_new"))
            for capture in filter(None, new):
                with suppress(Denied):
                    if await restores.has_forerunner(database, broker, seen, capture):
                        await self._reset(capture.id, _SUCCEEDS)
                await database.write(partial(_no_longer_new, seen, capture))

    async def run_connected(self, broker: Broker) -> None:
        while True:
            await broker.catalog.listed.since(broker.catalog.listed.count)
            await self.on_connect(broker)

    async def _reset(self, id_: int, cause: str) -> None:
        if capture := await self._database.write(partial(_reset, id_)):
            self._seen.revisions[capture.salt] = capture.revision
            self._finished.discard(id_)
            log.warning(f"{cause}; {_RESET_FOLLOWS}", table=capture.table)

    async def _copy(self) -> float | None:
        conn, began_s = self._database.conn, time.monotonic()
        may_check = began_s >= self._check_at_s
        ids = self._copier.ids(conn)
        steps = [step for id_ in ids if (step := await self.step(id_, may_check))]
        self._running = {id_: self._running[id_] for id_ in ids if id_ in self._running}
        self._pace([step for step in steps if step.has_checked], began_s)
        if steps:
            await asyncio.sleep(0 if any(step.has_more for step in steps) else _GATHER_S)
            return 0.0
        if not ids:
            # Most files that have capture's tables have only run `relay schema`.
            await asyncio.sleep(_SHORTEST_REST_S)
        return self._until_check_s(may_check)

    def _pace(self, checks: list[Step], began_s: float) -> None:
        self._checking_s += time.monotonic() - began_s if checks else 0
        if not all(self._copier.is_urgent(step.after) for step in checks):
            pause_s = min(_LONGEST_REST_S, max(_SHORTEST_REST_S, self._checking_s / _CHECK_SHARE))
            self._check_at_s, self._checking_s = time.monotonic() + pause_s, 0.0

    def _until_check_s(self, could_check: bool) -> float | None:
        """One that was due and took no step waits for the broker or a row, so for a commit."""
        due_ms = (check_due_ms(each, self._copier.version) for each in self._running.values())
        waits_s = [(each - now_ms()) / 1000 for each in due_ms]
        soonest_s = min((each for each in waits_s if each > 0 or not could_check), default=math.inf)
        pause_s = max(0.0, self._check_at_s - time.monotonic())
        return None if soonest_s == math.inf else max(soonest_s, pause_s)

    async def step(self, id_: int, may_check: bool = True) -> Step | None:
        """Take one step for a table. Returns it, unless there was nothing to do."""
        database = self._database
        if not (step := await self._next_step(id_, may_check)):
            return None
        self._running[id_] = step.after
        if step.only_reads and (time.monotonic() < self._save_at_s or not step.has_checked):
            self._unsaved[id_] = step
            return step if step.has_checked else None
        if step.is_empty:
            return None
        if step.after.phase is Phase.BACKFILL and step.after.backfill_total is None:
            total = await database.read(partial(_count, step.after.table))
            step.after = replace(step.after, backfill_total=total)
        started_s = time.monotonic()
        self._save_at_s = started_s + _SAVE_POSITION_EVERY_S
        if await database.write(step.write):
            self._seen.revisions[step.before.salt] = step.before.revision + 1
            _log_step(step)
        await asyncio.sleep(rest_s(started_s))
        return step

    async def _next_step(self, id_: int, may_check: bool) -> Step | None:
        conn, unsaved = self._database.conn, self._unsaved.pop(id_, None)
        while True:
            with snapshot(conn):
                stored, found = self._copier.inspect(conn, id_) or (None, None)
                is_restored = stored is not None and self._seen.went_back(stored)
                if stored and found and found.rows and not (found.needs_repair or is_restored):
                    start = unsaved.after if unsaved and unsaved.before == stored else stored
                    return self._copier.next_step(conn, found.rows, stored, start, may_check)
            if is_restored:
                await self._reset(id_, _RESTORED)
                continue
            if not (found and found.needs_repair):
                self._running.pop(id_, None)
                return None
            started_s = time.monotonic()
            if repaired := await self._database.write(partial(_repair, self._seen, id_)):
                _log_repair(*repaired)
            await asyncio.sleep(rest_s(started_s))

    async def _settle_and_rest(self) -> None:
        reading_s = await self.settle() if groups.any_open(self._database.conn) else 0
        await asyncio.sleep(max(_SETTLE_EVERY_S, reading_s / _SETTLE_SHARE))

    async def settle(self) -> float:
        """Close the groups that are finished, and act on the events that were not published.

        Returns the processor's seconds that it took to find that no more are finished.
        """
        database = self._database
        while True:
            done, reading_s = await database.read(_finished)
            for table in await database.write(partial(_settle, self._seen, done)) if done else ():
                log.warning(f"events were taken from the outbox; {_RESET_FOLLOWS}", table=table)
            if len(done) < groups.MOST_SETTLED:
                break
        for capture in () if self._dead_holds_key else registry.everything(handle(database.conn)):
            if not capture.doubt and groups.dead(database.conn, capture.subject):
                doubt = "--on-dead skip lets later events pass a dead one"
                await database.write(partial(_doubt, self._seen, capture.id, doubt))
        return reading_s

    def on_published(self, conn: apsw.Connection, source: Source, acks: list[Ack]) -> None:
        if isinstance(source, OwnTable) and (known := registry.everything(handle(conn))):
            # An ack has the subject as it was sent, which a template may have changed.
            sent = eras.History(conn).subjects
            ids = {s: each.id for each in known for s in (each.subject, *sent(each.subject))}
            ours = {r.id: r for ack in acks for r in ack.rows if r.subject in ids}
            strays = (ours[id_] for id_ in groups.strays(conn, ours))
            # An ack from before a restore is of a row that the database no longer has.
            for subject in {r.subject for r in strays if groups.is_in_outbox(conn, r.id, r.token)}:
                _doubt(self._seen, ids[subject], "an old event was published again", conn)

    async def before_once(self) -> None:
        await self.more_once()

    async def more_once(self) -> bool:
        conn, wrote = self._database.conn, False
        if groups.any_open(conn):
            await self.settle()
        for id_ in sorted(set(self._copier.ids(conn)) - self._finished):
            while step := await self.step(id_):
                wrote = True
                if not step.has_more:
                    break
        # What the application goes on writing is for the next run.
        self._finished |= {id_ for id_, each in self._running.items() if each.phase is Phase.LIVE}
        return wrote

    async def run_once(self, broker: Broker) -> None:
        for table in await self._database.read(status.survey):
            if table.state in ("stopped", "resetting") and table.problem:
                raise RelayError(table.problem)


def _count(table: str, conn: apsw.Connection) -> int | None:
    with suppress(apsw.SQLError):
        return int(conn.execute(f"SELECT count(*) FROM main.{quoted(table)}").get)
    return None


def _repair(seen: Seen, id_: int, conn: apsw.Connection) -> tuple[Capture, Diagnosis] | None:
    capture = seen.writable(conn, id_)
    return manage.repair(handle(conn), capture) if capture else None


def _reset(id_: int, conn: apsw.Connection) -> Capture | None:
    capture = registry.get(db := handle(conn), id_)
    return capture and registry.save(db, capture.restarted(Phase.RESET))


def _no_longer_new(seen: Seen, asked: Capture, conn: apsw.Connection) -> None:
    if (capture := seen.writable(conn, asked.id)) and capture.salt == asked.salt:
        registry.save(handle(conn), replace(capture, is_new=False))


def _doubt(seen: Seen, id_: int, doubt: str, conn: apsw.Connection) -> None:
    if (capture := seen.writable(conn, id_)) and not capture.doubt:
        registry.save(handle(conn), replace(capture, doubt=doubt))


def _finished(conn: apsw.Connection) -> tuple[list[groups.Finished], float]:
    """The caller rests in proportion, so a wait behind other reads must not count."""
    started_s = time.thread_time()
    return groups.finished(conn), time.thread_time() - started_s


def _settle(seen: Seen, done: list[groups.Finished], conn: apsw.Connection) -> list[str]:
    """Returns the tables that must be reset."""
    groups.remove(conn, done)
    failed, db, tables = [each for each in done if each.discarded or each.missing], handle(conn), []
    for capture in registry.everything(db) if failed else ():
        ours = [group for group in failed if group.subject == capture.subject]
        if not ours or capture.phase is Phase.RESET:
            continue
        if capture.phase is Phase.BARRIER or any(group.missing for group in ours):
            registry.save(db, capture.restarted(Phase.RESET))
            tables.append(capture.table)
        else:
            # Sending the row again would undo what the operator chose, and most likely die again.
            _doubt(seen, capture.id, "an event was discarded", conn)
    return tables


def _log_repair(capture: Capture, found: Diagnosis) -> None:
    table = capture.table
    if found.stop:
        log.error("stopped capturing a table", table=table, cause=str(found.stop))
    elif capture.phase is Phase.RESET:
        log.warning(f"fitted the triggers to a table; {_RESET_FOLLOWS}", table=table)
    else:
        log.info("fitted the triggers to a table; a check follows", table=table)
    if withheld := capture.definition.withheld:
        log.warning("withholding columns until they are named", table=table, columns=withheld)


def _log_step(step: Step) -> None:
    before, after, table = step.before, step.after, step.after.table
    if (cause := after.error or after.doubt) and cause != (before.error or before.doubt):
        log.warning("a captured table needs attention", table=table, cause=cause)
    if rows := after.unexplained - before.unexplained:
        log.warning("a check found changes that no trigger had noted", table=table, rows=rows)
    if step.has_checked and after.phase is Phase.LIVE and after.differences:
        log.info("finished a check", table=table, differences=after.differences)
    if (before.phase, after.phase) == (Phase.BACKFILL, Phase.LIVE):
        log.info("finished a backfill", table=table, rows=after.backfilled)
