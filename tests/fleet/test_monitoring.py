"""The metrics and the page of a daemon with many databases."""

import html
import re
import shlex

from relay import executions
from tests.fleet.helpers import await_closed, await_count
from tests.support.processes import cli, cli_json
from tests.support.waiting import until


def add_dead(tenants, name, rows=1):
    tenants.add(name)
    for _ in range(rows):
        tenants.send(name, "1", status="dead", attempts=1, last_error="it was too large")


def test_metrics_are_totals_and_only_the_worst_have_series(tenants, serve):
    for number in range(12):
        add_dead(tenants, f"t{number}", rows=1 + (number == 9))
    tenants.add("sound", "1")
    tenants.path("z").write_text("no database" * 50)
    daemon = serve()
    until(lambda: daemon.metric("relay_databases_in_trouble") == 13)
    until(lambda: daemon.metric("relay_messages_published_total") == 1)
    assert daemon.metric("relay_dead_messages") == 13
    assert daemon.metric("relay_databases") == 14
    assert daemon.metric("relay_databases", state="failed") == 1
    assert daemon.metric("relay_troubles", kind="dead_rows") == 12
    assert daemon.metric("relay_database_dead_messages", database="t9") == 2
    labelled = list(dict.fromkeys(re.findall(r'database="(.*?)"', daemon.get("/metrics")[1])))
    assert (labelled[:2], len(labelled)) == (["z", "t9"], 10)
    assert daemon.get("/readyz")[0] == 200


def test_the_age_is_the_worst_and_a_deleted_database_stops_counting(tenants, serve):
    for name, created_at_ms in ("old", 1), ("young", 10**12):
        tenants.add(name)
        cli("pause", "--db", tenants.path(name))
        tenants.send(name, "1", created_at_ms=created_at_ms)
    daemon = serve()
    until(lambda: daemon.metric("relay_pending_messages") == 2)
    before_s = daemon.metric("relay_oldest_pending_age_seconds")
    tenants.delete("old")
    until(lambda: daemon.metric("relay_pending_messages") == 1)
    assert round((before_s - daemon.metric("relay_oldest_pending_age_seconds")) / 1e6) == 1000
    assert 'database="old"' not in daemon.get("/metrics")[1]


def test_executions_and_captured_tables_are_added_up(tenants, serve):
    for name in "ab":
        tenants.add(name)
        with tenants.open(name) as conn:
            executions.create(conn, "mail")
            conn.execute("CREATE TABLE users (id INTEGER PRIMARY KEY)")
        cli("capture", "add", "users", "--db", tenants.path(name))
    daemon = serve()
    until(lambda: daemon.metric("relay_executions", lane="mail") == 2)
    series = 'relay_capture_waiting_changes{table="users"}'
    assert until(lambda: daemon.get("/metrics")[1].count(series)) == 1


def test_the_page_lists_the_worst_first_with_commands_that_work(tenants, serve, new_client):
    name = "<i>a'b"
    add_dead(tenants, name)
    tenants.add("sound")
    tenants.path("z").touch()
    daemon = serve()
    page = until(lambda: "2 of 3 databases in trouble" in (text := daemon.page()) and text)
    assert "<i>" not in page
    table = page[page.index("Databases in trouble") :]
    assert html.unescape(table).index("<b>z</b>") < html.unescape(table).index(f"<b>{name}</b>")
    assert "it was too large" in table
    commands = [shlex.split(html.unescape(c)) for c in re.findall(r"<code.*?>(.*?)</code>", table)]
    for command in commands[:2]:
        cli(*command[1:])
    assert await_count(new_client, 1) == [("%3Ci%3Ea%27b", "1")]
    until(lambda: "in trouble" not in daemon.page())


def test_a_database_that_has_just_sent_is_flowing_through_its_next_turns(
    tenants, serve, new_client
):
    path = tenants.add("a")
    tenants.send("a", "stuck", subject="nowhere")
    daemon = serve()
    tenants.send("a", "1")
    await_count(new_client, 1)
    await_closed(daemon, path)
    assert "Some messages are failing" in cli("status", "--db", path).stdout


def test_a_file_that_becomes_damaged_stops_counting_as_in_status(tenants, serve):
    add_dead(tenants, "sound")
    add_dead(tenants, "damaged", rows=2)
    daemon = serve()
    until(lambda: daemon.metric("relay_dead_messages") == 3)
    await_closed(daemon, tenants.path("damaged"))
    tenants.path("damaged").write_text("no database" * 50)
    until(lambda: daemon.metric("relay_databases", state="failed") == 1, timeout=30)
    status = cli_json("status", "--databases", tenants.pattern, expect=1)
    assert daemon.metric("relay_dead_messages") == status["dead"] == 1
    assert daemon.metric("relay_troubles", kind="dead_rows") == 1
