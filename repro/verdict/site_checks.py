"""Judges what the job of `repro doctor --site` found on each node, and says how to mend each fault."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeVar

from repro.protocol import records, site_probe
from repro.results.failures import Failure, first_failure
from repro.results.nccl_log import network_of
from repro.results.reader import LaunchRecords
from repro.utils.text import count, gigabytes, listing, size

T = TypeVar("T")
SiteResult = Literal["ok", "warning", "failed", "not checked"]

_SHARED_MEMORY_BYTES = 10**9
"""NCCL's manual asks for 1 GB. A Docker container has 64 MB unless it is given more."""
_SAME_SIZE = 0.98
_FREE_SHARE = 0.9
_BFLOAT16_CAPABILITY = (8, 0)
_LONGEST_ERROR = 300
_CONNECTION_REMEDY = "open all TCP ports between the nodes, or choose their interface with GLOO_SOCKET_IFNAME in `env`"
_NCCL_REMEDY = f"read {records.NCCL_LOG}, and try NCCL_SOCKET_IFNAME or NCCL_IB_DISABLE=1 in the site's `env`"


@dataclass(frozen=True)
class SiteFinding:
    """The result of one check on one node."""

    check: str
    node: str
    result: SiteResult
    detail: str
    remedy: str | None = None


@dataclass(frozen=True)
class ExpectedGpus:
    """The GPUs of one node, as a run on the site would assume them."""

    count: int
    total_bytes: int | None
    """The memory of each, or None if a run would ask the GPUs themselves."""


@dataclass(frozen=True)
class _NodeResult:
    result: SiteResult
    detail: str
    remedy: str | None = None


class _NotChecked(Exception):
    """A check cannot be made, for the reason that this carries."""


@dataclass(frozen=True)
class _ProbedNode:
    """The records of one node, with what the site states of it."""

    launch: LaunchRecords
    name: str
    ranks: list[int]
    expected: ExpectedGpus

    def read(self, kind: type[T], name: str, ranks: list[int] | None = None) -> list[T]:
        """Return one record of each of the node's ranks, or of the given ones."""
        paths = [records.rank_folder(self.launch.folder, rank) / name for rank in ranks or self.ranks]
        if not all(path.exists() for path in paths):
            raise _NotChecked("the job did not get this far")
        return [self.launch.read(kind, path) for path in paths]

    @cached_property
    def facts(self) -> site_probe.NodeFacts:
        """What the node's first rank found without torch."""
        return self.read(site_probe.NodeFacts, site_probe.NODE_FACTS, self.ranks[:1])[0]

    @property
    def gpus(self) -> list[site_probe.GpuFacts]:
        """What each rank found of its GPU, which must be a real one."""
        self.require_real_gpus()
        return self.read(site_probe.GpuFacts, site_probe.GPU_FACTS)

    def require_gpu_job(self) -> None:
        """Skip a check that matters only to ranks on GPUs, real or virtual."""
        if self.launch.job.device == "cpu":
            raise _NotChecked("the site has no GPUs; --rehearse tries it as if it had")

    def require_real_gpus(self) -> None:
        """Skip a check that only real GPUs can pass or fail."""
        if not self.launch.job.uses_real_gpu:
            raise _NotChecked("the GPUs were virtual" if self.launch.job.rehearses else "the site has no GPUs")


def check_nodes(launch: LaunchRecords, expected: ExpectedGpus) -> list[SiteFinding]:
    """Return every check's result on every node. If the job itself failed, that comes first."""
    nodes = launch.launch.nodes or [records.Node("this machine", list(range(launch.job.processes)))]
    findings = [] if launch.exited_cleanly else [_failure_of_job(first_failure(launch), launch)]
    failed = {(finding.check, finding.node) for finding in findings}
    for name, check in _CHECKS.items():
        for node in (node for node in nodes if (name, node.name) not in failed):
            try:
                checked = check(_ProbedNode(launch, node.name, node.ranks, expected))
            except _NotChecked as reason:
                checked = _NodeResult("not checked", str(reason))
            findings.append(SiteFinding(name, node.name, checked.result, checked.detail, checked.remedy))
    return findings


