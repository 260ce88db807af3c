"""The files of deploy/, changed only as far as a test must: its ports, folders and passwords."""

import json
import re
from pathlib import Path

from tests.support.nats_server import ROOT, NatsServer
from tests.support.waiting import free_port

DEPLOY = ROOT / "deploy"
PASSWORDS = {"relay": "relay-secret", "admin": "admin-secret", "billing": "billing-secret"}


def replaced(text, changes):
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, str(new))
    return text


class ShippedServer(NatsServer):
    """It has the example service's user too. `config` is added to the shipped one."""

    def __init__(self, folder, version=None, route_port=None, route_ports=()):
        super().__init__(folder, version)
        self.admin_url = self.url.replace("//", f"//admin:{PASSWORDS['admin']}@")
        self._route_port, self._route_ports = route_port, route_ports

    def _write_config(self):
        users = (DEPLOY / "nats/users.conf").read_text()
        (self.folder / "users.conf").write_text(re.sub(r"(?m)^    #(?! \w)", "    ", users))
        passwords = [f'{user.upper()}_PASSWORD: "{word}"\n' for user, word in PASSWORDS.items()]
        (self.folder / "passwords.conf").write_text("".join(passwords))
        name, listen = "single.conf", "127.0.0.1:4222"
        changes = {"/var/lib/nats": self.store}
        if self.version < (2, 10):
            changes["sync_interval: always"] = ""
        if self._route_port:
            name, listen = "cluster.conf", "0.0.0.0:4222"
            changes["0.0.0.0:6222"] = f"127.0.0.1:{self._route_port}"
            self._write_node_config()
        changes[listen] = f"127.0.0.1:{self.port}"
        shipped = replaced((DEPLOY / "nats" / name).read_text(), changes)
        (self.folder / name).write_text(shipped + self.config)
        return self.folder / name

    def _write_node_config(self):
        header = (DEPLOY / "nats/cluster.conf").read_text()
        example = "\n".join(re.findall(r"(?m)^#     (.*)", header))
        changes = {'"nats-1"': json.dumps(self.folder.name)}
        for number, port in enumerate(self._route_ports, 1):
            changes[f"nats-{number}.internal:6222"] = f"127.0.0.1:{port}"
        (self.folder / "node.conf").write_text(replaced(example, changes) + "\n")


def cluster_nodes(folder, version=None):
    ports = [free_port() for _ in range(3)]
    return [ShippedServer(Path(folder, f"n{port}"), version, port, ports) for port in ports]


def relay_config(db, servers):
    """The example config, beside the database."""
    changes = {
        '"/var/lib/app/app.db"': json.dumps(str(db)),
        '["nats://127.0.0.1:4222"]': json.dumps([server.url for server in servers]),
        "# replicas = 1": f"replicas = {len(servers)}",
    }
    path = db.with_name("relay.toml")
    path.write_text(replaced((DEPLOY / "relay.toml").read_text(), changes))
    db.with_name("nats-password").write_text(PASSWORDS["relay"] + "\n")
    return path
