"""A key is held past its lowest id, whether or not it has been sorted into its bucket."""

import random
from types import SimpleNamespace

from relay.pipeline.blocked_keys import BlockedKeys


def test_it_agrees_with_a_dict():
    chance, blocked, lowest = random.Random(1), BlockedKeys(), {}

    def draw():
        return b"key-%d" % chance.randrange(20_000), chance.randrange(-100, 100)

    for _ in range(20):
        for _ in range(chance.randrange(100)):
            rows = [draw() for _ in range(chance.randrange(30))]
            blocked.update(rows)
            for key, id_ in rows:
                lowest[key] = min(id_, lowest.get(key, id_))
        for key, id_ in [draw() for _ in range(50)]:
            assert blocked.holds(SimpleNamespace(key=key, id=id_)) == (lowest.get(key, id_) < id_)
    while blocked.sort_some():
        pass
    assert blocked.count == len(lowest)
