import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.nats_server import ROOT
from tests.support.processes import cli, environment
from tests.support.tools import tool


@pytest.fixture
def python(tmp_path):
    """Runs an application in a process of its own, in the folder of `app.db`. Returns stdout."""

    def run(*arguments, **env):
        command = [sys.executable, "-W", "error::RuntimeWarning", *map(str, arguments)]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment(**env), capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture
def relayed(tmp_path, new_server, new_client):
    """Relays `app.db`, and returns what the stream then holds."""

    def run():
        stream = ["--stream", "ORDERS", "--subjects", "orders.>"]
        cli("run", "--db", tmp_path / "app.db", "--nats", new_server.url, *stream, "--once")
        return new_client.messages("ORDERS")

    return run


@pytest.fixture
def node_modules():
    """The recipe's packages, kept between runs since better-sqlite3 may have to be compiled."""
    version = subprocess.check_output([tool("node"), "--version"], text=True).strip()
    folder = ROOT / ".tools" / f"node-{version}"
    folder.mkdir(parents=True, exist_ok=True)
    wanted = (Path(__file__).parent / "apps/node/package.json").read_text()
    # npm takes a tree for finished while another npm still compiles in it, or was interrupted.
    with (folder / "installed.json").open("a+") as installed:
        fcntl.flock(installed, fcntl.LOCK_EX)
        installed.seek(0)
        if installed.read() != wanted:
            installed.truncate(0)
            install(wanted, folder)
            installed.write(wanted)
    return folder / "node_modules"


def install(package, folder):
    shutil.rmtree(folder / "node_modules", ignore_errors=True)
    (folder / "package.json").write_text(package)
    # Without optimisation, compiling takes a fifth of the time.
    quickly = {**os.environ, "CFLAGS": "-O0", "CXXFLAGS": "-O0"}
    command = [tool("npm"), "install", "--no-package-lock", "--no-audit", "--prefer-offline"]
    done = subprocess.run(command, cwd=folder, env=quickly, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
