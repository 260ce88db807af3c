"""The figures behind the page."""

import asyncio
from types import SimpleNamespace

import apsw
import pytest

from relay.channels.status import LagTrend
from relay.clock import now_ms
from relay.counters import LATENCY_BUCKETS_S, Counters, Histogram
from relay.jobs import Signal
from relay.logs import Alarm
from relay.outbox.own import OwnTable
from relay.outbox.totals import QUICK_ROWS
from relay.pipeline.schedule import Policy
from relay.pipeline.state import SourceState
from relay.status.history import History, quantile
from relay.status.model import IDLE
from relay.status.reading import StatusReader
from relay.status.stuck import MOST_ROWS, count_held, find_stuck
from tests.support import outbox


def stuck(conn, holds=True):
    found = find_stuck(conn, OwnTable(), now_ms(), dead_holds_key=holds).rows
    return [(s.row["id"], s.held, s.first_held and s.first_held["id"]) for s in found]


def test_a_dead_row_holds_the_later_due_rows_of_its_key(conn):
    outbox.insert(conn, key="key-0")
    dead = outbox.insert(conn, key="key-0", status="dead")
    outbox.insert(conn, key="key-0", deliver_at_ms=now_ms() + 10**7)
    outbox.fill(conn, 100_000, keys=2)
    assert stuck(conn) == [(dead, 50_000, 4)]
    assert stuck(conn, holds=False) == [(dead, 0, None)]


def test_a_failing_row_holds_its_key_and_its_subject(conn):
    failing = outbox.insert(conn, "refunds.made", key=7, attempts=1)
    outbox.insert(conn, "orders.created", key="7")
    outbox.insert(conn, "refunds.made")
    outbox.insert(conn, "orders.created")
    assert stuck(conn) == [(failing, 2, 2)]


def test_a_held_row_that_an_outage_was_charged_to_is_held_and_not_failing(conn):
    dead = outbox.insert(conn, key="order-1", status="dead")
    charged = outbox.insert(conn, key="order-1", attempts=9, last_error="cannot connect")
    outbox.insert(conn, key="order-2")
    assert stuck(conn) == [(dead, 1, charged)]


def test_an_empty_key_holds_nothing_and_only_the_oldest_rows_are_listed(conn):
    for _ in range(MOST_ROWS + 5):
        outbox.insert(conn, key="", status="dead")
    outbox.insert(conn, key="")
    assert stuck(conn) == [(id_, 0, None) for id_ in range(1, MOST_ROWS + 1)]


@pytest.mark.parametrize("at_once", [1, 7, 1000])
def test_rows_are_counted_behind_every_dead_row_and_once_each(conn, monkeypatch, at_once):
    monkeypatch.setattr("relay.status.stuck.KEYS_AT_ONCE", at_once)
    outbox.insert(conn, key="key-0")
    for number in [0, *range(3 * MOST_ROWS)]:
        outbox.insert(conn, key=f"key-{number}", status="dead")
    outbox.insert(conn, key="key-0", deliver_at_ms=now_ms() + 10**7)
    outbox.fill(conn, 8 * MOST_ROWS, keys=4 * MOST_ROWS)
    assert count_held(conn, OwnTable(), now_ms()) == 6 * MOST_ROWS


@pytest.mark.parametrize("typical_ms", [3, 40, 1100, 31_000, 400_000, 90_000_000])
def test_latencies_are_within_an_eighth_of_the_real_ones(typical_ms):
    values = sorted(round(typical_ms * (1 + n / 2000)) / 1000 for n in range(1000))
    latency = Counters().latency.plus(values)
    for share, real_s in ((0.5, values[499]), (0.99, values[989])):
        assert real_s <= quantile(share, latency.bounds, latency.counts) <= real_s * 1.125
    assert latency.merged(LATENCY_BUCKETS_S) == Histogram.of(*LATENCY_BUCKETS_S).plus(values)
    assert quantile(0.5, latency.bounds, Counters().latency.counts) is None


@pytest.mark.parametrize(
    ("lag_at", "behind"),
    [
        (lambda second: 1 + second, True),
        (lambda second: 7, True),
        (lambda second: 100 + 10 * second - 25 * (second % 3), True),
        (lambda second: 1000 - second, False),
        (lambda second: 5 + second % 4, False),
        (lambda second: second % 20, False),
    ],
)
def test_a_channel_is_behind_once_its_lag_has_not_fallen_for_long(lag_at, behind):
    trend = LagTrend()
    found = [list(trend.behind(s, {"a": lag_at(s)})) for s in range(90)]
    assert found == [[]] * 30 + [["a"] * behind] * 60


def test_the_plots_widen_to_ten_minutes_and_show_each_intervals_own_figures():
    counters, history = Counters(), History()
    windows = set()
    for second in range(1001):
        late = second > 900
        counters.events["published"] += 50 if late else 10
        counters.latency = counters.latency.plus([0.4 if late else 0.004])
        history.sample(second, counters, pending=999 if second == 555 else 1)
        if second % 50 == 0:
            windows.add(history.intervals()[0])
    points = history.intervals()[1]
    assert windows == {60, 120, 300, 600}
    assert [point.published_per_s for point in points] == [10] * 50 + [50] * 10
    assert [point.end_s for point in points if point.most_pending == 999] == [560]
    assert points[0].p99_s <= 0.005
    assert 0.25 < points[-1].median_s <= 0.5


@pytest.mark.parametrize(
    ("dead", "committing", "watched", "searches"),
    [(0, True, True, 0), (1, False, True, 1), (1, True, False, 3), (1, True, True, 75)],
)
def test_searches_take_a_small_share_of_the_time(dead, committing, watched, searches, monkeypatch):
    """Five minutes on a clock of the test's own, where a search takes a tenth of a second."""
    clock = SimpleNamespace(now_s=0.0, searches=0)

    async def read(reading):
        is_search = reading == reader._find_stuck
        clock.searches += is_search
        clock.now_s += 0.1 * is_search
        return IDLE.stuck if is_search else IDLE

    database = SimpleNamespace(read=read, commits=Signal(), cannot_write=Alarm(""))
    context = SimpleNamespace(database=database, sources=[], policy=Policy())
    supervisor = SimpleNamespace(
        source=OwnTable(),
        state=SourceState(pending=QUICK_ROWS + 1, dead=dead),
        recorder=SimpleNamespace(failed_at_s=-1000),
    )
    reader = StatusReader(context, [supervisor], [], SimpleNamespace(is_watching=watched))

    async def five_minutes():
        while clock.now_s <= 300:
            for job in reader.jobs():
                await job.work()
            clock.now_s += 1
            database.commits.count += 1000 * committing

    monkeypatch.setattr("relay.status.reading.time", SimpleNamespace(monotonic=lambda: clock.now_s))
    asyncio.run(five_minutes())
    assert clock.searches == pytest.approx(searches, rel=0.05)


def test_counting_the_rows_behind_a_failing_one_takes_no_memory_for_each(conn):
    outbox.fill(conn, 200_000)
    conn.execute("UPDATE relay_outbox SET attempts = 1 WHERE id = 1")
    conn.pragma("temp_store", "MEMORY")
    apsw.memory_high_water(reset=True)
    before = apsw.memory_used()
    assert stuck(conn) == [(1, 199_999, 2)]
    assert 0 < apsw.memory_high_water() - before < 4 * 2**20
