"""Today's code finishes what a release left in mid-work, once its files are migrated."""

import asyncio
import json

import pytest

import relay
from relay import executions, frames, inbox
from tests.release.installation import RELEASES
from tests.support.processes import cli, cli_json
from tests.support.waiting import until

UNSENT = "SELECT message_id, status FROM relay_outbox WHERE status <> 'published' ORDER BY id"
UNSENT_WORK = "SELECT 1 FROM relay_outbox WHERE status <> 'published' AND key LIKE '%:%'"
LEDGER = "SELECT channel, message_id, status FROM relay_deliveries"


def ids(messages):
    return [message["headers"]["Nats-Msg-Id"] for message in messages]


def test_it_sends_the_very_messages_that_the_release_would_have_sent(release, site):
    """Derived ids too: with other ones, a row that was in flight at the upgrade comes twice."""
    expected = json.loads((release / "finished.json").read_text())
    sent = site.send_what_can_go()
    assert sorted(ids(sent)) == sorted(ids(expected))
    by_id = dict(zip(ids(sent), sent, strict=True))
    for message_id, old in zip(ids(expected), expected, strict=True):
        new = by_id[message_id]
        assert (new["subject"], new["body"]) == (old["subject"], old["body"])
        assert new["headers"].items() >= old["headers"].items()

    # A second run sends the events of the lease that the first found lapsed.
    site.run_once("relay.toml", expect=1)
    held = [("dead", "dead"), ("behind-dead", "pending"), ("delayed", "pending")]
    assert site.rows(UNSENT) == held
    assert site.rows("SELECT DISTINCT state FROM jobs") == [("SENT",)]
    status = cli_json("status", "--db", site.db)
    assert (status["pending"], status["dead"], status["stream_losses"]) == (2, 1, [])
    assert {source["name"] for source in status["sources"]} >= {"jobs", "audit"}


def test_a_failing_or_dead_row_holds_its_key_until_it_is_mended(site):
    with site.daemon("relay.toml") as daemon:
        daemon.ready()
        until(lambda: "pending" in ids(site.messages("ORDERS")))
        assert not {"behind-failing", "behind-dead", "delayed"} & set(ids(site.messages("ORDERS")))

        site.client.add_stream("LATE", ["late.>"])
        site.rows("UPDATE relay_outbox SET subject = 'orders.mended' WHERE message_id = 'dead'")
        site.rows("UPDATE relay_outbox SET deliver_at_ms = 1 WHERE message_id = 'delayed'")
        cli("retry", "--db", site.db)
        until(lambda: not site.rows(UNSENT))
        # The cursor and the notes are heeded: nothing that was marked is sent again.
        assert daemon.metric("relay_duplicate_messages_total") == 0
    order = ids(site.messages("ORDERS"))
    assert order.index("dead") < order.index("behind-dead")
    assert {"behind-failing", "delayed"} <= set(order)


def test_a_follower_goes_on_from_its_cursor_and_writes_only_its_state(site):
    state = ("--state", site.folder / "state.db")
    site.client.add_stream("LATE", ["late.>"])
    with site.connect("followed") as conn:
        version = conn.pragma("data_version")
        cli("discard", *state, "--status", "dead")
        done = cli_json("run", "--once", *state, "--nats", site.url)
        assert conn.pragma("data_version") == version
    assert done["published"] == 2
    [copied] = site.client.messages("LATE")
    assert json.loads(copied.data)["what"] == "failing"
    assert json.loads(site.client.messages("ORDERS")[-1].data)["what"] == "new"
    assert cli_json("status", *state)["may_delete_through_id"] == 5


