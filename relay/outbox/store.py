"""The files and tables that one relay serves."""

from dataclasses import dataclass
from pathlib import Path

import apsw

from relay.db.files import beside, open_outbox
from relay.db.lock import ActiveLock
from relay.outbox.own import OwnTable
from relay.outbox.source import Source


@dataclass(frozen=True)
class Store:
    db: Path

    @property
    def home(self) -> Path:
        """The file that has the relay's tables: the only one that it writes."""
        return self.db

    @property
    def databases(self) -> list[Path]:
        return [self.db]

    @property
    def open_files(self) -> list[Path]:
        """The files that must stay in place while the relay is active."""
        wals = [beside(path, "-wal") for path in self.databases]
        return [*self.databases, *wals, self.lock().path]

    def lock(self) -> ActiveLock:
        return ActiveLock(self.home)

    def prepare(self) -> None:
        """Raise if the relay cannot serve these files."""
        self.open().close()

    def open(self) -> apsw.Connection:
        return open_outbox(self.db)

    def sources(self, conn: apsw.Connection, own: OwnTable) -> list[Source]:
        return [own]
