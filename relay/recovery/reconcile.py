"""An operator's decision on what the broker has lost: send it again, or let it go."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, groupby
from operator import itemgetter
from typing import Any, Self

import apsw

from relay.broker.catalog import Catalog
from relay.broker.index import StreamIndex
from relay.broker.link import Dialer
from relay.broker.options import BrokerOptions
from relay.clock import now_ms
from relay.errors import RelayError
from relay.outbox import eras, repair, streams
from relay.outbox.eras import Era
from relay.outbox.own import OwnTable
from relay.outbox.selection import Selection
from relay.outbox.source import Repairable
from relay.outbox.streams import Checkpoint
from relay.recovery.checkpoint import dating, may_be_remade
from relay.recovery.comparison import Comparison, in_steps
from relay.sqlite.steps import Bar, Plan, run_steps, total_of
from relay.sqlite.transaction import transaction

VERDICTS = ("present", "removed", "lost", "no_stream")

_SCRATCH = """
CREATE TABLE missing (db, source, id, size, bare_id, owner, is_taken, has_stream);
CREATE INDEX missing_by_row ON missing (db, source, id);
CREATE INDEX missing_by_id ON missing (bare_id, owner) WHERE bare_id IS NOT NULL;
"""
# Databases that had relays of their own may have sent different messages under one id. Copies of
# one file have the same messages, and one owner.
_MISSING = """
SELECT id, size, is_taken OR EXISTS (
    SELECT 1 FROM missing AS other WHERE other.bare_id = missing.bare_id
    AND other.owner <> missing.owner)
