"""Record a release: `python -m tests.release.record`, from the top of its checkout.

It writes the folder `tests/release/<version>`, which is never edited afterwards:

    public.txt                  what is public
    app.sql, billing.sql        a producer's and a consumer's database, left in mid-work
    followed.sql, state.sql     a followed database and its state file, likewise
    shop.sql, tenants/          those of `work.py`
    *.toml, broker.json         the settings, and what the broker held at that moment
    finished.json               the messages that the release sends when it finishes that work
    schema.sql                  what `relay schema` printed

A checkout that is older than this script finds it through PYTHONPATH. The tests run on every
release's folder, so add to the work below, and take nothing away.
"""

import sys
import tempfile
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import relay
from relay import executions, frames, inbox
from tests.release import surface, tour, work
from tests.release.installation import Site, write_json
from tests.support.client import Client
from tests.support.nats_server import NatsServer
from tests.support.processes import cli
from tests.support.waiting import until

# The folder gets older every day, so nothing in it may expire, or fall due, by the calendar.
LONG_AGO, FAR_OFF = datetime(2020, 1, 1, tzinfo=UTC), datetime(2200, 1, 1, tzinfo=UTC)
CENTURY_S = 100 * 365 * 86400

RELAY_TOML = """\
db = "app.db"
retention = "forever"

[[source]]
table = "jobs"
subject = "topic"
body = "payload"
key = "account"
status = "state"
pending = "NEW"
published = "SENT"

[[source]]
table = "audit"
subject = "orders.audit.{action}"
"""

FOLLOW_TOML = """\
db = "followed.db"
state = "state.db"
retention = "forever"

[[source]]
table = "events"
mode = "follow"
subject = "topic"
key = "account"
"""

APP_TABLES = """
CREATE TABLE jobs (id INTEGER PRIMARY KEY, topic, payload, account, state DEFAULT 'NEW');
CREATE TABLE audit (id INTEGER PRIMARY KEY AUTOINCREMENT, action);
INSERT INTO jobs (topic, payload, account) VALUES ('orders.job', 'sent', 'a'),
    ('late.job', 'failing', 'b');
INSERT INTO audit (action) VALUES ('sent');
"""

FOLLOWED_TABLE = """
CREATE TABLE events (id INTEGER PRIMARY KEY AUTOINCREMENT, topic, account, what);
INSERT INTO events (topic, account, what) VALUES ('orders.event', 'a', 'sent'),
    ('late.event', 'b', 'failing'), ('orders.*', 'c', 'dead'), ('orders.event', 'a', 'sent too');
"""


@contextmanager
def new_site():
    with (
        tempfile.TemporaryDirectory() as folder,
        NatsServer(Path(folder) / "nats") as server,
        Client(server.url) as client,
    ):
        yield Site(Path(folder), server, client)


def leave_in_mid_work(site):
    (site.folder / "relay.toml").write_text(RELAY_TOML)
    (site.folder / "follow.toml").write_text(FOLLOW_TOML)
    for name, text in work.CONFIGS.items():
        (site.folder / name).write_text(text)
    site.client.add_stream("ORDERS", ["orders.>"])
    site.client.add_stream("WORK", ["executions.>", "frames.>"])
    cli("init", "--db", site.db)
    for channel, pattern in (("billing", "orders.created"), ("shipping", "orders.paid")):
        where = ("--db", site.db, "--nats", site.url, "--stream", "ORDERS")
        cli("channel", "add", channel, *where, "--filter", pattern)
    with site.connect() as conn:
        _before_the_crash(conn)
        _run_and_crash(site)
        _after_the_crash(conn)
    _follow_and_crash(site)
    work.leave_shop(site)
    work.leave_tenant(site)
    # The service has applied its first message, and has died before its ack.
    with site.connect("billing") as conn:
        relay.migrate(conn)
        conn.execute("CREATE TABLE invoices (message_id)")
        with relay.transaction(conn):
            inbox.first_time(conn, "billing", "sent-1", keep=CENTURY_S)
            conn.execute("INSERT INTO invoices VALUES ('sent-1')")


def _send(conn, message_id, subject="orders.created", body="{}", **options):
    with relay.transaction(conn):
        relay.enqueue(conn, subject, body, message_id=message_id, **options)


