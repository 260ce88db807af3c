"""Where the broker is and how to prove who we are. No error here repeats a secret."""

import base64
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import nkeys

from relay.errors import ConfigError

DEFAULT_URL = "nats://127.0.0.1:4222"
DEFAULT_API_PREFIX = "$JS.API"

_MAX_SECRET_BYTES = 64 * 1024
_HOST = re.compile(r"(\[[0-9A-Fa-f:.]+\]|\w[\w.-]*)(?::([0-9]{1,5}))?/?", re.ASCII)
_JWT = re.compile(r"BEGIN NATS USER JWT-+\s+([\w.=-]+)")
_TOKEN = r"[^\s.*>\x00-\x1f\x7f-\x9f\ud800-\udfff]{1,64}"
_PREFIX = re.compile(rf"{_TOKEN}(\.{_TOKEN}){{0,7}}")
_SEED = re.compile(r"^\s*(SU[A-Z2-7]{56})\s*$", re.MULTILINE)


@dataclass(frozen=True)
class Server:
    #: Without credentials, so it is safe to show.
    url: str
    #: What the URL had before its @.
    login: str = field(default="", repr=False)
    #: The name to check its certificate against, where that is not the URL's.
    tls_name: str | None = None


def parse_servers(text: str) -> tuple[Server, ...]:
    """Read URLs separated by commas. A password in one may hold any character."""
    servers: list[Server] = []
    for part in re.split(r",\s*(?=\w+://)", text.strip()):
        scheme, rest = part.split("://", 1) if "://" in part else ("nats", part)
        login, _, hosts = rest.rpartition("@")
        for host in hosts.split(","):
            found = _HOST.fullmatch(host.strip())
            if scheme not in ("nats", "tls") or not found or not 0 < int(found[2] or 1) < 65536:
                raise ConfigError(
                    f"NATS URL {len(servers) + 1} is not valid; write nats://HOST:PORT or"
                    " tls://HOST:PORT, and separate several with commas"
                )
            servers.append(Server(f"{scheme}://{found[1]}:{found[2] or 4222}", login))
    return tuple(servers)


def api_prefix(js_domain: str | None, js_api_prefix: str | None) -> str:
    """What comes before STREAM.INFO and the like in the subject of a JetStream request."""
    if js_domain and js_api_prefix:
        raise ConfigError("both js_domain and js_api_prefix are given; keep one")
    if js_domain:
        if not isinstance(js_domain, str) or not re.fullmatch(_TOKEN, js_domain.strip()):
            raise ConfigError(
                f"{str(js_domain)[:80]!r} is not a JetStream domain; give the `domain` in the"
                " hub's config, such as hub, with no dots and at most 64 characters"
            )
        return f"$JS.{js_domain.strip()}.API"
    # The nats CLI and its client libraries take a prefix with a final dot, too.
    prefix = str(js_api_prefix or DEFAULT_API_PREFIX).strip().removesuffix(".")
    if not _PREFIX.fullmatch(prefix):
        raise ConfigError(
            f"{prefix[:80]!r} is not a JetStream API prefix; give a subject of up to 8 tokens with"
            " no wildcard, such as '$JS.hub.API', in single quotes if a shell reads it"
        )
    return prefix


