"""Which row may be sent next: the rules of order, backoff and probing, with no I/O.

Rows arrive in id order and wait in one queue. A key that has a row in flight or in trouble gets a
chain, and its later rows line up there. For every key, the rows in flight come before those loaded
in its chain, those before the ones parked there, and those before its rows in the queue. A parked
row is only an id, so a key or a subject may be stuck for any time at little cost.
"""

import heapq
import itertools
from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice, takewhile
from operator import attrgetter

from msgspec import Struct

from relay.broker.publisher import Results, Route
from relay.outbox.row import Cause, Failure, Reason, Row, total_size
from relay.pipeline.reader import Stale
from relay.pipeline.retries import Retries

#: For some ids, the first one or more of their rows.
Fetch = Callable[[list[int]], list[Row]]


@dataclass(frozen=True)
class Policy:
    max_attempts: int | None = None
    dead_holds_key: bool = True


class _Chain(Struct, gc=False):
    """At any time one of: in flight, ready, wanted, or blocked on a timer or a gate."""

    key: bytes
    loaded: list[Row] = []  # msgspec gives each instance its own
    parked: "array[int] | None" = None


@dataclass(slots=True)
class _Gate:
    """A subject that the broker does not take. One row probes it while the others wait."""

    probe: int | None
    ids: list[int] = field(default_factory=list)
    chains: deque[_Chain] = field(default_factory=deque)


