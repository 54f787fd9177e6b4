"""The shipped bugs, each on its own pinned stack."""

import json
from pathlib import Path

import pytest

from tests.support import ROOT, repro, run

pytestmark = pytest.mark.stack
FEWER_RANKS = {"thunder-1092": ["--ranks-per-node", 2]}  # The test of its fix runs all eight.
FURTHER = pytest.mark.further_stack
FIXED = ["pytorch-162338", "pytorch-171523", "pytorch-181761", "thunder-1092", "thunder-2543", "torchtitan-1136"]
FIXED += ["transformers-37766", "transformers-44380"]


@pytest.mark.parametrize(
    ("case", "kind", "words"),
    [
        pytest.param(
            "pytorch-162338", "gradients", "every gradient is 2.0 times that of ddp: the rank count", marks=FURTHER
        ),
        pytest.param("pytorch-181761", "memory", "In fsdp2, rank 0 gains", marks=FURTHER),
        pytest.param("pytorch-171523", "gradients", "frozen.weight gets a gradient, and in whole none", marks=FURTHER),
        pytest.param("torchtitan-1136", "export", "loses the weight model.embed_tokens.weight", marks=FURTHER),
        pytest.param("transformers-37766", "forward", "4.0 times that of whole: the number of micro", marks=FURTHER),
        pytest.param("transformers-44380", "forward", "the output of transformer.h.1.attn", marks=FURTHER),
        ("thunder-1092", "error", "TypeError: unhashable type: 'slice'"),
        pytest.param("thunder-2543", "gradients", "In thunder, at step 1, the gradient of linear.", marks=FURTHER),
        ("thunder-895", "export", "size mismatch for lm_head.weight: (128, 64), not (256, 64)"),
        ("thunder-tied-state-dict", "export", "transformer.wte.weight, which is tied to lm_head.weight"),
    ],
)
def test_each_is_reproduced_with_its_cause(case, kind, words):
    code, verdict = run(case, *FEWER_RANKS.get(case, []))

    assert (code, verdict["status"], verdict["cause"]["kind"]) == (0, "reproduced", kind)
    assert words in verdict["cause"]["summary"]
    assert len({finding["variant"] for finding in verdict["findings"] if finding["result"] == "violated"}) == 1


@pytest.mark.further_stack
def test_every_known_fix_makes_its_bug_go():
    cases = [case.stem for case in (ROOT / "cases").glob("*.yaml") if case.stem != "thunder-1176"]  # Its test is long.
    result = repro("all", *cases, "--fixed", "--out", "out")

    cases = json.loads(Path("out/summary.json").read_text())["cases"]
    ran = {row["case"]: row["status"] for row in cases if row["status"] != "skipped"}
    assert ran == dict.fromkeys(FIXED, "not_reproduced")
    assert (result.returncode, "8 as expected" in result.stdout) == (0, True)
