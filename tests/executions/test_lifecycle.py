"""Each transition, with the events that announce it."""

import enum
import json

import pytest

import relay
from relay import executions, frames
from relay.executions import Progress, Retry
from tests.executions.helpers import dump, history, names, state, sweep


def test_an_execution_is_created_claimed_and_completed(conn, clock):
    made = executions.create(conn, "emails", {"to": "é"}, capabilities=["smtp"])
    assert (made.state, made.created, made.attempt, made.result) == ("waiting", True, 0, None)
    clock.advance(1)
    lease = executions.claim(conn, "emails", worker="w1", capabilities=["smtp"], ttl=30.0)
    assert (lease.execution_id, lease.attempt, lease.payload) == (made.id, 0, '{"to":"é"}'.encode())
    running = executions.get(conn, made.id)
    assert (running.worker, running.lease_expires_at_ms) == ("w1", clock.ms + 30_000)
    clock.advance(1)
    executions.complete(conn, lease, "sent")
    done = executions.get(conn, made.id)
    assert (done.state, done.result, done.worker) == ("completed", b"sent", None)
    times = done.created_at_ms, done.started_at_ms, done.finished_at_ms
    assert times == (clock.ms - 2000, clock.ms - 1000, clock.ms)
    assert names(conn, made.id) == [
        "lifecycle.created",
        "lease.acquired",
        "lease.released",
        "completion.completed",
    ]


def test_an_event_is_an_outbox_row_with_the_namespace_and_tags(conn, clock):
    executions.create(conn, "emails", execution_id="job", namespace="acme", tags={"tier": "gold"})
    lease = executions.claim(conn, "emails", worker="w1", ttl=5)
    subject, key, body = conn.execute("SELECT subject, key, body FROM relay_outbox").fetchall()[1]
    assert (subject, key) == ("executions.acme.emails.lease.acquired", "execution:job")
    assert json.loads(body) == {
        "execution_id": "job",
        "kind": "lease",
        "type": "acquired",
        "state": "running",
        "attempt": 0,
        "occurred_at_ms": clock.ms,
        "namespace": "acme",
        "lane": "emails",
        "tags": {"tier": "gold"},
        "lease_id": lease.id,
        "lease_epoch": 1,
        "worker": "w1",
        "expires_at_ms": clock.ms + 5000,
    }


def test_a_lane_may_be_a_member_of_a_text_enum(conn):
    lanes = enum.Enum("Lanes", {"MAIL": "emails"}, type=str)
    executions.create(conn, lanes.MAIL, execution_id="job", capabilities=[lanes.MAIL])
    assert history(conn)[0].subject == "executions.default.emails.lifecycle.created"
    assert executions.claim(conn, lanes.MAIL, capabilities=["emails"])


@pytest.mark.parametrize(
    ("given", "stored"), [(b"\xff\x00", b"\xff\x00"), ("", b""), ([1], b"[1]"), (None, b"null")]
)
def test_payloads_and_results_come_back_as_bytes(conn, given, stored):
    made = executions.create(conn, "emails", given)
    lease = executions.claim(conn, "emails")
    executions.complete(conn, lease, given)
    assert made.payload == lease.payload == executions.get(conn, made.id).result == stored


def test_repeating_an_id_changes_nothing_and_says_so(conn, lease):
    before = dump(conn)
    again = executions.create(conn, "other", b"new", execution_id="job", capabilities=["x"])
    assert (again.created, again.state, again.payload) == (False, "running", b"payload")
    assert dump(conn) == before


def test_a_rollback_takes_the_execution_and_its_event(conn):
    before = dump(conn)
    conn.execute("BEGIN")
    executions.create(conn, "emails")
    conn.execute("ROLLBACK")
    assert dump(conn) == before


def test_progress_keeps_omitted_fields_and_starts_afresh_with_each_attempt(conn, clock, lease):
    executions.progress(conn, lease)
    assert executions.get(conn, "job").progress is None
    executions.progress(conn, lease, message="rendering")
    assert executions.get(conn, "job").progress == Progress(None, "rendering")
    executions.progress(conn, lease, percent=0)
    assert executions.get(conn, "job").progress == Progress(0, "rendering")
    executions.progress(conn, lease, message="")
    assert executions.get(conn, "job").progress == Progress(0, "")
    assert names(conn) == ["lifecycle.created", "lease.acquired"]
    executions.fail(conn, lease, "no")
    assert executions.get(conn, "job").progress is None


@pytest.mark.parametrize(
    ("retry", "waits"),
    [
        (None, [1, 2, 4]),
        (Retry(retries=8), [1, 2, 4, 8, 16, 32, 60, 60]),
        (Retry.fixed(90, retries=2), [90, 90]),
        (Retry(retries=0), []),
    ],
)
def test_retries_wait_for_their_backoff_and_run_out(conn, clock, retry, waits):
    executions.create(conn, "emails", execution_id="job", retry=retry)
    started_at_ms = clock.ms
    for wait in waits:
        assert executions.fail(conn, executions.claim(conn, "emails"), "again") == "waiting"
        assert names(conn)[-2:] == ["lease.released", "lifecycle.retrying"]
        clock.advance(wait - 0.001)
        assert executions.claim(conn, "emails") is None
        clock.advance(0.001)
    assert executions.fail(conn, executions.claim(conn, "emails"), "the last") == "failed"
    found = executions.get(conn, "job")
    assert (found.attempt, found.last_failure, found.retries_left) == (len(waits), "the last", 0)
    assert found.started_at_ms == started_at_ms
    assert names(conn)[-2:] == ["lease.released", "completion.failed"]


