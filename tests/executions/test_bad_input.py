"""Bad input raises a typed error that names the cause, and harms nothing."""

from datetime import datetime

import pytest

import relay
from relay import IllegalTransition, InvalidArgument, NotFound, executions, frames
from tests.executions.helpers import dump, state

NAN = float("nan")


@pytest.fixture
def refuses(conn, lease):
    """Makes the call inside a transaction, which must go on and commit as if it had not been."""

    def check(error, words, call, *arguments, **options):
        with relay.transaction(conn):
            made = executions.create(conn, "other")
            before = dump(conn)
            with pytest.raises(error, match=words):
                call(conn, *arguments, **options)
            assert conn.in_transaction
            assert dump(conn) == before
        assert state(conn, made.id) == "waiting"

    return check


@pytest.mark.parametrize(
    "name", ["", "a.b", "a b", "*", ">", "a\r\nPUB", "\0", "\ud800", "é" * 129, 7, b"x"], ids=ascii
)
def test_a_name_must_be_one_subject_token(refuses, name):
    refuses(InvalidArgument, "lane", executions.create, name)
    refuses(InvalidArgument, "lane", executions.claim, name)
    refuses(InvalidArgument, "namespace", executions.create, "a", namespace=name)
    refuses(InvalidArgument, "namespace", executions.events, namespace=name)
    refuses(InvalidArgument, "execution_id", executions.create, "a", execution_id=name)
    refuses(InvalidArgument, "execution_id", executions.get, name)


def test_the_longest_names_still_make_a_subject(conn):
    name = "é" * 128
    executions.create(conn, name, namespace=name, execution_id=name)
    frames.append(conn, executions.claim(conn, name), "line")
    assert [frame.payload for frame in frames.read(conn, name, 0)] == [b"line"]


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("payload", {"payload": NAN}),
        ("payload", {"payload": object()}),
        ("priority", {"priority": 2**63}),
        ("priority", {"priority": 1.5}),
        ("priority", {"priority": True}),
        ("capabilities", {"capabilities": "smtp"}),
        ("capabilities", {"capabilities": iter(lambda: "endless", None)}),
        ("capability", {"capabilities": ["two words"]}),
        ("tags", {"tags": ["a"]}),
        ("tags", {"tags": {str(n): "" for n in range(33)}}),
        ("tag 'a'", {"tags": {"a": 1}}),
        ("tag 'a'", {"tags": {"a": "x" * 1025}}),
        ("deadline", {"deadline": 30}),
        ("run_at", {"run_at": datetime.fromisoformat("2030-01-01")}),
        ("retry", {"retry": 3}),
    ],
)
def test_create_checks_each_argument(refuses, words, options):
    refuses(InvalidArgument, words, executions.create, "emails", **options)


@pytest.mark.parametrize("options", [{"retries": -1}, {"delay": NAN}, {"max_delay": "1"}])
def test_a_retry_policy_checks_itself(options):
    with pytest.raises(InvalidArgument, match=next(iter(options))):
        executions.Retry(**options)


@pytest.mark.parametrize("percent", [-1, 100.01, NAN, "50", True, 10**400], ids=type)
def test_a_percent_is_from_0_to_100(refuses, lease, percent):
    refuses(InvalidArgument, "percent", executions.progress, lease, percent, "message")


@pytest.mark.parametrize("seconds", [-1, NAN, float("inf"), "5"])
def test_a_duration_is_a_finite_number(refuses, lease, seconds):
    refuses(InvalidArgument, "ttl", executions.claim, "other", ttl=seconds)
    refuses(InvalidArgument, "ttl", executions.renew, lease, seconds)
    refuses(InvalidArgument, "ttl", frames.append, lease, "x", ttl=seconds)
    refuses(InvalidArgument, "timeout", executions.suspend, lease, "gate", timeout=seconds)


def test_what_an_empty_claim_returns_is_no_lease(refuses):
    refuses(InvalidArgument, "NoneType", executions.complete, None)
    refuses(InvalidArgument, "NoneType", executions.renew, None)


