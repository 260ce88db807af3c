"""The rows that are open, each in line behind the earlier rows of its key. It has no I/O.

Rows arrive in one queue. A key that has a row in flight or in trouble gets a chain, and its later
rows line up there. For every key, the rows in flight come before those loaded in its chain, those
before the ones parked there, and those before its rows in the queue. A parked row is only an id.
"""

import itertools
from array import array
from collections import deque
from collections.abc import Callable, Container, Iterator
from itertools import islice, takewhile
from operator import attrgetter

from msgspec import Struct

from relay.broker.publisher import Fits
from relay.outbox.row import Row, total_size
from relay.pipeline.reader import Stale

#: For some ids, the first one or more of their rows.
Fetch = Callable[[list[int]], list[Row]]
#: A parked row's id, and the chain that it blocks if it has a key.
Waiter = tuple[int, "Chain | None"]


class Chain(Struct, gc=False):
    """At any time one of: in flight, ready, wanted, or blocked by a parked row."""

    key: bytes
    #: The id of its first row.
    head: int
    loaded: list[Row] = []  # msgspec gives each instance its own
    parked: "array[int] | None" = None
    #: Rows of other keys that wait for it. None may while its first row has no stream.
    followers: list[Waiter] | None = None
    has_stream: bool = True


class KeyQueues:
    def __init__(self) -> None:
        self._queue: deque[Row] = deque()
        self._chains: dict[bytes | None, Chain] = {}
        self._ready: deque[Chain] = deque()
        self._wanted: deque[Chain] = deque()
        self._wanted_ids: deque[int] = deque()
        self._batch_chains: list[Chain] = []
        #: Keys whose whole chain went into the batch. Their rows in the queue may join it.
        self._emptied: set[bytes] = set()
        self.blocked_keys = 0
        #: Rows in memory, those in flight included, and their size.
        self.loaded = 0
        self.loaded_bytes = 0

    @property
    def wants_rows(self) -> bool:
        return bool(self._wanted or self._wanted_ids)

    def add(self, rows: list[Row]) -> None:
        self._queue += rows
        self._load(rows)

    def heads(self) -> Iterator[Row]:
        """Rows that are first in their key. Each stays so until `finish` or `park`."""
        queue, chains, ready = self._queue, self._chains, self._ready
        while ready or queue:
            if ready:
                row = ready.popleft().loaded.pop(0)
            elif (key := (row := queue.popleft()).key) is not None:
                if (chain := chains.get(key)) is not None:
                    self._line_up(chain, row)
                    continue
                chains[key] = Chain(key, row.id)
            if row.after is None or not self._follow(row):
                yield row

    def upcoming(self, count: int) -> list[Row]:
        in_chains = (row for chain in self._ready for row in chain.loaded)
        return list(islice(itertools.chain(in_chains, self._queue), count))

    def may_batch(self, row: Row) -> bool:
        """A row that waits for another key is safe in a batch only if the queue orders both."""
        return row.after not in self._chains and row.key not in self._chains

    def take_batch(self, fits: Fits, limit: int) -> list[Row]:
        """The next rows, with any number of a key. Take nothing else until `end_batch`."""
        batch = self._batch_from_chains(fits, limit)
        queue, chains = self._queue, self._chains
        run = _fitting(fits, list(islice(queue, limit - len(batch))))
        for _ in run:
            queue.popleft()
        if not chains:
            return batch + run
        for row in run:
            if (chain := chains.get(row.key)) is not None:
                self._line_up(chain, row)
            else:
                batch.append(row)
        return batch

    def end_batch(self, batch: list[Row], stored: int, size: int) -> None:
        """The first so many rows, of that size together, are finished. The rest go back in line."""
        self.loaded -= stored
        self.loaded_bytes -= size
        for row in reversed(batch[stored:]):
            if row.key in self._emptied and row.key not in self._chains:
                self._chains[row.key] = Chain(row.key, row.id)
                self._batch_chains.append(self._chains[row.key])
            if (chain := self._chains.get(row.key)) is not None:
                chain.loaded.insert(0, row)
            else:
                self._queue.appendleft(row)
        for chain in self._batch_chains:
            self._advance(chain)
        self._batch_chains, self._emptied = [], set()

    def finish(self, row: Row) -> None:
        """Forget a row that `heads` gave."""
        self.loaded -= 1
        self.loaded_bytes -= row.size
        if row.key is not None:
            self._advance(self._chains[row.key])

    def park(self, row: Row, *, has_stream: bool = True) -> Waiter:
        """Unload a row that `heads` gave, and block its chain behind it."""
        self._unload(row)
        if row.key is None:
            return row.id, None
        chain = self._chains[row.key]
        for later in chain.loaded:
            self._unload(later)
        ids = array("q", [row.id, *(later.id for later in chain.loaded)])
        chain.parked = ids + chain.parked if chain.parked else ids
        chain.loaded, chain.has_stream = [], has_stream
        self.blocked_keys += 1
        if not has_stream:
            self._release_followers(chain, None)
        return row.id, chain

    def want(self, waiter: Waiter) -> None:
        id_, chain = waiter
        if chain is None:
            self._wanted_ids.append(id_)
        else:
            self.blocked_keys -= 1
            self._wanted.append(chain)

    def recall(self, fetch: Fetch, limit: int, failing: Container[int]) -> list[Row]:
        """Load up to `limit` of the wanted rows. Returns those that have no chain to go to."""
        ids: list[int] = []
        shares = []
        for chain in self._wanted:
            if len(ids) == limit:
                break
            assert chain.parked
            # Behind a row that may well fail again, nothing else is worth loading.
            share = chain.parked[: 1 if chain.parked[0] in failing else limit - len(ids)]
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
        return loose

    def _reload(self, chain: Chain, rows: list[Row]) -> None:
        assert chain.parked
        if any(row.key != chain.key or row.problem for row in rows):
            raise Stale("a waiting row was changed")
        del chain.parked[: len(rows)]
        chain.parked = chain.parked or None
        chain.loaded = rows
        self._load(rows)
        self._ready.append(chain)

    def _batch_from_chains(self, fits: Fits, limit: int) -> list[Row]:
        batch: list[Row] = []
        while self._ready:
            chain = self._ready[0]
            part = _fitting(fits, chain.loaded[: limit - len(batch)])
            if not part:
                break
            self._ready.popleft()
            del chain.loaded[: len(part)]
            batch += part
            if chain.loaded or chain.parked or chain.followers:
                self._batch_chains.append(chain)
            else:
                self._emptied.add(self._chains.pop(chain.key).key)
        return sorted(batch, key=attrgetter("id"))

    def _line_up(self, chain: Chain, row: Row) -> None:
        if chain.parked is None:
            chain.loaded.append(row)
        else:
            chain.parked.append(row.id)
            self._unload(row)

    def _advance(self, chain: Chain) -> None:
        head = None
        if chain.loaded:
            chain.head = head = chain.loaded[0].id
            self._ready.append(chain)
        elif chain.parked:
            chain.head = head = chain.parked[0]
            self._wanted.append(chain)
        else:
            del self._chains[chain.key]
        chain.has_stream = True
        if chain.followers:
            self._release_followers(chain, head)

    def _follow(self, row: Row) -> bool:
        """Park the row if an earlier one of the key that it waits for is open."""
        chain = self._chains.get(row.after)
        if chain is None or chain.head >= row.id or not chain.has_stream:
            return False
        chain.followers = [*(chain.followers or ()), self.park(row)]
        return True

    def _release_followers(self, chain: Chain, below: int | None) -> None:
        waiters, chain.followers = chain.followers or [], []
        for waiter in waiters:
            if below is None or waiter[0] < below:
                self.want(waiter)
            else:
                chain.followers.append(waiter)

    def _load(self, rows: list[Row]) -> None:
        self.loaded += len(rows)
        self.loaded_bytes += total_size(rows)

    def _unload(self, row: Row) -> None:
        self.loaded -= 1
        self.loaded_bytes -= row.size


def _fitting(fits: Fits, rows: list[Row]) -> list[Row]:
    """The longest start of the rows that fits."""
    if not rows or fits(rows):
        return rows
    return list(takewhile(lambda row: fits([row]), rows))
