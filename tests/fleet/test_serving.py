"""`relay run --databases`: files that come and go, and the names and ids of their messages."""

import shutil
from contextlib import closing

import pytest

import relay
from tests.fleet.helpers import STREAM, await_closed, await_count, failures, stored
from tests.support import outbox
from tests.support.processes import cli, cli_json
from tests.support.tenants import Tenants
from tests.support.waiting import until


def test_each_message_is_stored_with_its_databases_name(tenants, serve, new_client):
    for name in "acme", "ünï cöde.x":
        tenants.add(name)
        tenants.send(name, "before", message_id="same")
    tenants.add("quiet")
    daemon = serve()
    await_count(new_client, 2)
    await_closed(daemon, tenants.path("quiet"))
    tenants.send("quiet", "after", message_id="same")
    assert await_count(new_client, 3) == [
        ("%C3%BCn%C3%AF%20c%C3%B6de.x", "before"),
        ("acme", "before"),
        ("quiet", "after"),
    ]
    assert daemon.metric("relay_broker_connects_total") == 1
    assert daemon.stop() == 0
    assert tenants.count("quiet", "published") == 1
    assert not [each for each in daemon.events() if each["level"] != "info"]


def test_a_template_puts_the_name_in_the_subject_as_one_token(tenants, serve, new_client):
    tenants.add("a.b *", "1")
    serve("--subject-template", "orders.{database}.{subject}")
    await_count(new_client, 1)
    [message] = new_client.messages("ORDERS")
    first, token, *rest = message.subject.split(".")
    assert (first, rest) == ("orders", ["orders", "created"])
    assert not {" ", "*"} & set(token)


def test_files_and_folders_that_appear_are_served(tmp_path, new_server, new_client, start_relay):
    pattern = tmp_path / "data/??/*/store.sqlite"
    start_relay("--databases", pattern, "--nats", new_server.url, *STREAM).ready()
    for name in "ab/one", "ab/two", "cd/one", "long/one":
        (folder := tmp_path / "data" / name).mkdir(parents=True)
        with closing(relay.connect(folder / "store.sqlite", synchronous="OFF")) as conn:
            relay.migrate(conn)
            outbox.insert(conn, body=name)
    assert [body for _, body in await_count(new_client, 3)] == ["ab/one", "ab/two", "cd/one"]
    assert stored(new_client)[0][0] == "ab%2Fone"


def test_an_empty_file_is_left_alone_until_it_is_migrated(tenants, serve, new_client):
    daemon = serve()
    tenants.path("late").touch()
    assert "relay init" in until(lambda: failures(daemon))["late"]
    assert tenants.path("late").stat().st_size == 0
    with tenants.open("late") as conn:
        relay.migrate(conn)
        outbox.insert(conn, body="1")
    assert await_count(new_client, 1) == [("late", "1")]


def test_companion_files_are_not_databases(tmp_path, new_server, new_client, start_relay):
    tenants = Tenants(tmp_path / "bare", "*")
    tenants.add("a")
    with tenants.open("a") as conn:
        outbox.insert(conn)
        daemon = start_relay("--databases", tenants.pattern, "--nats", new_server.url, *STREAM)
        await_count(new_client, 1)
    assert daemon.events("started")[0]["found"] == 1
    assert not list(tenants.folder.glob("*-*-relay.lock"))


