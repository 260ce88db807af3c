"""Every setting, declared once. Each comes from its flag, else RELAY_*, else the config file."""

import difflib
import os
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Any, cast

import apsw
import click
from click.core import ParameterSource

from relay.cli.command import Function, stacked
from relay.cli.config_file import read_config
from relay.cli.values import ADDRESS, GLOB, PATTERNS, SIZE, STREAM_NAME, TEMPLATE, duration
from relay.errors import ConfigError
from relay.files.globs import Globs, absolute
from relay.outbox.own import OwnTable
from relay.outbox.source import Outbox
from relay.sources import followers
from relay.sources.mapping import PRESETS, Mapping, parse_mapping, table_of
from relay.sources.store import Store, Stores

_NO_DATABASE = "no database is named: give --db FILE, RELAY_DB or --config"
_FILE = click.Path(path_type=Path, readable=False)


def setting(help: str, type: Any = click.STRING, **more: Any) -> dict[str, Any]:
    return {"help": help, "type": type, "show_default": "default" in more, **more}


def number(help: str, most: int | None = None, **more: Any) -> dict[str, Any]:
    return setting(help, click.IntRange(1, most), metavar="N", **more)


def patterns(help: str) -> dict[str, Any]:
    help += " Repeat it, or use commas."
    return setting(help, PATTERNS, multiple=True, callback=lambda _, __, given: sum(given, ()))


def _switch(help: str, default: bool = False) -> dict[str, Any]:
    return {"help": help, "type": click.BOOL, "is_flag": True, "default": default}


STORE = {
    "db": setting("The application's SQLite file.", _FILE, metavar="FILE"),
    "preset": setting("Relay a well-known outbox table too.", click.Choice(list(PRESETS))),
    "follow": setting("Only read this table, and keep a cursor in --state.", metavar="TABLE"),
    "state": setting("The file for a follower's cursor and failed rows.", _FILE, metavar="FILE"),
}

FLEET = {
    "databases": setting(
        "Many SQLite files, such as 'tenants/*.db', in place of --db. Repeat it for more.",
        GLOB,
        multiple=True,
    ),
    "subject_template": setting(
        "Put each database's name in its subjects, as in 'tenant.{database}.{subject}'.", TEMPLATE
    ),
}

BROKER = {
    "nats": setting(
        "NATS URLs, separated by commas.", default="nats://127.0.0.1:4222", metavar="URL"
    ),
    "user": setting("The NATS user.", metavar="NAME"),
    "password": setting("Its password. Other users can see a flag, so prefer the file."),
    "password_file": setting("A file that holds the password.", _FILE, metavar="FILE"),
    "token": setting("A NATS token. Other users can see a flag, so prefer the file."),
    "token_file": setting("A file that holds the token.", _FILE, metavar="FILE"),
    "creds": setting("A NATS credentials file, with a JWT and a seed.", _FILE, metavar="FILE"),
    "nkey": setting("A file that holds an nkey seed.", _FILE, metavar="FILE"),
    "tls_ca": setting("The CA that signed the server's certificate.", _FILE, metavar="FILE"),
    "tls_cert": setting("A client certificate, for mutual TLS.", _FILE, metavar="FILE"),
    "tls_key": setting("Its private key.", _FILE, metavar="FILE"),
    "tls_first": _switch("Start TLS before the server's greeting (handshake_first)."),
    "inbox_prefix": setting("Where replies come.", default="_INBOX", metavar="SUBJECT"),
    "js_domain": setting("The JetStream domain, such as a leaf node's hub.", metavar="NAME"),
    "js_api_prefix": setting("Where another account's JetStream is imported.", metavar="SUBJECT"),
}

DAEMON = {
    "stream": setting("Create this stream if it is missing. None is ever altered.", STREAM_NAME),
    "subjects": patterns("The new stream's subjects."),
    "replicas": setting("The new stream's replicas.", click.IntRange(1, 5), default=1),
    "stream_max_age": setting(
        "The new stream drops messages older than this. By default, never.",
        # It bounds the duplicate window too, and the server counts it in 63 bits of nanoseconds.
        duration(least_s=120, most_s=36500 * 86400),
    ),
    "stream_max_bytes": setting(
        "The new stream drops its oldest messages to stay within this, such as 10GiB.", SIZE
    ),
    "listen": setting("Serve HTTP here, or off.", ADDRESS, default="127.0.0.1:8322"),
    "core": _switch("Use no JetStream: mark a row once the server has read it. Can lose messages."),
    "batches": _switch("Send a backlog in ordered batches where the stream allows it.", True),
    "key_header": _switch(
        "Send each message's key, percent-encoded, in the header Relay-Key.", True
    ),
    "sync_before_publish": _switch("Send no row that a power cut could still undo.", True),
    "max_attempts": number("Make a row dead after so many refusals. By default, never."),
    "on_dead": setting(
        "Whether a dead row holds its key.", click.Choice(["hold", "skip"]), default="hold"
    ),
    "retention": setting(
        "Prune published and discarded rows after this, or forever.",
        duration(off="forever"),
        default="7d",
    ),
    "ack_timeout": setting("How long the broker may take.", duration(least_s=0.1), default="5s"),
    "drain_timeout": setting(
        "How long SIGTERM waits for work under way.", duration(), default="10s"
    ),
    "poll_interval": setting(
        "How often to look for rows without a file event.", duration(least_s=0.001), default="1s"
    ),
    "log_level": setting(
        "The least that is logged.",
        click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
        default="info",
    ),
    "log_format": setting(
        "auto is text on a terminal, and JSON elsewhere.",
        click.Choice(["auto", "json", "text"]),
        default="auto",
    ),
}

