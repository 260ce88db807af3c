"""What docs/operations/containers.md starts, as plain processes."""

import shlex
import subprocess
import sys
from contextlib import closing

import pytest
import yaml

import relay
from tests.support import outbox
from tests.support.docs import code_block
from tests.support.processes import RELAY, environment
from tests.support.waiting import free_port, until

PAGE = "docs/operations/containers.md"


@pytest.fixture
def block(tmp_path, new_server):
    def on_this_host(containing):
        text = code_block(PAGE, containing).replace("/data/", f"{tmp_path}/")
        return text.replace("/tmp/sup", f"{tmp_path}/sup").replace(
            "nats://nats:4222", new_server.url
        )

    return on_this_host


def test_the_compose_service_publishes_and_is_healthy(block, conn, new_client, cleanup):
    address = f"127.0.0.1:{free_port()}"
    compose = yaml.safe_load(block("services:").replace("127.0.0.1:8322", address))
    service = compose["services"]["relay"]
    env = environment(**service["environment"], RELAY_LISTEN=address, no_proxy="127.0.0.1")
    check = [sys.executable, *service["healthcheck"]["test"][2:]]
    assert subprocess.run(check, env=env, capture_output=True).returncode == 1

    process = cleanup.enter_context(subprocess.Popen([*RELAY, *service["command"]], env=env))
    cleanup.callback(process.terminate)
    outbox.insert(conn)
    until(lambda: new_client.count("ORDERS") == 1)
    assert subprocess.run(check, env=env).returncode == 0


@pytest.mark.slow
def test_supervisord_keeps_starting_the_relay_until_there_is_a_database(
    block, tmp_path, new_client, cleanup
):
    config = block("[supervisord]").replace("your-application", "sleep 600")
    (tmp_path / "s.conf").write_text(config.replace("= relay ", f"= {shlex.join(RELAY)} "))
    command = [sys.executable, "-m", "supervisor.supervisord", "-c", tmp_path / "s.conf"]
    env = environment(RELAY_LISTEN="off", TMPDIR=tmp_path)
    process = cleanup.enter_context(subprocess.Popen(command, env=env, stdout=subprocess.PIPE))
    cleanup.callback(process.terminate)
    exits = (line for line in process.stdout if b"exited: relay" in line)
    # By default it gives up after four.
    for _ in range(5):
        next(exits)
    with closing(relay.connect(tmp_path / "app.db")) as conn:
        relay.migrate(conn)
        outbox.insert(conn)
        until(lambda: new_client.count("ORDERS") == 1)
