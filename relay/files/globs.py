"""Patterns such as `tenants/*.db`, and the databases that they name.

A database's name is what the wildcards matched: in each part of the path from its first wildcard to
its last, with `/` between the parts. As in a shell, a wildcard does not match a leading dot.
"""

import fnmatch
import glob
import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType

from relay.errors import ConfigError, InvalidArgument
from relay.files import stranded
from relay.files.lock import LOCK_SUFFIX

MOST_DATABASES = 20_000
#: Percent-encoded, it still leaves room in a subject.
MOST_NAME_BYTES = 255

_COMPANIONS = (
    "-wal",
    "-shm",
    "-journal",
    LOCK_SUFFIX,
    "-relay.status",
    "-relay.secret",
    "-relay.followed",
    stranded.SUFFIX,
)
# `[*]`, `[?]` and `[[]` are how a glob spells those characters themselves.
_TOKEN = re.compile(r"\[(?P<escaped>[*?[])\]|(?P<wild>[*?]|\[!?+\]?+[^\]]*\])|.", re.DOTALL)


class _Part:
    """What lies between two slashes."""

    def __init__(self, text: str) -> None:
        tokens = list(_TOKEN.finditer(text))
        wild = [n for n, token in enumerate(tokens) if token["wild"]]
        #: None if it has a wildcard.
        self.literal = None if wild else "".join(t["escaped"] or t[0] for t in tokens)
        self._matched = slice(wild[0], wild[-1] + 1 - len(tokens) or None) if wild else slice(0)
        visible = "" if text.startswith(".") else r"(?!\.)"
        self.matches = re.compile(visible + fnmatch.translate(text)).match

    def named(self, name: str | None, entry: str) -> str | None:
        """The name so far, with what this part adds to it."""
        if self.literal is not None:
            return name
        return entry[self._matched] if name is None else f"{name}/{entry[self._matched]}"


class Glob:
    def __init__(self, pattern: str) -> None:
        if "**" in pattern:
            raise InvalidArgument(
                f"{pattern} has **, which is not supported; write one * for each level of folders"
            )
        if pattern.endswith("/") or "\0" in pattern:
            raise InvalidArgument(f"{pattern} names no file; write one such as 'tenants/*/app.db'")
        #: Absolute, so that it means the same in any folder.
        self.pattern = absolute(pattern, Path.cwd())
        parts = [_Part(text) for text in self.pattern.split("/") if text]
        first = next((n for n, part in enumerate(parts) if part.literal is None), None)
        if first is None:
            raise InvalidArgument(
                f"{pattern} has no wildcard; put a pattern in quotes, as in 'tenants/*.db',"
                " or give one file with --db"
            )
        #: The deepest folder that has all the matches.
        self.root = Path("/", *(part.literal or "" for part in parts[:first]))
        self._parts = parts[first:]

    def name_of(self, path: Path) -> str | None:
        entries = self._entries(path)
        if entries is None or len(entries) != len(self._parts) or path.name.endswith(_COMPANIONS):
            return None
        name = None
        for part, entry in zip(self._parts, entries, strict=True):
            name = part.named(name, entry)
        return name

    def leads_through(self, folder: Path) -> bool:
        entries = self._entries(folder)
        is_above = self.root.is_relative_to(folder)
        return is_above or (entries is not None and len(entries) < len(self._parts))

    def _entries(self, path: Path) -> tuple[str, ...] | None:
        """The path below the root, if it agrees with the pattern as far as both go."""
        root = self.root.parts
        entries = path.parts[len(root) :]
        agrees = all(part.matches(e) for part, e in zip(self._parts, entries, strict=False))
        return entries if agrees and path.parts[: len(root)] == root else None

    def walk(self, folders: set[str], unreadable: dict[str, str]) -> Iterator[tuple[str, str]]:
        """Each name and path that may be a file, or was. It adds the folders that it looks into."""
        level: list[tuple[str | None, str]] = [(None, str(self.root))]
        folders.add(str(next(filter(os.path.isdir, (self.root, *self.root.parents)))))
        for part in self._parts:
            above, level = level, []
            for name, folder in above:
                try:
                    if part.literal is None:
                        listed: Iterable[str] = os.listdir(folder)
                        if part is self._parts[-1]:
                            listed = set(map(_left_by, listed))
                        entries = list(filter(part.matches, listed))
                    elif stat.S_ISDIR(os.stat(folder).st_mode):
                        entries = [part.literal]
                    else:
                        continue
                except (FileNotFoundError, NotADirectoryError):
                    continue
                except OSError as error:
                    unreadable[folder] = f"cannot read {folder}: {error.strerror}"
                    continue
                folders.add(folder)
                prefix = os.path.join(folder, "")
                level += [(part.named(name, entry), prefix + entry) for entry in entries]
        return ((name or "", path) for name, path in level if not path.endswith(_COMPANIONS))


def _left_by(entry: str) -> str:
    return entry.removesuffix("-wal").removesuffix(stranded.SUFFIX)


def absolute(pattern: str, folder: Path) -> str:
    """The folder's own name is no pattern, whatever characters it has."""
    start = glob.escape(str(folder.absolute()))
    return os.path.normpath(os.path.join(start, os.path.expanduser(pattern)))


@dataclass(frozen=True)
class Refusal:
    name: str
    path: Path
    #: With the remedy. It names the other file too, if there is one.
    cause: str


