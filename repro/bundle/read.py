"""Opens a bundle, to judge it or to run it again.

A bundle comes from a stranger. Nothing in it is executed here, and nothing is unpacked outside one temporary folder.
"""

import hashlib
import re
import tarfile
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from gzip import BadGzipFile
from pathlib import Path

from repro.bundle.write import CHECKSUMS, TOP
from repro.case.source import copies_folder
from repro.protocol.io import write_text
from repro.run.folder import CASE, LOCK, RECORDS, RunResult, judge_folder, read_run, with_details
from repro.run.options import MAX_COUNT, RerunOptions, RunOptions
from repro.stack.lock import Lock, digest
from repro.utils.cache import held_part
from repro.utils.errors import BadInput
from repro.utils.yaml_file import read_bytes

MAX_BYTES, MAX_FILES = 2 * 10**9, 500_000
_GZIP_MAGIC = b"\x1f\x8b"
_ENTRY_NAME = re.compile(rf"{TOP}(/[^./\\\0\n][^/\\\0\n]{{0,200}}){{1,12}}")
"""A path under the top folder. No part of it starts with a dot, so none is `..`."""
_LOCK_LINE = re.compile(r"""#[ -~]*|[\w.-]+==[\w.!+]+( ; [\w .'"()<>=!*~-]+)? \\| +--hash=sha256:[0-9a-f]{64}( \\)?""")
"""A comment, a pinned version with an optional marker, or a hash."""


def judge_folder_or_bundle(path: Path, detailed: bool = False) -> RunResult:
    """Judge a run folder or a bundle afresh. If `detailed` is set, the result has what `with_details` adds."""
    if not path.is_file():
        return with_details(judge_folder(path)) if detailed else judge_folder(path)
    with _unpacked(path) as folder:
        result = judge_folder_or_bundle(folder, detailed)
    # The reader will paste the rerun line into a shell, so it must not be the sender's.
    options = RerunOptions(str(path), result.verdict.scale, rehearse=result.verdict.rehearsal is not None)
    description = replace(result.description, rerun=options.arguments(result.verdict.scale))
    return replace(result, folder=path, description=description, options=options)


def apply_bundle(options: RunOptions) -> RunOptions:
    """Return the options completed from the bundle that `options.case` names, or unchanged if it names none.

    The bundle gives its case, locks, pins, cells, rank counts, GPU and `--fixed`, and the user's own options override
    them. The sender's scale, site and images are never used.
    """
    path = Path(options.case)
    if not (options.may_name_a_bundle and _is_gzip_file(path)):
        return options
    with _unpacked(path) as folder:
        run = read_run(folder)
        try:
            text = (folder / CASE).read_text(encoding="utf-8")
            files = {file.name: file.read_bytes().decode() for file in copies_folder(folder / CASE).glob("*")}
            locks = [_read_lock(file, path) for file in sorted((folder / RECORDS).rglob(LOCK))]
            sent = _checked(run.options)
        except (OSError, ValueError) as error:
            raise BadInput(f"{path} cannot be run again: {error}") from None
    repinned = {pin.partition("==")[0] for pin in options.pins}
    return replace(
        options,
        source=_cache_case(run.question.case, text, files),
        locks=locks,
        nodes=options.nodes or sent.nodes,
        ranks_per_node=options.ranks_per_node or sent.ranks_per_node,
        pins=[pin for pin in sent.pins if pin.partition("==")[0] not in repinned] + options.pins,
        cells=options.cells or sent.cells,
        gpu=options.gpu or sent.gpu,
        fixed=options.fixed or sent.fixed,
    )


def _is_gzip_file(path: Path) -> bool:
    with suppress(OSError, BadInput):
        return path.is_file() and read_bytes(path, len(_GZIP_MAGIC)).startswith(_GZIP_MAGIC)
    return False


