"""Consumers that tests run as processes: `python -m tests.channels.programs NAME DB URL`."""

import asyncio
import os
import random
import signal
import sys

import relay
from relay import inbox


def doomed(path, url):
    """It is killed, at a random message, once that is committed and before it is acked."""
    import apsw

    conn = relay.connect(path, synchronous="OFF")
    left = random.randrange(200, 1200)

    def apply(conn, message):
        nonlocal left
        conn.execute("INSERT INTO effects VALUES (?)", (int(message.body),))
        left -= 1

    def after_commit(_conn, _name, _pages):
        if left <= 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return apsw.SQLITE_OK

    conn.set_wal_hook(after_commit)
    asyncio.run(inbox.consume(conn, "billing", apply, nats=url, stream="ORDERS"))


def django(path, url):
    """Its first try at each message fails after the write."""
    import django
    from django.conf import settings

    settings.configure(
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": path}}
    )
    django.setup()
    from django.db import connection

    def apply(_conn, message):
        with connection.cursor() as cursor:
            cursor.execute("INSERT INTO effects VALUES (%s)", [int(message.body)])
        if message.deliveries == 1:
            raise RuntimeError("not yet")

    options = {"nats": url, "stream": "ORDERS", "retry_delay": 0.01}
    asyncio.run(inbox.consume(connection, "billing", apply, **options))


def traced(path, url):
    """It prints the producer's span and the handler's, and ends."""
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider

    trace.set_tracer_provider(TracerProvider())
    conn = relay.connect(path)
    with trace.get_tracer("shop").start_as_current_span("checkout") as span:
        relay.enqueue(conn, "orders.created", {}, standalone=True)
        print(span.context.trace_id, span.context.span_id)

    def apply(_conn, _message):
        span = trace.get_current_span()
        print(span.context.trace_id, span.parent.span_id)
        sys.exit()

    asyncio.run(inbox.consume(conn, "billing", apply, nats=url, stream="ORDERS"))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
