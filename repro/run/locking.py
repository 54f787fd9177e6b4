"""`repro lock`: commits a stack's lock, and LitGPT's catalogue beside it."""

from collections.abc import Iterator
from pathlib import Path

from repro.base import paths
from repro.base.errors import BadInput
from repro.base.text import suggest
from repro.case.load import find_case, load_case
from repro.stack.catalogue import query_catalogue
from repro.stack.interpreter import Interpreter
from repro.stack.lock import write_lock
from repro.stack.spec import Stack, shipped_stack
from repro.stack.uv import Progress
from repro.stack.venv import ensure_venv


def lock_stacks(name: str, progress: Progress) -> Iterator[Path]:
    """Lock a shipped stack, or those of a case. Yields the files as they are written."""
    for stack in _stacks(name):
        lock = write_lock(stack, progress)
        yield stack.lock_path
        if stack.spec.gpu:
            write_lock(stack.for_gpus(), progress, like=lock)
            yield stack.for_gpus().lock_path
        if litgpt := lock.versions().get("litgpt"):
            interpreter = Interpreter(ensure_venv(lock, stack.spec.python, progress), isolated=True)
            query_catalogue(interpreter, litgpt, stack.catalogue_path)
            yield stack.catalogue_path


def _stacks(name: str) -> list[Stack]:
    names = paths.shipped(paths.STACKS)
    if name in names:
        return [shipped_stack(name)]
    try:
        path = find_case(name)
    except BadInput:
        raise BadInput(f"no stack, case or file is named '{name}'; {suggest(name, names)}") from None
    return list({variant.stack.lock_path: variant.stack for variant in load_case(path).variants}.values())
