import asyncio
from contextlib import suppress
from types import SimpleNamespace

import pytest

from relay.jobs import about, alongside


@pytest.mark.parametrize("fails", [False, True])
def test_task_that_swallows_its_cancellation_still_ends_with_the_block(monkeypatch, fails):
    monkeypatch.setattr("relay.jobs._CANCEL_AGAIN_S", 0.01)
    swallowed = []

    async def stubborn():
        for _ in range(2):
            with suppress(asyncio.CancelledError):
                await asyncio.Event().wait()
            swallowed.append(1)

    async def block():
        with suppress(KeyError):
            async with alongside(stubborn()):
                await asyncio.sleep(0)
                if fails:
                    raise KeyError

    async def main():
        done, _ = await asyncio.wait([asyncio.create_task(block())], timeout=30)
        assert done

    asyncio.run(main())
    assert len(swallowed) == 2


def test_routine_waits_that_begin_apart_end_together(monkeypatch):
    def end_of(began_s, wait_s):
        monkeypatch.setattr("relay.jobs.time", SimpleNamespace(monotonic=lambda: began_s))
        return began_s + about(wait_s)

    # A timer of uvloop's may end just before its second.
    assert {end_of(began_s, 1) for began_s in (9.999, 10.0, 10.25)} == {11}
    assert end_of(10.25, 0.25) == 10.5


def test_work_that_is_wanted_while_it_runs_is_done_once_more():
    began, go_on, passes = asyncio.Event(), asyncio.Event(), []

    async def work():
        passes.append(len(passes))
        began.set()
        await go_on.wait()
        if len(passes) == 2:
            raise KeyError

    async def main():
        async with alongside() as tasks:
            want = tasks.on_demand(work)
            want(), want()
            await began.wait()
            want(), want()
            go_on.set()
            await asyncio.Event().wait()

    with pytest.raises(KeyError):
        asyncio.run(main())
    assert passes == [0, 1]
