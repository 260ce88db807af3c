"""The pump's rules against a model of the table, the wire and the stream.

Whatever the interleaving: no row is lost, a key's rows first reach the stream in id order, and
once the broker behaves, everything that is not behind a dead row is published.
"""

from dataclasses import dataclass

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from relay.daemon.schedule import Policy, Schedule
from relay.outbox.row import Failure, Reason, Row

REFUSALS = [Reason.NO_STREAM, Reason.DENIED, Reason.STREAM_FULL, Reason.INVALID, Reason.UNAVAILABLE]

new_rows = st.tuples(
    st.sampled_from([None, b"a", b"a", b"b", b"c"]),
    st.sampled_from(["one", "one", "two", "unbatched"]),
    st.sampled_from(["plain"] * 8 + ["delayed", "invalid"]),
)


@dataclass
class Stored:
    key: bytes | None
    subject: str
    kind: str
    due_at_ms: int
    status: str = "pending"
    refusals: int = 0


class Relay(RuleBasedStateMachine):
    @initialize(max_attempts=st.sampled_from([None, 2]), hold=st.booleans())
    def begin(self, max_attempts, hold):
        self.policy = Policy(max_attempts, hold)
        self.table = {}
        self.stream = []
        #: Rows that an operator, or the policy "skip", let their keys go on without.
        self.passed = set()
        self.now_ms = 0
        self.unrecorded = []
        self.restart(crash=True)

    def load(self, id_):
        row = self.table[id_]
        assert row.status == "pending"
        problem = "bad" if row.kind == "invalid" else None
        timing = (
            row.due_at_ms,
            row.due_at_ms if row.kind == "delayed" else None,
            row.refusals,
            problem,
        )
        return Row(id_, b"", row.key, row.subject, {}, b"", 10, *timing)

    def store(self, row):
        if row.id not in self.stream:
            self.stream.append(row.id)

    def note_setbacks(self):
        for setback in self.schedule.setbacks:
            self.table[setback.row.id].refusals += setback.failure.reason.is_definite
            if setback.retry_at_ms is None:
                assert setback.failure.reason is Reason.INVALID or self.policy.max_attempts
                self.unrecorded.append((setback.row.id, "dead"))
                if not self.policy.dead_holds_key:
                    self.passed.add(setback.row.id)
        self.schedule.setbacks = []

    @rule(rows=st.lists(new_rows, min_size=1, max_size=6))
    def commit(self, rows):
        for key, subject, kind in rows:
            due_at_ms = self.now_ms + 5000 * (kind == "delayed")
            self.table[len(self.table) + 1] = Stored(key, subject, kind, due_at_ms)

    @rule(page=st.integers(1, 8), room=st.integers(1, 8), batch=st.booleans())
    def go_round(self, page, room, batch):
        schedule = self.schedule
        schedule.release_due(self.now_ms / 1000, self.now_ms)
        schedule.recall(lambda ids: [self.load(id_) for id_ in ids[:room]], page, self.now_ms)
        ids = [i for i, row in self.table.items() if i > self.cursor and row.status == "pending"]
        self.cursor = max([self.cursor, *ids[:page]])
        schedule.admit([self.load(id_) for id_ in ids[:page]], self.now_ms)
        if batch:
            route = {"one": "S", "two": "S"}.get
            self.batch = schedule.take_batch(route, 2, room + 1) or self.batch
        self.singles += schedule.take(room)
        self.note_setbacks()

    @precondition(lambda self: self.singles)
    @rule(data=st.data(), answer=st.sampled_from(["ack"] * 4 + ["lost", "ack lost", *REFUSALS]))
    def answer(self, data, answer):
        row = self.singles.pop(data.draw(st.integers(0, len(self.singles) - 1)))
        self.settle(row, answer)

    def settle(self, row, answer):
        if answer in ("ack", "ack lost"):
            self.store(row)
        if answer == "ack":
            self.schedule.acked(row)
            self.unrecorded.append((row.id, "published"))
        else:
            reason = answer if isinstance(answer, Reason) else Reason.TIMEOUT
            self.schedule.failed(row, Failure(reason, ""), self.now_ms / 1000, self.now_ms)
            self.note_setbacks()

    @precondition(lambda self: self.batch)
    @rule(stored=st.integers(0, 9), told=st.integers(0, 9))
    def end_batch(self, stored, told):
        batch, self.batch = self.batch, []
        for row in batch[:stored]:
            self.store(row)
        acknowledged = batch[: min(stored, told)]
        self.schedule.end_batch(batch, len(acknowledged))
        self.unrecorded += [(row.id, "published") for row in acknowledged]

    @rule()
    def record(self):
        for id_, status in self.unrecorded:
            self.table[id_].status = status
        self.unrecorded = []

    @rule(ms=st.sampled_from([100, 1000, 31_000]))
    def wait(self, ms):
        self.now_ms += ms

    @rule(crash=st.booleans(), arrive=st.integers(0, 9))
    def restart(self, crash, arrive=0):
        """A disconnect writes the outcomes at hand, and a crash does not."""
        if arrive:
            for row in self.singles[:arrive] + self.batch[:arrive]:
                self.store(row)
        if crash:
            self.unrecorded = []
        self.record()
        dead = [(row.key, id_) for id_, row in self.table.items() if row.status == "dead"]
        self.schedule = Schedule(self.policy, {key: id_ for key, id_ in dead[::-1] if key})
        self.cursor, self.singles, self.batch = 0, [], []

    @rule(discard=st.booleans())
    def repair(self, discard):
        self.record()
        for id_, row in self.table.items():
            if row.status == "dead":
                row.status, row.refusals = "discarded" if discard else "pending", 0
                row.kind = "plain" if row.kind == "invalid" else row.kind
                if discard:
                    self.passed.add(id_)
        self.restart(crash=False)

    @invariant()
    def published_rows_are_in_the_stream(self):
        published = {id_ for id_, row in self.table.items() if row.status == "published"}
        assert published <= set(self.stream)

    @invariant()
    def no_row_is_early_or_overtakes(self):
        for position, id_ in enumerate(self.stream):
            row = self.table[id_]
            assert row.due_at_ms <= self.now_ms
            assert row.kind != "invalid"
            for earlier in range(1, id_) if row.key and row.kind != "delayed" else ():
                other = self.table[earlier]
                if other.key == row.key and other.kind != "delayed" and earlier not in self.passed:
                    assert earlier in self.stream[:position]

    @invariant()
    def open_rows_are_counted(self):
        pending = sum(r.status == "pending" for i, r in self.table.items() if i <= self.cursor)
        assert self.schedule.open + len(self.unrecorded) == pending
        assert self.schedule.loaded_bytes == 10 * self.schedule.loaded

    def teardown(self):
        if not hasattr(self, "table"):
            return
        for number in range(3 * len(self.table) + 5):
            self.wait(31_000)
            self.go_round(8, 8, batch=number % 2 == 0)
            if self.batch:
                self.end_batch(9, 9)
            while self.singles:
                self.settle(self.singles.pop(0), "ack")
        self.record()
        self.no_row_is_early_or_overtakes()
        assert self.schedule.loaded == 0
        dead_keys = set()
        for row in self.table.values():
            assert row.status != "pending" or row.key in dead_keys
            if row.status == "dead" and row.key and self.policy.dead_holds_key:
                dead_keys.add(row.key)


TestRelay = Relay.TestCase
TestRelay.settings = settings(max_examples=300, stateful_step_count=60)
