"""What an existing stream needs changed, and the `nats` command that does it.

The relay never alters a stream itself. `relay doctor` and the status page both print these.
"""

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from relay.broker.catalog import FIRST_WITH_BATCHES, Catalog
from relay.broker.link import Link
from relay.broker.options import BrokerOptions
from relay.broker.stream import NewStream, Stream
from relay.outbox.subjects import matches
from relay.text import shell

LEAST_DUPLICATE_WINDOW_S = 120

# A stored message also has its subject, its id and a few fields.
_RECORD_BYTES = 256
_EXAMPLE_AGE = "7d"


@dataclass(frozen=True)
class Change:
    cause: str
    remedy: str
    command: str
    #: The name of the stream, if it creates one or adds to its subjects.
    gives_subjects_to: str | None = None


@dataclass(frozen=True)
class Refused:
    """What the broker has said of the rows that are stuck."""

    #: Subjects that no stream took, each with its `family`.
    homeless: dict[str, str] = field(default_factory=dict)
    #: By name, the patterns that each stream took which has lost everything.
    lost: dict[str, set[str]] = field(default_factory=dict)
    #: By subject, the size of the largest row that a stream refused.
    sizes: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Advisor:
    link: Link
    catalog: Catalog
    options: BrokerOptions
    #: What the settings ask for.
    wanted: NewStream | None = None
    batches: bool = True

    def streams(self, used: Collection[str]) -> list[Stream]:
        """Those that the relay is known to publish to, or else the only one that it could."""
        listed, names = self.catalog.streams, {*used, self.wanted and self.wanted.name}
        if named := [listed[name] for name in sorted(listed) if name in names]:
            return named
        others = [stream for stream in listed.values() if stream.may_take_rows]
        return others if len(others) == 1 and not self.wanted else []

    def for_all(self, used: Collection[str], refused: Refused) -> list[Change]:
        rows = refused.sizes
        listed = self.catalog.streams.values()
        takers = {subject: next((s for s in listed if s.takes(subject)), None) for subject in rows}
        found: list[Change | None] = [*self.for_subjects(used, refused)]
        for stream in self.streams({*used, *(taker.name for taker in takers.values() if taker)}):
            if sizes := [rows[subject] for subject, taker in takers.items() if taker is stream]:
                found += [self.for_size(stream, max(sizes)), self.for_room(stream, max(sizes))]
            found += self.for_settings(stream)
        return list(dict.fromkeys(filter(None, found)))

    def for_subjects(self, used: Collection[str], refused: Refused) -> Iterator[Change]:
        """For subjects that no stream takes. Nothing where it is not clear which is meant."""
        listed = self.catalog.streams
        if self.catalog.doubt:
            return
        homeless = {
            subject: family
            for subject, family in refused.homeless.items()
            if not any(stream.takes(subject) for stream in listed.values())
        }
        gone = refused.lost.keys() - listed.keys()
        for name in sorted(gone):
            others = homeless.values() if len(gone) == 1 else ()
            if patterns := {*refused.lost[name], *others}:
                yield self._creating(name, patterns)
        if gone or not homeless:
            return
        if len(streams := self.streams(() if self.wanted else used)) == 1:
            yield self._adding(streams[0], {self._widest(streams[0], *s) for s in homeless.items()})
        elif not self.wanted and not any(each.may_take_rows for each in listed.values()):
            word = re.search(r"[A-Za-z]\w*", min(homeless), re.ASCII)
            yield self._creating(word[0].upper() if word else "EVENTS", {*homeless.values()})

    def for_size(self, stream: Stream, row_bytes: int) -> Change | None:
        if not 0 < (limit := stream.config.max_msg_size) <= row_bytes < self.link.max_payload:
            return None
        cause = f"stream {stream.name} refuses a message of over {limit:,} bytes"
        flag = f"--max-msg-size={min(row_bytes * 2 + _RECORD_BYTES, self.link.max_payload)}"
        return Change(cause, "raise its limit, or shrink the row", self._edit(stream, flag))

    def for_room(self, stream: Stream, row_bytes: int) -> Change | None:
        config, state, flags = stream.config, stream.state, []
        if 0 < config.max_bytes <= (needed := state.bytes + row_bytes + _RECORD_BYTES):
            flags.append(f"--max-bytes={_size(2 * needed)}")
        if 0 < config.max_msgs <= state.messages:
            flags.append(f"--max-msgs={2 * (state.messages + 1)}")
        if not flags or config.discard != "new":
            return None
        cause = f"stream {stream.name} is full, and refuses new messages"
        return Change(cause, "raise its limit, or remove messages", self._edit(stream, *flags))

    def for_settings(self, stream: Stream) -> Iterator[Change]:
        """What does not depend on the rows that are waiting."""
        if stream.config.sealed:
            return
        wanted = self.wanted if self.wanted and self.wanted.name == stream.name else None
        if wanted and (lacking := [s for s in wanted.subjects if not stream.takes(s)]):
            yield self._adding(stream, lacking)
        yield from self._for_limits(stream, wanted)
        if self.batches:
            yield from self._for_batches(stream)

    def widening_window(self, stream: Stream) -> str:
        """A window cannot be longer than the stream's `max_age`."""
        window = f"{LEAST_DUPLICATE_WINDOW_S}s"
        is_too_short = 0 < stream.config.max_age < LEAST_DUPLICATE_WINDOW_S * 10**9
        age = [f"--max-age={window}"] if is_too_short else []
        return self._edit(stream, f"--dupe-window={window}", *age)

    def _widest(self, stream: Stream, subject: str, family: str) -> str:
        """Each lane and event of executions has a subject. Other families may be a service's."""
        others = (each for each in self.catalog.streams.values() if each is not stream)
        overlaps = any(matches(family, s) for each in others for s in each.config.subjects)
        return family if family.endswith("executions.>") and not overlaps else subject

    def _creating(self, name: str, patterns: Collection[str]) -> Change:
        cause = f"there is no stream {name}"
        remedy, flags = "create it, with the limits and replicas that you want", []
        if (wanted := self.wanted) and wanted.name == name:
            remedy, patterns = "create it as the relay's settings have it", wanted.subjects
            flags += [f"--replicas={wanted.replicas}"] * (wanted.replicas > 1)
            flags += [f"--max-age={wanted.max_age_s}s"] if wanted.max_age_s else []
            flags += [f"--max-bytes={_size(wanted.max_bytes)}"] if wanted.max_bytes else []
        subjects = f"--subjects={','.join(sorted(patterns))}"
        command = self._nats("add", name, subjects, *flags, "--storage=file", "--defaults")
        return Change(cause, remedy, command, name)

    def _adding(self, stream: Stream, subjects: Collection[str]) -> Change:
        # The flag replaces the whole list, in which no two patterns may overlap.
        kept = [s for s in stream.config.subjects if not any(matches(n, s) for n in subjects)]
        every = [*kept, *sorted(subjects)]
        # `nats` would split a subject at its comma.
        has_comma = any("," in subject for subject in every)
        flag = "--interactive" if has_comma else f"--subjects={','.join(every)}"
        cause = f"stream {stream.name} does not take {', '.join(sorted(subjects))}"
        return Change(cause, "add to its subjects", self._edit(stream, flag), stream.name)

    def _for_limits(self, stream: Stream, wanted: NewStream | None) -> Iterator[Change]:
        config, flags = stream.config, []
        if wanted and wanted.max_age_s and wanted.max_age_s * 10**9 != config.max_age:
            flags.append(f"--max-age={wanted.max_age_s}s")
            if config.duplicate_window > wanted.max_age_s * 10**9:
                flags.append(f"--dupe-window={wanted.max_age_s}s")
        if wanted and wanted.max_bytes and wanted.max_bytes != config.max_bytes:
            flags.append(f"--max-bytes={_size(wanted.max_bytes)}")
        limits = config.max_age, config.max_bytes, config.max_msgs, config.max_msgs_per_subject
        if flags:
            cause = f"stream {stream.name} has other limits than the relay's settings give"
            remedy = "change the settings, or the stream, which then drops what is past them"
            yield Change(cause, remedy, self._edit(stream, *flags))
        elif config.retention == "limits" and max(limits) <= 0:
            cause = (
                f"stream {stream.name} has no limit of age or size,"
                " so it can fill the broker's disk"
            )
            remedy = "choose a limit; the stream drops older messages, even unread ones"
            yield Change(cause, remedy, self._edit(stream, f"--max-age={_EXAMPLE_AGE}"))

    def _for_batches(self, stream: Stream) -> Iterator[Change]:
        config, catalog = stream.config, self.catalog
        if not config.allow_atomic and catalog.could_sync_batch_once(stream):
            cause = (
                f"stream {stream.name} lacks allow_atomic, so with sync_interval: always"
                " the broker syncs once for each message"
            )
            yield Change(cause, "allow atomic batches", self._edit(stream, "--allow-batch"))
        is_possible = catalog.version_of(stream) >= FIRST_WITH_BATCHES and config.suits_fast_batches
        if is_possible and not config.allow_batched:
            cause = f"stream {stream.name} lacks allow_batched, so it gets no fast batches"
            yield Change(cause, "allow fast batches", self._edit(stream, "--allow-fast"))

    def _edit(self, stream: Stream, *flags: str) -> str:
        return self._nats("edit", stream.name, *flags)

    def _nats(self, verb: str, name: str, *flags: str) -> str:
        """It has no login, because the relay's user should be unable to change a stream."""
        options = self.options
        values = {
            "server": self.link.server.url,
            "tlsca": options.tls_ca and Path(options.tls_ca).absolute(),
            "js-domain": options.js_domain,
            "js-api-prefix": options.js_api_prefix and options.api_prefix,
        }
        where = [f"--{name}={value}" for name, value in values.items() if value]
        where += ["--tlsfirst"] * options.tls_first
        if name.startswith("-"):
            return shell("nats", "stream", verb, *flags, *where, "--", name)
        return shell("nats", "stream", verb, name, *flags, *where)


def _size(size_bytes: int) -> str:
    """`nats` reads a number of only 32 bits, so a size needs a unit."""
    mib = math.ceil(size_bytes / 2**20)
    return f"{mib}MiB" if mib % 1024 else f"{mib // 1024}GiB"
