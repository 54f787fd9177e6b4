"""Tests of how `repro import` reads the commands of a report, in all the forms that they take."""

import json
from pathlib import Path

import pytest

from tests.drafts import COMMAND, FLAGS, SCRIPT, asks, imported
from tests.support import repro

BROKEN = COMMAND.replace(" --", " \\\n    --")
SAME = {
    "fenced": f"```bash\n{COMMAND}\n```",
    "on the fence": f"``` {COMMAND}\n```",
    "indented": f"Run:\n\n    {COMMAND}",
    "in a list in a quote": f"> 1. Start it:\n>    ```\n>    {BROKEN}\n".replace("\n    --", "\n>    --"),
    "in a span": f"It's slow with `{COMMAND}`, isn't it?",
    "ending a sentence": f"We run {COMMAND}.",
    "in details": f"<details><summary>Steps</summary>\n<pre>{COMMAND}</pre></details>",
    "in a table": f"| What | How |\n| - | - |\n| this | `{COMMAND}` |",
    "prompt": f"(env) me@box:~/python$ {COMMAND}",
    "bracketed prompt": f"```\n[me@box work]$ {BROKEN}\n```".replace("\n    --", "\n> --"),
    "root prompt": f"```\n# {COMMAND}\n```",
    "notebook": f"!{COMMAND}",
    "continued, CRLF": f"```\n{BROKEN}\n```".replace("\n", "\r\n"),
    "spaces after backslashes": BROKEN.replace("\\\n", "\\  \n"),
    "lost backslashes": BROKEN.replace("\\", ""),
    "a flag commented out": f"```\n{BROKEN}\n```".replace("    --dist", "    # --n_layers 2 \\\n    --dist"),
    "remarks for backslashes": f"```\n{BROKEN}\n```".replace("\\", "# a remark"),
    "flags in the next words": f"Run `{COMMAND}`\n\n`--n_layers 2` cures it.\n\n- --seed 1 too",
    "a variable that is unset": f"cd x && export A=1\nunset A\n{COMMAND}",
    "no-break spaces": COMMAND.replace(" ", "\u00a0"),
    "curly quotes": COMMAND.replace("phi-2", "\u201cphi-2\u201d").replace("fsdp", "\u2018fsdp\u2019"),
    "typeset dashes": COMMAND.replace("--", "\u2014"),
    "colours": f"\x1b[1;32m$\x1b[0m {COMMAND}",
    "equals and dashes": f"torchrun --nproc_per_node=4 {SCRIPT} --model-name=phi-2 --distributed_mode=fsdp --compile=thunder",
    "abbreviated": f"torchrun --nproc 4 {SCRIPT} --model phi-2 --dist fsdp --comp thunder",
    "module": f"/usr/bin/python3.10 -u -m torch.distributed.run --nproc-per-node 4 -m thunder.benchmarks.benchmark_litgpt {FLAGS}",
    "no-python": f"torchrun --standalone --no-python --tee 3 --nproc-per-node 4 python a/{SCRIPT} {FLAGS}",
    "redirects": f"cd x && torchrun --nproc-per-node 4 {SCRIPT} 2>&1 {FLAGS} | tee log > /dev/null &",
    "variables": f'N=4\nREST="--distributed_mode fsdp"\ntorchrun --nproc-per-node $N {SCRIPT} --model_name "${{M:-phi-2}}" $REST --compile thunder',
    "array": f'```\nARGS=(\n  --model_name phi-2\n  --distributed_mode fsdp\n)\ntorchrun --nproc-per-node 4 {SCRIPT} "${{ARGS[@]}}" --compile thunder\n```',
    "kept in a variable": f'JOB="{BROKEN}"',
    "run from a variable": f'JOB="python {SCRIPT} {FLAGS}"\nsrun -N1 --ntasks-per-node=4 $JOB',
    "in a container": f'docker run --gpus all image bash -c "{COMMAND}"',
    "beside one commented out": f"```\n# {COMMAND} --n_layers 3\n{COMMAND}  # the one that I ran\n```",
    "beside a template's hint": f"<!-- {COMMAND} --n_layers 3 -->\n{COMMAND}",
    "JSON": json.dumps({"title": "It fails", "body": f"```\r\n{COMMAND}\r\n```"}),
    "UTF-16": COMMAND.encode("utf-16"),
}


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_every_spelling_gives_one_case(text):
    case = imported(text).case

    assert [case[key] for key in ("nodes", "gpus_per_node", "model", "start")] == [1, 4, "phi-2", "own"]
    assert (case["flags"], case.get("env")) == ({"distributed_mode": "fsdp"}, None)
    assert case["variants"] == {"eager": {}, "thunder": {"flags": {"compile": "thunder"}}}


BARE = f"python {SCRIPT} {FLAGS}"