def test_a_permanent_failure_is_not_retried_and_any_reason_can_be_stored(conn, lease):
    executions.fail(conn, lease, ValueError("\udc80" + "x" * 2_000_000), permanent=True)
    found = executions.get(conn, "job")
    assert (found.state, found.attempt, len(found.last_failure)) == ("failed", 0, 4096)
    assert history(conn)[-1].details == {"reason": found.last_failure, "permanent": True}


def test_a_renewed_lease_lasts_and_then_lapses_like_a_failure(conn, clock, lease):
    clock.advance(29)
    assert executions.renew(conn, lease).expires_at_ms == clock.ms + 30_000
    clock.advance(29.999)
    sweep(conn)
    executions.progress(conn, lease, 1)
    clock.advance(0.001)
    sweep(conn)
    assert [(e.name, e.attempt) for e in history(conn)[2:]] == [
        ("lease.renewed", 0),
        ("lease.expired", 0),
        ("lifecycle.retrying", 1),
    ]
    found = executions.get(conn, "job")
    assert (found.state, found.due_at_ms) == ("waiting", clock.ms + 1000)
    assert found.last_failure == "the lease of worker 'w1' expired"


def _lapse(conn, clock, lease):
    clock.advance(30)


def _claim_anew(conn, clock, lease):
    clock.advance(31)
    assert executions.claim(conn, "emails", worker="w1").attempt == 1


def _resume_the_same_attempt(conn, clock, lease):
    executions.suspend(conn, lease, "gate", timeout=0)
    assert executions.claim(conn, "emails", worker="w1").attempt == 0


@pytest.mark.parametrize(
    "lose",
    [
        _lapse,
        _claim_anew,
        _resume_the_same_attempt,
        lambda conn, clock, lease: executions.complete(conn, lease),
        lambda conn, clock, lease: executions.cancel(conn, "job"),
        lambda conn, clock, lease: conn.execute("DELETE FROM relay_executions"),
    ],
)
def test_a_lost_lease_changes_nothing(conn, clock, lease, lose):
    lose(conn, clock, lease)
    before = dump(conn)
    for call, *arguments in [
        (executions.renew,),
        (executions.progress, 5),
        (executions.complete,),
        (executions.fail, "why"),
        (executions.suspend, "gate"),
        (frames.append, "line"),
    ]:
        with pytest.raises(relay.LeaseLost):
            call(conn, lease, *arguments)
    assert dump(conn) == before


def test_a_lease_that_was_rolled_back_is_not_the_next_holders(conn):
    executions.create(conn, "emails")
    conn.execute("BEGIN")
    phantom = executions.claim(conn, "emails", worker="w1")
    conn.execute("ROLLBACK")
    real = executions.claim(conn, "emails", worker="w1")
    assert (phantom.attempt, phantom.epoch) == (real.attempt, real.epoch)
    with pytest.raises(relay.LeaseLost):
        executions.complete(conn, phantom)


@pytest.mark.parametrize("reach", ["waiting", "running", "suspended"])
def test_a_deadline_ends_an_execution_in_any_state(conn, clock, reach):
    executions.create(conn, "emails", execution_id="job", deadline=clock.after(10))
    lease = None if reach == "waiting" else executions.claim(conn, "emails")
    if reach == "suspended":
        executions.suspend(conn, lease, "gate", timeout=20)
    earlier = names(conn)
    clock.advance(100)
    assert executions.claim(conn, "emails") is None
    assert (state(conn), names(conn)) == ("expired", [*earlier, "completion.expired"])
    assert history(conn)[-1].details["previous_state"] == reach


def test_nothing_completes_after_its_deadline_even_before_a_sweep(conn, clock):
    executions.create(conn, "emails", deadline=clock.after(10))
    lease = executions.claim(conn, "emails")
    clock.advance(10)
    with pytest.raises(relay.LeaseLost, match="deadline"):
        executions.complete(conn, lease)


def test_a_late_sweep_tells_the_lapse_before_the_deadline(conn, clock):
    executions.create(conn, "emails", execution_id="job", deadline=clock.after(10))
    executions.claim(conn, "emails", ttl=5)
    clock.advance(100)
    sweep(conn)
    assert names(conn)[2:] == ["lease.expired", "lifecycle.retrying", "completion.expired"]


def test_a_clock_set_back_does_not_stretch_a_lease_or_a_backoff(conn, clock, lease):
    executions.create(conn, "sms")
    executions.fail(conn, executions.claim(conn, "sms"), "later")
    clock.advance(-3600)
    sweep(conn)
    clock.advance(1)
    assert executions.claim(conn, "sms")
    assert state(conn) == "running"
    clock.advance(30)
    assert executions.claim(conn, "emails").attempt == 1


