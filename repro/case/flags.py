"""The flags of Thunder's `benchmark_litgpt.py`, as a case may state them. `resolve_flags` gives them their meaning."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from repro.protocol.job import ComputeDtype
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
    "nsys_enabled": _PROFILER,
    "profiler_start": _PROFILER,
    "profiler_stop": _PROFILER,
    "return_metrics_as_json": _METRICS,
    "json_path": _METRICS,
}
"""The flags that are accepted only at their defaults, each with the reason why it is not supported."""


class Flags(Schema):
    """The flags of Thunder's benchmark_litgpt.py. They mean what they meant on the case's date."""

    model_config = {"protected_namespaces": ()}
    aliases: ClassVar[dict[str, str]] = {"n_layer": "n_layers", "lr": "learning_rate", "max_grad_norm": "grad_clip"}

    model_name: str | None = None
    """Another way to state the case's `model`."""
    compile: str = "eager"
    """The compiler: eager, inductor, or thunder joined by _ to dynamo, jit, inductor, inductor_cat or cudnn."""
    distributed_mode: Literal["none", "ddp", "fsdp", "fsdp2"] = "none"
    shard_mode: Literal["zero2", "zero3", "hybrid_zero2", "hybrid_zero3"] = "zero2"
    sharding_size: PositiveInt | None = None
    """In a hybrid shard_mode, the number of ranks that one copy of the model is sharded over."""
    bucketing_mode: Literal["none", "layer", "block", "size"] | None = None
    fsdp_bucket_params: PositiveFloat | None = None
    """With bucketing_mode size, the smallest number of parameters in an FSDP unit."""
    ddp_bucket_size: PositiveFloat = 256
    """The size of DDP's gradient buckets, in MB."""
    micro_batch_size: PositiveInt = 1
    global_batch_size: PositiveInt | None = None
    """If this exceeds micro_batch_size times the world size, gradients are accumulated."""
    skip_data_sync: bool = False
    """Use no_sync on all but the last micro-step."""
    checkpoint_activations: bool = False
    n_layers: PositiveInt | None = None
    block_size: PositiveInt | None = None
    """The sequence length."""
    max_iters: PositiveInt = 45
    warmup_iters: NonNegativeInt | None = None
    """The steps that timings leave out. The default is 25, or all steps but the last if there are fewer."""
    dynamic: bool = False
    """Draw each sequence's length at random."""
    use_sdpa: bool = False
    """Prefer cuDNN's attention."""
    use_hf: bool = False
    """Train the transformers model that LitGPT's config of this name was made from."""
    dump_thunder_traces: bool = False
    """Leave rank 0's final traces in the run folder."""
    dump_memory_snapshot: bool = False
    """On a GPU, leave the allocator's history of one step in the run folder."""

    learning_rate: NonNegativeFloat = 5e-4
    """The benchmark has no flag for this, weight_decay or seed. The defaults are its constants."""
    weight_decay: NonNegativeFloat = 0.1
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 1337
    tp_size: PositiveInt = 1
    """The number of ranks that split each layer by tensor parallelism. It goes with distributed_mode none or fsdp2."""
    sequence_parallel: bool = False
    """With tp_size, split the norms and the residual stream along the sequence."""
    param_dtype: ComputeDtype | None = None
    """The dtype to which PyTorch's FSDP casts the weights for the forward and the backward."""
    reduce_dtype: ComputeDtype | None = None
    """The dtype in which PyTorch's FSDP reduces the gradients. The default is param_dtype."""
    autocast: Literal["bfloat16", "float16"] | None = None
    """Run the forward under torch.autocast with this dtype."""
    grad_clip: PositiveFloat | None = None
    """Clip the gradients to this L2 norm before each optimizer step."""

    low_precision_mode: str = "none"
    use_torchao_fp8_linear: bool = False
    use_torchao_fp8_allgather: bool = False
    use_torchao_fp8_precompute_scale_for_fsdp: bool = False
    fp8_shard_intermediate_activation: bool = False
    nsys_enabled: bool = False
    profiler_start: int = 15
    profiler_stop: int = 15
    return_metrics_as_json: bool = False
    json_path: str = ""

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> "Flags":
        if names := self.changed(*REFUSED):
            raise key_error(names[0], f"the flag '{names[0]}' cannot be honoured: {REFUSED[names[0]]}")
        return self

    def changed(self, *names: str) -> list[str]:
        """Return those of the named flags whose value is not the default."""
        return [name for name in names if getattr(self, name) != Flags.model_fields[name].default]

    def stated(self) -> dict[str, Any]:
        """Return the flags that the file states, even at their defaults, since these override an earlier section."""
        return {name: getattr(self, name) for name in self.model_fields_set}
