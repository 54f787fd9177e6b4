"""The launches of one variant: the pass that each invariant needs, at the size that the scale gives it."""

from dataclasses import dataclass, replace

from repro.case.load import LoadedCase
from repro.case.variant import Variant
from repro.checks.table import MEASURED_CHECKS, VALUE_CHECKS
from repro.models.litgpt.downscale import CPU, first_layers
from repro.models.litgpt.memory_estimate import for_one_gpu
from repro.models.litgpt.model import SizedModel, shrunk_model
from repro.protocol.job import FORMAT, Backend, Job, ModelConfig, Pass, ProfilingConfig
from repro.registry.checks import CHECKS
from repro.registry.scales import ScaleSpec
from repro.results.run_spec import MEMORY, RERUN, UNLIMITED, VALUES, shallow_launch
from repro.run.gpu import TargetGpu

FALLBACK_DEPTHS = [2, 3, 4]
_GROWTH_STEPS = 16
_CPU_SAMPLE, _GPU_SAMPLE = 1 << 20, 1 << 13
_UNPOOLED_RANKS = 8
_SAMPLE_BYTES = 20 * 10**6
"""For all the pooled snapshots of a run."""
_POOLED_HISTORY_ROWS, _HISTORY_ROWS = 16_000, 20_000
"""Of 1 kB each: for a whole run that pools its snapshots, and otherwise for each pass."""
CALIBRATED_PARAMETERS = 10**8
"""Parameters times ranks. Each takes up to 48 bytes more in the higher precision."""


@dataclass(frozen=True)
class Launch:
    name: str
    job: Job
    model: SizedModel | None
    """None until the catalogue of its LitGPT is at hand."""


def rerun_of(values: Launch) -> Launch:
    """Its main pass again, in fresh processes."""
    job = values.job
    return Launch(RERUN, replace(job, passes=job.passes[:1], calibrate_up_to=0, reload=False), values.model)


def without_limit(memory: Launch) -> Launch:
    """Return the same launch on a virtual GPU that never runs out of memory."""
    assert memory.job.virtual_gpu is not None, "only a virtual GPU can grow"
    gpu = replace(memory.job.virtual_gpu, unlimited=True)
    return Launch(UNLIMITED, replace(memory.job, virtual_gpu=gpu), memory.model)