def test_a_signal_resumes_the_same_attempt_and_rides_on_the_lease(conn, lease):
    assert (lease.signal, lease.timed_out) == (None, False)
    executions.progress(conn, lease, 40)
    assert executions.suspend(conn, lease, "approval") == "suspended"
    executions.signal(conn, "job", "elsewhere")
    assert (state(conn), executions.get(conn, "job").waitpoint) == ("suspended", "approval")
    assert executions.signal(conn, "job", "approval", {"ok": 1}, signal_id="s1", source="ann")
    resumed = executions.claim(conn, "emails")
    signal = resumed.signal
    assert (resumed.attempt, resumed.timed_out, resumed.waitpoint) == (0, False, "approval")
    assert (signal.id, signal.source, signal.payload) == ("s1", "ann", b'{"ok":1}')
    assert executions.get(conn, "job").progress.percent == 40
    assert [e.details["resumed"] for e in history(conn) if e.kind == "signal"] == [False, True]


def test_early_signals_are_kept_and_each_ends_one_wait(conn, lease):
    for signal_id in ("z", "a"):
        executions.signal(conn, "job", "gate", signal_id=signal_id)
    for signal_id in ("z", "a"):
        assert executions.suspend(conn, lease, "gate", timeout=5) == "waiting"
        assert history(conn)[-1].details["signal_id"] == signal_id
        lease = executions.claim(conn, "emails")
        assert lease.signal.id == signal_id
    assert executions.suspend(conn, lease, "gate") == "suspended"


def test_a_repeated_signal_id_is_ignored_even_after_the_end(conn, lease):
    executions.signal(conn, "job", "gate", signal_id="s1")
    executions.complete(conn, lease)
    before = dump(conn)
    assert executions.signal(conn, "job", "gate", signal_id="s1") is False
    assert dump(conn) == before


def test_a_signal_outlives_the_crash_of_the_worker_that_got_it(conn, clock, lease):
    executions.suspend(conn, lease, "gate")
    executions.signal(conn, "job", "gate", signal_id="s1")
    executions.claim(conn, "emails")
    clock.advance(31)
    retried = executions.claim(conn, "emails")
    assert (retried.attempt, retried.signal.id) == (1, "s1")


def test_the_lease_after_a_timeout_says_so(conn, clock, lease):
    executions.suspend(conn, lease, "gate", timeout=5)
    clock.advance(4.999)
    assert executions.claim(conn, "emails") is None
    clock.advance(0.001)
    resumed = executions.claim(conn, "emails")
    assert (resumed.attempt, resumed.timed_out, resumed.signal) == (0, True, None)
    assert names(conn)[-2:] == ["lifecycle.timed_out", "lease.acquired"]


def test_a_replay_starts_clean_with_all_retries_and_no_spent_deadline(conn, clock):
    options = {"deadline": clock.after(10), "retry": Retry.fixed(0, retries=1)}
    executions.create(conn, "emails", execution_id="job", **options)
    executions.fail(conn, executions.claim(conn, "emails"), "once")
    executions.suspend(conn, executions.claim(conn, "emails"), "gate", timeout=0)
    executions.complete(conn, executions.claim(conn, "emails"), "old")
    clock.advance(20)
    executions.replay(conn, "job")
    found = executions.get(conn, "job")
    assert (found.state, found.attempt, found.retries_left) == ("waiting", 2, 1)
    assert (found.result, found.finished_at_ms, found.deadline_at_ms) == (None, None, None)
    assert names(conn)[-1] == "operator.replayed"
    assert executions.claim(conn, "emails").timed_out is False
    executions.cancel(conn, "job", "enough")
    executions.replay(conn, "job", deadline=clock.after(7))
    assert executions.get(conn, "job").deadline_at_ms == clock.ms + 7000


def test_a_replay_starts_with_no_signal_but_still_knows_their_ids(conn, lease):
    executions.suspend(conn, lease, "approval")
    for click in ("first", "second"):
        executions.signal(conn, "job", "approval", signal_id=click)
    executions.complete(conn, executions.claim(conn, "emails"))
    executions.replay(conn, "job")
    assert executions.suspend(conn, executions.claim(conn, "emails"), "approval") == "suspended"
    assert not executions.signal(conn, "job", "approval", signal_id="second")
    executions.signal(conn, "job", "approval", signal_id="third")
    assert [signal.id for signal in executions.claim(conn, "emails").signals] == ["third"]


def test_a_lease_has_every_signal_that_the_run_has_used(conn, lease):
    executions.signal(conn, "job", "never awaited")
    for waitpoint in ("approval", "payment"):
        executions.suspend(conn, lease, waitpoint)
        executions.signal(conn, "job", waitpoint, waitpoint.upper())
        lease = executions.claim(conn, "emails")
    used = [(signal.waitpoint, signal.payload) for signal in lease.signals]
    assert used == [("approval", b"APPROVAL"), ("payment", b"PAYMENT")]
    assert lease.signal == lease.signals[-1]
