"""Telling a stream that syncs each message from a machine that is only busy."""

from relay.broker.batching import SMALLEST_BATCH
from relay.broker.speed import Speed
from tests.fleet.helpers import await_count, in_process
from tests.support import outbox
from tests.support.tenants import Tenants


def test_run_of_slow_answers_makes_a_stream_slow():
    speed = Speed()
    speed.observe(128, 256, 0.03)
    speed.observe(128, 256, 0.03)
    assert not speed.is_slow
    assert speed.is_being_timed()
    speed.observe(8, 256, 0.03)
    assert speed.is_slow
    assert not speed.is_being_timed()


def test_one_quick_answer_outweighs_any_slow_single_rows():
    speed = Speed()
    for _ in range(3):
        speed.observe(128, 256, 0.05)
    speed.observe(128, 256, 0.002)
    for _ in range(10):
        speed.observe(128, 256, 0.05)
    assert not speed.is_slow
    assert not speed.is_being_timed()


def test_slow_batch_has_a_quick_stream_timed_again():
    speed = Speed()
    speed.observe(128, 256, 0.002)
    speed.observe(1000, 256, 0.3, is_batch=True)
    assert speed.is_being_timed()


def test_large_messages_may_take_longer():
    speed = Speed()
    for _ in range(5):
        speed.observe(32, 65536, 0.01)
    assert not speed.is_slow


def test_slow_batch_overrules_a_lone_quick_answer():
    speed = Speed()
    speed.observe(1, 256, 0.00005)
    assert not speed.is_being_timed()
    speed.observe(200, 256, 0.04, is_batch=True)
    assert speed.is_slow


def test_a_wait_that_the_loops_own_work_explains_proves_nothing():
    speed = Speed()
    for _ in range(5):
        speed.observe(200, 256, 0.05, own_s=0.045, is_batch=True)
    assert speed.is_being_timed()
    for _ in range(5):
        speed.observe(200, 256, 0.05, own_s=0.005, is_batch=True)
    assert speed.is_slow


def test_batches_stay_small_until_the_stream_is_known_to_be_quick(
    tmp_path, new_server, new_client, monkeypatch
):
    monkeypatch.setattr(Speed, "observe", lambda *_, **__: None)
    tenants = Tenants(tmp_path / "tenants")
    tenants.add("a")
    with tenants.open("a") as conn:
        outbox.fill(conn, 5000, keys=1)
    in_process(tenants, new_server, lambda: await_count(new_client, 5000))
    with tenants.open("a") as conn:
        sizes = conn.execute("SELECT count(*) FROM relay_outbox WHERE batch_seq GROUP BY batch_seq")
        assert max(sizes) == (SMALLEST_BATCH,)
