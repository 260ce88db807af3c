"""Appending, reading, tailing and trimming frames."""

import json
import math
from functools import partial

import pytest

import relay
from relay import executions, frames
from relay.executions.jobs import page_after
from relay.outbox.envelope import Envelope
from tests.executions.helpers import count, script, steps


def payloads(found):
    return [frame.payload.decode() for frame in found]


def test_frames_come_back_in_order_with_their_mode_and_fields(conn, clock, lease):
    first = frames.append(conn, lease, "one", fields={"type": "log"})
    assert (first.id, first.retained) == (f"{clock.ms}-0", 1)
    assert frames.append(conn, lease, b"\xff", mode="best_effort") == (f"{clock.ms}-1", 2)
    clock.advance(0.001)
    assert frames.append(conn, lease, {"a": 1}, mode="summary") == (f"{clock.ms}-0", 3)
    assert [(f.payload, f.mode, f.fields) for f in frames.read(conn, "job", 0)] == [
        (b"one", "durable", {"type": "log"}),
        (b"\xff", "best_effort", {}),
        (b'{"a":1}', "summary", {}),
    ]


def test_ids_grow_when_the_clock_steps_back(conn, clock, lease):
    frames.append(conn, lease, "before")
    then = clock.ms
    clock.advance(-3600)
    assert frames.append(conn, lease, "after").id == f"{then}-1"


def test_a_range_includes_both_ends_and_orders_ids_as_numbers(conn, clock, lease):
    ids = [frames.append(conn, lease, str(n)).id for n in range(12)]
    clock.advance(0.001)
    frames.append(conn, lease, "next")
    read = partial(frames.read, conn, "job", 0)
    assert payloads(read(start=ids[9], end=ids[11])) == ["9", "10", "11"]
    assert payloads(read(start=ids[10], limit=2)) == ["10", "11"]
    assert payloads(read(start=str(clock.ms))) == ["next"]
    assert len(read(end=str(clock.ms - 1))) == 12
    assert read(start=ids[5], end=ids[4]) == []


def test_each_attempt_has_its_own_frames_and_summary(conn, clock, lease):
    frames.append(conn, lease, {"first": 1}, "summary")
    executions.fail(conn, lease, "again")
    assert (frames.read(conn, "job", 1), frames.summary(conn, "job", 1)) == ([], None)
    clock.advance(1)
    assert frames.append(conn, executions.claim(conn, "emails"), {"b": 2}, "summary").retained == 1
    documents = [frames.summary(conn, "job", attempt).document for attempt in (0, 1)]
    assert documents == [{"first": 1}, {"b": 2}]


def test_a_summary_counts_versions_and_rolls_back_with_its_frame(conn, clock, lease):
    frames.append(conn, lease, {"a": {"b": 1, "c": 2}}, "summary")
    clock.advance(2)
    frames.append(conn, lease, '{"a": {"b": null}, "d": [null]}', "summary")
    conn.execute("BEGIN")
    frames.append(conn, lease, {"undone": True}, "summary")
    conn.execute("ROLLBACK")
    expected = frames.Summary({"a": {"c": 2}, "d": [None]}, 2, clock.ms - 2000, clock.ms)
    assert frames.summary(conn, "job", 0) == expected
    assert len(frames.read(conn, "job", 0)) == 2


def test_only_durable_and_summary_frames_go_through_the_outbox(conn, lease):
    durable = frames.append(conn, lease, "line", fields={"type": "log"})
    frames.append(conn, lease, "token", "best_effort")
    patch = frames.append(conn, lease, {}, "summary")
    sql = "SELECT subject, key, body, headers FROM relay_outbox WHERE subject LIKE 'frames.%'"
    first, second = conn.execute(sql).fetchall()
    assert first[:3] == ("frames.default.emails.job.0", "frames:job:0", b"line")
    assert json.loads(first[3]) == {
        "Relay-Frame-Id": durable.id,
        "Relay-Frame-Mode": "durable",
        "type": "log",
    }
    assert json.loads(second[3]) == {
        "Relay-Frame-Id": patch.id,
        "Relay-Frame-Mode": "summary",
        "Relay-Summary-Version": "1",
    }


def test_a_tail_gives_what_follows_its_cursor_and_ends_after_the_last_frame(conn, lease):
    tail = partial(frames.tail, conn, "job", 0)
    start = tail(timeout=0.02)
    assert (start.frames, start.ended) == ([], False)
    for n in range(4):
        frames.append(conn, lease, str(n))
    executions.complete(conn, lease)
    first = tail(after=start.cursor, limit=2)
    second = tail(after=first.cursor, limit=2)
    assert (payloads(first.frames), first.ended) == (["0", "1"], False)
    assert (payloads(second.frames), second.ended) == (["2", "3"], True)
    assert tail(after=second.cursor, timeout=None) == frames.Tail([], second.cursor, True)


