"""Loading the NATS client would take longer than most commands do."""

import subprocess

import pytest

from tests.support.processes import RELAY, environment


def modules_loaded_by(command, folder):
    env = environment(PYTHONPROFILEIMPORTTIME=1, RELAY_DB="app.db")
    done = subprocess.run(
        [*RELAY, *command.split()], env=env, cwd=folder, capture_output=True, text=True, check=True
    )
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


@pytest.mark.parametrize(
    "command",
    [
        "init",
        "status",
        "list",
        "prune",
        "retry",
        "unit",
        "capture list",
        "delivery list",
        "execution list",
        "worker jobs --no-broker --until-idle",
    ],
)
def test_a_command_that_needs_no_broker_loads_no_client(db, command):
    db.with_name("jobs.py").write_text("from relay.executions import Worker\nworker = Worker()")
    loaded = modules_loaded_by(command, db.parent)
    assert "apsw" in loaded
    assert "nats" not in loaded
