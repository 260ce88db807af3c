"""Sending a closed database's few new rows on the event loop, with no pipeline.

To build a pipeline, and to hand the interpreter from thread to thread, is most of what such a visit
would cost. So this does the plain case and no other. At anything else it gives up, and the next
opening finds the database as it would after a crash.
"""

import asyncio
import os
import time
from collections.abc import Awaitable, Sequence
from contextlib import ExitStack, suppress
from typing import TypeVar

import apsw

from relay.broker import rounds
from relay.broker.connection import Broker
from relay.clock import now_ms
from relay.daemon.opening import Opening
from relay.daemon.probe import Findings
from relay.daemon.shared import Shared
from relay.errors import BrokerError
from relay.files.access import sync_files
from relay.files.changes import FOLLOW_UPS_S
from relay.outbox.own import OwnTable
from relay.outbox.row import COLUMNS, Ack, Row, decode
from relay.pipeline.feature import FastPathHook
from relay.pipeline.recorder import count_published
from relay.sqlite.pool import in_thread
from relay.sqlite.transaction import transaction

T = TypeVar("T")

_MOST_ROWS, _MOST_BYTES = 16, 64 * 1024
_ANSWER_WITHIN_S = 0.5
#: A slow broker must not get every row twice.
_REST_AFTER_SILENCE_S = 30.0
#: The pauses while a commit is under way, before any row has been read.
_FOR_A_COMMIT_S = FOLLOW_UPS_S[:8]

_NEW_ROWS = f"""
SELECT {COLUMNS} FROM ({OwnTable.pending[0]})
WHERE attempts = 0 AND coalesce(deliver_at_ms, identity, resend_of) IS NULL ORDER BY id
"""


class GiveUp(Exception):
    """This visit must end, and the next must have a pipeline."""


class FastPath:
    def __init__(self, shared: Shared, opening: Opening) -> None:
        assert opening.guard
        self._shared, self._opening = shared, opening
        self._conn, self._guard = opening.conn, opening.guard
        self._is_waiting = False
        self._emptying: asyncio.Future[bool] | None = None
        self._deadline: asyncio.Timeout | None = None

    def moved(self) -> None:
        if self._guard.has_moved:
            self._guard.keep_others_out()
            if self._deadline and not self._deadline.expired():
                self._deadline.reschedule(0)

    def empty_wal_if_left(self) -> None:
        """Whoever has closed the file may move it next."""
        is_free = self._is_waiting and (self._emptying is None or self._emptying.done())
        if is_free and self._guard.is_left_with_commits():
            self._emptying = in_thread(self._shared.syncing, self._guard.empty_wal, self._conn)

    async def is_settled(self) -> bool:
        """As `Opening.is_settled`, but it waits a moment for a commit that is under way."""
        for pause_s in _FOR_A_COMMIT_S:
            if self._opening.is_settled():
                return True
            await self._wait(asyncio.sleep(pause_s))
        return False

    def may_send(self, found: Findings) -> bool:
        """Whether a few rows are all that is due."""
        shared = self._shared
        is_few = found.pending <= _MOST_ROWS and not found.dead and found.features_ms > found.at_ms
        is_plain = not (shared.settings.publishing.core or shared.settings.before_publish)
        return is_few and is_plain and time.monotonic() > shared.no_fast_path_until_s

    async def send(self, found: Findings) -> list[Ack]:
        """Send and mark the rows that the probe has just found."""
        probe = self._opening.last_probe
        assert probe.broker
        rows, hooks = self._read(probe.broker, found.pending), list[FastPathHook]()
        for feature in self._opening.checked.features:
            if (more := feature.fast_path(probe, rows)) is None:
                raise GiveUp
            hooks += more
        await self._sync()
        for hook in hooks:
            hook.sending()
        if acks := await self._wait(self._publish(probe.broker, rows)):
            await self._mark(acks, hooks)
            count_published(self._shared.counters, acks)
        for hook in hooks:
            hook.marked()
        return acks

    def _read(self, broker: Broker, count: int) -> list[Row]:
        conn, most_bytes = self._conn, min(_MOST_BYTES, broker.link.max_payload)
        probed = conn.data_version()
        self._opening.identify()
        envelope = self._shared.settings.envelope.of(conn)
        stored = conn.execute(_NEW_ROWS, {"max_payload": most_bytes})
        rows = [decode(each, most_bytes) for _, each in zip(range(count + 1), stored, strict=False)]
        stored.close(True)
        envelope.wrap(conn, rows, most_bytes)
        # With no commit since the probe, all that it found still holds.
        if conn.data_version() != probed or len(rows) != count:
            raise GiveUp
        if any(row.problem for row in rows) or not broker.limits.are_known_to_fit(rows):
            raise GiveUp
        return rows

    async def _sync(self) -> None:
        """Make the rows survive a power cut. The checkpoint that emptied a WAL has done so."""
        shared, wal = self._shared, self._opening.file.wal
        if self._guard.is_left_with_commits():
            await in_thread(shared.syncing, self._guard.empty_wal, self._conn)
        if shared.settings.policy.sync_before_publish and self._guard.has_commits():
            await self._wait(in_thread(shared.syncing, sync_files, wal, os.path.dirname(wal)))

    async def _publish(self, broker: Broker, rows: list[Row]) -> list[Ack]:
        try:
            async with asyncio.timeout(_ANSWER_WITHIN_S) as self._deadline:
                acks = await rounds.publish(broker.link, broker.catalog, rows)
        except TimeoutError:
            if not self._guard.has_moved and broker is self._shared.broker:
                self._shared.no_fast_path_until_s = time.monotonic() + _REST_AFTER_SILENCE_S
            raise GiveUp from None
        except BrokerError:
            raise GiveUp from None
        finally:
            self._deadline = None
        for ack in acks:
            ack.at_ms = now_ms()
        return acks

    async def _mark(self, acks: list[Ack], hooks: Sequence[FastPathHook]) -> None:
        conn, opening = self._conn, self._opening
        [source], [write] = opening.last_probe.sources, OwnTable().prepare(acks, [])
        with ExitStack() as stack:
            await self._lock(stack)
            locked_at_s = time.perf_counter()
            # A restore changes that version too.
            if conn.execute("PRAGMA main.schema_version").get != opening.checked.version:
                raise GiveUp
            write(conn)
            for hook in hooks:
                hook.on_published(conn, source, acks)
            if self._guard.has_moved or not self._guard.has_its_wal:
                raise GiveUp
            commit = stack.pop_all().close

        def commit_and_sync() -> float:
            commit()
            held_s = time.perf_counter() - locked_at_s
            self._guard.empty_wal(conn)
            return held_s

        held_s = await in_thread(self._shared.syncing, commit_and_sync)
        self._shared.counters.held_write_lock(held_s)

    async def _lock(self, stack: ExitStack) -> None:
        for pause_s in FOLLOW_UPS_S:
            with suppress(apsw.BusyError):
                stack.enter_context(transaction(self._conn))
                return
            await self._wait(asyncio.sleep(pause_s))
            if self._guard.has_moved:
                break
        raise GiveUp

    async def _wait(self, work: Awaitable[T]) -> T:
        """Meanwhile the connection is free to empty the WAL."""
        self._is_waiting = True
        try:
            self.empty_wal_if_left()
            return await work
        finally:
            self._is_waiting = False
            if self._emptying:
                await self._emptying
