"""Implements `repro lock`, which writes a stack's locks, LitGPT's model catalogue and the base image's digest."""

import re
from collections.abc import Iterator
from pathlib import Path

from repro.case.load import find_case, load_case
from repro.container.docker_client import DockerDaemon, registry_digest
from repro.container.reference import check_reference
from repro.models.litgpt.catalogue import query_catalogue
from repro.protocol.io import write_text
from repro.stack.interpreter import Interpreter
from repro.stack.lock import write_lock
from repro.stack.spec import Stack, shipped_stack
from repro.stack.uv import Progress
from repro.stack.venv import ensure_venv
from repro.utils import paths
from repro.utils.errors import BadInput, CannotRun
from repro.utils.text import suggest


def lock_stacks(name: str, progress: Progress) -> Iterator[Path]:
    """Lock a shipped stack, or all stacks of a case, and yield each file once it is written."""
    source, stacks = _find_stacks(name)
    for stack in stacks:
        yield from _pin_base(stack, source if stack.name == "inline" else paths.STACKS / f"{stack.name}.yaml", progress)
        lock = write_lock(stack, progress)
        yield stack.lock_path
        if stack.spec.gpu:
            write_lock(stack.for_gpus(), progress, like=lock)
            yield stack.for_gpus().lock_path
        if litgpt := lock.versions().get("litgpt"):
            interpreter = Interpreter(ensure_venv(lock, stack.spec.python, progress), isolated=True)
            query_catalogue(interpreter, litgpt, stack.catalogue_path)
            yield stack.catalogue_path


def _pin_base(stack: Stack, source: Path, progress: Progress) -> Iterator[Path]:
    """Write the base image's digest after its tag in the file `source`, and yield that file if it changed.

    The text is edited in place, because loading and dumping the YAML would lose its comments.
    """
    base = stack.spec.base
    if base is None or "@" in base:
        return
    try:
        digest = registry_digest(DockerDaemon(), check_reference(base))
    except (CannotRun, ValueError) as error:
        progress(f"The base keeps its bare tag: {error}")
        return
    text = source.read_bytes().decode()
    pinned = re.sub(rf"""(\bbase["']?\s*:\s*["']?{re.escape(base)})(?=["',}}\s]|$)""", rf"\1@{digest}", text)
    if pinned != text:
        write_text(source, pinned)
        yield source
    elif digest not in text:
        progress(f"Write the base as {base}@{digest} in {source}")


def _find_stacks(name: str) -> tuple[Path, list[Stack]]:
    """Return the file of the shipped stack or the case with this name, and the distinct stacks in it."""
    names = paths.shipped(paths.STACKS)
    if name in names:
        return paths.STACKS / f"{name}.yaml", [shipped_stack(name)]
    try:
        path = find_case(name)
    except BadInput:
        raise BadInput(f"no stack, case or file is named '{name}'; {suggest(name, names)}") from None
    return path, list({variant.stack.lock_path: variant.stack for variant in load_case(path).variants}.values())
