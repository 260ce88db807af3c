"""How far the ledger has read the broker's events, and where to go back to.

An event that names no delivery is another database's, or has come before its row was marked. The
two look alike, so both are passed over. If a delivery is later given a sequence at or below the
highest one passed, the events are read again from before the first that could be its own.
"""

from typing import NamedTuple

_MOST_MARKS = 1024


class Cursor(NamedTuple):
    events_seq: int
    passed_seq: int

    def may_have_missed(self, placed_seq: int | None) -> bool:
        return placed_seq is not None and placed_seq <= self.passed_seq


START = Cursor(0, 0)


class Trail:
    """The cursor, and a bounded number of earlier ones."""

    def __init__(self, cursor: Cursor) -> None:
        self.cursor = cursor
        self._marks: list[Cursor] = []

    def advance(self, cursor: Cursor) -> None:
        if cursor.passed_seq > self.cursor.passed_seq:
            if len(self._marks) == _MOST_MARKS:
                # Going back is seldom far, so the older half is the one to thin.
                del self._marks[1 : _MOST_MARKS // 2 : 2]
            self._marks.append(self.cursor)
        self.cursor = cursor

    def go_back(self, placed_seq: int) -> None:
        """Move to the latest cursor that has passed no event for that sequence."""
        while self.cursor.may_have_missed(placed_seq):
            self.cursor = self._marks.pop() if self._marks else START
