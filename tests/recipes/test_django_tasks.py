"""The backend of `django.tasks`, in a project on Django 6."""

import subprocess
from textwrap import dedent

import pytest

from tests.support.docs import code_block
from tests.support.processes import environment
from tests.support.tools import tool

pytestmark = pytest.mark.needs("python-django6")

_SETTINGS = """
from relay.executions import Retry
INSTALLED_APPS = ["relay.django", "django.contrib.contenttypes", "django.contrib.auth"]
options = {"transaction_mode": "IMMEDIATE", "init_command": "PRAGMA journal_mode = WAL"}
DATABASES = {
    "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "app.db", "OPTIONS": options}
}
{tasks}
TASKS["default"]["OPTIONS"]["retry"] = Retry(retries=1, delay=0)
"""

_TASKS = """
import os, sqlite3
from django.contrib.auth.models import Group
from django.tasks import signals, task

@task
def add(name, fail=False):
    Group.objects.create(name=name)
    if fail:
        raise KeyError(name)
    return name

@task(takes_context=True)
async def second_try(context):
    await Group.objects.acreate(name=f"attempt {context.attempt}")
    assert context.attempt == 2
    return {"id": context.task_result.id}

@task
def no_json():
    return object()

@task(queue_name="emails")
def overrun():
    while [*sqlite3.connect("app.db").execute("SELECT sum(running) FROM relay_lanes")] == [(1,)]:
        pass

@task
def stops_its_worker():
    os.kill(os.getpid(), 15)
    overrun.call()

def note(task_result, **_):
    print("finished", task_result.task.name, task_result.status)
    if task_result.status == "FAILED":
        Group.objects.create(name="noted")

signals.task_finished.connect(note)
"""

_PRELUDE = """
import django; django.setup()
from datetime import timedelta
from django.contrib.auth.models import Group
from django.db import transaction
from django.utils import timezone
from work import add, second_try
"""


