"""The main job, with nothing but an installed package. `.ci/run` runs it outside the checkout."""

import asyncio
import getpass
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import nats

import relay
from relay.broker.sandbox import free_port, private_server


def command(*arguments):
    return [Path(sys.executable).with_name("relay"), *map(str, arguments)]


async def first_message(url):
    connection = await nats.connect(url)
    message = await connection.jetstream().get_msg("ORDERS", 1)
    await connection.close()
    return message.data


assert Path(relay.__file__).is_relative_to(sys.prefix), relay.__file__
with tempfile.TemporaryDirectory() as folder, private_server(Path(folder), None) as url:
    db, port = Path(folder) / "app.db", free_port()
    subprocess.run(command("init", "--db", db), check=True)
    conn = relay.connect(db)
    with relay.transaction(conn):
        relay.enqueue(conn, "orders.created", {"id": 1})
    run = command("run", "--db", db, "--nats", url, "--stream", "ORDERS", "--subjects", "orders.>")
    subprocess.run([*run, "--once"], check=True)
    assert asyncio.run(first_message(url)) == b'{"id":1}'

    # These read files that only a complete package has.
    unit = subprocess.check_output(command("unit", "--db", db, "--user", getpass.getuser()))
    assert b"Type=notify" in unit
    with subprocess.Popen(
        [*run, "--listen", f"127.0.0.1:{port}"], stderr=subprocess.PIPE
    ) as daemon:
        try:
            assert any(b"connected" in line for line in daemon.stderr)
            page = build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/").read()
        finally:
            daemon.terminate()
    assert b"<style" in page
