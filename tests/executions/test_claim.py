"""Which execution a claim takes, and what it costs."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import relay
from relay import executions
from relay.executions import Retry
from tests.executions.helpers import counts, steps

# Some are prefixes of others, and some sort apart in UTF-8 and UTF-16.
_capabilities = st.frozensets(st.sampled_from(["a", "a!", "ab", "b", "c", "\uff5e", "😀"]))


def drain(conn, lane="emails", **options):
    claimed = iter(lambda: executions.claim(conn, lane, **options), None)
    return [lease.execution_id for lease in claimed]


@settings(max_examples=150)
@given(st.lists(st.tuples(st.integers(-2, 2), _capabilities), max_size=20), _capabilities)
@pytest.mark.slow
def test_a_worker_gets_all_that_it_can_take_by_priority_then_age(jobs, offered):
    conn = relay.connect(":memory:")
    relay.migrate(conn)
    for n, (priority, needed) in enumerate(jobs):
        executions.create(
            conn, "emails", execution_id=str(n), priority=priority, capabilities=needed
        )
    executions.create(conn, "emails-2", priority=9)
    able = [(-priority, n) for n, (priority, needed) in enumerate(jobs) if needed <= offered]
    assert drain(conn, capabilities=offered) == [str(n) for _, n in sorted(able)]


def test_a_change_of_priority_moves_an_execution(conn):
    for name in "abc":
        executions.create(conn, "emails", execution_id=name)
    executions.change_priority(conn, "c", 1)
    executions.change_priority(conn, "a", -1)
    assert drain(conn) == ["c", "b", "a"]


def test_the_best_of_a_large_backlog_that_falls_due_at_once_goes_first(conn, clock):
    with relay.transaction(conn):
        for _ in range(1100):
            executions.create(conn, "emails", run_at=clock.after(1))
        best = executions.create(conn, "emails", priority=1, run_at=clock.after(2))
    assert executions.claim(conn, "emails") is None
    clock.advance(2)
    assert executions.claim(conn, "emails").execution_id == best.id


def test_more_overdue_executions_than_one_sweep_starve_nothing(conn, clock):
    with relay.transaction(conn):
        for _ in range(350):
            executions.create(conn, "emails", priority=1, deadline=clock.after(1))
        executions.create(conn, "emails", execution_id="good")
    clock.advance(1)
    assert drain(conn) == ["good"]
    assert counts(conn)["emails"]["expired"] == 350


def test_a_lapsed_lease_behind_those_of_another_lane_is_found(conn, clock):
    with relay.transaction(conn):
        for _ in range(250):
            executions.create(conn, "sms")
        drain(conn, "sms", ttl=1)
        executions.create(conn, "emails", execution_id="job", retry=Retry.fixed(0))
        executions.claim(conn, "emails", ttl=2)
    clock.advance(2)
    assert drain(conn) == ["job"]


def test_a_claim_that_finds_nothing_writes_nothing(conn, clock):
    executions.create(conn, "emails", run_at=clock.after(5), deadline=clock.after(9))
    changes = conn.total_changes()
    assert executions.claim(conn, "emails") is None
    assert conn.total_changes() == changes


@pytest.mark.parametrize(
    "crowd",
    [
        lambda n, clock: {},
        lambda n, clock: {"priority": 9, "capabilities": ["gpu"]},
        lambda n, clock: {"priority": 9, "capabilities": [f"host-{n}"]},
        lambda n, clock: {"priority": 9, "capabilities": ["smtp", f"zone-{n}"]},
        lambda n, clock: {"priority": 9, "run_at": clock.after(60), "deadline": clock.after(90)},
    ],
    ids=["ready", "one lacking", "each its own", "partly met", "not due"],
)
def test_a_claim_runs_no_more_instructions_in_a_crowd(conn, clock, crowd):
    costs = []
    for size in (10, 500):
        with relay.transaction(conn):
            for n in range(size):
                executions.create(conn, "emails", **crowd(n, clock))
            executions.create(conn, "emails", capabilities=["smtp"])
        conn.execute("ANALYZE")
        costs.append(steps(conn, lambda: executions.claim(conn, "emails", capabilities=["smtp"])))
    assert costs[1] < costs[0] * 1.2
