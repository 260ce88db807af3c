"""The operator's commands with --databases, and with --db beside the daemon."""

import fcntl
import os
import pty
import shlex
import subprocess
from contextlib import suppress

import pytest

from relay.cli.databases import Databases
from relay.files.globs import Globs
from relay.files.presence import find_post
from relay.outbox import streams
from relay.sources.store import Stores
from tests.fleet.helpers import await_closed, await_count, stored
from tests.support.docs import code_block
from tests.support.processes import RELAY, cli, cli_json, environment
from tests.support.waiting import until


@pytest.fixture
def every(tenants):
    return ("--databases", tenants.pattern)


def names(report):
    return [each["name"] for each in report["databases"]]


def add_dead(tenants, name):
    tenants.add(name)
    tenants.send(name, "dead", status="dead", attempts=1, last_error="it was too large")


def add_junk(tenants, name="junk"):
    tenants.path(name).write_text("no database" * 50)


def printed(output, verb):
    """The arguments of the one suggested command with that verb and --databases."""
    line = next(each for each in output.splitlines() if f"  relay {verb} --databases" in each)
    return shlex.split(line)[1:]


def test_status_adds_up_and_puts_the_worst_first(tenants, every):
    tenants.add("a", "1", "2")
    add_dead(tenants, "m")
    add_junk(tenants, "z")
    report = cli_json("status", *every, expect=1)
    assert names(report) == ["z", "m", "a"]
    assert (report["pending"], report["dead"], report["in_trouble"]) == (2, 1, 2)
    assert "not a SQLite database" in report["databases"][0]["error"]
    text = cli("status", *every, expect=1).stdout
    assert text.index("z: ") < text.index("m: Some messages are stuck") < text.index("databases  3")
    assert "databases  3 (2 in trouble" in text
    assert "2 of 3 databases in trouble" in text
    assert text.count("No relay is running") == 1
    assert "The counts leave out 1 database that could not be read." in text


def test_status_adds_up_the_errors_of_each_service(tenants, every, new_server, new_client):
    new_client.add_stream("ORDERS", ["orders.>"])
    errors = {"a": {"billing": 1, "mail": 1}, "b": {"billing": 2}}
    for name in errors:
        tenants.add(name)
    where = (*every, "--nats", new_server.url, "--stream", "ORDERS", "--filter", "orders.>")
    for channel in ("billing", "mail"):
        cli("channel", "add", channel, *where, "--no-resend")
    for name, counts in errors.items():
        with tenants.open(name) as conn:
            conn.executemany(
                """INSERT INTO relay_deliveries
                   (outbox_id, message_id, channel, pattern, status, created_at_ms, updated_at_ms)
                   VALUES (?1, ?1, ?2, 'orders.>', 'error', 1, 1)""",
                [(id_, channel) for channel, count in counts.items() for id_ in range(count)],
            )
    told = cli("status", *every).stdout
    assert "billing: 3 in error altogether. This is so in 2 databases: a, b." in told
    assert "a: Some deliveries have failed. mail: 1 in error." in told


def test_status_does_not_claim_separate_causes_for_files_that_have_one(tenants, every):
    for name in "ab":
        add_junk(tenants, name)
    told = cli("status", *every, expect=1).stdout
    assert "2 of 2 databases in trouble. The worst are listed with their causes." in told


def test_status_does_not_take_unreadable_files_for_none(tenants, every):
    add_junk(tenants)
    assert "No databases" not in cli("status", *every, expect=1).stdout


def test_status_names_the_only_database_that_has_no_relay(tenants, every, new_server, start_relay):
    tenants.add("forgotten", "1")
    start_relay("--db", tenants.add("served"), "--nats", new_server.url).ready()
    until(lambda: cli_json("status", *every)["in_trouble"] == 1)
    assert "forgotten: No relay is running" in cli("status", *every).stdout


@pytest.mark.parametrize(
    "command", ["status", "init", "list", "retry", "prune --older-than 0s", "pause", "resume"]
)
def test_a_bad_file_is_named_and_left_as_it_is(tenants, every, command):
    add_junk(tenants)
    tenants.add("sound")
    done = cli(*command.split(), *every, expect=1)
    assert f"junk: {tenants.path('junk')} is not a SQLite database" in done.stdout + done.stderr
    assert "cannot use 1 of 2 databases" in done.stderr
    assert tenants.path("junk").read_text() == "no database" * 50