def _checked(sent: RerunOptions | None) -> RerunOptions:
    """Return the sender's options if their counts are in range. The plan checks pins and cells as it does a user's."""
    if sent is None:
        raise ValueError("the options of its run cannot be read")
    for count in (sent.nodes, sent.ranks_per_node):
        if count is not None and not 1 <= count <= MAX_COUNT:
            raise ValueError(f"{count} is not a valid count of nodes or ranks")
    return sent


def _read_lock(file: Path, bundle: Path) -> Lock:
    """Read a lock that has only versions and hashes. An installer would obey any option or address in it."""
    text = file.read_text(encoding="utf-8")
    for line in text.splitlines():
        if not _LOCK_LINE.fullmatch(line):
            raise BadInput(f"{bundle}: a lock has a line that is neither a version nor a hash: {line!r:.100}")
    return Lock(text)


def _cache_case(name: str, text: str, files: dict[str, str]) -> Path:
    """Write a bundle's case and its files into the cache, and return the path of the case."""
    stem = re.sub(r"[^\w.+-]", "-", name)[:100].lstrip(".") or "case"
    case = held_part("bundled-cases") / digest(text, *map(repr, sorted(files.items()))) / f"{stem}.yaml"
    write_text(case, text)
    # Once this folder exists, even empty, files are looked up only in it, so the case can name none of this machine's.
    copies_folder(case).mkdir(exist_ok=True)
    for file, content in files.items():
        write_text(copies_folder(case) / file, content)
    return case


@contextmanager
def _unpacked(path: Path) -> Iterator[Path]:
    """Unpack and verify a bundle, and yield the temporary run folder. Errors in the block name the bundle instead."""
    with tempfile.TemporaryDirectory(prefix="repro-bundle-") as name:
        try:
            checksums = _extract(path, Path(name))
        except (tarfile.TarError, EOFError, zlib.error, BadGzipFile, FileExistsError, NotADirectoryError) as error:
            raise BadInput(f"{path} is damaged, or is not a bundle: {error}") from None
        _verify(path, Path(name), checksums)
        try:
            yield Path(name)
        except BadInput as error:
            raise BadInput(str(error).replace(name, str(path))) from None


def _verify(path: Path, folder: Path, actual: dict[str, str]) -> None:
    """Raise BadInput unless the bundle's list of checksums has exactly the unpacked files, with their checksums."""
    if actual.pop(CHECKSUMS, None) is None:
        raise BadInput(f"{path} is not a bundle: it has no {TOP}/{CHECKSUMS}")
    lines = (folder / CHECKSUMS).read_text(encoding="utf-8", errors="replace").splitlines()
    listed = {line[66:]: line[:64] for line in lines}
    if wrong := {file for file, _ in listed.items() ^ actual.items()}:
        file = min(wrong)
        problem = f"does not match {CHECKSUMS}" if file in listed else f"is not in {CHECKSUMS}"
        raise BadInput(f"{path} is damaged or was altered: {file!r} {problem if file in actual else 'is missing'}")


def _extract(path: Path, folder: Path) -> dict[str, str]:
    """Extract an archive that has only plain files with safe names, and return their checksums by name."""
    checksums: dict[str, str] = {}
    size = 0
    with tarfile.open(path, "r|gz") as archive:
        for number, entry in enumerate(archive):
            if (size := size + entry.size) > MAX_BYTES or number > MAX_FILES:
                raise BadInput(f"{path} is too large for a bundle: over {MAX_BYTES // 10**9} GB or {MAX_FILES} files")
            if entry.isdir():
                continue
            name = entry.name.removeprefix(f"{TOP}/")
            source = archive.extractfile(entry) if entry.isreg() and _ENTRY_NAME.fullmatch(entry.name) else None
            if source is None or name in checksums:
                raise BadInput(f"{path} is not a bundle: {entry.name!r:.100} is not one plain file inside {TOP}/")
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            checksum = hashlib.sha256()
            with (folder / name).open("xb") as file:
                while chunk := source.read(1 << 20):
                    checksum.update(chunk)
                    file.write(chunk)
            checksums[name] = checksum.hexdigest()
    return checksums