def _failure_of_job(failure: Failure, launch: LaunchRecords) -> SiteFinding:
    """Return the finding for a job that did not run to its end, under the check that it was making."""
    node, detail = failure.node or "the site", failure.summary.removeprefix(f"{failure.node} failed: ")
    if failure.kind == "not_run":
        return SiteFinding("start", node, "failed", detail, "mend the site's `options`, or try fewer --nodes")

    def all_wrote(name: str) -> bool:
        return all((folder / name).exists() for folder in launch.rank_folders)

    if any(words in failure.message for words in ("cannot reach", "cannot find node")):
        remedy = "open TCP between the nodes in the firewall, and under `hosts` give each the `address` to use"
        return SiteFinding("network", node, "failed", detail, remedy)
    if all_wrote(site_probe.CONNECTION):
        return SiteFinding("all-reduce", node, "failed", detail, _NCCL_REMEDY)
    if all_wrote(site_probe.GPU_FACTS):
        return SiteFinding("network", node, "failed", detail, _CONNECTION_REMEDY)
    remedy = "check that the node can get the image, and that the site's `options` and `ulimits` suit it"
    if launch.launch.images or any((folder / records.EVENTS).exists() for folder in launch.rank_folders):
        remedy = "read the logs in the job's folder"
    return SiteFinding("start", node, "failed", detail, remedy)


def _start(node: _ProbedNode) -> _NodeResult:
    gpus, images = node.read(site_probe.GpuFacts, site_probe.GPU_FACTS), node.launch.launch.images
    if node.launch.job.rehearses and (errors := [gpu.error for gpu in gpus if gpu.error]):
        detail = f"a virtual GPU cannot be used: {_first_line(errors[0])}"
        return _NodeResult("failed", detail, "read the logs in the job's folder")
    where = f" in {images[0].reference or images[0].tag}" if images else ""
    return _NodeResult("ok", f"every rank imported torch {gpus[0].torch}{where}")


def _driver(node: _ProbedNode) -> _NodeResult:
    gpu = node.gpus[0]
    if gpu.built_for_cuda is None:
        return _NodeResult(
            "failed", f"torch {gpu.torch} is built without CUDA", "use a stack or a base image that has it"
        )
    if gpu.driver_cuda is None:
        remedy = "install it or, for a container, the NVIDIA Container Toolkit; with no GPUs, add --rehearse"
        return _NodeResult("failed", "the ranks see no NVIDIA driver", remedy)
    driver, built = (f"{major}.{minor}" for major, minor in (gpu.driver_cuda, gpu.built_for_cuda))
    detail = f"the driver supports CUDA {driver}, and torch is built for {built}"
    if gpu.driver_cuda >= gpu.built_for_cuda:
        return _NodeResult("ok", detail)
    remedy = f"install a driver that supports CUDA {built}, or use an older stack"
    if gpu.driver_cuda[0] < gpu.built_for_cuda[0] or not gpu.count:
        return _NodeResult("failed", detail, remedy)
    return _NodeResult("warning", f"{detail}, so the driver may refuse what nvFuser and Triton compile", remedy)


