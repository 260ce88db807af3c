"""Pipelines that share a process."""

from types import SimpleNamespace

from relay.pipeline.budget import Budget, Share


def member(budget, loaded, woken=None):
    lines = SimpleNamespace(loaded=loaded, loaded_bytes=0)
    recorder = SimpleNamespace(room=16_384, unrecorded=0)
    share = Share(budget, lines, recorder, lambda: woken.append(share))
    return share


def test_backlogs_take_turns_in_the_order_that_they_asked():
    budget, woken = Budget(), []
    first, second, third = (member(budget, 5000, woken) for _ in range(3))
    assert first.room(0) > 0
    first.sent(4000)
    assert second.room(0) == third.room(0) == 0
    first.sent(0)
    assert woken == [second, third]
    assert second.room(0) > 0
    second.sent(4000)
    assert first.room(0) == 0


def test_trickle_never_waits_and_makes_the_steps_of_a_backlog_small():
    budget = Budget()
    backlog, trickle = member(budget, 5000), member(budget, 1)
    assert (backlog.room(0), backlog.page()[0]) == (16_384, 512)
    backlog.sent(4000)
    assert trickle.room(0) > 0
    assert (backlog.room(0), backlog.page()[0]) == (200, 64)


def test_memory_is_divided_among_the_backlogs():
    budget = Budget()
    shares = [member(budget, 1000) for _ in range(100)]
    assert shares[0].page()
    for share in shares:
        share.room(0)
    assert shares[0].page() is None
    for share in shares[1:]:
        share.close()
    assert shares[0].page()
