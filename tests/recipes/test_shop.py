"""The example in docs/examples/shop: its own tests, and the commands of its README."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import urllib.request
from contextlib import suppress

import pytest

from tests.support.docs import code_block
from tests.support.nats_server import ROOT, binaries, newest
from tests.support.processes import environment
from tests.support.waiting import free_port, until

pytestmark = [pytest.mark.slow, pytest.mark.min_nats(2, 10)]

SHOP = ROOT / "docs/examples/shop"


@pytest.fixture(autouse=True)
def _shop(tmp_path, monkeypatch):
    shutil.copytree(SHOP, tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("NATS_SERVER", binaries()[newest()])


def test_its_tests_pass(python):
    assert "5 passed" in python("-m", "pytest")


def test_its_readme(tmp_path, cleanup):
    nats_port, http_port = free_port(), free_port()
    url = f"nats://127.0.0.1:{nats_port}"
    env = environment(RELAY_NATS=url, NATS_URL=url, UVICORN_PORT=http_port, RELAY_LISTEN="off")

    def start(line):
        words = shlex.split(line.removeprefix("python -m ").replace("4222", str(nats_port)))
        command = [sys.executable, "-m", *words]
        process = subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE)
        cleanup.enter_context(process)
        cleanup.callback(process.terminate)
        return process

    def request(path, body=None):
        headers = {"Content-Type": "application/json"}
        asked = urllib.request.Request(f"http://127.0.0.1:{http_port}{path}", body, headers)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with suppress(OSError), direct.open(asked, timeout=30) as response:
            return json.loads(response.read() or "null")
        return None

    migrate, dev, api = code_block(SHOP / "README.md", "uvicorn").splitlines()
    assert start(migrate).wait() == os.EX_OK
    printed = start(dev).stdout
    start(api)
    until(lambda: request("/invoices") == [])
    order = shlex.split(code_block(SHOP / "README.md", "curl"))[-2]
    assert request("/orders", order.encode()) == {"id": 1}
    assert b'orders.placed  {"id":1,"total":"4.50"}' in printed.readline()

    add_channel, billing = code_block(SHOP / "README.md", "channel add").splitlines()
    assert start(add_channel).wait() == os.EX_OK
    start(billing)
    request("/orders/1/cancel", b"")
    until(lambda: request("/invoices") == [{"order": 1, "cents": 450, "void": True}])