@pytest.mark.parametrize("idle", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_deleted_tenants_name_and_ids_can_be_used_again(tenants, serve, new_client, idle):
    daemon = serve()
    for life in range(3):
        tenants.add("a")
        tenants.send("a", str(life), message_id="same")
        until(lambda: tenants.count("a", "published"))
        if idle:
            await_closed(daemon, tenants.path("a"))
        tenants.delete("a")
    assert [body for _, body in stored(new_client)] == ["0", "1", "2"]
    until(lambda: not list(tenants.folder.glob("a.db*")))
    until(lambda: not [file for file in daemon.open_files() if "a.db" in file])


def test_a_renamed_file_keeps_its_commits_and_its_ids(tenants, serve, new_client):
    daemon = serve()
    tenants.add("old", "1")
    until(lambda: daemon.metric("relay_messages_published_total"))
    tenants.path("old").rename(tenants.path("new"))
    await_closed(daemon, tenants.path("old"))
    with tenants.open("new") as conn:
        assert outbox.count(conn, "published") == 1
        conn.execute("UPDATE relay_outbox SET status = 'pending', published_at_ms = NULL")
        outbox.insert(conn, body="2")
        until(lambda: outbox.count(conn, "published") == 2)
    assert stored(new_client) == [("new", "2"), ("old", "1")]
    assert not tenants.path("old").exists()


def test_a_file_that_replaces_an_open_one_is_served_whole(tenants, serve, new_client, tmp_path):
    spares = Tenants(tmp_path / "spares")
    spares.add("a")
    spares.send("a", "second", message_id="same")
    daemon = serve()
    tenants.add("a")
    tenants.send("a", "first", message_id="same")
    until(lambda: daemon.metric("relay_messages_published_total"))
    spares.path("a").rename(tenants.path("a"))
    assert await_count(new_client, 2) == [("a", "first"), ("a", "second")]
    with tenants.open("a") as conn:
        assert conn.pragma("integrity_check") == "ok"
        assert conn.execute("SELECT body FROM relay_outbox").get == "second"


def test_copies_of_a_served_database_get_ids_of_their_own(tenants, flags, new_client):
    tenants.add("model", "first")
    cli("run", *flags, "--once")
    tenants.send("model", "copied")
    for name in "a", "b":
        tenants.add(name, like=tenants.path("model"))
    assert cli_json("run", *flags, "--once") == {"published": 3, "unsent": 0}
    assert new_client.count("ORDERS") == 4


def test_two_files_with_one_name_are_both_refused(tenants, tmp_path, serve, new_client):
    others = Tenants(tmp_path / "others")
    paths = tenants.add("twin", "1"), others.add("twin", "2")
    tenants.add("single", "3")
    daemon = serve("--databases", others.pattern)
    assert all(str(path) in until(lambda: failures(daemon))["twin"] for path in paths)
    assert await_count(new_client, 1) == [("single", "3")]
    others.delete("twin")
    assert await_count(new_client, 2) == [("single", "3"), ("twin", "1")]


def test_a_symbolic_link_is_served_by_its_own_name(tenants, tmp_path, serve, new_client):
    elsewhere = Tenants(tmp_path / "elsewhere")
    tenants.path("link").symlink_to(target := elsewhere.add("target"))
    await_closed(serve(), target)
    elsewhere.send("target", "1")
    assert await_count(new_client, 1) == [("link", "1")]


def test_a_folder_that_is_deleted_whole_is_dropped(tmp_path, new_server, new_client, start_relay):
    tenants = Tenants(tmp_path / "nested", "*/main.sqlite3")
    daemon = start_relay("--databases", tenants.pattern, "--nats", new_server.url, *STREAM).ready()
    tenants.add("a", "1")
    await_count(new_client, 1)
    # SQLite makes and deletes the WAL as the relay opens and closes the file.
    folder = tenants.path("a").parent
    until(lambda: shutil.rmtree(folder, ignore_errors=True) or not folder.exists())
    until(lambda: daemon.events("no longer serving a database"))
    await_closed(daemon, tenants.path("a"))
    assert not folder.exists()
    tenants.add("a", "2")
    assert await_count(new_client, 2) == [("a", "1"), ("a", "2")]


def test_a_database_moves_in_from_its_own_relay(tenants, flags, new_server, new_client):
    one = ("--db", tenants.add("a", "old"), "--nats", new_server.url)
    cli("run", *one, *STREAM, "--once")
    tenants.send("a", "new")
    cli("run", *flags, "--once")
    ids = [each.message_id for each in new_client.messages("ORDERS")]
    assert cli_json("reconcile", *one)["present"] == 2
    new_client.remake_stream("ORDERS", ["orders.>"])
    assert cli_json("reconcile", *one)["resent"] == 2
    cli("run", *flags, "--once")
    assert [each.message_id for each in new_client.messages("ORDERS")] == ids
