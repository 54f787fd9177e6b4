"""Chooses the scale of a run, and the GPU that its memory is judged against, from the case and the site."""

from dataclasses import dataclass, replace

from repro.case.load import LoadedCase
from repro.case.schema import Case
from repro.launch.machine import Machine
from repro.launch.site import Site
from repro.protocol.records import CONTEXT_BYTES
from repro.protocol.virtual_gpu import DEFAULT_GPU, GPUS, GpuName, missing_toolchain
from repro.registry.scales import CPU_SCALE, SCALES, VIRTUAL_GPU_SCALE, ScaleSpec
from repro.utils.text import count, gigabytes, listing

_BYTES_PER_CPU_RANK = 100e6
"""This is less than a forked rank needs, so that only hopeless runs are refused."""
_BYTES_PER_REHEARSED_RANK = 300e6
"""The same for a rank on a virtual GPU, which imports the stack for itself."""
_REMOTE_GPUS, _REMOTE_GPU_BYTES = 8, 80 * 10**9
"""What a remote node is assumed to have, unless the site file says otherwise."""
_SAME_SIZE = 0.01
"""torch and nvidia-smi give sizes for one GPU that differ by up to this fraction."""


@dataclass(frozen=True)
class TargetGpu:
    """The GPU that a run's memory is judged against: the one that the case states, or the one that `--gpu` names."""

    name: GpuName
    memory_bytes: int
    is_stated: bool
    """The case or the command line names a GPU or its size. Otherwise this is the default GPU."""
    mismatch: str | None = None
    """How it differs from the reporter's GPU, if it does."""

    @classmethod
    def of(cls, case: Case, requested: GpuName | None) -> "TargetGpu":
        """Return the case's GPU, or the one that is requested in its place."""
        name = case.gpu or DEFAULT_GPU
        reported = cls(name, int(case.gpu_memory or GPUS[name].memory_bytes), bool(case.gpu or case.gpu_memory))
        if requested is None:
            return reported
        size = GPUS[requested].memory_bytes
        if case.bug and reported.is_stated and abs(size / reported.memory_bytes - 1) > _SAME_SIZE:
            mismatch = f"the report's GPU has {gigabytes(reported.memory_bytes)} and the {requested} {gigabytes(size)}"
            return cls(requested, size, True, mismatch)
        return cls(requested, size, True)


def node_of(site: Site, machine: Machine) -> Machine:
    """Return what one node of the site offers. `machine` is this machine."""
    is_remote = site.launcher_spec.is_remote
    if is_remote:
        machine = Machine(_REMOTE_GPUS, machine.memory_bytes, _REMOTE_GPU_BYTES)
    if site.gpus_per_node is not None and site.gpus_per_node != machine.gpus:
        gpus = site.gpus_per_node
        ids = machine.gpu_ids if gpus < machine.gpus or is_remote else tuple(map(str, range(gpus)))
        machine = Machine(gpus, machine.memory_bytes, machine.gpu_bytes or _REMOTE_GPU_BYTES, ids[:gpus])
    return replace(machine, gpu_bytes=int(site.gpu_memory or machine.gpu_bytes))


def missing_for_virtual_gpu(site: Site) -> str | None:
    """Return what this machine lacks for a virtual GPU. In a container or on another machine, the worker checks."""
    return None if site.has_nodes else missing_toolchain()