@dataclass(frozen=True)
class Found:
    #: By name, in order.
    databases: Mapping[str, Path]
    #: Files that match and must not be served. They are no reason to leave the others.
    refused: list[Refusal]
    #: Where a new match would show. For a root that is missing, the nearest folder above it.
    folders: set[str]
    #: Why each of these folders or files could not be looked at. They may hide databases.
    unreadable: Mapping[str, str]
    #: How many of the refused are only past the limit.
    excess: int
    #: What is wrong with each of these, which a moved or deleted database has left behind.
    leftovers: Mapping[str, str]
    #: The names of those that are symbolic links.
    links: Set[str]

    def faults(self, leftovers: Iterable[str] | None = None) -> list[Refusal]:
        """All that is wrong: with every leftover, or with those given."""
        paths = [*(self.leftovers if leftovers is None else leftovers), *self.unreadable]
        causes = {**self.leftovers, **self.unreadable}
        return [*self.refused, *(Refusal(path, Path(path), causes[path]) for path in paths)]

    def require_within_limit(self) -> None:
        if self.excess:
            raise ConfigError(_too_many(len(self.databases) + self.excess))


class Globs:
    def __init__(self, patterns: Iterable[str]) -> None:
        self._globs = list({each.pattern: each for each in map(Glob, patterns)}.values())
        self.patterns = tuple(each.pattern for each in self._globs)
        self.roots = tuple(dict.fromkeys(each.root for each in self._globs))

    def name_of(self, path: Path) -> str | None:
        """None unless the absolute path matches. It asks nothing of the disk: `scan` decides."""
        return next((n for each in self._globs if (n := each.name_of(path)) is not None), None)

    def leads_through(self, folder: Path) -> bool:
        """Whether a match could lie in or below this absolute path. It asks nothing of the disk."""
        return any(each.leads_through(folder) for each in self._globs)

    def lists_only(self, found: Found) -> bool:
        """Whether the folders show just those databases. It looks at no file, so it is quick."""
        folders: set[str] = set()
        listed = {name for each in self._globs for name, _ in each.walk(folders, {})}
        return listed == set(found.databases) and folders == found.folders

    def scan(self, serving: Mapping[str, Path] = MappingProxyType({})) -> Found:
        """Past the limit, the names in `serving` keep their places."""
        folders: set[str] = set()
        unreadable: dict[str, str] = {}
        leftovers: dict[str, str] = {}
        links: set[str] = set()
        by_name: dict[str, list[str]] = defaultdict(list)
        by_file: dict[tuple[int, int], list[tuple[str, str]]] = defaultdict(list)
        for name, path in sorted(
            {m for each in self._globs for m in each.walk(folders, unreadable)}
        ):
            try:
                if stat.S_ISLNK((info := os.lstat(path)).st_mode):
                    links.add(name)
                    info = os.stat(path)
            except (FileNotFoundError, NotADirectoryError):
                leftovers.update(stranded.leftovers(path, exists=False))
                if name in links:
                    unreadable[path] = f"the link {path} leads to no file; mend it, or remove it"
                continue
            except OSError as error:
                unreadable[path] = f"cannot reach {path}: {error.strerror}"
                continue
            leftovers.update(stranded.leftovers(path, exists=True))
            if stat.S_ISREG(info.st_mode):
                by_name[name].append(path)
                by_file[info.st_dev, info.st_ino].append((name, path))
        causes = dict(_faults(by_name, by_file.values()))
        sound = [(n, paths[0]) for n, paths in by_name.items() if (n, paths[0]) not in causes]
        excess = sorted(sound, key=lambda match: match[0] not in serving)[MOST_DATABASES:]
        causes |= dict.fromkeys(excess, _too_many(len(sound)))
        return Found(
            {n: _as_path(path, serving.get(n)) for n, path in sound if (n, path) not in causes},
            [Refusal(name, Path(path), cause) for (name, path), cause in sorted(causes.items())],
            folders,
            unreadable,
            len(excess),
            leftovers,
            links,
        )


def _as_path(text: str, known: Path | None) -> Path:
    """Making thousands again would be most of a scan."""
    return known if known and str(known) == text else Path(text)


def _faults(
    by_name: Mapping[str, list[str]], by_file: Iterable[list[tuple[str, str]]]
) -> Iterator[tuple[tuple[str, str], str]]:
    for same in by_file:
        if len(same) > 1:
            both = " and ".join(f"{path} (as {name})" for name, path in same[:2])
            cause = f"{both} are one file; remove the link, or narrow the patterns"
            yield from ((match, cause) for match in same)
    for name, paths in by_name.items():
        if len(paths) > 1:
            cause = f"{' and '.join(paths)} have the same name, {name}; rename one"
            yield from (((name, path), cause) for path in paths)
        elif flaw := _flaw(name):
            yield (name, paths[0]), f"the name of {paths[0]} {flaw}; rename it"


def is_fit_name(name: str) -> bool:
    return _flaw(name) is None


def _flaw(name: str) -> str | None:
    try:
        size = len(name.encode())
    except UnicodeEncodeError:
        return "is not UTF-8"
    if size > MOST_NAME_BYTES:
        return f"is longer than {MOST_NAME_BYTES} bytes"
    return None if name else "is empty, because the wildcard matched nothing"


def _too_many(count: int) -> str:
    return (
        f"{count:,} databases match, and one relay serves at most {MOST_DATABASES:,};"
        " divide them among several relays, with narrower patterns"
    )
