"""What a handler writes through its `conn` commits with the completion, or not at all."""

import pytest

import relay
from relay import executions, frames
from relay.executions import Retry
from tests.executions.helpers import ASYNC_SESSIONS, CONNECTS, count, state
from tests.support.waiting import until

every_library = pytest.mark.parametrize("library", CONNECTS)


@pytest.fixture
def create(conn):
    conn.execute("CREATE TABLE effects (n UNIQUE ON CONFLICT ROLLBACK)")

    def create(payload=0, retries=0, lane="lane", **options):
        return executions.create(conn, lane, payload, retry=Retry(retries, 0), **options).id

    return create


@pytest.fixture
def start(start_worker):
    """The code has `run(conn, sql)`."""

    def start(library, code, *flags):
        set_up, execute = CONNECTS[library]
        lines = f"\n        {set_up}\n        run = lambda conn, sql: {execute}(sql)\n"
        return start_worker(lines + code, *flags)

    return start


def effects(conn):
    return [n for (n,) in conn.execute("SELECT n FROM effects ORDER BY n")]


def failures(worker):
    assert worker.status() == 0
    return [event.get("cause") for event in worker.events("attempt ended")]


@every_library
def test_a_retry_repeats_no_write_whichever_comes_first(conn, create, start, library):
    for first in range(7):
        create(first, retries=1)
    code = """
        def in_a_block(conn, n):
            with relay.transaction(conn):
                run(conn, f"INSERT INTO effects VALUES ('block {n}')")

        def and_commit(conn, n):
            run(conn, f"/* a comment */ insert into effects VALUES ('commit {n}')")
            run(conn, "COMMIT")

        WRITES = [
            lambda conn, n: executions.create(conn, "shipping"),
            lambda conn, n: relay.enqueue(conn, "orders.packed", n),
            lambda conn, n: run(conn, f"CREATE TABLE made_{n} (n)"),
            lambda conn, n: run(conn, f"WITH t AS (SELECT 1) INSERT INTO effects VALUES ({n})"),
            lambda conn, n: run(conn, "PRAGMA user_version = %d" % (version(conn) + 1)),
            in_a_block,
            and_commit,
        ]
        version = lambda conn: run(conn, "PRAGMA user_version").fetchall()[0][0]

        @worker.lane("lane")
        def handle(lease, conn):
            n = int(lease.payload)
            for write in WRITES[n:] + WRITES[:n]:
                write(conn, n)
            assert lease.attempt
    """
    assert failures(start(library, code, "--until-idle")) == ["AssertionError"] * 7
    assert len(executions.find(conn, lane="shipping")) == conn.pragma("user_version") == 7
    assert count(conn, "relay_outbox WHERE subject = 'orders.packed'") == 7
    assert (count(conn, "effects"), count(conn, "sqlite_master WHERE name GLOB 'made_*'")) == (
        21,
        7,
    )


@every_library
def test_sql_that_starts_with_a_byte_order_mark_waits_for_the_completion(
    conn, create, start, library
):
    create()
    code = """
        @worker.lane("lane")
        def handle(lease, conn):
            for sql in "INSERT INTO effects VALUES (1)", "COMMIT":
                run(conn, chr(0xFEFF) + sql)
            raise KeyError
    """
    assert (failures(start(library, code, "--until-idle")), effects(conn)) == (["KeyError"], [])


def test_apsws_blobs_and_pragmas_never_commit_alone(conn, create, start):
    conn.execute("CREATE TABLE files (data); INSERT INTO files VALUES (x'00')")
    for case in range(5):
        create(case)
    code = """
        def overwrite(conn):
            with conn.blob_open("main", "files", "data", 1, True) as blob:
                blob.write(b"x")

        def in_a_block(conn):
            with relay.transaction(conn):
                overwrite(conn)
                conn.pragma("user_version", 7)

        CASES = [
            overwrite,
            lambda conn: conn.pragma("user_version", 7),
            in_a_block,
            lambda conn: conn.pragma("optimize", 0x10002),
            lambda conn: run(conn, "VACUUM"),
        ]

        @worker.lane("lane")
        def handle(lease, conn):
            CASES[int(lease.payload)](conn)
            raise KeyError
    """
    causes = failures(start("apsw", code, "--until-idle"))
    assert "commit apart" in causes[0]
    assert causes[1:] == ["KeyError"] * 4
    assert (conn.execute("SELECT data FROM files").get, conn.pragma("user_version")) == (b"\0", 0)


