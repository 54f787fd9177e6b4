"""Samples and sketches against the exact comparison, on real ranks."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from repro.pipeline import run_case
from repro.run.options import RunOptions
from repro.run.planner import make_plan
from tests.stack import planted
from tests.support import repro, results, write_case
from tests.synthetic import LAPTOP

pytestmark = pytest.mark.stack


def verdict_with(case, out, **changes):
    plan = make_plan(RunOptions(str(case)), LAPTOP)
    variants = []
    for variant in plan.variants:
        launches = [replace(launch, job=replace(launch.job, **changes)) for launch in variant.launches]
        variants.append(replace(variant, launches=launches))
    run_case(replace(plan, variants=variants), Path(out))
    return json.loads(repro("judge", out, "--json").stdout)


def test_every_layout_gives_the_exact_comparisons_findings():
    variants = {
        "flat": {},
        "rows": {"flags": {"compile": "thunder"}},
        "faster": {"flags": {"distributed_mode": "ddp", "learning_rate": "1e-3"}},
        "doubled": {"env": planted("double_gradients")},
    }
    case = write_case(variants=variants, gpus_per_node=3)

    exact, sketched = verdict_with(case, "exact"), verdict_with(case, "sketched", pooled_samples=1)

    assert set(results(exact, "rows").values()) == {"held"}
    assert (results(exact, "faster")["weights"], results(exact, "doubled")["gradients"]) == ("violated", "violated")
    assert any((finding["coverage"] or {}).get("sampled") for finding in sketched["findings"])
    for ours, theirs in zip(sketched["findings"], exact["findings"], strict=True):
        assert ours["result"] == theirs["result"]
        if (ours["check"], ours["result"]) == ("weights", "held"):
            continue  # The exact figure is what each element's slack leaves, and no sketch can hold that slack.
        assert (ours["value"] or 0) == pytest.approx(theirs["value"] or 0, rel=0.25, abs=(theirs["limit"] or 0) / 4)
    assert sketched["cause"]["kind"] == exact["cause"]["kind"]
    assert list(Path("sketched").rglob("rank-1/main/*.npz")) == []