@dataclass(frozen=True)
class JobBuilder:
    loaded: LoadedCase
    scale: ScaleSpec
    gpu_bytes: int
    """What a real GPU of the site has free."""
    gpu: TargetGpu
    most_layers: int | None = None
    """Of a model on the virtual GPU."""

    @property
    def checks(self) -> set[str]:
        return {each.check for each in self.loaded.case.invariants}

    @property
    def measures(self) -> bool:
        case = self.loaded.case
        if any(each.source.kind == "script" for each in self.loaded.variants):
            return False
        checks = {name for name in self.checks & set(MEASURED_CHECKS) if self.scale.can_decide(CHECKS[name])}
        if not self.scale.measures_gpu_memory:
            return bool(checks)
        dumps = any(each.resolved_flags.dump_memory_snapshot for each in self.loaded.variants)
        claimed = case.bug is not None and case.bug.claims_out_of_memory
        return bool(checks or self.gpu.is_stated or case.reported or dumps or claimed)

    @property
    def needs_values(self) -> bool:
        """Real ranks are needed, for their values or for a crash that fake collectives might hide."""
        bug = self.loaded.case.bug
        crashes = bug and not bug.claims_out_of_memory and any(each.check == "completes" for each in bug.claims)
        hidden = bool(crashes) and self.scale.measures_rank_0_only
        return bool(self.checks - {"completes", *MEASURED_CHECKS}) or hidden or not self.measures

    def launches(self, variant: Variant, model: SizedModel | None) -> list[Launch]:
        launches = [self._values(variant, model)] if self.needs_values else []
        if "repeatable" in self.checks:
            launches.append(rerun_of(launches[0]))
        if self.measures:
            model = model and self._model_to_measure(variant, model)
            launches += self.shallow(variant, model, variant.depths or []) or [self._measuring(MEMORY, variant, model)]
        return launches

    def shallow(self, variant: Variant, model: SizedModel | None, depths: list[int]) -> list[Launch]:
        """Launches to extrapolate from; none where the model is no deeper than they are."""
        if not self.scale.shares_one_gpu or model is None or not depths or model.full["n_layer"] <= max(depths):
            return []
        return [self._measuring(shallow_launch(n), variant, model.changed(n_layer=n)) for n in depths]

    def _model_to_measure(self, variant: Variant, model: SizedModel) -> SizedModel:
        if not self.scale.measures_gpu_memory:
            return shrunk_model(model, variant, self.loaded.divisors, CPU)
        if self.most_layers and self.most_layers < model.full["n_layer"]:
            return model.changed(**first_layers(model.full, self.most_layers))
        return model

    def _values(self, variant: Variant, model: SizedModel | None) -> Launch:
        case = self.loaded.case
        if model and self.scale.values_on_cpu:
            model = shrunk_model(model, variant, self.loaded.divisors, CPU)
        if model and self.scale.shares_one_gpu:
            peers = [each for each in self.loaded.variants if each.cell == variant.cell]
            model = for_one_gpu(model, variant, peers, self.loaded.divisors, self.gpu_bytes)
        passes = [Pass("main", case.start)]
        # Only the judge can tell whether the starts differ. By then the compiled model would be gone.
        if case.start == "own" and self.checks & set(VALUE_CHECKS) and variant.source.kind == "litgpt":
            passes.append(Pass("control", "shared"))
        job = self._job(variant, model, passes, "gloo", None)
        is_reference = variant is next(each for each in self.loaded.variants if each.cell == variant.cell)
        compares = self.checks & {*VALUE_CHECKS, "repeatable"}
        rows = _HISTORY_ROWS
        if job.pooled_samples:
            rows = _POOLED_HISTORY_ROWS // (len(passes) * (len(self.loaded.variants) + 1))
        job = replace(
            job,
            history_rows=rows if compares or self.checks & {"finite", "replicas"} else 0,
            calibrate_up_to=CALIBRATED_PARAMETERS if compares and is_reference else 0,
            reload="reload" in self.checks,
        )
        return Launch(VALUES, job, model)

    def _measuring(self, name: str, variant: Variant, model: SizedModel | None) -> Launch:
        on_gpu = self.scale.measures_gpu_memory
        measuring = ProfilingConfig(
            growth_steps=_GROWTH_STEPS if "memory_growth" in self.checks else 0,
            explain=on_gpu,
            dump_snapshot=on_gpu and variant.resolved_flags.dump_memory_snapshot,
        )
        return Launch(name, self._job(variant, model, [Pass("main", "own")], "fake", measuring), model)

    def _job(
        self,
        variant: Variant,
        model: SizedModel | None,
        passes: list[Pass],
        sharing: Backend,
        measuring: ProfilingConfig | None,
    ) -> Job:
        """`sharing` is the backend with which several ranks make do with one GPU."""
        meaning, scale = variant.resolved_flags, self.scale
        is_virtual = scale.has_virtual_gpu and measuring is not None
        on_cpu = scale.values_on_cpu and not is_virtual
        name, config = (model.name, model.overrides) if model else (variant.model, variant.config)
        source = variant.source
        # Leaving the meta device gives each module new parameters, which would undo a tie.
        on_meta = meaning.on_meta and not variant.tie_embeddings and source.kind == "litgpt"
        dtypes = {each.dtype for each in self.loaded.variants}
        return Job(
            format=FORMAT,
            device="cpu" if on_cpu else "cuda",
            backend="gloo" if on_cpu else sharing if scale.shares_one_gpu and meaning.ranks > 1 else "nccl",
            ranks=meaning.ranks,
            model=ModelConfig(
                name, config, variant.tie_embeddings, variant.dtype, on_meta, source.kind, source.arguments
            ),
            sharding=meaning.sharding,
            compiler=meaning.compiler,
            training=meaning.training,
            passes=passes,
            shared_start_dtype="bfloat16" if "bfloat16" in dtypes else "float32",
            sample_limit=_CPU_SAMPLE if on_cpu else _GPU_SAMPLE,
            # Longer than the host waits, so that it notices a hang first and asks for stacks.
            collective_timeout=2 * self.loaded.case.timeout + 120,
            measuring=measuring,
            pooled_samples=None if measuring else self._pooled_samples(len(passes), dtypes != {"bfloat16"}),
            optimizer=variant.optimizer,
            files=source.files,
            virtual_gpu=self.gpu.as_virtual if is_virtual else None,
        )

    def _pooled_samples(self, passes: int, float32: bool) -> int | None:
        """Alike for all variants, so that they sample the same elements."""
        variants = self.loaded.variants
        if self.scale.values_on_cpu and all(each.resolved_flags.ranks <= _UNPOOLED_RANKS for each in variants):
            return None
        snapshots = 4 * passes * len(variants)
        return _SAMPLE_BYTES // (snapshots * (4 if float32 else 2))
