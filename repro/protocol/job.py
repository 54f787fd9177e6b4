"""Defines `job.json`, which tells the worker how to train one variant. It states every choice explicitly."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any, Literal

from repro.protocol.virtual_gpu import VirtualGpu
from repro.registry.models import LITGPT, MODEL_FAMILIES, ModelFamily

FORMAT = 1

Dtype = Literal["bfloat16", "float32"]
ComputeDtype = Literal["bfloat16", "float16", "float32"]
Backend = Literal["gloo", "nccl", "fake"]
Start = Literal["own", "shared"]
Role = Literal["main", "control"]
PassName = Literal["main", "control", "main-precise", "control-precise"]
OptimizerName = Literal["adamw", "adam", "sgd"]
ShardingKind = Literal["none", "ddp", "fsdp1", "fsdp2", "thunder_ddp", "thunder_fsdp"]
CompilerKind = Literal["eager", "inductor", "thunder_jit", "thunder_fx"]

TOKENS = 100
"""LitGPT batches use this many distinct token ids, whatever the size of the vocabulary."""

DEFAULT_EXECUTORS = "default"
"""In a list of executors, this name stands for those that the installed Thunder enables by default."""


@dataclass(frozen=True)
class ModelConfig:
    """The model that a job trains."""

    name: str
    """The name of a LitGPT config, or of one of the job's files."""
    config: dict[str, Any]
    """Overrides of the named LitGPT config."""
    tie_embeddings: bool
    dtype: Dtype | None
    """The dtype to convert the model to. None leaves it in the dtype in which it was built."""
    on_meta: bool
    """Whether to build on the meta device and leave it to the sharding wrapper to initialize the weights."""
    kind: str = LITGPT.name
    arguments: list[str] = field(default_factory=list)
    """The command-line arguments of a script."""

    def __post_init__(self) -> None:
        if self.kind not in MODEL_FAMILIES:
            raise ValueError(f"'{self.kind}' is not a model family")

    @property
    def family(self) -> ModelFamily:
        """The row that `kind` names."""
        return MODEL_FAMILIES[self.kind]


@dataclass(frozen=True)
class ShardingConfig:
    """How the model is distributed over the ranks."""

    kind: ShardingKind
    group_size: int = 1
    """How many ranks hold one copy of the model between them."""
    hybrid: bool = False
    reshard_after_forward: bool = False
    bucketing: Literal["none", "layer", "block", "size"] = "none"
    bucket_params: float | None = None
    ddp_bucket_mb: float | None = None
    shard_outer_modules: bool = False
    """Whether FSDP2 makes separate units of the embedding, the last norm and the head."""
    after_compile: bool = False
    tp_size: int = 1
    """How many neighbouring ranks split each layer between them. `kind` and `group_size` apply across such groups."""
    sequence_parallel: bool = False


@dataclass(frozen=True)
class CompilerConfig:
    """How the model is compiled."""

    kind: CompilerKind
    executors: list[str]
    recompute_saved: bool = False
    """Whether to use Thunder's own form of activation checkpointing, which needs no wrapper."""
    dump_traces: bool = False
    raises_cache_size: bool = True
    """Whether Dynamo, if it is used, may compile a function more often than its default allows."""


@dataclass(frozen=True)
class TrainingConfig:
    """The steps, batches and hyperparameters of the training."""

    steps: int
    warmup_steps: int
    micro_batch_size: int
    accumulation: int
    distinct_samples: int
    """Sample `i` of a global batch is drawn with the key `i % distinct_samples`."""
    dynamic_lengths: bool
    no_sync: bool
    checkpoint_activations: bool
    prefer_cudnn_attention: bool
    seed: int
    learning_rate: float
    weight_decay: float
    betas: list[float]
    grad_clip: float | None = None
    """If set, the gradients are scaled down to at most this L2 norm of all of them together."""


@dataclass(frozen=True)
class OptimizerConfig:
    """The optimizer. Its learning rate, weight decay and betas are in `TrainingConfig`."""

    name: OptimizerName = "adamw"
    implementation: Literal["fused", "foreach", "loop"] | None = None
    """None makes the choice of Thunder's benchmark: fused on a GPU, and a loop on the CPU."""
    momentum: float = 0.0


@dataclass(frozen=True)
class MixedPrecision:
    """The dtypes that are computed in, where they are not those of the stored weights."""

    param_dtype: ComputeDtype | None = None
    """The dtype to which FSDP casts the weights that it gathers."""
    reduce_dtype: ComputeDtype | None = None
    """The dtype in which FSDP reduces the gradients."""
    autocast: ComputeDtype | None = None

    @property
    def dtypes(self) -> list[str]:
        """Those that are set."""
        return [dtype for dtype in (self.param_dtype, self.reduce_dtype, self.autocast) if dtype]


@dataclass(frozen=True)
class CheckpointConfig:
    """A distributed checkpoint that a job saves after its last step, or loads in order to go on from it."""

    step: int
    """The step after which it is saved."""
    saved_ranks: int
    reuses_state_dict: bool
    """Whether the model's state dict is taken once, before training, and not anew for the checkpoint."""
    load_from: str | None = None
    """In the job that loads it, the name of the launch beside this one that saved it."""


@dataclass(frozen=True)
class Pass:
    """One training run from step 1. A later pass reuses the compiled model with its state reset."""

    role: Role
    start: Start


def precise_pass(role: PassName) -> PassName:
    """Return the name of the pass that repeats `role` in a higher precision."""
    return "main-precise" if role == "main" else "control-precise"