STREAM_SETTINGS = ("stream", "subjects", "replicas", "stream_max_age", "stream_max_bytes")

WORKER = {
    "no_broker": _switch("There is no relay: discard events and frames, and apply --retention."),
}

ALL = STORE | FLEET | BROKER | DAEMON | WORKER


class _Setting(click.Option):
    """An option that the config file can give. Other options of the same name are left alone."""

    def get_default(self, ctx: click.Context, call: bool = True) -> Any:
        configured = ctx.meta.get("relay.config", {})
        if self.name not in configured:
            return super().get_default(ctx, call)
        value = configured[self.name]
        return [value] if self.multiple and isinstance(value, str) else value

    def value_from_envvar(self, ctx: click.Context) -> Any:
        # Click would split a list at spaces. Ours have commas, or colons as in PATH.
        value = self.resolve_envvar_value(ctx)
        if value and self.type is GLOB:
            return list(filter(None, value.split(os.pathsep)))
        return [value] if value and self.multiple else super().value_from_envvar(ctx)

    def process_value(self, ctx: click.Context, value: Any) -> Any:
        try:
            return super().process_value(ctx, value)
        except click.BadParameter as error:
            if source_of(self.name or "") is ParameterSource.ENVIRONMENT:
                raise ConfigError(f"{self.envvar}: {error.message}") from None
            raise


def source_of(name: str) -> ParameterSource | None:
    return click.get_current_context().get_parameter_source(name)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def settings(*names: str, **changes: Any) -> Callable[[Function], Function]:
    """Add these settings to a command, as arguments of the same names."""
    options = []
    for name in names:
        flag, envvar = flag_of(name), f"RELAY_{name.upper()}"
        if ALL[name].get("is_flag") and ALL[name]["default"]:
            flag += f"/--no-{flag[2:]}"
        options.append(click.option(flag, name, cls=_Setting, envvar=envvar, **ALL[name] | changes))
    return partial(stacked, options)


def _load_config(ctx: click.Context, _param: click.Parameter, path: Path | None) -> None:
    if path is None or ctx.resilient_parsing:
        return
    configured = read_config(path)
    ctx.meta["relay.config_path"] = path
    ctx.meta["relay.sources"] = configured.pop("source", None)
    ctx.meta["relay.config"] = {
        name: [_checked(path, name, each) for each in value]
        if name == "databases" and isinstance(value, list)
        else _checked(path, name, value)
        for name, value in configured.items()
    }


def _checked(path: Path, name: str, value: object) -> str:
    """A value from the config file, as the text that its flag would have."""
    if name not in ALL:
        near = difflib.get_close_matches(name.replace("-", "_").lower(), [*ALL, "source"], 1)
        remedy = f"did you mean {near[0]}?" if near else "`relay run --help` lists the settings"
        raise ConfigError(f"{path}: unknown key {name[:60]!r}; {remedy}")
    kind = ALL[name]["type"]
    if name in ("nats", "subjects") and isinstance(value, list):
        value = ",".join(map(str, value))
    if not isinstance(value, str | int | float) or isinstance(value, bool) != (kind is click.BOOL):
        wanted = "true or false" if kind is click.BOOL else "a string or a number"
        raise ConfigError(f"{path}: {name} must be {wanted}")
    text = str(value)
    if "\0" in text:
        raise ConfigError(f"{path}: {name} contains a NUL character; remove it")
    if kind is _FILE:
        text = str(path.parent / os.path.expanduser(text))
    if kind is GLOB and not text.endswith("/"):
        text = absolute(text, path.parent)
    try:
        click.types.convert_type(kind).convert(text, None, None)
    except click.BadParameter as error:
        raise ConfigError(f"{path}: {name}: {error.message}") from None
    return text


config_option = click.option(
    "--config",
    type=_FILE,
    metavar="FILE",
    envvar="RELAY_CONFIG",
    is_eager=True,
    expose_value=False,
    callback=_load_config,
    help="A TOML file of settings. Its paths are relative to it.",
)


