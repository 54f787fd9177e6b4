"""The two searches, over made-up probes."""

import math
from itertools import islice

from hypothesis import given
from hypothesis import strategies as st

from repro.search.bisect import bisect
from repro.search.minimize import shrink

OUTCOMES = st.sampled_from(["shows", "passes", "differs", "unknown"])
UNTELLING = ("differs", "unknown")


def bisected(history):
    asked = []
    found = bisect(len(history), lambda build: asked.append(build) or history[build])
    assert asked[:2] == [0, len(history) - 1] and len(set(asked)) == len(asked)
    return found, asked


@given(st.integers(1, 500), st.integers(1, 500), st.booleans())
def test_one_change_is_found_in_logarithmic_time(old, new, fixed):
    before, after = ("shows", "passes") if fixed else ("passes", "shows")

    found, asked = bisected([before] * old + [after] * new)

    assert (found.kind, found.before, found.after) == ("fix" if fixed else "break", old - 1, old)
    assert len(asked) <= 2 + math.ceil(math.log2(old + new - 1))


@given(st.lists(OUTCOMES, min_size=2, max_size=40))
def test_whatever_the_history_the_answer_is_true_of_it(history):
    found, asked = bisected(history)

    if history[0] in UNTELLING or history[-1] in UNTELLING:
        assert (found.kind, len(asked)) == ("undecided", 2)
    elif history[0] == history[-1]:
        assert (found.kind, len(asked)) == ("no_change", 2)
    else:
        assert (history[found.before], history[found.after]) == (history[0], history[-1])
        assert all(history[each] in UNTELLING and each in asked for each in range(found.before + 1, found.after))


def test_a_row_of_broken_builds_in_the_middle_is_stepped_round():
    found, asked = bisected(["passes"] * 10 + ["shows"] * 30 + ["unknown"] * 20 + ["shows"] * 40)
    assert (found.before, found.after, len(asked) < 12) == (9, 10, True)


STARTS = st.dictionaries(st.sampled_from("abcd"), st.integers(0, 9))


@given(STARTS, st.data())
def test_independent_thresholds_are_met_exactly(start, data):
    least = {name: data.draw(st.integers(0, most)) for name, most in start.items()}

    *_, best = shrink(start, lambda point: "shows" if all(point[each] >= least[each] for each in least) else "passes")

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