@dataclass(frozen=True)
class ProfilingConfig:
    """The settings of a job that measures memory and time. It reads no value, since that could disturb a figure."""

    growth_steps: int
    """The number of extra steps, after each of which garbage is collected and what is left is counted."""
    explain: bool
    """Whether to trace every allocation of one extra step."""
    dump_snapshot: bool


@dataclass(frozen=True)
class Job:
    """Everything that the ranks of one launch need to know."""

    format: int
    device: Literal["cpu", "cuda"]
    backend: Backend
    """With `fake`, one process stands in for rank 0 and no collective moves any data. gloo ranks share one GPU."""
    ranks: int
    model: ModelConfig
    sharding: ShardingConfig
    compiler: CompilerConfig
    training: TrainingConfig
    passes: list[Pass]
    shared_start_dtype: Dtype
    """The shared initial weights are rounded to this, so that variants of different dtypes can all hold them."""
    sample_limit: int
    """Tensors with more elements than this are recorded as a sample."""
    collective_timeout: float
    measuring: ProfilingConfig | None
    """The settings for profiling, or None for a job that records values."""
    pooled_samples: int | None = None
    """If set, rank 0 writes each snapshot for all ranks, as sketches and a sample of about this many elements.

    Otherwise the worker does that only for a model that it finds too large to record whole.
    """
    optimizer: OptimizerConfig = OptimizerConfig()
    files: dict[str, str] = field(default_factory=dict)
    """The text of a workload or a script, and of the files that come with it, by name."""
    history_rows: int = 0
    """Each pass sketches its tensors step by step, for as many steps as fit in about this many sketches."""
    calibrate_up_to: int = 0
    """If parameters times ranks are within this and memory suffices, each pass is repeated in a higher precision."""
    reload: bool = False
    """Whether to export the state after the main pass and load it into an unwrapped model."""
    virtual_gpu: VirtualGpu | None = None
    """If set, the job runs on this stand-in for a GPU and its libraries, NCCL among them."""
    allow_tf32: bool = True
    """Whether a GPU may multiply float32 matrices in TF32, as it does in Thunder's benchmark."""
    watches_collectives: bool = False
    """Whether the ranks of a script log their collectives, and end the launch if they are in a deadlock."""
    mixed_precision: MixedPrecision = MixedPrecision()
    checkpoint: CheckpointConfig | None = None
    perturbation: str | None = None
    """If set, each initial weight of a script is moved by one rounding step of this dtype."""
    rehearses: bool = False
    """Whether this is a job of scale `full` in which virtual GPUs take the place of the real ones."""
    keeps_flight_record: bool = False
    """Whether torch's flight recorder is on, and each rank dumps it if the launch stalls."""
    probes_site: bool = False
    """Whether the ranks only measure their nodes for `repro doctor`, and train nothing."""

    @property
    def observes_script(self) -> bool:
        """Whether the values of a script's own training are recorded."""
        return self.model.family.trains_itself and self.history_rows > 0

    @property
    def steps_to_take(self) -> range:
        """The numbers of the steps that each pass takes."""
        done = self.checkpoint.step if self.checkpoint and self.checkpoint.load_from else 0
        return range(done + 1, self.training.steps + 1)

    @property
    def computes_on_virtual_gpu(self) -> bool:
        """Whether every rank runs on a virtual GPU, with values that the CPU computes and gloo in place of NCCL."""
        return self.virtual_gpu is not None and self.virtual_gpu.computing_devices > 0

    @property
    def rank_0_only(self) -> bool:
        """Whether one process stands in for rank 0, so that no collective moves any data."""
        return self.backend == "fake" or (self.virtual_gpu is not None and not self.computes_on_virtual_gpu)

    @property
    def processes(self) -> int:
        """The number of ranks that are really started."""
        return 1 if self.rank_0_only else self.ranks

    @property
    def dp_size(self) -> int:
        """The number of data-parallel ranks, which divide the global batch between them."""
        return self.ranks // self.sharding.tp_size

    def dp_rank(self, rank: int) -> int:
        """Return which part of the global batch a global rank trains on."""
        return rank // self.sharding.tp_size

    def records_batches(self, rank: int) -> bool:
        """Return whether a rank is the first of those that train on the same batches, and so speaks for them."""
        return rank % self.sharding.tp_size == 0

    @property
    def uses_real_gpu(self) -> bool:
        """Whether the job needs a physical GPU."""
        return self.device == "cuda" and self.virtual_gpu is None

    @property
    def uses_tf32(self) -> bool:
        """Whether float32 matrices are multiplied with only as many significant bits as float16 has."""
        return self.allow_tf32 and self.device == "cuda"

    @property
    def uses_thunder(self) -> bool:
        """Whether Thunder compiles the model."""
        return self.compiler.kind in ("thunder_jit", "thunder_fx")

    @classmethod
    def from_json(cls, text: str) -> Job:
        """Parse the text of a `job.json`, including one that an older release wrote."""
        data = json.loads(text)
        sections = {
            "model": ModelConfig,
            "sharding": ShardingConfig,
            "compiler": CompilerConfig,
            "training": TrainingConfig,
        }
        data.update({key: section(**data[key]) for key, section in sections.items()})
        data["passes"] = [Pass(**fields) for fields in data["passes"]]
        data["optimizer"] = OptimizerConfig(**data.get("optimizer", {}))
        data["mixed_precision"] = MixedPrecision(**data.get("mixed_precision", {}))
        data["checkpoint"] = CheckpointConfig(**data["checkpoint"]) if data.get("checkpoint") else None
        data["measuring"] = data["measuring"] and ProfilingConfig(**data["measuring"])
        data["virtual_gpu"] = VirtualGpu(**data["virtual_gpu"]) if data.get("virtual_gpu") else None
        return cls(**data)
