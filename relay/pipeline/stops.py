"""Keys whose rows are not to be sent past some id, at 16 bytes a key."""

from struct import Struct

from relay.outbox.row import Row

_NUMBER = Struct("q")
_BUCKETS = 8192


class Stops:
    """A key is known by its 64-bit hash. Two that shared one would be held together, in order."""

    def __init__(self) -> None:
        #: Each is a run of (hash, id).
        self._buckets: dict[int, bytearray] = {}
        self.count = 0

    def add(self, key: bytes, id_: int) -> None:
        digest = hash(key)
        bucket = self._buckets.setdefault(digest % _BUCKETS, bytearray())
        if (at := bucket.find(_NUMBER.pack(digest))) < 0:
            bucket += _NUMBER.pack(digest) + _NUMBER.pack(id_)
            self.count += 1
        elif id_ < _NUMBER.unpack_from(bucket, at + _NUMBER.size)[0]:
            _NUMBER.pack_into(bucket, at + _NUMBER.size, id_)

    def holds(self, row: Row) -> bool:
        if row.key is None or not (
            bucket := self._buckets.get((digest := hash(row.key)) % _BUCKETS)
        ):
            return False
        at = bucket.find(_NUMBER.pack(digest))
        return at >= 0 and _NUMBER.unpack_from(bucket, at + _NUMBER.size)[0] < row.id
