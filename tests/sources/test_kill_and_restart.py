"""Each kind of source, with the relay killed at random under load."""

import random

import pytest

import relay
from tests.support import outbox
from tests.support.babelqueue import TABLE
from tests.support.processes import cli_json
from tests.support.selection import each_nats_version
from tests.support.waiting import until

KEYS = 40
MAPPED = {"table": "babelqueue_outbox", "subject": "queue", "body": "body", "key": "last_error"}


@pytest.mark.parametrize("nats_version", each_nats_version())
@pytest.mark.parametrize(
    ("source", "settings"),
    [
        (MAPPED | {"status": "status"}, {}),
        (MAPPED | {"status": "status"}, {"state": "state.db"}),
        ({"preset": "babelqueue"}, {}),
        (MAPPED | {"mode": "follow"}, {}),
    ],
    ids=["mapped", "mapped with a state file", "babelqueue", "followed"],
)
@pytest.mark.slow
def test_every_row_arrives_once_and_in_order(conn, config, client, start_relay, source, settings):
    conn.execute(TABLE)
    flags = config(source, stream="S", subjects="orders", **settings)
    insert = "INSERT INTO babelqueue_outbox (queue, body, last_error) VALUES ('orders', ?, ?)"
    chance, total = random.Random(6), 0
    for _ in range(5):
        with relay.transaction(conn):
            conn.executemany(insert, [(n, n % KEYS) for n in range(total, total + 2500)])
        total += 2500
        goal = chance.randrange(client.count("S"), total)
        daemon = start_relay(*flags)
        until(lambda goal=goal: client.count("S") > goal, interval=0.001)
        daemon.kill()
        client.drop_repeats_for_an_hour("S")
    start_relay(*flags)
    until(lambda: cli_json("status", *flags)["published"] == total)
    outbox.assert_once_and_in_order(client.messages("S"), total, KEYS)
