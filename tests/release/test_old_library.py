"""An application pins the library, and upgrades the daemon apart from it."""

import re
from contextlib import closing

import pytest

import relay
from relay import executions, frames
from tests.support.processes import cli

OBJECTS = "SELECT name, sql FROM sqlite_master WHERE name LIKE 'relay%' ORDER BY name"
FORMAT = "SELECT format_version FROM relay_meta"


def shape(conn):
    """Each table's columns in order, and each index and trigger without comments and layout."""
    return {
        name: conn.execute("SELECT * FROM pragma_table_xinfo(?)", (name,)).fetchall()
        or re.sub(r"--.*|\s", "", sql)
        for name, sql in conn.execute(OBJECTS).fetchall()
    }


def by_init(site):
    cli("init", "--db", site.db)


def by_daemon(site):
    with site.daemon("relay.toml") as daemon:
        assert daemon.ready().stop() == 0


@pytest.mark.parametrize("upgrade", [by_init, by_daemon])
def test_released_schema_and_statements_run_on_an_upgraded_file(release, site, upgrade):
    released_format = site.rows(FORMAT)
    upgrade(site)
    # The released `migrate` refuses a higher format, and otherwise runs its schema.
    assert site.rows(FORMAT) == released_format
    with site.connect() as conn:
        upgraded = shape(conn)
        conn.execute((release / "schema.sql").read_text()).fetchall()
        assert shape(conn) == upgraded, "the released schema puts back what the upgrade removed"
        conn.execute((release / "writes.sql").read_text()).fetchall()

        old = executions.get(conn, "old")
        assert (old.state, old.payload, old.result) == ("completed", b"in", b"out")
        assert len(frames.read(conn, "old", old.attempt)) == 4
        assert frames.summary(conn, "old", old.attempt).document == {"pages": 1, "words": 2}
        events = executions.events(conn, execution_id="old").events
        assert (events[0].name, events[-1].name) == ("lifecycle.created", "completion.completed")
    sent = site.send_what_can_go() + site.messages("WORK")
    written = {"old-1", "old-2", *(event.message_id for event in events)}
    assert written <= {message["headers"]["Nats-Msg-Id"] for message in sent}


def test_migrate_only_adds_to_a_released_file_and_makes_it_like_a_new_one(release, tmp_path, conn):
    with closing(relay.connect(tmp_path / "old.db", synchronous="OFF")) as old:
        old.execute((release / "schema.sql").read_text())
        released = shape(old)
        relay.migrate(old)
        assert shape(old).items() >= released.items()
        assert shape(old) == shape(conn)
