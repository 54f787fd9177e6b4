"""The flags of Thunder's `benchmark_litgpt.py`, as a case may give them."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from repro.utils.schema import Schema, key_error

_FP8 = "FP8 training is not supported"
_PROFILER = "there is no profiler hook"
_METRICS = "use `repro run --json`; the run folder holds every record"

REFUSED = {
    "low_precision_mode": _FP8,
    "use_torchao_fp8_linear": _FP8,
    "use_torchao_fp8_allgather": _FP8,
    "use_torchao_fp8_precompute_scale_for_fsdp": _FP8,
    "fp8_shard_intermediate_activation": _FP8,
    "use_hf": "only LitGPT's own models are supported",
    "nsys_enabled": _PROFILER,
    "profiler_start": _PROFILER,
    "profiler_stop": _PROFILER,
    "return_metrics_as_json": _METRICS,
    "json_path": _METRICS,
}
"""Flags that are accepted only at their defaults, with the reason."""


class Flags(Schema):
    """The flags of Thunder's benchmark_litgpt.py. They mean what they meant on the case's date."""

    model_config = {"protected_namespaces": ()}
    aliases: ClassVar[dict[str, str]] = {"n_layer": "n_layers", "lr": "learning_rate"}

    model_name: str | None = None
    """The same as the case's `model`."""
    compile: str = "eager"
    """eager, inductor, or thunder joined to any of dynamo, jit, inductor, inductor_cat and cudnn."""
    distributed_mode: Literal["none", "ddp", "fsdp", "fsdp2"] = "none"
    shard_mode: Literal["zero2", "zero3", "hybrid_zero2", "hybrid_zero3"] = "zero2"
    sharding_size: PositiveInt | None = None
    """In a hybrid mode, how many ranks share one copy of the model."""
    bucketing_mode: Literal["none", "layer", "block", "size"] | None = None
    fsdp_bucket_params: PositiveFloat | None = None
    """With bucketing_mode size, the fewest parameters in a unit."""
    ddp_bucket_size: PositiveFloat = 256
    """In MB."""
    micro_batch_size: PositiveInt = 1
    global_batch_size: PositiveInt | None = None
    """Above micro_batch_size times the ranks, gradients are accumulated."""
    skip_data_sync: bool = False
    """Use no_sync on all but the last micro-step."""
    checkpoint_activations: bool = False
    n_layers: PositiveInt | None = None
    block_size: PositiveInt | None = None
    """The sequence length."""
    max_iters: PositiveInt = 45
    warmup_iters: NonNegativeInt | None = None
    """Steps that timings leave out: 25, or all but the last where there are fewer."""
    dynamic: bool = False
    """Draw each sequence's length at random."""
    use_sdpa: bool = False
    """Prefer cuDNN's attention."""
    dump_thunder_traces: bool = False
    """Leave rank 0's final traces in the run folder."""
    dump_memory_snapshot: bool = False
    """On a GPU, leave the allocator's history of one step in the run folder."""

    learning_rate: NonNegativeFloat = 5e-4
    """A constant in the benchmark, as are weight_decay and seed."""
    weight_decay: NonNegativeFloat = 0.1
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 1337

    low_precision_mode: str = "none"
    use_torchao_fp8_linear: bool = False
    use_torchao_fp8_allgather: bool = False
    use_torchao_fp8_precompute_scale_for_fsdp: bool = False
    fp8_shard_intermediate_activation: bool = False
    use_hf: bool = False
    nsys_enabled: bool = False
    profiler_start: int = 15
    profiler_stop: int = 15
    return_metrics_as_json: bool = False
    json_path: str = ""

    @model_validator(mode="after")
    def _refuse(self) -> "Flags":
        for name, reason in REFUSED.items():
            if getattr(self, name) != Flags.model_fields[name].default:
                raise key_error(name, f"the flag '{name}' cannot be honoured: {reason}")
        return self

    def stated(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.model_fields_set}
