"""Outcomes as JSON, so that one statement can write thousands through `json_each`."""

from itertools import repeat

from msgspec import json

from relay.outbox.row import MAX_ERROR_CHARS, Ack, Failure


def acks_json(acks: list[Ack]) -> str:
    """[id, token, published_at_ms, stream, stream_seq, batch_seq] for each row."""
    values = [
        (row.id, row.token.hex(), ack.at_ms, ack.stream, seq, ack.batch_seq)
        for ack in acks
        for row, seq in zip(ack.rows, ack.seqs or repeat(None), strict=False)
    ]
    return json.encode(values).decode()


def failures_json(failures: list[Failure]) -> str:
    """[id, token, definite, error, failed_at_ms, retry_at_ms] for each."""
    values = [
        (
            s.row.id,
            s.row.token.hex(),
            int(s.cause.reason.is_definite),
            s.cause.error[:MAX_ERROR_CHARS],
            s.at_ms,
            s.retry_at_ms,
        )
        for s in failures
    ]
    return json.encode(values).decode()


def layers(failures: list[Failure]) -> list[list[Failure]]:
    """Split so that no layer names a row twice: one UPDATE changes a row once."""
    layers: list[list[Failure]] = []
    seen: dict[int, int] = {}
    for failure in failures:
        depth = seen[failure.row.id] = seen.get(failure.row.id, -1) + 1
        if depth == len(layers):
            layers.append([])
        layers[depth].append(failure)
    return layers
