"""A limit on how many databases do something at once."""

import asyncio
from collections import OrderedDict


class Gate:
    """A semaphore with two lines, in which those that are urgent go first."""

    def __init__(self, places: int) -> None:
        self.places = self.free = places
        self.urgent: OrderedDict[object, asyncio.Future[bool]] = OrderedDict()
        self.others: OrderedDict[object, asyncio.Future[bool]] = OrderedDict()
        #: How many of those inside are on their way out.
        self.leaving = 0
        self._passed = 0

    @property
    def waiting(self) -> int:
        return len(self.urgent) + len(self.others)

    async def enter(self, who: object, *, urgent: bool) -> bool:
        """False if it was sent away. Otherwise it must `leave`."""
        if self.free:
            self.free -= 1
            return True
        line = self.urgent if urgent else self.others
        line[who] = asyncio.get_running_loop().create_future()
        return await line[who]

    def leave(self) -> None:
        # Every fourth place goes to the others, so that they never starve.
        self._passed += 1
        lines = (self.urgent, self.others) if self._passed % 4 else (self.others, self.urgent)
        for line in lines:
            while line:
                if not (admitted := line.popitem(last=False)[1]).done():
                    admitted.set_result(True)
                    return
        self.free += 1

    def hurry(self, who: object) -> None:
        if who in self.others:
            self.urgent[who] = self.others.pop(who)

    def send_away(self, who: object) -> None:
        for line in self.urgent, self.others:
            if (admitted := line.pop(who, None)) and not admitted.done():
                admitted.set_result(False)
