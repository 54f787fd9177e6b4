from datetime import date

import pytest

from repro.case.flags import Flags
from repro.case.resolve_flags import resolve_flags
from repro.protocol.job import CompilerConfig


def resolved_on(day="2024-07-24", nodes=1, same_batches=False, **flags):
    flags = Flags.model_validate({"distributed_mode": "fsdp"} | flags)
    return resolve_flags(flags, date.fromisoformat(day), nodes, 8, same_batches, tied=False)


@pytest.mark.parametrize(
    ("day", "text", "compiler", "sharding", "after_compile"),
    [
        ("2024-07-24", "inductor", "inductor", "fsdp1", False),
        ("2024-08-20", "thunder", "thunder_jit", "thunder_fsdp", False),
        ("2024-08-14", "thunder_dynamo", "thunder_jit", "thunder_fsdp", False),
        ("2024-08-15", "thunder_dynamo", "thunder_fx", "fsdp1", False),
        ("2024-08-21", "thunder", "thunder_jit", "thunder_fsdp", True),
        ("2024-08-21", "dynamo+thunder", "thunder_fx", "fsdp1", False),
        ("2025-12-10", "thunder", "thunder_jit", "thunder_fsdp", True),
        ("2025-12-11", "thunder", "thunder_fx", "fsdp1", False),
        ("2025-12-11", "thunder-jit", "thunder_jit", "thunder_fsdp", True),
    ],
)
def test_compile_means_what_it_meant_that_day(day, text, compiler, sharding, after_compile):
    resolved = resolved_on(day, compile=text)
    assert (resolved.compiler.kind, resolved.sharding.kind, resolved.sharding.after_compile) == (
        compiler,
        sharding,
        after_compile,
    )


@pytest.mark.parametrize(
    ("day", "text", "executors"),
    [
        ("2024-07-24", "thunder", ["sdpa", "nvfuser", "torch"]),
        ("2024-07-24", "thunder_inductor_cat_cudnn", ["cudnn", "torchcompile_cat", "nvfuser", "torch"]),
        ("2024-08-18", "thunder_cudnn_dynamo", ["cudnn", "nvfuser", "torch"]),
        ("2024-09-19", "thunder_inductor_cat_cudnn_dynamo", ["torchcompile_cat", "default"]),
        ("2024-09-19", "inductor+thunder", ["torchcompile", "default"]),
    ],
)
def test_executors(day, text, executors):
    assert resolved_on(day, compile=text).compiler.executors == executors


def test_defaults_that_changed():
    assert [resolved_on(day).sharding.bucketing for day in ("2024-10-30", "2024-10-31")] == ["none", "block"]
    fsdp2 = [resolved_on(day, distributed_mode="fsdp2").sharding for day in ("2024-09-25", "2024-09-26")]
    assert [sharding.shard_outer_modules for sharding in fsdp2] == [False, True]


@pytest.mark.parametrize(
    ("flags", "note"),
    [
        ({"compile": "thunder", "checkpoint_activations": True}, "checkpoint_activations has no effect under Thunder"),
        ({"day": "2024-10-15", "compile": "thunder", "checkpoint_activations": True}, "Thunder's own recomputation"),
        ({"compile": "thunder_dynamo"}, "'dynamo' in compile has no effect"),
        ({"distributed_mode": "ddp", "shard_mode": "zero3"}, "shard_mode has no effect"),
        ({"day": "2024-09-19", "distributed_mode": "fsdp2", "bucketing_mode": "block"}, "bucketing_mode has no effect"),
        ({"day": "2024-04-01"}, "meanings of July 2024"),
    ],
)
def test_what_the_benchmark_passes_over_is_said(flags, note):
    (only_note,) = resolved_on(**flags).notes
    assert note in only_note


@pytest.mark.parametrize(
    ("day", "text", "wrapper", "option"),
    [
        ("2024-09-28", "thunder", False, False),
        ("2024-09-29", "thunder", False, True),
        ("2025-01-07", "thunder", False, True),
        ("2025-01-08", "thunder", True, True),
        ("2025-01-23", "thunder", True, True),
        ("2025-01-24", "thunder", True, False),
        ("2024-09-28", "thunder_dynamo", False, False),
        ("2024-09-29", "thunder_dynamo", False, True),
        ("2024-10-30", "thunder_dynamo", False, True),
        ("2024-10-31", "thunder_dynamo", True, False),
        ("2024-07-24", "inductor", True, False),
        ("2024-10-15", "eager", True, False),
    ],
)
def test_how_activations_are_checkpointed(day, text, wrapper, option):
    for is_asked, expected in ((True, (wrapper, option)), (False, (False, False))):
        resolved = resolved_on(day, compile=text, checkpoint_activations=is_asked)
        assert (resolved.training.checkpoint_activations, resolved.compiler.recompute_saved) == expected


@pytest.mark.parametrize("mode", ["none", "ddp", "fsdp", "fsdp2"])
def test_dynamos_cache_size_is_raised_for_inductor_and_for_thunderfx_only_under_fsdp2(mode):
    inductor, thunderfx = (
        resolved_on("2024-09-19", compile=text, distributed_mode=mode) for text in ("inductor", "thunder_dynamo")
    )
    assert (inductor.compiler.raises_cache_size, thunderfx.compiler.raises_cache_size) == (True, mode == "fsdp2")


def test_a_job_that_does_not_state_the_cache_size_still_raises_it():
    assert CompilerConfig(kind="thunder_fx", executors=["default"]).raises_cache_size


def test_accumulation_and_batches():
    sharded = resolved_on(micro_batch_size=2, global_batch_size=64)
    alone = resolved_on(micro_batch_size=2, global_batch_size=64, distributed_mode="none")
    assert (sharded.ranks, sharded.training.accumulation, sharded.training.distinct_samples) == (8, 4, 64)
    assert (alone.ranks, alone.training.accumulation, alone.training.distinct_samples) == (1, 32, 64)
    assert resolved_on(global_batch_size=64, same_batches=True).training.distinct_samples == 8


def test_hybrid_fsdp1_shards_within_a_node_by_default():
    assert resolved_on(nodes=2, shard_mode="hybrid_zero3").sharding.group_size == 8


@pytest.mark.parametrize(
    ("day", "flags", "on_meta"),
    [
        ("2024-08-20", {"compile": "thunder"}, True),
        ("2024-09-01", {"compile": "thunder"}, False),
        ("2024-09-01", {}, True),
        ("2024-09-15", {"compile": "thunder"}, True),
        ("2024-09-15", {"distributed_mode": "ddp"}, False),
    ],
)
def test_where_the_model_is_built(day, flags, on_meta):
    assert resolved_on(day, **flags).on_meta == on_meta
