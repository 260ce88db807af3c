"""What the databases of one daemon share."""

import asyncio
import math
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from relay.broker.connection import Broker, Connector
from relay.counters import Counters
from relay.daemon.settings import Settings
from relay.daemon.slots import Slots
from relay.features import FEATURES, holds_of, in_use
from relay.files.identity import Identity
from relay.jobs import Signal
from relay.pipeline.budget import Budget
from relay.pipeline.feature import Feature
from relay.sources.store import Stores
from relay.status.history import Viewers

# More would only make each other's pages and batches smaller.
_BACKLOGS_AT_ONCE = 4
# More would take so long over their first checks that all began their upkeep, and none sent.
_STARTING_AT_ONCE = 16
_THREADS = 4
# More only fight for the interpreter.
_OPENING_THREADS = 2


class Shared:
    def __init__(self, settings: Settings, viewers: Callable[[], Viewers]) -> None:
        self.settings, self.viewers = settings, viewers
        self.counters = Counters()
        self.connector = Connector(settings.broker, settings.publishing, self.counters)
        self.features = [make() for make in FEATURES]
        self.features_for = cache(self._features_for)
        self.budget = Budget() if isinstance(settings.store, Stores) else None
        self.backlogs = Slots(_BACKLOGS_AT_ONCE)
        #: Held from before a database's probe until it may send, or to the end of a brief visit.
        self.starts = Slots(_STARTING_AT_ONCE)
        #: Opening has its own, so that thousands of probes hold up no open database.
        self.pool = ThreadPoolExecutor(_THREADS, "databases")
        self.opening = ThreadPoolExecutor(_OPENING_THREADS, "opening")
        #: For the fast path's syncs. It may hold a write lock, so it must never wait for a thread.
        self.syncing = ThreadPoolExecutor(2 * _STARTING_AT_ONCE, "syncing")
        #: Spreads over many turns of the loop the probes that nobody is waiting for.
        self.unhurried = asyncio.Lock()
        self.no_fast_path_until_s = -math.inf
        #: Fires when a database changes its state, or an open one has a commit.
        self.changed = Signal()
        #: The files that are open. One that is renamed must be closed under its old name first.
        self.open_files: dict[Identity, object] = {}
        #: By identity, the first database that was seen with it.
        self.identities: dict[str, Path] = {}

    def _features_for(
        self, parts: frozenset[str]
    ) -> tuple[list[Feature], Mapping[str, str], set[str | None]]:
        """Those of a database with these parts of the schema, their holds, and the other parts."""
        used = in_use(parts, self.features)
        return used, holds_of(used), {each.part for each in self.features if each not in used}

    def close(self) -> None:
        self.opening.shutdown()
        self.pool.shutdown()
        self.syncing.shutdown()

    @property
    def broker(self) -> Broker | None:
        return latest if isinstance(latest := self.connector.latest, Broker) else None
