"""A user's installation: its files and its broker, saved as text and put back."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import relay
from tests.support.processes import Daemon, cli

#: The folder of each release, oldest first.
RELEASES = sorted(
    (path.parent for path in Path(__file__).parent.glob("*/public.txt")),
    key=lambda folder: [int(part) for part in folder.name.split(".")],
)

DATABASES = ("app", "followed", "state", "billing")
CONFIGS = ("relay.toml", "follow.toml")


class Site:
    def __init__(self, folder, server, client):
        self.folder = folder.resolve()
        self.db = self.folder / "app.db"
        self.url = server.url
        self.client = client

    def connect(self, name="app"):
        return closing(relay.connect(self.folder / f"{name}.db", synchronous="OFF"))

    def rows(self, sql, name="app"):
        with self.connect(name) as conn:
            return conn.execute(sql).fetchall()

    def daemon(self, config):
        return Daemon(self.folder, "--config", self.folder / config, "--nats", self.url)

    def run_once(self, config, expect=0):
        cli("run", "--once", "--config", self.folder / config, "--nats", self.url, expect=expect)

    def messages(self, stream):
        return [
            {"subject": message.subject, "headers": message.headers, "body": message.data.hex()}
            for message in self.client.messages(stream)
        ]

    def send_what_can_go(self):
        """Give the failing rows their stream, run both relays, and return what the streams hold."""
        self.client.add_stream("LATE", ["late.>"])
        self.run_once("relay.toml", expect=1)  # A dead row holds its key.
        self.run_once("follow.toml")
        return self.messages("ORDERS") + self.messages("LATE")

    def terminate_shipping(self):
        """The service gives up on its first message."""

        async def terminate():
            next_message = "$JS.API.CONSUMER.MSG.NEXT.ORDERS.shipping"
            pull = await self.client.nc.subscribe(inbox := self.client.nc.new_inbox())
            await self.client.nc.publish(next_message, b"1", inbox)
            await self.client.nc.request((await pull.next_msg(40)).reply, b"+TERM", 40)

        self.client.run(terminate())

    def save(self, release):
        """No connection may be open, because this uses another SQLite library."""
        streams = {}
        for name in self.client.api("STREAM.NAMES")["streams"]:
            consumers = self.client.api(f"CONSUMER.LIST.{name}")["consumers"]
            streams[name] = {
                "config": _portable(self.client.info(name)["config"]),
                "consumers": [_portable(c["config"]) for c in consumers if _is_durable(c)],
                # The broker writes the events itself, when `restore` terminates the message again.
                "messages": [] if name.startswith("RELAY_EVENTS_") else self.messages(name),
            }
        write_json(release / "broker.json", streams)
        for name in DATABASES:
            with closing(sqlite3.connect(self.folder / f"{name}.db")) as conn:
                dump = "\n".join(conn.iterdump()) + "\n"
            for placeholder, value in self._particulars().items():
                dump = dump.replace(value, placeholder)
            (release / f"{name}.sql").write_text(dump)
        for name in CONFIGS:
            shutil.copy(self.folder / name, release)

    def restore(self, release):
        for name, stream in json.loads((release / "broker.json").read_text()).items():
            self.client.add_stream(**stream["config"])
            for config in stream["consumers"]:
                request = {"stream_name": name, "config": config}
                made = self.client.api(f"CONSUMER.CREATE.{name}.{config['durable_name']}", request)
                assert "error" not in made, made
            for message in stream["messages"]:
                subject, body = message["subject"], bytes.fromhex(message["body"])
                self.client.run(
                    self.client.nc.request(subject, body, 40, headers=message["headers"])
                )
        self.terminate_shipping()
        particulars = self._particulars()
        for name in DATABASES:
            dump = (release / f"{name}.sql").read_text()
            for placeholder, value in particulars.items():
                dump = dump.replace(placeholder, value)
            with self.connect(name) as conn:
                conn.execute(dump)
        for name in CONFIGS:
            shutil.copy(release / name, self.folder)
        return self

    def _particulars(self):
        """What the files hold that differs at each site: its path, and its streams' birth times."""
        found = {"{folder in hex}": bytes(self.folder).hex().upper()}
        for name in self.client.api("STREAM.NAMES")["streams"]:
            found[f"{{{name} created}}"] = self.client.info(name)["created"]
        return found


def _is_durable(consumer):
    return "durable_name" in consumer["config"]


def _portable(config):
    """Without the server's own version, and the defaults that an older one does not know."""
    return {key: value for key, value in config.items() if value and key != "metadata"}


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1, sort_keys=True) + "\n")