def test_a_tail_can_leave_out_best_effort_frames(conn, lease):
    frames.append(conn, lease, "kept")
    last = frames.append(conn, lease, "token", "best_effort")
    found = frames.tail(conn, "job", 0, best_effort=False)
    assert (payloads(found.frames), found.cursor) == (["kept"], last.id)


def test_an_attempt_goes_on_through_a_suspension_and_ends_with_a_retry(conn, lease):
    executions.suspend(conn, lease, "gate", timeout=0)
    assert not frames.tail(conn, "job", 0).ended
    executions.fail(conn, executions.claim(conn, "emails"), "again")
    assert [frames.tail(conn, "job", attempt).ended for attempt in (0, 1)] == [True, False]


def test_a_tail_in_another_process_follows_to_the_end(db, conn, lease):
    code = """
        cursor, ended = None, False
        while not ended:
            found = frames.tail(conn, "job", 0, after=cursor, timeout=None)
            cursor, ended = found.cursor, found.ended
            print([frame.payload.decode() for frame in found.frames], flush=True)
    """
    with script(code, db) as follower:
        for word in ("one", "two", "three"):
            frames.append(conn, lease, word)
            assert follower.stdout.readline() == f"['{word}']\n"
        executions.cancel(conn, "job")
        assert (follower.stdout.read(), follower.wait()) == ("[]\n", 0)


def test_the_best_effort_window_follows_the_rate_and_spares_other_frames(conn, clock, lease):
    executions.renew(conn, lease, 3600)
    frames.append(conn, lease, "durable")
    frames.append(conn, lease, {}, "summary")
    frames.append(conn, lease, "first", "best_effort")
    ema, kept, sizes = 0.0, 1, []
    for n, gap_ms in enumerate([10] * 500 + [0] * 30 + [1000] * 40):
        clock.ms += gap_ms
        ema = 0.2 * (1000 / max(1, gap_ms)) + 0.8 * ema
        kept = min(kept + 1, max(64, min(2 * math.ceil(ema * 2), 16_384)))
        assert frames.append(conn, lease, str(n), "best_effort", ttl=2).retained == kept + 2
        sizes.append(kept)
    assert (sizes[499], sizes[529], sizes[-1]) == (400, 430, 64)
    newest = [str(n) for n in range(570 - 64, 570)]
    assert payloads(frames.read(conn, "job", 0)) == ["durable", "{}", *newest]


@pytest.mark.slow
def test_the_best_effort_window_has_a_ceiling(conn, clock, lease):
    with relay.transaction(conn):
        for _ in range(16_400):
            last = frames.append(conn, lease, "x", "best_effort", ttl=60)
    assert last.retained == count(conn, "relay_frames") == 16_384
    assert len(frames.read(conn, "job", 0)) == 10_000


def test_appends_and_tails_run_no_more_instructions_after_many_frames(conn, clock, lease):
    costs = []
    for size in (100, 1000):
        with relay.transaction(conn):
            for _ in range(size):
                last = [frames.append(conn, lease, "{}", mode, ttl=0.01) for mode in frames.Mode][
                    -1
                ]
        calls = [partial(frames.append, conn, lease, "{}", mode, ttl=0.01) for mode in frames.Mode]
        calls.append(partial(frames.tail, conn, "job", 0, after=last.id))
        costs.append([steps(conn, call) for call in calls])
    assert all(many < few * 1.2 for few, many in zip(*costs, strict=True))


def test_the_live_cursor_is_not_rewound_by_removed_frames(conn, lease):
    frames.append(conn, lease, "durable")
    frames.append(conn, lease, "one", "best_effort")
    page = page_after(conn, 0, Envelope())
    conn.execute("DELETE FROM relay_frames")
    frames.append(conn, lease, "two", "best_effort")
    following = page_after(conn, page.position, Envelope())
    assert (payloads(page.frames), payloads(following.frames)) == (["one"], ["two"])
    assert page_after(conn, 10**6, Envelope()) == ([], following.position, False)


def test_a_live_page_is_bounded_in_bytes(conn, lease):
    for _ in range(5):
        frames.append(conn, lease, bytes(1_000_000), "best_effort")
    first = page_after(conn, 0, Envelope())
    second = page_after(conn, first.position, Envelope())
    assert [(len(page.frames), page.has_more) for page in (first, second)] == [
        (3, True),
        (2, False),
    ]
