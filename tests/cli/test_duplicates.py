"""`duplicate` in `show` and `list`, for each kind of table."""

import json

import pytest

import relay
from relay.clock import now_ms
from tests.support import outbox
from tests.support.nats_server import require
from tests.support.processes import cli, cli_json

SOURCE = 'table = "t"\nsubject = "topic"\nbody = "body"\nmessage_id = "mid"\n'
CONFIGS = {
    "own": "",
    "marked": f'[[source]]\n{SOURCE}published_at = "sent_at"',
    "followed": f'state = "state.db"\n[[source]]\n{SOURCE}mode = "follow"',
}
COLUMNS = "(k TEXT PRIMARY KEY, mid, topic, body, sent_at)"


class Table:
    def __init__(self, kind, conn, folder, url):
        self.kind, self.conn, self.flags = kind, conn, ("--config", folder / "relay.toml")
        self.name = "relay_outbox" if kind == "own" else "t"
        self.home = folder / ("state.db" if kind == "followed" else "app.db")
        self.flags[1].write_text(f'db = "app.db"\nnats = {json.dumps(url)}\n{CONFIGS[kind]}')
        conn.execute(f"CREATE TABLE t {COLUMNS}")

    def add(self, message_id, body):
        if self.kind == "own":
            outbox.insert(self.conn, body=body, message_id=message_id)
        else:
            sql = "INSERT INTO t VALUES (hex(randomblob(8)), ?, 'orders.created', ?, NULL)"
            self.conn.execute(sql, (message_id, body))

    def send(self, *more):
        cli("run", "--once", *self.flags, *more)

    def answers(self):
        """Each row's `duplicate`, or else the id of the row that it was dropped for."""
        rows = cli_json("list", *self.flags, "--source", self.name, "--limit", 1000)
        return [
            f"for {row['dropped_for']['id']}" if row["dropped_for"] else row["duplicate"]
            for row in rows
        ]

    def show(self, id_):
        return cli("show", id_, *self.flags, "--source", self.name).stdout


@pytest.fixture
def table(request, conn, tmp_path, new_server, new_client):
    new_client.add_stream("ORDERS", ["orders.>"], allow_batched=True)
    return Table(getattr(request, "param", "own"), conn, tmp_path, new_server.url)


@pytest.mark.parametrize("table", CONFIGS, indirect=True)
def test_only_a_row_that_lost_its_id_to_another_message_is_dropped(table, new_client):
    # What a crash leaves: the stream has the message, and its row is still pending.
    publish = new_client.nc.jetstream().publish
    new_client.run(publish("orders.created", b"4", headers={"Nats-Msg-Id": "crash"}))
    for row in [("a", "1"), ("a", "2"), ("a", "1"), ("crash", "4"), ("crash", "5"), ("b", "6")]:
        table.add(*row)
    assert table.answers() == [None] * 6
    table.send()
    assert table.answers() == [False, "for 1", True, True, "for 4", False]
    assert "dropped: the stream has row 1 of" in table.show(2)
    assert "dropped" not in table.show(1) + table.show(4)
    assert cli_json("show", 4, *table.flags)["duplicate"] is True
    lines = cli("list", *table.flags).stdout.splitlines()[1:]
    assert [line.split()[-2] for line in lines] == ["no", "dropped", "yes", "yes", "dropped", "no"]


def test_it_is_unknown_in_a_fast_batch(table):
    require((2, 14))
    message_id = relay.enqueue(table.conn, "orders.created", "first", standalone=True)
    outbox.fill(table.conn, 199)
    table.send()
    table.add(message_id, "second")
    outbox.fill(table.conn, 299)
    table.send("--no-batches")
    assert table.answers() == [None] * 200 + ["for 1"] + [False] * 299


def test_it_is_unknown_without_jetstream_and_for_a_mark_made_by_hand(table):
    for id_ in "ab":
        table.add(id_, id_)
    table.send()
    marked = {"status": "published", "stream": "ORDERS", "stream_seq": 1}
    outbox.insert(table.conn, message_id="a", published_at_ms=now_ms(), **marked)
    table.add("c", "c")
    table.send("--core")
    table.add("d", "d")
    table.send()
    assert table.answers() == [False, False, None, None, False]


def test_the_answer_is_of_the_latest_send_and_of_the_row_that_has_the_id(table, new_client):
    for id_ in "ab":
        table.add(id_, "1")
    table.send()
    table.conn.execute("UPDATE relay_outbox SET status = 'pending'")
    assert table.answers() == [None, None]
    table.send()
    assert table.answers() == [True, True]
    table.conn.execute("DELETE FROM relay_outbox WHERE id = 2")
    outbox.insert(table.conn, id=2)
    table.send()
    assert table.answers() == [True, False]
    new_client.remake_stream("ORDERS", ["orders.>"])
    cli("reconcile", *table.flags, "--yes")
    table.send()
    assert table.answers() == [False, False]


@pytest.mark.parametrize("table", ["marked"], indirect=True)
def test_the_answer_follows_a_row_whose_rowid_moves(table):
    for row in [("z", "0"), ("a", "1"), ("a", "2"), ("b", "3")]:
        table.add(*row)
    table.send()
    table.conn.execute(f"""
        CREATE TABLE new {COLUMNS}; INSERT INTO new SELECT * FROM t WHERE rowid > 1 ORDER BY rowid;
        DROP TABLE t; ALTER TABLE new RENAME TO t""")
    assert table.answers() == [False, "for 1", False]
