"""Every command that prints JSON, and the daemon's HTTP, run on a release's unfinished work."""

import json
import shlex

from click.testing import CliRunner

import relay.cli
from tests.release import surface
from tests.support.processes import cli
from tests.support.waiting import until

# In this order, each finds something to print.
LINES = (
    "status",
    "status --state {folder}/state.db",
    "list",
    "show sent-1",
    "show behind-dead",
    "show 1",
    "doctor",
    "channel list",
    "delivery list",
    "execution list",
    "execution show suspended",
    "execution show done",
    "execution tail suspended --no-wait",
    "reconcile --dry-run",
    "edit dead-too --subject orders.mended",
    "retry",
    "replay --id sent-1",
    "discard --id dead",
    "prune --older-than 1s --dry-run",
    "pause",
    "resume",
    "execution signal suspended approval",
    "execution create mail",
    "execution cancel waiting",
    "execution replay done",
    "execution delete waiting",
    "lane pause mail",
    "lane list",
    "lane resume mail",
    "delivery clear --channel shipping --dry-run",
    "delivery redo",
    "delivery retry --message sent-1",
    "delivery ack --message sent-1",
    "delivery close --message sent-2",
    "channel add audit --stream ORDERS --filter orders.created",
    "channel edit audit --ack-wait 2m",
    "channel remove audit",
    "capture add audit",
    "capture backfill audit",
    "capture verify users --db {folder}/shop.db",
    "capture list",
    "capture remove audit",
    "init",
    "run --once",
)

# So that `status` has one to print.
_A_LOSS = """
INSERT INTO relay_streams (name, loss, survived_seq, noticed_at_ms)
VALUES ('OTHER', 'recreated', 0, 0)
"""


def commands_left_out():
    return [
        name
        for name, command in surface.commands()
        if any("--json" in parameter.opts for parameter in command.params)
        and not any(f"relay {line} ".startswith(f"{name} ") for line in LINES)
    ]


def json_facts(site):
    site.rows(_A_LOSS)
    site.rows("INSERT INTO relay_outbox (message_id, status) VALUES ('dead-too', 'dead')")
    names = [name for name, _ in surface.commands()]
    for line in LINES:
        name = max((n for n in names if f"relay {line} ".startswith(f"{n} ")), key=len)
        arguments = [word.format(folder=site.folder) for word in shlex.split(line)]
        env = {"RELAY_NATS": site.url, "RELAY_DB": None if "--state" in line else str(site.db)}
        if name == "relay run":
            # It takes over a process's logging and signals, so it gets a process of its own.
            done = cli(*arguments, "--json", env=env, expect=1)
        else:
            done = CliRunner().invoke(relay.cli.relay, [*arguments, "--json"], env=env)
            # Doctor fails, as it should with dead rows, and prints its findings all the same.
            assert done.exit_code == (line == "doctor"), (line, done.output, done.exception)
        documents = done.stdout.splitlines() if "tail" in line else [done.stdout]
        for document in documents:
            yield from surface.json_facts(f"{name} --json", json.loads(document))


def http_facts(site):
    with site.daemon("relay.toml") as daemon:
        daemon.ready()
        until(lambda: daemon.metric("relay_channel_errors") and daemon.metric("relay_executions"))
        return list(surface.http_facts(daemon))
