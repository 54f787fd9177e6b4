"""`repro import` on reports that have a script of their own."""

from datetime import date

import pytest

from tests.drafts import asks, imported

TRAINS = 'import torch, torch.distributed as dist\n\ndist.init_process_group("nccl")\nprint("loss:", torch.ones(1))\n'


def report(before="", after="", script=TRAINS):
    return f"# A title\n\n{before}\n\n```python\n{script}```\n\n{after}\n"


def block(text):
    return f"```\n{text}\n```"


def test_the_script_is_kept_as_written_and_asks_for_a_sandbox_and_wheels():
    case = imported(report("`torchrun --nproc_per_node=3 run.py --steps 2`", block("KeyError: 'lr'"))).case
    assert case["texts"] == {"run.py": TRAINS}
    assert case["variants"] == {
        "reported": {"script": {"file": "run.py", "args": ["--steps", "2"]}, "gpus_per_node": 3}
    }
    assert (case["sandbox"], case["stack"]["wheels_only"], case["gpu"]) == (True, True, "H100")
    assert (case["stack"]["packages"], case["bug"]) == (["torch==2.10.0"], {"error": "KeyError: 'lr'"})


@pytest.mark.parametrize(
    "text",
    [
        report(after="KeyError: 'lr'").replace("\n", "\r\n"),
        report(after="KeyError: 'lr'").replace("```python", "~~~py title=a.py").replace("```", "~~~"),
        f"A title\n\nIt fails.\n{TRAINS}\nKeyError: 'lr'\n\nVersions\nThe newest one.",
        report("This workaround is fine:\n\n" + block("import torch\nprint(1)") + "\n\nBut this fails:"),
        report(block("import torch\nmodel(batch)")),
    ],
    ids=["windows", "tildes", "no fences", "after a workaround", "after a fragment"],
)
def test_the_script_is_found_however_it_is_pasted(text):
    assert imported(text).case["texts"] == {"script.py": TRAINS}


@pytest.mark.parametrize(
    ("before", "script", "ranks", "gpus"),
    [
        ("", TRAINS, 2, None),
        ("It happens on 4 GPUs.", TRAINS, 4, None),
        ("", f"# torchrun --nproc-per-node 3 a.py\n{TRAINS}", 3, None),
        ("", f'{TRAINS}dist.init_device_mesh("cuda", (2, 3))\n', 6, None),
        ("", f"{TRAINS}size = 4\ntorch.multiprocessing.spawn(print, nprocs=size)\n", 1, 4),
        ("", 'import torch\ntorch.ones(1, device="cuda:1")\n', 1, 2),
        (
            "\n".join(f"`torchrun --nnodes 2 --node-rank {node} --nproc-per-node 2 a.py`" for node in (0, 1)),
            TRAINS,
            4,
            None,
        ),
    ],
)
def test_the_rank_count_comes_from_the_command_a_comment_the_mesh_or_the_prose(before, script, ranks, gpus):
    (variant,) = imported(report(before, script=script)).case["variants"].values()
    assert (variant["gpus_per_node"], variant["script"].get("gpus")) == (ranks, gpus)


def test_the_command_that_works_is_the_reference_of_those_that_fail():
    commands = f"This fails:\n\n{block('python a.py --fused')}\n\n{block('python a.py --plain')}\n\nThat one works."
    case = imported(report(after=f"{commands}\n\n{block('KeyError: lr')}")).case
    assert (list(case["variants"]), case["bug"]["violates"]) == (
        ["plain", "fused"],
        [{"check": "completes", "variant": "fused"}],
    )


