"""The builds of a package that a pin can name: its published releases, or a local checkout or wheel.

Releases are listed with their dates from the package indexes that uv is set to use. docker/releases.json is a saved
listing for the main packages, which lets `repro import` work offline.

A local build is kept in the cache as a wheel with a version that names its content, such as 0.2.6+local.1f3a09c27bex.
From then on it is a pin like any other, so no lock or report holds a path.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import date, datetime
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from repro.stack.uv import Progress, UvFailed, uv_compile
from repro.utils import paths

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


def shipped_releases_now(progress: Progress) -> str:
    """Return up-to-date text for the saved listing. It has pre-releases only of Thunder, since people use those."""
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
            if error.response.status_code != 403:  # PyTorch's index answers 403 for the packages that it lacks.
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


def files_chosen_by_uv(requirement: str, python: str, progress: Progress) -> list[ReleaseFile]:
    """Return the files of the version that uv chooses for a requirement. This works with every kind of index."""
    import tomli

    options = ["--no-deps", "--prerelease=allow"]
    text = uv_compile([requirement], python, "pylock.toml", "", options, f"find {requirement}", progress)
    return [
        (package["version"], file.get("upload-time"))
        for package in tomli.loads(text).get("packages", [])
        for file in [package.get("sdist", {}), *package.get("wheels", [])]
    ]
