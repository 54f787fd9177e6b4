"""A build's context, as a stream of tar: gigabytes of packages are never copied on this side."""

import sys
import tarfile
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from repro.container.base_image import BaseImage
from repro.stack.interpreter import ROOT
from repro.stack.uv import Progress, links_for, run_uv
from repro.utils.cache import held_part

_CHUNK = 1 << 20


@dataclass(frozen=True)
class File:
    name: str
    content: Path | bytes
    executable: bool = False

    def read(self) -> bytes:
        return self.content if isinstance(self.content, bytes) else self.content.read_bytes()


def tree(folder: Path, name: str) -> Iterator[File]:
    for path in sorted(folder.rglob("*")):
        if path.is_file() and "__pycache__" not in path.parts:
            yield File(f"{name}/{path.relative_to(folder)}", path, bool(path.stat().st_mode & 0o100))


@contextmanager
def packages(requirements: str, base: BaseImage, name: str, progress: Progress) -> Iterator[list[File]]:
    """The files of the environment `name`, installed for the base's Python by our uv, with our index and cache."""
    with tempfile.TemporaryDirectory(prefix="repro-context-", dir=held_part("builds")) as scratch:
        lock, target = Path(scratch, "lock.txt"), Path(scratch, "packages")
        lock.write_text(requirements, encoding="utf-8")
        where = [f"--python={sys.executable}", f"--python-version={base.python}", f"--python-platform={base.platform}"]
        install = ["pip", "install", *where, f"--target={target}", "--no-deps", "--require-hashes"]
        run_uv(
            [*install, *links_for(requirements), "-r", lock],
            f"install packages for the image's Python {base.python}",
            progress,
        )
        (target / ".lock").unlink(missing_ok=True)
        inside = f"{name}/lib/python{base.python}/site-packages"
        files = [each for each in tree(target, inside) if not each.name.startswith(f"{inside}/bin/")]
        # Scripts name the interpreter that installed them.
        ours, theirs = sys.executable.encode(), f"{ROOT}/{name}/bin/python".encode()
        scripts = [
            File(each.name, each.read().replace(ours, theirs), True) for each in tree(target / "bin", f"{name}/bin")
        ]
        yield files + scripts


def tar_stream(files: Iterable[File]) -> Iterator[bytes]:
    """With no owner and no time: the same files give the same bytes."""
    buffer = bytearray()
    for file in files:
        entry = tarfile.TarInfo(file.name)
        entry.size = len(file.content) if isinstance(file.content, bytes) else file.content.stat().st_size
        entry.mode = 0o755 if file.executable else 0o644
        buffer += entry.tobuf()
        for chunk in _chunks(file.content):
            buffer += chunk
            if len(buffer) >= _CHUNK:
                yield bytes(buffer)
                buffer.clear()
        buffer += bytes(-entry.size % tarfile.BLOCKSIZE)
    yield bytes(buffer) + bytes(2 * tarfile.BLOCKSIZE)


def _chunks(content: Path | bytes) -> Iterator[bytes]:
    if isinstance(content, bytes):
        yield content
        return
    with content.open("rb") as file:
        while chunk := file.read(_CHUNK):
            yield chunk
