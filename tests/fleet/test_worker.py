"""One worker for many databases."""

import pytest

import relay
from relay import executions
from tests.executions.helpers import WorkerProcess
from tests.fleet.helpers import failures
from tests.support.processes import cli, cli_json, descriptor_limit
from tests.support.waiting import until

NOTE = """
@worker.lane("mail", concurrency=4)
def note(lease, conn):
    sql = "CREATE TABLE IF NOT EXISTS seen AS SELECT '%s' AS name" % lease.database
    conn.connection().exec_driver_sql(sql) if hasattr(conn, "query") else conn.execute(sql)
    with open("order", "a") as file:
        print(lease.database, file=file)
"""

CONNECTS = {
    "sqlite3": "",
    "apsw": "worker = Worker(connect=relay.connect)",
    "sqlalchemy": "import sqlalchemy as sa, sqlalchemy.orm as orm\n"
    "worker = Worker(connect=lambda path: orm.Session(sa.create_engine(f'sqlite:///{path}')))",
}


@pytest.fixture
def start_worker(tmp_path, tenants, cleanup):
    def start(code, *flags):
        worker = WorkerProcess(tmp_path, code, "--databases", tenants.pattern, *flags)
        cleanup.callback(lambda: print(worker.log.read_text()[-8000:]))
        return cleanup.enter_context(worker)

    return start


def create(tenants, name, times=1, **options):
    if not tenants.path(name).exists():
        tenants.add(name)
    with tenants.open(name) as conn, relay.transaction(conn):
        return [executions.create(conn, "mail", events="none", **options) for _ in range(times)]


def completed(tenants, name):
    with tenants.open(name) as conn:
        return len(executions.find(conn, state="completed", limit=10_000))


@pytest.mark.parametrize("library", CONNECTS)
def test_each_job_runs_on_its_own_file_as_customers_come_and_go(tenants, start_worker, library):
    create(tenants, "acme")
    worker = start_worker(CONNECTS[library] + NOTE).ready()
    until(lambda: completed(tenants, "acme"))
    create(tenants, "newcomer")
    until(lambda: completed(tenants, "newcomer"))
    for name in "acme", "newcomer":
        with tenants.open(name) as conn:
            assert conn.execute("SELECT name FROM seen").get == name
    until(lambda: not any(".db" in file for file in worker.open_files()))
    tenants.delete("acme")
    until(lambda: worker.events("no longer serving a database"))
    create(tenants, "newcomer")
    until(lambda: completed(tenants, "newcomer") == 2)
    assert worker.stop() == 0
    assert not tenants.path("acme").exists()


@pytest.mark.no_fork
def test_a_backlog_starves_nobody_under_1024_descriptors(tmp_path, tenants, start_worker):
    create(tenants, "big", 1500)
    for name in range(400):
        create(tenants, name)
    (log := tmp_path / "order").touch()
    with descriptor_limit(1024):
        worker = start_worker(NOTE, "--until-idle")
    # A busy machine may take minutes in all, so it need only keep moving.
    for count in range(50, 1900, 50):
        until(lambda count=count: len(log.read_text().split()) >= count)
    assert worker.status() == 0
    order = log.read_text().split()
    assert sorted(order) == sorted(["big"] * 1500 + [str(name) for name in range(400)])
    assert set(order[1000:]) == {"big"}


def test_closed_databases_tick_once_with_two_workers(tmp_path, tenants, start_worker):
    names = ["a", "b", "c"]
    for name in names:
        tenants.add(name)
    code = """
        @worker.every("* * * * * *", lane="reports")
        def each_second(lease):
            with open("ticks", "a") as file:
                print(lease.database + lease.execution_id, file=file)
    """
    workers = [start_worker(code).ready(), start_worker(None).ready()]
    (log := tmp_path / "ticks").touch()
    until(lambda: all(log.read_text().count(f"{name}reports") >= 3 for name in names))
    assert [worker.stop() for worker in workers] == [0, 0]
    ticks = log.read_text().split()
    assert len(ticks) == len(set(ticks))