@every_library
def test_a_handlers_own_completion_commits_with_its_writes(conn, create, start, library):
    ids = [create(n) for n in range(6)]
    code = """
        @worker.lane("lane", concurrency=3)
        def handle(lease, conn):
            with relay.transaction(conn):
                run(conn, f"INSERT INTO effects VALUES ({int(lease.payload)})")
                executions.complete(conn, lease, "mine")
                assert int(lease.payload) % 2
    """
    worker = start(library, code, "--until-idle")
    assert worker.status() == 0
    assert [state(conn, id_) for id_ in ids] == ["failed", "completed"] * 3
    assert (effects(conn), executions.get(conn, ids[1]).result) == ([1, 3, 5], b"mine")
    [stopped] = worker.events("stopped")
    assert (stopped["completed"], stopped["failed"]) == (3, 3)


@every_library
def test_reads_and_frames_take_no_lock_and_leave_no_snapshot(
    tmp_path, conn, create, start, library
):
    job = create()
    start(
        library,
        """
        @worker.lane("lane")
        def handle(lease, conn):
            run(conn, "WITH t AS (SELECT replace('delete', 'a', 'b')) SELECT * FROM t").fetchall()
            executions.progress(conn, lease, 50)
            run(conn, "SELECT * FROM effects").fetchall()
            frames.append(conn, lease, "seen at once")
            wait_for("go")
            run(conn, "INSERT INTO effects SELECT max(n) + 1 FROM effects")
        """,
    )
    until(lambda: frames.read(conn, job, 0))
    conn.execute("INSERT INTO effects VALUES (1)")
    (tmp_path / "go").touch()
    assert (executions.wait(conn, job, timeout=60).attempt, effects(conn)) == (0, [1, 2])


@every_library
def test_a_block_that_fails_undoes_only_itself_and_a_lost_transaction_fails_all(
    conn, create, start, library
):
    kept, lost = create(0), create(1)
    code = """
        from contextlib import suppress

        @worker.lane("lane")
        def handle(lease, conn):
            n = int(lease.payload) * 10
            for each in (n, n + 1, n + 2):
                with suppress(ZeroDivisionError), relay.transaction(conn):
                    run(conn, f"INSERT INTO effects VALUES ({each})")
                    1 / (each % 2 - 1)
            if n:
                with suppress(Exception):
                    run(conn, "INSERT INTO effects VALUES (0)")
                with suppress(Exception):
                    run(conn, "INSERT INTO effects VALUES (99)")
    """
    assert len(failures(start(library, code, "--until-idle"))) == 1
    assert (state(conn, kept), state(conn, lost), effects(conn)) == ("completed", "failed", [0, 2])


@every_library
def test_a_timeout_interrupts_an_endless_write_and_frees_the_lock(conn, create, start, library):
    endless, idle, after = create(0), create(1), create(2, lane="next")
    code = """
        @worker.lane("lane", timeout=0.5)
        def handle(lease, conn):
            run(conn, f"INSERT INTO effects VALUES ({int(lease.payload)})")
            if int(lease.payload):
                wait_for("never")
            run(conn, "WITH RECURSIVE t(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM t)"
                " INSERT INTO effects SELECT max(n) FROM t")

        worker.lane("next")(lambda lease, conn: run(conn, "INSERT INTO effects VALUES (7)") and 0)
    """
    worker = start(library, code)
    assert executions.wait(conn, after, timeout=60).state == "completed"
    until(lambda: state(conn, endless) == state(conn, idle) == "failed")
    until(lambda: worker.metric("relay_worker_abandoned") == 1)
    assert (effects(conn), worker.outcomes()) == ([7], ["timed_out"] * 2)


def test_sqlite3s_own_ways_to_commit_wait_for_the_completion(conn, create, start):
    create(retries=1)
    code = """
        from contextlib import closing, suppress

        @worker.lane("lane")
        def handle(lease, conn):
            conn.execute("BEGIN IMMEDIATE")
            conn.cursor().executemany("INSERT INTO effects VALUES (?)", [(1,), (2,)])
            conn.commit()
            with suppress(KeyError), conn:
                conn.execute("INSERT INTO effects VALUES ('undone')")
                raise KeyError
            conn.executescript("BEGIN; INSERT INTO effects VALUES (3); COMMIT; -- done;")
            conn.isolation_level = None
            conn.row_factory = sqlite3.Row
            with closing(conn), conn:
                conn.execute("SELECT 1").connection.execute("INSERT INTO effects VALUES (';')")
            assert conn.execute("SELECT count(*) AS n FROM effects").fetchone()["n"] == 4
            1 / lease.attempt
    """
    assert failures(start("sqlite3", code, "--until-idle")) == [
        "ZeroDivisionError: division by zero"
    ]
    assert effects(conn) == [1, 2, 3, ";"]


