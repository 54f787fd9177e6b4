"""Samples and sketches against the exact comparison of the same made-up training."""

import shutil
from dataclasses import replace
from functools import cache, reduce
from operator import add
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from repro.results.tensors import MARGIN
from repro.worker.capture import sketch
from repro.worker.capture.sketch import stats_of
from tests.support import finding, results
from tests.synthetic import Training, judged, part_of, prepare, verdict_of, write_pass

SHAPE, LIMIT, RANKS = (1001, 200), 256, 9
"""One element in 783 is sampled: the first, and no other of the first three rows."""


@cache
def standard_noise(seed):
    return np.random.default_rng(seed).normal(size=SHAPE)


def noise(seed, scale):
    return standard_noise(seed) * scale


def healthy(layout="flat", seed=None):
    """With a seed, off by as much as rounding makes it."""
    jitter = 1 if seed is None else 1 + noise(seed, 0.01)
    arrays = {"start": noise(1, 0.02), "update": noise(2, 0.005) * jitter, "gradients": noise(3, 1) * jitter}
    return Training(layout, **{key: {"w": value} for key, value in arrays.items()})


def both_ways(second, first=None, **keys):
    verdicts = []
    for limit in (10**9, LIMIT):
        shutil.rmtree("records", ignore_errors=True)
        sides = [replace(training, limit=limit) for training in (second, first or healthy())]
        verdicts.append(judged(*sides, gpus_per_node=RANKS, **keys))
    return verdicts


@given(st.integers(1, 3000), st.sampled_from(["flat", "rows", "dtensor"]), st.integers(1, 17))
def test_shards_add_up_to_the_whole(rows, layout, ranks):
    tensor = np.random.default_rng(rows).normal(size=(rows, 3))

    whole = part_of("w", tensor, "whole", 0, 1, LIMIT).stats
    added = reduce(add, (part_of("w", tensor, layout, rank, ranks, LIMIT).stats for rank in range(ranks)))

    assert added.totals.checksum == whole.totals.checksum
    assert added.totals.squares == pytest.approx((tensor**2).sum())
    np.testing.assert_allclose(added.sketches, whole.sketches, atol=1e-9)


def test_chunks_add_up_and_indices_may_pass_32_bits(monkeypatch):
    values = noise(0, 1).reshape(-1)
    at_once = stats_of(np, values, range(2**33, 2**34))
    monkeypatch.setattr(sketch, "CHUNK", 7001)

    assert (
        stats_of(np, values, range(2**33, 2**34)).totals.checksum
        == at_once.totals.checksum
        != stats_of(np, values, range(0, 2**34)).totals.checksum
    )
    np.testing.assert_allclose(stats_of(np, values, range(2**33, 2**34)).sketches, at_once.sketches, atol=1e-9)


@pytest.mark.parametrize("where", [np.s_[:, :], np.s_[5:8], np.s_[:, 7], np.s_[3, 4]], ids=str)
@pytest.mark.parametrize("constant", [False, True])
def test_a_sketch_keeps_the_l2_norm_wherever_the_difference_lies(where, constant):
    ratios = []
    for seed in range(40):
        difference = np.zeros(SHAPE)
        difference[where] = (np.ones(SHAPE) if constant else noise(seed, 1))[where]
        l2_norm = np.linalg.norm(stats_of(np, difference.reshape(-1), range(seed * 10**6, 2**34)).sketches)
        ratios.append(l2_norm / np.linalg.norm(difference))
    assert 1 / MARGIN < min(ratios) <= max(ratios) < MARGIN


def changed(what, where, change, layout="rows"):
    training = healthy(layout, seed=7)
    tensor = getattr(training, what)["w"]
    tensor[where] = change(tensor[where])
    return training


UNSAMPLED = np.s_[1:3]


