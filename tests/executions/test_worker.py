"""The worker helper."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

import relay
from relay import executions
from relay.executions import Retry
from tests.executions.helpers import count, history, names, script, state
from tests.support.waiting import until


@pytest.fixture
def job(conn):
    conn.execute("CREATE TABLE effects (n)")
    executions.create(conn, "emails", b"in", execution_id="job", retry=Retry.fixed(0, retries=1))


@contextmanager
def working(db, handler, busy_timeout=30, trace=None, **options):
    """A worker in a thread, which must stop when told to."""
    stop = threading.Event()
    conn = relay.connect(db, synchronous="OFF", busy_timeout=busy_timeout)
    if trace is not None:
        conn.exec_trace = lambda _cursor, sql, _values: trace.append(sql) or True
    with closing(conn), ThreadPoolExecutor(1) as pool:
        running = pool.submit(executions.work, conn, "emails", handler, stop=stop, **options)
        try:
            yield
        finally:
            stop.set()
        running.result()


def work(conn, handler):
    return executions.work(conn, "emails", handler, until_idle=True)


def test_what_the_handler_returns_is_the_result(conn, job):
    assert work(conn, lambda lease: lease.payload + b" and out") == 1
    assert executions.get(conn, "job").result == b"in and out"


def test_what_the_handler_raises_fails_the_attempt(conn, job, caplog):
    assert work(conn, lambda lease: {}["missing"]) == 2
    found = executions.get(conn, "job")
    assert (found.state, found.last_failure) == ("failed", "KeyError: 'missing'")
    assert "Traceback" in caplog.text


def test_a_result_that_cannot_be_stored_fails_for_good(conn, job):
    assert work(conn, lambda lease: object()) == 1
    assert "result cannot be encoded" in executions.get(conn, "job").last_failure


def test_an_interrupt_frees_the_execution_and_ends_the_worker(conn, job):
    def interrupted(lease):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        work(conn, interrupted)
    assert (state(conn), executions.get(conn, "job").attempt) == ("waiting", 1)


def test_a_handler_may_suspend_and_complete_by_itself(conn, job, caplog):
    def handler(lease):
        if lease.signal is None:
            executions.suspend(conn, lease, "gate")
        else:
            executions.complete(conn, lease, lease.signal.payload)

    assert (work(conn, handler), state(conn)) == (1, "suspended")
    executions.signal(conn, "job", "gate", "go")
    assert (work(conn, handler), executions.get(conn, "job").result) == (1, b"go")
    assert not caplog.records


def test_uncommitted_writes_share_the_fate_of_the_attempt(conn, job):
    def handler(lease):
        conn.execute("BEGIN; INSERT INTO effects VALUES (?)", (lease.attempt,))
        return 1 / lease.attempt

    work(conn, handler)
    assert not conn.in_transaction
    assert (state(conn), conn.execute("SELECT n FROM effects").fetchall()) == ("completed", [(1,)])


def test_uncommitted_writes_are_dropped_with_a_lost_lease(conn, job, caplog):
    def handler(lease):
        executions.cancel(conn, "job")
        conn.execute("BEGIN; INSERT INTO effects VALUES (1)")

    work(conn, handler)
    assert (state(conn), count(conn, "effects")) == ("cancelled", 0)
    assert "is now cancelled" in caplog.text


def test_a_stale_snapshot_left_open_fails_the_attempt_and_not_the_worker(db, conn, job):
    def handler(lease):
        if lease.attempt == 0:
            conn.execute("BEGIN; SELECT * FROM effects").fetchall()
            with closing(relay.connect(db)) as other:
                other.execute("INSERT INTO effects VALUES (1)")

    assert (work(conn, handler), state(conn)) == (2, "completed")


def test_the_lease_is_renewed_while_the_handler_runs(db, conn, clock, job):
    def outlast_the_first_lease(lease):
        # This runs in the worker's thread, while the test's own thread is using `conn`.
        with closing(relay.connect(db)) as own:
            while clock.ms <= lease.expires_at_ms:
                clock.advance(0.04)
                until(lambda: history(own)[-1].occurred_at_ms == clock.ms)

    with working(db, outlast_the_first_lease, ttl=0.1):
        until(lambda: state(conn) == "completed")
    assert "lease.expired" not in names(conn)
    assert names(conn).count("lease.renewed") >= 3


def test_an_idle_worker_takes_no_write_lock_and_wakes_for_a_commit_and_a_backoff(db, conn):
    trace = []
    with working(db, lambda lease: 1 / lease.attempt, trace=trace):
        until(lambda: trace.count("BEGIN") > 3)
        assert trace.count("BEGIN IMMEDIATE") == 1
        executions.create(conn, "emails", execution_id="job", retry=Retry.fixed(0.2))
        until(lambda: state(conn) == "completed")


def test_a_worker_outlasts_an_application_that_holds_the_write_lock(db, conn, job):
    trace = []
    conn.execute("BEGIN IMMEDIATE")
    with working(db, lambda lease: None, busy_timeout=0.001, trace=trace):
        until(lambda: trace.count("BEGIN IMMEDIATE") > 2)
        conn.execute("COMMIT")
        until(lambda: state(conn) == "completed")


def test_a_claim_in_another_process_waits_for_work(db, conn):
    code = """
        print(executions.claim(conn, "emails", timeout=0.02), flush=True)
        print(executions.claim(conn, "emails", timeout=None).execution_id)
    """
    with script(code, db) as claimant:
        assert claimant.stdout.readline() == "None\n"
        executions.create(conn, "emails", execution_id="job")
        assert claimant.stdout.readline() == "job\n"


def test_a_worker_refuses_a_coroutine_and_a_database_in_memory(conn):
    async def handler(lease):
        return lease

    with pytest.raises(relay.InvalidArgument, match="plain function"):
        work(conn, handler)
    with pytest.raises(relay.InvalidArgument, match="database file"):
        work(relay.connect(":memory:"), print)
