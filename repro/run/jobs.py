"""Builds the launches of a variant: the jobs that record what the case's checks need, at the scale's model size."""

from dataclasses import dataclass, replace

from repro.case.invariants import Invariant
from repro.case.load import LoadedCase
from repro.case.variant import Variant
from repro.models.base import SizedModel
from repro.protocol.job import (
    FORMAT,
    Backend,
    CheckpointConfig,
    Job,
    MixedPrecision,
    ModelConfig,
    Pass,
    ProfilingConfig,
)
from repro.protocol.virtual_gpu import VirtualGpu
from repro.registry.checks import COMPLETES, CheckSpec, Need
from repro.registry.scales import ScaleSpec
from repro.results.run_spec import FLOAT32, MEMORY, PERTURBED, RERUN, RESUMED, SAVED, UNLIMITED, VALUES, shallow_launch
from repro.run.scale import TargetGpu

CALIBRATED_PARAMETERS = 10**8
"""The most parameters times ranks that are calibrated on CPU ranks, where more would take too long."""
_CALIBRATED_ON_GPUS = 10**15
"""This stands for no limit. On GPUs, the worker goes only by the memory that is free."""

_GROWTH_STEPS = 16
_CPU_SAMPLE_LIMIT, _GPU_SAMPLE_LIMIT = 1 << 20, 1 << 13
"""The most elements of one tensor that a rank records."""
_MAX_UNAGGREGATED_RANKS = 8
"""Up to this many CPU ranks each write their own shards. Otherwise rank 0 aggregates samples for all."""
_AGGREGATED_SAMPLE_BYTES = 20 * 10**6
"""The size of all the aggregated snapshots of a run together."""
_HISTORY_ROWS_ON_MANY_RANKS, _HISTORY_ROWS = 24_000, 60_000
"""The number of 1 kB sketches to keep: in a whole run on more than 8 ranks, and otherwise in each pass."""


@dataclass(frozen=True)
class Launch:
    """One start of a variant's ranks."""

    name: str
    """Its folder, which also says its purpose. `repro.results.run_spec` lists the names."""
    job: Job
    model: SizedModel | None
    """The model at the size that it trains. None if its family has no sizes, or if they are not known yet."""

    def rerun(self) -> "Launch":
        """Return a launch that repeats this one's main pass in fresh processes."""
        job = replace(self.job, passes=self.job.passes[:1], calibrate_up_to=0, reload=False)
        return Launch(RERUN, job, self.model)

    def in_float32(self) -> "Launch":
        """Return a launch that repeats this one's main pass with the model converted to float32."""
        model = replace(self.job.model, dtype="float32")
        job = replace(self.job, model=model, passes=self.job.passes[:1], reload=False, allow_tf32=False)
        return Launch(FLOAT32, replace(job, mixed_precision=MixedPrecision()), self.model)

    def perturbed(self, dtype: str) -> "Launch":
        """Return a launch that repeats this one's script from weights moved by one rounding step of a dtype."""
        return Launch(PERTURBED, replace(self.rerun().job, perturbation=dtype), self.model)

    def interrupted(self, variant: Variant, invariant: Invariant) -> tuple["Launch", "Launch"]:
        """Return a launch that takes this one's first steps and saves a checkpoint, and one that takes the rest."""
        job, flags = self.rerun().job, variant.resumed_flags
        step = invariant.at_step or job.training.steps // 2
        checkpoint = CheckpointConfig(step, job.ranks, bool(invariant.reuse_state_dict))
        saving = replace(job, training=replace(job.training, steps=step), checkpoint=checkpoint)
        resuming = replace(
            job,
            ranks=flags.ranks,
            sharding=flags.sharding,
            training=replace(job.training, accumulation=flags.training.accumulation),
            checkpoint=replace(checkpoint, load_from=SAVED),
        )
        return Launch(SAVED, saving, self.model), Launch(RESUMED, resuming, self.model)

    def without_memory_limit(self) -> "Launch":
        """Return the same launch on a virtual GPU that never runs out of memory."""
        assert self.job.virtual_gpu is not None, "only a virtual GPU can grow"
        job = replace(self.job, virtual_gpu=replace(self.job.virtual_gpu, unlimited=True))
        return Launch(UNLIMITED, job, self.model)


