"""`repro bundle`: a run folder as one archive, fit to be posted. docs/reports.md describes it."""

import hashlib
import io
import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path

from repro.case.source import copies_folder
from repro.protocol.io import replacing, write_text
from repro.report.formats import write_reports, write_verdict
from repro.run import folder as layout
from repro.utils import paths
from repro.utils.errors import BadInput, CannotRun
from repro.utils.redact import Redactor

CHECKSUMS = "SHA256SUMS"
SUFFIX = ".tar.gz"
TOP = "bundle"
"""The one folder in the archive."""
_ARRAYS = ".npz"
_TEXT = (".json", ".jsonl", ".txt", ".log", ".py")
"""Nothing else of a run goes in: not a memory snapshot, which is a pickle, nor a batch script, which is the site's."""
_HOW_TO = """\
Install thunder-repro (pip install git+URL; the sender has the URL, or a wheel). BUNDLE below is this archive, as it is.
See the verdict, with no torch and no GPU: repro judge BUNDLE
Read case.yaml and any code in case.files, then run it on your own machine: repro run BUNDLE
"""


def write_bundle(folder: Path, out: Path | None) -> Path:
    judged = layout.judge_folder(folder)
    out = out or Path(f"{folder.resolve().name}{SUFFIX}")
    if out.exists():
        raise BadInput(f"{out} exists, and is never overwritten; name another with --out")
    if not (folder / layout.CASE).is_file():
        raise BadInput(f"{folder} has no {layout.CASE}, so nobody could run it again")
    with tempfile.TemporaryDirectory(prefix="repro-bundle-") as name:
        staged = Path(name)
        _copy_scrubbed(folder, staged)
        again = layout.judge_folder(staged, detailed=True)
        if _results(again) != _results(judged):
            raise CannotRun("removing secrets from the records would change the verdict, so no bundle was written")
        write_verdict(replace(again, folder=Path(out.name)), staged)
        write_reports(again, staged)
        write_text(staged / "Dockerfile", (paths.DOCKER / "Dockerfile").read_text(encoding="utf-8"))
        write_text(staged / "README.txt", _HOW_TO)
        _pack(staged, out)
    return out


def _results(judged: layout.RunResult) -> list[str]:
    return [judged.verdict.status, *(each.result for each in judged.verdict.findings)]


def _copy_scrubbed(folder: Path, staged: Path) -> None:
    scrub = Redactor((folder / layout.CASE).read_text(encoding="utf-8", errors="replace")).fit_for_its_case()
    found = [path for path in (folder / layout.RECORDS).rglob("*") if path.is_file() and not path.is_symlink()]
    kept = [path for path in found if path.suffix in (*_TEXT, _ARRAYS) and not path.name.startswith(".")]
    named = [path for path in copies_folder(folder / layout.CASE).glob("[!.]*") if not path.is_symlink()]
    for path in [folder / layout.CASE, folder / layout.RUN, *named, *kept]:
        target = staged / path.relative_to(folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        data = path.read_bytes()
        target.write_bytes(data if path.suffix == _ARRAYS else scrub(data.decode(errors="replace")).encode())


def _pack(staged: Path, out: Path) -> None:
    names = sorted(str(path.relative_to(staged)) for path in staged.rglob("*") if path.is_file())
    sums = "".join(f"{hashlib.sha256((staged / name).read_bytes()).hexdigest()}  {name}\n" for name in names)
    write_text(staged / CHECKSUMS, sums)
    try:
        with replacing(out) as partial, partial.open("wb") as file, tarfile.open("", "w:gz", file) as archive:
            for name in [CHECKSUMS, *names]:
                entry = tarfile.TarInfo(f"{TOP}/{name}")  # With no owner and no time.
                entry.size = len(data := (staged / name).read_bytes())
                archive.addfile(entry, io.BytesIO(data))
    except OSError as error:
        raise BadInput(f"{out} cannot be written: {error.strerror}") from None
