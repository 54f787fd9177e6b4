"""Tests of how `repro import` reads versions, symptoms and tables, and of its input and output."""

import json
import subprocess
from datetime import date
from pathlib import Path

import pytest

from repro.importer import claims
from repro.importer.report import MAX_REPORT_BYTES
from repro.registry.checks import CHECKS
from tests.drafts import COMMAND, asks, imported
from tests.support import REPRO, repro

PUBLIC = ["torch==2.8.0", "lightning-thunder==0.2.5", "litgpt==0.5.9"]


@pytest.mark.parametrize(
    "versions",
    [
        "Package  Version\n-------  -------\nlightning-thunder  0.2.5\nlitgpt  0.5.9\ntorchvision 0.23.0\ntorch  2.8.0+cu128",
        "```\npytorch-lightning==2.5.1\nlightning_thunder==0.2.5\nlitgpt==0.5.9\ntorch==2.8.0\n```",
        "PyTorch version: 2.8.0+cu128\n[pip3] pytorch-triton==3.4.0\n[pip3] lightning-thunder==0.2.5\n[conda] litgpt 0.5.9 pypi_0",
        "| a | b |\n|-|-|\n| libraries.pip.torch | 2.8.0 |\n| libraries.pip.litgpt | 0.5.9 |\n| libraries.pip.lightning-thunder | 0.2.5 |",
        "With Thunder 0.2.5, LitGPT v0.5.9 and PyTorch 2.8.",
        "Name: torch\nVersion: 2.8.0\n---\n\nName: litgpt\nVersion: 0.5.9\n\n- **lightning-thunder**: `0.2.5`",
    ],
)
def test_public_versions_are_pinned_exactly(versions):
    case = imported(f"{COMMAND}\n\n{versions}").case
    assert (case["stack"], case["date"]) == ({"as_of": date(2025, 9, 10), "packages": PUBLIC}, date(2025, 9, 10))


@pytest.mark.parametrize(
    ("text", "day"),
    [("pjnl-20241105", None), ("registry.example/team/nightly:2024-11-05", None), ("", date(2024, 11, 5))],
)
def test_private_builds_become_the_last_public_ones_of_their_day(text, day):
    draft = imported(f"{COMMAND}\n\n{text}\nlightning-thunder 0.2.0.dev0\ntorch 2.6.0a0+git1a2b3c", day)

    assert draft.case["stack"]["packages"][:2] == ["torch==2.5.1", "lightning-thunder==0.2.0.dev20241103"]
    assert (draft.case["date"], "stands_in_for" in draft.case["stack"]) == (date(2024, 11, 5), True)
    assert asks(draft, "0.2.0.dev0 is not a public build") and asks(draft, "which versions of litgpt")


def test_an_image_that_a_shipped_stack_stands_in_for_gets_that_stack_unless_a_version_says_otherwise():
    assert imported(f"{COMMAND}\n\npjnl-20240919").case["stack"] == "2024-09"
    assert "litgpt==0.4.10" in imported(f"{COMMAND}\n\npjnl-20240919, litgpt 0.4.10").case["stack"]["packages"]


def test_versions_that_contradict_each_other_are_asked():
    assert asks(imported(f"{COMMAND}\n\ntorch 2.7.1\n\ntorch 2.8.0"), "which torch was used?")


def test_with_no_date_the_stack_is_the_last_that_has_the_model():
    draft = imported(COMMAND.replace("phi-2", "Nous-Hermes-13b"))
    assert (draft.case["model"], asks(draft, "which date?")) == ("Nous-Hermes-13b", True)