FROM missing WHERE db = ? AND source = ? AND (has_stream OR ?) AND id > ? ORDER BY id LIMIT 5000
"""


@dataclass
class _Database:
    era: Era
    checkpoints: Mapping[str, Checkpoint]
    verdicts: Counter[str] = field(default_factory=Counter)
    #: The streams that are gone, with no other to take its rows.
    absent: set[str] = field(default_factory=set)
    #: How each checkpoint is to stand afterwards, where that differs.
    settled: dict[str, dict[str, Any]] = field(default_factory=dict)


class Reconciliation:
    """`compare` each database with the broker, which is read once for all, and then `mend` each."""

    def __init__(
        self,
        broker: BrokerOptions,
        selection: Selection,
        among_many: bool,
        on_lost: Callable[[apsw.Connection, list[int]], None],
    ) -> None:
        self._on_lost = on_lost
        self._options = broker
        self._selection = selection
        self._among_many = among_many
        self._databases: dict[str, _Database] = {}

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._scratch = stack.enter_context(closing(apsw.Connection("")))
            self._scratch.execute(_SCRATCH)
            self._run = stack.enter_context(asyncio.Runner()).run
            connection = AsyncExitStack()
            stack.callback(lambda: self._run(connection.aclose()))
            self._run(self._connect(connection))
            self._resources = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    @property
    def absent(self) -> list[str]:
        return sorted({name for seen in self._databases.values() for name in seen.absent})

    @property
    def reported(self) -> list[str]:
        """The streams that a relay has seen to lose messages."""
        known = (each for seen in self._databases.values() for each in seen.checkpoints.items())
        return sorted({name for name, checkpoint in known if checkpoint.loss})

    def is_unsettled(self, db: str) -> bool:
        return bool(self._databases[db].settled)

    def compare(
        self, db: str, conn: apsw.Connection, sources: Sequence[Repairable], bar: Bar
    ) -> dict[str, int]:
        """How many rows had each verdict."""
        seen = _Database(eras.current(conn), streams.checkpoints(conn))
        with bar as advance:
            self._run(self._compare(db, seen, conn, sources, advance))
        self._databases[db] = seen
        return {verdict: seen.verdicts[verdict] for verdict in VERDICTS}

    def mend(
        self,
        db: str,
        conn: apsw.Connection,
        sources: Sequence[Repairable],
        bar: Bar,
        *,
        accept: bool,
        settles: bool,
    ) -> int:
        """Make the lost rows pending, or else let them go. `settles` ends the losses' reports."""
        seen = self._databases[db]
        if eras.current(conn) != seen.era:
            raise RelayError("the database was replaced or moved meanwhile; reconcile it again")
        plans = (self._plan(db, conn, source, accept) for source in sources)
        changed = total_of(run_steps(conn, chain.from_iterable(plans)), bar)
        with transaction(conn):
            latest = streams.checkpoints(conn)
            for name, columns in seen.settled.items() if settles else ():
                was_ms, is_ms = seen.checkpoints[name].noticed_at_ms, latest[name].noticed_at_ms
                # A loss that came after the comparison stands.
                is_same = is_ms is None or is_ms == was_ms or is_ms < self._read_at_ms
                if is_same and (accept or name not in seen.absent):
                    streams.update(conn, name, **columns)
        return changed

    async def _connect(self, stack: AsyncExitStack) -> None:
        self._link = await stack.enter_async_context(Dialer(self._options).connect())
        self._catalog = Catalog(self._link)
        self._index = stack.enter_context(closing(StreamIndex(self._link, self._catalog)))
        self._read_at_ms = now_ms()
        await self._catalog.refresh()
        if self._catalog.doubt:
            raise self._catalog.doubt

    async def _compare(
        self,
        db: str,
        seen: _Database,
        conn: apsw.Connection,
        sources: Sequence[Repairable],
        advance: Callable[[int], None],
    ) -> None:
        async def read(work: Callable[[apsw.Connection], Any]) -> Any:
            # The broker drops a connection that leaves its pings unanswered.
            await asyncio.sleep(0)
            return work(conn)

        how = read, seen.checkpoints, self._link.max_payload, advance
        comparison = Comparison(self._catalog, self._index, *how)
        owner = eras.first_identity(conn) or db
        for source in sources:
            async for page in comparison.pages(source, self._selection):
                if error := next(iter(self._index.denials.values()), self._catalog.doubt):
                    raise error
                seen.verdicts.update("lost" if each == "hole" else each for _, each in page)
                seen.absent |= {row.stream for row, verdict in page if verdict == "no_stream"}
                missing = [
                    (
                        *(db, source.name, row.id, row.size),
                        *(row.message_id if row.is_bare else None, owner),
                        *(row.message_id in comparison.taken, verdict != "no_stream"),
                    )
                    for row, verdict in page
                    if verdict not in ("present", "removed")
                ]
                with self._scratch:
                    self._scratch.executemany(
                        "INSERT INTO missing VALUES (?, ?, ?, ?, ?, ?, ?, ?)", missing
                    )
                advance(len(page))
        for name, checkpoint in seen.checkpoints.items():
            columns = self._settled(name, checkpoint, comparison, bool(seen.verdicts["lost"]))
            if any(getattr(checkpoint, key) != value for key, value in columns.items()):
                seen.settled[name] = columns

    def _settled(
        self, name: str, checkpoint: Checkpoint, comparison: Comparison, has_lost: bool
    ) -> dict[str, Any]:
        """It also forestalls the reports that a daemon has not made yet."""
        stream = self._catalog.streams.get(name)
        columns: dict[str, Any] = dict.fromkeys(("loss", "survived_seq", "noticed_at_ms"))
        columns["holes"] = stream.holes if stream else 0
        is_remade = stream is None or may_be_remade(stream, checkpoint, went_back=has_lost)
        is_short = self._catalog.last_seqs.get(name, 0) < checkpoint.last_seq
        if is_remade or has_lost or (is_short and checkpoint.acked_at_ms < self._read_at_ms):
            last_seq, message_id = comparison.highest.get(name, (0, None))[:2]
            columns |= {"last_seq": last_seq, "message_id": message_id, "acked_at_ms": now_ms()}
            columns["marked_seq"] = 0 if is_remade else min(checkpoint.marked_seq, last_seq)
        if is_remade:
            columns |= dating(stream)
        return columns

    def _plan(self, db: str, conn: apsw.Connection, source: Repairable, accept: bool) -> Plan:
        # A database that has just joined the many gets its identity when it next has a row to send.
        ids_may_change = self._among_many or not eras.is_plain(conn)
        for is_shared, rows in self._missing(db, source, accept):
            # Under a shared id, the broker would take it for a repeat of the other's message.
            resend = partial(repair.resend, keep_ids=ids_may_change and not is_shared)
            yield from repair.plan(source, in_steps(rows), self._let_go if accept else resend)

    def _let_go(self, conn: apsw.Connection, source: Repairable, ids: list[int]) -> None:
        source.forget_places(conn, ids)
        if isinstance(source, OwnTable):
            self._on_lost(conn, ids)

    def _missing(
        self, db: str, source: Repairable, with_homeless: bool
    ) -> Iterator[tuple[bool, list[Any]]]:
        """Oldest first, in runs whose ids are all shared or all not."""
        after = -(2**63)
        while rows := self._scratch.execute(
            _MISSING, (db, source.name, with_homeless, after)
        ).fetchall():
            after = rows[-1][0]  # type: ignore[assignment]
            yield from ((bool(shared), list(run)) for shared, run in groupby(rows, itemgetter(2)))
