"""What the tests of executions and frames share."""

import subprocess
import sys
import textwrap
from contextlib import contextmanager

from relay import executions
from relay.clock import from_ms
from relay.executions.status import lanes_of
from tests.support.processes import Daemon, environment
from tests.support.waiting import until


def counts(conn):
    return {lane.name: lane.counts for lane in lanes_of(conn)}


class Clock:
    def __init__(self):
        self.ms = 1_800_000_000_000

    def now_ms(self):
        return self.ms

    def advance(self, seconds):
        self.ms += round(seconds * 1000)

    def after(self, seconds):
        return from_ms(self.ms + round(seconds * 1000))


def history(conn, execution_id="job"):
    return executions.events(conn, execution_id=execution_id, limit=10_000).events


def names(conn, execution_id="job"):
    return [event.name for event in history(conn, execution_id)]


def state(conn, execution_id="job"):
    return executions.get(conn, execution_id).state


def sweep(conn):
    """Any claim ends what has run out, also one that finds nothing."""
    assert executions.claim(conn, "unused") is None


def count(conn, table):
    return conn.execute(f"SELECT count(*) FROM {table}").fetchall()[0][0]


def dump(conn):
    """Every row of every table."""
    tables = conn.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
    return {name: conn.execute(f"SELECT * FROM {name}").fetchall() for (name,) in tables}


def steps(conn, call):
    """How many instructions SQLite runs for the call: a cost that no other process disturbs."""
    ticks = []
    conn.set_progress_handler(lambda: ticks.append(None) or False, 1)
    try:
        call()
    finally:
        conn.set_progress_handler(None)
    return len(ticks)


def start_script(code, db, *arguments, **options):
    """Start Python on code that has `conn` open on the database."""
    prelude = (
        "import sys, relay\n"
        "from relay import executions, frames\n"
        "conn = relay.connect(sys.argv[1], synchronous='OFF')\n"
    )
    command = [sys.executable, "-c", prelude + textwrap.dedent(code), db, *map(str, arguments)]
    return subprocess.Popen(command, env=environment(), text=True, **options)


@contextmanager
def script(code, db, *arguments):
    """The same, with its output on a pipe, and killed at the end of the block."""
    with start_script(code, db, *arguments, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


#: By library, a line that makes a worker with its connections, and how a handler runs SQL.
CONNECTS = {
    "sqlite3": ("", "conn.execute"),
    "apsw": ("worker = Worker(connect=relay.connect)", "conn.execute"),
    "sqlalchemy": (
        "import sqlalchemy.orm as orm, sqlalchemy as sa;"
        "worker = Worker(connect=orm.sessionmaker(sa.create_engine('sqlite:///app.db')))",
        "conn.connection().exec_driver_sql",
    ),
    "django": (
        "from django.conf import settings; from django import db;"
        "settings.configure(DATABASES={'default':"
        " {'ENGINE': 'django.db.backends.sqlite3', 'NAME': 'app.db'}});"
        "worker = Worker(connect=lambda: db.connection)",
        "conn.cursor().execute",
    ),
}

ASYNC_SESSIONS = (
    "import sqlalchemy as sa, sqlalchemy.orm as orm, sqlalchemy.ext.asyncio as sa_async;"
    "engine = sa_async.create_async_engine('sqlite+aiosqlite:///app.db');"
    "worker = Worker(connect=sa_async.async_sessionmaker(engine))"
)

_WORKER_PRELUDE = """
import asyncio, os, sqlite3, time
from pathlib import Path
import relay
from relay import executions, frames
from relay.executions import Worker

worker = Worker()

def wait_for(name):
    while not Path(name).exists():
        time.sleep(0.005)
"""


class WorkerProcess(Daemon):
    """`relay worker`, in the folder, on a module that has `worker`, `wait_for` and this code."""

    def __init__(self, folder, code, *arguments):
        if code is not None:
            (folder / "jobs.py").write_text(_WORKER_PRELUDE + textwrap.dedent(code))
        super().__init__(folder, "jobs:worker", *arguments, cwd=folder)
        self._arguments[0] = "worker"

    def ready(self):
        until(lambda: self._is_alive() and self.events("started"))
        return self

    def status(self):
        return self.process.wait(60)

    def outcomes(self):
        """Of the attempts that did not go well, which are all that it logs by default."""
        return [event["outcome"] for event in self.events("attempt ended")]
