"""The manual's backup and restore."""

import shutil
from contextlib import closing

import relay
from tests.support import outbox
from tests.support.processes import cli
from tests.support.waiting import until


def test_a_backup_taken_under_the_relay_is_restored_without_loss_or_repeat(
    db, new_server, new_client, start_relay
):
    flags = ["--db", db, "--nats", new_server.url, "--stream", "ORDERS", "--subjects", "orders.>"]
    backup = db.with_name("backup.db")
    daemon = start_relay(*flags).ready()
    with closing(relay.connect(db, synchronous="OFF")) as conn:
        outbox.fill(conn, 10)
        until(lambda: outbox.count(conn, "published") == 10)
        cli("pause", "--db", db)
        outbox.fill(conn, 10, first=10)
        conn.execute("VACUUM INTO ?", (str(backup),))
        cli("resume", "--db", db)
        outbox.fill(conn, 10, first=20)
        until(lambda: outbox.count(conn, "published") == 30)
    assert daemon.stop() == 0

    for suffix in ("-wal", "-shm"):
        db.with_name(db.name + suffix).unlink(missing_ok=True)
    shutil.copy(backup, db)
    cli("init", "--db", db)
    cli("resume", "--db", db)
    daemon.start().ready()
    with closing(relay.connect(db, synchronous="OFF")) as conn:
        outbox.fill(conn, 10, first=30)
        until(lambda: outbox.count(conn, "published") == 30)
    outbox.assert_once_and_in_order(new_client.messages("ORDERS"), 40)
    assert daemon.metric("relay_duplicate_messages_total") == 10
    assert daemon.metric("relay_stream_losses") == 0
