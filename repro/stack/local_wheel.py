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
    """Return whether the value of `--pin` is a checkout or a wheel, and not PACKAGE==VERSION."""
    return pin.endswith(".whl") or pin.startswith((".", "/", "~")) or ("=" not in pin and Path(pin[:255]).is_dir())


def local_pin(path: Path, progress: Progress) -> str:
    """Cache the wheel at `path`, or one built from the checkout there, and return its pin as PACKAGE==VERSION."""
    if not path.is_dir():
        return _cache_wheel(path)
    if not any((path / name).is_file() for name in ("pyproject.toml", "setup.py")):
        raise BadInput(f"--pin: {path} has no pyproject.toml and no setup.py")
    progress(f"Building a wheel of {path}")
    with tempfile.TemporaryDirectory(prefix="repro-wheel-") as scratch:
        source, built = Path(scratch, "source"), Path(scratch, "built")
        _copy_checkout(path.resolve(), source)
        run_uv(["build", "--wheel", "--out-dir", built, source], f"build {path}", progress)
        return _cache_wheel(next(built.glob("*.whl")))


def _copy_checkout(checkout: Path, copy: Path) -> None:
    """Copy the files of a checkout that git does not ignore, including those of its submodules.

    A build in place would write into the checkout, and would pack files left behind by a build of another commit.
    """
    listed = _git(checkout, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    if not listed:
        shutil.copytree(checkout, copy, symlinks=True, ignore=shutil.ignore_patterns(".git", ".venv", "*.egg-info"))
        shutil.rmtree(copy / "build", ignore_errors=True)
        return
    for name in set(listed.split("\0")) - {""}:
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        if (checkout / name / ".git").exists():
            _copy_checkout(checkout / name, copy / name)
        elif (checkout / name).is_dir():  # This is a symlink, or a submodule that was never fetched.
            shutil.copytree(checkout / name, copy / name, symlinks=True, dirs_exist_ok=True)
        elif (checkout / name).exists():
            shutil.copy2(checkout / name, copy / name)
    if (checkout / ".git").exists():  # Some builds ask git for their version.
        (copy / ".git").write_text(f"gitdir: {_git(checkout, 'rev-parse', '--absolute-git-dir')}", encoding="utf-8")


def _git(checkout: Path, *arguments: str) -> str:
    """Return the output of a git command, or an empty string if there is no git or no repository."""
    result = shutil.which("git") and subprocess.run(["git", "-C", checkout, *arguments], capture_output=True)
    return os.fsdecode(result.stdout) if result and not result.returncode else ""


def _cache_wheel(wheel: Path) -> str:
    """Copy a wheel into the cache under a version that ends in a hash of its content, and return the pin for it."""
    try:
        name, version, _, _ = parse_wheel_filename(wheel.name)
        with zipfile.ZipFile(wheel) as source:
            entries = sorted(entry for entry in source.namelist() if not entry.endswith("/"))
            content = hashlib.sha256(wheel.name.encode())
            for entry in entries:
                content.update(entry.encode() + hashlib.sha256(source.read(entry)).digest())
            mark = f"local.{content.hexdigest()[:11]}x"  # The x keeps a hash of digits from being read as a number.
            new_version = f"{version}{'.' if version.local else '+'}{mark}"
            distribution, _, *rest = wheel.name.split("-")
            target = local_wheels(mark) / "-".join([distribution, new_version, *rest])
            if not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                with replacing(target) as partial, zipfile.ZipFile(partial, "w") as archive:
                    _repack(source, entries, archive, f"{distribution}-{new_version}", new_version)
    except (InvalidWheelFilename, zipfile.BadZipFile, zlib.error, KeyError) as error:
        raise BadInput(f"--pin: {wheel} is neither a folder nor a valid wheel: {error}") from None
    except FileNotFoundError:
        raise BadInput(f"--pin: there is no {wheel}") from None
    return f"{name}=={new_version}"


def _repack(source: zipfile.ZipFile, entries: list[str], archive: zipfile.ZipFile, stem: str, version: str) -> None:
    """Copy a wheel's files into `archive` under a new version, and write a RECORD to match.

    The same content must give the same bytes on every machine and in every release, because locks in the cache and in
    bundles hold the wheel's hash. That rules out `wheel pack`, whose output depends on its version and on zlib's.
    """
    record = io.StringIO()
    rows = csv.writer(record)
    for entry in entries:
        name = re.sub(r"^[^/]+(?=\.(dist-info|data)/)", stem, entry)
        data = source.read(entry)
        if name == f"{stem}.dist-info/METADATA":
            data = re.sub(rb"(?m)^Version: [^\r\n]*", f"Version: {version}".encode(), data, count=1)
        if not name.startswith(f"{stem}.dist-info/RECORD"):
            copy = zipfile.ZipInfo(name)
            copy.external_attr = source.getinfo(entry).external_attr
            archive.writestr(copy, data)
            digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
            rows.writerow([name, f"sha256={digest}", len(data)])
    archive.getinfo(f"{stem}.dist-info/METADATA")  # This raises KeyError if the wheel has no metadata.
    rows.writerow([f"{stem}.dist-info/RECORD", "", ""])
    archive.writestr(zipfile.ZipInfo(f"{stem}.dist-info/RECORD"), record.getvalue())
