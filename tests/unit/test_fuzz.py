"""Checks that randomly damaged reports and cases give a valid draft or plan, or else a clear error.

The mutations are seeded. The environment variable FUZZ sets how many each test tries.
"""

import os
import random
import re
from contextlib import suppress
from pathlib import Path

import pytest

from repro.importer.report import read_report
from repro.run.options import RunOptions
from repro.run.planner import make_plan
from repro.utils.errors import BadInput
from tests.drafts import COMMAND, imported
from tests.support import ROOT
from tests.synthetic import LAPTOP
from tests.unit.test_import_commands import SAME

ROUNDS = int(os.environ.get("FUZZ", 300))
REPORTS = [
    *(text for text in SAME.values() if isinstance(text, str)),
    "More memory on 2x8 H100, pjnl-20240801.\n\n| | Thunder | Eager | seq |\n|-|-|-|-|\n| FSDP2 | OOM | 9 GB | 64 |\n| DDP | 3 | 2 | 8 |",
    "#SBATCH -N 2\nexport A=1\nThe loss differs. torch 2.5.0a0+git1, litgpt==0.4.11, nvcr.io/nvidia/pytorch:24.09-py3",
    f"{COMMAND}_dynamo --shard_mode hybrid_zero3 --sharding_size 2 --bucketing_mode size --global_batch_size 8 --block_size 9",
    f"{COMMAND} --bucketing_mode layer --n_layers 1 --max_iters 3 --warmup_iters 1\nMemory used: 3 GB\nKeyError: 'x'",
]
AWKWARD_FRAGMENTS = [
    *"\"'`\\$(){}[]<>|&;#*!=:,-\n\t\0 ",
    *(
        "```",
        "\r\n",
        "None",
        "null",
        "true",
        "0",
        "-1",
        "99999999999999999999",
        "1e999",
        "nan",
        "\u0663",
        "\u00b2",
        "\u2028",
    ),
    *(
        "\U0001f41b",
        "OOM",
        "eager",
        "fsdp2",
        "jit",
        "--",
        "<<",
        "&a ",
        "*a",
        "${",
        "$(",
        " x" * 300,
        "2024-13-45",
        "phi-2",
    ),
]


def mutated(texts, draw):
    """Join the texts, and then insert, replace or delete a few of their words and signs at random."""
    pieces = re.findall(r"\w+|\W", "\n\n".join(texts))
    for _ in range(draw.choice([0, 1, 2, 4, 12])):
        at, other = draw.randrange(len(pieces)), draw.randrange(len(pieces))
        pieces[at : at + draw.choice([0, 1, 1, 5])] = draw.choice(
            [[draw.choice(AWKWARD_FRAGMENTS)], pieces[other : other + 6], [""]]
        )
    return "".join(pieces).encode()


@pytest.mark.parametrize("seed", [1, 2])
def test_any_text_gives_a_valid_draft_or_a_clear_error(seed):
    draw, runnable = random.Random(seed), 0
    for _ in range(ROUNDS):
        text = mutated(
            [*draw.sample(REPORTS, draw.randint(1, 2)), *draw.sample(REPORTS[-4:], draw.randint(0, 3))], draw
        )
        Path("report").write_bytes(text)
        try:
            read_report(text, "report")
        except BadInput:
            continue
        runnable += imported(text).runnable
    assert runnable > ROUNDS / 2


@pytest.mark.parametrize("seed", [1, 2])
def test_any_case_gives_a_plan_or_a_clear_error(seed):
    draw, valid = random.Random(seed), 0
    cases = [path.read_text() for path in sorted((ROOT / "cases").glob("*.yaml"))]
    for path in (ROOT / "cases").glob("*.py"):
        Path(path.name).write_text(path.read_text())
    for _ in range(ROUNDS):
        Path("case.yaml").write_bytes(mutated([draw.choice(cases)], draw))
        with suppress(BadInput):
            make_plan(RunOptions("case.yaml", "cpu"), LAPTOP).run_spec()
            valid += 1
    assert 0 < valid < ROUNDS


@pytest.mark.parametrize(
    "text",
    [
        "A=xx\n" + "A=$A$A\n" * 200 + COMMAND,
        "for a in 1 2 3 4 5 6 7 8 9; do " * 12 + COMMAND + "; done" * 12,
        "python x && " * 600 + COMMAND,
        COMMAND + " --seed " + "$(" * 2000,
        COMMAND + " --seed {1,2,3,4} --max_iters {5,6,7} --n_layers {1,2,3}",
    ],
    ids=["doubling", "loops", "chain", "nesting", "choices"],
)
def test_what_explodes_is_cut_short_and_asked(text):
    assert re.search("too far|first 24|not valid shell", " ".join(imported(text).questions))
