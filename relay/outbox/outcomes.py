"""Outcomes as JSON, so that one statement can write thousands through `json_each`."""

from msgspec import json

from relay.outbox.row import MAX_ERROR_CHARS, Row, Setback


def acks_json(sent: list[Row]) -> str:
    """[id, token, published_at_ms, stream, stream_seq, batch_seq] for each."""
    values = [
        (r.id, r.token.hex(), r.acked_at_ms, r.stream, r.stream_seq, r.batch_seq) for r in sent
    ]
    return json.encode(values).decode()


def setbacks_json(setbacks: list[Setback]) -> str:
    """[id, token, definite, error, failed_at_ms, retry_at_ms] for each."""
    values = [
        (
            s.row.id,
            s.row.token.hex(),
            int(s.failure.reason.is_definite),
            s.failure.error[:MAX_ERROR_CHARS],
            s.at_ms,
            s.retry_at_ms,
        )
        for s in setbacks
    ]
    return json.encode(values).decode()


def layers(setbacks: list[Setback]) -> list[list[Setback]]:
    """Split so that no layer names a row twice: one UPDATE changes a row once."""
    layers: list[list[Setback]] = []
    seen: dict[int, int] = {}
    for setback in setbacks:
        depth = seen[setback.row.id] = seen.get(setback.row.id, -1) + 1
        if depth == len(layers):
            layers.append([])
        layers[depth].append(setback)
    return layers
