"""How far the ledger has read the broker's events, and where to go back to.

An event that names no delivery is another database's, or has come before its row was marked. The
two look alike, so both are passed over. If a delivery is later given a sequence at or below the
highest one passed, the events are read again from before the first that could be its own.
"""

from typing import NamedTuple

_MOST_MARKS = 1024


class Position(NamedTuple):
    events_seq: int
    passed_seq: int

    def may_have_missed(self, placed_seq: int | None) -> bool:
        return placed_seq is not None and placed_seq <= self.passed_seq


START = Position(0, 0)


class Trail:
    """The position, and a bounded number of earlier ones."""

    def __init__(self, position: Position) -> None:
        self.position = position
        self._marks: list[Position] = []

    def advance(self, position: Position) -> None:
        if position.passed_seq > self.position.passed_seq:
            if len(self._marks) == _MOST_MARKS:
                # Going back is seldom far, so the older half is the one to thin.
                del self._marks[1 : _MOST_MARKS // 2 : 2]
            self._marks.append(self.position)
        self.position = position

    def go_back(self, placed_seq: int) -> None:
        """Move to the latest position that has passed no event for that sequence."""
        while self.position.may_have_missed(placed_seq):
            self.position = self._marks.pop() if self._marks else START
