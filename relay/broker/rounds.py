"""Publishing a few rows with no publisher, for as long as the broker simply stores them."""

import asyncio

from relay.broker import frames, replies
from relay.broker.catalog import Catalog
from relay.broker.link import Link, Unavailable
from relay.outbox.row import Ack, Row


async def publish(link: Link, catalog: Catalog, rows: list[Row]) -> list[Ack]:
    """Returns the acks of new messages. It ends early at an id that a stream knows already.

    Any other answer raises `Unavailable`, and only the caller limits the wait.
    """
    inbox, acks = f"{link.nc.new_inbox()}.", list[Ack]()
    answers: dict[bytes, asyncio.Future[replies.Reply]] = {}

    def on_reply(subject: bytes, data: bytes, headers: bytes | None) -> None:
        reply = replies.parse(data)
        is_answer = reply.is_ack or reply.error or replies.is_no_responder(headers)
        if is_answer and (answer := answers.get(subject)) and not answer.done():
            answer.set_result(reply)

    with link.nc.listening(f"{inbox}*", on_reply):
        while len(acks) == len(answers) < len(rows):
            some, ends = _next_round(rows[len(acks) :]), catalog.last_seqs
            subjects = [f"{inbox}{len(acks) + place}".encode() for place in range(len(some))]
            answers |= {subject: asyncio.Future() for subject in subjects}
            link.write(frames.with_replies(some, subjects))
            for row, subject in zip(some, subjects, strict=True):
                if not (reply := await answers[subject]).is_ack:
                    raise Unavailable(f"no stream has stored {row.subject}")
                if not reply.duplicate:
                    acks.append(Ack([row], reply.stream, [reply.seq]))
                    catalog.note(acks[-1], ends)
    return acks


def _next_round(rows: list[Row]) -> list[Row]:
    """The first rows, up to one that must wait for the ack of another."""
    keys: set[bytes | None] = set()
    for count, row in enumerate(rows):
        if row.key in keys or row.after in keys:
            return rows[:count]
        if row.key:
            keys.add(row.key)
    return rows
