"""The manual's examples run, and its reference is whole."""

import re
import shlex
import subprocess
import sys

import click
import pytest

import relay
from relay.cli import relay as command_line
from relay.cli.settings import ALL
from relay.outbox.foreign.mapping import Mapping
from tests.support import outbox
from tests.support.docs import code_block
from tests.support.nats_server import ROOT
from tests.support.processes import cli, environment
from tests.support.waiting import until

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = (ROOT / "docs/reference.md").read_text()


def arguments(line, server):
    return shlex.split(line.replace("nats://127.0.0.1:4222", server.url))[1:]


def test_readme(tmp_path, new_server, new_client, start_relay):
    producer = code_block("README.md", "import relay")
    subprocess.run([sys.executable, "-c", producer], cwd=tmp_path, env=environment(), check=True)
    conn = relay.connect(tmp_path / "app.db")
    conn.execute(code_block("README.md", "INSERT INTO relay_outbox"))
    start_relay(*arguments(code_block("README.md", "relay run"), new_server)[1:], cwd=tmp_path)
    until(lambda: outbox.count(conn, "published") == 2)
    assert [message.data for message in new_client.messages("ORDERS")] == [
        b'{"id":1}',
        b'{"id": 2}',
    ]


def test_getting_started(tmp_path, new_server, new_client):
    page = "docs/getting-started.md"
    for line in code_block(page, "relay init").splitlines():
        cli(*arguments(line, new_server), cwd=tmp_path)
    outbox.insert(relay.connect(tmp_path / "app.db"))
    (tmp_path / "relay.toml").write_text(code_block(page, "subjects = "))
    cli("run", "--config", tmp_path / "relay.toml", "--nats", new_server.url, "--once")
    assert new_client.count("ORDERS") == 1


def test_reference_names_every_setting_command_and_column(conn):
    names = [*ALL, *command_line.list_commands(click.Context(command_line))]
    names += [column[1] for column in conn.execute("PRAGMA table_info(relay_outbox)")]
    assert [name for name in names if f"`{name}`" not in REFERENCE] == []
    page = (ROOT / "docs/existing-tables.md").read_text()
    assert [key for key in Mapping.__struct_fields__ if f"`{key}`" not in page] == []


def test_reference_names_exactly_the_metrics_that_there_are(db, new_server, start_relay):
    scrape = start_relay("--db", db, "--nats", new_server.url).ready().get("/metrics")[1]
    section = REFERENCE.partition("## Metrics")[2].partition("\n## ")[0]
    assert set(re.findall(r"`(relay_\w+)", section)) == set(
        re.findall(r"# TYPE (relay_\w+)", scrape)
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
