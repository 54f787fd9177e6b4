"""A pin for a checkout or a wheel that is not published.

Its wheel is kept in the cache under a version of its own, such as 0.2.6+local.1f3a..., which names its content. From
there on it is a pin like any other, and no lock or report holds a path.
"""

import base64
import csv
import hashlib
import io
import os
import re
import shutil
import subprocess
import tempfile
import zipfile
import zlib
from pathlib import Path

from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from repro.protocol.io import replacing
from repro.stack.uv import Progress, local_wheels, run_uv
from repro.utils.errors import BadInput


def names_a_path(pin: str) -> bool:
    return pin.endswith(".whl") or pin.startswith((".", "/", "~")) or ("=" not in pin and Path(pin[:255]).is_dir())


def local_pin(path: Path, progress: Progress) -> str:
    if not path.is_dir():
        return _kept(path)
    if not any((path / each).is_file() for each in ("pyproject.toml", "setup.py")):
        raise BadInput(f"--pin: {path} has no pyproject.toml and no setup.py")
    progress(f"Building a wheel of {path}")
    with tempfile.TemporaryDirectory(prefix="repro-wheel-") as name:
        source, built = Path(name, "source"), Path(name, "built")
        _copy_checkout(path.resolve(), source)
        run_uv(["build", "--wheel", "--out-dir", built, source], f"build {path}", progress)
        return _kept(next(built.glob("*.whl")))


def _copy_checkout(checkout: Path, copy: Path) -> None:
    """A build in place would write there, and would pack what a build of another commit left behind."""
    listed = _git(checkout, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    if not listed:
        shutil.copytree(checkout, copy, symlinks=True, ignore=shutil.ignore_patterns(".git", ".venv", "*.egg-info"))
        shutil.rmtree(copy / "build", ignore_errors=True)
        return
    for name in set(listed.split("\0")) - {""}:
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        if (checkout / name / ".git").exists():
            _copy_checkout(checkout / name, copy / name)
        elif (checkout / name).is_dir():  # A link, or a submodule that was never fetched.
            shutil.copytree(checkout / name, copy / name, symlinks=True, dirs_exist_ok=True)
        elif (checkout / name).exists():
            shutil.copy2(checkout / name, copy / name)
    if (checkout / ".git").exists():  # Some builds ask git for their version.
        (copy / ".git").write_text(f"gitdir: {_git(checkout, 'rev-parse', '--absolute-git-dir')}", encoding="utf-8")


def _git(checkout: Path, *arguments: str) -> str:
    """Empty where there is no git or no repository."""
    done = shutil.which("git") and subprocess.run(["git", "-C", checkout, *arguments], capture_output=True)
    return os.fsdecode(done.stdout) if done and not done.returncode else ""


def _kept(wheel: Path) -> str:
    try:
        name, version, _, _ = parse_wheel_filename(wheel.name)
        with zipfile.ZipFile(wheel) as source:
            entries = sorted((each for each in source.infolist() if not each.is_dir()), key=lambda each: each.filename)
            content = hashlib.sha256(wheel.name.encode())
            for entry in entries:
                content.update(entry.filename.encode() + hashlib.sha256(source.read(entry)).digest())
            mark = f"local.{content.hexdigest()[:11]}x"  # Digits alone would lose their leading zeros.
            ours = f"{version}{'.' if version.local else '+'}{mark}"
            first, _, *rest = wheel.name.split("-")
            target = local_wheels(mark) / "-".join([first, ours, *rest])
            if not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                with replacing(target) as partial, zipfile.ZipFile(partial, "w") as archive:
                    _repack(source, entries, archive, f"{first}-{ours}", ours)
    except (InvalidWheelFilename, zipfile.BadZipFile, zlib.error, KeyError) as error:
        raise BadInput(f"--pin: {wheel} is neither a folder nor a valid wheel: {error}") from None
    except FileNotFoundError:
        raise BadInput(f"--pin: there is no {wheel}") from None
    return f"{name}=={ours}"


def _repack(
    source: zipfile.ZipFile, entries: list[zipfile.ZipInfo], archive: zipfile.ZipFile, stem: str, version: str
) -> None:
    """The same content gives the same bytes."""
    record = io.StringIO()
    rows = csv.writer(record)
    for entry in entries:
        name = re.sub(r"^[^/]+(?=\.(dist-info|data)/)", stem, entry.filename)
        data = source.read(entry)
        if name == f"{stem}.dist-info/METADATA":
            data = re.sub(rb"(?m)^Version: [^\r\n]*", f"Version: {version}".encode(), data, count=1)
        if not name.startswith(f"{stem}.dist-info/RECORD"):
            copy = zipfile.ZipInfo(name)
            copy.external_attr = entry.external_attr
            archive.writestr(copy, data)
            digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
            rows.writerow([name, f"sha256={digest}", len(data)])
    archive.getinfo(f"{stem}.dist-info/METADATA")
    rows.writerow([f"{stem}.dist-info/RECORD", "", ""])
    archive.writestr(zipfile.ZipInfo(f"{stem}.dist-info/RECORD"), record.getvalue())
