"""The pipeline's rules against a model of the table, the wire and the stream.

Whatever the interleaving: no row is lost, a key's rows first reach the stream in id order, and
once the broker behaves, everything that is not behind a dead row is published.
"""

import random
from dataclasses import dataclass

import pytest

from relay.outbox.row import Cause, Reason, Row
from relay.pipeline.schedule import Policy, Schedule

REFUSALS = [Reason.NO_STREAM, Reason.DENIED, Reason.STREAM_FULL, Reason.INVALID, Reason.UNAVAILABLE]

ANSWERS = ["ack"] * 8 + ["lost", "ack lost", *REFUSALS]
KEYS = [None, b"a", b"a", b"a", b"b", b"c"]
SUBJECTS = ["one"] * 5 + ["two", "two", "unbatched"]
KINDS = ["plain"] * 30 + ["delayed", "delayed", "invalid"]


@dataclass
class Stored:
    key: bytes | None
    subject: str
    kind: str
    due_at_ms: int
    status: str = "pending"
    refusals: int = 0


class Relay:
    def __init__(self, max_attempts, hold):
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
        return Row(id_, b"", row.key, row.subject, "", None, b"", 10, *timing)

    def store(self, row):
        if row.id not in self.stream:
            self.stream.append(row.id)

    def note_failures(self):
        for failure in self.schedule.failures:
            self.table[failure.row.id].refusals += failure.cause.reason.is_definite
            if failure.retry_at_ms is None:
                assert failure.cause.reason is Reason.INVALID or self.policy.max_attempts
                self.unrecorded.append((failure.row.id, "dead"))
                if not self.policy.dead_holds_key:
                    self.passed.add(failure.row.id)
        self.schedule.failures = []

    def commit(self, rows):
        for key, subject, kind in rows:
            due_at_ms = self.now_ms + 5000 * (kind == "delayed")
            self.table[len(self.table) + 1] = Stored(key, subject, kind, due_at_ms)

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
        self.note_failures()

    def settle(self, row, answer):
        if answer in ("ack", "ack lost"):
            self.store(row)
        if answer == "ack":
            self.schedule.acked(row)
            self.unrecorded.append((row.id, "published"))
        else:
            reason = answer if isinstance(answer, Reason) else Reason.TIMEOUT
            self.schedule.failed(row, Cause(reason, ""), self.now_ms / 1000, self.now_ms)
            self.note_failures()

    def end_batch(self, stored, told):
        batch, self.batch = self.batch, []
        for row in batch[:stored]:
            self.store(row)
        acknowledged = batch[: min(stored, told)]
        self.schedule.end_batch(batch, len(acknowledged))
        self.unrecorded += [(row.id, "published") for row in acknowledged]

    def record(self):
        for id_, status in self.unrecorded:
            self.table[id_].status = status
        self.unrecorded = []

    def wait(self, ms):
        self.now_ms += ms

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

    def repair(self, discard):
        self.record()
        for id_, row in self.table.items():
            if row.status == "dead":
                row.status, row.refusals = "discarded" if discard else "pending", 0
                row.kind = "plain" if row.kind == "invalid" else row.kind
                if discard:
                    self.passed.add(id_)
        self.restart(crash=False)

    def published_rows_are_in_the_stream(self):
        published = {id_ for id_, row in self.table.items() if row.status == "published"}
        assert published <= set(self.stream)

    def no_row_is_early_or_overtakes(self, since=0):
        for position, id_ in enumerate(self.stream[since:], since):
            row = self.table[id_]
            assert row.due_at_ms <= self.now_ms
            assert row.kind != "invalid"
            for earlier in range(1, id_) if row.key and row.kind != "delayed" else ():
                other = self.table[earlier]
                if other.key == row.key and other.kind != "delayed" and earlier not in self.passed:
                    assert earlier in self.stream[:position]

    def open_rows_are_counted(self):
        pending = sum(r.status == "pending" for i, r in self.table.items() if i <= self.cursor)
        assert self.schedule.open + len(self.unrecorded) == pending
        assert self.schedule.loaded_bytes == 10 * self.schedule.loaded

    def drain(self):
        for number in range(len(self.table) + 5):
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


def step(relay, chance):
    small = chance.randint
    weights = {"commit": 8, "round": 30, "answer": 40, "batch": 15, "record": 5, "wait": 8}
    weights |= {"restart": 1, "repair": 1}
    match chance.choices(list(weights), weights.values())[0]:
        case "commit":
            relay.commit([map(chance.choice, (KEYS, SUBJECTS, KINDS)) for _ in range(small(1, 6))])
        case "round":
            relay.go_round(page=small(1, 8), room=small(1, 8), batch=chance.random() < 0.6)
        case "answer" if relay.singles:
            row = relay.singles.pop(chance.randrange(len(relay.singles)))
            relay.settle(row, chance.choice(ANSWERS))
        case "batch" if relay.batch:
            relay.end_batch(stored=small(0, 9), told=small(0, 9))
        case "record":
            relay.record()
        case "wait":
            relay.wait(chance.choice([100, 1000, 31_000]))
        case "restart":
            relay.restart(crash=chance.random() < 0.5, arrive=small(0, 9))
        case "repair":
            relay.repair(discard=chance.random() < 0.5)


@pytest.mark.parametrize("hold", [True, False])
@pytest.mark.parametrize("max_attempts", [None, 2])
def test_any_interleaving_loses_nothing_and_keeps_keys_in_order(max_attempts, hold):
    for seed in range(250):
        print("seed", seed)
        chance, relay = random.Random(seed), Relay(max_attempts, hold)
        for _ in range(200):
            stored = len(relay.stream)
            step(relay, chance)
            relay.published_rows_are_in_the_stream()
            relay.open_rows_are_counted()
            relay.no_row_is_early_or_overtakes(since=stored)
        relay.drain()
