"""Builds the images of a plan: those that its nodes run, and the one that runs its case with no host."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from repro.case.source import copies_folder
from repro.container import docker_client
from repro.container.build import build, tags
from repro.container.docker_client import DockerDaemon
from repro.container.reference import NAMESPACE, is_ours, split
from repro.container.stages import CaseStage, ImageStage, OwnStackStage, RunnerStage, StackStage
from repro.launch.base import InImage
from repro.launch.launchers.docker_hosts import daemons_of
from repro.launch.site import Site
from repro.protocol.records import Image
from repro.run.plan import Plan
from repro.run.resolved_stack import ResolvedStack
from repro.stack.interpreter import ROOT, InstalledStack, stack_folder
from repro.stack.lock import Lock
from repro.stack.uv import Progress
from repro.utils.errors import BadInput, CannotRun
from repro.utils.redact import Redactor
from repro.utils.text import listing

_UNKNOWN_TAG = f"{NAMESPACE}/runner:KNOWN-ONCE-THE-BASE-IS-PULLED"
_ASK_WORKER = 'cd "$0" && "$1" -m repro.worker "$2" /tmp/answer >&2 && tr -d "\\n" </tmp/answer'


def require_reachable_image(site: Site) -> None:
    """Raise BadInput if the site's nodes would have no place to pull their image from."""
    if site.in_containers and not site.runtime_spec.uses_docker and not (site.image or site.registry):
        raise BadInput(
            f"{site.runtime} cannot use a Docker daemon's images; give the site a `registry` or an `image`, "
            "or pass --image"
        )


def ensure_image(plan: Plan, stack: ResolvedStack, progress: Progress) -> ResolvedStack:
    """Return the stack with an image that the nodes can reach. The image lacks the case, which the nodes are sent."""
    site = plan.site
    if stack.image:
        return stack
    builder = daemons_of(site)[0]
    local = reference = site.image or build(builder, _base_image(stack), _stages(plan, stack, progress), progress).tag
    if site.registry and not site.image and site.launcher_spec.is_remote:
        reference = _in_registry(site.registry, local)
        docker_client.push(builder, local, reference, progress)
    distribute(plan, reference, progress)
    # A cluster's login node may have no Docker daemon with which to pull a ready-made image and look inside it.
    if not (site.launcher_spec.is_scheduler and site.image):
        stack = stack.as_installed(_read_installed_stack(builder, local, stack.key))
    return replace(stack, image=InImage(reference, stack.key))


def distribute(plan: Plan, reference: str, progress: Progress) -> None:
    """Put an image on the Docker daemon of every node. A scheduler's nodes fetch it themselves."""
    if plan.site.launcher_spec.is_scheduler:
        return
    builder, *other_daemons = daemons_of(plan.site, plan.most_nodes)
    for daemon in (builder, *other_daemons):
        if is_ours(reference) and daemon is not builder:
            docker_client.copy(builder, reference, daemon, progress)
        daemon.ensure_image(reference, progress)


def ask_worker_in_image(plan: Plan, stack: ResolvedStack) -> Callable[[str], str]:
    """Return a function that runs a worker command in the stack's image, and returns the file that it wrote."""
    image, installed = stack.image, stack.installed
    if image is None or installed is None:
        raise CannotRun("the sizes of this stack's models are not known here; run `repro lock` on the case first")
    variables = [f"{name}={value}" for name, value in installed.environment.items()]
    python = f"{stack_folder(stack.key)}/bin/python"
    shell = ["env", "-u", "PYTHONPATH", *variables, "bash", "-c", _ASK_WORKER, str(ROOT), python]
    return lambda command: daemons_of(plan.site)[0].output(image.reference, [*shell, command], "run the worker")


def planned_image(plan: Plan, stack: ResolvedStack, progress: Progress) -> InImage:
    """Return the image that `ensure_image` would provide, without building or pulling anything."""
    site, reference = plan.site, plan.site.image
    require_reachable_image(site)
    if reference is None:
        base = _base_image(stack)
        try:
            exact_base = base if "@" in base else daemons_of(site)[0].image_id(base)
        except CannotRun:
            exact_base = None
        reference = tags(exact_base, _stages(plan, stack, progress))[-1] if exact_base else _UNKNOWN_TAG
        if site.registry and site.launcher_spec.is_remote:
            reference = _in_registry(site.registry, reference)
    return InImage(reference, stack.key)