def _naming_files(
    argument: str, make: Callable[..., object], *names: str, takes_many: bool = False
) -> Callable[[Function], Function]:
    """A decorator that adds these settings, and passes what `make` makes of them."""

    def add(command: Function) -> Function:
        @wraps(command)
        def gathered(databases: tuple[str, ...], **others: Any) -> Any:
            given = {name: others.pop(name) for name in names}
            if _names_many(given["db"], databases):
                if not takes_many:
                    path = click.get_current_context().command_path
                    raise ConfigError(f"`{path}` works on one database at a time; give --db FILE")
                given["databases"] = databases
            return command(**{argument: make(**given)}, **others)

        # A command for one database has it too, so that it can refuse the setting by name.
        databases = settings("databases", hidden=not takes_many)
        return stacked([settings(*names), databases, config_option], gathered)

    return add


def _path(db: Path | None) -> Path:
    if db is None:
        raise click.UsageError(_NO_DATABASE)
    return db


def _files(db: Path | None, databases: tuple[str, ...] = ()) -> Store | Stores:
    return Stores(Globs(databases), ()) if databases else Store(_path(db))


def _names_many(db: Path | None, databases: tuple[str, ...]) -> bool:
    """Whether `databases` counts. A flag overrides the environment, and that the file."""
    if db is None or not databases:
        return bool(databases)
    one, many = source_of("db"), source_of("databases")
    if one is None or many is None or one == many:
        raise ConfigError("db and databases are both set; keep one")
    return many < one


def _store(
    db: Path | None,
    preset: str | None,
    follow: str | None,
    state: Path | None,
    databases: tuple[str, ...] = (),
) -> Store | Stores:
    configured = click.get_current_context().meta.get("relay.sources")
    if db is None and not databases and (state is None or preset or follow or configured):
        raise click.UsageError(_NO_DATABASE)
    mappings = _mappings(configured, preset, follow)
    if databases:
        if state or any(mapping.mode == "follow" for mapping in mappings or ()):
            raise ConfigError(
                "follow mode and its state file need a relay of their own for each database, so"
                " they do not work with databases; give --db FILE, or mark the table's rows"
            )
        return Stores(Globs(databases), mappings)
    if db is not None and mappings is not None:
        return Store(db, state, mappings)
    if db is not None and state is None:
        followed = followers.state_files(db).get(OwnTable.name)
        state = followed if followed and followed.exists() else None
    return Store.as_last_run(cast(Path, db)) if state is None else Store.of_state(state, db)


with_db = _naming_files("db", _path, "db")
with_conn = _naming_files("conn", lambda db: open_store(Store(_path(db)))[0], "db")
#: Its `store` has no sources.
with_files = _naming_files("store", _files, "db", takes_many=True)
with_store = _naming_files("store", _store, *STORE)
#: With --databases, its `store` is a `Stores`.
with_stores = _naming_files("store", _store, *STORE, takes_many=True)


def _mappings(
    configured: object, preset: str | None, follow: str | None
) -> tuple[Mapping, ...] | None:
    """None where nothing is said of sources."""
    if configured is None and not preset and not follow:
        return None
    entries = list(configured) if isinstance(configured, list) else [configured] * bool(configured)
    entries += [{"preset": preset}] * bool(preset)
    if follow:
        known = [e for e in entries if isinstance(e, dict) and table_of(e) == follow.lower()]
        entries = [entry for entry in entries if entry not in known]
        entries += [{**entry, "mode": "follow"} for entry in known or [{"table": follow}]]
    return tuple(map(parse_mapping, entries))


def refuse_state_file(why: str) -> None:
    """For a command that takes no --state, where the relay's settings give one all the same."""
    is_set = os.environ.get("RELAY_STATE")
    if is_set or "state" in click.get_current_context().meta.get("relay.config", {}):
        where = "RELAY_STATE" if is_set else "the config file"
        raise ConfigError(f"{where} names a state file, and a relay that has one {why}")


def open_store(store: Store, *, to_write: bool = False) -> tuple[apsw.Connection, list[Outbox]]:
    """A connection, which is closed when the command ends, and the sources."""
    return click.get_current_context().with_resource(store.connect(to_write=to_write))


def with_broker(command: Function) -> Function:
    """Add the NATS settings to a command, which gets them, checked, as `broker`."""

    @wraps(command)
    def gathered(nats: str, **others: Any) -> Any:
        from relay.broker.options import BrokerOptions, parse_servers

        given = {name: others.pop(name) for name in BROKER if name != "nats"}
        broker = BrokerOptions(parse_servers(nats), **given)
        broker.check()
        return command(broker=broker, **others)

    return settings(*BROKER)(gathered)
