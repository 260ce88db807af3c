"""Each fault ends with its repair, and returns its name. `more` starts its share of the load."""

import shutil
import time
from contextlib import suppress

from tests.soak.audit import audit_ledger
from tests.soak.load import KEYS
from tests.support.processes import cli
from tests.support.waiting import until

_MOST_STRANGERS = 5000

_DDL = """
CREATE TABLE scratch (a); CREATE INDEX scratch_a ON scratch (a); ALTER TABLE scratch ADD b;
ALTER TABLE scratch RENAME TO renamed; DROP TABLE renamed
"""


def faults_of(broker):
    """A deck to draw from. The dearest fault is the rarest."""
    own = {
        "single": [roll_back],
        "cluster": [stop_a_streams_node] * 3,
        "leaf": [roll_back, *[cut_the_link] * 3],
    }
    return [*own[broker], *[change_the_schema] * 2, *[harm_the_relay, harm_the_broker] * 7]


def harm_the_relay(rig, chance, more):
    active = next((each for each in rig.relays if each.metric("relay_active")), rig.relays[0])
    more()
    return f"relay {_harm(active, chance)}"


def harm_the_broker(rig, chance, more):
    victim = rig.node_of(chance.choice(list(KEYS)))
    if rig.broker == "leaf" and chance.random() < 0.3:
        victim = rig.edge.leaf
    more()
    return f"broker {_harm(victim, chance)}"


def _harm(victim, chance):
    fault = chance.choice(["kill", "kill", "stop", "freeze"])
    time.sleep(chance.random() * 0.2)
    getattr(victim, fault)()
    time.sleep(chance.choice([0, 0.1, 0.5, 2.5 if fault == "freeze" else 1]))
    victim.thaw() if fault == "freeze" else victim.start()
    return fault


def change_the_schema(rig, chance, more):
    more()
    for statement in _DDL.split(";") * 3:
        rig.conn.execute(statement)
        time.sleep(chance.random() * 0.05)
    return "DDL"


def stop_a_streams_node(rig, chance, more):
    """For long enough that the rest of the cluster lists the stream without it."""
    node = rig.node_of(chance.choice(list(KEYS)))
    more()
    node.stop()
    time.sleep(5)
    node.start()
    return "node down"


def cut_the_link(rig, chance, more):
    more()
    time.sleep(chance.random() * 0.2)
    rig.edge.cable.cut()
    time.sleep(chance.choice([0, 0.5, 3]))
    rig.edge.cable.mend()
    return "link cut"


def roll_back(rig, chance, more):
    """The store loses messages that the service never got, and others take their sequences."""
    server, client = rig.node_of("SOAK"), rig.client
    backup = server.folder / "backup"
    rig.service.kill()
    server.stop()
    shutil.copytree(server.store, backup)
    server.start()
    more()
    rig.drain()
    # Paused, the relay sends the lost messages before any newer one of their keys.
    cli("pause", "--db", rig.db)
    rig.found["false alarms"] += len(rig.losses())
    reached = {stream: client.count(stream) for stream in KEYS}
    for daemon in rig.relays:
        daemon.kill()
    server.kill()
    shutil.rmtree(server.store)
    backup.rename(server.store)
    server.start()
    lost = {stream: count - client.count(stream) for stream, count in reached.items()}
    strangers = min(_MOST_STRANGERS, round(lost["TRACKED"] * chance.choice([0.5, 1, 1.5])))
    client.run(_publish(client.nc.jetstream(), strangers))
    rig.service.start()
    rig.await_service()
    for daemon in rig.relays:
        daemon.start()
    rig.recover()

    harmed = {stream for stream, count in lost.items() if count}
    with suppress(AssertionError):
        until(lambda: rig.losses() >= harmed, timeout=20)
    rig.found["unreported losses"] += len(harmed - rig.losses())
    # Once the lost messages are sent again, a false ack can no longer be told from a true one.
    rig.await_ledger()
    falsely_acked = audit_ledger(rig.conn, rig.service.journal)["falsely acked"]
    rig.found["falsely acked"] = max(falsely_acked, rig.found["falsely acked"])
    cli("reconcile", "--yes", *rig.flags, timeout=900)
    cli("resume", "--db", rig.db)
    return "store rolled back"


async def _publish(jetstream, count):
    for _ in range(count):
        await jetstream.publish("tracked.stranger", b"0")
