"""How a command works on its one database, or on each of many.

A command writes its work for one database, and `visit` does it for all. One of many that fails is
left out from then on, and the command names it and exits 1 when the rest are done.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypeVar

import apsw

from relay.cli.command import emit, is_dry_run
from relay.cli.output import progress, say
from relay.errors import NotFound, RelayError
from relay.files.access import check_access
from relay.files.patience import ONE_AFTER_ANOTHER_MS, waiting_at_most
from relay.outbox.source import Outbox
from relay.sources.store import Store, Stores
from relay.sqlite.steps import Bar
from relay.status.failures import FAILURES, explain
from relay.text import counted

T = TypeVar("T")

#: How many databases a command names for people. JSON has them all.
_MOST_NAMED = 50


class Databases:
    def __init__(self, store: Store | Stores, *, may_be_none: bool = False) -> None:
        self._store = store
        self.are_many = isinstance(store, Stores)
        #: By name. The one database of --db has an empty name.
        self.paths: dict[str, Path] = {}
        #: By path, the name and what went wrong.
        self._errors: dict[Path, tuple[str, str]] = {}
        if isinstance(store, Store):
            self.paths[""] = store.db
            return
        found = store.globs.scan()
        found.require_within_limit()
        self.paths |= found.databases
        self._errors |= {each.path: (each.name, each.cause) for each in found.faults()}
        if not (self.paths or self._errors or may_be_none):
            patterns = " or ".join(store.globs.patterns)
            raise NotFound(f"no file matches {patterns}; check the pattern")

    def visit(
        self, doing: str, work: Callable[[str, Store], T], among: Iterable[str] | None = None
    ) -> dict[str, T]:
        """By name, what the work returned for each database where it did not fail."""
        names = list(self.paths if among is None else among)
        if isinstance(self._store, Store):
            return {name: work(name, self._store) for name in names}
        results = {}
        with waiting_at_most(ONE_AFTER_ANOTHER_MS), progress(doing, len(names)) as advance:
            for name in names:
                path = self.paths[name]
                try:
                    # It may have been deleted since the scan, and must not be made again.
                    check_access(path, writable=False)
                    results[name] = work(name, self._store.at(path))
                except FAILURES as error:
                    self._errors[path] = name, explain(error)
                advance(1)
        return results

    def connect(
        self,
        doing: str,
        work: Callable[[str, apsw.Connection, list[Outbox]], T],
        among: Iterable[str] | None = None,
        *,
        to_write: bool = False,
    ) -> dict[str, T]:
        """Like `visit`, for work that needs a connection and the sources."""

        def connected(name: str, store: Store) -> T:
            with store.connect(to_write=to_write) as (conn, sources):
                return work(name, conn, sources)

        return self.visit(doing, connected, among)

    @property
    def prepares_first(self) -> bool:
        """Whether to read with `to_write`. Of many, only those that will change are prepared."""
        return not is_dry_run() and not self.are_many

    def progress(self, doing: str, expected: int | None = None) -> Bar:
        """For the work within one database. Of many, the bar counts the databases."""
        return nullcontext(lambda _: None) if self.are_many else progress(doing, expected)

    def within(self, count: int) -> str:
        """The end of a sentence, such as " in 3 databases"."""
        return f" in {counted(count, 'database')}" if self.are_many else ""

    def report(
        self,
        total: Mapping[str, Any],
        for_people: str | Callable[[], None],
        each: Mapping[str, Mapping[str, Any]],
    ) -> None:
        """Print the result, and raise if a database failed. `each` has those in trouble first."""
        listed = [
            *({"name": n, "db": str(path), "error": why} for path, (n, why) in self.failed()),
            *(
                {"name": name, "db": str(self.paths[name]), "error": None, **result}
                for name, result in each.items()
                if self.paths[name] not in self._errors
            ),
        ]

        def tell(_: object) -> None:
            self.name_failures(say)
            say(for_people) if isinstance(for_people, str) else for_people()

        emit({**total, "databases": listed} if self.are_many else total, tell)
        self.raise_for_failures()

    def name_failures(self, write: Callable[[str], None]) -> None:
        for path, (name, cause) in self.failed()[:_MOST_NAMED]:
            write(f"{name or path}: {cause}")
        if (more := len(self._errors) - _MOST_NAMED) > 0:
            write(f"{more:,} more failed; `relay status --json` lists every database.")
        if self._errors:
            write("")

    @property
    def failures(self) -> int:
        return len(self._errors)

    def raise_for_failures(self) -> None:
        if self._errors:
            count = len({*self.paths.values(), *self._errors})
            rest = "; the rest are done" * (self.failures < count)
            raise RelayError(f"cannot use {self.failures:,} of {counted(count, 'database')}{rest}")

    def failed(self) -> list[tuple[Path, tuple[str, str]]]:
        """Each path, with its name and what went wrong."""
        return sorted(self._errors.items(), key=lambda error: error[1])


def print_worst(names: Sequence[str], tell_of: Callable[[str], None], spaced: bool = True) -> None:
    """A paragraph, or else a line, for each of the first databases in trouble."""
    for number, name in enumerate(names[:_MOST_NAMED]):
        if spaced and number:
            say()
        tell_of(name)
    if (more := len(names) - _MOST_NAMED) > 0:
        say(f"{more:,} more are in trouble; --json lists every database.")
    if names:
        say()
