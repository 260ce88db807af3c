"""A stream's losses, as `status`, `doctor`, the page and the metrics show them."""

from __future__ import annotations

from collections.abc import AsyncIterator
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING

import apsw

from relay.clock import now_ms
from relay.figures import Column, Table
from relay.outbox import eras, streams
from relay.outbox.streams import Checkpoint
from relay.outbox.subjects import family
from relay.pipeline.feature import BrokerCheck, Report, Summary
from relay.problems import Code, Command, Problem, Step

if TYPE_CHECKING:
    from relay.broker.link import Link

STREAM_LOSS = Code(
    "stream_loss",
    "A stream has lost messages",
    "bad",
    public=True,
    after=("failing_rows", "channel_broken"),
)
REPAIRED = Code(None, "A stream was rolled back", "quiet", public=True, area="stream")
AT_LEAST_ONCE = Code(None, "A message can be stored twice", public=True, area="delivery")
EXACTLY_ONCE = Code(None, "Each message is stored once", "good", public=True, area="delivery")

_COUNT = Column("", "max", "stream_losses", "Streams with a loss, until `relay reconcile`.")
LOSSES = Table("", "", {"count": _COUNT})

_LAST_SUBJECTS = """
SELECT DISTINCT CAST(subject AS BLOB) FROM (
    SELECT subject, stream, resend_of FROM main.relay_outbox ORDER BY id DESC LIMIT 1000)
WHERE stream = ? AND resend_of IS NULL AND subject IS NOT NULL
"""
_NEWS_MS = 24 * 3_600_000
_CAUSES = {
    "deleted": "was deleted",
    "recreated": "was deleted and made again",
    "rolled_back": "was rolled back, and the relay could not repair all of that",
    "holes": "lacks messages that its settings did not remove",
}


def read(conn: apsw.Connection) -> Report:
    problems, figures = [], []
    for name, each in streams.checkpoints(conn).items():
        if each.loss:
            problems.append(replace(_of_loss(name, each.loss), subjects=_subjects(conn, name)))
            figures.append(LOSSES.row(name, count=1))
        if each.repaired_at_ms and now_ms() < each.repaired_at_ms + _NEWS_MS:
            cause = f"the relay put the rows that stream {name} had lost back in line, in order"
            problems.append(Problem(REPAIRED, cause, shared=name))
    return Report(problems, figures)


def summary(conn: apsw.Connection) -> Summary:
    return Summary({"stream_losses": list(map(asdict, streams.losses(conn)))})


def checks(conn: apsw.Connection) -> list[BrokerCheck]:
    """Before anything has been sent, any of the streams may be the one that is meant."""
    found = streams.checkpoints(conn).items()
    whole = [
        _IsWhole(name, each.created, each.holes, each)
        for name, each in found
        if each.last_seq and not each.loss
    ]
    return [*([_IsReadable(name) for name, _ in found] or [_IsReadable(None)]), *whole]


def _subjects(conn: apsw.Connection, stream: str) -> list[str]:
    """With which to create it again."""
    template, rows = eras.current(conn).subject_template, conn.execute(_LAST_SUBJECTS, (stream,))
    return sorted({family(subject.decode(errors="replace"), template) for (subject,) in rows})


def _of_loss(stream: str, kind: str) -> Problem:
    resend = Command("reconcile", needs_broker=True)
    accept = Step("Or let it go:", Command("reconcile", ["--accept"], needs_broker=True))
    cause, remedy = f"stream {stream} {_CAUSES[kind]}", "resend what it has lost"
    return Problem(STREAM_LOSS, cause, remedy, resend, more=[accept], shared=stream)


@dataclass(frozen=True)
class _IsReadable:
    stream: str | None

    async def __call__(self, link: Link) -> AsyncIterator[Problem]:
        from relay.broker.catalog import Catalog
        from relay.broker.scan import why_unreadable

        await (catalog := Catalog(link)).refresh()
        for stream in catalog.streams.values():
            if stream.name == self.stream or (self.stream is None and stream.may_take_rows):
                if why := await why_unreadable(link, stream):
                    cause = f"{stream.name} cannot be read back, so delivery is at least once"
                    yield Problem(AT_LEAST_ONCE, f"{cause}: {why[0]}", why[1])
                else:
                    cause = f"{stream.name} can be read back, so it stores each message once"
                    yield Problem(EXACTLY_ONCE, cause)


@dataclass(frozen=True)
class _IsWhole:
    """Finds the losses that no daemon has seen yet."""

    stream: str
    created: str | None
    holes: int
    #: That of the first database stands for all that have seen the same stream.
    checkpoint: Checkpoint = field(compare=False)

    async def __call__(self, link: Link) -> AsyncIterator[Problem]:
        from relay.broker.catalog import Catalog

        await (catalog := Catalog(link)).refresh()
        if not (stream := catalog.streams.get(self.stream)):
            if catalog.is_deleted(self.stream, self.created):
                yield _of_loss(self.stream, "deleted")
        elif stream.created != self.created and stream.state.last_seq < self.checkpoint.last_seq:
            yield _of_loss(self.stream, "recreated")
        elif stream.holes > self.holes:
            yield _of_loss(self.stream, "holes")