@pytest.mark.parametrize(
    ("after", "bug"),
    [
        (block("RuntimeError: the storage of this tensor was freed at 0x7f00 in /home/me/a.py"), {"error": "RuntimeError: the storage of this tensor was freed at"}),
        (block("KeyError: 'a'\n\nDuring handling of the above exception, another exception occurred:\n\nValueError: no such layer"), {"error": "ValueError: no such layer"}),
        (block("AssertionError"), {"unknown": True}),
        ("It hangs for ever.", {"hangs": True}),
        ("It does not hang, but it freezes the weights and is stuck at 2.3.", {"unknown": True}),
        ("Then the other ranks hang.\n\n" + block("KeyError: 'lr'"), {"error": "KeyError: 'lr'"}),
        (block("Watchdog caught collective operation timeout: WorkNCCL(SeqNum=3)"), {"hangs": True}),
        (block("AssertionError: Tensor-likes are not close!\nGreatest absolute difference: 2.5 at index (0,)"), {"mismatch": True, "mismatch_size": 2.5}),
        (f"Expected:\n\n{block('loss: 1.5')}\n\nI get:\n\n{block('loss: 3.0' + chr(10) + 'W0101 noise 7')}", {"prints": ["loss: 3.0"]}),
        (f"It crashes after this.\n\n{block('loss: 3.0')}", {"unknown": True}),
        ("Something is off.", {"unknown": True}),
        (block("tensor([1., 2.,\n        nan], device='cuda:0')"), {"prints": ["tensor([1., 2., nan], device='cuda:0')"]}),
        (block("\n".join(f"loss: {step}" for step in range(21))), {"unknown": True}),
    ],
)  # fmt: skip
def test_only_a_symptom_that_tells_one_failure_from_another_is_claimed(after, bug):
    assert imported(report(after=after)).case["bug"] == bug


@pytest.mark.parametrize(
    ("words", "day", "torch"),
    [
        ("PyTorch version: 2.7.1+cu126", date(2025, 6, 4), "2.7.1"),
        ("CUDA used to build PyTorch: 12.6\nPyTorch version: 2.7.1", date(2025, 6, 4), "2.7.1"),
        ("Seen on torch2.6", date(2025, 1, 29), "2.6.0"),
        ("torch 2.8.0.dev20250501", date(2025, 5, 1), "2.7.0"),
        ("torch nightly 2.8.0.dev20250501+cu128", date(2025, 5, 1), "2.7.0"),
        ("PyTorch (stable) version: 2.7.1", date(2025, 6, 4), "2.7.1"),
        ("In the container pjnl_20241112", date(2024, 11, 12), "2.5.1"),
        ("On main, tried on 2025-09-01", date(2025, 9, 1), "2.8.0"),
        ("It worked with torch 2.5.1, but breaks with torch 2.6.0", date(2025, 1, 29), "2.6.0"),
        ("On main, tried on 2026-07-04", date(2026, 7, 4), "2.12.1"),
        ("torch==1.13.1", date(2026, 7, 4), "2.4.0"),
    ],
)
def test_the_version_and_the_date_are_read_in_any_ordinary_spelling(words, day, torch):
    case = imported(report(after=words)).case
    assert (case["date"], case["stack"]["packages"]) == (day, [f"torch=={torch}"])


@pytest.mark.parametrize(
    ("ending", "bug"),
    [
        ("Output\n[1, 4]\n[]", {"prints": ["[1, 4]", "[]"]}),
        ("Expected output\n[1, 4]", {"unknown": True}),
        ("Output:\n[1, 4]\nIt should be\n[1, 5]", {"unknown": True}),
    ],
)
def test_output_may_be_quoted_in_a_string_at_the_end_of_the_script(ending, bug):
    assert imported(report(script=f'{TRAINS}"""\n{ending}\n"""\n')).case["bug"] == bug


@pytest.mark.parametrize(("seeding", "key"), [("", "unknown"), ("torch.manual_seed(0)\n", "prints")])
def test_random_numbers_are_claimed_only_if_the_script_sets_a_seed(seeding, key):
    script = f"import torch\n{seeding}print(torch.randn(1))\n"
    assert list(imported(report(after=block("tensor([1.5410])"), script=script)).case["bug"]) == [key]


def test_a_title_may_quote_a_keyword_argument():
    title = "Backward ignores autocast(enabled=False)"
    assert imported(report().replace("A title", title)).case["title"] == title


