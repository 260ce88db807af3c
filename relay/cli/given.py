"""The options that this command was given, to pass on in the commands that it suggests."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from relay.cli.settings import BROKER, flag_of, source_of
from relay.errors import ConfigError
from relay.sources.store import Store, Stores
from relay.status.commands import Commands

if TYPE_CHECKING:
    from relay.broker.stream import NewStream

#: A URL can hold a password too.
_SECRET = ("password", "token", "nats")


def commands_for(store: Store | Stores, urls: Iterable[str] = ()) -> Commands:
    """`urls` are the brokers', without credentials."""
    ctx = click.get_current_context()
    config = ctx.meta.get("relay.config_path")
    broker = _flags(name for name in BROKER if name not in _SECRET)
    # The config file's URL may have the login, which --nats would take away.
    configured = "nats" in ctx.meta.get("relay.config", {}) and not is_given("nats")
    if (nats := ",".join(urls)) and not configured:
        broker = ["--nats", nats, *broker]
    config_flags = ["--config", str(config.absolute())] if config else []
    flags = config_flags, _flags(("preset", "follow")), broker
    if isinstance(store, Stores):
        patterns = store.globs.patterns
        return Commands(Store(Path(patterns[0])), *flags, patterns)
    return Commands(store, *flags)


def wanted_stream(given: Mapping[str, Any]) -> "NewStream | None":
    from relay.broker.stream import NewStream

    age_s, max_bytes = given["stream_max_age"], given["stream_max_bytes"]
    if not given["stream"]:
        if age_s or max_bytes:
            raise ConfigError(
                "--stream-max-age and --stream-max-bytes are for the stream that the relay creates;"
                " give --stream too, or leave them out"
            )
        return None
    limits = age_s and round(age_s), max_bytes
    return NewStream(given["stream"], given["subjects"], given.get("replicas", 1), *limits)


def check_together(store: Store | Stores, given: Mapping[str, Any]) -> None:
    """Refuse settings that a relay cannot run with."""
    if bool(given["stream"]) != bool(given["subjects"]):
        raise ConfigError("--stream and --subjects go together; give both, or neither")
    if given["stream"] and given.get("core"):
        raise ConfigError("--core uses no JetStream, so it can create no --stream; keep one")
    if given.get("subject_template") and not isinstance(store, Stores):
        raise ConfigError("--subject-template needs --databases, which gives each its name")


def is_given(name: str) -> bool:
    """Whether it came from a flag or the environment, which another command will not have."""
    return source_of(name) in (ParameterSource.COMMANDLINE, ParameterSource.ENVIRONMENT)


def _flags(names: Iterable[str]) -> list[str]:
    words = []
    for name in filter(is_given, names):
        if value := click.get_current_context().params[name]:
            text = str(value.absolute() if isinstance(value, Path) else value)
            words += [flag_of(name)] if value is True else [flag_of(name), text]
    return words
