"""Any SQLite value in any producer column is sent as expected, or dead with its cause."""

import json

import apsw
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from relay.clock import now_ms
from tests.support import outbox
from tests.support.processes import cli_json
from tests.support.waiting import until

COLUMNS = ("subject", "body", "key", "headers", "message_id", "deliver_at_ms")


class RawText(bytes):
    """Stored as TEXT, whether or not it is UTF-8."""


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=5), inner),
    max_leaves=4,
)
values = st.one_of(
    st.none(),
    st.integers(-(2**63), 2**63 - 1),
    st.floats(),
    st.text(max_size=20),
    st.binary(max_size=20),
    st.binary(max_size=20).map(RawText),
    st.text(max_size=6).map("orders.".__add__),
    json_values.map(json.dumps),
    st.dictionaries(st.sampled_from(["A", "b-c", "Nats-X"]), json_values).map(json.dumps),
)
rows = st.dictionaries(st.sampled_from(COLUMNS), values, min_size=1, max_size=2)


def insert(conn, given):
    columns = {"subject": "orders.created", "body": "x", **given}
    marks = ", ".join("CAST(? AS TEXT)" if type(v) is RawText else "?" for v in columns.values())
    sql = f"INSERT INTO relay_outbox ({', '.join(columns)}) VALUES ({marks})"
    conn.execute(sql, [bytes(v) if type(v) is RawText else v for v in columns.values()])
    return conn.last_insert_rowid()


@pytest.mark.slow
def test_no_value_is_stuck_garbled_or_fatal(db, conn, client, relay_to_orders):
    daemon = relay_to_orders("--on-dead", "skip", "--max-attempts", 1).ready()
    written = {}

    @settings(max_examples=40, suppress_health_check=list(HealthCheck))
    @given(st.lists(rows, min_size=20, max_size=20))
    def write(batch):
        written.update({insert(conn, row): row for row in batch})

    write()
    waits = "typeof(deliver_at_ms) IN ('integer', 'real') AND deliver_at_ms BETWEEN ? AND 1.8e308"
    stuck = f"SELECT id FROM relay_outbox WHERE status = 'pending' AND NOT ({waits})"
    delayed_too = "SELECT id FROM relay_outbox WHERE status = 'pending' AND deliver_at_ms IS NULL"
    until(lambda: not conn.execute(f"{stuck} UNION {delayed_too}", (now_ms(),)).fetchall())

    stream = {message.seq: message for message in client.messages("ORDERS")}
    by_id = {message.message_id.encode(): message for message in stream.values()}
    as_bytes = ", ".join(f"CAST({name} AS BLOB)" for name in ("message_id", "subject", "body"))
    sql = f"SELECT id, status, last_error, {as_bytes} FROM relay_outbox WHERE status <> 'pending'"
    outcomes = conn.execute(sql).fetchall()
    ids = [outcome[3] for outcome in outcomes]
    for id_, status, error, message_id, subject, body in outcomes:
        if status == "dead":
            assert any(name in error for name in written[id_]), (written[id_], error)
        elif ids.count(message_id) == 1:
            message = by_id[message_id]
            assert (message.subject.encode(), message.data) == (subject, body or b"")
    assert min(outbox.count(conn, "dead"), len(stream)) > 50
    assert daemon.metric("relay_broker_connects_total") == 1
    assert len(cli_json("list", "--db", db, "--limit", 10_000)) == len(written)
    assert cli_json("status", "--db", db)["dead"] == outbox.count(conn, "dead")


def test_status_that_the_relay_would_never_see_is_refused_at_insert(conn):
    with pytest.raises(apsw.ConstraintError):
        outbox.insert(conn, status="Pending")
