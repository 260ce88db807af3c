"""Whether messages are flowing, in a few words, and what an operator should do if not."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from relay.daemon.page.facts import Facts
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
    vitals = facts.vitals
    if not vitals.healthy:
        detail = f"It has made no progress for {span(vitals.quiet_s)}. Restart it."
        return [Verdict("bad", "The relay is stalled", detail)]
    if vitals.stopping:
        return [Verdict("quiet", "Stopping", "The relay is waiting for its last acks.")]
    if not vitals.active:
        detail = "Another relay is active on this database. This one takes over if that one stops."
        return [Verdict("quiet", "Standing by", detail)]
    recent = facts.history.last(_RECENT_S)
    flowing = recent is not None and recent.published_per_s > 0
    if wrong := [*_stoppages(facts), *_snags(facts, flowing)]:
        return wrong
    if flowing or facts.metrics.oldest_pending_age_s:
        return [Verdict("good", "Messages are flowing", "Nothing is dead, held or failing.")]
    return [Verdict("good", "Up to date", "Everything that is due has been published.")]


def _sentence(cause: str) -> str:
    return f"{cause[:1].upper() if cause.split(' ')[0].isalpha() else cause[:1]}{cause[1:]}."


def _stoppages(facts: Facts) -> Iterator[Verdict]:
    vitals = facts.vitals
    if vitals.connected_to is None and vitals.outage.cause:
        detail = f"{_sentence(vitals.outage.cause)} Rows wait safely until it is back."
        yield Verdict("bad", "The broker is unreachable", detail, facts.broker_command("doctor"))
    elif vitals.connected_to is None:
        yield Verdict("quiet", "Connecting", "The broker has not answered yet.")
    if cause := vitals.cannot_write.cause:
        detail = f"{_sentence(cause)} Sending stops while acks cannot be recorded."
        yield Verdict("bad", "The database cannot be written", detail)
    if facts.losses:
        names = ", ".join(dict.fromkeys(loss.stream for loss in facts.losses))
        detail = f"{names} went backwards or was made again. Resend what it has lost."
        command = facts.broker_command("reconcile")
        yield Verdict("bad", "A stream has lost messages", detail, command)
    if cause := facts.cannot_create_stream:
        command = facts.broker_command("doctor")
        yield Verdict("bad", "The stream cannot be created", _sentence(cause), command)
    if vitals.paused:
        detail = "Rows wait until you resume."
        yield Verdict("warn", "Sending is paused", detail, facts.command("resume"))


def _snags(facts: Facts, flowing: bool) -> Iterator[Verdict]:
    metrics = facts.metrics
    age_s = metrics.oldest_pending_age_s
    sending = facts.vitals.connected_to is not None and not facts.vitals.paused
    failing = sending and any(stuck.row["status"] == "pending" for stuck in facts.stuck)
    if failing and not flowing:
        detail = f"The broker takes none of the rows below. The oldest has waited {span(age_s)}."
        yield Verdict("bad", "Messages are not flowing", detail, facts.broker_command("doctor"))
    if metrics.dead:
        held = sum(stuck.held for stuck in facts.stuck if stuck.row["status"] == "dead")
        behind = f", holding {counted(held, 'more row')}" if held else ""
        others = " Other messages are flowing." if flowing and sending else ""
        detail = f"{counted(metrics.dead, 'dead row')}{behind}.{others}"
        yield Verdict("warn", "Some messages are stuck", detail)
    if failing and flowing:
        yield Verdict("warn", "Some messages are failing", "The relay keeps trying them.")
    if sending and not facts.stuck and age_s > _BEHIND_AFTER_S:
        detail = f"{counted(metrics.pending, 'row')} pending, the oldest for {span(age_s)}."
        if flowing:
            yield Verdict("warn", "Catching up", detail)
        else:
            yield Verdict("bad", "Messages are not flowing", detail, facts.command("status"))
    if broken := [channel.name for channel in facts.channels if channel.problem]:
        yield Verdict("warn", "Deliveries are not being tracked", f"On {', '.join(broken)}.")
    if failed := [f"{each.errors:,} on {each.name}" for each in facts.channels if each.errors]:
        yield Verdict("warn", "Some deliveries have failed", f"{', '.join(failed)}.")
