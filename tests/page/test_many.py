"""The page of a relay with a database for each customer, in Chromium."""

import signal

import pytest

from tests.page.browser import cells, fits, paste, run_command, shows
from tests.support import outbox
from tests.support.nats_cli import carry_out
from tests.support.processes import cli, cli_json
from tests.support.tenants import Tenants
from tests.support.waiting import until

DEAD = {"status": "dead", "attempts": 1, "last_error": "it was refused"}


@pytest.fixture
def tenants(tmp_path):
    return Tenants(tmp_path / "tenants")


@pytest.fixture
def serve(tenants, new_server, new_client, start_relay):
    new_client.add_stream("ORDERS", ["orders.>"], max_age=10**15)
    return lambda: start_relay("--databases", tenants.pattern, "--nats", new_server.url).ready()


def listed(page):
    return cells(page, "#troubled tbody tr:not(.gone) td:first-child b")


def kinds(daemon, *among):
    return [daemon.metric("relay_troubles", kind=kind) for kind in among]


def test_a_healthy_customer_is_found_and_has_a_page(tenants, serve, visit):
    for name in ("acme", "Acme & Söhne", "zeta"):
        tenants.add(name)
    page = visit(serve(), viewport={"width": 375, "height": 700})
    page.get_by_role("searchbox").fill(" ACME")
    page.keyboard.press("Enter")
    shows(page, "#found", "No problems")
    assert cells(page, "#found td:first-child") == ["acme", "Acme & Söhne"]
    assert fits(page)
    page.get_by_role("link", name="Söhne").click()
    shows(page, "h1", "Up to date")

    tenants.send("zeta", "1", **DEAD)
    tenants.send("Acme & Söhne", "1")
    shows(page, "#rate", "1 published")
    tenants.send("Acme & Söhne", "2", key="order-2", **DEAD)
    tenants.send("Acme & Söhne", "3", key="order-2")
    shows(page, "#held", "behind dead row 2")
    assert cells(page, "#stuck td:first-child") == ["dead 2"]
    assert fits(page)
    run_command(page, "#stuck", "relay retry")
    shows(page, "#rate", "3 published")
    page.get_by_role("link", name="All databases").click()
    shows(page, "h1", "1 of 3 databases in trouble")
    assert page.complaints == []


def test_paused_databases_do_not_push_dead_rows_off_the_list(tenants, serve, visit):
    for number in range(30):
        tenants.add(f"paused-{number:02}")
    cli("pause", "--databases", tenants.pattern)
    for number in range(30):
        tenants.send(f"paused-{number:02}", "1", created_at_ms=1)
    tenants.add("zeta")
    tenants.send("zeta", "1", **DEAD)
    page = visit(serve())
    shows(page, "h1", "31 of 31 databases in trouble")
    assert listed(page)[:2] == ["zeta", "paused-00"]
    assert cli("status", "--databases", tenants.pattern).stdout.startswith("zeta: ")
    assert cli_json("status", "--databases", tenants.pattern)["databases"][0]["name"] == "zeta"
    run_command(page, "#verdict", "relay resume")
    shows(page, "h1", "1 of 31 databases in trouble")


def test_a_failing_row_keeps_its_database_listed_through_retries_and_commits(tenants, serve):
    tenants.add("acme")
    tenants.send("acme", "1", subject="nowhere.at.all")
    daemon = serve()
    until(lambda: daemon.metric("relay_databases_in_trouble"))
    path = daemon.page_path

    def stays_listed_until(condition):
        def look():
            assert "1 of 1 database in trouble" in daemon.get(path)[1]
            return condition()

        until(look, interval=0.005)

    for sent in range(1, 6):
        tenants.send("acme", "1")
        stays_listed_until(lambda n=sent: daemon.metric("relay_messages_published_total") == n)
        stays_listed_until(lambda: not daemon.metric("relay_databases", state="open"))
    tries = daemon.metric("relay_publish_failures_total")
    stays_listed_until(lambda: daemon.metric("relay_publish_failures_total") > tries)


def test_a_locked_database_is_one_problem(tenants, serve):
    tenants.add("acme", "1")
    tenants.add("zenith")
    daemon = serve()
    until(lambda: daemon.metric("relay_messages_published_total"))
    until(lambda: not daemon.metric("relay_databases", state="open"))
    with tenants.open("acme") as conn:
        daemon.freeze()
        outbox.insert(conn, created_at_ms=1)
        conn.execute("BEGIN IMMEDIATE")
        daemon.thaw()
        until(lambda: daemon.metric("relay_troubles", kind="database_blocked"))
        until(lambda: "The others are not held up" in daemon.page())
        assert not daemon.metric("relay_troubles", kind="backlog_old")


def test_the_rows_of_a_new_database_that_is_locked_are_counted(tenants, serve):
    tenants.add("acme", "1")
    with tenants.open("acme") as conn:
        conn.execute("BEGIN IMMEDIATE")
        daemon = serve()
        until(lambda: daemon.metric("relay_databases", state="failed"))
        assert daemon.metric("relay_pending_messages") == 1