@pytest.mark.parametrize(
    ("text", "bug"),
    [
        ("The loss matches, but the gradients differ.", {"violates": ["gradients"]}),
        ("Losses are not the same. There is no OOM.", {"violates": ["loss"]}),
        ("We get NaN at step 3.", {"violates": ["finite"]}),
        ("It needs much more memory.", {"violates": ["peak_memory"]}),
        ("Host memory keeps growing.", {"violates": ["memory_growth"]}),
        ("It hangs in the backward.", {"violates": ["completes"]}),
        ("The state_dict fails to load.", {"violates": ["reload"]}),
        ("torch.cuda.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", {"error": "out of memory"}),
        ("```\n[rank1]: KeyError: 'wte'\nChildFailedError: see above\n```", {"error": "KeyError: 'wte'"}),
        ("3: RuntimeError: Connection closed by peer\n0: AssertionError", {"error": "AssertionError"}),
        (
            "RuntimeError: shape is invalid for input of size 4096",
            {"error": "RuntimeError: shape is invalid for input of size"},
        ),
        ("    raise ValueError(text)\n    ValueError: no such proxy t123 here", {"error": "ValueError: no such proxy"}),
        ("With two layers to avoid OOM, the loss differs.", {"violates": ["loss"]}),
        (
            "The loss differs.\n\n    AssertionError: Tensor-likes are not close!\n    # no KeyError: x",
            {"violates": ["loss"]},
        ),
        ("We see KeyError: 'wte' with FSDP.\n\n    KeyError: 'wte'", {"error": "KeyError: 'wte'"}),
        ("    RuntimeError: 3 is not a dimension of this tensor", {"error": "is not a dimension of this tensor"}),
        ("    TypeError: no such dtype in NCCL", {"error": "TypeError: no such dtype in NCCL"}),
        ("Thanks for the project!", None),
    ],
)
def test_symptoms_suggest_the_claims(text, bug):
    assert imported(f"{COMMAND}\n\n{text}").case.get("bug") == bug


@pytest.mark.parametrize(
    ("text", "checks"),
    [
        ("The shapes differ.", ["local_shapes", "weight_shapes"]),
        ("It hangs.", ["completes"]),
        ("The loss differs.\n\n    KeyError: 'wte'", ["completes"]),
        ("It needs more memory, and goes OOM.", ["peak_memory"]),
        ("Thanks for the project!", ["weight_shapes", "loss", "gradients", "weights", "finite"]),
    ],
)
def test_symptoms_choose_the_invariants(text, checks):
    assert [invariant["check"] for invariant in imported(f"{COMMAND}\n\n{text}").case["invariants"]] == checks


def test_a_check_that_takes_a_ratio_gets_one_and_a_reference():
    assert imported(f"{COMMAND}\n\nIt is slower.").case["invariants"] == [{"check": "step_time", "max_ratio": 1.1}]
    assert [claims.needs_reference(CHECKS[name]) for name in ("step_time", "loss", "finite")] == [True, True, False]


def test_a_check_that_compares_is_dropped_and_asked_when_there_is_only_one_run():
    draft = imported(f"The loss differs, and is NaN.\n\n{COMMAND.replace('thunder', 'eager')}")
    assert draft.case["invariants"] == [{"check": "finite"}] and asks(draft, "in order to check loss")


@pytest.mark.parametrize(
    "table",
    [
        "| Compiler | Time (ms) | Memory (GB) |\n|---|---|---|\n| inductor | 710 | 40.5 |\n| **thunder** | 690 | 52 |",
        "Peak memory:\n\n\tThunder\ttorch.compile\tEager\tDiff\nFSDP\t52\t40,5\t#N/A\t11.5",
        "```\nmetric     thunder   inductor\n------\ntokens/s   9000   8000\nmemory     52 GB     40.5 GB\n```",
        f"```\nMemory used: 52 GB\n$ {COMMAND.replace('thunder', 'inductor')}\nMemory used: 40.5 GB\n```",
        "Inductor:\n\n    Memory used: 40.5 GB\n\nThunder:\n\n    Memory used: 52 GB",
    ],
)
def test_results_become_reported_figures(table):
    case = imported(f"{COMMAND}\n\n{table}").case

    assert {figure["variant"]: figure["peak_memory"] for figure in case["reported"]} == {
        "inductor": "40.5 GB",
        "thunder": "52 GB",
    }
    assert case["bug"] == {"violates": [{"check": "peak_memory", "variant": "thunder"}]}


@pytest.mark.parametrize("first", ["Model | Mistral 7B", "Nodes | 4", "Setup | with checkpointing"])
def test_a_figure_of_a_run_that_is_not_understood_is_left_out_and_asked(first):
    title, cell = first.split(" | ")
    draft = imported(f"{COMMAND}\n\n| {title} | Thunder |\n|-|-|\n| {cell} | 61,440.5 MiB |")
    assert "reported" not in draft.case and asks(draft, "which run needs 61440.5 MiB")