def test_djangos_orm_and_its_commit_hooks_wait_for_the_completion(tmp_path, conn, create, start):
    create(retries=1)
    code = """
        from contextlib import suppress
        import django
        django.setup()
        from django.db import models, transaction

        class Effect(models.Model):
            rowid = models.AutoField(primary_key=True)
            n = models.IntegerField()

            class Meta:
                app_label, db_table = "shop", "effects"

        @worker.lane("lane")
        def handle(lease, conn):
            db.close_old_connections()
            Effect.objects.create(n=1)
            db.connection.close()
            with suppress(db.IntegrityError):
                Effect.objects.create(rowid=Effect.objects.get().rowid, n=3)
            with suppress(KeyError), transaction.atomic(savepoint=False):
                Effect.objects.create(n=9)
                transaction.on_commit(Path("hook undone").touch)
                raise KeyError
            with transaction.atomic():
                Effect.objects.get_or_create(n=2)
                transaction.on_commit(Path(f"hook {lease.attempt}").touch)
            assert lease.attempt and not Path("hook 1").exists()
    """
    assert failures(start("django", code, "--until-idle")) == ["AssertionError"]
    assert (effects(conn), [path.name for path in tmp_path.glob("hook*")]) == ([1, 2], ["hook 1"])


MODEL = """
        class Base(orm.DeclarativeBase):
            pass

        class Effect(Base):
            __tablename__ = "effects"
            n = orm.mapped_column(sa.Integer, primary_key=True)
"""


def test_a_sessions_commits_wait_for_the_completion(conn, create, start):
    create(retries=1)
    code = """
        @worker.lane("lane")
        def handle(lease, session):
            with session.begin():
                session.add(Effect(n=1))
            session.add(Effect(n=2))
            session.commit()
            session.add(Effect(n=9))
            session.flush()
            session.rollback()
            session.add(Effect(n=3))
            assert lease.attempt
    """
    assert failures(start("sqlalchemy", MODEL + code, "--until-idle")) == ["AssertionError"]
    assert effects(conn) == [1, 2, 3]


def test_async_sessions_commit_with_their_steps_and_completions(conn, create, start_worker):
    ids = [create(n * 10, retries=1) for n in range(20)]
    stuck = create(lane="stuck")
    code = """
        from relay import aio

        @worker.lane("lane", concurrency=20)
        async def handle(lease, session):
            async def charge():
                session.add(Effect(n=n))
                return lease.attempt

            n = int(lease.payload)
            assert await lease.step("charge", charge) == 0
            await aio.run_sync(session, executions.create, "shipping")
            session.add(Effect(n=n + 1))
            await session.commit()
            session.add(Effect(n=n + 2))
            1 / lease.attempt

        @worker.lane("stuck", timeout=0.3)
        async def stuck(lease, session):
            await session.execute(sa.text(
                "WITH RECURSIVE t(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM t)"
                " INSERT INTO effects SELECT max(n) FROM t"))
    """
    worker = start_worker(f"\n        {ASYNC_SESSIONS}{MODEL}{code}", "--until-idle")
    assert len(failures(worker)) == 21
    assert {state(conn, id_) for id_ in ids} == {"completed"}
    assert effects(conn) == [n * 10 + each for n in range(20) for each in range(3)]
    assert (len(executions.find(conn, lane="shipping")), state(conn, stuck)) == (20, "failed")


def test_handlers_that_open_the_file_with_another_library_lose_nothing(conn, create, start_worker):
    ids = [create(n) for n in range(3)]
    code = """
        @worker.lane("lane", concurrency=3)
        def handle(lease):
            own = relay.connect("app.db")
            with relay.transaction(own):
                relay.enqueue(own, "orders.packed", lease.payload)
            own.close()
    """
    causes = failures(start_worker(code, "--until-idle"))
    assert len(causes) == 3
    assert all("another SQLite library" in cause for cause in causes)
    assert {state(conn, id_) for id_ in ids} == {"failed"}


