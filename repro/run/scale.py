"""Which scale a run gets."""

from dataclasses import dataclass, field, replace

from repro.case.schema import Case
from repro.case.variant import Variant
from repro.launch.machine import Machine
from repro.launch.site import Site
from repro.protocol.records import CONTEXT_BYTES
from repro.protocol.virtual_gpu import missing_toolchain
from repro.registry.scales import CPU_SCALE, SCALES, VIRTUAL_GPU_SCALE, ScaleSpec
from repro.utils.text import count, gigabytes, listing

_BYTES_PER_CPU_RANK = 100e6
"""Below what a forked rank needs, so that only hopeless runs are refused."""
_REMOTE_GPUS, _REMOTE_GPU_BYTES = 8, 80 * 10**9
"""What a node elsewhere is taken to have, unless the site says."""


def node_of(site: Site, machine: Machine) -> Machine:
    """What one of the site's machines offers. `machine` is this one."""
    if site.launcher != "local":
        machine = Machine(_REMOTE_GPUS, machine.memory_bytes, _REMOTE_GPU_BYTES)
    if site.gpus_per_node is not None and site.gpus_per_node != machine.gpus:
        gpus = site.gpus_per_node
        ids = machine.gpu_ids if gpus < machine.gpus or site.launcher != "local" else tuple(map(str, range(gpus)))
        machine = Machine(gpus, machine.memory_bytes, machine.gpu_bytes or _REMOTE_GPU_BYTES, ids[:gpus])
    return replace(machine, gpu_bytes=int(site.gpu_memory or machine.gpu_bytes))


def missing_for_virtual_gpu(site: Site) -> str | None:
    """Return what this machine lacks for a virtual GPU. In a container or on another machine, the worker looks."""
    return missing_toolchain() if site.launcher == "local" and not site.in_containers else None


@dataclass(frozen=True)
class ScaleChooser:
    """Weighs the scales for one case on one site."""

    case: Case
    variants: list[Variant]
    needs_values: bool
    """Real ranks must run, even where a stand-in for rank 0 does the measuring."""
    machine: Machine
    """One of the site's."""
    site: Site = field(default_factory=Site)

    def default(self, asks_for_gpu: bool = False) -> tuple[ScaleSpec, str]:
        """Return the scale of a run that names none, and the reason for it. `asks_for_gpu` stands for `--gpu`."""
        if asks_for_gpu:
            return VIRTUAL_GPU_SCALE, "--gpu names a virtual GPU"
        scale, reason = self._largest_useful()
        only_at = self.case.bug.only_at if self.case.bug else []
        if only_at and scale.name not in only_at:
            listed = [scale for scale in SCALES.values() if scale.name in only_at]
            scale = next((scale for scale in reversed(listed) if not self.skip_reason(scale)), listed[0])
            reason = f"the bug exists only at scale {listing(scale.name for scale in listed)}"
        return scale, reason

    def skip_reason(self, scale: ScaleSpec) -> str | None:
        """Return why the site cannot run the variants at that scale, or None if it can."""
        if scale.has_virtual_gpu and not self._has_script and (missing := missing_for_virtual_gpu(self.site)):
            return missing
        if scale.has_virtual_gpu and not self.needs_values:  # One process stands in for any number of ranks.
            return None
        hosts = self.site.hosts
        if not scale.shares_one_gpu and self.site.launcher == "hosts" and self._nodes > len(hosts):
            return f"the case has {self._nodes} nodes, and the site lists {count(len(hosts), 'host')}"
        if scale.values_on_cpu:
            return self._obstacle_to_cpu_ranks()
        if not self.machine.gpus:
            return f"{self._whose} has no usable GPU"
        return self._obstacle_to_sharing() if scale.shares_one_gpu else self._obstacle_to_a_gpu_each()

    def _largest_useful(self) -> tuple[ScaleSpec, str]:
        reason = f"{self._whose} has {count(self.machine.gpus, 'GPU')}"
        for scale in (scale for scale in reversed(SCALES.values()) if not scale.values_on_cpu):
            skip_reason = self.skip_reason(scale)
            if skip_reason is None:
                return scale, reason
            reason = skip_reason
        if not self._is_about_gpu_memory:
            return CPU_SCALE, reason
        if self.needs_values and (
            skip_reason := self.skip_reason(VIRTUAL_GPU_SCALE)
        ):  # CPU ranks can still decide a part.
            return CPU_SCALE, skip_reason
        return VIRTUAL_GPU_SCALE, reason

    def _obstacle_to_cpu_ranks(self) -> str | None:
        memory = self.machine.memory_bytes
        too_many = self._is_here and self._ranks * _BYTES_PER_CPU_RANK > memory
        return f"{self._ranks} ranks do not fit in {gigabytes(memory)} of memory" if too_many else None

    def _obstacle_to_sharing(self) -> str | None:
        if any(variant.source.kind == "script" and variant.resolved_flags.ranks > 1 for variant in self.variants):
            return "a script picks its own devices, so its ranks cannot share one GPU"
        free = self.machine.gpu_bytes
        too_many = self.needs_values and (self._ranks + 1) * CONTEXT_BYTES > free
        return f"{self._ranks} ranks cannot share a GPU with {gigabytes(free)} free" if too_many else None

    def _obstacle_to_a_gpu_each(self) -> str | None:
        on_a_node = max(min(variant.gpus_per_node, variant.resolved_flags.ranks) for variant in self.variants)
        needed = self._ranks if self._is_here else on_a_node
        if self.machine.gpus < needed:
            return f"scale full needs {count(needed, 'GPU')}, and {self._whose} has {self.machine.gpus}"
        if self._nodes > 1 and not self.site.has_nodes:
            return "scale full needs several nodes; use `runtime: docker`, or the launcher hosts or slurm"
        return None

    @property
    def _is_about_gpu_memory(self) -> bool:
        case = self.case
        has_ceiling = any(invariant.check == "peak_memory" for invariant in case.invariants)
        claims_out_of_memory = case.bug is not None and case.bug.claims_out_of_memory
        return (has_ceiling or claims_out_of_memory or case.gpu is not None) and not self._has_script

    @property
    def _has_script(self) -> bool:
        return any(variant.source.kind == "script" for variant in self.variants)

    @property
    def _ranks(self) -> int:
        return max(variant.resolved_flags.ranks for variant in self.variants)

    @property
    def _nodes(self) -> int:
        return max(variant.nodes if variant.resolved_flags.ranks > 1 else 1 for variant in self.variants)

    @property
    def _is_here(self) -> bool:
        return self.site.launcher == "local"

    @property
    def _whose(self) -> str:
        return "this machine" if self._is_here else "a node of this site"
