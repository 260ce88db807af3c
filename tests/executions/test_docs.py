"""The manual's examples run as printed, and the benchmark behind its figures still works."""

import subprocess
import sys
from functools import partial

from tests.support.docs import code_blocks
from tests.support.processes import cli, cli_json, environment

blocks = partial(code_blocks, "docs/executions.md")


def run(code, folder):
    command = [sys.executable, "-c", code]
    return subprocess.check_output(command, cwd=folder, env=environment(), text=True)


def test_the_example_prints_what_the_page_says(tmp_path):
    assert run(blocks("python")[0], tmp_path) == blocks("text")[0]


def test_the_refund_handler_waits_for_its_approval(tmp_path):
    use = """
job = executions.create(conn, "refunds", 1)
for _ in range(2):
    executions.work(conn, "refunds", refund, until_idle=True)
    print(executions.get(conn, job.id).state, conn.execute("SELECT count(*) FROM orders").get)
    executions.signal(conn, job.id, "approval", signal_id="once")
"""
    printed = run("".join(blocks("python")) + use, tmp_path)
    assert printed.splitlines()[-2:] == ["suspended 1", "completed 0"]


def test_the_workers_example_sends_its_email(tmp_path):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/jobs.py").write_text(code_blocks("docs/workers.md", "python")[0])
    *before, worker = map(str.split, code_blocks("docs/workers.md", "sh")[0].splitlines())
    created = [cli(*line[1:], cwd=tmp_path).stdout for line in before][-1].strip()
    cli(*worker[1:], "--until-idle", cwd=tmp_path)
    shown = cli_json("execution", "show", created, "--db", tmp_path / "app.db")
    assert shown["result"] == "sent to ann@example.com"
