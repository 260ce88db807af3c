"""What is public, as lines of `owner: fact`, so that comparing two versions is comparing sets."""

import dataclasses
import enum
import importlib
import inspect
import re
from inspect import Parameter

import click
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

import relay.cli

MODULES = ("relay", "relay.executions", "relay.frames", "relay.inbox", "relay.cloudevents")
MODULES += ("relay.aio", "relay.alembic", "relay.testing", "relay.testing.plugin")
MODULES += ("relay.capture",)
ROUTES = ("/", "/metrics", "/healthz", "/readyz")

# The one kind of fact that a later version may drop, and may not add.
_REQUIRES = ": requires "


def breaks(released, today):
    """Each way in which a program written against `released` could fail on `today`."""
    released, today = set(released), set(today)
    owners = {fact.partition(": ")[0] for fact in released}
    gone = [f"gone: {fact}" for fact in released - today if _REQUIRES not in fact]
    demanded = [f"new: {f}" for f in today - released if f.partition(_REQUIRES)[0] in owners]
    return sorted(gone + demanded)


def python_facts():
    public = {}
    for module in map(importlib.import_module, MODULES):
        public |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    class_names = {value: name for name, value in public.items() if inspect.isclass(value)}
    for name, value in public.items():
        yield f"{name}: exists"
        if inspect.isclass(value):
            yield from _class_facts(name, value, class_names)
        elif callable(value):
            yield from _call_facts(name, value)


def _class_facts(name, cls, class_names):
    for base in cls.__mro__[1:-1]:
        if base in class_names or base.__module__ == "builtins":
            yield f"{name}: is a {class_names.get(base, base.__name__)}"
    if issubclass(cls, enum.Enum):
        yield from (f"{name}: has {member.name} = {member.value!r}" for member in cls)
        return
    if dataclasses.is_dataclass(cls):
        yield from (f"{name}: has {field.name}" for field in dataclasses.fields(cls))
    if inspect.isfunction(cls.__init__) or inspect.isfunction(cls.__new__):
        yield from _call_facts(name, cls)
    ours = [base for base in cls.__mro__ if base.__module__.partition(".")[0] == "relay"]
    for member in {member for base in ours for member in vars(base) if member[0] != "_"}:
        yield f"{name}: has {member}"
        value = getattr(cls, member, None)
        if inspect.isfunction(value) or inspect.ismethod(value):
            yield from _call_facts(f"{name}.{member}", value)


def _call_facts(name, function):
    yield f"{name}: is {'awaited' if inspect.iscoroutinefunction(function) else 'called'}"
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        kind, argument = parameter.kind, parameter.name
        if kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            yield f"{name}: takes any {kind.description} arguments"
            continue
        if kind is not Parameter.KEYWORD_ONLY:
            yield f"{name}: takes {argument} at position {position}"
        if kind is not Parameter.POSITIONAL_ONLY:
            yield f"{name}: takes {argument} by keyword"
        if parameter.default is Parameter.empty:
            yield f"{name}{_REQUIRES}{argument}"
        else:
            yield f"{name}: defaults {argument} to {_value(parameter.default)}"


def _value(value):
    """As a caller sees it: 30 is 30.0, and a new field of a dataclass is no other value."""
    if isinstance(value, float) and value.is_integer():
        return repr(int(value))
    return f"a {type(value).__name__}" if dataclasses.is_dataclass(value) else repr(value)


def commands(command=relay.cli.relay, name="relay"):
    """Each command and group, with the words that run it."""
    yield name, command
    if isinstance(command, click.Group):
        context = click.Context(command)
        for word in command.list_commands(context):
            yield from commands(command.get_command(context, word), f"{name} {word}")


def command_facts():
    for name, command in commands():
        yield f"{name}: exists"
        arguments = [p for p in command.params if isinstance(p, click.Argument)]
        for position, argument in enumerate(arguments):
            yield f"{name}: takes argument {position}"
            if argument.nargs == -1:
                yield f"{name}: repeats argument {position}"
            if argument.required:
                yield f"{name}{_REQUIRES}argument {position}"
        for option in command.params:
            if isinstance(option, click.Option):
                for flag in option.opts + option.secondary_opts:
                    yield from (f"{name}: {fact}" for fact in _flag_facts(flag, option))


def _flag_facts(flag, option):
    yield f"takes {flag}" + ("" if option.is_flag else " VALUE")
    if option.required:
        yield f"requires {flag}"
    if option.multiple:
        yield f"repeats {flag}"
    variables = [option.envvar] if isinstance(option.envvar, str) else option.envvar or []
    yield from (f"reads {flag} from ${variable}" for variable in variables)
    yield from (f"takes {flag} {choice}" for choice in getattr(option.type, "choices", ()))
    if isinstance(option.default, str | int | float) and option.default is not False:
        yield f"defaults {flag} to {_value(option.default)}"


def config_facts(text, folder):
    """Which words of `text` the config file takes as keys, found by trying each."""
    path = folder / "probe.toml"

    def is_known(table, key):
        # No key takes this value, so the command always stops at the file.
        path.write_text(f'{table}\n"{key}" = [[]]\n')
        arguments = ["status", "--config", str(path), "--db", str(folder / "absent.db")]
        error = CliRunner().invoke(relay.cli.relay, arguments).exception
        assert isinstance(error, relay.ConfigError), error
        return "unknown key" not in str(error)

    for owner, table in (("config", ""), ("config [[source]]", "[[source]]")):
        assert not is_known(table, "no_such_key"), "the probe cannot tell an unknown key"
        words = set(re.findall(r"[a-z_]+", text))
        yield from (f"{owner}: takes {word}" for word in words if is_known(table, word))


def json_facts(owner, value, path=""):
    """Each key's path and type. A null says only that the key is there."""
    kinds = {dict: "an object", list: "an array", str: "a string", bool: "a boolean"}
    if path:
        yield f"{owner}: prints {path}"
    if value is not None:
        yield f"{owner}: prints {path or '.'} as {kinds.get(type(value), 'a number')}"
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from json_facts(owner, inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from json_facts(owner, inner, f"{path}[]")


def http_facts(daemon):
    for route in ROUTES:
        yield f"GET {route}: answers {daemon.get(route)[0]}"
    for family in text_string_to_metric_families(daemon.get("/metrics")[1]):
        if family.name.startswith("relay_"):
            yield f"{family.name}: is a {family.type}"
            for sample in family.samples:
                yield f"{family.name}: has the series {sample.name}"
                for label, value in sample.labels.items():
                    yield f"{family.name}: has the label {label}"
                    if family.name != "relay_build_info":
                        yield f"{family.name}: has {label}={value}"
