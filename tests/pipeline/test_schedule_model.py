"""The pipeline's rules against a model of the table, the wire and the stream.

Whatever the interleaving: no row is lost, a key's rows first reach the stream in id order, and
once the broker behaves, everything that is not behind a dead row is published.
"""

import random
from dataclasses import dataclass

import pytest

from relay.broker.publisher import Results
from relay.outbox.row import Ack, Cause, Reason, Row
from relay.pipeline.reader import Stale
from relay.pipeline.schedule import Policy, Schedule

REFUSALS = [Reason.NO_STREAM, Reason.DENIED, Reason.STREAM_FULL, Reason.INVALID, Reason.UNAVAILABLE]

ANSWERS = ["ack"] * 8 + ["lost", "ack lost", *REFUSALS]
KEYS = [None, b"a", b"a", b"a", b"b", b"c"]
SUBJECTS = ["one"] * 5 + ["two", "two", "unbatched"]
KINDS = ["plain"] * 30 + ["delayed", "delayed", "invalid"] + ["follows a"] * 4


@dataclass
class Stored:
    key: bytes | None
    subject: str
    kind: str
    due_at_ms: int
    status: str = "pending"
    refusals: int = 0
    retry_at_ms: int | None = None


def is_batched(rows):
    return all(row.subject != "unbatched" for row in rows)


class Relay:
    def __init__(self, max_attempts, hold, most_waiting):
        self.most_waiting = most_waiting
        self.policy = Policy(max_attempts, hold)
        self.table = {}
        self.stream = []
        #: Rows that an operator, or the policy "skip", let their keys go on without.
        self.passed = set()
        self.now_ms = 0
        self.a_died = False
        self.unrecorded = []
        self.restart(crash=True)

    def load(self, id_):
        row = self.table[id_]
        assert row.status == "pending"
        problem = "bad" if row.kind == "invalid" else None
        timing = (
            row.due_at_ms,
            True,
            row.due_at_ms if row.kind == "delayed" else None,
            row.refusals,
            row.retry_at_ms,
            b"a" if row.kind == "follows a" else None,
            problem,
        )
        return Row(id_, b"", row.key, row.subject, b"", b"", b"", 10, *timing)

    def store(self, row):
        if row.id not in self.stream:
            self.stream.append(row.id)

    def note_failures(self):
        for failure in self.schedule.failures:
            self.table[failure.row.id].refusals += failure.cause.reason.is_definite
            self.table[failure.row.id].retry_at_ms = failure.retry_at_ms
            if failure.retry_at_ms is None:
                assert failure.cause.reason is Reason.INVALID or self.policy.max_attempts
                self.unrecorded.append((failure.row.id, "dead"))
                self.a_died |= failure.row.key == b"a"
                if not self.policy.dead_holds_key:
                    self.passed.add(failure.row.id)
        self.schedule.failures = []

    def commit(self, rows):
        for key, subject, kind in rows:
            due_at_ms = self.now_ms + 5000 * (kind == "delayed")
            self.table[len(self.table) + 1] = Stored(key, subject, kind, due_at_ms)

    def go_round(self, page, room, batch):
        schedule = self.schedule
        try:
            schedule.release_due(self.now_ms / 1000, self.now_ms)
        except Stale:
            self.restart(crash=False)
            self.go_round(page, room, batch)
            return
        schedule.recall(lambda ids: [self.load(id_) for id_ in ids[:room]], page, self.now_ms)
        ids = [i for i, row in self.table.items() if i > self.cursor and row.status == "pending"]
        self.cursor = max([self.cursor, *ids[:page]])
        schedule.admit([self.load(id_) for id_ in ids[:page]], self.now_ms)
        if batch:
            taken = schedule.take_batch(is_batched, 2, room + 1)
            self.batch = taken or self.batch
        self.singles += schedule.take(room)
        self.note_failures()

    def tell(self, results):
        self.schedule.settle(results, self.now_ms / 1000, self.now_ms)

    def settle(self, row, answer):
        if answer in ("ack", "ack lost"):
            self.store(row)
        if answer == "ack":
            self.tell(Results([Ack([row])]))
            self.unrecorded.append((row.id, "published"))
        else:
            reason = answer if isinstance(answer, Reason) else Reason.TIMEOUT
            self.tell(Results(failed=[(row, Cause(reason, ""))]))
            self.note_failures()

    def end_batch(self, stored, told):
        batch, self.batch = self.batch, []
        for row in batch[:stored]:
            self.store(row)
        acknowledged = batch[: min(stored, told)]
        self.tell(Results([Ack(acknowledged)], batch=batch, singly=min(told, 3)))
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
        dead = [(key, id_) for key, id_ in dead[::-1] if key]
        self.schedule = Schedule(self.policy, dead, most_waiting=self.most_waiting)
        self.cursor, self.singles, self.batch = 0, [], []

    def repair(self, discard):
        self.record()
        for id_, row in self.table.items():
            if row.status == "dead":
                row.status, row.refusals = "discarded" if discard else "pending", 0
                row.retry_at_ms = None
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

    def no_follower_overtakes(self, since):
        """Unless a row of the key that it follows has died, or rows may be shelved."""
        for position, id_ in enumerate(self.stream[since:], since):
            if self.table[id_].kind == "follows a" and not self.a_died and self.most_waiting > 99:
                for earlier in range(1, id_):
                    if (other := self.table[earlier]).key == b"a" and other.kind != "delayed":
                        assert earlier in self.stream[:position]

    def open_rows_are_counted(self):
        pending = sum(r.status == "pending" for i, r in self.table.items() if i <= self.cursor)
        assert self.schedule.open + len(self.unrecorded) == pending
        assert self.schedule.queues.loaded_bytes == 10 * self.schedule.queues.loaded

    def drain(self):
        for number in range(2 * len(self.table) + 10):
            self.wait(31_000)
            self.go_round(8, 8, batch=number % 2 == 0)
            if self.batch:
                self.end_batch(9, 9)
            while self.singles:
                self.settle(self.singles.pop(0), "ack")
        self.record()
        self.no_row_is_early_or_overtakes()
        assert self.schedule.queues.loaded == 0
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
@pytest.mark.parametrize("most_waiting", [1000, 2])
def test_any_interleaving_loses_nothing_and_keeps_keys_in_order(max_attempts, hold, most_waiting):
    for seed in range(250 if most_waiting > 2 else 100):
        print("seed", seed)
        chance, relay = random.Random(seed), Relay(max_attempts, hold, most_waiting)
        for _ in range(200):
            stored = len(relay.stream)
            step(relay, chance)
            relay.published_rows_are_in_the_stream()
            relay.open_rows_are_counted()
            relay.no_row_is_early_or_overtakes(since=stored)
            relay.no_follower_overtakes(since=stored)
        relay.drain()
