"""Prepares every Python process of a script for the virtual GPU, and to have its collectives and values watched.

A script may start further interpreters, as `torch.multiprocessing.spawn` does. So the preparation is reached through a
`sitecustomize` module on PYTHONPATH, which each of them imports, and it waits until that process imports torch.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType

from repro.protocol import records
from repro.protocol.io import write_text
from repro.protocol.job import Job
from repro.worker.script.after_import import after_import

_ROOT = Path(__file__).resolve().parents[3]
_STARTUP_FOLDER = _ROOT / "startup"
_RANK_FOLDER_VARIABLE = "REPRO_RANK_FOLDER"
_SITECUSTOMIZE = f"""\
import sys
sys.path.insert(0, {str(_ROOT)!r})
from {__name__} import prepare_process
del sys.path[0]
prepare_process()
"""

_hidden_modules: dict[str, ModuleType] = {}


def write_sitecustomize() -> None:
    """Write the module that `startup_variables` puts on PYTHONPATH."""
    write_text(_STARTUP_FOLDER / "sitecustomize.py", _SITECUSTOMIZE)


def startup_variables(rank_folder: Path) -> dict[str, str]:
    """Return the environment variables that make a new interpreter, and all that it starts, call `prepare_process`."""
    search_path = os.pathsep.join(filter(None, [str(_STARTUP_FOLDER), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": search_path, _RANK_FOLDER_VARIABLE: str(rank_folder)}


def prepare_process() -> None:
    """Arrange to act when torch is imported, and then run the `sitecustomize` that ours has displaced, if any."""
    after_import("torch", lambda _: _prepare_torch(Path(os.environ[_RANK_FOLDER_VARIABLE])))
    _hide_own_modules()
    sys.path.remove(str(_STARTUP_FOLDER))
    ours = sys.modules.pop("sitecustomize")
    with suppress(ModuleNotFoundError):
        import_module("sitecustomize")
    sys.modules.setdefault("sitecustomize", ours)


def _hide_own_modules() -> None:
    """Take this package out of `sys.modules`. Reporters often have a repro.py of their own, which a script imports."""
    _hidden_modules.update(pop_modules_named_like_ours())


@contextmanager
def _own_modules() -> Iterator[None]:
    """Make this package importable again for the length of the block."""
    theirs = pop_modules_named_like_ours()
    sys.modules.update(_hidden_modules)
    sys.path.insert(0, str(_ROOT))
    try:
        yield
    finally:
        sys.path.remove(str(_ROOT))
        _hide_own_modules()
        sys.modules.update(theirs)


def pop_modules_named_like_ours() -> dict[str, ModuleType]:
    """Remove `repro` and its submodules from `sys.modules`, and return them by name."""
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "repro"}


def _prepare_torch(rank_folder: Path) -> None:
    job = Job.from_json((rank_folder.parent / records.JOB).read_text(encoding="utf-8"))
    with _own_modules():
        if job.computes_on_virtual_gpu:
            from repro.worker.virtual_gpu.computing import compute_on_cpu

            compute_on_cpu(rank_folder)
        if job.measuring:
            from repro.worker.script.memory import record_peak_at_exit, stand_in_for_rank_0

            record_peak_at_exit(rank_folder)
            if job.rank_0_only and job.virtual_gpu:
                stand_in_for_rank_0()
        if job.watches_collectives:
            from repro.worker.script.deadlock import watch_collectives

            watch_collectives(rank_folder)
        if job.keeps_flight_record:
            from repro.worker.flight_recorder import dump_when_asked

            dump_when_asked(rank_folder)
        if job.observes_script:
            from repro.worker.script.training_hooks import TrainingHooks

            TrainingHooks(job, rank_folder).install()
