"""Any sequence of calls, ticks and rollbacks, against a model that shares no code with them."""

from copy import deepcopy
from dataclasses import dataclass, field
from itertools import pairwise
from unittest import mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import relay
from relay import executions
from tests.executions.helpers import Clock, counts, history

TERMINAL = {"completed", "failed", "expired", "cancelled"}
NEVER = float("inf")
BACKOFF_MS = 2000

_picks = st.integers(0, 5)
_gates = st.sampled_from(["left", "right"])
_priorities = st.integers(0, 1)


@dataclass
class Job:
    id: str
    priority: int
    retries: int
    deadline: float
    state: str = "waiting"
    attempt: int = 0
    failures: int = 0
    timer: float = 0
    owner: str | None = None
    gate: str | None = None
    woken_by: str | None = None
    seen: set = field(default_factory=set)
    kept: list = field(default_factory=list)
    told: list = field(default_factory=lambda: [("lifecycle.created", 0)])

    def tell(self, name, state=None):
        self.told.append((name, self.attempt))
        self.state = state or self.state

    def fail(self, how, at, permanent=False):
        self.tell(how)
        if permanent or self.failures == self.retries:
            self.tell("completion.failed", "failed")
        else:
            self.failures += 1
            self.attempt += 1
            self.timer = at + BACKOFF_MS
            self.tell("lifecycle.retrying", "waiting")

    def wake(self, cause):
        self.state, self.timer, self.woken_by = "waiting", 0, cause

    def age(self, now):
        if self.timer <= now and self.timer < self.deadline:
            if self.state == "running":
                self.fail("lease.expired", self.timer)
            elif self.state == "suspended":
                self.wake("timeout")
                self.tell("lifecycle.timed_out")
        if self.deadline <= now and self.state not in TERMINAL:
            self.tell("completion.expired", "expired")


