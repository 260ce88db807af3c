"""An application's trigger that fights a mark costs only the rows that it fights."""

import pytest

from tests.support.processes import cli, cli_json

TABLE = """
CREATE TABLE t (id INTEGER PRIMARY KEY, topic DEFAULT 'orders.x', state DEFAULT 'NEW');
CREATE TABLE audit (id INTEGER PRIMARY KEY);
CREATE TRIGGER audited AFTER UPDATE ON t BEGIN INSERT INTO audit VALUES (new.id); END;
INSERT INTO t (id) VALUES (1), (2), (3), (4), (5), (6), (7), (8), (9)
"""
SOURCE = {
    "table": "t",
    "subject": "topic",
    "body": "id",
    "status": "state",
    "pending": "NEW",
    "published": "SENT",
    "dead": "BAD",
    "discarded": "DROPPED",
}


def fight(conn, action):
    conn.execute(TABLE)
    conn.execute(
        "CREATE TRIGGER fight AFTER UPDATE ON t WHEN new.id IN (3, 8) AND new.state <> 'NEW'"
        f" BEGIN {action}; END"
    )


def ids_in(conn, state):
    return [id_ for (id_,) in conn.execute("SELECT id FROM t WHERE state = ?", (state,))]


@pytest.mark.parametrize(
    ("action", "reason", "unmarked"),
    [
        ("SELECT RAISE(ROLLBACK, 'frozen')", "frozen", [3, 8]),
        ("SELECT json('{')", "malformed JSON", [3, 8]),
        pytest.param("INSERT INTO audit VALUES ('x')", "mismatch", [3, 8], marks=pytest.mark.slow),
        ("SELECT only_the_application_has()", "no such function", [*range(1, 10)]),
    ],
)
def test_rows_that_a_trigger_fails_on_are_reported_and_the_rest_are_marked(
    conn, config, stream, once, action, reason, unmarked
):
    fight(conn, action)
    flags = config(SOURCE)
    once(*flags)
    assert cli_json("run", "--once", *flags) == {"published": 0, "unsent": 0}
    assert [int(message.data) for message in stream()] == [*range(1, 10)]
    assert ids_in(conn, "NEW") == unmarked
    assert [id_ for (id_,) in conn.execute("SELECT id FROM audit")] == ids_in(conn, "SENT")
    said = cli("status", *flags).stdout
    assert f"{len(unmarked)} published rows left unmarked" in said
    assert reason in said


def test_row_that_a_trigger_makes_pending_again_is_sent_once(conn, config, stream, once):
    fight(conn, "UPDATE t SET state = 'NEW' WHERE id = new.id")
    conn.execute("DROP TRIGGER audited")
    flags = config(SOURCE)
    assert "pending again" in once(*flags).stderr
    once(*flags)
    assert len(stream()) == 9


def test_discard_outlives_a_rollback(conn, config, stream, once):
    fight(conn, "SELECT RAISE(ROLLBACK, 'frozen')")
    flags = config(SOURCE)
    assert cli_json("discard", *flags, "--subject", "orders.x")["discarded"] == 9
    assert ids_in(conn, "NEW") == [3, 8]
    assert cli_json("run", "--once", *flags) == {"published": 0, "unsent": 0}