@pytest.mark.parametrize(
    ("text", "nodes", "gpus", "question"),
    [
        (f"torchrun --nnodes 3 --nproc-per-node 2 {SCRIPT} {FLAGS}", 3, 2, None),
        (f"srun -N 2 --ntasks-per-node 1 torchrun --nproc-per-node 4 {SCRIPT} {FLAGS}", 2, 4, None),
        (f"srun --nodes=4 --ntasks=8 {BARE}", 4, 2, None),
        (f"#SBATCH --nodes=3\n#SBATCH --gres=gpu:h100:4\nsrun {BARE}", 3, 4, None),
        (f"#SBATCH -N 2\n#SBATCH -n 8\n#SBATCH --gres=gpu:8\nsrun {BARE}", 2, 4, "which GPUs per node"),
        (f"    #SBATCH -N 2 --gpus-per-node 2\n\nAt home:\n\n{BARE}", 2, 2, "headers go with this command"),
        (f"mpirun -np 4 {BARE}", 1, 4, None),
        (f"On two nodes of 4 A100s:\n\n{BARE}", 2, 4, None),
        (f"3 nodes, 2 GPUs per node.\n\n{BARE}", 3, 2, None),
        (f"4\u00d78 H200.\n\n{BARE}", 4, 8, None),
        (f"With 4xH100; a single GPU is fine.\n\n{BARE}", 1, 4, None),
        (f"python {SCRIPT} --model_name phi-2 --compile thunder", 1, 1, None),
        (f"On 32 GPUs.\n\n{BARE}", 4, 8, "how many GPUs does a node have"),
        (BARE, 1, 8, "how many nodes"),
        (f"torchrun --nproc-per-node gpu {SCRIPT} {FLAGS}", 1, 8, "does not give a single usable number"),
        (f"torchrun --nnodes 2:4 --nproc-per-node 8 {SCRIPT} {FLAGS}", 2, 8, "does not give a single usable number"),
        (f"It takes 3 nodes.\n\ntorchrun --nnodes 2 --nproc-per-node 8 {SCRIPT} {FLAGS}", 2, 8, "which node count"),
        (f"On 16 GPUs.\n\n{COMMAND}", 1, 4, "which GPU count"),
    ],
)
def test_the_topology_is_stated_and_any_guess_is_asked(text, nodes, gpus, question):
    draft = imported(text)

    assert (draft.case["nodes"], draft.case["gpus_per_node"]) == (nodes, gpus)
    assert asks(draft, question) if question else not (asks(draft, "node") or asks(draft, "GPU"))


@pytest.mark.parametrize(
    "text",
    [
        f"{COMMAND}_cudnn\n\n{COMMAND.replace('thunder', 'inductor')}",
        f"for c in thunder_cudnn inductor; do\n  {COMMAND.replace('thunder', '$c')}\ndone",
        COMMAND.replace("thunder", "{thunder_cudnn,inductor}"),
    ],
)
def test_several_commands_become_variants_with_the_reference_first(text):
    case = imported(text).case

    assert case["flags"] == {"distributed_mode": "fsdp"}
    assert [variant["flags"]["compile"] for variant in case["variants"].values()] == ["inductor", "thunder_cudnn"]


def test_commands_of_two_models_are_never_compared_with_each_other():
    case = imported(f"The loss differs.\n\n{COMMAND}\n{COMMAND.replace('phi-2', 'pythia-1b')}").case

    both = {"variants": ["eager", "thunder"]}
    assert case["matrix"] == {"phi-2": both, "pythia-1b": {"model": "pythia-1b", **both}}


def test_a_variable_that_differs_makes_a_variant():
    case = imported(f"export NCCL_ALGO=Ring\n{COMMAND}\nNVFUSER_DISABLE=fma {COMMAND}").case

    assert case["env"] == {"NCCL_ALGO": "Ring"}
    assert [variant.get("env") for variant in case["variants"].values()] == [None, None, {"NVFUSER_DISABLE": "fma"}]


@pytest.mark.parametrize(
    ("more", "question"),
    [
        ("--fancy 1", "--fancy is unknown"),
        ("--m 2", "--m could be"),
        ("--max_iters many", "--max_iters many is left out"),
        ("--n_layers <LAYERS>", "does not give its value"),
        ("--low_precision_mode fp8-delayed-te", "FP8"),
        ("--global_batch_size 7", "not a multiple"),
        ("--compile thunder", None),
        ("--distributed_mode fsdp2 --distributed_mode fsdp", "given twice"),
        ("and so on", "left out: and so on"),
    ],
)
def test_what_a_case_cannot_take_is_left_out_and_asked(more, question):
    draft, plain = imported(f"{COMMAND} {more}"), imported(COMMAND)

    assert draft.case == plain.case
    assert asks(draft, question) if question else draft.questions == plain.questions


@pytest.mark.parametrize(
    ("text", "question"),
    [
        (f"{COMMAND}\n\nAdding `--checkpoint_activations True` breaks it.", "need --checkpoint_activations True"),
        (f"{COMMAND}\n\nThat is with NVFUSER_DISABLE=fma set.", "need NVFUSER_DISABLE=fma"),
        (f"A workaround:\n\n    export NCCL_ALGO=Tree\n\nThen:\n\n    {COMMAND}", "NCCL_ALGO is set apart"),
        (f"```\nif true; then\nA=1\nfi\n{COMMAND}\n```", "conditions are not evaluated"),
        (f"```\n$ {COMMAND}\n# {COMMAND}_cudnn\n```", "commented out, or after a root prompt"),
        (f"The loss differs.\n\n{COMMAND} --seed 1\n{COMMAND.replace('thunder', 'eager')}", "in its seed"),
        (f"{COMMAND}\n{COMMAND.replace('thunder', 'eager')}\n\n    KeyError: 'x'", "which command fails"),
    ],
)
def test_what_may_or_may_not_belong_to_the_run_is_asked(text, question):
    assert asks(imported(text), question)


def test_nothing_is_executed_and_no_variable_can_load_code_or_leak():
    prefix = "A=$(touch ran) LD_PRELOAD=evil.so PYTHONPATH=. HF_TOKEN=hunter22 B=/tmp/x"
    Path("report.md").write_text(f"```\n{prefix} {COMMAND} --seed `touch ran`; touch ran\n```")

    result = repro("import", "report.md")

    assert (result.returncode, Path("ran").exists()) == (0, False)
    assert "env:" not in result.stdout and "hunter22" not in result.stdout + result.stderr
    assert all(
        f"variable {name} is left out" in result.stderr for name in ("A", "LD_PRELOAD", "PYTHONPATH", "HF_TOKEN")
    )