def _gpus(node: _ProbedNode) -> _NodeResult:
    gpus, smallest = node.gpus, min(gpu.total_bytes for gpu in node.gpus)
    if _driver(node).result == "failed":
        raise _NotChecked("the driver cannot be used")
    if gpus[0].count < node.expected.count and gpus[0].count:
        remedy = "correct the site's `gpus_per_node`, or have the missing GPUs repaired"
        return _NodeResult(
            "failed", f"the ranks see {count(gpus[0].count, 'GPU')}, and the site states {node.expected.count}", remedy
        )
    for number, gpu in enumerate(gpus):
        if gpu.error:
            remedy = "check it with nvidia-smi, and check CUDA_VISIBLE_DEVICES in the site's `env`"
            return _NodeResult("failed", f"GPU {number} cannot be used: {_first_line(gpu.error)}", remedy)
    kinds = Counter(f"{gpu.name} of {gigabytes(gpu.total_bytes)}" for gpu in gpus)
    detail = listing(f"{number} x {kind}" for kind, number in kinds.items())
    elsewhere = node.launch.read_optional(site_probe.GpuFacts, node.launch.rank_folders[0] / site_probe.GPU_FACTS)
    if any((gpu.capability or (0, 0)) < _BFLOAT16_CAPABILITY for gpu in gpus):
        return _NodeResult("failed", f"{detail}, without bfloat16", "choose nodes with an A100 or a later GPU")
    if node.expected.total_bytes and smallest < _SAME_SIZE * node.expected.total_bytes:
        assumed = f"and a run on this site assumes {gigabytes(node.expected.total_bytes)}"
        return _NodeResult("failed", f"{detail}, {assumed}", "set the site's `gpu_memory`, or choose other nodes")
    if elsewhere and elsewhere.name and any(gpu.name != elsewhere.name for gpu in gpus):
        return _NodeResult("failed", f"{detail}, and rank 0 has {elsewhere.name}", "choose nodes with one kind of GPU")
    if taken := [str(number) for number, gpu in enumerate(gpus) if gpu.free_bytes < _FREE_SHARE * gpu.total_bytes]:
        remedy = "end the other programs, or ask for the whole node, as with `--exclusive`"
        return _NodeResult("warning", f"{detail}; other programs hold memory on GPU {listing(taken)}", remedy)
    return _NodeResult("ok", detail)


def _shared_memory(node: _ProbedNode) -> _NodeResult:
    node.require_gpu_job()
    detail = f"/dev/shm has {size(node.facts.shared_memory_bytes)} free"
    if node.facts.shared_memory_bytes >= _SHARED_MEMORY_BYTES:
        return _NodeResult("ok", detail)
    remedy = "empty or enlarge it; if the site's `options` change Docker's `--ipc`, add `--shm-size=8g`"
    return _NodeResult("failed", f"{detail}, and NCCL needs about {size(_SHARED_MEMORY_BYTES)}", remedy)


def _locked_memory(node: _ProbedNode) -> _NodeResult:
    node.require_gpu_job()
    if node.facts.locked_memory_bytes is None:
        return _NodeResult("ok", "it is unlimited")
    detail = f"it is limited to {size(node.facts.locked_memory_bytes)}"
    remedy = "lift the limit: `ulimits: {memlock: -1}` for Docker, or `LimitMEMLOCK=infinity` for slurmd"
    if node.facts.has_rdma_devices:
        return _NodeResult("failed", f"{detail}, so NCCL cannot register its buffers for InfiniBand", remedy)
    return _NodeResult("warning", f"{detail}, which is too little for InfiniBand, though the node shows none", remedy)


def _caches(node: _ProbedNode) -> _NodeResult:
    if unusable := node.facts.unusable_folders:
        detail = "; ".join(f"{name}: {reason}" for name, reason in unusable.items())
        return _NodeResult(
            "failed", detail, f"name a writable folder of the node as {listing(unusable)} in the site's `env`"
        )
    return _NodeResult("ok", "the compilers' caches and the temporary folder can be written and run from")


def _compiler(node: _ProbedNode) -> _NodeResult:
    node.require_gpu_job()
    if missing := node.facts.missing_build_tools:
        detail = f"the node lacks {listing(missing)}, so Triton and torch.compile cannot run"
        return _NodeResult("warning", detail, "install gcc and Python's headers on the node or in the base image")
    return _NodeResult("ok", "Triton has a C compiler and Python's headers")


