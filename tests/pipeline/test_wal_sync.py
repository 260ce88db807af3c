"""No commit passes for synced unless a sync began after its last write."""

import asyncio
from types import SimpleNamespace

import pytest

import relay
from relay.counters import Counters
from relay.daemon.commits import CommitWatcher
from relay.errors import DatabaseError
from relay.files.changes import FileWatch
from relay.pipeline import wal_sync
from relay.pipeline.database import Database
from tests.support import outbox


@pytest.fixture
def rig(db, conn, cleanup, monkeypatch):
    """`syncs` has the size of the WAL at the start of each."""
    syncs, wal, sync = [], db.with_name(f"{db.name}-wal"), wal_sync.sync_files

    def noting(*paths):
        syncs.append(wal.stat().st_size)
        sync(*paths)

    class Hints:
        has_unread = property(lambda _: events.wait(0))

    def hint():
        assert list(events.read())
        watcher.hint()

    async def start():
        watcher.start(is_hinted=False)
        await database.sync()

    monkeypatch.setattr(wal_sync, "sync_files", noting)
    outbox.insert(conn)
    database, events = Database(lambda: relay.connect(db), [db], Counters()), FileWatch()
    cleanup.callback(database.close)
    cleanup.callback(events.close)
    events.add(str(wal), is_file=True)
    watcher = CommitWatcher(database, Hints())
    return SimpleNamespace(**locals())


def test_a_sync_that_began_at_the_hint_serves(conn, rig):
    async def main():
        await rig.start()
        outbox.insert(conn)
        rig.hint()
        await rig.database.wal_sync._latest
        assert rig.syncs[1:] == [rig.wal.stat().st_size]
        await rig.database.sync()
        assert len(rig.syncs) == 2

    asyncio.run(main())


@pytest.mark.parametrize("is_heard", [False, True])
def test_but_not_if_a_write_followed(conn, rig, is_heard):
    async def main():
        await rig.start()
        conn.pragma("cache_size", 1)
        conn.execute("BEGIN")
        outbox.insert(conn, body=bytes(100_000))
        rig.hint()
        await rig.database.wal_sync._latest
        conn.execute("COMMIT")
        if is_heard:
            rig.hint()
        await rig.watcher.poll()
        await rig.database.sync()
        assert rig.syncs[1] < rig.syncs[-1] == rig.wal.stat().st_size

    asyncio.run(main())


def test_commits_with_no_rows_soon_cost_no_syncs(conn, rig):
    async def main():
        await rig.start()
        for number in range(20):
            conn.execute(f"CREATE TABLE t{number} (x)")
            rig.hint()

    asyncio.run(main())
    assert len(rig.syncs) == 4


def test_the_failure_of_a_sync_that_nobody_awaited_is_not_forgotten(conn, rig, monkeypatch):
    async def main():
        await rig.start()
        with monkeypatch.context() as patch:
            patch.setattr(wal_sync, "sync_files", lambda *_: rig.sync("/no/such/wal"))
            outbox.insert(conn)
            rig.hint()
            await rig.database.wal_sync._latest
        outbox.insert(conn)
        with pytest.raises(DatabaseError, match="cannot sync"):
            await rig.database.sync()

    asyncio.run(main())