@pytest.mark.parametrize(
    ("second", "violated"),
    [
        (healthy("rows", seed=7), []),
        (healthy("whole", seed=8), []),
        (changed("gradients", np.s_[:], lambda values: values * 2), ["gradients"]),
        (changed("gradients", UNSAMPLED, lambda values: values * 4), ["gradients"]),
        (changed("gradients", np.s_[1, 1], lambda values: np.nan), ["gradients"]),
        (changed("update", np.s_[:112], lambda values: values * 0), ["weights"]),
        (changed("update", UNSAMPLED, lambda values: values + 0.1), ["weights"]),
        (changed("update", np.s_[1, 1], lambda values: np.inf), ["weights"]),
        (changed("start", UNSAMPLED, lambda values: values + 0.1), ["weights"]),
        # The sample alone would take this one element for 783 of them.
        (changed("update", np.s_[0, 0], lambda values: values + 0.03), []),
        (changed("gradients", np.s_[0, 0], lambda values: values + 5), []),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_the_verdict_is_that_of_the_exact_comparison(second, violated):
    exact, sketched = both_ways(second)

    assert [check for check, result in results(exact, "second").items() if result != "held"] == violated
    assert results(sketched, "second") == results(exact, "second")
    assert (sketched["cause"] or {}).get("kind") == (exact["cause"] or {}).get("kind")
    errors = [finding(verdict, "second", "gradients")["value"] or 0 for verdict in (exact, sketched)]
    assert errors[1] == pytest.approx(errors[0], rel=0.2)


@pytest.mark.parametrize(
    ("invariant", "second", "result"),
    [
        ({"check": "weights", "atol": 1e-3}, changed("update", np.s_[:12], lambda values: values + 5e-3), "violated"),
        (
            {"check": "weights", "atol": 1e-3},
            changed("update", UNSAMPLED, lambda values: values + 0.01),
            "inconclusive",
        ),
        ({"check": "weights"}, changed("update", np.s_[:48], lambda values: values * -5), "violated"),
        ({"check": "weights", "rtol": 0.055}, changed("update", np.s_[:4], lambda values: values * 0), "inconclusive"),
        (
            {"check": "gradients", "atol": 0.1, "rtol": 0.01},
            changed("gradients", UNSAMPLED, lambda values: values + 1),
            "inconclusive",
        ),
        ({"check": "gradients", "rtol": 0.009}, healthy("rows", seed=7), "inconclusive"),
    ],
)
def test_what_the_exact_comparison_violates_never_passes(invariant, second, result):
    outcomes = [results(verdict, "second")[invariant["check"]] for verdict in both_ways(second, invariants=[invariant])]
    assert outcomes == ["violated", result]


def test_noise_within_atol_passes():
    verdicts = both_ways(healthy("rows", seed=7), invariants=[{"check": "weights", "atol": 1e-3}])
    assert [verdict["status"] for verdict in verdicts] == ["not_reproduced"] * 2


def test_the_factor_of_a_wrong_scale_is_named():
    _, sketched = both_ways(replace(healthy("rows"), gradients={"w": 8 * noise(3, 1)}))
    assert finding(sketched, "second", "gradients")["summary"].startswith("every gradient is 8.0 times that of first")


def test_updates_from_gradients_that_are_all_rounding_raise_no_alarm():
    first, second = healthy(), healthy("rows")
    for sign, training in ((1, first), (-1, second)):
        training.gradients["w"][UNSAMPLED], training.update["w"][UNSAMPLED] = 1e-9 * sign, 0.005 * sign

    assert [verdict["status"] for verdict in both_ways(second, first, dtype="float32")] == ["not_reproduced"] * 2


def test_a_rare_flip_that_falls_into_the_sample_raises_no_alarm():
    first, second = healthy(), healthy("rows")
    second.update["w"][0, 0] += 0.015
    second.update["w"][UNSAMPLED] += 0.02  # With gradients that make it count for nothing, but lift the upper bound.
    first.gradients["w"][UNSAMPLED] = second.gradients["w"][UNSAMPLED] = 1e-9

    assert [results(verdict, "second")["weights"] for verdict in both_ways(second, first)] == ["held"] * 2


def test_starts_that_differ_in_one_unsampled_element_are_told_apart():
    second = changed("start", np.s_[1, 1], lambda values: values * 1.01)
    second.losses = [9, 9, 9]
    assert [verdict["cause"]["kind"] for verdict in both_ways(second)] == ["initial_weights"] * 2


def test_one_replica_that_differs_is_kept():
    second = healthy("whole", seed=7)
    end = second.start["w"] + second.update["w"]
    second.end_by_rank = {2: {"w": end + 1e-5}, 5: {"w": second.start["w"]}}

    assert [results(verdict, "second")["weights"] for verdict in both_ways(second)] == ["violated"] * 2


@pytest.mark.parametrize("damage", [lambda data: data[:200], lambda data: b""])
def test_a_damaged_pooled_record_decides_nothing(damage):
    plan = prepare(gpus_per_node=RANKS)
    for name in ("first", "second"):
        write_pass(Path("records", name, "values"), Training(), "main", RANKS)
    path = Path("records/second/values/rank-0/main/end.pooled.npz")
    path.write_bytes(damage(path.read_bytes()))

    assert "end.pooled.npz of second is damaged" in finding(verdict_of(plan), "second", "weights")["summary"]
