"""The images of a plan: those that its nodes run, and the one that runs its case alone."""

import json
from collections.abc import Sequence
from pathlib import Path

from repro.case.source import copies_folder
from repro.container import docker_client
from repro.container.build import build, tags
from repro.container.docker_client import DockerDaemon
from repro.container.reference import NAMESPACE, is_ours, split
from repro.container.stages import CaseStage, OwnStackStage, RunnerStage, StackStage, Stage
from repro.launch.base import InImage
from repro.launch.launchers.docker_hosts import engines_of
from repro.launch.site import Site
from repro.models.litgpt.catalogue import cache_path
from repro.protocol.io import write_text
from repro.protocol.records import Image
from repro.run.plan import Plan
from repro.run.resolved_stack import ResolvedStack
from repro.stack.interpreter import ROOT, InstalledStack, stack_folder
from repro.stack.lock import Lock
from repro.stack.uv import Progress
from repro.utils.errors import BadInput, CannotRun
from repro.utils.redact import Redactor
from repro.utils.text import listing

_UNKNOWN = f"{NAMESPACE}/runner:KNOWN-ONCE-THE-BASE-IS-PULLED"
_LIST_MODELS = 'cd "$0" && "$1" -m repro.worker catalogue /tmp/models >&2 && tr -d "\\n" </tmp/models'


def require_reachable_image(site: Site) -> None:
    if site.runtime == "pyxis" and not (site.image or site.registry):
        raise BadInput("pyxis cannot use an engine's images; give the site a `registry` or an `image`, or pass --image")


def ensure_image(plan: Plan, resolved_stack: ResolvedStack, progress: Progress) -> None:
    """Get an image with the software to where the nodes will look for it. It lacks the case, which they are sent."""
    site = plan.site
    if resolved_stack.image:
        return
    builder, *others = engines_of(site, plan.most_nodes)
    local = (
        site.image
        or build(builder, software_base(resolved_stack), _stages(plan, resolved_stack, progress), progress).tag
    )
    reference = local
    if site.registry and not site.image and site.launcher != "local":
        reference = _in_registry(site.registry, local)
        docker_client.push(builder, local, reference, progress)
    if site.launcher != "slurm":
        for engine in (builder, *others):
            if is_ours(reference) and engine is not builder:
                docker_client.copy(builder, reference, engine, progress)
            engine.ensure_image(reference, progress)
    if site.launcher != "slurm" or not site.image:  # A login node need not have an engine.
        _look_inside(builder, local, resolved_stack, progress)
    if resolved_stack.lacks_catalogue:
        raise CannotRun("the sizes of this LitGPT's models are not known here; run `repro lock` on the case first")
    resolved_stack.image = InImage(reference, resolved_stack.key)


def planned_image(plan: Plan, resolved_stack: ResolvedStack, progress: Progress) -> InImage:
    """What `provide` would give, with nothing built or pulled."""
    site, reference = plan.site, plan.site.image
    require_reachable_image(site)
    if reference is None:
        base = software_base(resolved_stack)
        try:
            exact = base if "@" in base else engines_of(site)[0].image_id(base)
        except CannotRun:
            exact = None
        reference = tags(exact, _stages(plan, resolved_stack, progress))[-1] if exact else _UNKNOWN
        if site.registry and site.launcher != "local":
            reference = _in_registry(site.registry, reference)
    return InImage(reference, resolved_stack.key)


def case_image(plan: Plan, progress: Progress) -> tuple[DockerDaemon, Image]:
    """An image with every stack of the case, and the case."""
    softwares = list({each.resolved_stack.key: each.resolved_stack for each in plan.variants}.values())
    bases = list(dict.fromkeys(map(software_base, softwares)))
    if len(bases) > 1:
        raise BadInput(f"one image cannot be built on {listing(bases)}; give the site a `base_image`")
    for resolved_stack in softwares:
        resolved_stack.resolve(progress)
    stacks = [_stack_stage(plan, each, progress) for each in softwares]
    engine = engines_of(plan.site)[0]
    return engine, build(engine, bases[0], [*stacks, RunnerStage(), _case_stage(plan, progress)], progress)


def software_base(resolved_stack: ResolvedStack) -> str:
    base = resolved_stack.site.base_image or resolved_stack.stack.spec.base
    if base is None:
        raise BadInput(
            f"stack {resolved_stack.stack.name} names no `base` image; add one, or give the site a `base_image`"
        )
    try:
        split(base)
    except ValueError as error:
        raise BadInput(f"stack {resolved_stack.stack.name}: base: {error}") from None
    return base


def _in_registry(registry: str, tag: str) -> str:
    return f"{registry}:{split(tag)[1]}"


def _stages(plan: Plan, resolved_stack: ResolvedStack, progress: Progress) -> Sequence[Stage]:
    stack = (
        OwnStackStage(resolved_stack.key) if resolved_stack.as_found else _stack_stage(plan, resolved_stack, progress)
    )
    return [stack, RunnerStage()]


def _stack_stage(plan: Plan, resolved_stack: ResolvedStack, progress: Progress) -> StackStage:
    def gpu_lock() -> Lock:
        other = ResolvedStack.of(
            resolved_stack.stack.for_gpus(), resolved_stack.pins, resolved_stack.site, locks=plan.options.locks
        )
        other.resolve(progress)
        assert other.lock is not None
        return other.lock

    assert resolved_stack.lock is not None, "resolved"
    moved = resolved_stack.changes or []
    pinned_torch = resolved_stack.pinned_torch or any(each.startswith("torch ") for each in moved)
    own_base = software_base(resolved_stack) == resolved_stack.stack.spec.base
    return StackStage(
        resolved_stack.stack, resolved_stack.key, resolved_stack.lock, gpu_lock, moved, pinned_torch, own_base
    )


def _case_stage(plan: Plan, progress: Progress) -> CaseStage:
    loaded = plan.loaded
    case, scrub = Path(f"{loaded.name}.yaml"), Redactor(loaded.document.text).fit_for_its_case()
    stated = {str(copies_folder(case) / name): text for name, text in loaded.files.items()}
    stated[str(case)] = loaded.document.text
    contents = {name: scrub(text) for name, text in stated.items()}
    if contents != stated:
        progress("The image's copy of the case has its secrets and home folders removed")
    for stack in (each.stack for each in loaded.variants if each.stack.name == "inline"):
        if stack.catalogue_path.exists():
            contents[stack.catalogue_path.name] = stack.catalogue_path.read_text(encoding="utf-8")
    return CaseStage(loaded.name, contents, [f"{ROOT}/cases/{loaded.name}.yaml", *plan.options.changes()])


def _look_inside(engine: DockerDaemon, image: str, resolved_stack: ResolvedStack, progress: Progress) -> None:
    folder = stack_folder(resolved_stack.key)
    try:
        text = engine.output(image, ["cat", f"{folder}/stack.json"], f"read {image}")
    except CannotRun as error:
        if "No such file" not in str(error):
            raise
        raise CannotRun(f"{image} was built for another stack or other pins; build one with `repro image`") from None
    resolved_stack.adopt(InstalledStack(**json.loads(text)))
    if resolved_stack.lacks_catalogue and "litgpt" in resolved_stack.versions:
        progress("Listing LitGPT's models")
        assert resolved_stack.installed is not None
        variables = [f"{name}={value}" for name, value in resolved_stack.installed.environment.items()]
        command = ["env", "-u", "PYTHONPATH", *variables, "bash", "-c", _LIST_MODELS, str(ROOT), f"{folder}/bin/python"]
        write_text(cache_path(resolved_stack.versions["litgpt"]), engine.output(image, command, "import LitGPT"))
