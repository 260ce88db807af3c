import contextlib
import json

import pytest

import relay
from tests.support.nats_server import newest
from tests.support.processes import cli


@pytest.fixture
def nats_version():
    return newest()


@pytest.fixture
def db(tmp_path):
    """An application's database, which has never seen the relay."""
    with contextlib.closing(relay.connect(tmp_path / "app.db")) as conn:
        conn.execute("CREATE TABLE orders (id)")
    return tmp_path / "app.db"


@pytest.fixture
def config(tmp_path, server):
    """Writes a config with these sources, and returns the flag that names it."""

    def config(*sources, **settings):
        settings = {"db": "app.db", "nats": server.url, **settings}
        if any(source.get("mode") == "follow" for source in sources):
            settings["state"] = "state.db"
        lines = [f"{key} = {json.dumps(value)}" for key, value in settings.items()]
        for source in sources:
            lines += ["[[source]]", *(f"{k} = {json.dumps(v)}" for k, v in source.items())]
        (tmp_path / "relay.toml").write_text("\n".join(lines))
        return "--config", tmp_path / "relay.toml"

    return config


@pytest.fixture
def stream(client):
    client.add_stream("S", ["orders.>", "orders", "wf.>"], allow_batched=True)
    return lambda: client.messages("S")


@pytest.fixture
def once():
    return lambda *flags, expect=0: cli("run", "--once", *flags, expect=expect)
