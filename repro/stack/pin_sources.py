"""The builds of a package that a pin can name: its published releases, or a local checkout or wheel.

Releases are listed with their dates from the package indexes that uv is set to use. docker/releases.json is a saved
listing for the main packages, which lets `repro import` work offline.

A local build is kept in the cache as a wheel with a version that names its content, such as 0.2.6+local.1f3a09c27bex.
From then on it is a pin like any other, so no lock or report holds a path.
"""

import base64
import csv
import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import tempfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import date, datetime
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from repro.protocol.io import replacing
from repro.stack.uv import Progress, UvFailed, local_wheels, run_uv, uv_compile
from repro.utils import paths
from repro.utils.errors import BadInput

Releases = dict[str, dict[str, date]]
"""Release dates by package and version, with the oldest version first."""
ReleaseFile = tuple[str, datetime | None]
"""The version of a wheel or a source archive, and when it was uploaded."""

SHIPPED = paths.DOCKER / "releases.json"
_OLDEST_SHIPPED = {"torch": "2.2.0", "lightning-thunder": "0.1.0", "litgpt": "0.3.0"}


def release_date(upload_times: Iterable[datetime | None]) -> date | None:
    """Return the day on which a release's first file was uploaded, or None if the index does not say."""
    return min((time.date() for time in upload_times if time), default=None)


def shipped_releases() -> Releases:
    """Return the saved listing of releases."""
    table = json.loads(SHIPPED.read_bytes())
    return {name: {version: date.fromisoformat(day) for version, day in days.items()} for name, days in table.items()}


def fetch_releases_json(progress: Progress) -> str:
    """Query the package index, and return new contents for docker/releases.json.

    That file lists torch, Thunder and LitGPT. It has pre-releases only of Thunder, since people report bugs in those.
    """
    table = {
        name: {
            version: str(day)
            for version, day in published(name, oldest, None, progress).items()
            if day and (name == "lightning-thunder" or not Version(version).is_prerelease)
        }
        for name, oldest in _OLDEST_SHIPPED.items()
    }
    return json.dumps(table, indent=1)


def published(package: str, oldest: str, newest: str | None, progress: Progress) -> dict[str, date | None]:
    """Return the date of every version from `oldest` to `newest`, both included, with the oldest first.

    Pre-releases are included and yanked files are not. Of the builds of one release, such as 2.4.0+cpu and
    2.4.0+cu121, only the one that uv would choose is listed.
    """
    progress(f"Listing the versions of {package}")
    upload_times = defaultdict(list)
    try:
        files = _list_files(package, progress)
    except (OSError, ValueError):  # The errors of `requests` are OSErrors, and a page that is no index is a ValueError.
        files = list(_walk_down_with_uv(package, oldest, newest, progress))
    for version, time in files:
        with suppress(InvalidVersion):  # Installers ignore such files too.
            upload_times[Version(version)].append(time)
    allowed = SpecifierSet(f">={Version(oldest).public}" + (f",<={Version(newest).public}" if newest else ""))
    chosen = {version.public: version for version in sorted(allowed.filter(upload_times, prereleases=True))}
    return {str(version): release_date(upload_times[version]) for version in chosen.values()}


def _list_files(package: str, progress: Progress) -> list[ReleaseFile]:
    """Return the version and upload time of a package's files in uv's `find-links` folders and on its index.

    uv has no command that lists versions, but it does print its indexes, with the credentials in their addresses. The
    first index that has the package is used, and the default index comes last, as in uv.
    """
    from pypi_simple import NoSuchProjectError, PyPISimple
    from requests import HTTPError

    options = ["--emit-index-url", "--emit-find-links"]
    settings = uv_compile([], "3.10", "indexes.txt", "", options, "read uv's settings", progress)
    folders = re.findall(r"^--find-links (?:file://)?(.+)", settings, re.MULTILINE)
    wheels = [path.name.split("-") for folder in folders for path in Path(folder).glob("*-*.whl")]
    files: list[ReleaseFile] = [(version, None) for name, version, *_ in wheels if canonicalize_name(name) == package]
    indexes = re.findall(r"^--(?:extra-)?index-url (.+)", settings, re.MULTILINE)
    for index in [*indexes[1:], *indexes[:1]]:
        try:
            with PyPISimple(index) as client, suppress(NoSuchProjectError):
                listed = client.get_project_page(package, timeout=60).packages
                return files + [(file.version or "", file.upload_time) for file in listed if not file.is_yanked]
        except HTTPError as error:
            # PyTorch's index answers 403 for the packages that it lacks.
            if error.response is None or error.response.status_code != 403:
                raise
    return files


def _walk_down_with_uv(package: str, oldest: str, newest: str | None, progress: Progress) -> Iterator[ReleaseFile]:
    """Yield a package's files from an index that only uv can open: a folder, or one whose login is in a keyring.

    uv is asked for the newest version again and again, each time below its last answer. That takes seconds a version.
    """
    below = f",<={newest}" if newest else ""
    while True:
        try:
            files = files_chosen_by_uv(f"{package}>={oldest}{below}", "3.12", progress)
        except UvFailed as error:
            if "No solution found" in str(error) and "hint: An index" not in str(error):
                return
            if not (unbuilt := re.search(r"Failed to (?:download and )?build `[^`=]+==([^`]+)`", str(error))):
                raise
            files = [(unbuilt[1], None)]
        yield from files
        public = max(Version(version) for version, _ in files).public
        below = f",<={public},!={public}"  # `<` would leave out its pre-releases.


def files_chosen_by_uv(
    requirement: str, python: str, progress: Progress, wheels_only: bool = False
) -> list[ReleaseFile]:
    """Return the files of the version that uv chooses for a requirement. This works with every kind of index."""
    import tomli

    options = ["--no-deps", "--prerelease=allow", *(["--no-build"] if wheels_only else [])]
    text = uv_compile([requirement], python, "pylock.toml", "", options, f"find {requirement}", progress)
    return [
        (package["version"], file.get("upload-time"))
        for package in tomli.loads(text).get("packages", [])
        for file in [package.get("sdist", {}), *package.get("wheels", [])]
    ]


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
