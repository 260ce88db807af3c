"""Making commits survive a power cut, before their rows are sent.

A sync covers every write that came before its start. So one can begin when the application writes,
and run beside the application's own: it counts if the commit then shows with no further write.
"""

import asyncio
import os

from relay.errors import DatabaseError
from relay.files.access import sync_files

# An application's other commits, which have no row to send, must not each cost a sync.
_AHEAD_FOR_EACH_NEEDED = 3


class WalSync:
    """A state of the database is named by its data versions."""

    def __init__(self, wal: str) -> None:
        self._wal = wal
        # A new WAL's name may not be on the disk yet either.
        self._paths = [wal, os.path.dirname(wal)]
        self._latest: asyncio.Future[None] | None = None
        #: The state that the latest sync covers, if that is known.
        self._covered: list[int] | None = None
        self._is_ahead = False
        self._ahead_left = 0
        # The system reports a failed write to one sync, and later ones succeed without it.
        self._error: DatabaseError | None = None

    async def through(self, versions: list[int]) -> None:
        """Return when the present state is on the disk."""
        self._ahead_left = _AHEAD_FOR_EACH_NEEDED
        if versions != self._covered:
            # The checkpoint that emptied a WAL has synced its commits.
            if not os.stat(self._wal).st_size:
                return
            self._begin(versions)
        assert self._latest is not None
        await asyncio.shield(self._latest)
        if self._error:
            raise self._error

    def written(self, *, may_begin: bool) -> None:
        """It must hear of every write, if any may begin a sync."""
        self._is_ahead = False
        if may_begin and self._ahead_left:
            self._ahead_left -= 1
            self._begin(None)

    def committed(self, versions: list[int]) -> None:
        """That state has shown, and `written` has been told of all its writes."""
        if self._is_ahead:
            self._covered, self._is_ahead = versions, False

    def _begin(self, versions: list[int] | None) -> None:
        self._latest = asyncio.get_running_loop().run_in_executor(None, self._sync)
        self._covered, self._is_ahead = versions, versions is None

    def _sync(self) -> None:
        try:
            sync_files(*self._paths)
        except DatabaseError as error:
            self._error = error
        self._paths = [self._wal]