def test_executions_go_on_with_their_frames_and_events(site):
    with site.connect() as conn, site.daemon("relay.toml"):
        until(lambda: executions.get(conn, "abandoned").state == "waiting")
        assert executions.get(conn, "done").result == b"\xff"
        assert executions.get(conn, "suspended").progress.percent == 50

        executions.signal(conn, "suspended", "approval", "yes")
        lease = executions.claim(conn, "mail", capabilities=["smtp"])
        assert (lease.payload, lease.attempt, lease.signal.payload) == (b"second", 0, b"yes")
        frames.append(conn, lease, {"words": 2}, mode="summary")
        assert frames.summary(conn, "suspended", 0).document == {"pages": 1, "words": 2}
        first, *others = frames.read(conn, "suspended", 0)
        assert (first.payload, first.fields, len(others)) == (b"line 1", {"Level": "info"}, 3)
        executions.complete(conn, lease)

        for lane, payload, attempt in (("mail", b"third", 0), ("print", b"fourth", 1)):
            lease = executions.claim(conn, lane, timeout=40)
            assert (lease.payload, lease.attempt) == (payload, attempt)
            executions.complete(conn, lease)

        events = executions.events(conn, execution_id="suspended").events
        assert (events[0].name, events[-1].name) == ("lifecycle.created", "completion.completed")
        until(lambda: not site.rows(UNSENT_WORK))
    announced = [event.message_id for event in events]
    assert [id_ for id_ in ids(site.messages("WORK")) if id_ in announced] == announced


@pytest.mark.min_nats(2, 10)
def test_deliveries_settle_and_the_inbox_skips_what_it_has_applied(site):
    def bill(conn, message):
        conn.execute("INSERT INTO invoices VALUES (?)", (message.id,))

    billed = ["due", "pending", "sent-1", "sent-2"]
    settled = {("shipping", "terminated", "acked"), *(("billing", id_, "acked") for id_ in billed)}

    async def serve(billing):
        services = [
            inbox.consume(billing, channel, handler, nats=site.url, stream="ORDERS")
            for channel, handler in (("billing", bill), ("shipping", lambda *_: None))
        ]
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(service) for service in services]
            await asyncio.to_thread(until, lambda: set(site.rows(LEDGER)) == settled)
            for task in tasks:
                task.cancel()

    assert cli_json("delivery", "redo", "--db", site.db)["resent"] == 1
    with site.connect("billing") as billing, site.daemon("relay.toml"):
        asyncio.run(serve(billing))
    invoices = site.rows("SELECT message_id FROM invoices ORDER BY 1", "billing")
    assert invoices == [(id_,) for id_ in billed]


def test_todays_library_writes_to_the_released_file(site):
    with site.connect() as conn, relay.transaction(conn):
        relay.enqueue(conn, "orders.new", "one", message_id="new-1", key="new")
        relay.enqueue_many(conn, [relay.Message("orders.new", "two", message_id="new-2")])
        assert executions.create(conn, "new", "payload").created
    assert {"new-1", "new-2"} <= set(ids(site.send_what_can_go()))


def since(version):
    """For work that earlier releases did not leave."""
    names = [release.name for release in RELEASES]
    return pytest.mark.parametrize(
        "release", RELEASES[names.index(version) :], indirect=True, ids=lambda folder: folder.name
    )


@since("1.0.0.post1")
def test_captures_and_concurrency_keys_carry_on(site):
    before = len(site.messages("SHOP"))
    site.run_once("shop.toml")
    sent = site.messages("SHOP")[before:]
    changes = [json.loads(bytes.fromhex(m["body"])) for m in sent if m["subject"][:4] == "cdc."]
    assert {"id": 1, "email": "ann@example.org"} in [change["after"] for change in changes]
    assert {c["after"]["sku"] for c in changes if "sku" in (c["after"] or ())} == {"hat", "cap"}
    assert [c["before"]["id"] for c in changes if c["op"] == "d"] == [2]
    assert "secret" not in json.dumps(changes)
    assert "mail-2" in ids(sent)
    with site.connect("shop") as conn:
        for payload in (b"first", b"second", b"third"):
            lease = executions.claim(conn, "keyed", timeout=40)
            assert (lease.payload, executions.claim(conn, "keyed")) == (payload, None)
            executions.complete(conn, lease)


@since("2.0.0")
def test_steps_debounces_and_paused_lanes_carry_on(site):
    with site.connect("shop") as conn:
        lease = executions.claim(conn, "stepped", timeout=40)
        assert lease.step("charge", lambda: "charged twice") == "charged once"
        assert executions.create(conn, "paused", debounce_key="account").id == "debounced"
        assert executions.claim(conn, "paused") is None
