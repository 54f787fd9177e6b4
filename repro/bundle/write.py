"""Packs a run folder into one archive with its secrets removed, for `repro bundle`. docs/reports.md describes it."""

import hashlib
import io
import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path

from repro.case.source import copies_folder
from repro.protocol.io import replacing, write_text
from repro.report.formats import write_reports, write_verdict
from repro.run.folder import CASE, RECORDS, RUN, judge_folder, with_details
from repro.utils import paths
from repro.utils.errors import BadInput, CannotRun
from repro.utils.redact import Redactor
from repro.verdict.judge import Verdict

CHECKSUMS = "SHA256SUMS"
TOP = "bundle"
"""The name of the archive's one top-level folder."""
_ARRAY_SUFFIX = ".npz"
_RECORD_SUFFIXES = (_ARRAY_SUFFIX, ".json", ".jsonl", ".txt", ".log", ".py")
"""The records that a bundle holds. Memory snapshots are pickles and batch scripts belong to the site, so both stay."""
_README = """\
Install thunder-repro (pip install git+URL; the sender has the URL, or a wheel). BUNDLE below is this archive, as it is.
See the verdict, with no torch and no GPU: repro judge BUNDLE
Read case.yaml and any code in case.files, then run it on your own machine: repro run BUNDLE
"""


def write_bundle(folder: Path, out: Path | None) -> Path:
    """Write the bundle of a run folder, and return its path.

    The redacted copy is judged again, and no bundle is written if any result has changed.
    """
    original = judge_folder(folder).verdict
    out = out or Path(f"{folder.resolve().name}.tar.gz")
    if out.exists():
        raise BadInput(f"{out} exists, and is never overwritten; name another with --out")
    if not (folder / CASE).is_file():
        raise BadInput(f"{folder} has no {CASE}, so nobody could run it again")
    with tempfile.TemporaryDirectory(prefix="repro-bundle-") as name:
        staged = Path(name)
        _copy_redacted(folder, staged)
        redacted = with_details(judge_folder(staged))
        if _results(redacted.verdict) != _results(original):
            raise CannotRun("removing secrets from the records would change the verdict, so no bundle was written")
        write_verdict(replace(redacted, folder=Path(out.name)), staged)
        write_reports(redacted, staged)
        write_text(staged / "Dockerfile", (paths.DOCKER / "Dockerfile").read_text(encoding="utf-8"))
        write_text(staged / "README.txt", _README)
        _pack(staged, out)
    return out


def _results(verdict: Verdict) -> list[str]:
    return [verdict.status, *(finding.result for finding in verdict.findings)]


def _copy_redacted(folder: Path, staged: Path) -> None:
    """Copy the case, `run.json` and the records, and remove secrets from every file but the arrays."""
    redact = Redactor((folder / CASE).read_text(encoding="utf-8", errors="replace")).fit_for_its_case()
    records = [path for path in (folder / RECORDS).rglob("[!.]*") if path.is_file() and path.suffix in _RECORD_SUFFIXES]
    files = [path for path in [*copies_folder(folder / CASE).glob("[!.]*"), *records] if not path.is_symlink()]
    for path in [folder / CASE, folder / RUN, *files]:
        target = staged / path.relative_to(folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        data = path.read_bytes()
        target.write_bytes(data if path.suffix == _ARRAY_SUFFIX else redact(data.decode(errors="replace")).encode())


def _pack(staged: Path, out: Path) -> None:
    """Write the staged files and their checksums as an archive, with no owners and no times."""
    names = sorted(str(path.relative_to(staged)) for path in staged.rglob("*") if path.is_file())
    sums = "".join(f"{hashlib.sha256((staged / name).read_bytes()).hexdigest()}  {name}\n" for name in names)
    write_text(staged / CHECKSUMS, sums)
    try:
        with replacing(out) as partial, partial.open("wb") as file, tarfile.open("", "w:gz", file) as archive:
            for name in [CHECKSUMS, *names]:
                data, entry = (staged / name).read_bytes(), tarfile.TarInfo(f"{TOP}/{name}")
                entry.size = len(data)
                archive.addfile(entry, io.BytesIO(data))
    except OSError as error:
        raise BadInput(f"{out} cannot be written: {error.strerror}") from None
