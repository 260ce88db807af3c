"""Real nats-server processes on loopback ports."""

import os
import re
import shutil
import signal
import subprocess
from functools import cache
from pathlib import Path

from tests.support.child import Child
from tests.support.tools import ROOT, Missing
from tests.support.waiting import free_port, until


@cache
def binaries():
    """Each version at hand, oldest first, as {(major, minor): path}."""
    named = os.environ.get("NATS_SERVER")
    search = os.environ.get("PATH", "") + os.pathsep + "/usr/sbin"
    paths = [named or shutil.which("nats-server", path=search)]
    paths += sorted((ROOT / ".tools").glob("nats-server-*"))
    found = {}
    for path in filter(None, paths):
        banner = subprocess.run([path, "--version"], capture_output=True, text=True, check=True)
        version = tuple(map(int, re.search(r"(\d+)\.(\d+)", banner.stdout).groups()))
        found.setdefault(version, str(path))
    return dict(sorted(found.items()))


def newest():
    if not binaries():
        raise Missing("nats-server")
    return max(binaries())


def require(least):
    """Skips the test unless a server at hand is of that version or later."""
    if newest() < least:
        raise Missing(f"nats-server {dotted(least)}")


def dotted(version):
    return ".".join(map(str, version))


def permissions(publish_deny='"nothing"', subscribe_deny='"nothing"'):
    """A config with the users `admin` and `relay`, whose password is `p`."""
    rules = f"publish: {{deny: [{publish_deny}]}}, subscribe: {{deny: [{subscribe_deny}]}}"
    users = f"{{user: relay, password: p, permissions: {{{rules}}}}}, {{user: admin, password: p}}"
    return f"authorization {{ users: [{users}] }}"


class NatsServer(Child):
    """`config` is added to a configuration with a port and, unless turned off, JetStream.

    `synced` makes it sync each message to the disk before its ack.
    """

    def __init__(
        self, folder, version=None, config="", jetstream=True, synced=False, domain="", limits=""
    ):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.version = version or newest()
        self.port = free_port()
        self.url = f"nats://127.0.0.1:{self.port}"
        self.store = self.folder / "store"
        self.log = self.folder / "server.log"
        self.config = config
        self.jetstream = jetstream
        self.synced = synced
        self.domain = domain
        self.limits = limits

    def _write_config(self):
        sync = ", sync_interval: always" if self.synced else ""
        more = f", domain: {self.domain}" * bool(self.domain) + f", limits {{ {self.limits} }}"
        store = f'jetstream {{ store_dir: "{self.store}"{sync}{more} }}' if self.jetstream else ""
        path = self.folder / "server.conf"
        path.write_text(f"listen: 127.0.0.1:{self.port}\n{store}\n{self.config}\n")
        return path

    def start(self):
        command = [binaries()[self.version], "-c", self._write_config()]
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        until(self._is_ready, interval=0.005)
        return self

    def _is_ready(self):
        text = self.log.read_text(errors="replace")
        assert self.process.poll() is None, f"nats-server exited:\n{text}"
        return "Server is ready" in text

    def reload(self, config):
        reloads = self.log.read_text().count("Reloaded server configuration")
        self.config = config
        self._write_config()
        self.process.send_signal(signal.SIGHUP)
        until(lambda: self.log.read_text().count("Reloaded server configuration") > reloads)

    def roll_back_after(self, work):
        """Restore the store as it was before that function ran."""
        self.stop()
        shutil.copytree(self.store, snapshot := self.folder / "snapshot")
        self.start()
        work()
        self.stop()
        shutil.rmtree(self.store)
        snapshot.rename(self.store)
        self.start()

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        self.process.wait()


class Cluster:
    """Three servers named n0 to n2. It can take a few seconds more to elect a leader."""

    def __init__(self, folder, version=None, synced=False):
        ports = [free_port() for _ in range(3)]
        routes = ", ".join(f'"nats://127.0.0.1:{port}"' for port in ports)
        self.nodes = {
            f"n{index}": NatsServer(
                Path(folder) / f"n{index}",
                version,
                f"server_name: n{index}\n"
                f"cluster {{ name: test, listen: 127.0.0.1:{port}, routes: [{routes}] }}",
                synced=synced,
            )
            for index, port in enumerate(ports)
        }
        self.version = version or newest()
        self.url = ",".join(node.url for node in self.nodes.values())

    def __enter__(self):
        for node in self.nodes.values():
            node.start()
        return self

    def __exit__(self, *_):
        for node in self.nodes.values():
            node.kill()
