"""Marking a run of rows in `relay_outbox` with one statement."""

import pytest

import relay
from relay.outbox.own import OwnTable
from relay.outbox.row import COLUMNS, Ack, decode_page
from tests.support import outbox

ROWS = 100


@pytest.fixture
def mark(conn):
    """Reads some rows, and returns the function that marks them as they were then."""
    outbox.fill(conn, ROWS)
    conn.execute("UPDATE relay_outbox SET message_id = 'id-' || id")
    stored = conn.execute(f"SELECT {COLUMNS} FROM ({OwnTable.rows})", {"max_payload": 1000})
    ack = Ack(decode_page(stored, 1000, 10**6), "S", range(501, 501 + ROWS), at_ms=7)

    def mark():
        with relay.transaction(conn):
            for write in OwnTable().prepare([ack], []):
                write(conn)
        return dict(conn.execute("SELECT id, stream_seq FROM relay_outbox WHERE stream = 'S'"))

    return mark


@pytest.mark.parametrize(
    ("change", "unmarked"),
    [
        ("SELECT 1", []),
        ("UPDATE relay_outbox SET message_id = 'other' WHERE id = 40", [40]),
        ("UPDATE relay_outbox SET message_id = 'id-' || (81 - id) WHERE id IN (40, 41)", [40, 41]),
        ("UPDATE relay_outbox SET status = 'dead' WHERE id = 100", [100]),
        ("UPDATE relay_outbox SET status = 'discarded' WHERE id = 100", []),
        ("DELETE FROM relay_outbox WHERE id = 1", [1]),
        (
            "DELETE FROM relay_outbox WHERE id = 41;"
            " UPDATE relay_outbox SET message_id = 'id-40' || char(10) || 'id-41' WHERE id = 40",
            [40, 41],
        ),
    ],
)
def test_only_the_rows_that_were_sent_are_marked(conn, mark, change, unmarked):
    conn.execute(change).fetchall()
    assert mark() == {id_: 500 + id_ for id_ in range(1, ROWS + 1) if id_ not in unmarked}


def test_trigger_of_the_application_keeps_its_conflict_clause(conn, mark):
    conn.execute("""
        CREATE TABLE seen (subject PRIMARY KEY);
        CREATE TRIGGER note_subject AFTER UPDATE ON Relay_Outbox
        BEGIN INSERT OR IGNORE INTO seen VALUES (new.subject); END
    """)
    assert len(mark()) == ROWS
    assert conn.execute("SELECT subject FROM seen").get == "orders.created"


def test_a_row_whose_mark_a_trigger_ignores_says_so(conn, mark):
    conn.execute("""
        CREATE TRIGGER keep BEFORE UPDATE OF status ON relay_outbox WHEN new.id = 50
        BEGIN SELECT raise(IGNORE); END
    """)
    assert len(mark()) == ROWS - 1
    [(id_, error)] = conn.execute("SELECT id, last_error FROM relay_outbox WHERE attempts")
    assert (id_, "a trigger on relay_outbox keeps it pending" in error) == (50, True)
