"""`relay delivery`, and what the broker's later events may and may not change."""

import os
import pty
import subprocess

import pytest

import relay
from tests.channels.helpers import EVENTS, answer, consumer, serve, take
from tests.support.outbox import count, fill, insert
from tests.support.processes import RELAY, cli, environment
from tests.support.waiting import until


@pytest.fixture
def failed(site, broker):
    """Deliveries 1 to 3 are errors."""
    site.add("billing")
    site.send(*"abc")
    site.once()
    serve(broker, "billing", 3, "+TERM")
    until(lambda: broker.count(EVENTS) == 3)
    site.once()
    return site


@pytest.mark.slow
def test_changes_need_only_the_database(failed, new_server):
    new_server.kill()
    assert failed.delivery("clear", "--dry-run") == {"cleared": 3, "dry_run": True}
    assert failed.delivery("ack", 1)["acked"] == 1
    assert failed.delivery("close", "--message", "b")["closed"] == 1
    assert [d["id"] for d in failed.delivery("list", "--status", "error")] == [3]
    assert [d["id"] for d in failed.delivery("list", "--newest", "--limit", 2)] == [2, 3]
    assert failed.delivery("clear", "--channel", "billing")["cleared"] == 1
    failed.reaches({"a": "acked", "b": "closed"})
    assert failed.delivery("redo")["resent"] == 0
    for arguments, status, words in [
        (["retry", 1], 1, "delivery 1 is acked"),
        (["retry", 2], 1, "--status closed"),
        (["ack", 99], 1, "no delivery matches"),
        (["ack", "--message", "' OR 1 --\udcff"], 1, "no delivery matches"),
        (["ack"], 2, "say which deliveries"),
        (["redo", "--channel", "biling"], 1, "no channel 'biling'"),
    ]:
        assert words in cli("delivery", *arguments, "--db", failed.db, expect=status).stderr


def test_id_flag_is_in_the_help_and_adds_to_the_bare_ids(failed):
    assert "--id ID" in cli("delivery", "list", "--help").stdout
    assert [d["id"] for d in failed.delivery("list", 1, "--id", 3)] == [1, 3]


def test_terminal_is_asked_first(failed):
    ours, theirs = pty.openpty()
    os.write(ours, b"n\n")
    command = [*RELAY, "delivery", "clear", "--db", failed.db]
    done = subprocess.run(command, stdin=theirs, capture_output=True, text=True, env=environment())
    os.close(ours)
    os.close(theirs)
    assert (done.returncode, "Clear 3 deliveries?" in done.stderr) == (1, True)
    assert failed.statuses() == {"error": 3}


def test_resend_has_the_original_body_headers_id_and_subject(site, broker):
    site.add("billing")
    body, subject = b"\x00\xff binary", "orders.caf\u00e9"
    insert(site.conn, subject, body, message_id='a "b"', headers='{"Tenant": "x", "N": 1.50}')
    insert(site.conn, headers="[]", key="k")
    site.once()
    serve(broker, "billing", 2, "+TERM")
    site.start()
    until(lambda: site.statuses() == {"error": 2})
    site.delivery("redo")
    first, second = serve(broker, "billing", 2)
    assert (first.subject, first.data) == ("_relay.redo.ORDERS.billing", body)
    assert first.headers.pop("Nats-Msg-Id") != 'a "b"'
    assert first.headers == {
        "Tenant": "x",
        "N": "1.50",
        "Relay-Original-Id": 'a "b"',
        "Relay-Original-Subject": subject,
    }
    assert second.headers["Relay-Original-Subject"] == "orders.created"
    until(lambda: site.statuses() == {"acked": 2})


def test_late_events_undo_nothing_and_an_ack_of_either_copy_counts(site, broker):
    site.add("billing")
    site.send("by-hand", "closed", "old-fails", "old-acks", "resend-fails")
    site.once()
    by_hand, closed, old_fails, old_acks, _ = take(broker, "billing", 5)
    site.delivery("ack", 1)
    site.delivery("close", 2)
    site.delivery("retry", 3, 4, 5)
    site.once()
    _, acked_resend, failing_resend = take(broker, "billing", 3)
    answer(broker, [closed, old_acks])
    answer(broker, [by_hand, old_fails, acked_resend, failing_resend], "+TERM")
    until(lambda: broker.count(EVENTS) == 6)
    site.once()
    site.reaches(
        {
            "by-hand": "acked",
            "closed": "closed",
            "old-fails": "created",
            "old-acks": "acked",
            "resend-fails": "error",
        }
    )


def test_second_retry_replaces_the_resend_and_a_discarded_one_is_an_error(failed):
    failed.delivery("retry", 1)
    failed.delivery("retry", 1)
    assert (count(failed.conn, "pending"), count(failed.conn, "discarded")) == (1, 1)
    cli("discard", "--db", failed.db, "--status", "pending")
    failed.once()
    assert "discarded" in failed.ledger("reason")["billing", "a"]
    assert failed.statuses() == {"error": 3}


def test_redo_and_remove_go_through_more_than_one_step(site, broker):
    site.add("billing")
    fill(site.conn, 1200)
    site.start()
    serve(broker, "billing", 1200, "+TERM")
    until(lambda: site.statuses() == {"error": 1200})
    assert site.delivery("redo")["resent"] == 1200
    until(lambda: consumer(broker, "billing")["num_pending"] == 1200)
    site.channel("remove", "billing")
    assert site.statuses() == {"closed": 1200}


def test_channel_without_resends_says_so(site):
    site.add("billing", "--no-resend")
    with relay.transaction(site.conn):
        relay.enqueue(site.conn, "orders.created", {})
    site.once()
    assert "--no-resend" in cli("delivery", "retry", 1, "--db", site.db, expect=1).stderr
    assert count(site.conn, "pending") == 0


def test_redo_leaves_a_delivery_whose_row_is_on_its_way_again(site, broker):
    site.add("billing")
    site.send("a", "b")
    site.once()
    site.conn.execute("UPDATE relay_deliveries SET status = 'error'")
    site.conn.execute("UPDATE relay_outbox SET status = 'pending' WHERE message_id = 'a'")
    site.delivery("redo")
    assert site.conn.execute("SELECT resend_of FROM relay_outbox WHERE resend_of").get == 2
