import pytest

from relay import clock as wall_clock
from relay import executions
from tests.executions.helpers import Clock, WorkerProcess


@pytest.fixture
def clock(monkeypatch):
    """Wall time that moves only when the test moves it."""
    fake = Clock()
    monkeypatch.setattr(wall_clock, "now_ms", fake.now_ms)
    return fake


@pytest.fixture
def lease(conn):
    """The lease on a running execution "job", in the lane "emails"."""
    executions.create(conn, "emails", b"payload", execution_id="job")
    return executions.claim(conn, "emails", worker="w1")


@pytest.fixture
def start_worker(tmp_path, db, cleanup):
    """Starts `relay worker` on a module with this code. Its log is shown if the test fails."""

    def start(code, *flags):
        worker = WorkerProcess(tmp_path, code, "--db", db, *flags)
        cleanup.callback(lambda: print(worker.log.read_text()[-8000:]))
        return cleanup.enter_context(worker)

    return start
