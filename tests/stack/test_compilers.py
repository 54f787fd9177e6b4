"""Where a compiler cannot do what the flags meant on their date, the verdict says so."""

from pathlib import Path

import pytest

from tests.support import NEWEST, OLDEST, WORKLOAD, finding, not_held, run, write_case, write_workload_case

pytestmark = pytest.mark.stack

RECOMPUTED = {"compile": "thunder_dynamo", "checkpoint_activations": True}
RECOMPILING_WORKLOAD = f"""{WORKLOAD}
BLOCKS = [torch.nn.Linear]
LABEL = ""
plain_batch = make_batch

def make_batch(generator):
    global LABEL
    LABEL += "x"
    return plain_batch(generator)

def change(hidden):
    return hidden if LABEL != "" else -hidden
"""
"""Dynamo guards on the label, so it compiles the model again at every step."""


def test_thunderfx_notes_what_the_worker_replaced_and_that_dynamo_gave_up():
    Path("site/transformer_engine").mkdir(parents=True)
    Path("site/transformer_engine/__init__.py").write_text("raise ImportError('undefined symbol: _ZN3c10')")
    variant = {"flags": RECOMPUTED, "env": {"PYTHONPATH": str(Path("site").resolve())}}
    keys = {"stack": NEWEST, "date": "2024-10-15", "gpus_per_node": 1, "invariants": ["completes"]}
    case = write_workload_case(RECOMPILING_WORKLOAD, flags={"max_iters": 9}, variants={"fx": variant}, **keys)

    _, verdict = run(case)

    notes = "\n".join(verdict["notes"])
    assert not_held(verdict) == []
    assert "so PyTorch's checkpoint wrapper was used" in notes
    assert "so the worker hid it (ImportError: undefined symbol" in notes
    assert "Dynamo reached its limit" in notes


def test_a_thunder_that_cannot_recompute_is_not_blamed_for_a_crash():
    variants = {"jit": {"flags": RECOMPUTED | {"compile": "thunder"}}}
    keys = {"stack": OLDEST, "date": "2024-10-15", "gpus_per_node": 1, "invariants": ["completes"]}

    _, verdict = run(write_workload_case(RECOMPILING_WORKLOAD, variants=variants, **keys))

    assert verdict["status"] == "inconclusive"
    assert "no way to recompute activations" in finding(verdict, "jit", "completes")["summary"]


@pytest.mark.long
def test_the_thunder_of_october_2024_recomputes_by_its_own_option():
    compilers = {"jit": ("thunder", "fsdp"), "fx": ("thunder_dynamo", "ddp")}
    variants = {"plain": {}}
    for name, (text, mode) in compilers.items():
        flags = {"compile": text, "distributed_mode": mode, "dump_thunder_traces": True}
        variants |= {name: {"flags": flags}, f"{name}-recomputed": {"flags": RECOMPUTED | flags}}
    keys = {"stack": "2024-09", "date": "2024-10-15", "model": "pythia-14m", "invariants": ["loss", "gradients"]}
    case = write_case(flags={"max_iters": 2, "n_layers": 1}, variants=variants, **keys)

    _, verdict = run(case, "--pin", "lightning-thunder==0.2.0.dev20241013")

    def backward_length(variant):
        traces = Path("out/records", variant, "values/rank-0/traces").glob("*-backward.txt")
        return sum(len(trace.read_text().splitlines()) for trace in traces)

    assert not_held(verdict) == []
    assert all(backward_length(f"{name}-recomputed") > backward_length(name) for name in compilers)