def test_a_lock_on_a_database_that_has_never_published_shows_as_a_lock(tenants, serve):
    tenants.add("acme", "1")

    def told():
        [report] = cli_json("status", "--databases", tenants.pattern)["databases"]
        return [each["kind"] for each in report["verdict"]]

    with tenants.open("acme") as conn:
        conn.execute("BEGIN IMMEDIATE")
        daemon = serve()
        until(lambda: daemon.metric("relay_databases_in_trouble"))
        assert kinds(daemon, "database_blocked", "database_failed") == [1, 0]
        assert daemon.metric("relay_database_blocked") == 1
        until(lambda: told() == ["database_blocked"])
    until(lambda: daemon.metric("relay_messages_published_total"))
    until(lambda: not daemon.metric("relay_database_blocked"))


def test_a_cause_that_two_share_does_not_deny_that_others_flow(tenants, serve):
    for name in "ab":
        tenants.add(name)
        tenants.send(name, "1", f"nowhere.{name}")
    daemon = serve()
    until(lambda: "This or the like is so in 2 databases" in daemon.page())
    assert "Messages are not flowing" in daemon.page()
    tenants.add("c", "1")
    until(lambda: "Some messages are failing" in daemon.page())


def test_the_command_under_the_pointer_stays_there(tenants, serve, visit):
    for name in ("anna", "bert", "carl"):
        tenants.add(name)
    tenants.send("bert", "1", **DEAD)
    tenants.send("carl", "1", **DEAD)
    page = visit(serve(), permissions=["clipboard-read", "clipboard-write"])
    command = f"relay discard --db {tenants.path('bert')} --id 1"
    button = page.locator(".command", has_text=command).get_by_role("button")
    button.hover()
    box = button.bounding_box()
    tenants.send("anna", "1", **DEAD)
    until(lambda: listed(page) == ["anna", "bert", "carl"])
    assert button.bounding_box() == pytest.approx(box, abs=1)
    page.mouse.down()
    page.mouse.up()
    shows(page, "button", "Copied")
    assert page.evaluate("navigator.clipboard.readText()") == command

    page.evaluate("navigator.clipboard.writeText('nothing')")
    cli("discard", "--db", tenants.path("bert"), "--id", 1)
    until(lambda: listed(page) == ["anna", "carl"])
    page.mouse.down()
    page.mouse.up()
    shows(page, "button", "Gone")
    assert page.evaluate("navigator.clipboard.readText()") == "nothing"
    page.mouse.move(0, 0)
    page.locator(".gone").wait_for(state="detached")


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_an_outage_is_one_problem_and_so_is_catching_up(
    fault, tenants, serve, new_server, new_client
):
    names = [f"t{number}" for number in range(30)]
    for name in names:
        tenants.add(name)
    daemon = serve()
    path, seen = daemon.page_path, set()

    def look():
        page = daemon.get(path)[1]
        seen.update([page] * any(each in page for each in ("in trouble", "not held up")))
        return page

    new_server.kill() if fault == "killed" else new_server.process.send_signal(signal.SIGSTOP)
    for name in names:
        tenants.send(name, "1", created_at_ms=1)
    until(lambda: "The broker is unreachable" in look())
    until(lambda: look() and daemon.metric("relay_pending_messages") == 30)
    assert daemon.metric("relay_troubles") == 1
    new_server.start() if fault == "killed" else new_server.process.send_signal(signal.SIGCONT)
    until(lambda: "verdict good" in look(), interval=0.005)
    assert not seen, min(seen).partition("<body")[2]


@pytest.mark.slow
def test_a_deleted_stream_is_one_problem_whose_steps_bring_everything_back(
    tenants, serve, new_server, new_client, visit
):
    names, many = [f"t{number}" for number in range(12)], ("--databases", tenants.pattern)
    for name in names:
        tenants.add(name, "1")
    daemon = serve()
    until(lambda: new_client.count("ORDERS") == 12 and not daemon.metric("relay_pending_messages"))
    new_client.delete_stream("ORDERS")
    for name in names[:6]:
        tenants.send(name, "2")
    page = visit(daemon)
    shows(page, "#verdict", "This is so in 12 databases")
    until(lambda: kinds(daemon, "stream_loss", "failing_rows") == [1, 0])
    assert (cells(page, "h1"), listed(page)) == (["A stream has lost messages"], [])
    shows(page, "#verdict code", "nats stream add ORDERS")
    steps = "by the command that this prints", "relay doctor", "relay reconcile"
    told = until(lambda: steps[0] in (out := cli("status", *many).stdout) and out)
    assert sorted(steps, key=told.index) == list(steps)
    assert (
        "nats stream add ORDERS" in cli("doctor", *many, "--nats", new_server.url, expect=1).stdout
    )
    create, reconcile, *_ = cells(page, "#verdict code")
    carry_out(new_client, new_server, create)
    paste(reconcile)
    until(lambda: new_client.count("ORDERS") == 18)
    shows(page, "h1", "Messages are flowing")


def test_one_refusal_of_many_databases_is_one_problem(tenants, serve, new_client):
    new_client.update_stream("ORDERS", sealed=True)
    for name in range(3):
        tenants.add(name, "1")
    daemon = serve()
    until(
        lambda: "This is so in 3 databases" in cli("status", "--databases", tenants.pattern).stdout
    )
    until(lambda: kinds(daemon, "failing_rows") == [1])