@pytest.fixture
def python(tmp_path):
    tasks = code_block("docs/django.md", "RelayBackend")
    (tmp_path / "settings.py").write_text(_SETTINGS.replace("{tasks}", tasks))
    (tmp_path / "work.py").write_text(_TASKS)

    def run(*arguments, expect=0):
        done = subprocess.run(
            [tool("python-django6"), *arguments],
            cwd=tmp_path,
            env=environment(DJANGO_SETTINGS_MODULE="settings"),
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == expect, done.stderr
        return done.stdout + done.stderr

    return run


def test_tasks_commit_with_their_transaction_and_run_by_priority(python):
    python("-m", "django", "migrate")
    enqueue = """
    try:
        with transaction.atomic():
            add.enqueue("rolled back")
            1 / 0
    except ZeroDivisionError:
        pass
    later = add.using(run_after=timezone.now() + timedelta(hours=1))
    made = [add.enqueue("low"), add.using(priority=9).enqueue("high"), later.enqueue("later")]
    made += [add.enqueue("bad", fail=True), second_try.enqueue()]
    assert {each.status for each in made} == {"READY"}
    print(*[each.id for each in made])
    """
    ids = python("-c", _PRELUDE + dedent(enqueue)).split()
    python("-m", "django", "relay_worker", "--until-idle")
    check = f"""
    low, high, later, bad = map(add.get_result, {ids[:4]})
    names = list(Group.objects.order_by("id").values_list("name", flat=True))
    assert names == ["high", "low", "noted", "attempt 2"], names
    assert (low.return_value, low.args, high.task.priority) == ("low", ["low"], 9)
    assert low.enqueued_at <= low.started_at == low.last_attempted_at <= low.finished_at
    assert (later.status, later.attempts) == ("READY", 0) and later.task.run_after > timezone.now()
    assert (bad.status, bad.attempts, bad.kwargs) == ("FAILED", 2, {{"fail": True}})
    assert [each.exception_class for each in bad.errors] == [KeyError] * 2
    assert "raise KeyError(name)" in bad.errors[0].traceback
    retried = second_try.get_result({ids[4]!r})
    assert retried.return_value == {{"id": retried.id}} and len(retried.errors) == 1
    from django.tasks.exceptions import TaskResultDoesNotExist
    for unknown in "unknown", "no id":
        try:
            add.get_result(unknown)
            raise AssertionError
        except TaskResultDoesNotExist:
            pass
    """
    python("-c", _PRELUDE + dedent(check))
    assert "among default, emails" in python(
        "-m", "django", "relay_worker", "--queue", "x", expect=1
    )


def test_a_task_that_is_moved_beyond_djangos_priorities_still_runs(python):
    python("-m", "django", "migrate")
    code = """
    from django.db import connection
    from relay import executions, testing
    from relay.django import tasks

    last, first = add.enqueue("last"), add.enqueue("first")
    executions.change_priority(connection, last.id, -1000)
    executions.change_priority(connection, first.id, 1000)
    assert testing.run_jobs(connection, tasks.worker()) == 2
    assert [each.name for each in Group.objects.order_by("id")] == ["first", "last"]
    assert [add.get_result(each.id).task.priority for each in (first, last)] == [100, -100]
    """
    python("-c", _PRELUDE + dedent(code))


def test_a_task_runs_inside_a_test_case(tmp_path, python):
    (tmp_path / "test_work.py").write_text(
        dedent("""
        from django.contrib.auth.models import Group
        from contextlib import suppress
        from django.db import connection, transaction
        from relay.executions import Worker
        from django.test import TestCase
        from relay import testing
        from relay.django import tasks
        from work import add, second_try

        class Tests(TestCase):
            def test_1(self):
                result = add.enqueue("a")
                self.assertEqual(testing.run_jobs(connection, tasks.worker()), 1)
                result.refresh()
                self.assertEqual(result.return_value, Group.objects.get().name)

            def test_2(self):
                second_try.enqueue()
                self.assertRaises(AssertionError, testing.run_jobs, connection, tasks.worker())
                testing.run_jobs(connection, tasks.worker())
                self.assertEqual(Group.objects.get().name, "attempt 2")

            def test_3(self):
                worker = Worker()

                @worker.every("@daily", lane="hooks")
                def hooks(lease, conn):
                    with suppress(KeyError), transaction.atomic():
                        transaction.on_commit(input)
                        raise KeyError
                    transaction.on_commit(print)

                with self.captureOnCommitCallbacks() as waiting:
                    testing.tick(connection, worker, "hooks")
                self.assertEqual(waiting, [print])
        """)
    )
    assert "Ran 3 tests" in python("-m", "django", "test")


def test_the_signal_tells_of_no_success_that_is_not_stored(tmp_path, python):
    with (tmp_path / "settings.py").open("a") as file:
        print('TASKS["default"]["OPTIONS"]["lanes"] = {"emails": {"timeout": 0.2}}', file=file)
    python("-m", "django", "migrate")
    python("-c", f"{_PRELUDE}import work; work.overrun.enqueue()")
    assert "SUCCESSFUL" not in python("-m", "django", "relay_worker", "--until-idle")
    made = python("-c", f"{_PRELUDE}import work; print(work.no_json.enqueue().id)").strip()
    assert "finished no_json FAILED" in python("-m", "django", "relay_worker", "--until-idle")
    python("-c", f"{_PRELUDE}import work; assert work.no_json.get_result({made!r}).attempts == 1")


def test_a_task_that_is_given_back_has_not_finished(tmp_path, python):
    with (tmp_path / "settings.py").open("a") as file:
        print('TASKS["default"]["OPTIONS"]["retry"] = Retry(0)', file=file)
    python("-m", "django", "migrate")
    python("-c", f"{_PRELUDE}import work; work.stops_its_worker.enqueue()")
    said = python("-m", "django", "relay_worker", "--drain-timeout", "0s")
    assert "given_back" in said
    assert "finished" not in said
