"""Turns the benchmark's flags into the explicit fields of a job, by what they meant on a given day.

The same flag has meant different things: `--compile thunder` alone has meant three. Flags are resolved once, so that a
case keeps its meaning while the versions under test vary. The dates below are those of the changes in the benchmark.
"""

import re
from dataclasses import dataclass, field, replace
from datetime import date

from repro.case.flags import Flags
from repro.protocol.job import (
    DEFAULT_EXECUTORS,
    CompilerConfig,
    CompilerKind,
    MixedPrecision,
    ShardingConfig,
    TrainingConfig,
)
from repro.utils.text import count, suggest

EARLIEST = date(2024, 7, 1)
THUNDERFX_ADDED = date(2024, 8, 15)
"""`dynamo` in `compile` selects ThunderFX."""
FSDP2_ADDED = date(2024, 8, 19)
JIT_BEFORE_SHARDING = date(2024, 8, 21)
"""thunder.jit is applied before the sharding wrapper. In `compile`, `cudnn` no longer has an effect."""
JIT_ON_META = date(2024, 9, 15)
"""The first weekly build in which a model that is jitted before sharding is built on the meta device again."""
FSDP2_OUTER_MODULES = date(2024, 9, 26)
THUNDER_CHECKPOINTS = date(2024, 9, 29)
"""The first weekly build that honours checkpoint_activations under Thunder, by Thunder's recomputation option alone."""
FSDP1_BLOCK_DEFAULT = date(2024, 10, 31)
THUNDERFX_CHECKPOINT_WRAPPER = date(2024, 10, 31)
"""Under ThunderFX, PyTorch's checkpoint wrapper replaces the recomputation option."""
JIT_CHECKPOINT_WRAPPER = date(2025, 1, 8)
"""Under thunder.jit, PyTorch's checkpoint wrapper is applied besides the recomputation option."""
RECOMPUTE_OPTION_DROPPED = date(2025, 1, 24)
"""The first weekly build that no longer turns checkpoint_activations into an option of thunder.jit."""
THUNDERFX_DEFAULT = date(2025, 12, 11)

_WORDS = ("thunder", "dynamo", "jit", "inductor", "inductor_cat", "cudnn", "transformerengine")
_DEFAULT_WARMUP = 25


class FlagError(Exception):
    """Flags that cannot be resolved. `flags` are the ones that may be at fault, the likeliest first."""

    def __init__(self, message: str, *flags: str) -> None:
        super().__init__(message)
        self.flags = flags


@dataclass(frozen=True)
class ResolvedFlags:
    """What a variant's flags ask for, in the terms of a job."""

    ranks: int
    compiler: CompilerConfig
    sharding: ShardingConfig
    training: TrainingConfig
    dump_memory_snapshot: bool
    notes: list[str]
    """Remarks for the report, such as a flag that has no effect."""
    on_meta: bool
    """The benchmark would build the model on the meta device."""
    mixed_precision: MixedPrecision


def resolve_flags(
    flags: Flags, day: date, nodes: int, gpus_per_node: int, same_batches: bool, tied: bool
) -> ResolvedFlags:
    """Resolve the flags by their meaning on `day`. `tied` says whether the embedding and the head share a weight."""
    return _FlagResolver(flags, day, nodes * gpus_per_node, gpus_per_node, same_batches, tied).resolve()