def test_a_pattern_that_matches_nothing_is_an_error(tenants, every):
    assert "no file matches" in cli("init", *every, expect=1).stderr
    assert list(tenants.folder.iterdir()) == []


def test_a_command_for_one_database_says_so(every):
    assert "--db" in cli("discard", *every, "--id", "1", expect=78).stderr


def test_a_config_gives_each_its_sources_and_db_picks_one(tenants, tmp_path):
    page, config = "docs/existing-tables.md", tmp_path / "relay.toml"
    mapping = code_block(page, 'table = "outbox"')
    config.write_text('databases = ["tenants/*.db"]\n' + mapping[mapping.index("[[source]]") :])
    for name in "ab":
        tenants.add(name)
    with tenants.open("a") as conn:
        conn.execute(code_block(page, "CREATE TABLE outbox")).fetchall()
    report = cli_json("status", "--config", config, expect=1)
    assert names(report) == ["b", "a"]
    assert "outbox" in report["databases"][0]["error"]
    one = cli_json("status", "--config", config, "--db", tenants.path("a"))
    assert one["sources"] == report["databases"][1]["sources"]
    assert len(one["sources"]) == 2


def test_init_prepares_each_file_past_one_that_fails(tenants, every):
    add_junk(tenants, "a")
    tenants.path("b").touch()
    assert [each["error"] for each in cli_json("init", *every, expect=1)["databases"]][1] is None
    assert tenants.send("b", "1") == 1


def test_list_has_one_limit_and_shows_databases_with_stuck_rows_first(tenants, every):
    tenants.add("a", "1", "2")
    add_dead(tenants, "z")
    tenants.send("a", "3", created_at_ms=2**42)

    def listed(*more):
        return [(row["database"], row["id"]) for row in cli_json("list", *every, *more)]

    assert listed("--limit", "2") == [("z", 1), ("a", 1)]
    assert listed("--limit", "2", "--newest") == [("z", 1), ("a", 3)]


def test_retry_changes_every_database_but_takes_no_ambiguous_id(tenants, every):
    tenants.add("a")
    for name in "bc":
        add_dead(tenants, name)
    assert "2 databases have such a row id" in cli("retry", *every, "--id", "1", expect=1).stderr
    assert cli("retry", *every, "--dry-run").stdout == "Would retry 2 rows in 2 databases.\n"
    assert [tenants.count(name, "dead") for name in "bc"] == [1, 1]
    assert cli_json("retry", *every)["retried"] == 2
    assert [tenants.count(name, "pending") for name in "bc"] == [1, 1]


def test_prune_leaves_pending_rows(tenants, every, flags):
    for name in "ab":
        tenants.add(name, "old")
    cli("run", *flags, "--once")
    tenants.send("b", "new")
    assert cli("prune", *every, "--older-than", "0s").stdout == "Pruned 2 rows in 2 databases.\n"
    assert [tenants.count("b", status) for status in ("published", "pending")] == [0, 1]


def test_doctor_names_the_database_of_each_finding(tenants, every, new_server, new_client):
    new_client.add_stream("ORDERS", ["orders.>"])
    tenants.add("a", "1")
    add_dead(tenants, "m")
    options = (*every, "--nats", new_server.url)
    assert cli("doctor", *options).stdout.count("no relay is running") == 1
    add_junk(tenants, "z")
    tenants.send("a", "2", subject="nowhere")
    report = cli_json("doctor", *options, expect=1)
    assert [(each["name"], each["ok"]) for each in report["databases"]] == [
        ("z", False),
        ("m", True),
        ("a", True),
    ]
    failed = [each["detail"] for each in report["findings"] if each["level"] == "fail"]
    assert failed == ["no stream takes nowhere, which has 1 pending row in a"]


def test_doctor_applies_the_template_before_the_first_run(tenants, every, new_server, new_client):
    new_client.add_stream("TENANTS", ["tenant.a.>"])
    tenants.add("a", "1")
    cli(
        "doctor",
        *every,
        "--nats",
        new_server.url,
        "--subject-template",
        "tenant.{database}.{subject}",
    )


@pytest.mark.parametrize("excess", [0, 1])
def test_doctor_counts_what_the_relay_adds_to_a_row(tenants, flags, new_client, excess):
    new_client.add_stream("ORDERS", ["orders.>"])
    added = f"NATS/1.0\r\nNats-Msg-Id: {'0' * 16}:id\r\nRelay-Database: a\r\n\r\n"
    tenants.add("a")
    tenants.send("a", "x" * (new_client.nc.max_payload - len(added) + excess), message_id="id")
    findings = cli_json("doctor", *flags[:4], expect=excess)["findings"]
    assert [f["level"] for f in findings if f["check"] == "sizes"] == ["fail" if excess else "ok"]
    assert cli_json("run", *flags, "--once", expect=excess)["published"] == 1 - excess


