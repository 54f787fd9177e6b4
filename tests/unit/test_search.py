"""The two searches, over made-up probes."""

import math
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from repro.search.bisect import Boundary, bisect, bisect_on_few_layers
from repro.search.minimize import shrink

OUTCOMES = st.sampled_from(["shows", "passes", "differs", "unknown"])
UNTELLING = ("differs", "unknown")


def bisected(history):
    asked = []
    boundary = bisect(len(history), lambda build: asked.append(build) or history[build])
    assert asked[:2] == [0, len(history) - 1] and len(set(asked)) == len(asked)
    return boundary, asked


@given(st.integers(1, 500), st.integers(1, 500), st.booleans())
def test_one_change_is_found_in_logarithmic_time(old_count, new_count, fixed):
    before, after = ("shows", "passes") if fixed else ("passes", "shows")

    boundary, asked = bisected([before] * old_count + [after] * new_count)

    assert (boundary.kind, boundary.before, boundary.after) == ("fix" if fixed else "break", old_count - 1, old_count)
    assert len(asked) <= 2 + math.ceil(math.log2(old_count + new_count - 1))


@given(st.lists(OUTCOMES, min_size=2, max_size=40))
def test_whatever_the_history_the_answer_is_true_of_it(history):
    boundary, asked = bisected(history)

    if history[0] in UNTELLING or history[-1] in UNTELLING:
        assert (boundary.kind, len(asked)) == ("undecided", 2)
    elif history[0] == history[-1]:
        assert (boundary.kind, len(asked)) == ("no_change", 2)
    else:
        assert (history[boundary.before], history[boundary.after]) == (history[0], history[-1])
        assert all(
            history[build] in UNTELLING and build in asked for build in range(boundary.before + 1, boundary.after)
        )


def test_a_row_of_broken_builds_in_the_middle_is_stepped_round():
    boundary, asked = bisected(["passes"] * 10 + ["shows"] * 30 + ["unknown"] * 20 + ["shows"] * 40)
    assert (boundary.before, boundary.after, len(asked) < 12) == (9, 10, True)


@pytest.mark.parametrize(("first_fixed_in_full", "confirmed"), [(5, True), (7, False), (3, False)])
def test_a_boundary_on_few_layers_counts_only_if_the_whole_model_has_it_too(first_fixed_in_full, confirmed):
    def outcome_of(build, layers):
        return "passes" if build >= (5 if layers else first_fixed_in_full) else "shows"

    assert bisect_on_few_layers(10, outcome_of) == (Boundary("fix", 4, 5) if confirmed else None)


STARTS = st.dictionaries(st.sampled_from("abcd"), st.integers(0, 9))


@given(STARTS, st.data())
def test_independent_thresholds_are_met_exactly(start, data):
    least = {name: data.draw(st.integers(0, most)) for name, most in start.items()}

    *_, best = shrink(start, lambda point: "shows" if all(point[name] >= least[name] for name in least) else "passes")

    assert (best.point, best.refused) == (least, {name: "passes" for name, choice in least.items() if choice})


@given(STARTS, st.data(), st.none() | st.integers(1, 10))
def test_whenever_it_is_stopped_its_point_shows_and_its_refusals_are_of_that_point(start, data, stop):
    known = {tuple(start.values()): "shows"}

    def probe(point):
        return known.get(key := tuple(point.values())) or known.setdefault(key, data.draw(OUTCOMES))

    *_, best = islice(shrink(start, probe), stop)

    assert known[tuple(best.point.values())] == "shows"
    for name, outcome in best.refused.items():
        assert known[tuple((best.point | {name: best.point[name] - 1}).values())] == outcome != "shows"
    assert stop or not best.untried


def test_one_dimension_may_free_an_earlier_one():
    *_, best = shrink({"a": 3, "b": 3}, lambda point: "shows" if point["a"] >= point["b"] else "passes")
    assert best.point == {"a": 0, "b": 0}
