"""Whether messages are flowing, in a few words, and what an operator should do if not."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from relay.monitor.page.facts import Facts
from relay.text import counted, span

_RECENT_S = 30
_BEHIND_AFTER_S = 30

Tone = Literal["good", "quiet", "warn", "bad"]


@dataclass(frozen=True)
class Verdict:
    tone: Tone
    headline: str
    detail: str
    command: str | None = None


def verdicts(facts: Facts) -> list[Verdict]:
    """Everything that is wrong, gravest first, or else the one thing to say of a sound relay."""
    health = facts.health
    if not health.healthy:
        detail = f"It has made no progress for {span(health.quiet_s)}. Restart it."
        return [Verdict("bad", "The relay is stalled", detail)]
    if health.stopping:
        return [Verdict("quiet", "Stopping", "The relay is waiting for its last acks.")]
    if not health.active:
        detail = "Another relay is active on this database. This one takes over if that one stops."
        return [Verdict("quiet", "Standing by", detail)]
    if health.drift:
        detail = f"{_sentence(health.drift)} Rows wait safely until then."
        return [Verdict("bad", "The relay's tables were altered", detail)]
    recent = facts.history.last(_RECENT_S)
    flowing = recent is not None and recent.published_per_s > 0
    if wrong := [*_stoppages(facts), *_snags(facts, flowing)]:
        return wrong
    if flowing or facts.database.total.oldest_pending_age_s:
        return [Verdict("good", "Messages are flowing", "Nothing is dead, held or failing.")]
    return [Verdict("good", "Up to date", "Everything that is due has been published.")]


def _sentence(cause: str) -> str:
    return f"{cause[:1].upper() if cause.split(' ')[0].isalpha() else cause[:1]}{cause[1:]}."


def _stoppages(facts: Facts) -> Iterator[Verdict]:
    health = facts.health
    if health.connected_to is None and health.outage:
        detail = f"{_sentence(health.outage)} Rows wait safely until it is back."
        yield Verdict("bad", "The broker is unreachable", detail, facts.broker_command("doctor"))
    elif health.connected_to is None:
        yield Verdict("quiet", "Connecting", "The broker has not answered yet.")
    if cause := health.cannot_write:
        detail = f"{_sentence(cause)} Sending stops while acks cannot be recorded."
        yield Verdict("bad", "The database cannot be written", detail)
    if facts.database.losses:
        names = ", ".join(dict.fromkeys(loss.stream for loss in facts.database.losses))
        detail = f"{names} went backwards or was made again. Resend what it has lost."
        command = facts.broker_command("reconcile")
        yield Verdict("bad", "A stream has lost messages", detail, command)
    if cause := health.cannot_create:
        command = facts.broker_command("doctor")
        yield Verdict("bad", "The stream cannot be created", _sentence(cause), command)
    if health.paused:
        detail = "Rows wait until you resume."
        yield Verdict("warn", "Sending is paused", detail, facts.command("resume"))


def _snags(facts: Facts, flowing: bool) -> Iterator[Verdict]:
    database = facts.database
    age_s = database.total.oldest_pending_age_s
    sending = facts.health.connected_to is not None and not facts.health.paused
    failing = sending and any(stuck.row["status"] == "pending" for stuck in facts.database.stuck)
    if failing and not flowing:
        detail = f"The broker takes none of the rows below. The oldest has waited {span(age_s)}."
        yield Verdict("bad", "Messages are not flowing", detail, facts.broker_command("doctor"))
    if database.total.dead:
        held = sum(stuck.held for stuck in facts.database.stuck if stuck.row["status"] == "dead")
        behind = f", holding {counted(held, 'more row')}" if held else ""
        others = " Other messages are flowing." if flowing and sending else ""
        detail = f"{counted(database.total.dead, 'dead row')}{behind}.{others}"
        yield Verdict("warn", "Some messages are stuck", detail)
    if failing and flowing:
        yield Verdict("warn", "Some messages are failing", "The relay keeps trying them.")
    if sending and not facts.database.stuck and age_s > _BEHIND_AFTER_S:
        detail = f"{counted(database.total.pending, 'row')} pending, the oldest for {span(age_s)}."
        if flowing:
            yield Verdict("warn", "Catching up", detail)
        else:
            yield Verdict("bad", "Messages are not flowing", detail, facts.command("status"))
    if broken := [channel.name for channel in facts.database.channels if channel.problem]:
        yield Verdict("warn", "Deliveries are not being tracked", f"On {', '.join(broken)}.")
    if failed := [
        f"{each.errors:,} on {each.name}" for each in facts.database.channels if each.errors
    ]:
        yield Verdict("warn", "Some deliveries have failed", f"{', '.join(failed)}.")
