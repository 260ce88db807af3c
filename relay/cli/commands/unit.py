"""`relay unit`."""

import os
import pwd
import re
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from relay.broker.options import parse_servers
from relay.cli.command import command
from relay.cli.commands import unit_file
from relay.cli.given import check_together, is_given
from relay.cli.output import hint
from relay.cli.settings import ALL, STORE, STREAM_SETTINGS, flag_of, settings, source_of, with_files
from relay.cli.values import WORKER
from relay.errors import ConfigError
from relay.files.access import user_name
from relay.sources.store import Store, Stores

_SECRET_FILES = ("password_file", "token_file", "creds", "nkey", "tls_key")
_PASSED_ON = (
    *(name for name in STORE if name != "db"),
    *("nats", "tls_ca", "tls_cert", *STREAM_SETTINGS, "listen"),
    *("subject_template", "drain_timeout"),
)
_PASSED_TO_WORKER = ("listen", "drain_timeout", "no_broker")


@command(
    "unit --db /var/lib/shop/app.db --user shop > /etc/systemd/system/relay.service",
    "unit --db /var/lib/shop/app.db --worker shop.jobs:worker",
    as_json=False,
)
@with_files
@click.option("--user", metavar="NAME", help="The system user. By default, the database's owner.")
@click.option("--nats-user", metavar="NAME", help="The NATS user.")
@click.option(
    "--worker", type=WORKER, help="Print the unit of this worker, to start in this folder."
)
@settings(*dict.fromkeys((*_PASSED_ON, *_SECRET_FILES, *_PASSED_TO_WORKER)))
def unit(store: Store | Stores, user: str | None, worker: str | None, **given: Any) -> None:
    """Print a systemd unit for this installation.

    systemd loads the secret files that a flag or --config names, so they can belong to root.
    Settings that have no flag here belong in --config.
    """
    config = click.get_current_context().meta.get("relay.config_path")
    if isinstance(store, Stores):
        if given["follow"] or given["state"]:
            raise ConfigError("follow mode is for one database; give --db FILE")
        where = [word for pattern in store.globs.patterns for word in ("--databases", pattern)]
        folders = [root.resolve() for root in store.globs.roots]
        # The application owns its databases, and most often their folder too.
        db = next(iter(store.globs.scan().databases.values()), folders[0])
    else:
        db, folders = store.db, [store.db.resolve().parent]
        where = ["--db", os.path.abspath(db)]
    where += ["--config", os.path.abspath(config)] if config else []
    service = unit_file.Service(
        user=_service_user(db, user),
        command=[*_program(), *(["worker", worker] if worker else ["run"]), *where],
        folders=folders,
        secrets={},
        read=_both_ends(sys.executable, __file__, config),
        drain_timeout_s=given["drain_timeout"],
    )
    if worker:
        _fit_to_worker(service, given)
    else:
        check_together(store, given)
        _fit_to_relay(service, given)
    click.echo(unit_file.render(service), nl=False)
    if not worker and (left_out := _left_out(given["nats_user"])):
        hint(f"Left out of the unit: {', '.join(left_out)}. Put those settings in --config.")
    if isinstance(store, Store) and not os.path.exists(db):
        hint(f"{db} does not exist yet; create it with `relay init` before you start the service.")
    for path in filter(_is_missing, (*service.folders, *service.secrets.values())):
        hint(f"{path} does not exist; systemd cannot start the service without it.")


def _fit_to_relay(service: unit_file.Service, given: dict[str, Any]) -> None:
    _refuse_flags(["no_broker"], "is for a worker's unit; add --worker, or leave it out")
    service.command += ["--user", given["nats_user"]] if given["nats_user"] else []
    service.command += [word for name in _PASSED_ON for word in _as_flag(name, given[name])]
    if given["state"]:
        service.folders = list(dict.fromkeys((*service.folders, given["state"].resolve().parent)))
    service.secrets = {n: Path(os.path.abspath(given[n])) for n in _SECRET_FILES if given[n]}
    service.read += _both_ends(given["tls_ca"], given["tls_cert"])


def _fit_to_worker(service: unit_file.Service, given: dict[str, Any]) -> None:
    others = [name for name in given if name not in _PASSED_TO_WORKER]
    _refuse_flags(others, "is for the relay's unit, and no worker's; leave it out")
    for name in _PASSED_TO_WORKER:
        # RELAY_LISTEN is the relay's own port.
        if name != "listen" or source_of(name) is ParameterSource.COMMANDLINE:
            service.command += _as_flag(name, given[name])
    service.template, service.working_folder = "relay-worker.service", Path.cwd()
    service.read.append(Path.cwd())


def _refuse_flags(names: Iterable[str], why: str) -> None:
    for name in names:
        if source_of(name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{flag_of(name)} {why}")


def _both_ends(*paths: str | Path | None) -> list[Path]:
    """Of each that is a symbolic link."""
    forms = (os.path.abspath, os.path.realpath)
    return [Path(form(path)) for path in paths if path for form in forms]


def _is_missing(path: Path) -> bool:
    try:
        path.stat()
    except OSError as error:
        # A secret may lie in a folder that only root can enter.
        return not isinstance(error, PermissionError)
    return False


def _left_out(nats_user: str | None) -> list[str]:
    """The environment's settings that the service will not have. A value may be a secret."""
    carried = {"db", "databases", *_PASSED_ON, *_SECRET_FILES, *(["user"] if nats_user else [])}
    variables = (f"RELAY_{name.upper()}" for name in ALL if name not in carried)
    return sorted(variable for variable in variables if os.environ.get(variable))


def _program() -> list[str]:
    script = Path(sysconfig.get_path("scripts")) / "relay"
    return [str(script)] if script.is_file() else [sys.executable, "-m", "relay"]


def _as_flag(name: str, value: Any) -> list[str]:
    if not is_given(name) or value is False:
        return []
    if value is True:
        return [flag_of(name)]
    if name == "nats" and any(server.login for server in parse_servers(value)):
        raise ConfigError(
            "every user can read a unit, so its NATS URL must hold no secret;"
            " give --nats-user with --password-file, or --token-file"
        )
    if name == "listen" and value:
        host, port = value
        value = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    elif name == "listen":
        value = "off"
    elif isinstance(value, float):
        value = f"{value:.3f}".rstrip("0").rstrip(".") + "s"
    elif isinstance(value, tuple):
        value = ",".join(value)
    return [flag_of(name), os.path.abspath(value) if isinstance(value, Path) else str(value)]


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