@dataclass(frozen=True)
class ScaleChooser:
    """Says which scales can run one case on one site, and which of them is the default."""

    loaded: LoadedCase
    needs_values: bool
    """Real ranks must run, even at a scale where a stand-in for rank 0 does the measuring."""
    machine: Machine
    """One node of the site."""
    site: Site
    rehearses: bool = False
    """The GPUs will be virtual ones, so the site need not have any."""

    def default(self, requests_gpu: bool = False) -> tuple[ScaleSpec, str]:
        """Return the scale of a run that names none, and the reason for it. `requests_gpu` stands for `--gpu`."""
        if requests_gpu:
            return VIRTUAL_GPU_SCALE, "--gpu names a virtual GPU"
        scale, reason = self._largest_useful()
        only_at = self.loaded.case.bug.only_at if self.loaded.case.bug else []
        if only_at and scale.name not in only_at:
            listed = [scale for scale in SCALES.values() if scale.name in only_at]
            scale = next((scale for scale in reversed(listed) if not self.skip_reason(scale)), listed[0])
            reason = f"the bug exists only at scale {listing(scale.name for scale in listed)}"
        return scale, reason

    def skip_reason(self, scale: ScaleSpec) -> str | None:
        """Return why the site cannot run the case at that scale, or None if it can."""
        if (scale.has_virtual_gpu or self.rehearses) and (missing := missing_for_virtual_gpu(self.site)):
            return missing
        if scale.has_virtual_gpu and not self.needs_values:  # One process stands in for any number of ranks.
            return None
        hosts = self.site.hosts
        if not scale.shares_one_gpu and self.site.launcher_spec.lists_hosts and self._nodes > len(hosts):
            return f"the case has {self._nodes} nodes, and the site lists {count(len(hosts), 'host')}"
        if scale.values_on_cpu:
            return self._why_not_cpu_ranks()
        if self.rehearses:
            return self._why_not_cpu_ranks() or self._why_not_gpu_per_rank()
        if not self.machine.gpus:
            return f"{self._machine_name} has no usable GPU"
        return self._why_not_one_gpu() if scale.shares_one_gpu else self._why_not_gpu_per_rank()

    def _largest_useful(self) -> tuple[ScaleSpec, str]:
        """Return the largest scale on real GPUs that can run. With none, return the virtual GPU if it is needed."""
        reason = f"{self._machine_name} has {count(self.machine.gpus, 'GPU')}"
        for scale in (scale for scale in reversed(SCALES.values()) if not scale.values_on_cpu):
            skip_reason = self.skip_reason(scale)
            if skip_reason is None:
                return scale, reason
            reason = skip_reason
        if not self._wants_gpu:
            return CPU_SCALE, reason
        if self.needs_values and (skip_reason := self.skip_reason(VIRTUAL_GPU_SCALE)):
            return CPU_SCALE, skip_reason  # CPU ranks can still decide the checks on values.
        return VIRTUAL_GPU_SCALE, reason

    def _why_not_cpu_ranks(self) -> str | None:
        memory = self.machine.memory_bytes
        bytes_per_rank = _BYTES_PER_REHEARSED_RANK if self.rehearses else _BYTES_PER_CPU_RANK
        too_many = not self.site.launcher_spec.is_remote and self._ranks * bytes_per_rank > memory
        return f"{self._ranks} ranks do not fit in {gigabytes(memory)} of memory" if too_many else None

    def _why_not_one_gpu(self) -> str | None:
        if any(variant.family.trains_itself and variant.ranks > 1 for variant in self.loaded.variants):
            return "a script picks its own devices, so its ranks cannot share one GPU"
        free = self.machine.gpu_bytes
        too_many = self.needs_values and (self._ranks + 1) * CONTEXT_BYTES > free
        return f"{self._ranks} ranks cannot share a GPU with {gigabytes(free)} free" if too_many else None

    def _why_not_gpu_per_rank(self) -> str | None:
        ranks_on_a_node = max(min(variant.gpus_per_node, variant.ranks) for variant in self.loaded.variants)
        needed = ranks_on_a_node if self.site.launcher_spec.is_remote else self._ranks
        # A site that states too few GPUs would refuse the real run, so its rehearsal is refused too.
        if self.machine.gpus < needed and (self.site.gpus_per_node or not self.rehearses):
            return f"scale full needs {count(needed, 'GPU')}, and {self._machine_name} has {self.machine.gpus}"
        if self._nodes > 1 and not self.site.has_nodes:
            return "scale full needs several nodes; use `runtime: docker`, or the launcher hosts or slurm"
        return None

    @property
    def _wants_gpu(self) -> bool:
        """Whether the case names a GPU, is about GPU memory, or has a script that cannot run without CUDA."""
        case = self.loaded.case
        has_ceiling = any("gpu_memory" in invariant.spec.needs for invariant in case.invariants)
        claims_out_of_memory = case.bug is not None and case.bug.claims_out_of_memory
        needs_cuda = any(variant.source.needs_cuda for variant in self.loaded.variants)
        return has_ceiling or claims_out_of_memory or case.gpu is not None or needs_cuda

    @property
    def _ranks(self) -> int:
        return max(variant.ranks for variant in self.loaded.variants)

    @property
    def _nodes(self) -> int:
        return max(variant.nodes if variant.ranks > 1 else 1 for variant in self.loaded.variants)

    @property
    def _machine_name(self) -> str:
        return "a node of this site" if self.site.launcher_spec.is_remote else "this machine"
