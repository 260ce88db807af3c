"""Removing old executions."""

import pytest

import relay
from relay import executions, frames
from relay.executions import retention
from relay.features import holds
from relay.outbox.source import Expiry
from relay.schema.schema import add_part
from relay.sqlite.steps import run_steps
from tests.executions.helpers import count, counts, dump, state


def prune(conn, before_ms):
    return run_steps(conn, retention.prune(conn, Expiry(before_ms, holds(conn))))


def finish(conn, execution_id, payload=None, frame_count=0):
    with relay.transaction(conn):
        executions.create(conn, "old", payload, execution_id=execution_id, capabilities=["a"])
        lease = executions.claim(conn, "old", capabilities=["a"])
        executions.signal(conn, execution_id, "gate")
        for n in range(frame_count):
            frames.append(conn, lease, {"n": n}, "summary")
        executions.complete(conn, lease)


def test_only_what_ended_before_the_cutoff_goes_and_it_leaves_nothing(conn, clock, lease):
    frames.append(conn, lease, "kept")
    before = dump(conn)
    finish(conn, "old", frame_count=3)
    assert sum(prune(conn, clock.ms - 1)) == 0
    assert sum(prune(conn, clock.ms)) == 1
    changed = {table for table, rows in dump(conn).items() if rows != before[table]}
    of_the_outbox = {"relay_outbox", "relay_execution_events"}
    assert changed == {*of_the_outbox, "relay_lanes", "sqlite_sequence"}
    assert set(counts(conn)["old"].values()) == {0}


def test_no_step_is_large_and_none_leaves_a_transaction_open(conn, clock):
    finish(conn, "chatty", frame_count=2500)
    for n in range(450):
        finish(conn, f"e{n}")
    left = [(2500, 451)]
    for _ in prune(conn, clock.ms):
        assert not conn.in_transaction
        left.append((count(conn, "relay_frames"), count(conn, "relay_executions")))
        assert left[-2][0] - left[-1][0] <= 1000
        assert left[-2][1] - left[-1][1] <= 200
    assert left[-1] == (0, 0)


def test_large_payloads_make_smaller_steps(conn, clock):
    for n in range(4):
        finish(conn, f"e{n}", bytes(3_000_000))
    assert list(prune(conn, clock.ms)) == [2, 2]


def test_an_execution_goes_after_its_frames_so_its_id_inherits_none(conn, clock):
    finish(conn, "job", frame_count=1500)
    assert list(prune(conn, clock.ms)) == [0, 0, 1]
    finish(conn, "job", frame_count=1)
    assert (count(conn, "relay_frames"), frames.summary(conn, "job", 0).version) == (1, 1)


@pytest.mark.parametrize("frame_count", [0, 2])
def test_an_execution_that_is_replayed_after_the_plan_stays(conn, clock, frame_count):
    finish(conn, "job", frame_count=frame_count)
    step = next(retention.prune(conn, Expiry(clock.ms, holds(conn))))
    executions.replay(conn, "job")
    assert (list(run_steps(conn, [step])), state(conn)) == ([0], "waiting")
    assert count(conn, "relay_frames") == frame_count


def add_row(conn, table, **values):
    """A row with these values, and 1 wherever else one is required."""
    add_part(conn, "channels")
    columns = conn.execute(f"PRAGMA table_info({table})").fetchall()
    values = {name: 1 for _, name, _, required, *_ in columns if required} | values
    marks = ", ".join("?" * len(values))
    conn.execute(f"INSERT INTO {table} ({', '.join(values)}) VALUES ({marks})", (*values.values(),))


def test_an_unsettled_delivery_keeps_its_execution_and_holds_up_no_other(conn, clock):
    statuses = ["created", "error"] * 110 + ["acked", "closed"]
    for n, status in enumerate(statuses):
        finish(conn, f"e{n}")
        add_row(conn, "relay_deliveries", outbox_id=n, execution_id=f"e{n}", status=status)
    assert (sum(prune(conn, clock.ms)), count(conn, "relay_executions")) == (2, 220)
    conn.execute("UPDATE relay_deliveries SET status = 'acked'")
    assert sum(prune(conn, clock.ms)) == 220


def test_an_event_that_may_yet_get_a_delivery_keeps_its_execution(conn, clock):
    add_row(conn, "relay_channels", name="billing")
    finish(conn, "job")
    assert sum(prune(conn, clock.ms)) == 0
    conn.execute("UPDATE relay_outbox SET status = 'published'")
    assert sum(prune(conn, clock.ms)) == 1
