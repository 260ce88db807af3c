"""`relay unit`."""

import os
import pwd
import re
import sys
import sysconfig
from pathlib import Path
from typing import Any

import click

from relay.broker.options import parse_servers
from relay.cli import unit_file
from relay.cli.command import command
from relay.cli.output import hint
from relay.cli.settings import ALL, STORE, settings, with_db
from relay.db.files import user_name
from relay.errors import ConfigError

_SECRET_FILES = ("password_file", "token_file", "creds", "nkey", "tls_key")
_PASSED_ON = (
    *(name for name in STORE if name != "db"),
    *("nats", "tls_ca", "tls_cert", "stream", "subjects", "replicas", "listen"),
)
_GIVEN_HERE = (click.core.ParameterSource.COMMANDLINE, click.core.ParameterSource.ENVIRONMENT)
_BOTH_ENDS_OF_A_LINK = (os.path.abspath, os.path.realpath)


@command(
    "unit --db /var/lib/shop/app.db --user shop > /etc/systemd/system/relay.service", as_json=False
)
@with_db
@click.option("--user", metavar="NAME", help="The system user. By default, the database's owner.")
@click.option("--nats-user", metavar="NAME", help="The NATS user.")
@settings(*_PASSED_ON, *_SECRET_FILES)
def unit(db: Path, user: str | None, nats_user: str | None, **given: Any) -> None:
    """Print a systemd unit for this installation.

    systemd loads the secret files that a flag or --config names, so they can belong to root.
    Settings that have no flag here belong in --config.
    """
    ctx = click.get_current_context()
    arguments = [*_program(), "run", "--db", os.path.abspath(db)]
    if config := ctx.meta.get("relay.config_path"):
        arguments += ["--config", os.path.abspath(config)]
    if nats_user:
        arguments += ["--user", nats_user]
    if bool(given["stream"]) != bool(given["subjects"]):
        raise ConfigError("--stream and --subjects go together; give both, or neither")
    for name in _PASSED_ON:
        if ctx.get_parameter_source(name) in _GIVEN_HERE:
            arguments += _as_flag(name, given[name])
    written = [db, *(value for name in STORE if isinstance(value := given.get(name), Path))]
    read = [sys.executable, __file__, config, given["tls_ca"], given["tls_cert"]]
    service = unit_file.Service(
        user=_service_user(db, user),
        command=arguments,
        folders=list(dict.fromkeys(path.resolve().parent for path in written)),
        secrets={name: Path(os.path.abspath(given[name])) for name in _SECRET_FILES if given[name]},
        read=[Path(form(path)) for path in read if path for form in _BOTH_ENDS_OF_A_LINK],
    )
    click.echo(unit_file.render(service), nl=False)
    if left_out := _left_out(nats_user):
        hint(f"Left out of the unit: {', '.join(left_out)}. Put those settings in --config.")
    if not os.path.exists(db):
        hint(f"{db} does not exist yet; create it with `relay init` before you start the service.")
    for path in filter(_is_missing, (*service.folders, *service.secrets.values())):
        hint(f"{path} does not exist; systemd cannot start the service without it.")


def _is_missing(path: Path) -> bool:
    try:
        path.stat()
    except OSError as error:
        # A secret may lie in a folder that only root can enter.
        return not isinstance(error, PermissionError)
    return False


def _left_out(nats_user: str | None) -> list[str]:
    """The environment's settings that the service will not have. A value may be a secret."""
    carried = {"db", *_PASSED_ON, *_SECRET_FILES, *(["user"] if nats_user else [])}
    variables = (f"RELAY_{name.upper()}" for name in ALL if name not in carried)
    return sorted(variable for variable in variables if os.environ.get(variable))


def _program() -> list[str]:
    script = Path(sysconfig.get_path("scripts")) / "relay"
    return [str(script)] if script.is_file() else [sys.executable, "-m", "relay"]


def _as_flag(name: str, value: Any) -> list[str]:
    flag = "--" + name.replace("_", "-")
    if ALL[name].get("is_flag"):
        return [flag] if value else []
    if name == "nats" and any(server.login for server in parse_servers(value)):
        raise ConfigError(
            "every user can read a unit, so its NATS URL must hold no secret;"
            " give --nats-user with --password-file, or --token-file"
        )
    if name == "listen":
        value = _address(*value) if value else "off"
    elif isinstance(value, tuple):
        value = ",".join(value)
    return [flag, os.path.abspath(value) if isinstance(value, Path) else str(value)]


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _service_user(db: Path, user: str | None) -> str:
    owner = user_name(db.stat().st_uid).lstrip("#") if os.path.exists(db) else None
    if user is None:
        if owner is None:
            raise ConfigError(f"{db} does not exist, so it has no owner to run as; give --user")
        return owner
    if not re.fullmatch(r"\w[\w.@-]{0,254}", user, re.ASCII):
        raise ConfigError(f"{user[:60]!r} is not a user's name; give the application's user")
    try:
        name = user_name(int(user)).lstrip("#") if user.isdecimal() else pwd.getpwnam(user).pw_name
    except (KeyError, OverflowError):
        hint(f"There is no user {user} on this machine; the service needs one.")
    else:
        if owner not in (None, name):
            hint(f"{db} belongs to {owner}; run as that user, or chown it and its folder.")
    return user