@dataclass
class _FlagResolver:
    """Resolves one set of flags, and collects notes on the way."""

    flags: Flags
    day: date
    ranks: int
    gpus_per_node: int
    same_batches: bool
    tied: bool
    notes: list[str] = field(default_factory=list)

    def resolve(self) -> ResolvedFlags:
        if self.day < EARLIEST:
            self.notes.append(f"flags before {EARLIEST} are not known; they have the meanings of July 2024")
        compiler = self._compiler()
        sharding = self._with_tensor_parallelism(self._sharding(compiler.kind))
        training = self._training(compiler)
        ranks = sharding.tp_size if sharding.kind == "none" else self.ranks
        on_meta = "fsdp" in sharding.kind and not (sharding.after_compile and self.day < JIT_ON_META)
        precision, dumps = self._mixed_precision(sharding), self.flags.dump_memory_snapshot
        return ResolvedFlags(ranks, compiler, sharding, training, dumps, self.notes, on_meta, precision)

    def _mixed_precision(self, sharding: ShardingConfig) -> MixedPrecision:
        if sharding.kind not in ("fsdp1", "fsdp2"):
            self._no_effect("without PyTorch's FSDP", "param_dtype", "reduce_dtype")
            return MixedPrecision(autocast=self.flags.autocast)
        return MixedPrecision(self.flags.param_dtype, self.flags.reduce_dtype, self.flags.autocast)

    def _with_tensor_parallelism(self, sharding: ShardingConfig) -> ShardingConfig:
        """Return the sharding on a mesh whose last dimension is that of tensor parallelism, if there is any."""
        size = self.flags.tp_size
        if size == 1:
            self._no_effect("without tp_size", "sequence_parallel")
            return sharding
        if sharding.kind not in ("none", "fsdp2") or sharding.hybrid:
            message = "tp_size goes only with distributed_mode none, or with fsdp2 and no sharding_size"
            raise FlagError(message, "tp_size", "distributed_mode")
        if self.ranks % size:
            raise FlagError(f"tp_size {size} does not divide the {count(self.ranks, 'rank')}", "tp_size")
        group_size = max(1, sharding.group_size // size)
        return replace(sharding, group_size=group_size, tp_size=size, sequence_parallel=self.flags.sequence_parallel)

    def _no_effect(self, why: str, *names: str) -> None:
        """Add a note for each of these flags that is stated. The benchmark ignores them here, without saying so."""
        self.notes += [f"{name} has no effect {why}" for name in self.flags.changed(*names)]

    def _compiler(self) -> CompilerConfig:
        """Return the compiler and the executors that the words of `compile` select."""
        text = self.flags.compile
        if text in ("eager", "inductor"):
            self._no_effect("without Thunder", "dump_thunder_traces")
            return CompilerConfig("eager" if text == "eager" else "inductor", [])
        words = re.findall(r"inductor_cat(?![^_+-])|[^_+-]+", text)
        if "thunder" not in words:
            raise FlagError(
                f"compile: '{text}' is not valid; {suggest(text, ['eager', 'inductor', 'thunder'])}", "compile"
            )
        for word in words:
            if word not in _WORDS:
                raise FlagError(f"compile: unknown word '{word}' in '{text}'; {suggest(word, _WORDS)}", "compile")
        if "transformerengine" in words:
            raise FlagError("compile: 'transformerengine' cannot be honoured: FP8 training is not supported", "compile")
        if "jit" in words and "dynamo" in words:
            raise FlagError("compile: 'jit' and 'dynamo' exclude each other; keep one", "compile")

        fusers = ["torchcompile_cat"] if "inductor_cat" in words else ["torchcompile"] if "inductor" in words else []
        if self.day < JIT_BEFORE_SHARDING:
            executors = ["cudnn" if "cudnn" in words else "sdpa", *fusers, "nvfuser", "torch"]
        else:
            executors = [*fusers, DEFAULT_EXECUTORS]
        kind = self._thunder_kind(words)
        option_dropped = RECOMPUTE_OPTION_DROPPED if kind == "thunder_jit" else THUNDERFX_CHECKPOINT_WRAPPER
        return CompilerConfig(
            kind,
            executors,
            recompute_saved=self.flags.checkpoint_activations and THUNDER_CHECKPOINTS <= self.day < option_dropped,
            dump_traces=self.flags.dump_thunder_traces,
            raises_cache_size=kind == "thunder_fx" and self.flags.distributed_mode == "fsdp2",
        )

    def _thunder_kind(self, words: list[str]) -> CompilerKind:
        """Return whether these words of `compile` select thunder.jit or ThunderFX."""
        if "dynamo" not in words:
            return "thunder_fx" if self.day >= THUNDERFX_DEFAULT and "jit" not in words else "thunder_jit"
        if self.day < THUNDERFX_ADDED:
            self.notes.append(f"'dynamo' in compile has no effect before {THUNDERFX_ADDED}")
            return "thunder_jit"
        return "thunder_fx"

    def _sharding(self, compiler: CompilerKind) -> ShardingConfig:
        """Return the wrapper that `distributed_mode` selects. Under thunder.jit that is Thunder's own DDP or FSDP."""
        flags, mode = self.flags, self.flags.distributed_mode
        hybrid = flags.shard_mode.startswith("hybrid")
        if flags.sharding_size is not None and not hybrid:
            message = f"sharding_size needs a hybrid shard_mode; did you mean 'hybrid_{flags.shard_mode}'?"
            raise FlagError(message, "sharding_size", "shard_mode")
        after_compile = compiler == "thunder_jit" and self.day >= JIT_BEFORE_SHARDING
        if mode != "ddp":
            self._no_effect(f"with distributed_mode {mode}", "ddp_bucket_size")
        if mode != "fsdp":
            self._no_effect(f"with distributed_mode {mode}", "bucketing_mode", "fsdp_bucket_params")
        elif flags.bucketing_mode != "size":
            self._no_effect("unless bucketing_mode is size", "fsdp_bucket_params")
        if mode in ("none", "ddp"):
            self._no_effect(f"with distributed_mode {mode}", "shard_mode", "sharding_size")
        if mode == "none":
            return ShardingConfig("none")
        if mode == "ddp":
            is_jitted = compiler == "thunder_jit"
            return ShardingConfig(
                "thunder_ddp" if is_jitted else "ddp", ddp_bucket_mb=flags.ddp_bucket_size, after_compile=after_compile
            )
        if compiler == "thunder_jit":
            return self._thunder_fsdp(after_compile)
        return self._fsdp2() if mode == "fsdp2" else self._fsdp1()

    def _thunder_fsdp(self, after_compile: bool) -> ShardingConfig:
        flags = self.flags
        if flags.distributed_mode == "fsdp2":
            later = f"a date from {THUNDERFX_ADDED} on and " if self.day < THUNDERFX_ADDED else ""
            raise FlagError(
                f"distributed_mode fsdp2 cannot go with compile '{flags.compile}', which means thunder.jit on "
                f"{self.day}; use distributed_mode 'fsdp', or {later}compile 'thunder_dynamo'",
                "distributed_mode",
                "compile",
            )
        if flags.shard_mode.startswith("hybrid"):
            plain = flags.shard_mode.removeprefix("hybrid_")
            message = f"Thunder's FSDP has no shard_mode {flags.shard_mode}; did you mean '{plain}'?"
            raise FlagError(message, "shard_mode", "compile")
        if flags.bucketing_mode == "size":
            message = "Thunder's FSDP has no bucketing_mode size; choose from none, layer, block"
            raise FlagError(message, "bucketing_mode", "compile")
        return ShardingConfig(
            "thunder_fsdp",
            group_size=self.ranks,
            reshard_after_forward=flags.shard_mode == "zero3",
            bucketing=flags.bucketing_mode or "none",
            after_compile=after_compile,
        )

    def _fsdp1(self) -> ShardingConfig:
        flags = self.flags
        bucketing = flags.bucketing_mode or ("block" if self.day >= FSDP1_BLOCK_DEFAULT else "none")
        if bucketing == "layer":
            message = "PyTorch's FSDP has no bucketing_mode layer; choose from none, block, size"
            raise FlagError(message, "bucketing_mode", "compile")
        if bucketing == "size" and flags.fsdp_bucket_params is None:
            raise FlagError("bucketing_mode size needs fsdp_bucket_params", "bucketing_mode")
        if self.tied and bucketing != "block":
            message = f"bucketing_mode {bucketing} can put tied weights in two FSDP units; use 'block'"
            raise FlagError(message, "bucketing_mode", "distributed_mode")
        hybrid = flags.shard_mode.startswith("hybrid")
        return ShardingConfig(
            "fsdp1",
            group_size=self._group_size(self.gpus_per_node if hybrid else self.ranks),
            hybrid=hybrid,
            reshard_after_forward=flags.shard_mode.endswith("zero3"),
            bucketing=bucketing,
            bucket_params=flags.fsdp_bucket_params if bucketing == "size" else None,
        )

    def _fsdp2(self) -> ShardingConfig:
        flags = self.flags
        if self.day < FSDP2_ADDED:
            self.notes.append(f"fsdp2 has the meaning that it was given on {FSDP2_ADDED}")
        if flags.shard_mode.startswith("hybrid") and flags.sharding_size is None:
            self.notes.append("without sharding_size, FSDP2 shards over all ranks, as in the benchmark")
        if flags.shard_mode == "hybrid_zero3":
            self.notes.append("with hybrid_zero3, FSDP2 does not reshard after forward, as in the benchmark")
        return ShardingConfig(
            "fsdp2",
            group_size=self._group_size(self.ranks),
            hybrid=flags.sharding_size is not None,
            reshard_after_forward=flags.shard_mode == "zero3",
            shard_outer_modules=self.day >= FSDP2_OUTER_MODULES,
        )

    def _group_size(self, default: int) -> int:
        """Return the number of ranks that one copy of the model is sharded over."""
        size = self.flags.sharding_size or default
        if self.ranks % size:
            nearest = min((n for n in range(1, self.ranks + 1) if self.ranks % n == 0), key=lambda n: abs(n - size))
            message = f"sharding_size {size} does not divide the {self.ranks} ranks; did you mean {nearest}?"
            raise FlagError(message, "sharding_size")
        return size

    def _wraps_checkpoints(self, compiler: CompilerConfig) -> bool:
        """Return whether each block gets PyTorch's checkpoint wrapper."""
        if not compiler.executors:
            return self.flags.checkpoint_activations
        if self.day < THUNDER_CHECKPOINTS:
            self._no_effect(f"under Thunder before {THUNDER_CHECKPOINTS}", "checkpoint_activations")
        since = JIT_CHECKPOINT_WRAPPER if compiler.kind == "thunder_jit" else THUNDERFX_CHECKPOINT_WRAPPER
        if compiler.recompute_saved and self.day < since:
            self.notes.append(f"before {since}, checkpoint_activations means Thunder's own recomputation, no wrapper")
        return self.flags.checkpoint_activations and self.day >= since

    def _training(self, compiler: CompilerConfig) -> TrainingConfig:
        """Return the steps, batches and hyperparameters."""
        flags, thunder = self.flags, bool(compiler.executors)
        dp_size = self.ranks // flags.tp_size
        micro_step_batch = flags.micro_batch_size * dp_size
        # The default does not depend on tp_size, so that variants with and without it train on the same batches.
        global_batch = flags.global_batch_size or flags.micro_batch_size * self.ranks
        if global_batch % micro_step_batch:
            nearest = max(1, round(global_batch / micro_step_batch)) * micro_step_batch
            raise FlagError(
                f"global_batch_size {global_batch} is not a multiple of micro_batch_size {flags.micro_batch_size} "
                f"times {dp_size} ranks; did you mean {nearest}?",
                "global_batch_size",
                "micro_batch_size",
            )
        warmup = min(_DEFAULT_WARMUP, flags.max_iters - 1) if flags.warmup_iters is None else flags.warmup_iters
        if warmup >= flags.max_iters:
            message = f"warmup_iters must be below max_iters {flags.max_iters}; did you mean {flags.max_iters - 1}?"
            raise FlagError(message, "warmup_iters", "max_iters")

        is_single_rank = flags.distributed_mode == "none"
        if is_single_rank:
            self._no_effect("with distributed_mode none", "skip_data_sync")
            if dp_size > 1:
                who = "one rank" if flags.tp_size == 1 else f"one group of {flags.tp_size} ranks"
                self.notes.append(f"with distributed_mode none, {who} trains on the batches of all {self.ranks}")
        wraps_checkpoints = self._wraps_checkpoints(compiler)
        if thunder:
            self._no_effect("under Thunder", "use_sdpa")
        return TrainingConfig(
            steps=flags.max_iters,
            warmup_steps=warmup,
            micro_batch_size=flags.micro_batch_size,
            accumulation=global_batch // (flags.micro_batch_size if is_single_rank else micro_step_batch),
            distinct_samples=max(1, global_batch // self.ranks) if self.same_batches else global_batch,
            dynamic_lengths=flags.dynamic,
            no_sync=flags.skip_data_sync and not is_single_rank,
            checkpoint_activations=wraps_checkpoints,
            prefer_cudnn_attention=flags.use_sdpa and not thunder,
            seed=flags.seed,
            learning_rate=flags.learning_rate,
            weight_decay=flags.weight_decay,
            betas=[0.9, 0.95],
            grad_clip=flags.grad_clip,
        )
