"""Filling in a unit of `systemd/`, so that systemd reads each value back as it was given."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from relay.errors import ConfigError

_HOMES = ("/home/", "/root/", "/run/user/")
_TEMPORARY = ("/tmp/", "/var/tmp/")
_NO_SECRET = [
    "#LoadCredential=password:/etc/relay/nats-password",
    "#Environment=RELAY_PASSWORD_FILE=%d/password",
]


@dataclass
class Service:
    user: str
    command: list[str]
    #: What the relay writes in.
    folders: Sequence[Path]
    #: By the name of the setting, the file that systemd loads for it.
    secrets: Mapping[str, Path]
    #: What it only reads: the interpreter, the package, the config file and certificates.
    read: list[Path]
    template: str = "relay.service"
    #: Where it starts, if the template says.
    working_folder: Path | None = None
    drain_timeout_s: float = 10.0


def render(service: Service) -> str:
    folders = " ".join(_word(str(folder)) for folder in service.folders)
    needed = [f"{path}/" for path in (*service.command, *service.folders, *service.read)]
    shares_tmp = any(path.startswith(_TEMPORARY) for path in needed)
    values = {
        "RequiresMountsFor": folders,
        "User": service.user,
        "ExecStart": _command_line(service.command),
        "ReadWritePaths": folders,
        "TimeoutStopSec": f"{math.ceil(service.drain_timeout_s) + 20}s",
        # At their strictest, these two would hide files that the relay needs.
        "ProtectHome": "read-only" if any(path.startswith(_HOMES) for path in needed) else "yes",
        "PrivateTmp": "no" if shares_tmp else "yes",
    }
    if service.working_folder:
        values["WorkingDirectory"] = _rest_of_line(service.working_folder)
    lines = [f"# Printed by `relay unit`. Save it as /etc/systemd/system/{service.template}."]
    for line in _template(service.template).splitlines()[1:]:
        key = line.partition("=")[0]
        if key == "LoadCredential":
            lines += _credentials(service.secrets) or _NO_SECRET
        elif key != "Environment":
            lines.append(f"{key}={values[key]}" if key in values else line)
        if key == "PrivateTmp" and shares_tmp:
            lines.append("# The host's /tmp is read-only here, and a large sort needs a file.")
            lines.append("Environment=" + _word(f"SQLITE_TMPDIR={service.folders[-1]}"))
    return "\n".join(lines) + "\n"


def _template(name: str) -> str:
    """Inside a wheel, or in a checkout."""
    here = Path(__file__).parent
    packaged = here / name
    path = packaged if packaged.exists() else here.parents[2] / "systemd" / name
    return path.read_text("utf-8")


def _credentials(secrets: Mapping[str, Path]) -> list[str]:
    lines = []
    for setting, path in secrets.items():
        name = setting.removesuffix("_file")
        lines.append(f"LoadCredential={name}:{_rest_of_line(path)}")
        lines.append(f"Environment=RELAY_{setting.upper()}=%d/{name}")
    return lines


def _rest_of_line(path: Path) -> str:
    """For a directive that takes the rest of its line as it stands, and knows no quotes."""
    if str(path).endswith((" ", "\\")):
        raise ConfigError(f"systemd cannot use {str(path)!r}, for its last letter; rename it")
    return _literal(str(path))


def _command_line(command: Sequence[str]) -> str:
    # systemd takes these characters in an argument, but not in the program's own path.
    if re.search(r"""["'\\$]""", command[0]):
        command = ["/usr/bin/env", *command]
    return " ".join(_word(argument.replace("$", "$$")) for argument in command)


def _word(text: str) -> str:
    text = _literal(text)
    if re.fullmatch(r"[\w/.,:@%+=-]+", text):
        return text
    return '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'


def _literal(text: str) -> str:
    if not text.isprintable():
        raise ConfigError(f"a unit cannot hold {text[:200]!r}; remove its control characters")
    return text.replace("%", "%%")
