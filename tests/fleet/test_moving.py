"""Files that are moved or overwritten while the relay has them open."""

import asyncio
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import apsw
import pytest
from structlog.testing import capture_logs

import relay
from relay.db.commits import CommitWatcher, SharedHints
from relay.db.custody import Custody
from relay.jobs import Signal
from tests.fleet.helpers import await_count
from tests.support import outbox
from tests.support.docs import code_block
from tests.support.tenants import Tenants

READ = """
import apsw, sys
try:
    print(apsw.Connection(sys.argv[1]).execute("SELECT count(*) FROM relay_outbox").get)
except apsw.BusyError:
    print("busy")
"""


def read_elsewhere(path):
    return subprocess.check_output([sys.executable, "-c", READ, path], text=True).strip()


@pytest.mark.slow
@pytest.mark.parametrize("move", ["rename", "replace"])
def test_the_manuals_move_loses_nothing(tenants, serve, new_client, tmp_path, move):
    script = code_block("docs/many-databases.md", "flock ")
    script = script.replace("sqlite3 ", f"{sys.executable} -m apsw ")
    name, kept = "apex", ["first", "last"]
    if move == "replace":
        Tenants(tmp_path / "spares").add("a", "restored").rename(tmp_path / "restored.db")
        script = script.replace("tenants/acme.db tenants/apex.db", "restored.db tenants/acme.db")
        name, kept = "acme", ["restored"]
    serve()
    tenants.add("acme", "first")
    await_count(new_client, 1)
    tenants.send("acme", "last")
    subprocess.run(script, shell=True, cwd=tmp_path, check=True, capture_output=True)
    tenants.send(name, "after")
    with tenants.open(name) as conn:
        assert conn.pragma("integrity_check") == "ok"
        bodies = [body for (body,) in conn.execute("SELECT body FROM relay_outbox ORDER BY id")]
    assert bodies == [*kept, "after"]
    expected = {"first", "last", *bodies}
    assert {body for _, body in await_count(new_client, len(expected))} == expected


def test_nobody_opens_a_renamed_file_while_its_old_wal_is_emptied(tenants, monkeypatch):
    old, new, seen = tenants.add("old"), tenants.path("new"), []
    with closing(Custody(old)) as custody, closing(relay.connect(old)) as conn:
        custody.connected()
        outbox.insert(conn)
        old.rename(new)

        def empty_wal(conn):
            seen.append(read_elsewhere(new))
            Custody.empty_wal(custody, conn)

        monkeypatch.setattr(custody, "empty_wal", empty_wal)
        custody.hand_back(conn)
    assert [*seen, read_elsewhere(new)] == ["busy", "1"]


def test_an_old_wal_is_not_written_under_commits_made_since_the_rename(tenants):
    old, new = tenants.add("old"), tenants.path("new")
    with capture_logs() as logged, closing(Custody(old)) as custody, tenants.open("old") as conn:
        custody.connected()
        outbox.insert(conn, deliver_at_ms=2**50)
        old.rename(new)
        insert = "INSERT INTO relay_outbox (subject, body) VALUES ('a', 'after')"
        subprocess.run([sys.executable, "-m", "apsw", new, insert], check=True)
        custody.hand_back(conn)
    with tenants.open("new") as conn:
        assert conn.pragma("integrity_check") == "ok"
        assert conn.execute("SELECT body FROM relay_outbox").get == "after"
    assert [each["wal"] for each in logged if "stayed behind" in each["event"]] == [f"{old}-wal"]


def test_a_ruined_file_fails_its_own_task_and_not_whoever_passes_on_the_hints(tenants):
    async def main(conn):
        hints = SharedHints(is_fed=True)
        watcher = CommitWatcher(SimpleNamespace(conn=conn, commits=Signal()), hints, 0.01)
        running = asyncio.create_task(watcher.run())
        await asyncio.sleep(0)
        conn.set_exec_trace(refuse)
        hints.fire()
        with pytest.raises(apsw.NotADBError):
            await running

    def refuse(*_):
        raise apsw.NotADBError("file is not a database")

    tenants.add("a")
    with tenants.open("a") as conn:
        asyncio.run(main(conn))