def test_a_terminal_gets_a_progress_bar(tenants, every):
    for name in "abc":
        tenants.add(name)
    ours, theirs = pty.openpty()
    shown, env = b"", environment(TERM="xterm")
    with subprocess.Popen([*RELAY, "pause", *every], stdout=theirs, stderr=theirs, env=env):
        os.close(theirs)
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert b"3/3" in shown
    assert b"Paused in 3 databases." in shown


def test_reconcile_resends_only_what_each_database_lost(tenants, every, flags, new_client):
    """Its rows have the same ids and sequences as those that took their place in the stream."""
    options = flags[:4]
    tenants.add("lost")
    tenants.send("lost", "1", message_id="same")
    cli("run", *flags, "--once")
    new_client.delete_stream("ORDERS")
    tenants.add("kept")
    tenants.send("kept", "2", message_id="same")
    cli("run", *flags, "--once")
    add_junk(tenants)
    dry = cli_json("reconcile", *options, "--dry-run", expect=1)
    assert (dry["present"], dry["lost"], dry["resent"]) == (1, 1, 0)
    tenants.delete("junk")
    report = cli_json("reconcile", *options)
    assert [(e["name"], e["resent"]) for e in report["databases"]] == [("lost", 1), ("kept", 0)]
    cli("run", *flags, "--once")
    assert stored(new_client) == [("kept", "2"), ("lost", "1")]
    assert cli_json("reconcile", *options)["present"] == 2
    assert [each["stream_losses"] for each in cli_json("status", *every)["databases"]] == [[], []]


def test_reconcile_reads_a_stream_once_for_all(tenants, flags, new_client):
    for name in "abc":
        tenants.add(name, *"0123456789")
    cli("run", *flags, "--once")
    made = new_client.listen("$JS.EVENT.ADVISORY.CONSUMER.CREATED.>")
    assert cli_json("reconcile", *flags[:4])["present"] == 30
    until(lambda: made)
    new_client.info("ORDERS")
    assert len(made) == 1


def test_reconcile_leaves_a_file_that_was_replaced_while_it_asked(tenants, flags, new_client):
    tenants.add("a", "old")
    cli("run", *flags, "--once")
    new_client.remake_stream("ORDERS", ["orders.>"])
    ours, theirs = pty.openpty()
    command, pipe = [*RELAY, "reconcile", *flags[:4]], subprocess.PIPE
    with subprocess.Popen(
        command, stdin=theirs, stdout=pipe, stderr=pipe, env=environment()
    ) as run:
        try:
            assert b"Resend 1 row in 1 database?" in run.stderr.read1()
            tenants.delete("a")
            tenants.add("a", "new")
            cli("run", *flags, "--once")
        finally:
            os.write(ours, b"y\n")
        assert b"a: the database was replaced" in run.communicate()[0]
    os.close(ours)
    os.close(theirs)
    assert (run.returncode, tenants.count("a", "published")) == (1, 1)


@pytest.mark.slow
def test_the_command_that_status_prints_mends_a_lost_stream(tenants, every, serve, new_client):
    for name in "ab":
        tenants.add(name, "1")
    daemon = serve()
    await_count(new_client, 2)
    await_closed(daemon, tenants.path("a"), tenants.path("b"))
    new_client.remake_stream("ORDERS", ["orders.>"])
    until(lambda: len(daemon.events("a stream has lost messages")) == 2)
    cli(*printed(cli("status", *every).stdout, "reconcile"))
    assert await_count(new_client, 2) == [("a", "1"), ("b", "1")]
    until(lambda: daemon.metric("relay_databases_in_trouble") == 0)


def test_status_advises_reconciling_all_for_the_loss_of_one(tenants, every):
    tenants.add("sound")
    tenants.add("a")
    with tenants.open("a") as conn:
        conn.execute("INSERT INTO relay_streams (name) VALUES ('ORDERS')")
        streams.record_loss(conn, streams.Loss("ORDERS", "deleted", 0, 1))
    command = printed(cli("status", *every).stdout, "reconcile")
    assert command[1:3] == ["--databases", tenants.pattern]