def _before_the_crash(conn):
    conn.execute(APP_TABLES)
    _send(conn, "sent-1", key="a", headers={"Tenant": "shop"})
    _send(conn, "sent-2", key="a")
    _send(conn, "terminated", "orders.paid")
    _send(conn, "failing", "late.order", key="b")
    _send(conn, "behind-failing", key="b")
    conn.execute(
        "INSERT INTO relay_outbox (message_id, subject, key) VALUES ('dead', 'orders.*', 'c')"
    )
    _send(conn, "behind-dead", key="c")
    _send(conn, "delayed", deliver_at=FAR_OFF)

    executions.create(conn, "mail", "first", execution_id="done", tags={"team": "shop"})
    executions.complete(conn, executions.claim(conn, "mail", worker="w"), b"\xff")
    executions.create(conn, "mail", "second", execution_id="suspended", capabilities=["smtp"])
    lease = executions.claim(conn, "mail", worker="w", capabilities=["smtp"])
    executions.progress(conn, lease, 50, "half")
    frames.append(conn, lease, b"line 1", fields={"Level": "info"})
    frames.append(conn, lease, {"pages": 1}, mode="summary")
    frames.append(conn, lease, b"\xff", mode="best_effort")
    executions.suspend(conn, lease, "approval")


def _run_and_crash(site):
    tried = """
        SELECT (SELECT count(*) FROM relay_outbox WHERE status = 'pending' AND NOT attempts),
               (SELECT count(*) FROM relay_source_rows), (SELECT count(*) FROM relay_deliveries)
    """
    with site.daemon("relay.toml") as daemon:
        daemon.ready()
        # The three rows that are never tried are the delayed one and the two that are held.
        until(lambda: site.rows(tried) == [(3, 3, 3)])
        until(lambda: site.rows("SELECT count(created) FROM relay_streams") == [(2,)])
        site.terminate_shipping()
        until(lambda: site.rows("SELECT 1 FROM relay_deliveries WHERE status = 'error'"))


def _after_the_crash(conn):
    _send(conn, "pending", body=b"\x00\xff", key="a", headers={"Tenant": "shop"})
    _send(conn, "due", deliver_at=LONG_AGO)
    conn.execute("INSERT INTO jobs (topic, payload, account) VALUES ('orders.job', 'new', 'b')")
    conn.execute("INSERT INTO audit (action) VALUES ('new')")
    executions.create(conn, "mail", "third", execution_id="waiting")
    retry = executions.Retry.fixed(0.001)
    executions.create(conn, "print", "fourth", execution_id="abandoned", retry=retry)
    executions.claim(conn, "print", worker="w", ttl=0.001)


def _follow_and_crash(site):
    with site.connect("followed") as conn:
        conn.execute(FOLLOWED_TABLE)
        with site.daemon("follow.toml") as daemon:
            daemon.ready()
            until(lambda: site.rows("SELECT cursor FROM relay_sources", "state") == [(4,)])
        # From here on, the state file has the only copy of the failing row.
        conn.execute("DELETE FROM events WHERE what = 'failing'")
        conn.execute(
            "INSERT INTO events (topic, account, what) VALUES ('orders.event', 'b', 'new')"
        )


def record(release):
    assert not tour.commands_left_out(), f"add to tour.LINES: {tour.commands_left_out()}"
    release.mkdir(exist_ok=True)
    (release / "schema.sql").write_text(cli("schema").stdout)
    with new_site() as site:
        leave_in_mid_work(site)
        site.save(release)
        write_json(release / "finished.json", site.send_what_can_go())
    manual = "".join(page.read_text() for page in Path("docs").rglob("*.md"))
    facts = {*surface.python_facts(), *surface.command_facts()}
    with new_site() as site:
        facts.update(surface.config_facts(manual, site.folder))
        facts.update(tour.json_facts(site.restore(release)))
    with new_site() as site:
        facts.update(tour.http_facts(site.restore(release)))
    (release / "public.txt").write_text("".join(f"{fact}\n" for fact in sorted(facts)))


if __name__ == "__main__":
    folder = Path(__file__).parent / relay.__version__
    if (folder / "public.txt").exists():
        sys.exit(f"{folder} is recorded already; raise the version first")
    record(folder)
    print(f"Recorded {Path(relay.__file__).parent} in {folder}.")
