"""An interpreter that holds a stack, and how the worker is started in it."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from repro.base.paths import PACKAGE
from repro.contract.files import write_text

_FOREIGN = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV")


def source_files(folder: Path) -> list[Path]:
    """Return the Python and C files under a folder of this package, in order."""
    return sorted(path for path in folder.rglob("*") if path.suffix in (".py", ".c", ".h"))


def worker_source() -> dict[str, str]:
    """The worker's files, by their paths."""
    files = [PACKAGE / "__init__.py", *source_files(PACKAGE / "contract"), *source_files(PACKAGE / "worker")]
    return {f"repro/{path.relative_to(PACKAGE)}": path.read_text(encoding="utf-8") for path in files}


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
    environment: dict[str, str] = field(default_factory=dict)

    @contextmanager
    def worker(self, *arguments: str, source: dict[str, str] | None = None) -> Iterator[WorkerCommand]:
        """The worker runs from a copy of itself alone, so that none of the host's packages shadows the stack's."""
        with tempfile.TemporaryDirectory(prefix="repro-", ignore_cleanup_errors=True) as name:
            folder = Path(name)
            for path, text in (source or worker_source()).items():
                write_text(folder / path, text)
            environment = {key: value for key, value in os.environ.items() if not (self.isolated and key in _FOREIGN)}
            environment.pop("PYTHONSAFEPATH", None)  # It would hide the working folder from `-m`.
            environment["PATH"] = os.pathsep.join([str(self.path.parent), os.environ.get("PATH", os.defpath)])
            environment.update(self.environment, TMPDIR=name, PYTHONUNBUFFERED="1")  # Caches go with the folder.
            yield WorkerCommand([str(self.path), "-m", "repro.worker", *arguments], folder, environment)
