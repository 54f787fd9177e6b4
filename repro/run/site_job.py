"""Runs the short job of `repro doctor --site` through the site's own runtime and launcher, and judges its nodes."""

import shutil
import threading
from dataclasses import dataclass, field, replace
from pathlib import Path

from repro.launch.base import InImage, LaunchRequest, launcher_of
from repro.launch.machine import Machine
from repro.launch.site import Site, load_site
from repro.protocol import records
from repro.protocol.job import CompilerConfig, Job, ModelConfig, ShardingConfig
from repro.protocol.virtual_gpu import VirtualGpu
from repro.registry.models import WORKLOAD
from repro.registry.scales import CPU_SCALE, FULL_SCALE
from repro.results.reader import LaunchRecords
from repro.run.folder import RECORDS, claim_folder
from repro.run.images import distribute, ensure_image, require_reachable_image
from repro.run.jobs import Launch
from repro.run.options import RunOptions
from repro.run.plan import Plan
from repro.run.planner import make_plan
from repro.run.scale import node_of
from repro.stack.interpreter import ANY_STACK, InstalledStack, Interpreter
from repro.stack.uv import Progress
from repro.utils.errors import BadInput, CannotRun
from repro.utils.text import count
from repro.verdict.site_checks import ExpectedGpus, SiteFinding, check_nodes

_DEFAULT_CASE = "thunder-866"
_TIMEOUT_SECONDS = 180
"""How long the ranks may take over one part of the probe. NCCL can need a minute to connect a large group."""
_RANKS_WITHOUT_GPUS = 2


@dataclass(frozen=True)
class SiteReport:
    """What `repro doctor --site` found."""

    ok: bool
    """Whether the job ran and no check failed."""
    summary: str
    findings: list[SiteFinding] = field(default_factory=list)
    """Empty if no job was tried."""
    folder: str | None = None
    """Where the job's logs are, if they were kept."""


def probe_site(options: RunOptions, machine: Machine, out: Path | None, progress: Progress) -> SiteReport:
    """Check the site's nodes with the stack of the case that `options` names.

    With no case, any stack in the site's image will do, or else that of the default case. The job's folder is removed
    if all is well, unless it is `out`.
    """
    plan = _plan(replace(options, case=options.case or _DEFAULT_CASE), machine)
    (planned,) = plan.variants
    claimed = claim_folder(out, "doctor") if out else None  # A folder that is in use is refused before any build.
    try:
        stack = _prepared_stack(plan, bool(options.case), progress)
    except (BadInput, CannotRun) as error:
        if claimed:
            (claimed / RECORDS).rmdir()
        remedy = "mend the site's `base_image`, `image` or `registry`" if plan.site.in_containers else None
        return SiteReport(False, "no job was run", [SiteFinding("start", "this machine", "failed", str(error), remedy)])
    folder, job, nodes = claimed or claim_folder(None, "doctor"), planned.launches[0].job, planned.variant.nodes
    env = plan.site.env | planned.variant.env
    request = LaunchRequest(job, folder / RECORDS, nodes, stack, env, _TIMEOUT_SECONDS, plan.site, plan.machine.gpu_ids)
    size = f"{count(nodes, 'node')} with {count(request.ranks_per_node, 'rank')} each"
    progress(f"Checking {size}, into {folder}")
    launcher_of(plan.site).launch(request, _QuietObserver(progress))
    findings = check_nodes(LaunchRecords("the job", request.folder), _expected_gpus(plan.site, machine, nodes))
    failed = len({finding.check for finding in findings if finding.result == "failed"})
    if not (failed or out):
        shutil.rmtree(folder)
    summary = f"{count(failed, 'check') if failed else 'no check'} failed on {size}"
    return SiteReport(not failed, summary, findings, str(folder) if failed or out else None)


def _plan(options: RunOptions, machine: Machine) -> Plan:
    """Return a plan with the case's first stack, and with the probe as its one launch."""
    site = load_site(options.site)
    nodes = options.nodes or _default_nodes(site)
    gpus = _expected_gpus(site, machine, nodes).count
    scale = FULL_SCALE if gpus or options.rehearse else CPU_SCALE
    if nodes > 1 and not site.has_nodes:
        raise BadInput("--nodes needs a site with containers, or with the launcher hosts or slurm")
    if site.hosts and nodes > len(site.hosts):
        raise BadInput(f"--nodes is {nodes}, and the site lists {count(len(site.hosts), 'host')}")
    ranks_per_node = options.ranks_per_node or gpus or _RANKS_WITHOUT_GPUS
    if 0 < gpus < ranks_per_node:
        raise BadInput(f"--ranks-per-node is {ranks_per_node}, and a node of the site has {count(gpus, 'GPU')}")
    plan = make_plan(replace(options, scale=scale.name, nodes=None, ranks_per_node=None), machine)
    planned = plan.variants[0]
    job = _probe_job(planned.launches[0].job, nodes * ranks_per_node, ranks_per_node)
    variant = replace(planned.variant, nodes=nodes)
    return replace(plan, variants=[replace(planned, variant=variant, launches=[Launch("probe", job, None)])])


def _expected_gpus(site: Site, machine: Machine, nodes: int) -> ExpectedGpus:
    node = node_of(site, machine)
    if site.launcher_spec.is_remote:
        return ExpectedGpus(node.gpus, node.gpu_bytes)
    # The containers of one machine share its GPUs out.
    return ExpectedGpus(max(1, node.gpus // nodes) if node.gpus else 0, site.gpu_memory)


def _default_nodes(site: Site) -> int:
    """Return how many nodes to check: every listed host, or two of a scheduler's, which shows that they connect."""
    return len(site.hosts) or (2 if site.launcher_spec.is_scheduler else 1)


def _probe_job(case_job: Job, ranks: int, ranks_per_node: int) -> Job:
    """Return a job with the device and the backend of the case's, which trains nothing."""
    gpu: VirtualGpu | None = case_job.virtual_gpu and replace(case_job.virtual_gpu, computing_devices=ranks_per_node)
    return replace(
        case_job,
        ranks=ranks,
        model=ModelConfig("", {}, tie_embeddings=False, dtype=None, on_meta=False, kind=WORKLOAD.name),
        files={},
        sharding=ShardingConfig("none"),
        compiler=CompilerConfig("eager", []),
        collective_timeout=2 * _TIMEOUT_SECONDS,
        virtual_gpu=gpu,
        watches_collectives=False,
        probes_site=True,
    )


def _prepared_stack(plan: Plan, names_case: bool, progress: Progress) -> Interpreter | InImage:
    require_reachable_image(plan.site)
    if plan.site.image and not names_case:
        distribute(plan, plan.site.image, progress)
        return InImage(plan.site.image, ANY_STACK)
    stack = plan.variants[0].resolved_stack.resolved(progress)
    stack = ensure_image(plan, stack, progress) if plan.site.in_containers else stack.installed_in_venv(progress)
    prepared = stack.image or stack.interpreter
    assert prepared is not None, "it was just built or installed"
    return prepared


class _QuietObserver:
    """Passes on only what a launcher has to tell the user. `LaunchObserver` documents the methods."""

    def __init__(self, progress: Progress) -> None:
        self.stop, self._progress = threading.Event(), progress

    def entered(self, event: records.Event) -> None:
        pass

    def say(self, text: str) -> None:
        self._progress(text)

    def found(self, installed: InstalledStack) -> None:
        pass
