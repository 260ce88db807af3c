"""Comparing the streams with the application's table, and the ledger with the service's journal."""

import json
from array import array
from collections import Counter

from relay.channels.model import Why
from tests.soak.load import REFUSED

#: Figures that are no damage. An ack's event is lost if the broker stops before it has stored it,
#: or the node of the events stream is down. That outcome is unknown, and the ledger says so.
HARMLESS = ("committed", "stored", "tracked", "acked", "refused", "unknown", "tenants deleted")
#: Faults in a row can keep a message whose ack was lost from being sent again within the window.
HARMLESS += ("repeated after the window",)
DUPLICATE_WINDOW_S = 120


def audit_stream(client, stream, expected):
    """`expected` has the count of each key."""
    seen = {key: array("d", [0]) * (n + 1) for key, n in expected.items()}
    highest = Counter()
    names = ("stored", "invented", "repeated", "repeated after the window", "out of order")
    found = Counter(dict.fromkeys(names, 0))

    def visit(message):
        if message.subject.endswith(".stranger"):
            return
        key, n = map(int, message.data.split())
        found["stored"] += 1
        if not 0 < n <= expected.get(key, 0):
            found["invented"] += 1
        elif seen[key][n]:
            is_late = message.at_s - seen[key][n] >= DUPLICATE_WINDOW_S
            found["repeated after the window" if is_late else "repeated"] += 1
            seen[key][n] = message.at_s
        else:
            seen[key][n] = message.at_s
            found["out of order"] += n < highest[key]
            highest[key] = max(n, highest[key])

    client.scan(stream, visit)
    return {**found, "lost": sum(marks[1:].count(0) for marks in seen.values())}


def audit_unknown(conn, client, events_stream):
    """An outcome may be unknown only if the broker has no event of its ack."""
    sql = "SELECT stream_seq FROM relay_deliveries WHERE status = 'error' AND reason = ?"
    unknown, acked = {seq for (seq,) in conn.execute(sql, (Why.UNKNOWN,))}, set()

    def visit(message):
        if ".ACK." in message.subject and (seq := json.loads(message.data).get("stream_seq")):
            acked.update(unknown & {seq})

    if unknown:
        client.scan(events_stream, visit)
    return {"acks overlooked": len(acked)}


def audit_ledger(conn, journal):
    """Only "falsely acked" means anything while messages are on their way."""
    sql = """
    SELECT o.message_id, d.status FROM relay_outbox AS o
    LEFT JOIN relay_deliveries AS d ON d.outbox_id = o.id WHERE o.subject = 'tracked.event'
    """
    # The journal is read second, so that it has every message whose ack the ledger knew of.
    ledger = conn.execute(sql).fetchall()
    lines = set(journal.read_bytes().splitlines())
    names = ("acked", "refused", "unknown", "falsely acked", "never received", "unsettled")
    found = Counter(dict.fromkeys(names, 0))
    for message_id, status in ledger:
        handled, refused = (prefix + message_id.encode() in lines for prefix in (b"", REFUSED))
        if status == "acked":
            found["acked" if handled else "falsely acked"] += 1
        elif not (handled or refused):
            found["never received"] += 1
        elif status == "error":
            found["refused" if refused else "unknown"] += 1
        else:
            found["unsettled"] += 1
    return {"tracked": len(ledger), **found}
