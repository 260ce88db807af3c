"""Many databases under load, with two daemons that take turns on them, as tenants come and go."""

import json
import multiprocessing
import random
import time
from collections import Counter
from contextlib import closing, suppress

import relay
from tests.soak.audit import audit_stream
from tests.soak.faults import harm_the_broker, harm_the_relay
from tests.soak.load import PRODUCERS, Load, RolledBack
from tests.soak.rig import PATIENCE_S, Rig
from tests.support import outbox
from tests.support.processes import Daemon, descriptor_limit
from tests.support.tenants import Tenants
from tests.support.waiting import until

_KEYS = 3
_DELETIONS = 0.1

_context = multiprocessing.get_context("spawn")


class FleetRig(Rig):
    streams = ("SOAK", "TRACKED")

    def __init__(self, stack, folder, broker, version, durable, seed, databases):
        url, api_prefix = self.start_broker(stack, folder, broker, version, durable)
        self.tenants, self.names = Tenants(folder / "tenants"), range(databases)
        flags = ("--databases", self.tenants.pattern, "--nats", url, "--js-api-prefix", api_prefix)
        flags += ("--ack-timeout", "1s", "--max-attempts", 1)
        with descriptor_limit(1024):
            self.relays = [stack.enter_context(Daemon(folder, *flags)) for _ in range(2)]
        self.load = stack.enter_context(FleetLoad(self.tenants, self.names, folder, seed))

    def faults(self):
        return [harm_the_relay, harm_the_broker]

    def recover(self):
        # Both are active, and a fault meets the first.
        self.relays.reverse()
        super().recover()

    def audit(self):
        self.load.finish()
        deleted = [json.loads(line) for line in self.load.journal.read_text().splitlines()]
        lives = list(deleted)
        for name in self.names:
            with closing(_connect(self.tenants, name)) as conn:
                until(lambda conn=conn: not outbox.count(conn, "pending"), PATIENCE_S)
                lives.append(_last_words(conn))
        counts = {key: n for life in lives for key, n in life["counts"]}
        dead, losses = (sum(life[name] for life in lives) for name in ("dead", "losses"))
        found = Counter(committed=sum(counts.values()))
        found.update(audit_stream(self.client, "SOAK", counts))
        found.update({"dead": dead, "false alarms": losses, "tenants deleted": len(deleted)})
        return found


class FleetLoad(Load):
    """Each producer has its own tenants, and opens one for each transaction."""

    def __init__(self, tenants, names, folder, seed):
        self.journal = folder / "deleted"
        self.journal.touch()
        self._quota, self._made = _context.RawValue("q"), _context.RawArray("q", PRODUCERS)
        shared = tenants, self.journal, self._quota, self._made, seed
        self._producers = [
            _context.Process(target=_produce, args=(number, names[number::PRODUCERS], *shared))
            for number in range(PRODUCERS)
        ]

    def counts(self):
        return dict(enumerate(self._made))


def _connect(tenants, name):
    return relay.connect(tenants.path(name), synchronous="OFF", busy_timeout=120)


def _last_words(conn):
    return {
        "counts": conn.execute("SELECT key, n FROM counts").fetchall(),
        "dead": outbox.count(conn, "dead"),
        "losses": conn.execute("SELECT count(*) FROM relay_stream_losses").get,
    }


def _produce(number, names, tenants, journal, quota, made, seed):
    chance, first_keys, lives = random.Random(f"{seed}/{number}"), {}, 0

    def create(name):
        """As a copy of the template, or empty and then migrated."""
        nonlocal lives
        if chance.random() < 0.5:
            tenants.add(name)
        first_keys[name] = first = (lives * PRODUCERS + number) * _KEYS
        lives += 1
        with closing(_connect(tenants, name)) as conn:
            relay.migrate(conn)
            with relay.transaction(conn):
                conn.execute("CREATE TABLE counts (key INTEGER PRIMARY KEY, n)")
                keys = [(first + key,) for key in range(_KEYS)]
                conn.executemany("INSERT INTO counts VALUES (?, 0)", keys)

    for name in names:
        create(name)
    while True:
        if made[number] >= quota.value:
            time.sleep(0.01)
            continue
        # A few tenants are busy, and the others have time to be closed.
        name = chance.choice(names[:3] if chance.random() < 0.5 else names)
        with closing(_connect(tenants, name)) as conn:
            is_leaving = chance.random() < _DELETIONS and not outbox.count(conn, "pending")
            if is_leaving:
                with journal.open("a") as file:
                    file.write(json.dumps(_last_words(conn)) + "\n")
            else:
                size = chance.choices([1, 5, 50, 1500], [50, 30, 19, 1])[0]
                size = min(quota.value - made[number], size)
                made[number] += _write(conn, chance, first_keys[name], size)
        if is_leaving:
            tenants.delete(name)
            create(name)


def _write(conn, chance, first_key, size):
    """Every tenant chooses the same message ids. Returns how many it committed."""
    count = "UPDATE counts SET n = n + 1 WHERE key = ? RETURNING n"
    doomed = chance.random() < 0.05
    with suppress(RolledBack), relay.transaction(conn):
        for key in chance.choices(range(_KEYS), k=size):
            n = conn.execute(count, (first_key + key,)).get
            body = f"{first_key + key} {-n if doomed else n} ".ljust(100)
            relay.enqueue(conn, "soak.event", body, key=key, message_id=f"{key}-{n}")
        if doomed:
            raise RolledBack
    return 0 if doomed else size
