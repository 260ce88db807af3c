"""The `relay` command."""

import os
import sys
from importlib import import_module
from typing import NoReturn

import apsw
import click

from relay.cli.output import fail
from relay.daemon import signals
from relay.errors import ConfigError, RelayError
from relay.status.failures import explain
from relay.stderr import stderr
from relay.version import __version__

_EX_CONFIG = 78

#: By section of the help, each command and its module. A module is imported when it is needed,
#: so that a quick command does not wait for the daemon's libraries.
_SECTIONS = {
    "Run": {"init": "setup", "run": "run", "dev": "dev", "capture": "capture"},
    "Look": {"status": "status", "show": "inspect", "list": "inspect", "doctor": "doctor"},
    "Repair": dict.fromkeys(
        ("retry", "edit", "discard", "replay", "prune", "pause", "resume"), "repair"
    )
    | {"reconcile": "reconcile"},
    "Work and fan-out": {
        "worker": "worker",
        "execution": "execution",
        "lane": "lane",
        "channel": "channel",
        "delivery": "delivery",
    },
    "Deploy": {"schema": "setup", "unit": "unit"},
}
_MODULES = {name: module for section in _SECTIONS.values() for name, module in section.items()}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        members = vars(import_module(f"relay.cli.commands.{_MODULES[cmd_name]}")).values()
        return next(m for m in members if isinstance(m, click.Command) and m.name == cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in _SECTIONS.items():
            commands = filter(None, (self.get_command(ctx, name) for name in names))
            with formatter.section(title):
                formatter.write_dl([(f"{c.name:10}", c.get_short_help_str(80)) for c in commands])


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="relay %(version)s")
def relay() -> None:
    """Relay the rows that an application commits to SQLite to NATS JetStream.

    A setting comes from its flag, else from RELAY_* in the environment, else from --config FILE.

    \b
    Example:
      relay init --db app.db
      relay run --db app.db --nats nats://127.0.0.1:4222 --stream ORDERS --subjects 'orders.>'
    """


def main(words: list[str] | None = None, given: object = None) -> NoReturn:
    """`given` is what a command would otherwise load by its name."""
    words = sys.argv[1:] if words is None else words
    # With --once, a status of 0 says that all was sent.
    if words[:1] in (["run"], ["worker"]) and "--once" not in words:
        signals.hear_from_the_start()
    _stand_in_for_closed_streams()
    try:
        status = relay.main(words, "relay", standalone_mode=False, obj=given)
        sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "relay"
        fail(f"{error.format_message().rstrip('.?')}; see `{command} --help`", error.exit_code)
    except click.Abort:
        fail("interrupted", 1)
    except ConfigError as error:
        fail(str(error), _EX_CONFIG)
    except (RelayError, apsw.Error) as error:
        fail(explain(error), 1)
    except OSError as error:
        # Python would try the same write again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            sys.exit(1)
        fail(explain(error), 1)
    finally:
        stderr.flush()
    sys.exit(status if isinstance(status, int) else 0)


def _stand_in_for_closed_streams() -> None:
    """Otherwise the next file or socket to be opened would get the number, and the output."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            # It gets the lowest free number. Writing to it fails, as it did while it was closed.
            os.open(os.devnull, os.O_RDONLY)
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115