def _network(node: _ProbedNode) -> _NodeResult:
    for variable, value in node.facts.interface_variables.items():
        is_used = variable.startswith("GLOO") or (variable.startswith("NCCL") and node.launch.job.backend == "nccl")
        if is_used and not _matches_an_interface(variable, value, node.facts.interfaces):
            detail = f"{variable} is {value}, and the node has only {listing(node.facts.interfaces)}"
            return _NodeResult("failed", detail, f"correct {variable} in the site's `env`, or remove it")
    if errors := [record.error for record in node.read(site_probe.Connection, site_probe.CONNECTION) if record.error]:
        return _NodeResult("failed", f"its ranks could not connect: {_first_line(errors[0])}", _CONNECTION_REMEDY)
    if node.launch.job.ranks == 1:
        raise _NotChecked("there is only one rank")
    return _NodeResult("ok", f"every rank connected to all others, in a group of {node.launch.job.ranks}")


def _matches_an_interface(variable: str, value: str, interfaces: list[str]) -> bool:
    """gloo takes whole names. NCCL takes prefixes, or whole names after `=`, and after `^` those to leave out."""
    if variable.startswith("GLOO"):
        return all(name in interfaces for name in value.split(",") if name)
    is_exact = value.removeprefix("^").startswith("=")
    names = tuple(name.partition(":")[0] for name in value.lstrip("^=").split(","))
    matches = [interface in names if is_exact else interface.startswith(names) for interface in interfaces]
    return not all(matches) if value.startswith("^") else any(matches)


def _all_reduce(node: _ProbedNode) -> _NodeResult:
    job, sums = node.launch.job, node.read(site_probe.AllReduce, site_probe.ALL_REDUCE)
    if errors := [record.error for record in sums if record.error]:
        return _NodeResult("failed", " ".join(errors[0].split())[: 2 * _LONGEST_ERROR], _NCCL_REMEDY)
    for rank, record in zip(node.ranks, sums, strict=True):
        if record.wrong_elements:
            detail = f"{record.wrong_elements} of {record.elements} sums are wrong on rank {rank}"
            return _NodeResult(
                "failed", detail, "trust no result from these nodes until their GPUs and links are tested"
            )
    backend = "gloo in place of NCCL" if job.rehearses else "NCCL" if job.uses_real_gpu else "gloo"
    rate = (
        f", at {4 * sums[0].elements / sums[0].seconds / 1e9:.1f} GB/s" if job.uses_real_gpu and job.ranks > 1 else ""
    )
    return _NodeResult("ok", f"the sum over {count(job.ranks, 'rank')} is right with {backend}{rate}")


def _transport(node: _ProbedNode) -> _NodeResult:
    node.require_real_gpus()
    network = network_of(records.rank_folder(node.launch.folder, node.ranks[0]))
    if network is None:
        raise _NotChecked("NCCL did not get as far as choosing a network")
    if not (network.is_tcp and node.facts.rdma_adapters and len(node.launch.launch.nodes) > 1):
        return _NodeResult("ok", f"NCCL chose {network}")
    remedy = "check NCCL_IB_HCA and NCCL_IB_DISABLE, and that the image has libibverbs"
    if not node.facts.has_rdma_devices:
        remedy = "give the container the adapters, as with `options: {docker: [--device=/dev/infiniband]}`"
    return _NodeResult(
        "warning", f"NCCL chose {network}, although the node has {listing(node.facts.rdma_adapters)}", remedy
    )


def _first_line(message: str) -> str:
    return message.strip().partition("\n")[0][:_LONGEST_ERROR]


_CHECKS: dict[str, Callable[[_ProbedNode], _NodeResult]] = {
    "start": _start,
    "driver": _driver,
    "GPUs": _gpus,
    "shared memory": _shared_memory,
    "locked memory": _locked_memory,
    "caches": _caches,
    "compiler": _compiler,
    "network": _network,
    "all-reduce": _all_reduce,
    "transport": _transport,
}
