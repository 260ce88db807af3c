"""What a new user meets first: --help, --version and completion."""

import re
import shlex
import subprocess
from collections import Counter

import click
import pytest
from click.testing import CliRunner

import relay
from relay.cli import relay as top
from tests.support.processes import RELAY, cli, environment


def walk(command, path=()):
    yield path, command
    if isinstance(command, click.Group):
        ctx = click.Context(command)
        for name in command.list_commands(ctx):
            yield from walk(command.get_command(ctx, name), (*path, name))


COMMANDS = dict(walk(top))


@pytest.mark.parametrize("path", COMMANDS, ids=lambda path: " ".join(path) or "relay")
def test_every_command_has_an_example_that_it_would_accept(path):
    text = CliRunner().invoke(top, [*path, "--help"], prog_name="relay").output
    section = text.partition("Example")[2].split("\n\n")[0].replace("\\\n", " ")
    examples = [shlex.split(line) for line in re.findall(r"^ +relay (.*)", section, re.MULTILINE)]
    assert any(tuple(words[: len(path)]) == path for words in examples), text
    for words in examples:
        named = max((p for p in COMMANDS if tuple(words[: len(p)]) == p), key=len)
        command = COMMANDS[named]
        # The parser alone refuses an unknown flag, and opens none of the example's files.
        command.make_parser(click.Context(command)).parse_args(words[len(named) :])


@pytest.mark.parametrize("path", COMMANDS, ids=lambda path: " ".join(path) or "relay")
def test_no_command_has_a_flag_twice(path):
    params = COMMANDS[path].get_params(click.Context(COMMANDS[path]))
    flags = Counter(flag for param in params for flag in (*param.opts, *param.secondary_opts))
    assert [flag for flag, times in flags.items() if times > 1] == []


def test_version():
    assert cli("--version").stdout == f"relay {relay.__version__}\n"


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("relay re", ["reconcile", "replay", "resume", "retry"]),
        ("relay run --lis", ["--listen"]),
        ("relay unit --config absent.toml --nats-", ["--nats-user"]),
        ("relay list --status d", ["dead", "discarded"]),
    ],
)
@pytest.mark.needs("bash")
def test_bash_completes(typed, offered, tmp_path):
    program = tmp_path / "relay"
    program.write_text(f'#!/bin/sh\nexec {shlex.join(RELAY)} "$@"\n')
    program.chmod(0o755)
    script = f"""
    eval "$(_RELAY_COMPLETE=bash_source relay)"
    COMP_WORDS=({typed}) COMP_CWORD={len(typed.split()) - 1}
    _relay_completion relay
    echo "${{COMPREPLY[@]}}"
    """
    env = environment()
    env["PATH"] = f"{tmp_path}:{env['PATH']}"
    assert sorted(subprocess.check_output(["bash", "-c", script], env=env, text=True).split()) == (
        offered
    )


@pytest.mark.parametrize(("shell", "start"), [("zsh", "#compdef relay"), ("fish", "function")])
def test_other_shells_get_a_script(shell, start):
    assert cli(env={"_RELAY_COMPLETE": f"{shell}_source"}).stdout.startswith(start)
