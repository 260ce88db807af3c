"""W3C trace context in a message's headers, for applications that use OpenTelemetry.

An application that has not imported OpenTelemetry has no trace, and pays nothing here.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


def with_trace_context(headers: dict[str, str]) -> dict[str, str]:
    """Add the current span's `traceparent` and `tracestate`, unless the caller set its own."""
    if "opentelemetry.trace" in sys.modules and "traceparent" not in map(str.lower, headers):
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        TraceContextTextMapPropagator().inject(headers)
    return headers


@contextmanager
def continued_trace(name: str, headers: Mapping[str, str]) -> Iterator[None]:
    """Run the block in a consumer's span, a child of the span that enqueued the message."""
    if "opentelemetry.trace" not in sys.modules:
        yield
        return
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    parent = TraceContextTextMapPropagator().extract({k.lower(): v for k, v in headers.items()})
    with trace.get_tracer("relay").start_as_current_span(name, parent, trace.SpanKind.CONSUMER):
        yield