def test_only_known_packages_and_those_that_the_report_installs_are_added():
    script = f"import os, timm, llama, rich\n{TRAINS}"
    draft = imported(report("With Llama 3.1, after `pip install rich einops timm==1.0.9`", script=script))
    assert (draft.case["stack"]["packages"][1:], draft.case["pins"]) == (["timm", "rich"], ["timm==1.0.9"])
    assert asks(draft, "where does the module llama come from")


def test_a_benchmark_report_claims_the_command_that_is_said_to_fail():
    parts = {"eager": "No problem", "thunder": "No problem", "thunder_cudnn": "CUDA out of memory"}
    text = "".join(
        f"* {words}\n\n{block(f'python benchmark_litgpt.py --model_name phi-2 --compile {name}')}\n\n"
        for name, words in parts.items()
    )
    assert imported(f"# A title\n\n{text}").case["bug"]["violates"] == [
        {"check": "completes", "variant": "thunder_cudnn"}
    ]


STEPS = "import torch\n\nweight = torch.randn(3, requires_grad=True)\noptimizer = torch.optim.SGD([weight])\noptimizer.step()\n"


@pytest.mark.parametrize(
    "traceback",
    [
        'It raises a KeyError.\n\n[rank0]:   File "/home/a/run.py", line 5, in <module>\n[rank0]:     optimizer.step()',
        block(
            "KeyError      Traceback (most recent call last)\n      4 optimizer = torch.optim.SGD([weight])\n----> 5 optimizer.step()"
        ),
    ],
)
def test_a_traceback_that_ends_before_its_message_is_claimed_by_its_type_and_line(traceback):
    assert imported(report(after=traceback, script=STEPS)).case["bug"] == {
        "error": "KeyError",
        "raised_at": "optimizer.step()",
    }


def test_an_error_may_be_shown_as_the_statement_that_raises_it():
    shown = block('raise KeyError(\n    f"Bad {name}. "\n    "A group needs a learning rate of its own."\n)')
    assert imported(report(after=shown, script=STEPS)).case["bug"] == {
        "error": "A group needs a learning rate of its own"
    }


def test_a_version_from_which_it_fails_is_taken_and_not_one_that_a_comment_says_works():
    case = imported(report("It fails with torch>=2.8.0.", script=STEPS + "# This works in torch 2.7.1.\n")).case
    assert case["stack"]["packages"] == ["torch==2.8.0"]


def test_output_in_comments_is_claimed_with_its_repeats_if_a_comment_objects():
    script = STEPS + "print(check(1))\n# all good\nprint(check(2))\n# all good\n"
    assert imported(report(script=script)).case["bug"] == {"unknown": True}
    assert imported(report(script=script + "# but should be bad\n")).case["bug"] == {"prints": ["all good", "all good"]}


def test_random_numbers_are_left_out_only_where_the_same_ones_are_printed_in_two_forms():
    def bug(second):
        return imported(
            report(after=block(f"tensor([0.1234], requires_grad=True)\n{second}"), script=STEPS + "print(weight)\n")
        ).case["bug"]

    assert bug("tensor([0.1234])") == {"prints": ["tensor([...], requires_grad=True)", "tensor([...])"]}
    assert bug("tensor([0.5678])") == {"unknown": True}


def test_two_commands_whose_losses_differ_are_compared_on_values():
    commands = block("python run.py --batch 4\ntorchrun --nproc_per_node=2 run.py --batch 2")
    case = imported(report(commands, "The loss differs between these two.", STEPS)).case
    assert (case["invariants"], case["bug"]) == (["loss", "gradients", "weights"], {"violates": ["loss"]})
    assert ([variant["gpus_per_node"] for variant in case["variants"].values()], "matrix" in case) == ([1, 2], False)


TWO_PRINTS = 'import torch\n\nx = torch.ones(1).to("meta")\nprint("got:", x.layout)\nprint("want:", x.dim())\n'
BARE_PRINTS = 'import torch\n\nx = torch.ones(1)\nprint(x.to("meta").is_meta)\nprint(x.is_leaf)\n'
TRACE = "# Constructed by a pass (took 4 ms)\nimport torch\ndef forward(a):\n  b = a * 2\n    # b = prims.mul(a, 2)"