@pytest.mark.parametrize("command", ["status", "doctor"])
@pytest.mark.parametrize("by_flag", [True, False])
def test_with_no_relay_the_advice_names_the_given_broker_without_its_login(
    tenants, every, new_server, command, by_flag
):
    tenants.add("a")
    with tenants.open("a") as conn:
        conn.execute("INSERT INTO relay_streams (name) VALUES ('ORDERS')")
        streams.record_loss(conn, streams.Loss("ORDERS", "deleted", 0, 1))
    url = new_server.url.replace("://", "://ann:secret@")
    flags, env = (("--nats", url), {}) if by_flag else ((), {"RELAY_NATS": url})
    told = cli(command, *every, *flags, env=env, expect=int(command == "doctor")).stdout
    assert printed(told, "reconcile")[3:] == ["--nats", new_server.url]


def test_pause_and_resume_reach_the_daemon(tenants, every, serve, new_client):
    for name in "ab":
        tenants.add(name)
    cli("pause", *every)
    for name in "ab":
        tenants.send(name, "1")
    daemon = serve()
    until(lambda: daemon.metric("relay_troubles", kind="paused") == 2)
    resume = printed(cli("status", *every).stdout, "resume")
    cli("resume", "--db", tenants.path("b"))
    assert await_count(new_client, 1) == [("b", "1")]
    cli(*resume)
    assert await_count(new_client, 2) == [("a", "1"), ("b", "1")]


def test_a_closed_database_is_known_to_be_served_until_the_daemon_dies(tenants, serve, new_client):
    add_dead(tenants, "a")
    one, daemon = ("--db", tenants.path("a")), serve()
    until(lambda: [each["kind"] for each in cli_json("status", *one)["verdict"]] == ["dead_rows"])
    await_closed(daemon, tenants.path("a"))
    assert cli_json("status", *one)["active"]
    unmatched = tenants.add("b").rename(tenants.folder / "b.sqlite")
    assert not cli_json("status", "--db", unmatched)["active"]
    cli("retry", *one)
    assert await_count(new_client, 1) == [("a", "dead")]
    daemon.kill()
    assert not cli_json("status", *one)["active"]


def test_only_root_and_the_owner_can_say_that_a_database_is_served(tenants, serve, monkeypatch):
    """Only root can give a file away. For anybody else, `fstat` names the other owner."""
    db, stranger = tenants.add("a"), 61002
    post = tenants.folder.parent / ".daemon0-relay.status"
    post.write_text('["tenants/*.db"]\n')
    with post.open() as held, monkeypatch.context() as patch:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert find_post(db).path == post
        if os.geteuid() == 0:
            os.chown(db, 61001, -1)
            assert find_post(db).path == post
            os.chown(post, 61001, -1)
            assert find_post(db).path == post
            os.chown(post, stranger, -1)
            os.chown(tenants.folder, stranger, -1)
        else:
            info = post.stat()
            patch.setattr(os, "fstat", lambda _: os.stat_result((*info[:4], stranger, *info[5:])))
        assert find_post(db) is None
    serve()
    assert until(lambda: find_post(db), timeout=10).path.parent == tenants.folder


def test_a_command_waits_less_for_one_file_of_many(tenants):
    stores = Stores(Globs([tenants.pattern]))
    one = stores.at(tenants.add("a"))

    def timeouts_ms(store):
        return Databases(store).connect("Look", lambda _, conn, __: conn.pragma("busy_timeout"))

    assert (timeouts_ms(stores), timeouts_ms(one)) == ({"a": 5000}, {"": 30_000})


def test_the_unit_serves_the_patterns_and_may_write_below_them(tenants, tmp_path):
    tenants.add("a")
    template = ("--subject-template", "t.{database}.{subject}")
    patterns = ("--databases", "tenants/*.db", "--databases", "more/*/app.db")
    unit = cli("unit", *patterns, *template, cwd=tmp_path)
    values = dict(line.split("=", 1) for line in unit.stdout.splitlines() if "=" in line)
    assert shlex.split(values["ExecStart"])[-7:] == [
        *("run", "--databases", tenants.pattern, "--databases", f"{tmp_path}/more/*/app.db"),
        *template,
    ]
    assert values["ReadWritePaths"] == f"{tenants.folder} {tmp_path}/more"
    assert f"{tmp_path}/more does not exist" in unit.stderr
    worker = cli("unit", *patterns, "--worker", "a:b", cwd=tmp_path).stdout
    [start] = [shlex.split(line) for line in worker.splitlines() if line.startswith("ExecStart=")]
    assert {"worker", "a:b", tenants.pattern} <= set(start)