@dataclass(frozen=True)
class JobBuilder:
    """Decides which launches a case needs at one scale, and builds their jobs."""

    loaded: LoadedCase
    scale: ScaleSpec
    gpu_bytes: int
    """The free memory of a real GPU at the site."""
    gpu: TargetGpu
    max_layers: int | None = None
    """If set, memory is measured on no more than this many layers of the model."""
    rehearses: bool = False
    """Whether every rank gets a virtual GPU in place of its real one, and a model that the CPU can compute."""

    @property
    def checks(self) -> list[CheckSpec]:
        """The checks that the case lists."""
        return [invariant.spec for invariant in self.loaded.case.invariants]

    def needs(self, need: Need) -> bool:
        """Return whether a check that the case lists, and that this scale can decide, has this among its needs."""
        return any(need in check.needs for check in self.checks if self.scale.can_decide(check))

    @property
    def measures(self) -> bool:
        """Whether each variant gets a launch that measures memory and time."""
        case = self.loaded.case
        claims_out_of_memory = case.bug is not None and case.bug.claims_out_of_memory
        if self.loaded.has_script:
            return self.needs("gpu_memory") or (claims_out_of_memory and self.scale.has_virtual_gpu)
        if not self.scale.measures_gpu_memory:
            return self.needs("profile")
        dumps_snapshot = any(variant.resolved_flags.dump_memory_snapshot for variant in self.loaded.variants)
        return any([self.needs("profile"), self.gpu.is_stated, case.reported, dumps_snapshot, claims_out_of_memory])

    @property
    def needs_values(self) -> bool:
        """Whether real ranks must run: for their values, or for a crash that a stand-in for rank 0 might hide."""
        bug = self.loaded.case.bug
        claims_crash = bug and not bug.claims_out_of_memory and any(claim.spec is COMPLETES for claim in bug.claims)
        if bug and bug.prints:
            return True
        return self.needs("values") or bool(claims_crash and self.scale.measures_rank_0_only) or not self.measures

    def launches(self, variant: Variant, model: SizedModel | None) -> list[Launch]:
        """Return the variant's launches. `model` is its model at full size, if the sizes are known."""
        launches = [self._value_launch(variant, model)] if self.needs_values else []
        if self.needs("rerun"):
            launches.append(launches[0].rerun())
        if self.measures:
            model = model and self._model_to_measure(variant, model)
            reduced = self.at_reduced_depths(variant, model, variant.depths or [])
            launches += reduced or [self._profile_launch(MEMORY, variant, model)]
        return launches

    def at_reduced_depths(self, variant: Variant, model: SizedModel | None, depths: list[int]) -> list[Launch]:
        """Return launches from which to extrapolate memory, or none if the model is no deeper than they would be."""
        if not self.scale.shares_one_gpu or model is None or not depths or model.depth <= max(depths):
            return []
        return [self._profile_launch(shallow_launch(depth), variant, model.with_depth(depth)) for depth in depths]

    def _model_to_measure(self, variant: Variant, model: SizedModel) -> SizedModel:
        if self.rehearses or not self.scale.measures_gpu_memory:
            return model.for_cpu(variant, self.loaded.divisors)
        return model.with_depth(self.max_layers) if self.max_layers and self.max_layers < model.depth else model

    def _value_launch(self, variant: Variant, model: SizedModel | None) -> Launch:
        """Return the launch in which real ranks train and record losses, weights and gradients."""
        if model and (self.scale.values_on_cpu or self.rehearses):
            model = model.for_cpu(variant, self.loaded.divisors)
        if model and self.scale.shares_one_gpu:
            model = model.for_one_gpu(variant, self.loaded, self.gpu_bytes)
        passes = [Pass("main", self.loaded.case.start)]
        # Only the judge can tell whether the variants started from different weights, and by then the compiled model
        # is gone. So wherever they might, the control pass from shared weights runs straight away.
        starts_may_differ = self.loaded.case.start == "own" and variant.family.initializes_like_benchmark
        if starts_may_differ and any(check.depends_on_start for check in self.checks):
            passes.append(Pass("control", "shared"))
        samples, history_rows = self._aggregated_samples(len(passes)), _HISTORY_ROWS
        if self._has_many_ranks:  # The calibration's history counts as one more variant.
            history_rows = _HISTORY_ROWS_ON_MANY_RANKS // (len(passes) * (len(self.loaded.variants) + 1))
        is_reference = variant is self.loaded.cell_of(variant)[0]
        calibrate_up_to = CALIBRATED_PARAMETERS if self.scale.values_on_cpu or self.rehearses else _CALIBRATED_ON_GPUS
        job = replace(
            self._job(variant, model, passes, None),
            pooled_samples=samples,
            history_rows=history_rows if self.needs("values" if self.loaded.has_script else "history") else 0,
            calibrate_up_to=calibrate_up_to if self.needs("calibration") and is_reference else 0,
            reload=self.needs("export"),
        )
        return Launch(VALUES, job, model)

    def _profile_launch(self, name: str, variant: Variant, model: SizedModel | None) -> Launch:
        """Return a launch that measures memory and time, and reads no value that could disturb them."""
        on_gpu = self.scale.measures_gpu_memory
        profiling = ProfilingConfig(
            growth_steps=_GROWTH_STEPS if self.needs("growth") else 0,
            explain=on_gpu,
            dump_snapshot=on_gpu and variant.resolved_flags.dump_memory_snapshot,
        )
        return Launch(name, self._job(variant, model, [Pass("main", "own")], profiling), model)

    def _job(
        self, variant: Variant, model: SizedModel | None, passes: list[Pass], profiling: ProfilingConfig | None
    ) -> Job:
        flags, source = variant.resolved_flags, variant.source
        case, is_script = self.loaded.case, source.family.trains_itself
        is_virtual = self.rehearses or (self.scale.has_virtual_gpu and (profiling is not None or is_script))
        computes = self.rehearses or (is_script and not profiling)
        devices = max(variant.gpus_per_node, source.gpus) if computes else 0
        may_hang = is_virtual or case.sandbox or bool(case.bug and case.bug.hangs)
        on_cpu = self.scale.values_on_cpu and not is_virtual
        backend: Backend = "gloo" if on_cpu else "nccl"
        if self.scale.shares_one_gpu and variant.ranks > 1:  # NCCL refuses two ranks on one GPU.
            backend = "fake" if profiling else "gloo"
        name, config = (model.name, model.overrides) if model else (source.name, variant.config)
        # Leaving the meta device gives each module new parameters, which would undo a tie between two of them.
        on_meta = flags.on_meta and not variant.tie_embeddings and source.family.initializes_like_benchmark
        on_meta |= bool(profiling) and flags.sharding.kind == "fsdp2" and source.family.is_measured_from_meta
        return Job(
            format=FORMAT,
            device="cpu" if on_cpu else "cuda",
            backend=backend,
            ranks=variant.ranks,
            model=ModelConfig(
                name, config, variant.tie_embeddings, variant.dtype, on_meta, source.family.name, source.arguments
            ),
            sharding=flags.sharding,
            compiler=flags.compiler,
            training=flags.training,
            passes=passes,
            shared_start_dtype="bfloat16" if "bfloat16" in self._dtypes else "float32",
            sample_limit=_CPU_SAMPLE_LIMIT if on_cpu else _GPU_SAMPLE_LIMIT,
            # This is longer than the host waits, so that the host notices a hang first and asks for stacks.
            collective_timeout=2 * self.loaded.case.timeout + 120,
            measuring=profiling,
            optimizer=variant.optimizer,
            mixed_precision=flags.mixed_precision,
            files=source.files,
            virtual_gpu=VirtualGpu(self.gpu.name, self.gpu.memory_bytes, computing_devices=devices)
            if is_virtual
            else None,
            watches_collectives=is_script and not profiling and may_hang and self.scale.values_on_cpu,
            rehearses=self.rehearses,
            keeps_flight_record=self.scale.is_as_reported,
        )

    @property
    def _dtypes(self) -> set[str | None]:
        return {variant.dtype for variant in self.loaded.variants}

    @property
    def _has_many_ranks(self) -> bool:
        return any(variant.ranks > _MAX_UNAGGREGATED_RANKS for variant in self.loaded.variants)

    def _aggregated_samples(self, passes: int) -> int | None:
        """Return the elements in an aggregated snapshot. All variants get the same, and so sample the same ones."""
        variants = self.loaded.variants
        if self.scale.values_on_cpu and not self._has_many_ranks:
            return None
        snapshots, element_bytes = 4 * passes * len(variants), 2 if self._dtypes == {"bfloat16"} else 4
        return _AGGREGATED_SAMPLE_BYTES // (snapshots * element_bytes)
