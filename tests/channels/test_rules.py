"""The rules that need no broker."""

from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from relay.channels.cursor import START, Cursor, Trail
from relay.channels.patterns import common, fit
from relay.errors import InvalidArgument
from relay.outbox.subjects import matches

SUBJECTS = [".".join(tokens) for size in range(1, 5) for tokens in product("abz", repeat=size)]

patterns = st.builds(
    lambda tokens, last: ".".join([*tokens, last]),
    st.lists(st.sampled_from("ab*"), max_size=2),
    st.sampled_from("ab*>"),
)


def covered(*some):
    return {subject for subject in SUBJECTS if any(matches(one, subject) for one in some)}


@given(patterns, patterns)
def test_common_pattern_matches_what_both_do(one, other):
    both = common(one, other)
    assert (covered(both) if both else set()) == covered(one) & covered(other)


@given(st.lists(patterns, min_size=1, max_size=3))
def test_fitted_patterns_match_each_wanted_subject_once_and_no_resend(wanted):
    subjects = ["a.>", "b.*"]
    try:
        fitted = fit(wanted, "S", [*subjects, "_relay.redo.S.other"])
    except InvalidArgument:
        outside = any(not covered(one) & covered(*subjects) for one in wanted)
        assert outside or sum(map(len, map(covered, wanted))) > len(covered(*wanted))
        return
    assert covered(*fitted) & covered(*subjects) == covered(*wanted) & covered(*subjects)
    assert sum(map(len, map(covered, fitted))) == len(covered(*fitted))
    assert not any(matches(one, "_relay.redo.S.other") for one in fitted)


@given(st.lists(st.integers(1, 50)), st.integers(1, 50))
def test_going_back_stops_just_before_the_first_event_that_could_be_missed(passed, placed):
    trail = Trail(START)
    for events_seq, seq in enumerate(passed, 1):
        trail.advance(Cursor(events_seq, max(seq, trail.cursor.passed_seq)))
    trail.go_back(placed)
    first = next((index for index, seq in enumerate(passed) if seq >= placed), len(passed))
    assert trail.cursor.events_seq == first


def test_long_trail_is_exact_for_recent_events_and_safe_for_old_ones():
    trail = Trail(START)
    for seq in range(1, 100_001):
        trail.advance(Cursor(seq, seq))
    trail.go_back(99_900)
    assert trail.cursor.events_seq == 99_899
    trail.go_back(5000)
    assert trail.cursor.events_seq < 5000
