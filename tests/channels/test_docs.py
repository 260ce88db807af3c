"""Three services on the same events, two of them the programs on the page."""

import json
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import relay
from tests.channels.helpers import EVENTS, answer, consumer, serve, take
from tests.support.docs import code_block
from tests.support.processes import environment
from tests.support.waiting import until


@pytest.fixture(scope="session")
def node_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("node")
    shutil.copy(Path(__file__).parent / "node" / "package.json", folder)
    install = ["npm", "install", "--no-package-lock", "--no-audit", "--no-fund", "--prefer-offline"]
    subprocess.run(install, cwd=folder, check=True)
    return folder


@pytest.fixture
def run_from_page(new_server, cleanup):
    def run(program, folder, name):
        (folder / name).write_text(code_block("docs/fan-out.md", f" {name}\n"))
        output = folder / f"{name}.out"
        with output.open("w") as stdout:
            env = environment(NATS_URL=new_server.url)
            process = subprocess.Popen([program, name], cwd=folder, env=env, stdout=stdout)
        cleanup.callback(process.wait)
        cleanup.callback(process.kill)
        return output

    return run


@pytest.mark.slow
@pytest.mark.needs("node", "npm")
def test_failure_while_the_relay_is_stopped_is_redone_for_that_service_alone(
    site, broker, run_from_page, node_folder, tmp_path
):
    names, ids = ("billing", "shipping", "mail"), [f"order-{n}" for n in range(20)]
    for name in names:
        site.add(name, "--max-deliver", 3)
    site.send(*ids)
    daemon = site.start()
    until(lambda: site.statuses() == {"created": 60})
    site.delivery("retry", "--channel", "shipping", "--message", "order-3")
    until(lambda: consumer(broker, "shipping")["num_pending"] == 21)
    assert daemon.stop() == 0

    run_from_page(sys.executable, tmp_path, "billing.py")
    shipped = run_from_page("node", node_folder, "shipping.mjs")
    messages = take(broker, "mail", 20)
    answer(broker, [messages.pop(7)], "-NAK")
    answer(broker, messages)
    for _ in range(2):
        serve(broker, "mail", 1, "-NAK")
    # The broker finds a message exhausted when it comes to deliver it again.
    pulled = broker.listen("mail.worker")
    broker.run(broker.nc.publish("$JS.API.CONSUMER.MSG.NEXT.ORDERS.mail", b"1", "mail.worker"))
    until(lambda: broker.count(EVENTS) == 61)
    assert site.statuses() == {"created": 60}

    site.start()
    all_acked = {(name, id_): "acked" for name in names for id_ in ids}
    until(lambda: site.ledger() == all_acked | {("mail", "order-7"): "error"})
    retried = {key: times for key, times in site.ledger("retry_times").items() if times}
    assert retried == {("mail", "order-7"): 2}

    assert site.delivery("redo")["resent"] == 1
    [resend] = until(lambda: pulled)
    answer(broker, [resend])
    assert resend.headers["Relay-Original-Id"] == json.loads(resend.data)["id"] == "order-7"
    until(lambda: site.ledger() == all_acked)
    assert set(site.ledger("retry_times").values()) == {0}
    for name, deliveries in ("billing", 20), ("shipping", 21):
        info = consumer(broker, name)
        assert (info["delivered"]["consumer_seq"], info["num_pending"]) == (deliveries, 0)
    assert [json.loads(line) for line in shipped.read_text().splitlines()] == [
        {"id": id_, "subject": "orders.created", "order": id_} for id_ in [*ids, "order-3"]
    ]
    with closing(relay.connect(tmp_path / "billing.db")) as billing:
        assert billing.execute("SELECT order_id FROM invoices").get == ids
