"""A look at a file that nobody has open takes no lock of SQLite's, and must still be right."""

import os
from contextlib import closing

import apsw
import pytest

from relay.daemon.fleet import host
from relay.errors import ConfigError
from tests.fleet.helpers import settings_for, write_elsewhere


@pytest.fixture
def look(tenants):
    """The file's time is set back, as one that has just been written is read the long way."""

    def look(path):
        os.utime(path, (1e9, 1e9))
        return made._look(path, None).findings

    with closing(host.Host(settings_for(tenants, "nats://127.0.0.1:1"))) as made:
        yield look


def during_the_first_probe(monkeypatch, action):
    probe, actions = host.probe, [action]

    def interrupted(*arguments, **options):
        found = probe(*arguments, **options)
        if actions:
            actions.pop()()
        return found

    monkeypatch.setattr(host, "probe", interrupted)


def test_it_finds_rows_and_makes_no_wal(tenants, look, monkeypatch):
    path, beside = tenants.add("a", "1", "2"), []
    during_the_first_probe(monkeypatch, lambda: beside.extend(os.listdir(tenants.folder)))
    assert look(path).due_rows == 2
    assert sorted(beside) == ["a.db", "a.db-relay.lock"]


def test_it_sees_a_commit_that_is_made_while_it_reads(tenants, look, monkeypatch):
    path = tenants.add("a")
    during_the_first_probe(monkeypatch, lambda: write_elsewhere(path, "meanwhile"))
    assert look(path).due_rows == 1


def test_it_sees_commits_that_are_still_in_the_wal(tenants, look):
    path = tenants.add("a")
    with tenants.open("a") as conn:
        conn.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)
        conn.execute("INSERT INTO relay_outbox (subject) VALUES ('orders.created')")
    assert look(path).due_rows == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("PRAGMA journal_mode = DELETE", "not in WAL mode"),
        ("UPDATE relay_meta SET format_version = 99", "newer than"),
        ("DROP TABLE relay_meta", "no relay tables"),
        ("ALTER TABLE relay_outbox DROP COLUMN headers", "was altered"),
    ],
)
def test_it_names_a_fault(tenants, look, change, cause):
    path = tenants.add("a")
    with tenants.open("a") as conn:
        conn.execute(change).fetchall()
    with pytest.raises(ConfigError, match=cause):
        look(path)
