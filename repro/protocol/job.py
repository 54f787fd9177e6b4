"""`job.json`: one variant's training, with every choice explicit."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any, Literal

from repro.protocol.virtual_gpu import VirtualGpu
from repro.registry.models import LITGPT, MODEL_FAMILIES, ModelFamily

FORMAT = 1

Dtype = Literal["bfloat16", "float32"]
Backend = Literal["gloo", "nccl", "fake"]
Start = Literal["own", "shared"]
Role = Literal["main", "control"]
PassName = Literal["main", "control", "main-precise", "control-precise"]
OptimizerName = Literal["adamw", "adam", "sgd"]
ShardingKind = Literal["none", "ddp", "fsdp1", "fsdp2", "thunder_ddp", "thunder_fsdp"]
CompilerKind = Literal["eager", "inductor", "thunder_jit", "thunder_fx"]

TOKENS = 100
"""Batches use this many token ids, whatever the vocabulary."""

DEFAULT_EXECUTORS = "default"
"""Stands, in a list of executors, for those that the installed Thunder enables by itself."""


@dataclass(frozen=True)
class ModelConfig:
    name: str
    """A LitGPT config's, or one of the job's files."""
    config: dict[str, Any]
    """Overrides of the named LitGPT config."""
    tie_embeddings: bool
    dtype: Dtype | None
    """None leaves a workload its own."""
    on_meta: bool
    """Build on the meta device and leave it to the sharding wrapper to fill the weights in."""
    kind: str = LITGPT.name
    arguments: list[str] = field(default_factory=list)
    """A script's."""

    def __post_init__(self) -> None:
        if self.kind not in MODEL_FAMILIES:
            raise ValueError(f"'{self.kind}' is not a model family")

    @property
    def family(self) -> ModelFamily:
        """The row that `kind` names."""
        return MODEL_FAMILIES[self.kind]


@dataclass(frozen=True)
class ShardingConfig:
    kind: ShardingKind
    group_size: int = 1
    """How many ranks hold one copy of the model between them."""
    hybrid: bool = False
    reshard_after_forward: bool = False
    bucketing: Literal["none", "layer", "block", "size"] = "none"
    bucket_params: float | None = None
    ddp_bucket_mb: float | None = None
    shard_outer_modules: bool = False
    """FSDP2: the embedding, the last norm and the head are units of their own."""
    after_compile: bool = False


@dataclass(frozen=True)
class CompilerConfig:
    kind: CompilerKind
    executors: list[str]
    recompute_saved: bool = False
    """thunder.jit's own form of activation checkpointing."""
    dump_traces: bool = False


@dataclass(frozen=True)
class TrainingConfig:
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


@dataclass(frozen=True)
class OptimizerConfig:
    name: OptimizerName = "adamw"
    implementation: Literal["fused", "foreach", "loop"] | None = None
    """None for the benchmark's choice: fused on a GPU, and a loop on the CPU."""
    momentum: float = 0.0


@dataclass(frozen=True)
class Pass:
    """One training from step 1. A later pass reuses the compiled model with its state reset."""

    role: Role
    start: Start


def precise_pass(role: Role) -> PassName:
    """The name of the pass that repeats `role` in a higher precision."""
    return "main-precise" if role == "main" else "control-precise"


@dataclass(frozen=True)
class ProfilingConfig:
    """A job that measures memory and time. It trains once, and reads no value that could disturb a figure."""

    growth_steps: int
    """Further steps, after each of which garbage is collected and what is left is counted."""
    explain: bool
    """Trace every allocation of one further step."""
    dump_snapshot: bool


@dataclass(frozen=True)
class Job:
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
    """The shared start is rounded to this, so that variants of different dtypes can all hold it."""
    sample_limit: int
    """Tensors with more elements than this are recorded as a sample."""
    collective_timeout: float
    measuring: ProfilingConfig | None
    """None for a job that records values."""
    pooled_samples: int | None = None
    """If set, rank 0 writes each snapshot for all, with sketches and about this many elements over all its tensors."""
    optimizer: OptimizerConfig = OptimizerConfig()
    files: dict[str, str] = field(default_factory=dict)
    """The text of a workload or a script, and of what lies beside it, by name."""
    history_rows: int = 0
    """Each pass sketches its tensors step by step, for as many steps as fit in about this many sketches."""
    calibrate_up_to: int = 0
    """If parameters times ranks are no more than this, each pass is repeated in a higher precision."""
    reload: bool = False
    """After the main pass, export the state and load it into a plain model."""
    virtual_gpu: VirtualGpu | None = None
    """If set, one process runs as rank 0 on this stand-in for a GPU and its libraries, NCCL among them."""

    @property
    def rank_0_only(self) -> bool:
        """One process stands in for rank 0, and no collective moves any data."""
        return self.backend == "fake" or self.virtual_gpu is not None

    @property
    def processes(self) -> int:
        return 1 if self.rank_0_only else self.ranks

    @property
    def uses_real_gpu(self) -> bool:
        return self.device == "cuda" and self.virtual_gpu is None

    @property
    def uses_thunder(self) -> bool:
        return self.compiler.kind in ("thunder_jit", "thunder_fx")

    @classmethod
    def from_json(cls, text: str) -> Job:
        data = json.loads(text)
        parts = {
            "model": ModelConfig,
            "sharding": ShardingConfig,
            "compiler": CompilerConfig,
            "training": TrainingConfig,
        }
        data.update({key: part(**data[key]) for key, part in parts.items()})
        data["passes"] = [Pass(**each) for each in data["passes"]]
        data["optimizer"] = OptimizerConfig(**data.get("optimizer", {}))
        data["measuring"] = data["measuring"] and ProfilingConfig(**data["measuring"])
        data["virtual_gpu"] = VirtualGpu(**data["virtual_gpu"]) if data.get("virtual_gpu") else None
        return cls(**data)