@dataclass(frozen=True)
class BrokerOptions:
    """Files are read at every connect, so a secret or a certificate can be rotated in place."""

    servers: tuple[Server, ...] = parse_servers(DEFAULT_URL)
    user: str | None = None
    password: str | None = field(default=None, repr=False)
    password_file: Path | None = None
    token: str | None = field(default=None, repr=False)
    token_file: Path | None = None
    creds: Path | None = None
    nkey: Path | None = None
    tls_ca: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_first: bool = False
    inbox_prefix: str = "_INBOX"
    js_domain: str | None = None
    js_api_prefix: str | None = None

    @property
    def api_prefix(self) -> str:
        return api_prefix(self.js_domain, self.js_api_prefix)

    def check(self) -> None:
        api_prefix(self.js_domain, self.js_api_prefix)
        for server in self.servers:
            self.client_arguments(server)

    def client_arguments(self, server: Server) -> dict[str, Any]:
        return {
            "servers": server.url,
            "inbox_prefix": self.inbox_prefix,
            "tls": self._tls_context(),
            "tls_hostname": server.tls_name,
            "tls_handshake_first": self.tls_first,
            **self._identity(server),
        }

    def _identity(self, server: Server) -> dict[str, Any]:
        password = _secret("password", self.password, self.password_file)
        token = _secret("token", self.token, self.token_file)
        name, colon, url_password = server.login.partition(":")
        user = self.user
        if colon or (name and password):
            user, password = user or unquote(name), password or unquote(url_password)
        elif name:
            token = token or unquote(name)
        ways = {
            "a user": user or password,
            "a token": token,
            "creds": self.creds,
            "nkey": self.nkey,
        }
        given = [way for way, value in ways.items() if value]
        if len(given) > 1:
            raise ConfigError(f"both {given[0]} and {given[1]} are given for NATS; keep one")
        if self.creds:
            return _creds_arguments(self.creds)
        if self.nkey:
            return {"nkeys_seed_str": _seed(self.nkey, _read("nkey", self.nkey))}
        if bool(user) != bool(password):
            raise ConfigError("a NATS user needs a password; give --user and --password-file")
        return {"user": user, "password": password, "token": token}

    def _tls_context(self) -> ssl.SSLContext | None:
        if self.tls_key and not self.tls_cert:
            raise ConfigError("a TLS key needs its certificate; give --tls-cert too")
        if not (self.tls_ca or self.tls_cert):
            return None
        try:
            context = ssl.create_default_context(cafile=self.tls_ca)
        except OSError as error:
            raise ConfigError(
                f"cannot load the TLS CA from {self.tls_ca}: {error.strerror}; give a PEM file"
            ) from None
        try:
            if self.tls_cert:
                # With no password at all, OpenSSL would ask for one on the terminal.
                context.load_cert_chain(self.tls_cert, self.tls_key, password="")
        except OSError as error:
            raise ConfigError(
                f"cannot load the TLS certificate {self.tls_cert} with its key: {error.strerror};"
                " give --tls-cert and --tls-key as matching PEM files without a passphrase"
            ) from None
        return context


def _secret(name: str, value: str | None, file: Path | None) -> str | None:
    if value and file:
        raise ConfigError(f"both {name} and {name}_file are given; keep one")
    return _read(name, file).rstrip("\r\n") if file else value


def _read(name: str, path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_SECRET_BYTES + 1)
        text = content.decode("utf-8-sig")
    except OSError as error:
        raise ConfigError(
            f"cannot read the {name} file {path}: {error.strerror}; check the path and permissions"
        ) from None
    except UnicodeDecodeError:
        raise ConfigError(f"the {name} file {path} is not UTF-8 text; save it as that") from None
    if not text.strip() or len(content) > _MAX_SECRET_BYTES:
        raise ConfigError(f"the {name} file {path} is empty or over 64 KiB; check the path")
    return text


def _seed(path: Path, text: str) -> str:
    if not (found := _SEED.search(text)):
        raise ConfigError(f"{path} has no user nkey seed; it needs a line that starts with SU")
    return found[1]


def _creds_arguments(path: Path) -> dict[str, Any]:
    # nats-py's own reader loops for ever on a file with no JWT, and misreads Windows line ends.
    text = _read("credentials", path)
    if not (jwt := _JWT.search(text)):
        raise ConfigError(f"{path} has no user JWT; make the file with `nsc generate creds`")
    key = nkeys.from_seed(bytearray(_seed(path, text), "ascii"))
    return {
        "user_jwt_cb": jwt[1].encode,
        "signature_cb": lambda nonce: base64.b64encode(key.sign(nonce.encode())),
    }
