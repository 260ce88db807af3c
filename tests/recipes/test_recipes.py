"""The recipes of docs/producing.md. Each commits one order and rolls another back."""

import json
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import apsw
import pytest

import relay
from tests.support.docs import code_block
from tests.support.nats_server import ROOT
from tests.support.processes import cli, environment
from tests.support.tools import tool

APPS = Path(__file__).parent / "apps"
MANUAL = ROOT / "docs/producing.md"


@pytest.fixture
def check(tmp_path, relayed):
    def only_the_first_order_exists(output):
        assert output == "card declined\n"
        with closing(apsw.Connection(str(tmp_path / "app.db"))) as conn:
            assert conn.execute("SELECT id, total FROM orders").fetchall() == [(1, 30)]
            assert conn.execute("SELECT key FROM relay_outbox").fetchall() == [("order-1",)]
        sent = [(message.subject, json.loads(message.data)) for message in relayed()]
        assert sent == [("orders.created", {"id": 1})]

    return only_the_first_order_exists


@pytest.fixture
def django(tmp_path, python):
    shutil.copytree(APPS / "django", tmp_path, dirs_exist_ok=True)

    def admin(*arguments):
        return python("-m", "django", *arguments, "-v0", DJANGO_SETTINGS_MODULE="settings")

    return admin


@pytest.mark.parametrize(
    "library", ["apsw", "sqlite3", "sqlalchemy", "async_sqlalchemy", "aiosqlite"]
)
def test_python(library, python, check):
    check(python(APPS / f"with_{library}.py"))


def test_django(django, check):
    django("migrate")
    check(django("shell", "-c", "from shop.orders import demo; demo()"))


@pytest.mark.parametrize(
    "operation",
    ["RunSQL({sql!r})", "RunPython(lambda _, editor: relay.migrate(editor.connection))"],
)
@pytest.mark.slow
def test_django_can_add_the_tables_in_a_migration_with_no_app(operation, django, check, tmp_path):
    settings = tmp_path / "settings.py"
    settings.write_text(settings.read_text().replace('"relay.django", ', ""))
    (tmp_path / "shop/migrations/0002_relay.py").write_text(
        "import relay\n"
        "from django.db import migrations\n"
        "class Migration(migrations.Migration):\n"
        "    dependencies = [('shop', '0001_initial')]\n"
        f"    operations = [migrations.{operation.format(sql=cli('schema').stdout)}]\n"
    )
    django("migrate")
    check(django("shell", "-c", "from shop.orders import demo; demo()"))


@pytest.mark.slow
@pytest.mark.needs("node", "npm", "g++")
@pytest.mark.timeout(900)
def test_node(node_modules, tmp_path, check):
    (tmp_path / "relay.sql").write_text(cli("schema").stdout)
    command = [tool("node"), APPS / "node/orders.js"]
    env = environment(NODE_PATH=node_modules)
    check(subprocess.check_output(command, cwd=tmp_path, env=env, text=True))


@pytest.mark.parametrize(
    "name",
    [
        "with_apsw.py",
        "with_sqlite3.py",
        "with_sqlalchemy.py",
        "with_async_sqlalchemy.py",
        "with_aiosqlite.py",
        "django/settings.py",
        "django/shop/orders.py",
        "node/orders.js",
    ],
)
def test_the_manual_shows_the_recipe_as_it_is_run(name):
    assert (APPS / name).read_text() in MANUAL.read_text()


def test_the_manuals_plain_sql(conn, relayed):
    conn.execute("CREATE TABLE orders (id, total)")
    conn.execute(code_block(MANUAL, "relay_outbox", "sql"))
    [message] = relayed()
    assert (message.data, message.headers["Content-Type"]) == (b'{"id":1}', "application/json")


def test_the_manuals_cloud_event(conn, relayed):
    exec(code_block(MANUAL, "cloudevents", "python"), {"relay": relay, "conn": conn})
    [message] = relayed()
    assert (message.data, message.headers["ce-source"]) == (b'{"id":1}', "/shop")
