"""Opens a bundle. It comes from a stranger: nothing in it is run, and nothing is written outside one folder."""

import hashlib
import re
import shlex
import tarfile
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from gzip import BadGzipFile
from itertools import pairwise
from pathlib import Path

from repro.bundle.write import CHECKSUMS, TOP
from repro.case.source import copies_folder
from repro.protocol.io import write_text
from repro.protocol.virtual_gpu import GPUS
from repro.run import folder as layout
from repro.run.options import RunOptions
from repro.stack.lock import Lock, digest
from repro.utils.cache import held_part
from repro.utils.errors import BadInput

MOST_BYTES, MOST_FILES = 2 * 10**9, 500_000
_REPEATED = ("nodes", "ranks-per-node", "pin", "cell", "gpu")
_NAME = re.compile(rf"{TOP}(/[^./\\\0\n][^/\\\0\n]{{0,200}}){{1,12}}")
_LOCK_LINE = re.compile(r"""#[ -~]*|[\w.-]+==[\w.!+]+( ; [\w .'"()<>=!*~-]+)? \\| +--hash=sha256:[0-9a-f]{64}( \\)?""")


def is_bundle(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(2) == b"\x1f\x8b"
    except OSError:
        return False


def judge_folder_or_bundle(path: Path, detailed: bool = False) -> layout.RunResult:
    if not path.is_file():
        return layout.judge_folder(path, detailed)
    with _unpacked(path) as folder:
        judged = layout.judge_folder(folder, detailed)
    rerun = shlex.join(["run", str(path), "--scale", judged.verdict.scale])  # Not the sender's line: it gets pasted.
    return replace(judged, folder=path, description=replace(judged.description, rerun=rerun))


def options_from(path: Path, options: RunOptions) -> RunOptions:
    """The bundle's case, locks, pins and ranks, under the user's own options. Never its site or its scale."""
    with _unpacked(path) as folder:
        run = layout.read_run(folder)
        try:
            text = (folder / layout.CASE).read_text(encoding="utf-8")
            files = {each.name: each.read_bytes().decode() for each in copies_folder(folder / layout.CASE).glob("*")}
            locks = [_lock(each, path) for each in sorted((folder / layout.RECORDS).rglob(layout.LOCK))]
            words = shlex.split(run.description.rerun)[2:]
            stated = {name: [b for a, b in pairwise(words) if a == f"--{name}"] for name in _REPEATED}
            nodes, ranks = (next(map(_count, stated[name]), None) for name in ("nodes", "ranks-per-node"))
        except (OSError, ValueError) as error:
            raise BadInput(f"{path} cannot be run again: {error}") from None
    name = re.sub(r"[^\w.+-]", "-", run.question.case)[:100].lstrip(".") or "case"
    source = held_part("bundled-cases") / digest(text, *map(repr, sorted(files.items()))) / f"{name}.yaml"
    write_text(source, text)
    copies_folder(source).mkdir(exist_ok=True)  # Even if empty: a stranger's case must name no file of ours.
    for file, content in files.items():
        write_text(copies_folder(source) / file, content)
    own = {each.partition("==")[0] for each in options.pins}
    return replace(
        options,
        source=source,
        locks=locks,
        nodes=options.nodes or nodes,
        ranks_per_node=options.ranks_per_node or ranks,
        pins=[each for each in stated["pin"] if each.partition("==")[0] not in own] + options.pins,
        cells=options.cells or stated["cell"],
        gpu=options.gpu or next((name for name in GPUS if name in stated["gpu"]), None),
        fixed=options.fixed or "--fixed" in words,
    )


def _count(text: str) -> int:
    if not 1 <= int(text) <= 4096:
        raise ValueError(f"{text} is no count of nodes or ranks")
    return int(text)


def _lock(file: Path, bundle: Path) -> Lock:
    """An installer would obey any option or address in it."""
    text = file.read_text(encoding="utf-8")
    for line in text.splitlines():
        if not _LOCK_LINE.fullmatch(line):
            raise BadInput(f"{bundle}: a lock has a line that is neither a version nor a hash: {line!r:.100}")
    return Lock(text)


@contextmanager
def _unpacked(path: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="repro-bundle-") as name:
        try:
            found = _extract(path, Path(name))
        except (tarfile.TarError, EOFError, zlib.error, BadGzipFile, FileExistsError, NotADirectoryError) as error:
            raise BadInput(f"{path} is damaged, or is not a bundle: {error}") from None
        if found.pop(CHECKSUMS, None) is None:
            raise BadInput(f"{path} is not a bundle: it has no {TOP}/{CHECKSUMS}")
        lines = Path(name, CHECKSUMS).read_text(encoding="utf-8", errors="replace").splitlines()
        listed = {line[66:]: line[:64] for line in lines}
        for file in sorted(listed.keys() | found.keys()):
            if listed.get(file) != found.get(file):
                state = "is missing" if file not in found else "does not match" if file in listed else "is not in"
                raise BadInput(
                    f"{path} is damaged or was altered: {file!r} {state}" + f" {CHECKSUMS}" * (file in found)
                )
        try:
            yield Path(name)
        except BadInput as error:
            raise BadInput(str(error).replace(name, str(path))) from None


def _extract(path: Path, folder: Path) -> dict[str, str]:
    """Plain files only. Returns their checksums."""
    found: dict[str, str] = {}
    size = 0
    with tarfile.open(path, "r|gz") as archive:
        for number, entry in enumerate(archive):
            if (size := size + entry.size) > MOST_BYTES or number > MOST_FILES:
                raise BadInput(f"{path} is too large for a bundle: over {MOST_BYTES // 10**9} GB or {MOST_FILES} files")
            if entry.isdir():
                continue
            name = entry.name.removeprefix(f"{TOP}/")
            source = archive.extractfile(entry) if entry.isreg() and _NAME.fullmatch(entry.name) else None
            if source is None or name in found:
                raise BadInput(f"{path} is not a bundle: {entry.name!r:.100} is not one plain file inside {TOP}/")
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            checksum = hashlib.sha256()
            with (folder / name).open("xb") as file:
                while chunk := source.read(1 << 20):
                    checksum.update(chunk)
                    file.write(chunk)
            found[name] = checksum.hexdigest()
    return found