def test_ticks_that_come_faster_than_they_are_handled_are_shared_in_turn(
    tmp_path, tenants, start_worker
):
    for name in "abc":
        tenants.add(name)
    (log := tmp_path / "ticks").touch()
    start_worker("""
        import time

        @worker.every("* * * * * *", lane="reports")
        def until_the_next_tick(lease):
            with open("ticks", "a") as file:
                print(lease.database, file=file)
            time.sleep(1.1)
    """)
    until(lambda: len(log.read_text().split()) >= 7)
    assert set(log.read_text().split()[3:7]) == set("abc")


def test_a_locked_or_damaged_file_costs_the_others_nothing(tenants, start_worker):
    create(tenants, "locked")
    tenants.path("damaged").write_bytes(b"not a database" * 500)
    with tenants.open("locked") as conn, relay.transaction(conn):
        worker = start_worker(NOTE).ready()
        assert "restore it from a backup" in until(lambda: failures(worker).get("damaged"))
        create(tenants, "sound")
        until(lambda: completed(tenants, "sound"))
    until(lambda: completed(tenants, "locked"))
    assert start_worker(None, "--until-idle").status() == 1


def test_a_rate_spans_all_databases_and_workers(tmp_path, tenants, start_worker):
    for name in range(6):
        create(tenants, name)
    code = NOTE.replace("concurrency=4", 'concurrency=4, rate="4/h"')
    workers = [start_worker(code).ready(), start_worker(None).ready()]
    until(lambda: sum(completed(tenants, name) for name in range(6)) == 4)
    assert [worker.stop() for worker in workers] == [0, 0]
    assert len((tmp_path / "order").read_text().split()) == 4


def test_a_file_that_is_renamed_while_a_job_runs_keeps_its_commits(tmp_path, tenants, start_worker):
    create(tenants, "old")
    code = """
        @worker.lane("mail")
        def wait(lease):
            Path("began").touch()
            wait_for("go")
    """
    start_worker(code)
    until((tmp_path / "began").exists)
    tenants.send("old", "committed")
    tenants.path("old").rename(moved := tmp_path / "moved.db")
    wal = tenants.folder / "old.db-wal"
    until(lambda: not wal.exists() or not wal.stat().st_size)
    assert len(cli_json("list", "--db", moved)) == 1


def test_a_job_that_is_lost_with_its_deleted_file_advises_no_restart(
    tmp_path, tenants, start_worker
):
    create(tenants, "gone")
    worker = start_worker("""
        @worker.lane("mail")
        def wait(lease):
            open("started", "w").close()
            wait_for("never")
    """)
    until((tmp_path / "started").exists)
    path = tenants.path("gone").resolve()
    path.unlink()
    until(lambda: worker.events("attempt ended"))
    [ended] = worker.events("attempt ended")
    assert (ended["outcome"], ended["cause"]) == ("lost", f"its database failed: {path} is gone")


def test_a_connect_for_one_file_is_refused(tenants, start_worker):
    worker = start_worker("worker = Worker(connect=lambda: sqlite3.connect('app.db'))" + NOTE)
    assert worker.status() == 78
    assert "have it take the path" in worker.log.read_text()


def test_the_commands_take_a_pattern(tenants):
    [job] = create(tenants, "acme")
    tenants.add("zenith", "one", "two")
    tenants.send("acme", "three", message_id="order-17")
    many = "--databases", tenants.pattern
    assert [(e["database"], e["id"]) for e in cli_json("execution", "list", *many)] == [
        ("acme", job.id)
    ]
    assert cli_json("show", "order-17", *many)["database"] == "acme"
    assert cli("show", "2", "--body", *many).stdout == "two"
    assert "choose one with --db" in cli("show", "1", *many, expect=1).stderr
    assert "no database has" in cli("show", "3", *many, expect=1).stderr
    unit = cli("unit", "--worker", "shop.jobs:worker", *many).stdout
    assert "worker shop.jobs:worker --databases" in unit