def test_a_thousand_handlers_with_connections_fit_in_1024_descriptors(conn, create, start_worker):
    with relay.transaction(conn):
        for n in range(1000):
            create(n)
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))

        @worker.lane("lane", concurrency=1000)
        async def handle(lease, conn):
            conn.execute("SELECT count(*) FROM effects").fetchall()
            await asyncio.sleep(0.05)
    """
    worker = start_worker(code, "--until-idle")
    assert failures(worker) == []
    assert count(conn, "relay_executions WHERE state = 'completed'") == 1000
    assert worker.events("concurrency is limited")[0]["to"] == 170


@pytest.mark.parametrize("lacking", ["descriptors", "a connection", "the lock", "a thread"])
def test_what_the_worker_lacks_costs_no_retry(tmp_path, conn, create, start_worker, lacking):
    job, busy = create(), create(lane="busy")
    code = f"""
        import threading
        lacks = lambda what: what == {lacking!r} and not Path("go").exists()
        in_handler = lambda: threading.current_thread().name == "relay-handler"

        def connect(path):
            if lacks("a connection") and in_handler():
                path = "/nowhere/app.db"
            return sqlite3.connect(path, timeout=0, check_same_thread=False)

        def start(thread, start=threading.Thread.start):
            if lacks("a thread") and thread.name == "relay-handler":
                raise RuntimeError("can't start new thread")
            start(thread)

        threading.Thread.start, worker = start, Worker(connect=connect)

        @worker.lane("busy")
        async def busy(lease):
            while not Path("go").exists():
                await asyncio.sleep(0.01)

        @worker.lane("lane")
        def handle(lease, conn):
            if lacks("descriptors"):
                time.sleep(0.01)
                raise OSError(24, "Too many open files")
            other = sqlite3.connect("app.db")
            other.execute("BEGIN IMMEDIATE" if lacks("the lock") else "SELECT 1")
            try:
                conn.execute("INSERT INTO effects VALUES (1)")
            finally:
                other.close()
    """
    worker = start_worker(code)
    until(worker.outcomes)
    (tmp_path / "go").touch()
    assert {executions.wait(conn, id_, timeout=60).state for id_ in (job, busy)} == {"completed"}
    assert (effects(conn), set(worker.outcomes())) == ([1], {"given_back"})


@every_library
def test_a_handlers_own_ending_keeps_no_write_that_would_be_lost_or_repeated(
    conn, create, start, library
):
    ids = [create(n, retries=1) for n in range(5)]
    code = """
        @worker.lane("lane")
        def handle(lease, conn):
            n, is_first = int(lease.payload), lease.attempt == 0
            write = lambda: run(conn, f"INSERT INTO effects VALUES ('{n} {lease.attempt}')")
            fail = lambda: is_first and executions.fail(conn, lease, "declined")
            raise_once = lambda: 1 / lease.attempt
            for act in [
                (write, fail),
                (fail, write),
                (lambda: executions.complete(conn, lease), write, raise_once),
                (lambda: executions.suspend(conn, lease, "gate"), write, raise_once),
                (write, lambda: executions.fail(conn, lease, "declined", permanent=True)),
            ][n]:
                act()
    """
    causes = failures(start(library, code, "--until-idle"))
    assert sum("called fail (declined)" in (cause or "") for cause in causes) == 2
    assert effects(conn) == ["0 1", "1 1", "2 1", "3 1", "4 0"]
    assert [state(conn, id_) for id_ in ids] == ["completed"] * 3 + ["suspended", "failed"]


@every_library
def test_a_write_among_a_querys_rows_is_not_given_back_for_ever(
    tmp_path, conn, create, start, library
):
    conn.execute("CREATE TABLE carts (n); INSERT INTO carts VALUES (1), (2), (3), (4), (5)")
    job = create()
    code = """
        @worker.lane("lane")
        def handle(lease, conn):
            carts = run(conn, "SELECT n FROM carts")
            found = [next(carts)]
            Path("reading").touch()
            wait_for("go")
            run(conn, "INSERT INTO effects VALUES (1)")
            found += [carts.fetchone(), *carts.fetchmany(1), next(carts), *carts.fetchall()]
            return [n for (n,) in found]
    """
    start(library, code)
    until((tmp_path / "reading").exists)
    conn.execute("INSERT INTO effects VALUES (0)")
    (tmp_path / "go").touch()
    ended = executions.wait(conn, job, timeout=60)
    if library == "apsw":
        assert "call fetchall() on the query first" in ended.last_failure
    else:
        assert (ended.attempt, ended.result, effects(conn)) == (0, b"[1,2,3,4,5]", [0, 1])
