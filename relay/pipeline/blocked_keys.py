"""Keys whose rows are not to be sent past some id, at 16 bytes a key."""

from array import array
from collections import defaultdict, deque
from collections.abc import Iterable
from itertools import islice
from operator import itemgetter
from struct import Struct

from relay.outbox.row import Row

_NUMBER, _ENTRY = Struct("q"), Struct("qq")
_BUCKETS = 8192
_RUN_ROWS = 16_384
# A search of them all takes a few milliseconds.
_MOST_UNSORTED_RUNS = 64


class BlockedKeys:
    """A key is known by its 64-bit hash. Two that shared one would be held together, in order.

    To sort a key into its bucket takes longer than to read it. So many keys at once are first kept
    as they came, and the rows behind them need not wait for the sorting.
    """

    def __init__(self) -> None:
        #: Each is a series of (hash, id).
        self._buckets: defaultdict[int, bytearray] = defaultdict(bytearray)
        #: Each has some hashes, and their ids.
        self._unsorted: deque[tuple[bytes, array[int]]] = deque()
        #: Of those that are sorted.
        self.count = 0

    def __bool__(self) -> bool:
        return bool(self.count or self._unsorted)

    def add(self, key: bytes | None, id_: int) -> None:
        if key:
            self._sort_in([(hash(key), id_)])

    def update(self, rows: Iterable[tuple[bytes, int]]) -> None:
        """Each is a key, and the id past which it is blocked."""
        rows = iter(rows)
        while run := sorted(islice(rows, _RUN_ROWS), key=itemgetter(1), reverse=True):
            self.add_all(dict(run))

    def add_all(self, ids: dict[bytes, int]) -> None:
        ids.pop(b"", None)
        hashes = array("q", list(map(hash, ids))).tobytes()
        self._unsorted.append((hashes, array("q", list(ids.values()))))
        if len(self._unsorted) > _MOST_UNSORTED_RUNS:
            self.sort_some()

    def sort_some(self) -> bool:
        """Says whether there was any to sort."""
        if not self._unsorted:
            return False
        hashes, ids = self._unsorted.popleft()
        self._sort_in(zip(array("q", hashes), ids, strict=True))
        return True

    def holds(self, row: Row) -> bool:
        if row.key is None:
            return False
        packed = _NUMBER.pack(digest := hash(row.key))
        # Each search of the unsorted keys pays towards the end of them.
        if self.sort_some():
            for hashes, ids in self._unsorted:
                if (at := hashes.find(packed)) >= 0 and ids[at // _NUMBER.size] < row.id:
                    return True
        at = (bucket := self._buckets.get(digest % _BUCKETS, b"")).find(packed)
        return at >= 0 and _ENTRY.unpack_from(bucket, at)[1] < row.id

    def _sort_in(self, entries: Iterable[tuple[int, int]]) -> None:
        for digest, id_ in entries:
            bucket = self._buckets[digest % _BUCKETS]
            if (at := bucket.find(_NUMBER.pack(digest))) < 0:
                bucket += _ENTRY.pack(digest, id_)
                self.count += 1
            elif id_ < _ENTRY.unpack_from(bucket, at)[1]:
                _ENTRY.pack_into(bucket, at, digest, id_)
