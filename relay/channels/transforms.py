"""What a stream's `subject_transform` does to subjects. A consumer's filter sees the result."""

import re
from collections.abc import Sequence

from relay.broker.catalog import Stream
from relay.channels.model import Spec
from relay.channels.patterns import common
from relay.outbox.subjects import matches

_WILDCARD = re.compile(r"\$(\d+)|\{\{ *[wW]ildcard *\( *(\d+) *\) *\}\}")
_ONE_TOKEN = re.compile(r"\{\{ *(partition|random|left|right) *\(.*", re.IGNORECASE)


def transformed(stream: Stream, pattern: str) -> str | None:
    """A pattern for all that the transform makes of those subjects. None if it leaves them."""
    transform = stream.config.subject_transform
    if not transform or not transform.dest:
        return None
    source = (transform.src or ">").split(".")
    if not (taken := common(".".join(source), pattern)):
        return None
    tokens = taken.split(".")
    wildcards = [token for wanted, token in zip(source, tokens, strict=False) if wanted == "*"]
    result: list[str] = []
    for token in transform.dest.split("."):
        if token == ">":
            result += tokens[len(source) - 1 :]
        elif found := _WILDCARD.fullmatch(token):
            number = int(found[1] or found[2])
            result.append(wildcards[number - 1] if 0 < number <= len(wildcards) else "*")
        elif _ONE_TOKEN.match(token):
            result.append("*")
        elif token.startswith("{{"):
            # It splits a token into any number of them.
            return ".".join([*result, ">"])
        else:
            result.append(token)
    return ".".join(result)


def diversion(stream: Stream, spec: Spec) -> str | None:
    """How the transform keeps the channel's messages from its consumer, with the remedy."""
    said = f"the subject_transform of stream {stream.name} stores"
    for pattern in spec.patterns:
        if (stored := transformed(stream, pattern)) and not _covers(spec.patterns, stored):
            return (
                f"{said} subjects of {pattern} as {stored}, which the channel would not get;"
                " give it filters that cover a subject both before and after the transform"
            )
    if spec.resends and transformed(stream, spec.redo_subject) not in (None, spec.redo_subject):
        return f"{said} resends under another subject; narrow its source, or use --no-resend"
    return None


def _covers(patterns: Sequence[str], pattern: str) -> bool:
    return any(matches(wider, pattern) for wider in patterns)