def test_an_unknown_id_is_not_found(refuses):
    for call, *arguments in [
        (executions.get,),
        (executions.cancel,),
        (executions.replay,),
        (executions.signal, "gate"),
        (executions.change_priority, 1),
        (frames.read, 0),
        (frames.tail, 0),
        (frames.summary, 0),
    ]:
        refuses(NotFound, "x';--", call, "x';--", *arguments)
    refuses(NotFound, "no attempt 1", frames.read, "job", 1)


def test_an_illegal_transition_names_the_state(conn, lease, refuses):
    refuses(IllegalTransition, "is running", executions.replay, "job")
    refuses(IllegalTransition, "is running", executions.change_priority, "job", 1)
    executions.complete(conn, lease)
    refuses(IllegalTransition, "is completed", executions.cancel, "job")
    refuses(IllegalTransition, "is completed", executions.signal, "job", "gate")


@pytest.mark.parametrize(
    "patch",
    [b"", "{", b"\xff", "NaN", '{"a": 1e999}', '"\\ud800"', "{} {}", "{}".encode("utf-16")],
    ids=ascii,
)
def test_a_patch_must_be_json(refuses, lease, patch):
    refuses(InvalidArgument, "not JSON", frames.append, lease, patch, "summary")


@pytest.mark.parametrize("depth", [65, 100_000])
def test_a_patch_is_nested_at_most_64_deep(conn, refuses, lease, depth):
    for opening, closing in (('{"a":', "}"), ("[", "]")):
        frames.append(conn, lease, opening * 64 + "1" + closing * 64, "summary")
        patch = opening * depth + "1" + closing * depth
        refuses(InvalidArgument, "more than 64 deep", frames.append, lease, patch, "summary")


def test_frames_and_summaries_have_a_largest_size(conn, refuses, lease):
    refuses(InvalidArgument, "1,000,000", frames.append, lease, bytes(1_000_001))
    for name in "abcd":
        frames.append(conn, lease, {name: "x" * 900_000}, "summary")
    refuses(
        InvalidArgument, "summary larger", frames.append, lease, {"e": "x" * 900_000}, "summary"
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"type": "a\r\nNats-Msg-Id: x"},
        {"Nats-Rollup": "all"},
        {"relay-frame-id": "1-1"},
        {"two words": "x"},
        {"type": 1},
        {"type": "x" * 1024},
        {f"f{n}": "" for n in range(17)},
        ["type"],
    ],
    ids=lambda fields: ascii(fields)[:24],
)
def test_fields_must_be_able_to_travel_as_headers(refuses, lease, fields):
    refuses(InvalidArgument, "field", frames.append, lease, "x", "best_effort", fields=fields)


def test_reads_check_their_ranges(refuses, lease):
    refuses(InvalidArgument, "mode", frames.append, lease, "x", "lossy")
    refuses(InvalidArgument, "limit", frames.read, "job", 0, limit=10_001)
    refuses(InvalidArgument, "attempt", frames.read, "job", -1)
    refuses(InvalidArgument, "start", frames.read, "job", 0, start="1-x")
    refuses(InvalidArgument, "after", frames.tail, "job", 0, after="9" * 19)
    refuses(InvalidArgument, "after", executions.events, after="1")


def test_no_call_waits_inside_a_transaction(refuses):
    refuses(InvalidArgument, "inside a transaction", executions.events, timeout=None)
    refuses(InvalidArgument, "inside a transaction", executions.claim, "other", timeout=1)
    refuses(InvalidArgument, "inside a transaction", frames.tail, "job", 0, timeout=1)
    refuses(InvalidArgument, "open transaction", executions.work, "other", print)


@pytest.mark.parametrize("call", [executions.create, executions.get])
def test_a_database_without_the_tables_says_how_to_add_them(tmp_path, call):
    with pytest.raises(relay.ConfigError, match=r"relay\.migrate"):
        call(relay.connect(tmp_path / "bare.db"), "name")
