"""Which of many databases a stream's loss is reported for."""

from itertools import count

import pytest

from relay.backoff import Backoff
from relay.broker import catalog
from relay.daemon import served
from relay.outbox import streams
from relay.recovery import checker
from tests.fleet.helpers import await_closed, await_count, in_process
from tests.support.processes import cli_json
from tests.support.tenants import Tenants
from tests.support.waiting import until


@pytest.fixture
def short_turns_and_no_listings(monkeypatch):
    monkeypatch.setattr(catalog, "_LIST_EVERY_S", 3600)
    monkeypatch.setattr(served, "_LINGER_S", 0.01)


def created(tenants, name):
    with tenants.open(name) as conn:
        return (known := streams.checkpoints(conn).get("ORDERS")) and known.created


def losses(tenants, name):
    with tenants.open(name) as conn:
        return [loss.kind for loss in streams.losses(conn)]


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["made again", "rolled back"])
def test_it_learns_of_a_streams_loss(tenants, serve, new_server, new_client, loss):
    def send_and_close():
        tenants.send("a", "lost")
        await_count(new_client, 1)
        await_closed(daemon, path)

    daemon, path = serve(), tenants.add("a")
    if loss == "made again":
        send_and_close()
        new_client.remake_stream("ORDERS", ["orders.>"])
    else:
        new_server.roll_back_after(send_and_close)
    tenants.add("b", "1", "2", "3")
    if loss == "made again":
        until(lambda: daemon.metric("relay_stream_losses"), timeout=30)
        assert [each["database"] for each in daemon.events("a stream has lost messages")] == ["a"]
        assert cli_json("reconcile", "--db", path, "--nats", new_server.url)["resent"] == 1
    assert ("a", "lost") in await_count(new_client, 4)


def test_a_first_row_just_after_its_stream_is_made_again_is_no_loss(
    tenants, server, client, short_turns_and_no_listings, elsewhere
):
    def meanwhile():
        elsewhere(tenants.send, "a", "lost")
        until(lambda: elsewhere(created, tenants, "a"))
        client.remake_stream("ORDERS", ["orders.>"])
        elsewhere(tenants.add, "b", "1", "2")
        until(lambda: elsewhere(created, tenants, "b"))
        until(both_know_or_are_told, interval=0.3)

    def both_know_or_are_told():
        # They learn from a listing, which a file asks for if it has a row when it is first seen.
        b_knows = elsewhere(created, tenants, "b") == client.info("ORDERS")["created"]
        know = b_knows and elsewhere(losses, tenants, "a")
        if not know:
            tenants.add(next(others), like=with_a_row)
        return know

    draft = Tenants(tenants.folder.with_name("drafts"))
    with_a_row = draft.add("first", "first")

    others = count()
    tenants.add("a")
    in_process(tenants, server, meanwhile)
    assert (losses(tenants, "a"), losses(tenants, "b")) == (["recreated"], [])


def test_a_stream_that_is_deleted_before_a_first_row_is_traced_to_it_is_a_loss(
    tenants, new_server, new_client, short_turns_and_no_listings, monkeypatch, elsewhere
):
    async def delete_first(self):
        if "ORDERS" in self.ever_acked:
            await self._link.api_if_found("STREAM.DELETE.ORDERS")
        await refresh(self)

    def meanwhile():
        elsewhere(tenants.send, "a", "lost")
        return until(lambda: elsewhere(losses, tenants, "a"))

    refresh = catalog.Catalog.refresh
    monkeypatch.setattr(catalog.Catalog, "refresh", delete_first)
    monkeypatch.setattr(checker, "_SETTLE_S", 0)
    tenants.add("a")
    assert in_process(tenants, new_server, meanwhile)[0] == ["deleted"]


def test_databases_that_send_their_first_rows_share_listings(
    tenants, new_server, new_client, short_turns_and_no_listings, monkeypatch, elsewhere
):
    def meanwhile():
        until(lambda: all(elsewhere(created, tenants, name) for name in range(30)))

    monkeypatch.setattr(catalog, "_BETWEEN_LISTINGS", Backoff(1.0, 1.0))
    for name in range(30):
        tenants.add(name, "first")
    listings = new_client.listen("$JS.API.STREAM.LIST")
    in_process(tenants, new_server, meanwhile)
    assert 0 < len(listings) < 15
