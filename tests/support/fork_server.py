"""Starts `python -m relay` by forking an interpreter that has already imported the commands.

Imports are most of what a command costs, and the tests run thousands of commands. A fork is a
process like any other: it has its own environment, folder and streams, takes signals, and ends
through the interpreter's normal exit.

This file is also the server's program, so it imports nothing from the tests.
"""

import contextlib
import gc
import json
import os
import runpy
import select
import signal
import socket
import struct
import subprocess
import sys

_NUMBER = struct.Struct("i")


class ForkServer:
    def __init__(self, env):
        self._env = env
        self._requests, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__, str(theirs.fileno())],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )

    def close(self):
        self._requests.close()
        self._process.wait()

    def can_start(self, env):
        """Python and the libraries read the environment as they load, but not the settings."""
        return all(name.startswith("RELAY_") for name, _ in env.items() ^ self._env.items())

    def start(self, arguments, env, cwd, streams):
        """`streams` are the open files for stdin, stdout and stderr."""
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._requests, [b"."], [end.fileno() for end in (theirs, *streams)])
        request = [arguments, env, os.path.abspath(cwd or ".")]
        ours.sendall(json.dumps(request).encode() + b"\n")
        return Fork(arguments, ours)


class Fork:
    """The part of `subprocess.Popen` that waits and signals."""

    def __init__(self, arguments, channel):
        self.args = arguments
        self.returncode = None
        self._channel = channel
        self.pid = self._receive()

    def _receive(self):
        data = self._channel.recv(_NUMBER.size, socket.MSG_WAITALL)
        assert data, "the fork server has exited; does `python -m relay --help` work?"
        return _NUMBER.unpack(data)[0]

    def _status_within(self, timeout):
        if self.returncode is None and select.select([self._channel], [], [], timeout)[0]:
            self.returncode = self._receive()
            self._channel.close()
        return self.returncode

    def poll(self):
        return self._status_within(0)

    def wait(self, timeout=None):
        if self._status_within(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _import_commands():
    from relay.cli import relay

    for name in relay.list_commands(None):
        relay.get_command(None, name)
    # The collector would otherwise touch, and so copy, every page in every fork.
    gc.freeze()


def _fork_for_each_request(requests):
    """Returns only in a fork, with the descriptors of its request."""
    # The kernel then reaps the forks.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with requests:
        while descriptors := socket.recv_fds(requests, 1, 4)[1]:
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return descriptors
            for descriptor in descriptors:
                os.close(descriptor)
    sys.exit()


def _fork_and_report(channel):
    """Only a parent learns an exit status, so this process stays to pass it on."""
    if pid := os.fork():
        try:
            channel.sendall(_NUMBER.pack(pid))
            channel.sendall(_NUMBER.pack(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
        finally:
            os._exit(0)


def _serve(requests):
    _import_commands()
    first, *streams = _fork_for_each_request(requests)
    with socket.socket(fileno=first) as channel, channel.makefile("rb") as incoming:
        sys.argv[1:], env, cwd = json.loads(incoming.readline())
        _fork_and_report(channel)
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    runpy.run_module("relay", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
