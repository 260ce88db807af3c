"""More unfinished work: `shop.db` has every other feature, and `acme.db` is one of many."""

import subprocess

import relay
from relay import executions, frames
from tests.support.processes import RELAY, cli, environment
from tests.support.waiting import until

CONFIGS = {
    "shop.toml": """\
db = "shop.db"
retention = "forever"

[[source]]
table = "mails"
subject = "shop.mail"
message_id = "token"
""",
    "tenants.toml": """\
databases = ["tenants/*.db"]
subject_template = "tenant.{database}.{subject}"
retention = "forever"
""",
}

_SHOP_TABLES = """
CREATE TABLE users (id INTEGER PRIMARY KEY, email TEXT UNIQUE, password TEXT);
CREATE TABLE stock (sku TEXT PRIMARY KEY, count INTEGER);
CREATE TABLE mails (id INTEGER PRIMARY KEY AUTOINCREMENT, token TEXT);
INSERT INTO users VALUES (1, 'ann@example.com', 'secret'), (2, 'bob@example.com', 'secret');
INSERT INTO stock VALUES ('hat', 3), ('cap', 4);
INSERT INTO mails (token) VALUES ('mail-1'), ('mail-1');
"""

_JOBS = """
from relay.executions import Worker

worker = Worker()

@worker.lane("broken")
def broken(lease):
    raise ValueError("no paper")

@worker.every("@yearly", lane="reports")
def yearly(lease): ...
"""


def _send(conn, message_id, subject, body="{}", **options):
    with relay.transaction(conn):
        relay.enqueue(conn, subject, body, message_id=message_id, **options)


def _settle(site, name):
    unsent = "SELECT 1 FROM relay_outbox WHERE status = 'pending'"
    until(lambda: not site.rows(unsent, name))


def leave_shop(site):
    db, broker = ("--db", site.folder / "shop.db"), ("--nats", site.url)
    site.client.add_stream("SHOP", ["shop.>", "cdc.>"], max_msgs=1000)
    cli("init", *db)
    cli("channel", "add", "stock", *db, *broker, "--stream", "SHOP", "--filter", "shop.sold")
    with site.connect("shop") as conn:
        conn.execute(_SHOP_TABLES)
        cli("capture", "add", "users", *db, "--exclude", "password", "--backfill")
        _send(conn, "twice", "shop.sold", "first")
        _send(conn, "twice", "shop.sold", "second")
        _send(conn, "returned", "shop.returned")
        _send(conn, "pruned", "shop.other")
        executions.create(conn, "broken", execution_id="broken", retry=executions.Retry(0))
        (site.folder / "jobs.py").write_text(_JOBS)
        worker = [*RELAY, "worker", "jobs:worker", *db, "--until-idle"]
        subprocess.run(worker, cwd=site.folder, env=environment(), check=True)
        with site.daemon("shop.toml") as daemon:
            until(lambda: len(site.messages("SHOP")) >= 6)
            _settle(site, "shop")
            assert daemon.stop() == 0
        cli(
            "channel",
            "edit",
            "stock",
            *db,
            *broker,
            "--filter",
            "shop.sold",
            "--filter",
            "shop.returned",
        )
        conn.execute("DELETE FROM relay_outbox WHERE message_id = 'pruned'")

        # Changes that capture has noted and not copied, and a backfill that has not begun.
        conn.execute("UPDATE users SET email = 'ann@example.org' WHERE id = 1")
        conn.execute("DELETE FROM users WHERE id = 2; INSERT INTO mails (token) VALUES ('mail-2')")
        cli("capture", "add", "stock", *db, "--backfill")

        for name in ("first", "second", "third"):
            executions.create(conn, "keyed", name, execution_id=name, concurrency_key="account")
        executions.claim(conn, "keyed", worker="w", ttl=0.001)
        # Its last event waits for its frame, and neither is sent yet.
        executions.create(conn, "framed", execution_id="framed")
        lease = executions.claim(conn, "framed", worker="w")
        frames.append(conn, lease, b"last words")
        executions.complete(conn, lease)

        retry = executions.Retry.fixed(0.001)
        executions.create(conn, "stepped", execution_id="stepped", retry=retry, events="none")
        lease = executions.claim(conn, "stepped", worker="w")
        lease.step("charge", lambda: "charged once")
        executions.fail(conn, lease, "no receipt")
        executions.create(conn, "paused", execution_id="debounced", debounce_key="account")
        cli("lane", "pause", "paused", *db)

        # The highest id so far is gone, and must not come back.
        _send(conn, "withdrawn", "shop.other")
        conn.execute("DELETE FROM relay_outbox WHERE message_id = 'withdrawn'")


def leave_tenant(site):
    """It had a relay of its own, and then became one of many, and then its stream lost a row."""
    db, broker = ("--db", site.folder / "tenants/acme.db"), ("--nats", site.url)
    site.client.add_stream("TENANTS", ["tenant.>", "alone.>"])
    (site.folder / "tenants").mkdir()
    cli("init", *db)
    with site.connect("tenants/acme") as conn:
        _send(conn, "alone", "alone.order")
        cli("run", "--once", *db, *broker)
        _send(conn, "among-many", "order", key="a")
        site.run_once("tenants.toml")
        site.client.add_stream("WIPED", ["wiped.>"])
        _send(conn, "lost", "wiped.order")
        cli("run", "--once", "--databases", site.folder / "tenants/*.db", *broker)
        site.client.api("STREAM.DELETE.WIPED")
        site.client.add_stream("WIPED", ["wiped.>"])
        cli("reconcile", "--config", site.folder / "tenants.toml", *broker)
        _send(conn, "unsent", "order", key="a")