@pytest.mark.parametrize(
    ("script", "after", "prints"),
    [
        (TWO_PRINTS, block("loading\ngot: sparse\nwant: 1"), ["got: sparse", "want: 1"]),
        (TWO_PRINTS, block("got: 1\ngot: 1"), ["got: 1", "got: 1"]),
        (TWO_PRINTS, f"{block('got: 1')}\n\nOnce more:\n\n{block('got: 1')}", ["got: 1"]),
        (f"{TWO_PRINTS}print(x.shape[0], x.dtype)\n", block("want: 1\n1 torch.int8"), ["want: 1", "1 torch.int8"]),
        (BARE_PRINTS, block("x is on meta since line 3"), None),
        (BARE_PRINTS, "Output:\n\n" + block("$ python a.py\nFalse\nTrue"), ["False True"]),
        (BARE_PRINTS, "Output:\n\n" + block("False"), None),
        (BARE_PRINTS, "Output:\n\n" + block('  File "a.py", line 2, in <module>\nAssertionError'), None),
        (BARE_PRINTS, "Output:\n\n" + block(TRACE), ["def forward(a):", "b = a * 2"]),
        (BARE_PRINTS, f"A subsymbol is wrong.\n\nOutput:\n\n{block(TRACE)}", ["import torch", "def forward(a):", "b = a * 2", "# b = prims.mul(a, 2)"]),
    ],
)  # fmt: skip
def test_quoted_output_is_claimed_whole_since_any_line_may_be_the_wrong_one(script, after, prints):
    assert imported(report(after=after, script=script)).case["bug"].get("prints") == prints


@pytest.mark.parametrize(
    ("code", "after", "prints"),
    [
        ("print(1)  # prints 4\nprint(2)  # output: 4\n", "They should differ.", ["4 4"]),
        ("print(1)  # prints 4\nprint(2)  # prints 4, which is wrong\n", "", ["4 4"]),
        ("print(1)  # prints 4\nprint(2)  # prints 4\n", "", None),
        ("print(1)  # prints 4\nprint(2)\n", "That is wrong.", None),
        ("print(1)  # should print 4 or 5\n", "", None),
    ],
)
def test_output_may_be_given_beside_the_calls_that_print_it(code, after, prints):
    assert imported(report(after=after, script=f"import torch\n{code}")).case["bug"].get("prints") == prints


def test_a_traceback_that_is_cut_short_after_its_cause_is_claimed_by_that_cause():
    cut = block("KeyError: 'momentum'\n\nThe above exception was the direct cause of the following exception:\n\n...")
    assert imported(report(after=cut)).case["bug"] == {"error": "KeyError: 'momentum'"}


def test_the_values_that_an_error_quotes_are_trusted_in_a_log_but_not_in_a_title():
    start = "ValueError: the two meshes must have one name, not"
    assert imported(report().replace("A title", f"{start} 'a' and 'b'")).case["bug"] == {"error": start}
    assert imported(report(after=block(f"{start} 'a'"))).case["bug"] == {"error": f"{start} 'a'"}


ACCELERATED = "from accelerate import Accelerator\n\nprint(Accelerator().device)\n"


@pytest.mark.parametrize(
    ("options", "ranks", "env"),
    [("", 2, None), ("--num_processes 3 --mixed_precision=bf16", 3, {"ACCELERATE_MIXED_PRECISION": "bf16"})],
)
def test_accelerate_is_a_launcher_whose_ranks_take_gpus(options, ranks, env):
    draft = imported(report(f"`accelerate launch {options} --use_fsdp run.py`", script=ACCELERATED))
    (variant,) = draft.case["variants"].values()
    assert (variant["gpus_per_node"], variant.get("env"), draft.case["gpu"]) == (ranks, env, "H100")
    assert asks(draft, "does the bug need --use_fsdp")


def test_a_torch_from_after_the_report_does_not_bring_later_libraries_with_it():
    case = imported(report("Tried on 2024-03-01.", script=ACCELERATED)).case
    assert (case["stack"]["as_of"], case["stack"]["packages"]) == (date(2024, 3, 1), ["torch", "accelerate"])
    assert case["pins"] == ["torch==2.4.0"]
