import asyncio
from contextlib import suppress

import pytest

from relay.jobs import alongside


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