class Executions(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.clock = Clock()
        self.patch = mock.patch("relay.clock.now_ms", self.clock.now_ms)
        self.patch.start()
        self.conn = relay.connect(":memory:")
        relay.migrate(self.conn)
        self.jobs = []
        self.at_begin = None
        #: Every lease ever handed out, newest first, the rolled-back ones too.
        self.leases = []

    def teardown(self):
        self.patch.stop()
        self.conn.close()

    @initialize(retries=st.integers(0, 2), deadline=st.none() | st.integers(1, 12))
    def start(self, retries, deadline):
        self.create(0, 0, retries, deadline)
        self.claim(4)

    @rule(
        n=st.integers(0, 2),
        priority=_priorities,
        retries=st.integers(0, 2),
        deadline=st.none() | st.integers(0, 12),
    )
    def create(self, n, priority, retries, deadline):
        made = executions.create(
            self.conn,
            "lane",
            execution_id=f"e{n}",
            priority=priority,
            retry=executions.Retry.fixed(BACKOFF_MS / 1000, retries),
            deadline=None if deadline is None else self.clock.after(deadline),
        )
        assert made.created == all(job.id != made.id for job in self.jobs)
        if made.created:
            self.jobs.append(Job(made.id, priority, retries, self.later(deadline)))

    def later(self, seconds):
        return NEVER if seconds is None else self.clock.ms + seconds * 1000

    @rule(seconds=st.integers(1, 3), ttl=st.integers(1, 6))
    def wait_and_claim(self, seconds, ttl):
        self.tick(seconds)
        self.claim(ttl)

    @rule(seconds=st.integers(1, 3))
    def tick(self, seconds):
        self.clock.advance(seconds)

    @rule(ttl=st.integers(1, 6))
    def claim(self, ttl):
        lease = executions.claim(self.conn, "lane", worker="w", ttl=ttl)
        for job in self.jobs:
            job.age(self.clock.ms)
        due = [job for job in self.jobs if job.state == "waiting" and job.timer <= self.clock.ms]
        if not due:
            assert lease is None
            return
        job = max(due, key=lambda job: job.priority)
        woken_by = "timeout" if lease.timed_out else lease.signal and lease.signal.id
        assert (lease.execution_id, lease.attempt, woken_by) == (job.id, job.attempt, job.woken_by)
        job.owner, job.timer = lease.id, self.later(ttl)
        job.tell("lease.acquired", "running")
        self.leases.insert(0, lease)

    def owned_by(self, lease):
        for job in self.jobs:
            holds = (job.state, job.owner) == ("running", lease.id)
            if holds and self.clock.ms < min(job.timer, job.deadline):
                return job
        return None

    def with_lease(self, pick, call, *arguments, **options):
        """Mostly a good lease, where there is one. Returns its job if the call must have worked."""
        good = [lease for lease in self.leases if self.owned_by(lease)]
        among = good if good and pick < 4 else self.leases
        lease = among[pick % len(among)]
        if job := self.owned_by(lease):
            call(self.conn, lease, *arguments, **options)
        else:
            with pytest.raises(relay.LeaseLost):
                call(self.conn, lease, *arguments, **options)
        return job

    @rule(pick=_picks, ttl=st.integers(1, 6))
    def renew(self, pick, ttl):
        if job := self.with_lease(pick, executions.renew, ttl):
            job.timer = self.later(ttl)
            job.tell("lease.renewed")

    @rule(pick=_picks)
    def complete(self, pick):
        if job := self.with_lease(pick, executions.complete):
            job.tell("lease.released")
            job.tell("completion.completed", "completed")

    @rule(pick=_picks, permanent=st.booleans())
    def fail(self, pick, permanent):
        if job := self.with_lease(pick, executions.fail, "why", permanent=permanent):
            job.fail("lease.released", self.clock.ms, permanent)

    @rule(pick=_picks, gate=_gates, timeout=st.none() | st.integers(0, 4))
    def suspend(self, pick, gate, timeout):
        if job := self.with_lease(pick, executions.suspend, gate, timeout=timeout):
            job.gate, job.timer = gate, self.later(timeout)
            job.tell("lease.released")
            job.tell("lifecycle.suspended", "suspended")
            if early := next((kept for kept in job.kept if kept[0] == gate), None):
                job.kept.remove(early)
                job.wake(early[1])

    def is_legal(self, allowed, job, call, *arguments, **options):
        if allowed:
            call(self.conn, job.id, *arguments, **options)
        else:
            with pytest.raises(relay.IllegalTransition):
                call(self.conn, job.id, *arguments, **options)
        return allowed

    def job(self, pick):
        return self.jobs[pick % len(self.jobs)]

    @rule(pick=_picks, gate=_gates, id_=st.sampled_from("stuv"))
    def signal(self, pick, gate, id_):
        job = self.job(pick)
        if id_ in job.seen:
            assert not executions.signal(self.conn, job.id, gate, signal_id=id_)
        elif self.is_legal(job.state not in TERMINAL, job, executions.signal, gate, signal_id=id_):
            job.seen.add(id_)
            job.tell("signal.delivered")
            if (job.state, job.gate) == ("suspended", gate):
                job.wake(id_)
            else:
                job.kept.append((gate, id_))

    @rule(pick=_picks)
    def cancel(self, pick):
        job = self.job(pick)
        if self.is_legal(job.state not in TERMINAL, job, executions.cancel):
            job.tell("completion.cancelled", "cancelled")

    @rule(pick=_picks, priority=_priorities)
    def change_priority(self, pick, priority):
        job = self.job(pick)
        if self.is_legal(job.state == "waiting", job, executions.change_priority, priority):
            job.priority = priority
            job.tell("operator.priority_changed")

    @rule(pick=_picks)
    def replay(self, pick):
        job = self.job(pick)
        if self.is_legal(job.state in TERMINAL, job, executions.replay):
            job.attempt, job.failures = job.attempt + 1, 0
            job.deadline = job.deadline if job.deadline > self.clock.ms else NEVER
            job.kept = []
            job.wake(None)
            job.tell("operator.replayed")

    @precondition(lambda self: self.at_begin is None)
    @rule()
    def begin(self):
        self.conn.execute("BEGIN")
        self.at_begin = deepcopy(self.jobs)

    @precondition(lambda self: self.at_begin is not None)
    @rule(commit=st.booleans())
    def end(self, commit):
        self.conn.execute("COMMIT" if commit else "ROLLBACK")
        self.jobs, self.at_begin = self.jobs if commit else self.at_begin, None

    @precondition(lambda self: self.at_begin is None)
    @rule(ttl=st.integers(1, 6))
    def claim_twice_with_a_rollback_between(self, ttl):
        self.begin()
        self.claim(ttl)
        self.end(commit=False)
        self.claim(ttl)

    @invariant()
    def the_events_tell_exactly_the_history(self):
        for job in self.jobs:
            found, events = executions.get(self.conn, job.id), history(self.conn, job.id)
            assert (found.state, found.attempt) == (job.state, job.attempt)
            assert [(event.name, event.attempt) for event in events] == job.told
            assert events[-1].state == job.state
            for earlier, later in pairwise(events):
                assert earlier.kind != "completion" or later.name == "operator.replayed"
        [(rows,)] = self.conn.execute("SELECT count(*) FROM relay_outbox")
        assert rows == sum(len(job.told) for job in self.jobs)

    @invariant()
    def an_execution_has_one_owner_at_most(self):
        accepted = []
        for lease in self.leases:
            try:
                executions.progress(self.conn, lease)
            except relay.LeaseLost:
                continue
            accepted.append(lease)
        assert accepted == [lease for lease in self.leases if self.owned_by(lease)]
        assert len({lease.execution_id for lease in accepted}) == len(accepted)

    @invariant()
    def the_counts_add_up(self):
        for state, executions_in_it in counts(self.conn)["lane"].items():
            assert executions_in_it == sum(job.state == state for job in self.jobs)


TestExecutions = pytest.mark.slow(Executions.TestCase)
TestExecutions.settings = settings(max_examples=150, stateful_step_count=60)
