"""OpenTelemetry, from `enqueue` to the inbox. Its provider is global, so each has a process."""

import json

import pytest

from tests.support import outbox
from tests.support.processes import cli

_START = """
import asyncio, json, sys
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
import relay
trace.set_tracer_provider(TracerProvider())
tracer = trace.get_tracer("shop")
conn = relay.connect("app.db")
"""

_PRODUCER = """
state = trace.TraceState([("vendor", "a")])
caller = trace.SpanContext(7, 8, True, trace.TraceFlags(1), state)
request = trace.set_span_in_context(trace.NonRecordingSpan(caller))
with tracer.start_as_current_span("checkout", request) as span, relay.transaction(conn):
    relay.enqueue(conn, "orders.created", 1, headers={"Region": "eu"})
    relay.enqueue_many(conn, [("orders.created", 2)])
    relay.enqueue(conn, "orders.created", 3, headers={"Traceparent": "mine"})
relay.enqueue(conn, "orders.created", 4, standalone=True)
print(span.get_span_context().span_id)
"""

_CONSUMER = """
from relay import inbox
async def main():
    spans = asyncio.Queue()
    handle = lambda conn, message: spans.put_nowait(trace.get_current_span())
    consuming = inbox.consume(conn, "billing", handle, nats=sys.argv[1], stream="ORDERS")
    task = asyncio.create_task(consuming)
    seen = [await spans.get() for _ in range(4)]
    task.cancel()
    parents = [span.parent and [span.context.trace_id, span.parent.span_id] for span in seen]
    print(json.dumps([parents, seen[0].kind.name]))
asyncio.run(main())
"""


@pytest.mark.min_nats(2, 10)
def test_the_trace_goes_on_from_the_producer_to_the_inbox(db, python, relayed, new_server):
    span_id = int(python("-c", _START + _PRODUCER))
    sent = [message.headers for message in relayed()]
    for headers in sent:
        del headers["Nats-Msg-Id"]
    context = {"traceparent": f"00-{7:032x}-{span_id:016x}-01", "tracestate": "vendor=a"}
    assert sent == [{"Region": "eu", **context}, context, {"Traceparent": "mine"}, {}]

    flags = ["--db", db, "--nats", new_server.url, "--stream", "ORDERS", "--filter", "orders.>"]
    cli("channel", "add", "billing", *flags, "--from-start")
    parents, kind = json.loads(python("-c", _START + _CONSUMER, new_server.url))
    assert (parents, kind) == ([[7, span_id], [7, span_id], None, None], "CONSUMER")


def test_an_application_without_opentelemetry_neither_needs_nor_loads_it(conn, python):
    code = """
import sys, relay
relay.enqueue(relay.connect("app.db"), "orders.created", 1, standalone=True)
print("opentelemetry" in sys.modules)
"""
    assert python("-c", code) == "False\n"
    assert outbox.row(conn, 1)["headers"] is None
