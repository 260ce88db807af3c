"""The alerts and the dashboard, against a real Prometheus that scrapes a real relay."""

import json
import re
import shutil
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest
import yaml

import relay
from relay import executions
from tests.deploy.shipped import DEPLOY, replaced
from tests.support import outbox
from tests.support.nats_server import ROOT, NatsServer
from tests.support.processes import Daemon, cli
from tests.support.tenants import Tenants
from tests.support.tools import tool
from tests.support.waiting import free_port, until

FOLDER = DEPLOY / "prometheus"
RULES = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((DEPLOY / "grafana/relay.json").read_text())
_QUERIES = [
    target["expr"].replace("$instance", ".*").replace("$__rate_interval", "1m")
    for panel in DASHBOARD["panels"]
    for target in panel["targets"]
]
FLEET_QUERIES = [query for query in _QUERIES if re.search(r"relay_database(?!_blocked)", query)]
PANEL_QUERIES = [query for query in _QUERIES if query not in FLEET_QUERIES]


def promtool(*arguments, **options):
    command = [tool("promtool"), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd=FOLDER, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


class Prometheus:
    def __init__(self, folder, target_port):
        changes = {"127.0.0.1:8322": f"127.0.0.1:{target_port}", "15s": "500ms"}
        config = folder / "prometheus.yml"
        config.write_text(replaced((FOLDER / "prometheus.yml").read_text(), changes))
        shutil.copy(FOLDER / "alerts.yml", folder)
        self._address = f"127.0.0.1:{free_port()}"
        flags = [f"--config.file={config}", f"--storage.tsdb.path={folder / 'data'}"]
        flags.append(f"--web.listen-address={self._address}")
        self._process = subprocess.Popen([tool("prometheus"), *flags])

    def close(self):
        self._process.kill()
        self._process.wait()

    def get(self, path, **parameters):
        """None until it is ready."""
        assert self._process.poll() is None, "Prometheus exited"
        url = f"http://{self._address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(url, timeout=30) as response:
                return json.load(response)["data"]
        except urllib.error.HTTPError as error:
            if error.code != 503:
                pytest.fail(error.read().decode())
        except urllib.error.URLError:
            return None

    def query(self, expression):
        return (self.get("query", query=expression) or {}).get("result")

    def alerts(self):
        """Those whose condition holds, be they pending or firing."""
        return {alert["labels"]["alertname"] for alert in self.get("alerts")["alerts"]}


@pytest.fixture
def watched(tmp_path):
    """A relay that uses every feature, so that every metric has a series."""
    with ExitStack() as stack:
        server = stack.enter_context(NatsServer(tmp_path / "nats"))
        conn = stack.enter_context(closing(relay.connect(tmp_path / "app.db", synchronous="OFF")))
        relay.migrate(conn)
        flags = ["--db", tmp_path / "app.db", "--nats", server.url, "--stream", "ORDERS"]
        daemon = stack.enter_context(
            Daemon(tmp_path, *flags, "--subjects", "orders.>,executions.>")
        )
        prometheus = stack.enter_context(closing(Prometheus(tmp_path, daemon.port)))
        daemon.ready()
        cli("channel", "add", "billing", *flags, "--filter", "orders.>")
        executions.create(conn, "mail")
        outbox.fill(conn, 10)
        until(lambda: prometheus.query("relay_channel_lag_messages == 10"))
        until(lambda: prometheus.query("rate(relay_executions[1m])"))
        yield SimpleNamespace(server=server, conn=conn, daemon=daemon, prometheus=prometheus)


def metric_names(expression):
    bare = re.sub(r"\{.*?\}|\[.*?\]|\b(by|on|without) \(.*?\)|\b(and|or|unless)\b", " ", expression)
    return set(re.findall(r"\b[a-z_]\w*\b(?!\s*\()", re.sub(r"\b(sum|max)\b", "", bare)))


def test_the_files_pass_promtool():
    assert "SUCCESS" in promtool("check", "config", "prometheus.yml")
    assert "SUCCESS" in promtool("test", "rules", "alerts_test.yml")


def test_every_alert_is_seen_to_fire_and_has_its_section_of_the_runbook():
    tests = yaml.safe_load((FOLDER / "alerts_test.yml").read_text())["tests"]
    fired = {c["alertname"] for test in tests for c in test["alert_rule_test"] if c["exp_alerts"]}
    assert fired == {rule["alert"] for rule in RULES}
    for rule in RULES:
        page, anchor = rule["annotations"]["runbook_url"].split("#")
        assert anchor == rule["alert"].lower()
        assert f"\n### {rule['alert']}\n" in (ROOT / page).read_text()


@pytest.mark.needs("prometheus", "promtool")
@pytest.mark.min_nats(2, 10)
@pytest.mark.slow
def test_a_running_relay_satisfies_the_linter_the_alerts_and_the_dashboard(watched):
    prometheus = watched.prometheus
    assert promtool("check", "metrics", input=watched.daemon.get("/metrics")[1]) == ""

    scraped = {series["metric"]["__name__"] for series in prometheus.query('{job="relay"}')}
    variable = re.search(r"label_values\((.*), instance\)", json.dumps(DASHBOARD))[1]
    shown = [*PANEL_QUERIES, variable.replace("\\", "")]
    for expression in [*shown, *(rule["expr"] for rule in RULES)]:
        assert set() < metric_names(expression) <= scraped, expression
        assert prometheus.query(expression) is not None
    for expression in shown:
        assert prometheus.query(expression), f"nothing to show for {expression}"
    manual = (ROOT / "docs/operations.md").read_text()
    assert set(re.findall(r"`(relay_[a-z_]+)[`{]", manual)) <= scraped

    until(lambda: prometheus.alerts() == set())
    outbox.insert(watched.conn, "bad subject", key="order-1")
    outbox.insert(watched.conn, key="order-1", created_at_ms=1)
    until(lambda: prometheus.alerts() == {"RelayDeadRows", "RelayHeldKeys", "RelayBacklogOld"})
    watched.server.kill()
    until(lambda: "RelayBrokerDown" in prometheus.alerts())
    watched.daemon.kill()
    until(lambda: prometheus.alerts() == {"RelayDown"})


@pytest.mark.slow
@pytest.mark.needs("prometheus", "promtool")
def test_a_relay_of_many_databases_satisfies_them_too(tmp_path, new_server, start_relay, cleanup):
    tenants = Tenants(tmp_path / "tenants")
    tenants.add("acme")
    tenants.send("acme", "1", subject="bad subject")
    tenants.path("junk").write_text("no database" * 50)
    daemon = start_relay("--databases", tenants.pattern, "--nats", new_server.url).ready()
    prometheus = cleanup.enter_context(closing(Prometheus(tmp_path, daemon.port)))
    until(lambda: prometheus.query('relay_databases{state="failed"} == 1'))
    until(lambda: prometheus.alerts() == {"RelayDatabaseFailed", "RelayDeadRows"})
    assert promtool("check", "metrics", input=daemon.get("/metrics")[1]) == ""
    assert len(FLEET_QUERIES) == 3
    for expression in FLEET_QUERIES:
        assert prometheus.query(expression), f"nothing to show for {expression}"

    def descriptions():
        return [alert["annotations"]["description"] for alert in prometheus.get("alerts")["alerts"]]

    until(lambda: "Databases that are not served: 1. The worst: junk" in descriptions())
