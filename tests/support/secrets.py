"""Throwaway nkeys, JWTs and certificates."""

import base64
import binascii
import json
import subprocess

from nacl.signing import SigningKey

from tests.support.tools import tool

PREFIXES = {"operator": 14 << 3, "account": 0, "user": 20 << 3}
SEED = 18 << 3


def _base32(raw):
    checksum = binascii.crc_hqx(raw, 0).to_bytes(2, "little")
    return base64.b32encode(raw + checksum).decode().rstrip("=")


def _base64(raw):
    return base64.urlsafe_b64encode(raw).decode().rstrip("=")


class Nkey:
    def __init__(self, kind):
        self.kind = kind
        self._key = SigningKey.generate()
        prefix = PREFIXES[kind]
        self.public = _base32(bytes([prefix]) + bytes(self._key.verify_key))
        self.seed = _base32(bytes([SEED | prefix >> 5, (prefix & 31) << 3]) + bytes(self._key))

    def issue(self, subject, **claims):
        """A JWT in which this key vouches for another."""
        nats = {"type": subject.kind, "version": 2, **claims}
        parts = [
            {"typ": "JWT", "alg": "ed25519-nkey"},
            {"jti": "test", "iat": 1, "iss": self.public, "sub": subject.public, "nats": nats},
        ]
        signed = ".".join(_base64(json.dumps(part).encode()) for part in parts)
        return f"{signed}.{_base64(self._key.sign(signed.encode()).signature)}"


def operator_mode():
    """A server's configuration, and the text of a credentials file that it accepts."""
    operator, system, account, user = map(Nkey, ("operator", "account", "account", "user"))
    unlimited = dict.fromkeys(("subs", "data", "payload"), -1)
    limits = {**unlimited, "conn": -1, "disk_storage": -1, "streams": -1, "consumer": -1}
    config = f"""
        operator: "{operator.issue(operator)}"
        system_account: {system.public}
        resolver: MEMORY
        resolver_preload {{
            {system.public}: "{operator.issue(system)}"
            {account.public}: "{operator.issue(account, limits=limits)}"
        }}
    """
    sections = {"NATS USER JWT": account.issue(user, **unlimited), "USER NKEY SEED": user.seed}
    creds = (
        f"-----BEGIN {n}-----\n{text}\n------END {n}------\n\n" for n, text in sections.items()
    )
    return config, "".join(creds)


def certificates(folder):
    """Writes ca.pem, and server.pem and client.pem with their .key files."""

    def make(name, *more):
        key = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-keyout", f"{name}.key")
        command = [tool("openssl"), "req", "-x509", "-nodes", "-subj", f"/CN={name}", *key, *more]
        subprocess.run(
            [*command, "-out", f"{name}.pem"], cwd=folder, check=True, capture_output=True
        )

    make("ca", "-addext", "keyUsage=critical,keyCertSign")
    for name in ("server", "client"):
        leaf = ("-addext", "basicConstraints=CA:FALSE", "-addext", "subjectAltName=IP:127.0.0.1")
        make(name, "-CA", "ca.pem", "-CAkey", "ca.key", *leaf)