class Schedule:
    def __init__(self, policy: Policy, dead_keys: dict[bytes, int]) -> None:
        self._policy = policy
        self._dead = dead_keys if policy.dead_holds_key else {}
        self._queue: deque[Row] = deque()
        self._chains: dict[bytes | None, _Chain] = {}
        self._ready: deque[_Chain] = deque()
        self._wanted: deque[_Chain] = deque()
        self._wanted_ids: deque[int] = deque()
        self._gates: dict[str, _Gate] = {}
        self._unprobed: set[str] = set()
        self._delayed: list[tuple[float, int]] = []
        self._retries: Retries[_Chain | None] = Retries()
        self._streaks = self._retries.streaks
        self._batch_chains: list[_Chain] | None = None
        self._singles_owed = 0
        self._blocked_keys = 0
        #: Rows in memory, those in flight included, and their size.
        self.loaded = 0
        self.loaded_bytes = 0
        #: Rows admitted that are neither published nor dead.
        self.open = 0
        #: Failures to write down. The caller takes them away.
        self.failures: list[Failure] = []

    @property
    def held_keys(self) -> int:
        return self._blocked_keys + len(self._dead)

    @property
    def delayed(self) -> int:
        return len(self._delayed)

    @property
    def first_delayed_at_ms(self) -> float | None:
        return self._delayed[0][0] if self._delayed else None

    @property
    def wants_rows(self) -> bool:
        return bool(self._wanted or self._wanted_ids or self._unprobed)

    # Rows come in.

    def admit(self, rows: list[Row], now_ms: int) -> None:
        """Take rows that are new to the schedule, in id order."""
        self.open += len(rows)
        self._enqueue(rows, now_ms)

    def release_due(self, now_s: float, now_ms: int, *, retries: bool = True) -> float | None:
        """Want the rows whose time has come. Returns the seconds until the next one's."""
        while self._delayed and self._delayed[0][0] <= now_ms:
            self._wanted_ids.append(heapq.heappop(self._delayed)[1])
        waits = [(self._delayed[0][0] - now_ms) / 1000] if self._delayed else []
        if retries and self._streaks:
            for id_, chain in self._retries.take_due(now_s):
                self._unblock(id_, chain)
            waits += self._retries.waits_s(now_s)
        return min(waits, default=None)

    def recall(self, fetch: Fetch, limit: int, now_ms: int) -> None:
        """Load up to `limit` of the parked rows that can move again."""
        self._appoint_probes()
        ids: list[int] = []
        shares = []
        for chain in self._wanted:
            if len(ids) == limit:
                break
            assert chain.parked
            # Behind a row that may well fail again, nothing else is worth loading.
            share = chain.parked[: 1 if chain.parked[0] in self._streaks else limit - len(ids)]
            shares.append(len(share))
            ids += share
        ids += islice(self._wanted_ids, limit - len(ids))
        rows = iter(fetch(ids) if ids else ())
        for count in shares:
            if part := list(islice(rows, count)):
                self._reload(self._wanted.popleft(), part)
        loose = list(rows)
        for _ in loose:
            self._wanted_ids.popleft()
        self._enqueue(loose, now_ms)

    # Rows go out.

    def take(self, limit: int) -> list[Row]:
        """Rows to send one by one: at most one in flight for each key."""
        taken: list[Row] = []
        if self._batch_chains is not None:
            return taken
        queue, chains, ready = self._queue, self._chains, self._ready
        while len(taken) < limit:
            if ready:
                row = ready.popleft().loaded.pop(0)
            elif queue:
                row = queue.popleft()
                if row.key is not None:
                    if (chain := chains.get(row.key)) is not None:
                        self._line_up(chain, row)
                        continue
                    chains[row.key] = _Chain(row.key)
            else:
                break
            if not (self._dead or self._gates) or self._passes(row):
                taken.append(row)
        self._singles_owed = max(0, self._singles_owed - len(taken))
        return taken

    def take_batch(self, route: Route, least: int, limit: int) -> list[Row]:
        """Rows for one stream that stops at the first it refuses, so a key may have many.

        Returns none unless `least` such rows are next. Nothing else goes out until `end_batch`.
        """
        if self._batch_chains is not None or self._singles_owed or self.loaded < least:
            return []
        in_chains = (row for chain in self._ready for row in chain.loaded)
        upcoming = list(islice(itertools.chain(in_chains, self._queue), least))
        if len(upcoming) < least or (stream := route(upcoming[0].subject)) is None:
            return []
        gates, dead = self._gates, self._dead

        def fits(row: Row) -> bool:
            return route(row.subject) == stream and not (
                (gates and row.subject in gates) or (dead and self._is_behind_dead(row))
            )

        if not all(map(fits, upcoming)):
            return []
        self._batch_chains = []
        batch = self._batch_from_chains(fits, limit)
        queue, chains = self._queue, self._chains
        for row in list(takewhile(fits, islice(queue, limit - len(batch)))):
            queue.popleft()
            if chains and (chain := chains.get(row.key)) is not None:
                self._line_up(chain, row)
            else:
                batch.append(row)
        if not batch:
            self._batch_chains = None
        return batch

    # Outcomes come back.

    def settle(self, results: Results, now_s: float, now_ms: int) -> None:
        acked = [row for ack in results.acks for row in ack.rows]
        if results.batch:
            self.end_batch(results.batch, len(acked))
        else:
            for row in acked:
                self.acked(row)
        for row, cause in results.failed:
            self.failed(row, cause, now_s, now_ms)

    def acked(self, row: Row) -> None:
        """The broker has a row that `take` gave."""
        self.open -= 1
        self._unload(row)
        if self._streaks or self._gates:
            self._recovered(row)
        if row.key is not None:
            self._advance(self._chains[row.key])

    def end_batch(self, batch: list[Row], stored: int) -> None:
        """The broker has the first `stored` rows. The rest go singly, each to its own answer."""
        assert self._batch_chains is not None
        done = batch[:stored]
        self.open -= stored
        self.loaded -= stored
        self.loaded_bytes -= total_size(done)
        if self._streaks:
            for row in done:
                self._recovered(row)
        for row in reversed(batch[stored:]):
            if (chain := self._chains.get(row.key)) is not None:
                chain.loaded.insert(0, row)
            else:
                self._queue.appendleft(row)
        for chain in self._batch_chains:
            self._advance(chain)
        self._batch_chains = None
        self._singles_owed = len(batch) - stored

    def failed(self, row: Row, cause: Cause, now_s: float, now_ms: int) -> None:
        """A row that `take` gave was refused, or got no answer."""
        reason = cause.reason
        gate = self._gates.get(row.subject)
        if not reason.is_about_subject:
            self._open_gate(row.subject)
        elif gate is None:
            self._gates[row.subject] = _Gate(probe=row.id)
        elif not self._probes(gate, row):
            # It left before the gate shut. The probe alone bears the subject's failures.
            self._wait_at(gate, row)
            return
        most = self._policy.max_attempts
        spent = most is not None and reason.is_definite and row.refusals + 1 >= most
        if spent or reason is Reason.INVALID:
            self._kill(row, cause, now_ms)
            self._drop(row)
            return
        delay_s = self._retries.add(row, self._park(row), now_s)
        self.failures.append(Failure(row, cause, now_ms, now_ms + round(delay_s * 1000)))

    # Chains.

    def _enqueue(self, rows: list[Row], now_ms: int) -> None:
        check = self._is_sendable
        sendable = [r for r in rows if not (r.deliver_at_ms or r.problem) or check(r, now_ms)]
        self._queue += sendable
        self._load(sendable)

    def _is_sendable(self, row: Row, now_ms: int) -> bool:
        if row.deliver_at_ms and row.deliver_at_ms > now_ms and row.id not in self._streaks:
            heapq.heappush(self._delayed, (row.deliver_at_ms, row.id))
        elif row.problem is None:
            return True
        elif row.id in self._streaks:
            raise Stale("a waiting row was changed")
        else:
            self._kill(row, Cause(Reason.INVALID, row.problem), now_ms)
        return False

    def _reload(self, chain: _Chain, rows: list[Row]) -> None:
        assert chain.parked
        if any(row.key != chain.key or row.problem for row in rows):
            raise Stale("a waiting row was changed")
        del chain.parked[: len(rows)]
        chain.parked = chain.parked or None
        chain.loaded = rows
        self._load(rows)
        self._ready.append(chain)

    def _batch_from_chains(self, fits: Callable[[Row], bool], limit: int) -> list[Row]:
        assert self._batch_chains is not None
        batch: list[Row] = []
        while self._ready:
            chain = self._ready[0]
            part = list(takewhile(fits, islice(chain.loaded, limit - len(batch))))
            if not part:
                break
            self._ready.popleft()
            del chain.loaded[: len(part)]
            batch += part
            if chain.loaded or chain.parked:
                self._batch_chains.append(chain)
            else:
                del self._chains[chain.key]
        return sorted(batch, key=attrgetter("id"))

    def _line_up(self, chain: _Chain, row: Row) -> None:
        if chain.parked is None:
            chain.loaded.append(row)
        else:
            chain.parked.append(row.id)
            self._unload(row)

    def _advance(self, chain: _Chain) -> None:
        if chain.loaded:
            self._ready.append(chain)
        elif chain.parked:
            self._wanted.append(chain)
        else:
            del self._chains[chain.key]

    def _park(self, row: Row) -> _Chain | None:
        """Unload a row that has to wait, and block its chain behind it."""
        self._unload(row)
        if row.key is None:
            return None
        chain = self._chains[row.key]
        for later in chain.loaded:
            self._unload(later)
        ids = array("q", [row.id, *(later.id for later in chain.loaded)])
        chain.parked = ids + chain.parked if chain.parked else ids
        chain.loaded = []
        self._blocked_keys += 1
        return chain

    def _unblock(self, id_: int, chain: _Chain | None) -> None:
        if chain is None:
            self._wanted_ids.append(id_)
        else:
            self._blocked_keys -= 1
            self._wanted.append(chain)

    def _load(self, rows: list[Row]) -> None:
        self.loaded += len(rows)
        self.loaded_bytes += total_size(rows)

    def _unload(self, row: Row) -> None:
        self.loaded -= 1
        self.loaded_bytes -= row.size

    def _passes(self, row: Row) -> bool:
        """Whether the row at the head of its chain may go. If not, put it where it waits."""
        if self._is_behind_dead(row):
            self._drop(row)
            return False
        gate = self._gates.get(row.subject)
        if gate is None or self._probes(gate, row):
            return True
        self._wait_at(gate, row)
        return False

    # Dead rows. Only an operator frees their keys, and the pipeline then starts a new schedule.

    def _kill(self, row: Row, cause: Cause, now_ms: int) -> None:
        self.open -= 1
        self.failures.append(Failure(row, cause, now_ms, None))
        if row.key is not None and self._policy.dead_holds_key:
            self._dead[row.key] = min(row.id, self._dead.get(row.key, row.id))

    def _is_behind_dead(self, row: Row) -> bool:
        return row.key is not None and self._dead.get(row.key, row.id) < row.id

    def _drop(self, row: Row) -> None:
        self._unload(row)
        self._streaks.pop(row.id, None)
        gate = self._gates.get(row.subject)
        if gate is not None and gate.probe == row.id:
            gate.probe = None
            self._unprobed.add(row.subject)
        if row.key is not None:
            self._advance(self._chains[row.key])

    # Gates.

    def _recovered(self, row: Row) -> None:
        self._retries.succeeded(row.id)
        self._open_gate(row.subject)

    def _probes(self, gate: _Gate, row: Row) -> bool:
        """Whether the row is the gate's probe. It becomes so where there is none."""
        if gate.probe is None:
            gate.probe = row.id
            self._unprobed.discard(row.subject)
        return gate.probe == row.id

    def _wait_at(self, gate: _Gate, row: Row) -> None:
        if (chain := self._park(row)) is not None:
            gate.chains.append(chain)
        else:
            heapq.heappush(gate.ids, row.id)

    def _appoint_probes(self) -> None:
        for subject in list(self._unprobed):
            gate = self._gates[subject]
            if gate.ids:
                self._unblock(heapq.heappop(gate.ids), None)
            elif gate.chains:
                self._unblock(0, gate.chains.popleft())
            else:
                self._open_gate(subject)

    def _open_gate(self, subject: str) -> None:
        if (gate := self._gates.pop(subject, None)) is not None:
            self._unprobed.discard(subject)
            self._wanted_ids += sorted(gate.ids)
            self._wanted += gate.chains
            self._blocked_keys -= len(gate.chains)