def test_a_time_in_a_log_is_no_image_and_a_release_in_a_tag_is_a_version():
    stack = imported(f"{COMMAND}\n\nnode1:2025-03-01 12:00:01 in pytorch/pytorch:2.5.1-cuda12.4").case["stack"]
    assert (stack["packages"][0], "image" in stack["stands_in_for"]) == ("torch==2.5.1", False)


def test_tables_at_other_sizes_become_cells():
    tables = (
        "It needs more memory. With a sequence length of 512:\n\n| | Thunder | Eager |\n|-|-|-|\n| DDP | OOM | 9 |\n\n"
        "| model | batch | thunder | eager |\n|-|-|-|-|\n| pythia-1b | 1 | 7 | n/a |"
    )

    draft = imported(f"{COMMAND}\n\n{tables}")

    cells = draft.case["matrix"]
    figures = [
        (cells[figure["cell"]].get("flags") or cells[figure["cell"]]["model"], figure["peak_memory"])
        for figure in draft.case["reported"]
    ]
    assert figures == [({"block_size": 512}, "OOM"), ({"block_size": 512}, "9 GB"), ("pythia-1b", "7 GB")]
    assert asks(draft, "in GB")


def test_the_json_of_gh_comes_in_on_standard_input():
    issue = {
        "title": "The loss differs",
        "url": "https://example.org/issues/1",
        "createdAt": "2025-03-04T10:00:00Z",
        "body": COMMAND,
        "comments": [{"body": "Could it be NaN? I have litgpt 0.5.6"}],
    }

    result = subprocess.run([*REPRO, "import", "-"], input=json.dumps(issue), capture_output=True, text=True)

    assert result.returncode == 0
    for words in (
        "title: The loss differs",
        "issue: https://example.org/issues/1",
        "date: 2025-03-04",
        "a comment names litgpt 0.5.6",
        "violates: [loss]",
    ):
        assert words in result.stdout
    assert "which date?" in result.stdout and "open question: which date?" in result.stderr


def test_a_text_with_no_command_says_so_and_offers_a_workload():
    Path("report.md").write_text(text := "The gradients are wrong.\n\n    python train.py --lr 1\n")

    result = repro("import", "report.md")

    assert (result.returncode, "no command of benchmark_litgpt.py" in result.stderr) == (2, True)
    assert "def make_batch" in result.stdout and "do you have train.py?" in result.stderr
    assert imported(text).case["bug"] == {"violates": ["gradients"]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n", "is empty"),
        (b"x" * (MAX_REPORT_BYTES + 1), "limit of 512 KiB"),
        (b'{"title": "cut', "begins like JSON"),
        (b'[{"body": "x"}]', "not one issue"),
        (b"caf\xe9", "not UTF-8"),
        (None, "cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named(content, message):
    if content:
        Path("report").write_bytes(content)
    result = repro("import", "report")
    assert (result.returncode, result.stdout, message in result.stderr) == (2, "", True)


def test_a_title_keeps_its_own_characters():
    title = "The loss is off by 10\N{SUPERSCRIPT TWO} after \N{VULGAR FRACTION ONE HALF} a step"
    assert imported(f"{title}\n\n```\n{COMMAND}\n```").case["title"] == title


@pytest.mark.parametrize(("how", "vocabulary"), [("The ranks do not divide the vocabulary.", 257), ("", 256)])
def test_a_report_about_resuming_gets_a_stand_in_with_its_traits(how, vocabulary):
    case = imported(f"The loss jumps after resuming\n\nWith torch 2.7.0 and `NGPU=4 ./train.sh`. {how}").case
    assert (case["gpus_per_node"], case["invariants"], case["stack"]["packages"]) == (
        4,
        [{"check": "resume"}],
        ["torch==2.7.0"],
    )
    assert f"VOCABULARY = {vocabulary}\n" in case["texts"]["model.py"]


def test_a_memory_report_gets_a_stack_with_nvfuser_and_few_steps():
    case = imported(f"Thunder needs more memory\n\n{COMMAND}\n\npjnl-20240919").case
    assert (case["stack"], case["flags"]["max_iters"]) == ("2024-11", 3)
