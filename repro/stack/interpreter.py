"""An interpreter that holds a stack, and how the worker is started in it."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from repro.base.paths import PACKAGE

_FOREIGN = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV")


@dataclass(frozen=True)
class WorkerCommand:
    arguments: list[str]
    folder: Path
    environment: dict[str, str]


@dataclass(frozen=True)
class Interpreter:
    path: Path
    isolated: bool
    """Keep the user's own Python path away from it."""

    @contextmanager
    def worker(self, *arguments: str) -> Iterator[WorkerCommand]:
        """The worker runs from a copy of itself alone, so that none of the host's packages shadows the stack's."""
        with tempfile.TemporaryDirectory(prefix="repro-", ignore_cleanup_errors=True) as name:
            folder = Path(name)
            for package in ("contract", "worker"):
                shutil.copytree(PACKAGE / package, folder / "repro" / package)
            shutil.copy(PACKAGE / "__init__.py", folder / "repro")
            environment = {key: value for key, value in os.environ.items() if not (self.isolated and key in _FOREIGN)}
            environment.pop("PYTHONSAFEPATH", None)  # It would hide the working folder from `-m`.
            environment["PATH"] = os.pathsep.join([str(self.path.parent), os.environ.get("PATH", os.defpath)])
            environment.update(TMPDIR=name, PYTHONUNBUFFERED="1")  # Compiler caches go with the folder.
            yield WorkerCommand([str(self.path), "-m", "repro.worker", *arguments], folder, environment)
