"""The relay as users run it: real processes."""

import json
import os
import resource
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryFile

from prometheus_client.parser import text_string_to_metric_families

from tests.support.child import Child
from tests.support.nats_server import ROOT
from tests.support.waiting import free_port, until

RELAY = [sys.executable, "-m", "relay"]

#: While this is a `ForkServer`, `cli` and `Daemon` start their processes through it.
fork_server = None

# With no cached byte code, each process would compile the whole package again.
_NOT_INHERITED = ("RELAY_", "NOTIFY_", "PYTEST_CURRENT_TEST", "PYTHONDONTWRITEBYTECODE")
_log_numbers = count()
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def environment(**extra):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)}
    return {**inherited, "PYTHONPATH": str(ROOT), **{k: str(v) for k, v in extra.items()}}


def _start(arguments, streams, env=None, cwd=None):
    """`streams` are the open files for stdin, stdout and stderr."""
    arguments, env = list(map(str, arguments)), environment(**(env or {}))
    if fork_server and fork_server.can_start(env):
        return fork_server.start(arguments, env, cwd, streams)
    stdin, stdout, stderr = streams
    command = [*RELAY, *arguments]
    return subprocess.Popen(command, stdin=stdin, stdout=stdout, stderr=stderr, env=env, cwd=cwd)


def cli(*arguments, expect=0, timeout=120, **options):
    """Run a command to its end, and check its exit status. The options are `env` and `cwd`."""
    with open(os.devnull) as nothing, TemporaryFile("w+") as out, TemporaryFile("w+") as err:
        process = _start(arguments, (nothing, out, err), **options)
        try:
            status = process.wait(timeout)
        finally:
            process.kill()
        out.seek(0)
        err.seek(0)
        done = subprocess.CompletedProcess(arguments, status, out.read(), err.read())
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == expect, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def cli_json(*arguments, **options):
    return json.loads(cli(*arguments, "--json", **options).stdout)


@contextmanager
def descriptor_limit(limit):
    """For the processes that are started meanwhile, unless they come from the fork server."""
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


class Daemon(Child):
    """`relay run` with these arguments, listening on a port of its own."""

    def __init__(self, folder, *arguments, port=None, **options):
        self.port = port or free_port()
        self.log = Path(folder) / f"relay-{os.getpid()}-{next(_log_numbers)}.log"
        self._arguments = ["run", *arguments, "--listen", f"127.0.0.1:{self.port}"]
        self._options = options

    def start(self):
        with open(os.devnull, "r+b") as nothing, self.log.open("ab") as log:
            self.process = _start(self._arguments, (nothing, nothing, log), **self._options)
        return self

    def ready(self):
        """Wait until it is active and connected."""
        until(lambda: self._is_alive() and self.get("/readyz")[0] == 200)
        return self

    def _is_alive(self):
        assert self.process.poll() is None, f"the relay exited:\n{self.log.read_text()}"
        return True

    def stop(self):
        """Send SIGTERM, and return the exit status."""
        self.process.terminate()
        return self.process.wait(60)

    def get(self, path):
        """The HTTP status and text: (None, "") while nothing listens."""
        try:
            with _direct.open(f"http://127.0.0.1:{self.port}{path}", timeout=10) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()
        except OSError:
            return None, ""

    @property
    def page_path(self):
        """With the secret, from the file that `relay status` reads it from."""
        for file in self.log.parent.rglob("*-relay.secret"):
            if 'class="locked"' not in self.get(path := f"/?secret={file.read_text()}")[1]:
                return path
        return "/"

    def page(self, query=""):
        return self.get(self.page_path + query)[1]

    def metric(self, name, **labels):
        """The sum of the samples with that name and those labels."""
        families = text_string_to_metric_families(self.get("/metrics")[1])
        samples = [s for family in families for s in family.samples if s.name == name]
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    def events(self, event=None):
        """The log's records, or those with that text."""
        lines = self.log.read_text().splitlines(keepends=True)
        records = [json.loads(line) for line in lines if line[0] == "{" and line[-1] == "\n"]
        return [record for record in records if event in (None, record["event"])]

    def open_files(self):
        found = []
        for link in Path(f"/proc/{self.process.pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                found.append(os.readlink(link))
        return found

    def peak_memory_mib(self):
        assert isinstance(self.process, subprocess.Popen), "a fork counts less: mark it `no_fork`"
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1024

    def cpu_seconds(self):
        """By the clock that clock_getcpuclockid(3) names. /proc counts only hundredths."""
        return time.clock_gettime(~self.process.pid << 3 | 2)
