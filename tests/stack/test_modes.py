"""Every way to shard and compile must train as one unsharded eager rank does on the same global batch."""

import json
from pathlib import Path

import pytest

from tests.support import NEWEST, OLDEST, not_held, results, run, write_case

pytestmark = pytest.mark.stack

FLAGS = {"max_iters": 3, "n_layers": 1}
UNSYNCED = {"skip_data_sync": True, "global_batch_size": 8}
HYBRID = {"shard_mode": "hybrid_zero3", "sharding_size": 2, "checkpoint_activations": True}


def compare(stack, variants, flags=None, **keys):
    variants = {"plain": {}} | {name: {"flags": variant_flags} for name, variant_flags in variants.items()}
    return run(write_case(stack=stack, flags=FLAGS | (flags or {}), variants=variants, **keys))


def assert_all_agree(code, verdict):
    assert not_held(verdict) == []
    assert (code, verdict["status"]) == (0, "not_reproduced")


def record(variant, name):
    return json.loads(Path("out/records", variant, "values/rank-0/main", name).read_text())


def layout(variant):
    return record(variant, "end.json")[0]["layout"]


@pytest.mark.parametrize("stack", [OLDEST, NEWEST])
def test_pytorch_wrappers_with_accumulation_no_sync_and_checkpointing(stack):
    variants = {"ddp": {"distributed_mode": "ddp"}, "fsdp1": {"distributed_mode": "fsdp", **HYBRID}}
    if stack == NEWEST:
        variants["fsdp2"] = {"distributed_mode": "fsdp2", **HYBRID}

    assert_all_agree(*compare(stack, variants, UNSYNCED, gpus_per_node=4, model="pythia-1b", dtype="float32"))
    assert [layout(name) for name in variants] == ["whole", "flat", "dtensor"][: len(variants)]


def test_thunder_wrappers_of_july_2024_with_no_sync():
    thunder = {"compile": "thunder", "dump_thunder_traces": True}
    variants = {"ddp": {"distributed_mode": "ddp", **thunder}, "fsdp": {"distributed_mode": "fsdp", **thunder}}

    code, verdict = compare(OLDEST, variants, UNSYNCED)

    assert_all_agree(code, verdict)
    assert any("the worker averaged" in note for note in verdict["notes"])
    assert "reduce_scatter" in Path("out/records/fsdp/values/rank-0/traces/0-backward.txt").read_text()


def test_the_newest_thunder_with_padded_shards_and_tied_weights():
    variants = {
        "ddp": {"distributed_mode": "ddp", "compile": "thunder_jit"},
        "fsdp": {"distributed_mode": "fsdp", "compile": "thunder_jit", "shard_mode": "zero3"},
        "fx": {"distributed_mode": "fsdp2", "compile": "thunder"},
    }

    assert_all_agree(*compare(NEWEST, variants, config={"padded_vocab_size": 32001, "tie_embeddings": True}))
    assert record("fsdp", "end.json")[0]["local_shape"] == [129, 64]
    assert record("fx", "summary.json")["executors_used"] == ["torch"]
    assert "nvfuser" in record("fx", "../executors-missing.json")


def test_torch_compile():
    variants = {"inductor": {"distributed_mode": "fsdp", "compile": "inductor"}}

    assert_all_agree(*compare(NEWEST, variants))
    assert record("inductor", "summary.json")["executors_used"] == ["inductor"]


def test_experts_on_three_ranks_with_sequences_of_any_length_and_a_control():
    variants = {"fsdp2": {"distributed_mode": "fsdp2"}}
    keys = {"model": "Mixtral-8x7B-v0.1", "dtype": "float32", "gpus_per_node": 3, "start": "own"}

    _, verdict = compare(NEWEST, variants, {"dynamic": True}, **keys)

    assert verdict["cause"]["kind"] == "initial_weights"
    assert results(verdict, "fsdp2", "control") == {"weights": "held", "loss": "held", "gradients": "held"}


def test_a_real_defect_is_caught_the_newest_thunder_fsdp_drops_gradients_under_no_sync():
    variants = {"fsdp": {"distributed_mode": "fsdp", "compile": "thunder_jit"}}

    code, verdict = compare(NEWEST, variants, UNSYNCED)

    assert (code, verdict["status"], verdict["cause"]["kind"]) == (1, "failed_differently", "gradients")
    assert results(verdict, "fsdp")["weights"] == "violated"
