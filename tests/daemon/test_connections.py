"""Each way to reach and satisfy a server."""

import pytest

from relay.broker.options import parse_servers
from tests.support import outbox, secrets
from tests.support.nats_server import NatsServer
from tests.support.processes import cli
from tests.support.waiting import free_port, until

STREAM = ("--stream", "ORDERS", "--subjects", "orders.>")
SECRET = "s3,cr/e@t#x"


@pytest.fixture
def send(db, conn, tmp_path):
    """Sends one new row with `--once`, and returns what was written to stderr."""

    def send(url, *flags, expect=0, **options):
        id_ = outbox.insert(conn)
        arguments = ("run", "--db", db, "--nats", url, *STREAM, "--once", *flags)
        done = cli(*arguments, expect=expect, cwd=tmp_path, **options)
        assert outbox.row(conn, id_)["status"] == ("pending" if expect else "published")
        return done.stderr

    return send


@pytest.fixture
def serve(tmp_path, nats_version, cleanup):
    return lambda config: (
        cleanup.enter_context(NatsServer(tmp_path / "n", nats_version, config)).url
    )


def test_user_and_password(tmp_path, serve, send):
    url = serve(f'authorization {{ user: app, password: "{SECRET}" }}')
    (tmp_path / "password").write_bytes(f"\ufeff{SECRET}\r\n".encode())
    send(url, "--user", "app", "--password-file", "password")
    send(url, env={"RELAY_USER": "app", "RELAY_PASSWORD": SECRET})
    send(url.replace("//", f"//app:{SECRET}@"))
    assert "check the credentials" in send(url, "--user", "app", "--password", "wrong", expect=1)


def test_token(tmp_path, serve, send):
    url = serve(f'authorization {{ token: "{SECRET}" }}')
    (tmp_path / "token").write_text(SECRET + "\n")
    send(url, "--token-file", "token")
    send(url.replace("//", "//s3%2Ccr%2Fe%40t%23x@"))
    send(url, expect=1)


def test_nkey(tmp_path, serve, send):
    user = secrets.Nkey("user")
    url = serve(f"authorization {{ users: [{{nkey: {user.public}}}] }}")
    (tmp_path / "right.nk").write_text(user.seed + "\n")
    (tmp_path / "wrong.nk").write_text(secrets.Nkey("user").seed)
    send(url, "--nkey", "right.nk")
    send(url, "--nkey", "wrong.nk", expect=1)


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_credentials_file(tmp_path, serve, send, line_end):
    config, creds = secrets.operator_mode()
    (tmp_path / "user.creds").write_text(creds, newline=line_end)
    send(serve(config), "--creds", "user.creds")


@pytest.mark.parametrize("mutual", [False, True])
def test_tls(tmp_path, serve, send, mutual):
    secrets.certificates(tmp_path)
    files = {"cert_file": "server.pem", "key_file": "server.key", "ca_file": "ca.pem"}
    paths = ", ".join(f'{key}: "{tmp_path / name}"' for key, name in files.items())
    url = serve(f"tls {{ {paths}, verify: {str(mutual).lower()}, timeout: 10 }}")
    assert "--tls-ca" in send(url, expect=1)
    send(url.replace("nats:", "tls:"), "--tls-ca", "ca.pem", expect=int(mutual))
    send(url, "--tls-ca", "ca.pem", "--tls-cert", "client.pem", "--tls-key", "client.key")


def test_tls_before_the_greeting(tmp_path, send):
    secrets.certificates(tmp_path)
    paths = f'cert_file: "{tmp_path}/server.pem", key_file: "{tmp_path}/server.key"'
    with NatsServer(tmp_path / "n", config=f"tls {{ {paths}, handshake_first: true }}") as server:
        send(server.url, "--tls-ca", "ca.pem", "--tls-first")


def test_tls_is_never_dropped_for_a_plain_server(server, send):
    send(server.url.replace("nats:", "tls:"), expect=1)


def test_next_url_is_used_when_one_is_down(server, send):
    send(f"nats://127.0.0.1:{free_port()}, {server.url}")


def test_rotated_password_file_is_read_at_the_next_connect(db, conn, tmp_path, serve, start_relay):
    url = serve("authorization { user: app, password: new }")
    (file := tmp_path / "password").write_text("old")
    outbox.insert(conn)
    start_relay("--db", db, "--nats", url, *STREAM, "--user", "app", "--password-file", file)
    until(lambda: "authorization" in (outbox.row(conn, 1)["last_error"] or ""))
    file.write_text("new")
    until(lambda: outbox.count(conn, "published") == 1)


@pytest.mark.parametrize("login", [f"app:{SECRET}", SECRET])
def test_secret_in_the_url_appears_nowhere(db, conn, serve, start_relay, login):
    url = serve("authorization { user: app, password: other }").replace("//", f"//{login}@")
    outbox.insert(conn)
    daemon = start_relay("--db", db, "--nats", url, "--log-level", "debug")
    until(lambda: outbox.row(conn, 1)["attempts"])
    shown = [daemon.log.read_text(), str(outbox.row(conn, 1))]
    shown += [daemon.get(path)[1] for path in ("/", "/metrics", "/healthz", "/readyz")]
    for done in (
        cli("doctor", "--db", db, "--nats", url, expect=1),
        cli("reconcile", "--db", db, "--nats", url, expect=1),
        cli("run", "--db", db, "--nats", url + ":bad", expect=78),
        cli("run", "--db", db, url, expect=2),
    ):
        shown += [done.stdout, done.stderr]
    assert "127.0.0.1" in shown[0]
    assert not [text for text in shown if "s3," in text or "t#x" in text]


def test_urls_may_be_short_or_share_a_login():
    servers = parse_servers("tls://u:p@a:1,b, nats://[::1]:3")
    assert [(s.url, s.login) for s in servers] == [
        ("tls://a:1", "u:p"),
        ("tls://b:4222", "u:p"),
        ("nats://[::1]:3", ""),
    ]