def case_image(plan: Plan, progress: Progress) -> tuple[DockerDaemon, Image]:
    """Build an image that holds the case and all its stacks. Return it with the daemon that has it."""
    stacks = {planned.resolved_stack.key: planned.resolved_stack for planned in plan.variants}.values()
    bases = list(dict.fromkeys(map(_base_image, stacks)))
    if len(bases) > 1:
        raise BadInput(f"one image cannot be built on {listing(bases)}; give the site a `base_image`")
    stages = [_stack_stage(plan, stack.resolved(progress), progress) for stack in stacks]
    daemon = daemons_of(plan.site)[0]
    return daemon, build(daemon, bases[0], [*stages, RunnerStage(), _case_stage(plan, progress)], progress)


def _read_installed_stack(daemon: DockerDaemon, image: str, key: str) -> InstalledStack:
    try:
        text = daemon.output(image, ["cat", f"{stack_folder(key)}/stack.json"], f"read {image}")
    except CannotRun as error:
        if "No such file" not in str(error):
            raise
        raise CannotRun(f"{image} was built for another stack or other pins; build one with `repro image`") from None
    return InstalledStack(**json.loads(text))


def _base_image(resolved: ResolvedStack) -> str:
    """Return the image to build on: the site's, or else the stack's."""
    name, base = resolved.stack.name, resolved.site.base_image or resolved.stack.spec.base
    if base is None:
        raise BadInput(f"stack {name} names no `base` image; add one, or give the site a `base_image`")
    try:
        split(base)
    except ValueError as error:
        raise BadInput(f"stack {name}: base: {error}") from None
    return base


def _in_registry(registry: str, tag: str) -> str:
    return f"{registry}:{split(tag)[1]}"


def _stages(plan: Plan, stack: ResolvedStack, progress: Progress) -> Sequence[ImageStage]:
    first = OwnStackStage(stack.key) if stack.uses_base_image_as_is else _stack_stage(plan, stack, progress)
    return [first, RunnerStage()]


def _stack_stage(plan: Plan, resolved: ResolvedStack, progress: Progress) -> StackStage:
    def gpu_lock() -> Lock:
        for_gpus = ResolvedStack(resolved.stack.for_gpus(), resolved.pins, resolved.site)
        lock = for_gpus.known_offline(plan.options.locks).resolved(progress).lock
        assert lock is not None, "it was just resolved"
        return lock

    assert resolved.lock is not None, "it was resolved at an earlier stage"
    changes = resolved.changes or []
    pinned_torch = resolved.pinned_torch or any(change.startswith("torch ") for change in changes)
    on_own_base = _base_image(resolved) == resolved.stack.spec.base
    return StackStage(resolved.stack, resolved.key, resolved.lock, gpu_lock, changes, pinned_torch, on_own_base)


def _case_stage(plan: Plan, progress: Progress) -> CaseStage:
    """Return the stage that adds the case and its files, with secrets and home folders removed."""
    loaded = plan.loaded
    case, redact = Path(f"{loaded.name}.yaml"), Redactor(loaded.document.text).fit_for_its_case()
    originals = {str(copies_folder(case) / name): text for name, text in loaded.files.items()}
    originals[str(case)] = loaded.document.text
    contents = {name: redact(text) for name, text in originals.items()}
    if contents != originals:
        progress("The image's copy of the case has its secrets and home folders removed")
    for stack in (variant.stack for variant in loaded.variants if variant.stack.name == "inline"):
        if stack.catalogue_path.exists():
            contents[stack.catalogue_path.name] = stack.catalogue_path.read_text(encoding="utf-8")
    return CaseStage(loaded.name, contents, [f"{ROOT}/cases/{loaded.name}.yaml", *plan.options.changes()])
