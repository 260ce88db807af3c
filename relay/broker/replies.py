"""What a reply to a publish means."""

import msgspec

from relay.outbox.row import Cause, Reason


class Error(msgspec.Struct, gc=False):
    err_code: int = 0
    description: str = ""


class Reply(msgspec.Struct, gc=False):
    """Any of JetStream's replies: an ack, a refusal, or a message about a batch."""

    stream: str = ""
    seq: int = 0
    duplicate: bool = False
    error: Error | None = None
    #: On the ack that closes a batch: how many of its messages the stream has.
    count: int = 0
    #: During a batch: "ack", "gap" or "err".
    type: str = ""
    #: During a batch: how many messages the next flow ack will stand for.
    msgs: int = 0

    @property
    def is_ack(self) -> bool:
        return self.seq > 0 and self.stream != "" and self.error is None


_JUNK = Reply()
_decode = msgspec.json.Decoder(Reply).decode


def parse(data: bytes) -> Reply:
    """A plain subscriber may answer too, with anything. That is neither an ack nor a refusal."""
    try:
        return _decode(data)
    except (ValueError, RecursionError):
        return _JUNK


def is_no_responder(headers: bytes | None) -> bool:
    return headers is not None and headers.startswith(b"NATS/1.0 503")


_MAKE_ROOM = "raise the limit, or remove messages"
_PASSING = (Reason.UNAVAILABLE, "this passes by itself")

_MEANINGS: dict[int, tuple[Reason, str]] = {
    10054: (Reason.INVALID, "raise the stream's max_msg_size or shrink the body, then retry"),
    10097: (Reason.INVALID, "shrink the headers, then retry"),
    10077: (Reason.STREAM_FULL, _MAKE_ROOM),
    10002: (Reason.STREAM_FULL, _MAKE_ROOM),
    10023: (Reason.STREAM_FULL, _MAKE_ROOM),
    10109: (Reason.REFUSED, "give the subject to a stream that is not sealed"),
    10008: _PASSING,  # JetStream is unavailable
    10009: _PASSING,  # not the leader
    10118: _PASSING,  # the stream is offline
    10158: _PASSING,  # a message with the same id is still in flight
    10167: _PASSING,  # too many requests
}


def refusal(error: Error) -> Cause:
    reason, remedy = _MEANINGS.get(error.err_code, (Reason.REFUSED, "see the server's log"))
    words = "".join(filter(str.isprintable, error.description[:200]))
    return Cause(reason, f"the stream refused it: {words} (error {error.err_code}); {remedy}")


def denial(subject: str) -> Cause:
    cause = f"permission denied: this NATS user may not publish to {subject}; allow it that subject"
    return Cause(Reason.DENIED, cause)


def id_taken(stream: str, seq: int) -> Cause:
    cause = (
        f"stream {stream} has another publisher's message under this message id, at sequence {seq},"
        " or this row's from before an edit; choose ids that no other database uses, and retry"
        " after the stream's duplicate window"
    )
    return Cause(Reason.INVALID, cause)


def remembered(stream: str) -> Cause:
    cause = (
        f"stream {stream} takes this id for a duplicate, but does not show this message;"
        " this passes with the stream's duplicate window"
    )
    return Cause(Reason.REFUSED, cause)
